"""Raising of reductions, softmax and layer norms."""

import numpy as np

from opt_tool.dialects.barracuda.reduction import (
    AxesNormLayer,
    AxisLayer,
    CumSumLayer,
    ReductionLayer,
    RmsNormLayer,
    TopKLayer,
)
from opt_tool.dialects.barracuda.slots import get_slot_sizes
from opt_tool.dialects.core.tensors import get_dtype, make_tensor_type
from opt_tool.dialects.onnx.ops import create_op
from opt_tool.transforms.raising.context import RaisingContext, register_raising


@register_raising(ReductionLayer)
def raise_reduction(layer: ReductionLayer, context: RaisingContext) -> None:
    slots = context.select_common_slots([layer.input], layer.reduced_slots)
    x, axes = context.get_view(layer.input, slots), sorted(map(slots.index, layer.reduced_slots))
    is_global_pool = len(slots) in (4, 5) and axes == list(range(2, len(slots)))
    if (
        is_global_pool
        and layer.OP_TYPE == "ReduceMean"
        and get_dtype(x) in (np.float16, np.float32)
    ):
        return context.emit_result_op(layer, "GlobalAveragePool", [x], slots)
    context.emit_result_op(layer, layer.OP_TYPE, [x, context.emit_vector(axes)], slots)


@register_raising(AxisLayer)
def raise_axis_layer(layer: AxisLayer, context: RaisingContext) -> None:
    slots = context.select_common_slots([layer.input], [layer.axis])
    x = context.get_view(layer.input, slots)
    attributes = layer.parameter_values | {"axis": slots.index(layer.axis)}
    if isinstance(layer, CumSumLayer):
        axis = context.emit_constant(attributes.pop("axis"), np.int64)
        return context.emit_result_op(layer, "CumSum", [x, axis], slots, **attributes)
    if not isinstance(layer, TopKLayer):
        return context.emit_result_op(layer, layer.OP_TYPE, [x], slots, **attributes)
    del attributes["k"]
    operands = [x, context.emit_vector(layer.resolve_dynamic_values(layer.k))]
    result_types = [
        make_tensor_type(get_dtype(result), get_slot_sizes(result, slots))
        for result in layer.results
    ]
    op = create_op("TopK", operands, result_types, attributes, context.location)
    context.append_op(op)
    for result, onnx_value in zip(layer.results, op.results):
        context.bind_value(result, onnx_value, slots)


@register_raising(AxesNormLayer)
def raise_layer_norm(layer: AxesNormLayer, context: RaisingContext) -> None:
    x, *parameters = layer.operands
    slots = tuple(
        sorted(context.select_common_slots([x], layer.axes), key=lambda slot: slot in layer.axes)
    )
    axis_count = len(layer.axes)
    operands = [context.get_view(x, slots)]
    for parameter in parameters:
        has_only_normalized_axes = all(
            size == 1 for size in get_slot_sizes(parameter, slots[:-axis_count])
        )
        operands.append(
            context.get_view(parameter, slots[-axis_count:] if has_only_normalized_axes else slots)
        )
    op_type = "RMSNormalization" if isinstance(layer, RmsNormLayer) else "LayerNormalization"
    context.emit_result_op(layer, op_type, operands, slots, axis=-axis_count, epsilon=layer.epsilon)
