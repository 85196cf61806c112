"""Recognition of feature-map ops that exporters decompose into reshapes."""

import numpy as np

from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.dims import Shape
from opt_tool.dialects.core.tensors import NUMPY_FLOAT_DTYPES
from opt_tool.dialects.onnx.ops import OnnxOp, producer
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import (
    RESHAPE_OPS,
    get_single_use_producer,
    require_match,
)
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

RULES = Rules("onnx")


@RULES(*RESHAPE_OPS)
def recognize_group_norm(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Match an instance norm with constant parameters over channel groups as a group norm."""
    norm = get_single_use_producer(op.input, "InstanceNormalization")
    grouping_reshape = norm and producer(norm.input, *RESHAPE_OPS)
    if norm is None or grouping_reshape is None:
        return None
    x, require_shape = grouping_reshape.input, rewriter.facts.require_shape
    scale, bias = map(get_constant, norm.operands[1:])
    if scale is None or bias is None or not scale.size or scale.itemsize > 4:
        return None
    batch_size, group_count, result_shape = (
        require_shape(norm.input)[0],
        len(scale),
        require_shape(op.result),
    )

    def get_channel_count(shape: Shape) -> int:
        is_feature_map = 3 <= len(shape) <= 5 and shape[0] == batch_size
        return (
            shape[1]
            if is_feature_map and isinstance(shape[1], int) and shape[1] % group_count == 0
            else 0
        )

    # Either reshape may be merged with an adjacent reshape, so it is sufficient that the input or
    # the result has a channel axis.
    feature_map_shape = (
        require_shape(x)
        if get_channel_count(require_shape(x)) >= get_channel_count(result_shape)
        else result_shape
    )
    require_match(
        get_channel_count(feature_map_shape) > group_count
        or (require_shape(x) == result_shape and get_channel_count(feature_map_shape)),
        f"no channel axis is divisible by the group count {group_count}",
    )
    if (feature_map := rewriter.try_emit_reshape(x, feature_map_shape)) is None:
        return None
    affine_operands = [
        rewriter.emit_constant(
            np.repeat(vector, get_channel_count(feature_map_shape) // group_count)
        )
        for vector in (scale, bias)
    ]
    normalized_value = rewriter.emit(
        "GroupNormalization",
        feature_map,
        *affine_operands,
        num_groups=group_count,
        epsilon=norm.get_attribute("epsilon"),
    )
    return rewriter.try_emit_reshape(normalized_value, result_shape)


# Axis labels of the rank-6 tensor; `i` and `j` index the rows and columns of a block.
_SPACE_LABELS = "nchiwj"
_DEPTH_LABELS_BY_MODE = {"DCR": "nijchw", "CRD": "ncijhw"}
_SHUFFLES_BY_PERM = {
    tuple(map(input_labels.index, result_labels)): (op_type, mode, input_labels)
    for mode, depth_labels in _DEPTH_LABELS_BY_MODE.items()
    for op_type, input_labels, result_labels in (
        ("DepthToSpace", depth_labels, _SPACE_LABELS),
        ("SpaceToDepth", _SPACE_LABELS, depth_labels),
    )
}


@RULES("Reshape")
def recognize_pixel_shuffle(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Match Reshape, Transpose, Reshape as DepthToSpace or SpaceToDepth.

    Requires square blocks, and a float input with the batch dimension of the result.
    """
    transpose = get_single_use_producer(op.input, "Transpose")
    block_reshape = transpose and producer(transpose.input, "Reshape")
    if (
        transpose is None
        or block_reshape is None
        or transpose.get_attribute("perm") not in _SHUFFLES_BY_PERM
    ):
        return None
    op_type, mode, labels = _SHUFFLES_BY_PERM[transpose.get_attribute("perm")]
    facts, x = rewriter.facts, block_reshape.input
    sizes_by_label = dict(zip(labels, facts.require_shape(block_reshape.result)))
    batch_size, channel_count, height, block_size, width, block_width = (
        sizes_by_label[label] for label in _SPACE_LABELS
    )
    require_match(
        isinstance(block_size, int)
        and block_size == block_width
        and block_size > 1
        and facts.require_dtype(x) in NUMPY_FLOAT_DTYPES,
        f"the block height {block_size} and width {block_width} are not static, equal and > 1,"
        " or the input is not a float",
    )
    shapes = facts.require_shape(x), facts.require_shape(op.result)
    depth_shape, space_shape = shapes if op_type == "DepthToSpace" else shapes[::-1]
    require_match(
        depth_shape == (batch_size, channel_count * block_size * block_size, height, width)
        and len(space_shape) == 4
        and space_shape[:2] == (batch_size, channel_count),
        f"the batch or channel dimensions do not match {op_type} with blocksize={block_size}",
    )
    # The reshape preserves the element count, so if both quotients match, the divisions are exact.
    require_match(
        (space_shape[2] // block_size, space_shape[3] // block_size) == (height, width),
        f"the spatial dimensions do not match {op_type} with blocksize={block_size}",
    )
    return rewriter.emit(op_type, x, blocksize=block_size, mode=None if mode == "DCR" else mode)
