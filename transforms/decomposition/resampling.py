"""Decomposition of `resize` into gathers and weighted sums, one slot at a time."""

from math import ceil
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.slots import H, W, make_slot_shape
from opt_tool.dialects.barracuda.spatial import ResizeLayer
from opt_tool.dialects.core.tensors import Array, get_dtype, get_ranked_shape, is_float
from opt_tool.transforms.decomposition.limits import (
    MAX_TABLE_SIZE,
    require_table_size,
    require_unroll_count,
)
from opt_tool.transforms.decomposition.registry import register_decomposition
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import (
    collapse_shape_to_3d,
    emit_chain,
    emit_gather,
    is_reshapable,
    make_slot_vector,
    replace_dims,
)
from opt_tool.transforms.rewriting.driver import Replacement

_HALF = np.float32(0.5)
_MAX_UNROLLED_TAP_COUNT = 16


class AxisResize(NamedTuple):
    """The resize of one slot. An explicit `scale` may differ from `output_size / input_size`."""

    input_size: int
    output_size: int
    scale: np.float32

    @property
    def has_exact_scale(self) -> bool:
        return bool(self.scale == np.float32(self.output_size / self.input_size))


class Taps(NamedTuple):
    """Result element j is the sum over i of `weights[i, j] * input[indices[i, j]]`."""

    indices: Array
    weights: Array


def get_axis_resizes(layer: ResizeLayer) -> dict[int, AxisResize] | None:
    """Return the resize of each spatial slot of `layer`, or None if a size is dynamic or 0."""
    input_shape, result_shape = get_ranked_shape(layer.input), layer.infer_result_types()[0].shape
    resizes_by_slot = {}
    for axis, slot in enumerate(layer.spatial_slots):
        input_size, output_size = input_shape[slot], result_shape[slot]
        if not input_size or not output_size:
            return None
        scale = (
            layer.scales[axis] if layer.scales else np.float32(output_size) / np.float32(input_size)
        )
        resizes_by_slot[slot] = AxisResize(input_size, output_size, np.float32(scale))
    return resizes_by_slot


def _compute_input_coordinates(coordinate_mode: str, axis_resize: AxisResize) -> Array:
    """Compute each result element's input coordinate in float32, so ties match ONNX Runtime."""
    input_size, output_size, scale = axis_resize
    output_indices = np.arange(output_size, dtype=np.float32)
    if scale == 1:
        return output_indices
    if coordinate_mode == "asymmetric":
        return output_indices / scale
    if output_size == 1 and coordinate_mode in ("align_corners", "pytorch_half_pixel"):
        return output_indices
    if coordinate_mode == "align_corners":
        return output_indices * np.float32(input_size - 1) / np.float32(output_size - 1)
    centers: Array = (output_indices + _HALF) / scale
    if coordinate_mode == "half_pixel_symmetric":
        centers += np.float32(input_size / 2) * (
            1 - np.float32(output_size) / (scale * np.float32(input_size))
        )
    return centers - _HALF


def _round_coordinates(rounding: str, coordinates: Array) -> Array:
    float64_coordinates = coordinates.astype(np.float64)
    rounding_offset = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    return (np.ceil if rounding in ("ceil", "round_prefer_floor") else np.floor)(
        float64_coordinates + rounding_offset
    )


def _compute_cubic_weights(distance: Array, cubic_coefficient: float) -> Array:
    inner_weights = ((cubic_coefficient + 2) * distance - (cubic_coefficient + 3)) * distance**2 + 1
    outer_weights = cubic_coefficient * (((distance - 5) * distance + 8) * distance - 4)
    weights: Array = np.where(
        distance <= 1, inner_weights, np.where(distance < 2, outer_weights, 0)
    )
    return weights


def compute_taps(layer: ResizeLayer, axis_resize: AxisResize) -> Taps:
    filter_scale = min(float(axis_resize.scale), 1) if layer.antialias else 1
    filter_radius = ceil((1 if layer.mode == "linear" else 2) / filter_scale)
    require_table_size(
        layer, axis_resize.output_size * (1 if layer.mode == "nearest" else 2 * filter_radius)
    )
    coordinates, last_index = (
        _compute_input_coordinates(layer.coordinates, axis_resize),
        axis_resize.input_size - 1,
    )
    if layer.mode == "nearest":
        nearest_indices = _round_coordinates(layer.rounding, coordinates).clip(0, last_index)[None]
        return Taps(nearest_indices.astype(np.int32), np.ones(nearest_indices.shape))
    tap_indices = np.floor(coordinates) + np.arange(1 - filter_radius, filter_radius + 1)[:, None]
    distance = np.abs(tap_indices - coordinates) * filter_scale
    if layer.mode == "linear":
        weights = np.maximum(1 - distance, 0)
    else:
        weights = _compute_cubic_weights(distance, layer.cubic_coeff_a)
    if layer.exclude_outside and (layer.mode == "cubic" or layer.antialias):
        weights = weights * ((tap_indices >= 0) & (tap_indices <= last_index))
    is_tap_used = weights.any(axis=1)
    return Taps(
        tap_indices[is_tap_used].clip(0, last_index).astype(np.int32),
        weights[is_tap_used] / weights.sum(axis=0),
    )


def is_uniform_repeat(layer: ResizeLayer, axis_resize: AxisResize) -> bool:
    """Return whether the nearest resize `layer` repeats all input elements equally, in order."""
    if axis_resize.output_size % axis_resize.input_size or axis_resize.output_size > MAX_TABLE_SIZE:
        return False
    repeated_indices = np.arange(axis_resize.input_size).repeat(
        axis_resize.output_size // axis_resize.input_size
    )
    return np.array_equal(compute_taps(layer, axis_resize).indices[0], repeated_indices)


def _emit_tap_sum(rewriter: LayerRewriter, x: SSAValue, slot: int, taps: Taps) -> SSAValue:
    """Apply `taps` along `slot` with one gather and one reduction, for any number of taps."""
    input_shape, (tap_count, output_size) = get_ranked_shape(x), taps.indices.shape
    samples = emit_gather(rewriter, x, slot, taps.indices.ravel())
    samples = rewriter.emit_reshape(
        samples,
        replace_dims(collapse_shape_to_3d(input_shape, slot), {H: tap_count, W: output_size}),
    )
    weights = taps.weights.reshape(make_slot_shape([tap_count, output_size], (H, W)))
    weighted_samples = rewriter.emit("mul", samples, rewriter.emit_constant(weights, get_dtype(x)))
    weighted_sum = rewriter.emit("reduce_sum", weighted_samples, axes=(H,))
    return rewriter.emit_reshape(weighted_sum, replace_dims(input_shape, {slot: output_size}))


@register_decomposition("resize")
def decompose_resize(layer: ResizeLayer, rewriter: LayerRewriter) -> Replacement:
    """Rewrite `layer` as gathers and weighted sums.

    Requires static spatial sizes, and a float input unless `mode` is nearest.
    """
    x: SSAValue = layer.input
    resizes_by_slot, dtype = get_axis_resizes(layer), get_dtype(x)
    if resizes_by_slot is None or (layer.mode != "nearest" and not is_float(dtype)):
        return None
    if all(
        axis_resize.input_size == axis_resize.output_size
        for axis_resize in resizes_by_slot.values()
    ):
        return x  # regardless of the scales, as in ONNX Runtime
    # Downsample first, to keep the intermediate tensors small.
    for slot, axis_resize in sorted(resizes_by_slot.items(), key=lambda item: item[1].scale):
        # With `antialias`, ONNX Runtime ignores the scale of each axis whose size is unchanged.
        has_unchanged_size = axis_resize.input_size == axis_resize.output_size
        if axis_resize.scale == 1 or (layer.antialias and has_unchanged_size):
            continue
        tap_indices, tap_weights = compute_taps(layer, axis_resize)
        if len(tap_indices) > _MAX_UNROLLED_TAP_COUNT and is_reshapable(x):
            x = _emit_tap_sum(rewriter, x, slot, Taps(tap_indices, tap_weights))
            continue
        require_unroll_count(layer, len(tap_indices), "taps")
        terms = [emit_gather(rewriter, x, slot, tap_row) for tap_row in tap_indices]
        if len(terms) > 1:
            weight_vectors = (
                rewriter.emit_constant(make_slot_vector(slot, tap_row), dtype)
                for tap_row in tap_weights
            )
            terms = [
                rewriter.emit("mul", term, weight_vector)
                for term, weight_vector in zip(terms, weight_vectors)
            ]
        x = emit_chain(rewriter, "add", terms)
    return x
