"""Decomposition of `resize` at run-time sizes. The graph computes the indices and weights."""

from functools import reduce
from math import ceil
from operator import add, and_
from typing import NamedTuple

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.slots import get_slot_sizes
from opt_tool.dialects.barracuda.spatial import ResizeLayer
from opt_tool.dialects.core.tensors import is_float
from opt_tool.dialects.core.windows import scale_size_in_float32
from opt_tool.transforms.decomposition.limits import require_unroll_count
from opt_tool.transforms.decomposition.registry import register_decomposition
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import clone_layer_with
from opt_tool.transforms.rewriting.driver import Replacement
from opt_tool.transforms.rewriting.expressions import Expression
from opt_tool.transforms.rewriting.sizes import (
    Size,
    emit_dynamic_slice,
    emit_index_vector,
    emit_scalar_size,
    emit_size,
    get_parameter_sizes,
)


class DynamicAxisResize(NamedTuple):
    """The resize of one slot.

    `scale` is a float32 scalar, a constant, or None if the layer has `sizes` instead of `scales`.
    """

    slot: int
    input_size: Size
    output_size: Size
    scale: Expression | float | None


class ResizeParameters(NamedTuple):
    """The parameters of `barracuda.resize` other than `scales` and `sizes`."""

    mode: str
    coordinates: str
    rounding: str
    cubic_coeff_a: float
    exclude_outside: bool
    antialias: bool


def _has_dynamic_size(layer: ResizeLayer) -> bool:
    return None in layer.sizes + get_slot_sizes(layer.input, layer.spatial_slots)


def emit_scaled_size(size: Size, scale: Expression | float) -> Size:
    """Emit `size * scale`, computed in float32 and truncated."""
    if isinstance(scale, Expression):
        return (emit_scalar_size(scale.rewriter, size).cast("float32") * scale).cast("int64")
    if isinstance(size, int):
        return scale_size_in_float32(size, scale)
    return size * int(scale) if scale.is_integer() else (size.cast("float32") * scale).cast("int64")


def _emit_axis_resizes(layer: ResizeLayer, rewriter: LayerRewriter) -> list[DynamicAxisResize]:
    output_sizes, axis_resizes = get_parameter_sizes(rewriter, layer, layer.sizes), []
    for axis, slot in enumerate(layer.spatial_slots):
        input_size = emit_size(rewriter, layer.input, slot)
        scale = layer.scales[axis] if layer.scales else None
        output_size = output_sizes[axis] if scale is None else emit_scaled_size(input_size, scale)
        axis_resizes.append(DynamicAxisResize(slot, input_size, output_size, scale))
    return axis_resizes


@register_decomposition("pytorch_half_pixel", "resize")
def decompose_pytorch_half_pixel(layer: ResizeLayer, rewriter: LayerRewriter) -> Replacement:
    """Rewrite `coordinates` as `half_pixel`.

    In each slot where the result size is 1, the input is first cropped to its first element.
    """
    if layer.coordinates != "pytorch_half_pixel" or layer.mode != "linear" or layer.antialias:
        return None
    if not layer.sizes or not _has_dynamic_size(layer):
        return None
    bounds_by_slot: dict[int, tuple[Size, Size]] = {
        slot: (
            0,
            (
                (emit_scalar_size(rewriter, output_size) - 1).min(1)
                * emit_scalar_size(rewriter, input_size)
            ).max(1),
        )
        for slot, input_size, output_size, _ in _emit_axis_resizes(layer, rewriter)
        if not isinstance(output_size, int) or output_size == 1
    }
    x = emit_dynamic_slice(rewriter, layer.input, bounds_by_slot) if bounds_by_slot else layer.input
    return clone_layer_with(rewriter, layer, x, *layer.dynamic_values, coordinates="half_pixel")


def _emit_input_coordinates(
    coordinate_mode: str,
    output_indices: Expression,
    input_size: Expression,
    output_size: Expression,
    scale: Expression,
) -> Expression:
    """Map `output_indices` to input coordinates, with the float32 rounding of ONNX Runtime."""
    if coordinate_mode == "asymmetric":
        return output_indices / scale
    if coordinate_mode == "align_corners":
        return output_indices * (input_size - 1) / (output_size - 1).max(1)
    centers = (output_indices + 0.5) / scale
    if coordinate_mode == "half_pixel_symmetric":
        centers += input_size * 0.5 * (1 - output_size / (scale * input_size))
    return (
        (centers - 0.5) * (output_size - 1).min(1)
        if coordinate_mode == "pytorch_half_pixel"
        else centers - 0.5
    )


def _emit_rounding(rounding: str, coordinates: Expression) -> Expression:
    if rounding in ("floor", "ceil"):
        return coordinates.emit_op(rounding)
    floor_coordinates = coordinates.floor()
    comparison_kind = "greater" if rounding == "round_prefer_floor" else "greater_equal"
    return floor_coordinates + (coordinates - floor_coordinates).emit_op(comparison_kind, 0.5).cast(
        "float32"
    )


def _emit_tap_weights(parameters: ResizeParameters, distance: Expression) -> Expression:
    if parameters.mode == "linear":
        return (1 - distance).max(0)
    cubic_coefficient, distance = parameters.cubic_coeff_a, distance.min(2)
    inner_weights = (
        (cubic_coefficient + 2) * distance - (cubic_coefficient + 3)
    ) * distance * distance + 1
    outer_weights = cubic_coefficient * (((distance - 5) * distance + 8) * distance - 4)
    return outer_weights.select_elements(distance > 1, inner_weights)


def _emit_axis_resize(
    parameters: ResizeParameters,
    x: Expression,
    axis_resize: DynamicAxisResize,
    is_identity: Expression | None,
) -> Expression:
    rewriter, slot = x.rewriter, axis_resize.slot
    input_size, output_size = (
        emit_scalar_size(rewriter, size).cast("float32") for size in axis_resize[1:3]
    )
    scale = (
        output_size / input_size
        if axis_resize.scale is None
        else input_size.wrap_operand(axis_resize.scale)
    )
    output_indices = emit_index_vector(rewriter, axis_resize.output_size, slot, "float32")
    coordinates = _emit_input_coordinates(
        parameters.coordinates, output_indices, input_size, output_size, scale
    )
    is_unscaled = is_identity
    if not isinstance(axis_resize.scale, float):
        is_unscaled = scale.equal(1) if is_identity is None else scale.equal(1) | is_identity
    if is_unscaled is not None:
        coordinates = output_indices.select_elements(is_unscaled, coordinates)
    last_index = input_size - 1

    def emit_samples(tap_indices: Expression) -> Expression:
        if is_unscaled is not None and parameters.mode != "nearest":  # avoids 0 * inf = NaN
            tap_indices = output_indices.select_elements(is_unscaled, tap_indices)
        clamped_indices = tap_indices.min(last_index).cast("int32").max(0)
        return x.gather(clamped_indices, axis=slot)

    if parameters.mode == "nearest":
        return emit_samples(_emit_rounding(parameters.rounding, coordinates))
    filter_scale = 1.0
    if parameters.antialias and isinstance(axis_resize.scale, float):
        filter_scale = min(axis_resize.scale, 1)
    filter_radius = ceil((1 if parameters.mode == "linear" else 2) / filter_scale)
    require_unroll_count(rewriter.op, 2 * filter_radius, "taps")
    floor_coordinates = coordinates.floor()
    tap_positions = [
        floor_coordinates + offset if offset else floor_coordinates
        for offset in range(1 - filter_radius, filter_radius + 1)
    ]
    weights = [
        _emit_tap_weights(parameters, (tap_position - coordinates).abs() * filter_scale)
        for tap_position in tap_positions
    ]
    if parameters.mode == "cubic" or parameters.antialias:
        if parameters.exclude_outside:
            in_bounds_masks = (
                tap_position.equal(tap_position.min(last_index).max(0)).cast("float32")
                for tap_position in tap_positions
            )
            weights = [weight * mask for weight, mask in zip(weights, in_bounds_masks)]
        weight_sum = reduce(add, weights)
        weights = [weight / weight_sum for weight in weights]
    return reduce(
        add,
        (
            emit_samples(tap_position) * tap_weight.cast(x.dtype)
            for tap_position, tap_weight in zip(tap_positions, weights)
        ),
    )


def emit_dynamic_resize(
    x: Expression, parameters: ResizeParameters, axis_resizes: list[DynamicAxisResize]
) -> SSAValue | None:
    """Apply `axis_resizes` to `x`.

    Unless `parameters.mode` is "nearest", returns None if `x` is not a float tensor, or if
    `parameters.antialias` is set and a `scale` in `axis_resizes` is not constant.
    """
    scales, rewriter = [axis_resize.scale for axis_resize in axis_resizes], x.rewriter
    if parameters.mode != "nearest":
        has_constant_scales = all(isinstance(scale, float) for scale in scales)
        if not is_float(x.dtype) or (parameters.antialias and not has_constant_scales):
            return None
    axis_resizes = [
        axis_resize
        for axis_resize in axis_resizes
        if axis_resize.scale != 1
        and (axis_resize.scale or axis_resize.input_size != axis_resize.output_size)
    ]

    def emit_has_unchanged_size(axis_resize: DynamicAxisResize) -> Expression:
        input_size = emit_scalar_size(rewriter, axis_resize.input_size)
        return input_size.equal(emit_scalar_size(rewriter, axis_resize.output_size))

    is_identity = None
    if (
        not parameters.antialias
        and axis_resizes
        and all(
            isinstance(axis_scale, Expression) or (axis_scale and 1 <= axis_scale < 2)
            for axis_scale in scales
        )
    ):
        # ONNX Runtime ignores the scales if no size changes.
        is_identity = reduce(and_, map(emit_has_unchanged_size, axis_resizes))
    for axis_resize in reversed(axis_resizes):
        if parameters.antialias:  # the same condition then applies to each axis separately
            is_downsampling = isinstance(axis_resize.scale, float) and axis_resize.scale < 1
            is_identity = None if is_downsampling else emit_has_unchanged_size(axis_resize)
        x = _emit_axis_resize(parameters, x, axis_resize, is_identity)
    return x.value


@register_decomposition("dynamic_resize", "resize")
def decompose_dynamic_resize(layer: ResizeLayer, rewriter: LayerRewriter) -> Replacement:
    if not _has_dynamic_size(layer):
        return None
    parameters = ResizeParameters(*(getattr(layer, name) for name in ResizeParameters._fields))
    x = Expression(rewriter, layer.input)
    return emit_dynamic_resize(x, parameters, _emit_axis_resizes(layer, rewriter))
