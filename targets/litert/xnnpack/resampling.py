"""Folding a resampling that XNNPACK does not run into the kernel of the next convolution."""

from copy import copy
from functools import cache
from math import ceil, gcd, prod
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.slicing import ConcatLayer, PadLayer, SliceLayer
from opt_tool.dialects.barracuda.slots import C, H, N, W, get_slot_sizes, make_slot_shape
from opt_tool.dialects.barracuda.spatial import ConvLayer, ResizeLayer, SpaceToDepthLayer
from opt_tool.dialects.core.tensors import Array, get_ranked_shape
from opt_tool.targets.litert.size_estimates import estimate_shape
from opt_tool.targets.litert.window_support import extend_axes_to_2d, get_repeat_counts
from opt_tool.targets.litert.xnnpack.conv2d import (
    StaticConv2D,
    emit_concat,
    emit_conv2d,
    emit_interleave,
    get_static_size,
    match_static_conv,
)
from opt_tool.targets.litert.xnnpack.cost_model import (
    MIN_SPEEDUP,
    OPERATOR_COST,
    get_elementwise_cost,
    get_gemm_cost,
)
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, get_defining_layer
from opt_tool.transforms.rewriting.builders import emit_activation, emit_chain, emit_pad, emit_slice
from opt_tool.transforms.rewriting.driver import Replacement, Rules

RULES = Rules("barracuda")
FAST_MATH_RULES = Rules("barracuda")
"""Rules that enlarge the weights."""

_MAX_TAP_COUNT_RATIO = 2
_FOLDED_REPEAT_FACTOR = 2  # a larger factor needs quadratically more additions
_MAX_TAP_COUNT = 25
_OPERATORS_PER_ADD = 2  # the addition, and the slice or concatenation of its operands


def _match_spatial_slices(value: SSAValue) -> tuple[SSAValue, list[range]]:
    """Return the source of a chain of slices along H and W, and the selected rows and columns."""
    slice_range_maps = []
    while (layer := get_defining_layer(value, SliceLayer)) is not None:
        if not set(layer.axes) <= {H, W} or None in layer.get_ranges().values():
            break
        slice_range_maps.append(layer.get_ranges())
        value = layer.input
    index_ranges = [range(0 if size is None else size) for size in get_slot_sizes(value, (H, W))]
    for ranges_by_slot in reversed(slice_range_maps):
        for index, slot in enumerate((H, W)):
            if (indices := ranges_by_slot.get(slot)) is not None:
                index_ranges[index] = index_ranges[index][
                    indices.start : indices.stop if indices.stop >= 0 else None : indices.step
                ]
    return value, index_ranges


def _match_space_to_depth(value: SSAValue) -> tuple[SSAValue, Array] | None:
    """Return the input of a space-to-depth, and the channels in `value` per pixel of a block."""
    if (channel_count := get_ranked_shape(value)[C]) is None:
        return None
    channel_indices = np.arange(channel_count)
    if layer := get_defining_layer(value, SpaceToDepthLayer):
        block_size = layer.block
        if layer.mode == "DCR":
            return layer.input, channel_indices.reshape(block_size, block_size, -1)
        return layer.input, channel_indices.reshape(-1, block_size, block_size).transpose(1, 2, 0)
    if (concat_layer := get_defining_layer(value, ConcatLayer)) is None or concat_layer.axis != C:
        return None
    slice_inputs, input_ranges = zip(*map(_match_spatial_slices, concat_layer.inputs))
    slice_steps, source_shape = (
        [indices.step for indices in input_ranges[0]],
        get_ranked_shape(slice_inputs[0]),
    )
    if (
        len(set(slice_inputs)) > 1
        or min(slice_steps) < 1
        or prod(slice_steps) != len(input_ranges)
        or len(input_ranges) == 1
    ):
        return None
    if any(
        size != step * len(indices)
        for size, step, indices in zip(source_shape[H:C], slice_steps, input_ranges[0])
    ):
        return None
    phase_ranges = [
        [
            range(row, get_static_size(slice_inputs[0], H), slice_steps[0]),
            range(column, get_static_size(slice_inputs[0], W), slice_steps[1]),
        ]
        for row, column in np.ndindex(*slice_steps)
    ]
    if any(phase_range not in input_ranges for phase_range in phase_ranges):
        return None
    phase_order = [input_ranges.index(phase_range) for phase_range in phase_ranges]
    return slice_inputs[0], channel_indices.reshape(len(input_ranges), -1)[phase_order].reshape(
        *slice_steps, -1
    )


@RULES("conv")
def fold_space_to_depth(layer: ConvLayer, rewriter: LayerRewriter) -> Replacement:
    """Multiply the kernel size and the strides by the block size."""
    x = layer.input
    match = _match_space_to_depth(x) if layer.groups == 1 and x.has_one_use() else None
    if match is None or (conv := match_static_conv(layer)) is None:
        return None
    source_value, channel_indices = match
    output_channel_count, kernel_height, kernel_width, _ = conv.weights.shape
    block_height, block_width, input_channel_count = channel_indices.shape
    weights = conv.weights[..., channel_indices].transpose(0, 1, 3, 2, 4, 5)
    return emit_conv2d(
        rewriter,
        source_value,
        weights.reshape(
            output_channel_count,
            kernel_height * block_height,
            kernel_width * block_width,
            input_channel_count,
        ),
        *conv.bias,
        strides=tuple(
            size * block_size
            for size, block_size in zip(conv.window.strides, (block_height, block_width))
        ),
        pads=tuple(
            size * block_size
            for size, block_size in zip(conv.window.pads, (block_height, block_width) * 2)
        ),
        activation=layer.activation,
    )


class _RepeatedInput(NamedTuple):
    """The input of `conv`: `source_value`, upsampled by `repeat_factors` and padded by `pads`."""

    conv: StaticConv2D
    source_value: SSAValue
    repeat_factors: tuple[int, ...]
    pads: tuple[int, ...]


def _match_repeated_input(layer: ConvLayer, rewriter: LayerRewriter) -> _RepeatedInput | None:
    x = layer.input
    pad_layer = get_defining_layer(x, PadLayer)
    resize_layer = get_defining_layer(pad_layer.input if pad_layer else x, ResizeLayer)
    if (
        resize_layer is None
        or resize_layer.get_spatial_rank() > 2
        or not resize_layer.result.has_one_use()
    ):
        return None
    conv, repeat_counts = match_static_conv(layer), get_repeat_counts(resize_layer)
    if conv is None or repeat_counts is None or layer.groups != 1 or max(layer.strides) > 1:
        return None
    repeat_factors, source_value, pads = (
        extend_axes_to_2d(repeat_counts),
        resize_layer.input,
        conv.window.pads,
    )
    if pad_layer is not None:  # equivalent to edge padding before the resize, then a crop
        padding_by_slot = pad_layer.get_padding_by_slot()
        if (
            not padding_by_slot
            or pad_layer.mode not in ("edge", "reflect")
            or any(pads)
            or padding_by_slot.keys() - {H, W}
        ):
            return None
        pad_widths = [
            padding_by_slot.get(slot, (0, 0))[side_index]
            for side_index in (0, 1)
            for slot in (H, W)
        ]
        if not all(0 <= width < factor for width, factor in zip(pad_widths, repeat_factors * 2)):
            return None
        edge_pads = tuple(min(width, 1) for width in pad_widths)
        source_value = rewriter.emit("pad", source_value, axes=(H, W), pads=edge_pads, mode="edge")
        pads = tuple(
            pad_width - edge_width * factor
            for pad_width, edge_width, factor in zip(pad_widths, edge_pads, repeat_factors * 2)
        )
    return _RepeatedInput(conv, source_value, repeat_factors, pads)


@FAST_MATH_RULES("conv")
def convert_to_conv_transpose(layer: ConvLayer, rewriter: LayerRewriter) -> Replacement:
    """Sum the taps that read copies of one pixel, which gives a transposed convolution."""
    if (repeated_input := _match_repeated_input(layer, rewriter)) is None:
        return None
    conv, source_value, repeat_factors, pads = repeated_input
    kernel_shape = conv.window.kernel
    summed_kernel_shape = [size + factor - 1 for size, factor in zip(kernel_shape, repeat_factors)]
    if prod(summed_kernel_shape) > min(_MAX_TAP_COUNT_RATIO, prod(repeat_factors) - 1) * prod(
        kernel_shape
    ):
        return None
    crop_widths = tuple(size - 1 - pad_width for size, pad_width in zip(kernel_shape * 2, pads))
    if min(crop_widths) < 0:
        return None
    output_channel_count, *_, input_channel_count = conv.weights.shape
    summed_weights = np.zeros(
        (output_channel_count, *summed_kernel_shape, input_channel_count), np.float32
    )
    flipped_weights = conv.weights[:, ::-1, ::-1]
    for row, column in np.ndindex(*repeat_factors):
        summed_weights[:, row : row + kernel_shape[0], column : column + kernel_shape[1]] += (
            flipped_weights
        )
    weights_value = rewriter.emit_constant(
        summed_weights.reshape(make_slot_shape(summed_weights.shape, (N, H, W, C)))
    )
    parameters = {"strides": repeat_factors, "pads": crop_widths, "activation": layer.activation}
    return rewriter.emit("conv_transpose", source_value, weights_value, *conv.bias, **parameters)


def _sum_shifted_taps(
    rewriter: LayerRewriter,
    tap_values: list[SSAValue],
    slot: int,
    repeat_factor: int,
    start_index: int,
    result_size: int,
) -> SSAValue:
    """Emit the sum over k of `tap_values[k][(start_index + i + k) // repeat_factor]`.

    The index i is along `slot`, in `range(result_size)`.
    """
    phase_length = ceil(result_size / repeat_factor)

    @cache
    def slice_tap(tap_index: int, slice_start: int) -> SSAValue:
        return emit_slice(
            rewriter, tap_values[tap_index], {slot: slice(slice_start, slice_start + phase_length)}
        )

    phase_sums = [
        emit_chain(
            rewriter,
            "add",
            (slice_tap(k, (phase_start + k) // repeat_factor) for k in range(len(tap_values))),
        )
        for phase_start in range(start_index, start_index + repeat_factor)
    ]
    return emit_slice(
        rewriter, emit_interleave(rewriter, phase_sums, slot), {slot: slice(result_size)}
    )


def _try_emit_tap_products(
    repeated_input: _RepeatedInput, rewriter: LayerRewriter
) -> SSAValue | None:
    """Emit a dense layer per tap before the upsampling, if faster than `repeated_input.conv`."""
    conv, source_value, repeat_factors, pads = repeated_input
    output_channel_count, kernel_height, kernel_width, input_channel_count = conv.weights.shape
    result_sizes = conv.result_sizes
    # The padding of `source_value`, and the offset of the first window in its upsampled image.
    leading_pads = [
        max(ceil(pad_width / factor), 0) for pad_width, factor in zip(pads, repeat_factors)
    ]
    window_offsets = [
        pad_amount * factor - pad_width
        for pad_amount, factor, pad_width in zip(leading_pads, repeat_factors, pads)
    ]
    product_sizes = [
        ceil(result_size / factor) + (window_offset + factor + tap_count - 2) // factor
        for result_size, factor, window_offset, tap_count in zip(
            result_sizes, repeat_factors, window_offsets, (kernel_height, kernel_width)
        )
    ]
    batch_size, tap_count = estimate_shape(source_value)[N], kernel_height * kernel_width
    pixel_cost = batch_size * tap_count * input_channel_count * get_gemm_cost(output_channel_count)
    add_count = kernel_height * (kernel_width + repeat_factors[0]) * repeat_factors[1]
    rewritten_cost = prod(product_sizes) * pixel_cost + add_count * (
        _OPERATORS_PER_ADD
        * (
            get_elementwise_cost(batch_size * prod(product_sizes) * output_channel_count)
            + OPERATOR_COST
        )
    )
    if prod(result_sizes) * pixel_cost <= MIN_SPEEDUP * rewritten_cost:
        return None
    if not 1 < tap_count <= _MAX_TAP_COUNT or not np.isfinite(conv.weights).all():
        return None
    trailing_pads = [
        max(size - pad_amount - get_static_size(source_value, slot), 0)
        for size, pad_amount, slot in zip(product_sizes, leading_pads, (H, W))
    ]
    x = emit_pad(rewriter, source_value, (H, W), (*leading_pads, *trailing_pads))

    def multiply_tap(row: int, column: int) -> SSAValue:
        matrix = rewriter.emit_constant(
            conv.weights[:, row, column].reshape(
                make_slot_shape((output_channel_count, input_channel_count), (N, C))
            )
        )
        return rewriter.emit("dense", x, matrix, *(conv.bias if row == column == 0 else []))

    row_sums = []
    for row in range(kernel_height):
        tap_products = [multiply_tap(row, column) for column in range(kernel_width)]
        row_sums.append(
            _sum_shifted_taps(
                rewriter, tap_products, W, repeat_factors[1], window_offsets[1], result_sizes[1]
            )
        )
    return _sum_shifted_taps(
        rewriter, row_sums, H, repeat_factors[0], window_offsets[0], result_sizes[0]
    )


@RULES("conv")
def multiply_before_repeating(layer: ConvLayer, rewriter: LayerRewriter) -> Replacement:
    """Multiply each pixel before the upsampling, so that no product is repeated."""
    repeated_input = _match_repeated_input(layer, rewriter)
    tap_sum = None if repeated_input is None else _try_emit_tap_products(repeated_input, rewriter)
    return None if tap_sum is None else emit_activation(rewriter, layer, tap_sum)


def _match_even_upsampling(value: SSAValue) -> ResizeLayer | None:
    """Match a single-use 2D resize that repeats each pixel an even number of times per axis."""
    resize_layer = get_defining_layer(value, ResizeLayer)
    if resize_layer is None or resize_layer.get_spatial_rank() != 2 or not value.has_one_use():
        return None
    repeat_counts = get_repeat_counts(resize_layer)
    return (
        resize_layer if repeat_counts and gcd(*repeat_counts) % _FOLDED_REPEAT_FACTOR == 0 else None
    )


def _emit_partial_upsampling(rewriter: LayerRewriter, resize_layer: ResizeLayer) -> SSAValue:
    """Emit `resize_layer` with its repeat counts divided by `_FOLDED_REPEAT_FACTOR`."""
    scales = tuple(
        factor / _FOLDED_REPEAT_FACTOR for factor in get_repeat_counts(resize_layer) or ()
    )
    return (
        rewriter.emit("resize", resize_layer.input, scales=scales)
        if max(scales) > 1
        else resize_layer.input
    )


@RULES("conv")
def split_upsampled_channels(layer: ConvLayer, rewriter: LayerRewriter) -> Replacement:
    """Apply `multiply_before_repeating` to the upsampled inputs of a concat, as in a U-Net."""
    concat_layer = get_defining_layer(layer.input, ConcatLayer)
    if concat_layer is None or concat_layer.axis != C or not layer.input.has_one_use():
        return None
    resize_layers = [_match_even_upsampling(value) for value in concat_layer.inputs]
    if not any(resize_layers) or layer.groups != 1 or max(layer.strides) > 1:
        return None
    channel_counts = [get_ranked_shape(value)[C] for value in concat_layer.inputs]
    if not all(channel_counts) or (conv := match_static_conv(layer)) is None:
        return None
    is_upsampled = np.repeat(
        [resize_layer is not None for resize_layer in resize_layers], np.array(channel_counts)
    )
    direct_inputs = [
        value
        for value, resize_layer in zip(concat_layer.inputs, resize_layers)
        if resize_layer is None
    ]
    upsampled_conv = copy(conv)
    upsampled_conv.weights = conv.weights.compress(is_upsampled, axis=3)
    upsampled_conv.bias = [] if direct_inputs else conv.bias
    source_value = emit_concat(
        rewriter,
        [
            _emit_partial_upsampling(rewriter, resize_layer)
            for resize_layer in resize_layers
            if resize_layer
        ],
        C,
    )
    repeated_input = _RepeatedInput(
        upsampled_conv, source_value, (_FOLDED_REPEAT_FACTOR,) * 2, conv.window.pads
    )
    if (result := _try_emit_tap_products(repeated_input, rewriter)) is None:
        return None
    if direct_inputs:
        direct_result = emit_conv2d(
            rewriter,
            emit_concat(rewriter, direct_inputs, C),
            conv.weights.compress(~is_upsampled, axis=3),
            *conv.bias,
            strides=conv.window.strides,
            pads=conv.window.pads,
        )
        result = rewriter.emit("add", result, direct_result)
    return emit_activation(rewriter, layer, result)
