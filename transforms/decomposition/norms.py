"""Decompositions of normalizations into reductions and elementwise layers, without transposes."""

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.layer import broadcast_shapes
from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.dialects.barracuda.reduction import LayerNormLayer, RmsNormLayer
from opt_tool.dialects.barracuda.slots import C, W
from opt_tool.dialects.barracuda.spatial import GroupNormLayer, LrnLayer, SpatialNormLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_ranked_shape, require_static_dim
from opt_tool.transforms.decomposition.limits import require_table_size, require_unroll_count
from opt_tool.transforms.decomposition.registry import register_decomposition
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import SLICE_END
from opt_tool.transforms.rewriting.expressions import Expression

type NormLayer = LayerNormLayer | RmsNormLayer | SpatialNormLayer


def _is_filled_with(value: SSAValue, expected_element: float) -> bool:
    array = get_constant(value)
    return array is not None and bool(np.all(array == expected_element))


def emit_group_reduction(layer: NormLayer, x: Expression, reduction_kind: str) -> Expression:
    """Apply `reduction_kind`, a mean or a maximum, to each normalization group of `layer` in `x`.

    Channel groups are reduced after the spatial slots, so `x` is not reshaped.
    """
    if not isinstance(layer, SpatialNormLayer):
        return x.emit_op(reduction_kind, axes=layer.axes)
    channel_statistics = x.emit_op(reduction_kind, axes=layer.spatial_slots)
    channel_count = require_static_dim(x.shape[C])
    if not isinstance(layer, GroupNormLayer) or layer.groups == channel_count:
        return channel_statistics
    require_table_size(layer, group_size := channel_count // layer.groups)
    grouped_statistics = channel_statistics.reshape(
        (*channel_statistics.shape[:W], layer.groups, group_size)
    )
    group_statistics = grouped_statistics.emit_op(reduction_kind, axes=(C,)) * np.ones(group_size)
    return group_statistics.reshape(channel_statistics.shape)


def emit_centered_input(layer: NormLayer, rewriter: LayerRewriter) -> Expression | None:
    """Subtract the group means from the input, except in `rms_norm`.

    Return None if `layer` is a spatial norm with a dynamic size in C.
    """
    x = Expression(rewriter, layer.input)
    if isinstance(layer, SpatialNormLayer) and x.shape[C] is None:
        return None
    if isinstance(layer, RmsNormLayer):
        return x
    return x - emit_group_reduction(layer, x, "reduce_mean")


def emit_normalization(
    layer: NormLayer, centered_input: Expression, inverse_stddev: Expression
) -> SSAValue:
    """Multiply `centered_input` by `inverse_stddev`, and apply the scale, bias and activation."""
    scale, bias = layer.scale, None if isinstance(layer, RmsNormLayer) else layer.bias
    factor_shape = broadcast_shapes([inverse_stddev.shape, get_ranked_shape(scale)])
    if _is_filled_with(scale, 1):
        result = centered_input * inverse_stddev
    elif factor_shape != centered_input.shape:  # one pass over the tensor instead of two
        result = centered_input * (inverse_stddev * scale)
    else:
        result = centered_input * inverse_stddev * scale
    if bias is not None and not _is_filled_with(bias, 0):
        result += bias
    return (result if layer.activation == "none" else result.emit_op(layer.activation)).value


@register_decomposition("rms_norm")
@register_decomposition("layer_norm")
@register_decomposition("group_norm")
@register_decomposition("instance_norm")
def decompose_norm(layer: NormLayer, rewriter: LayerRewriter) -> SSAValue | None:
    if (centered_input := emit_centered_input(layer, rewriter)) is None:
        return None
    variance = emit_group_reduction(layer, centered_input * centered_input, "reduce_mean")
    return emit_normalization(layer, centered_input, (variance + layer.epsilon).sqrt().reciprocal())


@register_decomposition("lp_norm")
def decompose_lp_norm(layer: OperatorLayer, rewriter: LayerRewriter) -> SSAValue | None:
    norm_order = layer.get_parameter("p", int)
    if norm_order not in (1, 2):
        return None
    x, (input_slots, result_slots) = Expression(rewriter, layer.input), layer.slots
    norm = x.emit_op(f"reduce_l{norm_order}", axes=(input_slots[layer.get_parameter("axis", int)],))
    # The result is 0 where the norm is 0.
    divisor = norm.wrap_operand(float(np.finfo(x.dtype).max)).select_elements(norm.equal(0), norm)
    return (x / divisor).move_slots(input_slots, result_slots).value


@register_decomposition("lrn")
def decompose_lrn(layer: LrnLayer, rewriter: LayerRewriter) -> SSAValue | None:
    x = Expression(rewriter, layer.input)
    channel_count = x.shape[C]
    leading_pad, trailing_pad = (
        radius if channel_count is None else min(radius, channel_count - 1)
        for radius in ((layer.size - 1) // 2, layer.size // 2)
    )
    require_unroll_count(layer, window_size := leading_pad + trailing_pad + 1, "channels")
    # Multiplying by `alpha / size` before squaring keeps the result within the float16 range.
    scaled_squares = (x * (layer.alpha / layer.size) * x).pad(
        axes=(C,), pads=(leading_pad, trailing_pad)
    )
    first_slice, *remaining_slices = (
        scaled_squares.slice_slot(C, start, start + 1 - window_size or SLICE_END)
        if channel_count is None
        else scaled_squares.slice_slot(C, start, start + channel_count)
        for start in range(window_size)
    )
    square_sum = sum(remaining_slices, first_slice)
    return (x * (square_sum + layer.bias).pow(-layer.beta)).value
