"""Raising of the layers that wrap an ONNX operator."""

from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.dialects.onnx.types import is_omitted
from opt_tool.transforms.raising.context import RaisingContext, register_raising


@register_raising(OperatorLayer)
def raise_operator(layer: OperatorLayer, context: RaisingContext) -> None:
    op = layer.convert_to_onnx_op(
        [
            context.unslotted_values[operand]
            if is_omitted(operand)
            else context.get_view(operand, slots)
            for operand, slots in zip(layer.operands, layer.slots)
        ]
    )
    op.location = context.location
    context.append_op(op)
    for result, onnx_value, slots in zip(
        layer.results, op.results, layer.slots[len(layer.operands) :]
    ):
        context.bind_value(result, onnx_value, slots)
