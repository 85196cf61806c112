"""Expansion of AffineGrid and DeformConv, which compute sampling positions."""

import math
from functools import reduce
from operator import add, mul

import numpy as np

from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.expansion.preconditions import (
    promote_to_float32,
    read_window,
    require_static_size,
)
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import (
    require_match,
)
from opt_tool.transforms.rewriting.onnx import OnnxRewriter
from opt_tool.transforms.rewriting.onnx_expressions import (
    OnnxExpression,
    Size,
    emit_max_size,
    multiply_sizes,
    wrap_operands,
)

RULES = Rules("onnx")


def _emit_grid_coordinates(
    theta: OnnxExpression, size: Size, trailing_rank: int, align_corners: bool
) -> OnnxExpression:
    """Emit `size` pixel centers in [-1, 1]. With `align_corners` and `size` 1, the center is 1."""
    distances_to_end = ((size - 1) - theta.emit_range(size, trailing_rank)).cast(theta.dtype) * 2
    if align_corners:
        return 1 - distances_to_end / theta.wrap_operand(emit_max_size(size - 1, 1), theta.dtype)
    return 1 - (distances_to_end + 1) / theta.wrap_operand(size, theta.dtype)


@RULES("AffineGrid")
def expand_affine_grid(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Sum one broadcast term per axis, which avoids a constant of the size of the grid."""
    operands = wrap_operands(op, rewriter)
    size_elements = operands["size"].get_elements()
    theta, spatial_sizes = promote_to_float32(operands["theta"]), size_elements[2:]
    spatial_rank = len(spatial_sizes)
    require_match(
        spatial_rank in (2, 3), f"size must have 4 or 5 elements, got {len(size_elements)}"
    )
    *theta_columns, grid = (
        theta.slice(2, column_index, column_index + 1).reshape(
            -1, *[1] * spatial_rank, spatial_rank
        )
        for column_index in range(spatial_rank + 1)
    )
    for column_index, (theta_column, size) in enumerate(
        zip(theta_columns, reversed(spatial_sizes))
    ):
        grid += theta_column * _emit_grid_coordinates(
            theta, size, column_index + 1, op.get_attribute("align_corners")
        )
    return grid.cast(operands["theta"].dtype).value


def _emit_interpolation(images: OnnxExpression, positions: list[OnnxExpression]) -> OnnxExpression:
    """Interpolate `images` [batch, group, *spatial_sizes, channel] linearly, with zero padding.

    `positions` has a [batch, point, group] tensor of pixel coordinates for each axis. GridSample is
    not used: its normalized coordinates would add rounding errors to integer positions.
    """
    batch_size, group_count, *spatial_sizes, channel_count = images.get_sizes()
    pixel_indices = (
        images.emit_range(batch_size * group_count)
        .reshape(batch_size, 1, group_count)
        .cast("int32")
    )
    corners: list[tuple[Size, list[OnnxExpression]]] = [(0, [])]  # pixel offset, axis weights
    for axis, (coordinate, size) in enumerate(zip(positions, spatial_sizes)):
        images = images.pad(2 + axis, 1, 2)
        coordinate = coordinate.emit_op("Max", -1).emit_op(
            "Min", coordinate.wrap_operand(size, "float32")
        )
        floor_coordinate = coordinate.emit_op("Floor")
        # Casting NaN is undefined, so the index is clamped after the cast.
        floor_index = (floor_coordinate + 1).cast("int32").emit_op("Max", 0)
        pixel_indices = pixel_indices * pixel_indices.wrap_operand(size + 3, "int32") + floor_index
        fraction = coordinate - floor_coordinate
        corners = [
            (pixel_offset * (size + 3) + corner_index, [*axis_weights, axis_weight])
            for corner_index, axis_weight in enumerate((1 - fraction, fraction))
            for pixel_offset, axis_weights in corners
        ]
    pixels = images.reshape(multiply_sizes(images.get_sizes()[:-1]), channel_count)
    corner_terms = (
        pixels.emit_op(
            "Gather",
            (pixel_indices + pixel_indices.wrap_operand(pixel_offset, "int32")).emit_op("Max", 0),
        )
        * reduce(mul, axis_weights).reshape(*pixel_indices.get_sizes(), 1)
        for pixel_offset, axis_weights in corners
    )
    return reduce(add, corner_terms)


@RULES("DeformConv")
def expand_deform_conv(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Sample the taps of each window along the last axis, then emit a strided Conv."""
    operands = {
        name: promote_to_float32(operand) for name, operand in wrap_operands(op, rewriter).items()
    }
    x, weights, offsets = operands["X"], operands["W"], operands["offset"]
    require_match(
        x.rank == weights.rank == offsets.rank > 2,
        f"X, W and offset must have equal ranks above 2, got {x.rank}, {weights.rank} and"
        f" {offsets.rank}",
    )
    kernel_shape = tuple(
        require_static_size(size, "the kernel size of W") for size in weights.get_sizes()[2:]
    )
    window, tap_count, spatial_rank = (
        read_window(op, kernel_shape),
        math.prod(kernel_shape),
        len(kernel_shape),
    )
    offset_group_count = require_static_size(op.get_attribute("offset_group"), "offset_group")
    (batch_size, channel_count, *spatial_sizes), output_sizes = (
        x.get_sizes(),
        offsets.get_sizes()[2:],
    )
    point_count = multiply_sizes(output_sizes) * tap_count

    def split_taps(tap_values: OnnxExpression, component_count: int) -> OnnxExpression:
        """Rearrange `tap_values` to [batch, *output_sizes, tap, group, `component_count`]."""
        tap_values = tap_values.reshape(
            batch_size, offset_group_count, tap_count, component_count, *output_sizes
        )
        return tap_values.transpose(0, *range(4, 4 + spatial_rank), 2, 1, 3)

    offsets, positions = split_taps(offsets, spatial_rank), []
    for axis, tap_coordinates in enumerate(
        np.indices(kernel_shape).reshape(spatial_rank, tap_count, 1, 1)
    ):
        window_starts = (
            x.emit_range(output_sizes[axis], spatial_rank - axis + 2).cast(x.dtype)
            * window.strides[axis]
        )
        tap_positions = window_starts + (
            tap_coordinates * window.dilations[axis] - window.pads[axis]
        )
        coordinate = offsets.slice(-1, axis, axis + 1) + tap_positions
        positions.append(coordinate.reshape(batch_size, point_count, offset_group_count))
    images = x.reshape(
        batch_size, offset_group_count, channel_count // offset_group_count, *spatial_sizes
    ).move_axis(2, -1)
    samples = _emit_interpolation(images, positions)
    if "mask" in operands:
        samples *= split_taps(operands["mask"], 1).reshape(
            batch_size, point_count, offset_group_count, 1
        )
    flat_samples = samples.reshape(
        batch_size, *output_sizes[:-1], output_sizes[-1] * tap_count, channel_count
    ).move_axis(-1, 1)
    flat_kernel_shape = [*[1] * (spatial_rank - 1), tap_count]
    result = flat_samples.emit_op(
        "Conv",
        weights.reshape(*weights.get_sizes()[:2], *flat_kernel_shape),
        operands.get("B"),
        strides=flat_kernel_shape,
        group=op.get_attribute("group"),
    )
    return result.cast(rewriter.facts.require_dtype(op.input)).value
