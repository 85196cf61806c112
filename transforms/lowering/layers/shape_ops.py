"""Lowering of Shape and Size, whose results are computed from symbolic dimensions."""

from opt_tool.dialects.core.traits import ReadsShapeOnly, has_trait
from opt_tool.dialects.onnx.interfaces import NotApplicable
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.transforms.layout.axis_order import is_slottable
from opt_tool.transforms.lowering.value_map import ValueMap


def can_lower_op(op: OnnxOp, facts: ShapeAnalysis) -> bool:
    if not has_trait(op, ReadsShapeOnly) or not is_slottable(op.result):
        return False
    return (
        facts.get_symbolic_value(op.result) is not None or facts.get_constant(op.result) is not None
    )


def lower_op(op: OnnxOp, value_map: ValueMap) -> None:
    result_dims = value_map.facts.require_dims(op.result)
    if any(value_map.facts.introduces_symbol(op.result, dim) for dim in result_dims):
        raise NotApplicable(f"the result of {op.op_type} defines a symbolic dimension")
    value_map.bind_lowered_value(op.result, value_map.emit_shape_vector(result_dims))
