"""The text and diagram color for a constraint. Unlisted operators get a generic description."""

from typing import Literal

from opt_tool.dialects.core.tensors import TypeShape, format_shape
from opt_tool.dialects.core.traits import FeatureMapOp, has_trait
from opt_tool.dialects.onnx.axis_rules import AxisRule
from opt_tool.dialects.onnx.operators.linear import MATMUL_OPS, RECURRENT_OPS
from opt_tool.dialects.onnx.operators.reduction import LAYER_NORMS
from opt_tool.dialects.onnx.ops import OnnxOp

type Layout = Literal["channels-last", "channels-first", "features-last", "matrices", "onnx"]

_AXIS_VERBS_BY_OP_TYPE = {
    "Concat": "concatenates",
    "Slice": "slices",
    "Split": "splits",
    "Pad": "pads",
    "Tile": "tiles",
    "Gather": "indexes",
}


def format_non_unit_dims(shape: TypeShape | None) -> str:
    return format_shape(shape and tuple(size for size in shape if size != 1))


def describe_unsplittable_axis(op: OnnxOp) -> str:
    verb = _AXIS_VERBS_BY_OP_TYPE.get(op.op_type, "operates on")
    return f"requires the axis that it {verb} to be unsplit"


def describe_innermost_axes(
    op: OnnxOp,
    rule: AxisRule,
    innermost_shape: TypeShape,
    *,
    is_layer: bool,
    is_preference: bool,
    is_last_axis_unsplittable: bool,
) -> tuple[str, Layout | None]:
    """Return the description and layout of `op`, which requires `innermost_shape` innermost."""
    if has_trait(op, FeatureMapOp) or {"n", "c"} <= set(rule.label_order):
        if not is_layer:
            return "requires a channels-first feature map in standard ONNX", "channels-first"
        suffix = ", with its channels in order" if is_last_axis_unsplittable else ""
        return f"requires a channels-last feature map{suffix}", "channels-last"
    if op.op_type in RECURRENT_OPS:
        if is_layer:
            return "requires steps and batch outermost, and features innermost", "features-last"
        axis_names = "steps, direction, batch" if len(innermost_shape) == 4 else "steps, batch"
        return f"requires the order {axis_names}, features", "features-last"
    if op.op_type in MATMUL_OPS:
        if len(innermost_shape) > 1:
            return f"requires each {format_shape(innermost_shape)} matrix innermost", "matrices"
        feature_count_text = f"{innermost_shape[0]} " if innermost_shape[0] else ""
        return f"requires its {feature_count_text}features innermost", "features-last"
    verb = "is fast only with" if is_preference else "requires"
    if op.op_type in LAYER_NORMS:
        dims_text = format_non_unit_dims(innermost_shape)
        return f"{verb} the {dims_text} values that it normalizes innermost", None
    if is_preference and len(innermost_shape) == 1:
        return "is fast only along the innermost axis", None
    return f"{verb} its {format_shape(innermost_shape)} axes innermost", None
