"""Decompositions of `grid_sample` and `roi_align` into gathers and weighted sums."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from operator import add, mul
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.dialects.barracuda.slots import C, D, H, N, W, get_spatial_slots
from opt_tool.dialects.core.tensors import (
    MAX_EXACT_FLOAT32_INTEGER,
    get_dtype,
    is_float,
    make_tensor_type,
)
from opt_tool.transforms.analysis.magnitude import Magnitude, estimate_magnitude
from opt_tool.transforms.decomposition.limits import require_table_size
from opt_tool.transforms.decomposition.operator_view import (
    OperatorView,
    cast_size,
    emit_iota,
    reshape_to_slots,
    reshape_to_trailing_slots,
)
from opt_tool.transforms.decomposition.registry import register_decomposition
from opt_tool.transforms.decomposition.row_indices import emit_non_negative_gather
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import emit_cast, emit_pad, make_slot_vector
from opt_tool.transforms.rewriting.driver import Replacement
from opt_tool.transforms.rewriting.expressions import Expression
from opt_tool.transforms.rewriting.loops import emit_counted_loop
from opt_tool.transforms.rewriting.sizes import (
    Size,
    emit_scalar_size,
    emit_size,
    emit_sizes,
    multiply_sizes,
    split_sizes,
)

_CUBIC_COEFFICIENT = -0.75


class Tap(NamedTuple):
    """One neighbor of each sample point, along one axis."""

    coordinate: Expression
    """Integer values, stored in a float type."""
    weight: Expression | None
    """None represents a weight of 1."""


def _clamp_coordinate(x: Expression, lower_bound: int, upper_bound: Size) -> Expression:
    return (
        x.clip(min=lower_bound, max=upper_bound)
        if isinstance(upper_bound, int)
        else x.max(lower_bound).min(upper_bound)
    )


class _Image(NamedTuple):
    pixels: Expression
    """A matrix with a row for each pixel of the batch."""
    sizes: tuple[Size, ...]
    """The size of each slot before flattening."""


def _flatten_image(image: Expression) -> _Image:
    sizes = emit_sizes(image.rewriter, image.value)
    return _Image(reshape_to_trailing_slots(image, multiply_sizes(sizes[:C]), sizes[C]), sizes)


def _emit_weighted_pixels(
    image: _Image,
    batch_indices: Expression,
    taps_by_slot: dict[int, list[Tap]],
    point_sizes: dict[int, Size],
) -> Iterator[Expression]:
    """Yield the pixels that each combination of taps selects, multiplied by the tap weights.

    `batch_indices` and the taps broadcast to `point_sizes`. The channels remain in C.
    """
    pixels, image_sizes = image
    rewriter, pixel_count = pixels.rewriter, pixels.shape[W]
    index_dtype = offset_dtype = "int32"
    if isinstance(pixel_count, int) and pixel_count <= MAX_EXACT_FLOAT32_INTEGER:
        offset_dtype = "float32"  # float arithmetic is faster in the runtimes
    elif isinstance(pixel_count, int) and pixel_count >= 2**31:
        index_dtype = offset_dtype = "int64"

    def emit_offset(index: Expression, slot: int) -> Expression:
        stride = cast_size(multiply_sizes(image_sizes[slot + 1 : C]), offset_dtype)
        index = index.wrap_operand(emit_cast(rewriter, index.value, np.dtype(offset_dtype)))
        return index if stride == 1 else index * stride

    offset_taps = [
        [Tap(emit_offset(index, slot), weight) for index, weight in taps]
        for slot, taps in taps_by_slot.items()
    ]
    if image_sizes[N] != 1:
        batch_offsets = emit_offset(batch_indices, N)
        offset_taps[0] = [Tap(index + batch_offsets, weight) for index, weight in offset_taps[0]]
    for taps in product(*offset_taps):
        pixel_indices = reduce(add, (tap.coordinate for tap in taps)).cast(index_dtype)
        samples = reshape_to_slots(
            emit_non_negative_gather(pixels, W, pixel_indices), point_sizes | {C: image_sizes[C]}
        )
        weights = [tap.weight for tap in taps if tap.weight is not None]
        yield samples * reduce(mul, weights) if weights else samples


# GridSample


@register_decomposition("grid_sample")
def decompose_grid_sample(layer: OperatorLayer, rewriter: LayerRewriter) -> Replacement:
    """Emit one gather per neighboring pixel. Requires 1 to 3 spatial axes and one float type."""
    image_slots, grid_slots, result_slots = layer.slots
    dtypes = set(map(get_dtype, layer.operands))
    if not (3 <= len(image_slots) <= 5 and len(dtypes) == 1 and is_float(*dtypes)):
        return None
    spatial_slots = get_spatial_slots(len(image_slots) - 2)
    image = Expression(rewriter, layer.input).move_slots(image_slots, (N, C, *spatial_slots))
    grid = Expression(rewriter, layer.get_operand("grid")).move_slots(
        grid_slots, (N, *spatial_slots, C)
    )
    # A weight of 0 is not equivalent to zero padding if an edge pixel is infinite or NaN.
    needs_padding = (
        layer.get_parameter("padding_mode", str) == "zeros"
        and estimate_magnitude(layer.input, rewriter) > Magnitude.BOUNDED
    )
    taps_by_slot = {}
    for component_index, slot in zip(reversed(range(len(spatial_slots))), spatial_slots):
        axis_size = cast_size(emit_size(rewriter, image.value, slot), grid.dtype)
        taps = _emit_grid_taps(
            layer, grid.slice_slot(C, component_index, component_index + 1), axis_size
        )
        taps_by_slot[slot] = [
            Tap(_clamp_coordinate(tap.coordinate + 1, 0, axis_size + 1), tap.weight)
            if needs_padding
            else _apply_padding_mode(layer, tap, axis_size)
            for tap in taps
        ]
    if needs_padding:
        image = image.wrap_operand(
            emit_pad(rewriter, image.value, spatial_slots, (1, 1) * len(spatial_slots))
        )
    point_sizes = {slot: emit_size(rewriter, grid.value, slot) for slot in (N, *spatial_slots)}
    batch_indices = emit_iota(rewriter, point_sizes[N], N, "int32")
    terms = _emit_weighted_pixels(_flatten_image(image), batch_indices, taps_by_slot, point_sizes)
    return reduce(add, terms).move_slots((N, C, *spatial_slots), result_slots).value


def _emit_grid_taps(
    layer: OperatorLayer, normalized_coordinate: Expression, axis_size: Size
) -> list[Tap]:
    """Emit the taps of `normalized_coordinate`. A tap coordinate may be outside the image."""
    padding_mode = layer.get_parameter("padding_mode", str)
    interpolation_mode = layer.get_parameter("mode", str)
    coordinate = (
        (normalized_coordinate + 1) / 2 * (axis_size - 1)
        if layer.get_parameter("align_corners", int)
        else ((normalized_coordinate + 1) * axis_size - 1) / 2
    )
    if padding_mode != "reflection":  # beyond the margin, all neighbors are padding
        margin = (padding_mode == "zeros") + (interpolation_mode == "cubic")
        coordinate = _clamp_coordinate(coordinate, -margin, axis_size + (margin - 1))
    if interpolation_mode == "nearest":
        return [Tap(coordinate.round(), None)]
    floor_coordinate = coordinate.floor()
    fraction = coordinate - floor_coordinate
    if interpolation_mode == "linear":
        return [Tap(floor_coordinate, 1 - fraction), Tap(floor_coordinate + 1, fraction)]
    cubic_coefficient = _CUBIC_COEFFICIENT
    inner_weights = [
        ((cubic_coefficient + 2) * x - (cubic_coefficient + 3)) * x * x + 1
        for x in (fraction, 1 - fraction)
    ]
    outer_weights = [
        ((cubic_coefficient * x - 5 * cubic_coefficient) * x + 8 * cubic_coefficient) * x
        - 4 * cubic_coefficient
        for x in (fraction + 1, 2 - fraction)
    ]
    return [
        Tap(floor_coordinate - 1, outer_weights[0]),
        Tap(floor_coordinate, inner_weights[0]),
        Tap(floor_coordinate + 1, inner_weights[1]),
        Tap(floor_coordinate + 2, outer_weights[1]),
    ]


def _apply_padding_mode(layer: OperatorLayer, tap: Tap, axis_size: Size) -> Tap:
    """Map `tap` into the image. With zeros padding, an out-of-bounds `tap` gets weight 0."""
    padding_mode = layer.get_parameter("padding_mode", str)
    aligns_corners = layer.get_parameter("align_corners", int)
    index, weight = tap
    if padding_mode == "reflection":
        reflection_length = axis_size - 1 if aligns_corners else axis_size
        period = (
            max(2 * reflection_length, 1)
            if isinstance(reflection_length, int)
            else (2 * reflection_length).max(1)
        )
        # Adding 0.5 makes the floor independent of the rounding of the quotient.
        index -= ((index + 0.5) / period).floor() * period
        index = index.min((period if aligns_corners else period - 1) - index)
    clamped_index = _clamp_coordinate(index, 0, axis_size - 1)
    if padding_mode == "zeros":
        in_bounds_mask = 1 - (clamped_index - index).abs().min(1)
        weight = in_bounds_mask if weight is None else weight * in_bounds_mask
    return Tap(clamped_index, weight)


# RoiAlign


class _BinAxis(NamedTuple):
    """The bins of each region along one axis. The tensors have the regions in N."""

    start: Expression
    bin_size: Expression


@register_decomposition("roi_align")
def decompose_roi_align(layer: OperatorLayer, rewriter: LayerRewriter) -> Replacement:
    """Pool all regions with one set of gathers. Requires a nonzero `sampling_ratio`."""
    if not layer.get_parameter("sampling_ratio", int):
        return None
    bins = _pool_regions(layer, *_emit_regions(layer, rewriter))
    return bins.move_slots((N, C, H, W), layer.slots[-1]).value


@register_decomposition("roi_align_loop", "roi_align")
def decompose_roi_align_to_loop(layer: OperatorLayer, rewriter: LayerRewriter) -> Replacement:
    """Pool one region per Loop iteration, so that only one region's samples are in memory."""
    image, batch_indices, bin_axes = _emit_regions(layer, rewriter)
    region_count = emit_size(rewriter, batch_indices.value, N)
    result_sizes_by_slot = {
        N: region_count,
        H: layer.get_parameter("output_height", int),
        W: layer.get_parameter("output_width", int),
        C: image.sizes[C],
    }

    def build_body(iteration_index: SSAValue, _: list[SSAValue]) -> list[SSAValue]:
        region_index = Expression(rewriter, iteration_index).from_onnx(slots=()).max(0)
        region_axes = [
            _BinAxis(*(x.gather(region_index, axis=N) for x in bin_axis)) for bin_axis in bin_axes
        ]
        bins = _pool_regions(layer, image, batch_indices.gather(region_index, axis=N), region_axes)
        return [bins.to_onnx(slots=(H, W, C)).value]

    trip_count = emit_scalar_size(rewriter, region_count).to_onnx(slots=()).value
    scan_type = make_tensor_type(image.pixels.dtype, split_sizes(result_sizes_by_slot.values())[0])
    loop = emit_counted_loop(rewriter, trip_count, [], [], [scan_type], build_body)
    bins = Expression(rewriter, loop.results[0]).from_onnx(slots=tuple(result_sizes_by_slot))
    # After zero iterations, the Loop result has size 0 in C.
    if not isinstance(image.sizes[C], int):
        bins = reshape_to_slots(bins, result_sizes_by_slot)
    return bins.move_slots((N, C, H, W), layer.slots[-1]).value


def _emit_regions(
    layer: OperatorLayer, rewriter: LayerRewriter
) -> tuple[_Image, Expression, list[_BinAxis]]:
    """Emit the flattened image, and each region's batch index and vertical and horizontal bins."""
    view = OperatorView(layer, rewriter)
    image = Expression(rewriter, layer.input).move_slots(layer.slots[0], (N, C, H, W))
    (region_count,) = view.emit_sizes(2)
    batch_indices = reshape_to_slots(view.emit_operand(2, region_count), {N: region_count})
    corners = reshape_to_slots(view.emit_operand(1, region_count, 4), {N: region_count, C: 4})
    corners *= layer.get_parameter("spatial_scale", float)
    if is_half_pixel := layer.get_parameter("coordinate_transformation_mode", str) == "half_pixel":
        corners -= 0.5
    bin_axes = []
    for start_column, bin_count in (
        (1, layer.get_parameter("output_height", int)),
        (0, layer.get_parameter("output_width", int)),
    ):
        start, end = (corners.slice_slot(C, i, i + 1) for i in (start_column, start_column + 2))
        extent = end - start if is_half_pixel else (end - start).max(1)
        bin_axes.append(_BinAxis(start, extent / bin_count))
    return _flatten_image(image), batch_indices, bin_axes


def _pool_regions(
    layer: OperatorLayer, image: _Image, batch_indices: Expression, bin_axes: Sequence[_BinAxis]
) -> Expression:
    """Reduce the samples of each bin. With a `sampling_ratio` of 0, requires a single region.

    The samples are in D, and the bins in H and W. In max mode, ONNX takes the maximum of a sample's
    four weighted pixels instead of their sum.
    """
    sampling_ratio = layer.get_parameter("sampling_ratio", int)
    pixels, rewriter = image.pixels, image.pixels.rewriter
    sample_counts: list[Size] = [sampling_ratio] * 2
    if sampling_ratio:
        require_table_size(layer, sampling_ratio**2)
        sample_grid = np.divmod(np.arange(sampling_ratio**2), sampling_ratio)
        sample_indices = [
            pixels.wrap_operand(make_slot_vector(D, indices)) for indices in sample_grid
        ]
    else:
        row_count, column_count = (
            bin_axis.bin_size.ceil().max(1).cast("int64") for bin_axis in bin_axes
        )
        sample_counts = [row_count, column_count]
        indices, divisor = (
            emit_iota(rewriter, row_count * column_count, D, "int32"),
            column_count.cast("int32"),
        )
        sample_indices = [x.cast(pixels.dtype) for x in (indices / divisor, indices.mod(divisor))]
    bin_counts_by_slot: dict[int, Size] = {
        H: layer.get_parameter("output_height", int),
        W: layer.get_parameter("output_width", int),
    }
    taps_by_slot = {}
    for slot, bin_axis, sample_index, axis_sample_count in zip(
        bin_counts_by_slot, bin_axes, sample_indices, sample_counts
    ):
        bin_starts = (
            bin_axis.start
            + emit_iota(rewriter, bin_counts_by_slot[slot], slot, pixels.dtype) * bin_axis.bin_size
        )
        coordinate = bin_starts + (sample_index + 0.5) * bin_axis.bin_size / cast_size(
            axis_sample_count, pixels.dtype
        )
        taps_by_slot[slot] = _emit_bin_taps(coordinate, cast_size(image.sizes[slot], pixels.dtype))
    sample_count = multiply_sizes(sample_counts)
    point_sizes = {
        N: emit_size(rewriter, batch_indices.value, N),
        D: sample_count,
    } | bin_counts_by_slot
    terms = _emit_weighted_pixels(image, batch_indices, taps_by_slot, point_sizes)
    if layer.get_parameter("mode", str) == "max":
        bins = reduce(lambda x, y: x.max(y), terms).reduce_max(axes=(D,))
    else:
        bins = reduce(add, terms).reduce_sum(axes=(D,)) / cast_size(sample_count, pixels.dtype)
    if sampling_ratio:
        return bins
    vertical_bins, horizontal_bins = bin_axes
    has_samples = vertical_bins.bin_size.min(horizontal_bins.bin_size) > 0
    return bins * has_samples.cast(pixels.dtype)


def _emit_bin_taps(coordinate: Expression, axis_size: Size) -> list[Tap]:
    """Emit the taps of `coordinate`, clamped to the edge.

    The tap weights are 0 if `coordinate` is more than one pixel outside the image.
    """
    in_bounds_mask = (
        _clamp_coordinate(coordinate, -1, axis_size).equal(coordinate).cast(coordinate.dtype)
    )
    coordinate = _clamp_coordinate(coordinate, 0, axis_size - 1)
    floor_coordinate = coordinate.floor()
    fraction = coordinate - floor_coordinate
    return [
        Tap(floor_coordinate, (1 - fraction) * in_bounds_mask),
        Tap((floor_coordinate + 1).min(axis_size - 1), fraction * in_bounds_mask),
    ]
