"""Upsampling by integer factors with operators that XNNPACK runs.

XNNPACK runs neither RESIZE_NEAREST_NEIGHBOR nor the gathers that a cubic resize decomposes into.
"""

from functools import cache

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import DequantizeLayer
from opt_tool.dialects.barracuda.slots import C, W
from opt_tool.dialects.barracuda.spatial import ResizeLayer
from opt_tool.dialects.core.tensors import get_dtype, get_ranked_shape
from opt_tool.targets.litert.window_support import extend_axes_to_2d, get_repeat_counts
from opt_tool.targets.litert.xnnpack.conv2d import emit_concat, emit_interleave, get_static_size
from opt_tool.transforms.decomposition.limits import MAX_TABLE_SIZE
from opt_tool.transforms.decomposition.resampling import (
    AxisResize,
    Taps,
    compute_taps,
    get_axis_resizes,
)
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, get_defining_layer
from opt_tool.transforms.rewriting.builders import emit_chain, emit_slice, is_reshapable
from opt_tool.transforms.rewriting.driver import Replacement, Rules

CUBIC_RULES = Rules("barracuda")
NEAREST_RULES = Rules("barracuda")

_MAX_CONCAT_INPUT_COUNT = 4  # XNNPACK does not run a concatenation of more than 5 inputs
# With more channels, the copies cost more than the built-in kernel's overhead per pixel.
_MAX_NEAREST_CHANNEL_COUNT = 32
_CUBIC_TAP_COUNT = 4
_MAX_CUBIC_SCALE_FACTOR = 8
_MIN_CUBIC_INPUT_SIZE = 8
_REFERENCE_INDEX = 2  # the lowest input index whose phases read no clamped index
_COORDINATE_ROUNDING_ERROR = 2.0**-21
"""A bound on the weight error that float32 source coordinates cause, per input element."""


def _match_periodic_taps(layer: ResizeLayer, axis_resize: AxisResize) -> Taps | None:
    """Return the taps of each phase, relative to the input index, if the taps are periodic."""
    input_size, result_size, _ = axis_resize
    scale_factor, remainder = divmod(result_size, input_size)
    if (
        remainder
        or not 1 < scale_factor <= _MAX_CUBIC_SCALE_FACTOR
        or input_size < _MIN_CUBIC_INPUT_SIZE
    ):
        return None
    if result_size * _CUBIC_TAP_COUNT > MAX_TABLE_SIZE:
        return None
    tap_indices, tap_weights = (
        tap_array.reshape(-1, input_size, scale_factor)
        for tap_array in compute_taps(layer, axis_resize)
    )
    index_offsets = tap_indices[:, _REFERENCE_INDEX] - _REFERENCE_INDEX
    periodic_indices = (index_offsets[:, None] + np.arange(input_size)[:, None]).clip(
        0, input_size - 1
    )
    weight_error = np.abs(tap_weights - tap_weights[:, _REFERENCE_INDEX, None]).max()
    if (
        tap_indices != periodic_indices
    ).any() or weight_error > input_size * _COORDINATE_ROUNDING_ERROR:
        return None
    return Taps(index_offsets, tap_weights[:, _REFERENCE_INDEX])


def _emit_phase_sums(rewriter: LayerRewriter, x: SSAValue, slot: int, taps: Taps) -> SSAValue:
    input_size, pad_width = get_static_size(x, slot), int(np.abs(taps.indices).max())
    padded_input = rewriter.emit("pad", x, axes=(slot,), pads=(pad_width, pad_width), mode="edge")

    @cache
    def emit_shifted_input(index_offset: int) -> SSAValue:
        start_index = pad_width + index_offset
        return emit_slice(
            rewriter, padded_input, {slot: slice(start_index, start_index + input_size)}
        )

    def emit_product(index_offset: int, weight: float) -> SSAValue:
        weight_constant = rewriter.emit_constant(weight, np.float32)
        return rewriter.emit("mul", emit_shifted_input(index_offset), weight_constant)

    phase_results = [
        emit_chain(rewriter, "add", map(emit_product, index_offsets.tolist(), weights))
        for index_offsets, weights in zip(taps.indices.T, taps.weights.T)
    ]
    return emit_interleave(rewriter, phase_results, slot)


@CUBIC_RULES("resize")
def split_cubic_phases(layer: ResizeLayer, rewriter: LayerRewriter) -> Replacement:
    """Compute each phase (result index modulo the scale) as a weighted sum of shifted slices.

    Requires a float32 `layer` in 1D or 2D, whose taps have a period equal to the scale.
    """
    if layer.mode != "cubic" or get_dtype(layer.result) != "float32":
        return None
    if layer.get_spatial_rank() > 2 or (axis_resizes := get_axis_resizes(layer)) is None:
        return None
    x: SSAValue = layer.input
    # W precedes H, because interleaving along W copies pixel by pixel.
    for slot, axis_resize in sorted(axis_resizes.items(), reverse=True):
        if axis_resize.scale == 1:
            continue
        if (taps := _match_periodic_taps(layer, axis_resize)) is None:
            return None
        x = _emit_phase_sums(rewriter, x, slot, taps)
    return x


@NEAREST_RULES("resize")
def convert_nearest_to_concat(layer: ResizeLayer, rewriter: LayerRewriter) -> Replacement:
    """Repeat pixels and rows with concatenations. Requires a float32 `layer` in 1D or 2D."""
    result_shape = get_ranked_shape(layer.result)
    if get_dtype(layer.result) != "float32" or layer.get_spatial_rank() > 2:
        return None
    channel_count = result_shape[C]
    if not channel_count or channel_count > _MAX_NEAREST_CHANNEL_COUNT:
        return None
    if get_defining_layer(layer.input, DequantizeLayer):  # `layer` may run in int8
        return None
    repeat_counts = get_repeat_counts(layer)
    if not repeat_counts or max(repeat_counts) > _MAX_CONCAT_INPUT_COUNT:
        return None
    row_factor, column_factor = extend_axes_to_2d(repeat_counts)
    repeated_pixels = emit_concat(rewriter, [layer.input] * column_factor, C)
    repeated_rows = emit_concat(rewriter, [repeated_pixels] * row_factor, W)
    return (
        rewriter.emit_reshape(repeated_rows, result_shape) if is_reshapable(layer.result) else None
    )
