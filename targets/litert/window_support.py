"""The windows and resizes that LiteRT's operators support."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opt_tool.dialects.barracuda.slots import get_slot_sizes
from opt_tool.dialects.barracuda.spatial import (
    AvgPoolLayer,
    ConvTransposeLayer,
    ResizeLayer,
    WindowLayer,
)
from opt_tool.dialects.core.windows import split_padding
from opt_tool.transforms.decomposition.pooling import compute_floor_pads
from opt_tool.transforms.decomposition.resampling import (
    AxisResize,
    get_axis_resizes,
    is_uniform_repeat,
)

_ALIGN_CORNERS_OPTIONS = {"alignCorners": True, "halfPixelCenters": False}
_HALF_PIXEL_OPTIONS = {"alignCorners": False, "halfPixelCenters": True}
_ASYMMETRIC_OPTIONS = {"alignCorners": False, "halfPixelCenters": False}


def extend_axes_to_2d[T](values: Sequence[T], fill: Any = 1) -> tuple[T, ...]:
    """Extend the per-axis `values` of a 1D window to 2D, with `fill` for the height."""
    return (fill, *values)[-2:]


def _get_size_pairs(layer: WindowLayer) -> Iterator[tuple[int | None, int | None]]:
    """Return the size of the input and of the result in each spatial slot."""
    return zip(
        *(get_slot_sizes(value, layer.spatial_slots) for value in (layer.input, layer.result))
    )


def get_transposed_crops(layer: ConvTransposeLayer) -> list[tuple[int, int]]:
    """Return the (start, end) crop of the unpadded result of `layer` on each axis.

    A negative crop is padding.
    """
    output_padding = layer.output_padding or (0,) * layer.get_spatial_rank()
    pads = map(layer.window.get_padding, range(layer.get_spatial_rank()))
    return [
        (start_pad, end_pad - output_pad)
        for (start_pad, end_pad), output_pad in zip(pads, output_padding)
    ]


def get_effective_pads(layer: WindowLayer) -> list[tuple[int, int]]:
    """Return the (start, end) padding that the windows read on each axis, including `ceil_mode`.

    On a dynamic axis, the padding is the maximum over all input sizes.
    """
    window, pads = layer.window, []
    floor_pads = compute_floor_pads(window)
    for axis, (input_size, result_size) in enumerate(_get_size_pairs(layer)):
        start_pad, kernel_size = window.pads[axis], window.get_effective_size(axis)
        if window.auto_pad != "NOTSET":
            start_pad, end_pad = split_padding([kernel_size - 1], window.auto_pad)
        elif input_size is None or result_size is None:
            end_pad = floor_pads[axis + len(window.kernel)]
        else:
            end_pad = max(
                (result_size - 1) * window.strides[axis] + kernel_size - input_size - start_pad, 0
            )
        pads.append((start_pad, end_pad))
    return pads


def has_same_padding(layer: WindowLayer) -> bool:
    """Return whether LiteRT's SAME padding equals the padding of `layer`, at every input size."""
    if layer.auto_pad != "NOTSET":
        return layer.auto_pad == "SAME_UPPER"
    for axis, ((input_size, result_size), (start_pad, end_pad), stride) in enumerate(
        zip(_get_size_pairs(layer), get_effective_pads(layer), layer.strides)
    ):
        if input_size is None or result_size is None:
            kernel_size = layer.window.get_effective_size(axis)
            min_total_padding = max(kernel_size - stride, 0)
            matches_same_padding = (
                start_pad + end_pad == kernel_size - 1 and start_pad == min_total_padding // 2
            )
        else:
            matches_same_padding = result_size == -(-input_size // stride)
        if not matches_same_padding or start_pad != (start_pad + end_pad) // 2:
            return False
    return True


def is_legal_average_padding(layer: AvgPoolLayer) -> bool:
    """Return whether AVERAGE_POOL_2D computes `layer`.

    The divisor excludes SAME padding, and includes the elements that a preceding PAD adds.
    """
    pads = get_effective_pads(layer)
    if layer.count_include_pad:
        return all(end_pad <= layer.window.get_padding(i)[1] for i, (_, end_pad) in enumerate(pads))
    return not np.any(pads) or has_same_padding(layer)


def get_repeat_counts(layer: ResizeLayer) -> tuple[int, ...] | None:
    """Return the factor for each axis, if `layer` is a nearest-neighbor upsampling by integers."""
    resize_by_slot = get_axis_resizes(layer)
    if resize_by_slot is None or layer.mode != "nearest":
        return None
    if not all(is_uniform_repeat(layer, resize) for resize in resize_by_slot.values()):
        return None
    return tuple(resize.output_size // resize.input_size for resize in resize_by_slot.values())


def _get_linear_options(coordinate_mode: str, resizes: list[AxisResize]) -> dict[str, bool] | None:
    if coordinate_mode == "align_corners":
        return _ALIGN_CORNERS_OPTIONS
    if not all(resize.has_exact_scale for resize in resizes):
        return None
    if coordinate_mode == "asymmetric":
        return _ASYMMETRIC_OPTIONS
    has_unit_result = any(resize.input_size > resize.output_size == 1 for resize in resizes)
    return (
        None if has_unit_result and coordinate_mode == "pytorch_half_pixel" else _HALF_PIXEL_OPTIONS
    )


def get_resize_options(layer: ResizeLayer) -> dict[str, Any] | None:
    """Return the options with which LiteRT's resize operator computes `layer`, or None."""
    if layer.get_spatial_rank() > 2 or layer.antialias:
        return None
    if (resize_by_slot := get_axis_resizes(layer)) is None:
        return _get_dynamic_resize_options(layer)
    if layer.mode == "linear":
        return _get_linear_options(layer.coordinates, list(resize_by_slot.values()))
    # Pixel centers are far from element boundaries, so rounding errors cannot change the index.
    return _HALF_PIXEL_OPTIONS if get_repeat_counts(layer) else None


def _get_dynamic_resize_options(layer: ResizeLayer) -> dict[str, Any] | None:
    """Return the resize options for a `layer` with dynamic sizes, or None.

    LiteRT derives the scales from the sizes, which is exact only for integer scales.
    """
    has_integer_scales = all(scale.is_integer() for scale in layer.scales)
    if layer.mode == "nearest" and layer.scales and has_integer_scales:
        # Except with align_corners, the samples are periodic, so testing one size suffices.
        resizes = (AxisResize(3, 3 * int(scale), np.float32(scale)) for scale in layer.scales)
        is_repeat = all(is_uniform_repeat(layer, resize) for resize in resizes)
        return _HALF_PIXEL_OPTIONS if is_repeat and layer.coordinates != "align_corners" else None
    if layer.mode != "linear" or not has_integer_scales:
        return None
    if layer.coordinates == "align_corners":
        return _ALIGN_CORNERS_OPTIONS
    # pytorch_half_pixel differs from half_pixel if an output size is 1.
    if layer.coordinates == "pytorch_half_pixel" and layer.sizes:
        return None
    return _ASYMMETRIC_OPTIONS if layer.coordinates == "asymmetric" else _HALF_PIXEL_OPTIONS
