"""Recognition of norms over the spatial axes of a feature map, in any axis order."""

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.core.op_table import ACTIVATIONS
from opt_tool.dialects.core.permutations import invert_permutation
from opt_tool.dialects.core.traits import FeatureMapOp
from opt_tool.dialects.onnx.op_traits import get_op_types
from opt_tool.dialects.onnx.operators.reshaping import get_permutation
from opt_tool.dialects.onnx.ops import producer
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.transforms.rewriting.matchers import clone_op_with, emit_onnx_transpose
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

_FEATURE_MAP_OPS = get_op_types(FeatureMapOp)
_AXIS_PRESERVING_OPS = (
    *("Add", "Sub", "Mul", "Clip", "PRelu", "Concat", "Resize"),
    *(definition.op_type for definition in ACTIVATIONS if definition.op_type),
)
_MAX_SEARCH_DEPTH = 4


def _infer_feature_map_axes(
    value: SSAValue, facts: ShapeAnalysis, remaining_depth: int = _MAX_SEARCH_DEPTH
) -> list[int] | None:
    """Return the batch, channel and spatial axes of `value` if a feature-map op produces it."""
    rank, op = (
        facts.get_rank(value),
        producer(value, *_FEATURE_MAP_OPS, *_AXIS_PRESERVING_OPS, "Transpose"),
    )
    if op is None or rank is None or not remaining_depth:
        return None
    if op.op_type in _FEATURE_MAP_OPS:
        return list(range(rank))
    for operand in op.operands[:2]:
        if facts.get_rank(operand) == rank and (
            axes := _infer_feature_map_axes(operand, facts, remaining_depth - 1)
        ):
            is_transpose = op.op_type == "Transpose"
            return (
                [get_permutation(op, rank).index(axis) for axis in axes] if is_transpose else axes
            )
    return None


def try_emit_spatial_norm(
    rewriter: OnnxRewriter, x: SSAValue, axes: list[int], epsilon: float
) -> SSAValue | None:
    """Normalize `x` along `axes` with an instance or group norm, or return None.

    Requires `x` to derive from a feature-map op, since these norms impose a feature-map layout.
    """
    facts, grouping_reshape = rewriter.facts, producer(x, "Reshape")
    feature_map = x if grouping_reshape is None else grouping_reshape.input
    axis_order = _infer_feature_map_axes(feature_map, facts)
    if axis_order is None or axis_order[0] != 0 or not 3 <= len(axis_order) <= 5:
        return None
    channel_axis, grouped_shape, feature_map_shape = (
        axis_order[1],
        facts.require_shape(x),
        facts.require_shape(feature_map),
    )
    unreduced_axes = [axis for axis in range(len(grouped_shape)) if axis not in axes]
    if (
        unreduced_axes != [0, channel_axis]
        or grouped_shape[:channel_axis] != feature_map_shape[:channel_axis]
    ):
        return None
    group_count, channel_count = grouped_shape[channel_axis], feature_map_shape[channel_axis]
    if not (
        isinstance(group_count, int)
        and isinstance(channel_count, int)
        and channel_count
        and group_count
    ):
        return None
    if channel_count % group_count:
        return None
    affine_operands = [
        rewriter.emit_constant(np.full(channel_count, fill_value, facts.require_dtype(x)))
        for fill_value in (1, 0)
    ]
    operands = emit_onnx_transpose(rewriter, feature_map, axis_order), *affine_operands
    if group_count == channel_count:
        result = rewriter.emit("InstanceNormalization", *operands, epsilon=epsilon)
    else:
        result = rewriter.emit(
            "GroupNormalization", *operands, num_groups=group_count, epsilon=epsilon
        )
    normalized_feature_map = emit_onnx_transpose(rewriter, result, invert_permutation(axis_order))
    return (
        normalized_feature_map
        if grouping_reshape is None
        else clone_op_with(rewriter, grouping_reshape, normalized_feature_map)
    )
