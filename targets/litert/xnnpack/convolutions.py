"""Rewriting transposed and grouped convolutions with constant weights for XNNPACK's kernels."""

from math import ceil

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.slots import C, H, N, W, get_slot_sizes
from opt_tool.dialects.barracuda.spatial import ConvLayer, ConvTransposeLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.targets.litert.window_support import extend_axes_to_2d, get_transposed_crops
from opt_tool.targets.litert.xnnpack.conv2d import (
    emit_conv2d,
    emit_interleave,
    emit_weights,
    get_static_size,
    match_conv,
)
from opt_tool.targets.litert.xnnpack.cost_model import (
    MIN_SPEEDUP,
    TILE_WIDTH,
    get_elementwise_cost,
    get_gemm_cost,
)
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import (
    emit_activation,
    emit_chain,
    emit_slice,
    replace_dims,
)
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.sizes import emit_dynamic_reshape, emit_sizes

DEPTH_TO_SPACE_RULES = Rules("barracuda")
RULES = Rules("barracuda")
FAST_MATH_RULES = Rules("barracuda")
"""Rules that multiply inputs by inserted zeros, which propagates NaN and infinity."""

_MAX_PHASE_COUNT = 64


@DEPTH_TO_SPACE_RULES("conv_transpose")
def convert_to_depth_to_space(layer: ConvTransposeLayer, rewriter: LayerRewriter) -> Replacement:
    """Compute all phases with one dense layer, if a layer per phase would not fill its tiles.

    Requires one group, no padding, and a square kernel whose size equals the strides.
    """
    if layer.groups > 1 or layer.get_spatial_rank() != 2 or (conv := match_conv(layer)) is None:
        return None
    output_channel_count, block_size, _, input_channel_count = conv.weights.shape
    if {*conv.window.kernel, *conv.window.strides} != {block_size} or block_size == 1:
        return None
    dense_channel_count = block_size**2 * output_channel_count
    phase_cost = input_channel_count * block_size**2 * get_gemm_cost(output_channel_count)
    dense_cost = input_channel_count * get_gemm_cost(dense_channel_count) + get_elementwise_cost(
        dense_channel_count
    )
    if np.any(get_transposed_crops(layer)) or phase_cost <= MIN_SPEEDUP * dense_cost:
        return None
    matrix = conv.weights.transpose(1, 2, 0, 3).reshape(dense_channel_count, input_channel_count)
    phase_products = rewriter.emit("dense", conv.input, emit_weights(rewriter, matrix, (N, C)))
    result = rewriter.emit("depth_to_space", phase_products, block=block_size, mode="DCR")
    return emit_activation(rewriter, layer, emit_chain(rewriter, "add", [result, *conv.bias]))


@FAST_MATH_RULES("conv_transpose")
def split_padded_phases(layer: ConvTransposeLayer, rewriter: LayerRewriter) -> Replacement:
    """Zero-pad the kernel until all phases have the same column count."""
    return _split_phases(layer, rewriter, is_column_merged=layer.groups == 1, is_kernel_padded=True)


@RULES("conv_transpose")
def split_row_phases(layer: ConvTransposeLayer, rewriter: LayerRewriter) -> Replacement:
    """Emit a convolution per row phase, with the column phases as its channels.

    Requires one group, because the channels of a group must be contiguous.
    """
    return _split_phases(layer, rewriter, is_column_merged=True) if layer.groups == 1 else None


@RULES("conv_transpose")
def split_pixel_phases(layer: ConvTransposeLayer, rewriter: LayerRewriter) -> Replacement:
    """Emit a convolution per phase. The phases share the bias, and may differ in kernel size."""
    return _split_phases(layer, rewriter, is_column_merged=False)


def _split_phases(
    layer: ConvTransposeLayer,
    rewriter: LayerRewriter,
    *,
    is_column_merged: bool,
    is_kernel_padded: bool = False,
) -> Replacement:
    """Emit a convolution per phase (offset within a stride). TRANSPOSE_CONV is 3x as slow.

    With `is_column_merged`, the columns within a stride are the channels of one convolution, which
    are already in pixel order.
    """
    conv = match_conv(layer)
    if conv is None or min(conv.window.pads) < 0:
        return None
    (top_pad, left_pad, _, _), (stride_h, stride_w) = conv.window.pads, conv.window.strides
    _, kernel_height, kernel_width, _ = conv.weights.shape
    crop_widths = extend_axes_to_2d(get_transposed_crops(layer), (0, 0))
    # The result height is `input height * stride_h + extra_height`, and likewise the width.
    extra_height, extra_width = (
        kernel_height - stride_h - sum(crop_widths[0]),
        kernel_width - stride_w - sum(crop_widths[1]),
    )
    column_offset = left_pad % stride_w
    phase_size_offsets = (
        ceil(extra_height / stride_h),
        ceil((column_offset + extra_width) / stride_w),
    )
    bias_arrays = [get_constant(bias_vector) for bias_vector in conv.bias]
    start_indices = (top_pad + stride_h - 1) // stride_h, left_pad // stride_w
    if any(bias_vector is None for bias_vector in bias_arrays):
        return None
    input_sizes = get_slot_sizes(conv.input, (H, W))
    if any(
        size is not None and start_index >= size
        for start_index, size in zip(start_indices, input_sizes)
    ):
        return None
    merged_column_count = stride_w if is_column_merged else 1
    if stride_h * stride_w > _MAX_PHASE_COUNT * merged_column_count:
        return None
    weights = conv.weights
    if is_kernel_padded:
        weights = np.pad(
            weights,
            [(0, 0), (0, max(stride_h - kernel_height, 0)), (0, -kernel_width % stride_w), (0, 0)],
        )
    elif (
        kernel_height < stride_h
        or kernel_width < stride_w
        or kernel_width % merged_column_count
        or not np.isfinite(weights).all()
    ):
        # The kernel is smaller than the stride, `merged_column_count` does not divide its width,
        # or the zero padding would be multiplied by a non-finite weight.
        return None
    tiled_bias = [
        rewriter.emit_constant(np.tile(bias_vector, merged_column_count))
        for bias_vector in bias_arrays
        if bias_vector is not None
    ]

    def emit_column_phase(row_index: int, first_column: int) -> SSAValue:
        phase_kernels = [
            weights[:, row_index % stride_h :: stride_h, column_index::stride_w][:, ::-1, ::-1]
            for column_index in range(first_column, first_column + merged_column_count)
        ]
        input_offsets = row_index // stride_h, left_pad // stride_w
        leading_pads = [
            size - 1 - input_offset
            for size, input_offset in zip(phase_kernels[0].shape[1:], input_offsets)
        ]
        trailing_pads = [
            size_offset + input_offset
            for size_offset, input_offset in zip(phase_size_offsets, input_offsets)
        ]
        parameters = {
            "strides": (1, 1),
            "pads": (*leading_pads, *trailing_pads),
            "groups": layer.groups,
        }
        merged_kernel = np.concatenate(phase_kernels)
        return emit_conv2d(
            rewriter,
            conv.input,
            merged_kernel,
            *tiled_bias,
            activation=layer.activation,
            **parameters,
        )

    def emit_row_phase(row_index: int) -> SSAValue:
        column_phases = [
            emit_column_phase(row_index, column_index)
            for column_index in range(0, stride_w, merged_column_count)
        ]
        phase_result, sizes = column_phases[0], emit_sizes(rewriter, column_phases[0])
        if len(column_phases) > 1:
            phase_result = rewriter.emit("concat", *column_phases, axis=C)
        if stride_w == 1:
            return phase_result
        size_overrides = {W: sizes[W] * stride_w, C: len(weights)}
        return emit_dynamic_reshape(rewriter, phase_result, replace_dims(sizes, size_overrides))

    interleaved_rows = emit_interleave(
        rewriter, [emit_row_phase(top_pad + index) for index in range(stride_h)], H
    )
    row_stop_index = extra_height - phase_size_offsets[0] * stride_h
    column_stop_index = column_offset + extra_width - phase_size_offsets[1] * stride_w
    crop_slices = {
        H: slice(row_stop_index or None),
        W: slice(column_offset, column_stop_index or None),
    }
    return emit_slice(rewriter, interleaved_rows, crop_slices)


@FAST_MATH_RULES("conv")
def merge_narrow_groups(layer: ConvLayer, rewriter: LayerRewriter) -> Replacement:
    """Merge adjacent groups, with zero weights between them, up to `TILE_WIDTH // 2` outputs."""
    group_count = layer.groups
    if group_count == 1 or not (
        output_channel_count := get_static_size(layer.weights, N) // group_count
    ):
        return None
    merge_factor = max(
        (
            candidate_count
            for candidate_count in range(1, TILE_WIDTH // 2 // output_channel_count + 1)
            if group_count % candidate_count == 0
        ),
        default=1,
    )
    if merge_factor == 1 or layer.is_depthwise or (conv := match_conv(layer)) is None:
        return None
    _, kernel_height, kernel_width, input_channel_count = conv.weights.shape
    group_weights = conv.weights.reshape(
        -1, merge_factor, output_channel_count, kernel_height, kernel_width, input_channel_count
    )
    merged_weights = np.zeros(
        (*group_weights.shape[:-1], merge_factor, input_channel_count), np.float32
    )
    for index in range(merge_factor):
        merged_weights[:, index, ..., index, :] = group_weights[:, index]
    return emit_conv2d(
        rewriter,
        conv.input,
        merged_weights.reshape(-1, kernel_height, kernel_width, merge_factor * input_channel_count),
        *conv.bias,
        groups=group_count // merge_factor,
        strides=conv.window.strides,
        pads=conv.window.pads,
        activation=layer.activation,
    )
