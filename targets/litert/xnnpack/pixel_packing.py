"""Computing adjacent result pixels as the channels of one pixel, to fill XNNPACK's tile.

The rewrite copies no data, but requires fast math: the zeros that pad the kernel propagate NaN.
"""

from functools import partial
from math import ceil

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.slots import N, W
from opt_tool.dialects.barracuda.spatial import ConvLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_ranked_shape
from opt_tool.targets.litert.size_estimates import estimate_shape
from opt_tool.targets.litert.xnnpack.conv2d import StaticConv2D, emit_conv2d, get_static_size
from opt_tool.targets.litert.xnnpack.cost_model import MIN_SPEEDUP, TILE_WIDTH, get_conv_cost
from opt_tool.targets.litert.xnnpack.size_budget import (
    OPERATOR_BYTES,
    RewriteVariant,
    count_freed_bytes,
)
from opt_tool.targets.litert.xnnpack.tap_packing import estimate_exact_cost, match_narrow_conv
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import emit_slice, replace_dims

_ADDED_OPERATOR_COUNT = 6


def _get_receptive_width(conv: StaticConv2D, pixel_count: int) -> int:
    """Return the number of input columns that `pixel_count` adjacent result pixels read."""
    return conv.window.kernel[1] + (pixel_count - 1) * conv.window.strides[1]


def _estimate_packed_cost(conv: StaticConv2D, batch_size: int, pixel_count: int) -> int:
    output_channel_count, kernel_height, _, input_channel_count = conv.weights.shape
    height, width = conv.result_sizes
    return get_conv_cost(
        batch_size * height * ceil(width / pixel_count),
        kernel_height * _get_receptive_width(conv, pixel_count),
        input_channel_count,
        pixel_count * output_channel_count,
    )


def find_variants(layer: ConvLayer) -> list[RewriteVariant]:
    """Return a variant per pixel count with a speedup above `MIN_SPEEDUP` over the last variant.

    The first variant is compared with the result of `pack_taps`.
    """
    conv = match_narrow_conv(layer)
    if conv is None or any(get_constant(bias_vector) is None for bias_vector in conv.bias):
        return []
    batch_size, variants = estimate_shape(layer.result)[N], []
    exact_cost = min_cost = estimate_exact_cost(conv, batch_size)
    column_bytes = conv.weights.nbytes // conv.window.kernel[1]
    for pixel_count in range(2, TILE_WIDTH // len(conv.weights) + 1):
        packed_cost = _estimate_packed_cost(conv, batch_size, pixel_count)
        if min_cost > MIN_SPEEDUP * packed_cost:
            min_cost = packed_cost
            weight_bytes = column_bytes * pixel_count * _get_receptive_width(conv, pixel_count)
            added_bytes = (
                weight_bytes + _ADDED_OPERATOR_COUNT * OPERATOR_BYTES - count_freed_bytes(layer)
            )
            rule = partial(_pack_pixels, pixel_count=pixel_count)
            variants.append(RewriteVariant(exact_cost - packed_cost, added_bytes, rule))
    return variants


def _pack_pixels(layer: ConvLayer, rewriter: LayerRewriter, pixel_count: int) -> SSAValue:
    conv = match_narrow_conv(layer)
    assert conv is not None
    output_channel_count, kernel_height, kernel_width, input_channel_count = conv.weights.shape
    (top_pad, left_pad, bottom_pad, _), (stride_h, stride_w) = conv.window.pads, conv.window.strides
    packed_kernel_shape = kernel_height, _get_receptive_width(conv, pixel_count)
    packed_weights = np.zeros(
        (pixel_count, output_channel_count, *packed_kernel_shape, input_channel_count), np.float32
    )
    for pixel_index in range(pixel_count):
        start_column = pixel_index * stride_w
        packed_weights[pixel_index, :, :, start_column : start_column + kernel_width] = conv.weights
    result_width = conv.result_sizes[1]
    padded_width = _get_receptive_width(conv, ceil(result_width / pixel_count) * pixel_count)
    packed_result = emit_conv2d(
        rewriter,
        conv.input,
        packed_weights.reshape(-1, *packed_kernel_shape, input_channel_count),
        *(
            rewriter.emit_constant(np.tile(bias_vector, pixel_count))
            for bias_vector in map(get_constant, conv.bias)
            if bias_vector is not None
        ),
        strides=(stride_h, stride_w * pixel_count),
        pads=(top_pad, left_pad, bottom_pad, max(padded_width - left_pad - conv.input_sizes[1], 0)),
        activation=layer.activation,
    )
    unpacked_width = get_static_size(packed_result, W) * pixel_count
    unpacked_shape = replace_dims(get_ranked_shape(layer.result), {W: unpacked_width})
    unpacked_result = rewriter.emit_reshape(packed_result, unpacked_shape)
    return emit_slice(rewriter, unpacked_result, {W: slice(result_width)})
