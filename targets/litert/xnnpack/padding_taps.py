"""Omitting the multiplications of kernel taps with the zero padding of a convolution.

Padding causes 18% of the products of a 3x3 convolution on 7x7 pixels, and more with a dilation.
"""

from itertools import groupby, product
from math import prod
from typing import NamedTuple

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.slots import C, H, N, W
from opt_tool.dialects.barracuda.spatial import ConvLayer
from opt_tool.dialects.core.tensors import Array
from opt_tool.targets.litert.size_estimates import estimate_shape
from opt_tool.targets.litert.xnnpack.conv2d import (
    StaticConv2D,
    emit_conv2d,
    emit_crop,
    emit_weights,
    has_finite_constants,
    is_finite_array,
    match_general_static_conv,
)
from opt_tool.targets.litert.xnnpack.cost_model import get_conv_cost, get_operator_cost
from opt_tool.targets.litert.xnnpack.depthwise import MICROKERNEL_TAP_COUNTS
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import emit_activation, emit_chain, emit_pad
from opt_tool.transforms.rewriting.driver import Replacement, Rules

TRIMMING_RULES = Rules("barracuda")
SPLITTING_RULES = Rules("barracuda")

_MAX_SEGMENT_COUNT = 7
_MIN_SAVING_PER_TILE = 500_000
"""The minimum saved cost per tile, which offsets the compile time of about six added layers."""
_MIN_SPLIT_SPEEDUP = 1.02
"""Lower than `MIN_SPEEDUP`, because the split and unsplit forms run the same kernel."""


class _Segment(NamedTuple):
    """Adjacent taps along one axis, and the result indices that they are computed for."""

    taps: range
    result_indices: range


type _KernelTile = tuple[_Segment, _Segment]
"""The segments along H and W."""


def _get_result_indices(conv: StaticConv2D, axis: int, tap_index: int) -> range:
    """Return the result indices along `axis` for which tap `tap_index` reads an input element."""
    stride = conv.window.strides[axis]
    input_offset = tap_index * conv.window.dilations[axis] - conv.window.pads[axis]
    stop_index = (conv.input_sizes[axis] - 1 - input_offset) // stride + 1
    return range(max(-(input_offset // stride), 0), min(stop_index, conv.result_sizes[axis]))


def _find_segments(conv: StaticConv2D, axis: int) -> list[_Segment]:
    """Group the taps along `axis` by their result indices, and omit taps that read only padding."""
    segments = []
    for result_indices, tap_group in groupby(
        range(conv.window.kernel[axis]), lambda index: _get_result_indices(conv, axis, index)
    ):
        tap_indices = list(tap_group)
        if result_indices:
            segments.append(_Segment(range(tap_indices[0], tap_indices[-1] + 1), result_indices))
    return segments


def _merge_segments(segments: list[_Segment], result_size: int) -> _Segment:
    return _Segment(range(segments[0].taps.start, segments[-1].taps.stop), range(result_size))


def _match_segments(layer: ConvLayer) -> tuple[StaticConv2D, list[list[_Segment]]] | None:
    """Return the convolution and its segments on each axis, or None.

    Requires padding, and on each axis a tap that reads the input.
    """
    if not any(layer.pads) or (conv := match_general_static_conv(layer)) is None:
        return None
    axis_segments = [_find_segments(conv, axis) for axis in (0, 1)]
    return (conv, axis_segments) if all(axis_segments) and conv.weights.size else None


def _get_input_pads(conv: StaticConv2D, tile: _KernelTile) -> tuple[int, ...]:
    """Return the input pads with which the taps of `tile` produce its result indices.

    Negative pads crop.
    """
    leading_pads, trailing_pads = [], []
    for axis, (tap_indices, result_indices) in enumerate(tile):
        stride, dilation = conv.window.strides[axis], conv.window.dilations[axis]
        first_index, last_index = (
            result_indices[i] * stride + tap_indices[i] * dilation - conv.window.pads[axis]
            for i in (0, -1)
        )
        trailing_pad = last_index + 1 - conv.input_sizes[axis]
        leading_pads.append(-first_index)
        # The convolution ignores a remainder that is shorter than the stride.
        trailing_pads.append(0 if -stride < trailing_pad < 0 else trailing_pad)
    return (*leading_pads, *trailing_pads)


def _get_result_pads(conv: StaticConv2D, tile: _KernelTile) -> tuple[int, ...]:
    """Return the pads that extend the result of `tile` to the result of `conv`."""
    return (
        *(segment.result_indices.start for segment in tile),
        *(size - segment.result_indices.stop for size, segment in zip(conv.result_sizes, tile)),
    )


def _get_tile_weights(conv: StaticConv2D, tile: _KernelTile) -> Array:
    row_slice, column_slice = (slice(taps.start, taps.stop) for taps, _ in tile)
    return conv.weights[:, row_slice, column_slice]


def _emit_tile_conv(
    layer: ConvLayer,
    conv: StaticConv2D,
    tile: _KernelTile,
    rewriter: LayerRewriter,
    activation: str,
) -> SSAValue:
    return emit_conv2d(
        rewriter,
        conv.input,
        _get_tile_weights(conv, tile),
        *conv.bias,
        strides=conv.window.strides,
        dilations=conv.window.dilations,
        pads=_get_input_pads(conv, tile),
        groups=layer.groups,
        activation=activation,
    )


@TRIMMING_RULES("conv")
def trim_kernel(layer: ConvLayer, rewriter: LayerRewriter) -> Replacement:
    """Remove the rows and columns of the kernel that read only padding. Requires finite weights.

    If a depthwise kernel fits one microkernel, the trimmed tap count must be in
    `MICROKERNEL_TAP_COUNTS`.
    """
    if (segment_match := _match_segments(layer)) is None:
        return None
    conv, axis_segments = segment_match
    row_segment, column_segment = map(_merge_segments, axis_segments, conv.result_sizes)
    tap_count = len(row_segment.taps) * len(column_segment.taps)
    original_tap_count = prod(conv.window.kernel)
    if tap_count == original_tap_count:
        return None
    if (
        conv.weights.shape[3] == 1
        and len(conv.weights) == layer.groups
        and tap_count not in MICROKERNEL_TAP_COUNTS
        and original_tap_count <= max(MICROKERNEL_TAP_COUNTS)
    ):
        return None
    if not is_finite_array(conv.weights):
        return None
    return _emit_tile_conv(layer, conv, (row_segment, column_segment), rewriter, layer.activation)


def _is_dense_tile(conv: StaticConv2D, tile: _KernelTile) -> bool:
    """Return whether `tile` is one tap without strides or padding, which a dense layer computes."""
    return (
        all(len(segment.taps) == 1 for segment in tile)
        and conv.window.strides == (1, 1)
        and max(_get_input_pads(conv, tile)) <= 0
    )


def _estimate_split_cost(conv: StaticConv2D, tiles: list[_KernelTile], batch_size: int) -> int:
    output_channel_count, *_, input_channel_count = conv.weights.shape
    result_operator_cost = get_operator_cost(
        batch_size * prod(conv.result_sizes) * output_channel_count
    )
    input_operator_cost = get_operator_cost(
        batch_size * prod(conv.input_sizes) * input_channel_count
    )
    split_cost = (len(tiles) - 1) * (result_operator_cost + _MIN_SAVING_PER_TILE)
    for tile in tiles:
        pixel_count = batch_size * prod(len(segment.result_indices) for segment in tile)
        tap_count = prod(len(segment.taps) for segment in tile)
        split_cost += get_conv_cost(
            pixel_count, tap_count, input_channel_count, output_channel_count
        )
        if min(_get_input_pads(conv, tile)) < 0:
            split_cost += input_operator_cost
        if any(_get_result_pads(conv, tile)):
            has_bias = bool(conv.bias) and not _is_dense_tile(conv, tile)
            split_cost += (1 + has_bias) * result_operator_cost
    return split_cost


def _emit_tile_sum(
    layer: ConvLayer, conv: StaticConv2D, tiles: list[_KernelTile], rewriter: LayerRewriter
) -> SSAValue:
    """Emit the sum of the convolutions of `tiles`, and the bias.

    The first tile that covers the whole result adds the bias. The other convolutions add and
    subtract the bias, because a convolution without a bias would store a zero bias in the file.
    """
    tile_results, is_bias_added = [], False
    for tile in tiles:
        result_pads = _get_result_pads(conv, tile)
        has_bias = not is_bias_added and not any(result_pads)
        is_bias_added |= has_bias
        if _is_dense_tile(conv, tile):
            tile_result: SSAValue = rewriter.emit(
                "dense",
                emit_crop(rewriter, conv.input, _get_input_pads(conv, tile)),
                emit_weights(rewriter, _get_tile_weights(conv, tile)[:, 0, 0], (N, C)),
                *(conv.bias if has_bias else []),
            )
        else:
            tile_result = _emit_tile_conv(layer, conv, tile, rewriter, "none")
            if conv.bias and not has_bias:
                tile_result = rewriter.emit("sub", tile_result, *conv.bias)
        tile_results.append(emit_pad(rewriter, tile_result, (H, W), result_pads))
    return emit_chain(rewriter, "add", tile_results + ([] if is_bias_added else conv.bias))


@SPLITTING_RULES("conv")
def split_kernel(layer: ConvLayer, rewriter: LayerRewriter) -> Replacement:
    """Compute each row, column or tap of the kernel only for the pixels where it reads the input.

    Requires one group, and finite constants.
    """
    if layer.groups > 1 or (segment_match := _match_segments(layer)) is None:
        return None
    conv, axis_segments = segment_match
    axis_partitions = [
        [[_merge_segments(segments, size)], *[segments] * (1 < len(segments) <= _MAX_SEGMENT_COUNT)]
        for segments, size in zip(axis_segments, conv.result_sizes)
    ]
    tilings: list[list[_KernelTile]] = [
        list(product(row_segments, column_segments))
        for row_segments, column_segments in product(*axis_partitions)
    ]
    batch_size = estimate_shape(layer.result)[N]
    unsplit_cost, *split_costs = (
        _estimate_split_cost(conv, tiles, batch_size) for tiles in tilings
    )
    if not split_costs or unsplit_cost <= _MIN_SPLIT_SPEEDUP * min(split_costs):
        return None
    if not has_finite_constants(conv):
        return None
    tiles = tilings[1 + split_costs.index(min(split_costs))]
    return emit_activation(rewriter, layer, _emit_tile_sum(layer, conv, tiles, rewriter))
