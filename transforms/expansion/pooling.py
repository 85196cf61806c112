"""Expansion of MaxPool's `Indices` result, MaxUnpool, and pools with redundant attributes."""

import math

import numpy as np

from opt_tool.dialects.core.windows import Window
from opt_tool.dialects.onnx.operators.spatial import POOLS, get_window
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.expansion.preconditions import (
    read_window,
    require_table_size,
)
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import (
    get_attributes,
    require_match,
)
from opt_tool.transforms.rewriting.onnx import OnnxRewriter
from opt_tool.transforms.rewriting.onnx_expressions import (
    OnnxExpression,
    Operand,
    Size,
    emit_max_size,
    multiply_sizes,
    wrap_operands,
)

RULES = Rules("onnx")


def _emit_single_result_pool(op: OnnxOp, rewriter: OnnxRewriter) -> OnnxExpression:
    """Emit `op` without `Indices`. With SAME padding, `ceil_mode` has no effect and is cleared."""
    attributes = get_attributes(op)
    if op.get_attribute("auto_pad").startswith("SAME"):
        attributes["ceil_mode"] = 0
    return OnnxExpression(rewriter, op.input).emit_op(op.op_type, **attributes)


def _emit_tap_positions(
    window_starts: OnnxExpression, tap_offsets: Operand, input_size: Size, window: Window, axis: int
) -> OnnxExpression:
    """Emit `window_starts + tap_offsets`, clamped to each window's taps inside the input."""
    positions, dilation = window_starts + tap_offsets, window.dilations[axis]
    if window.auto_pad == "NOTSET" and not (window.ceil_mode or any(window.get_padding(axis))):
        return positions
    if dilation == 1:
        return positions.emit_op("Max", 0).emit_op("Min", input_size - 1)
    last_position = (input_size - 1) - ((input_size - 1) - window_starts) % dilation
    return positions.emit_op("Max", window_starts % dilation).emit_op("Min", last_position)


def _emit_window_starts(
    pool_result: OnnxExpression, input_size: Size, window: Window, axis: int
) -> OnnxExpression:
    window_count, stride = pool_result.get_size(2 + axis), window.strides[axis]
    start_pad: Size = window.pads[axis]
    if window.auto_pad != "NOTSET":
        total_padding = emit_max_size(
            (window_count - 1) * stride + window.kernel[axis] - input_size, 0
        )
        start_pad = (total_padding + int(window.auto_pad == "SAME_LOWER")) // 2
    return pool_result.emit_range(window_count, 1) * stride - start_pad


def _emit_max_indices(op: OnnxOp, x: OnnxExpression, pool_result: OnnxExpression) -> OnnxExpression:
    """Emit `Indices`: for each window, the flat index into `x` of its first maximum."""
    assert isinstance(pool_result.value.owner, OnnxOp)
    window = get_window(pool_result.value.owner, x.rewriter.facts)
    require_match(
        window.auto_pad == "NOTSET" or max(window.dilations) == 1,
        f"auto_pad={window.auto_pad} with dilations={list(window.dilations)} is runtime-dependent",
    )
    (batch_size, channel_count, *spatial_sizes), spatial_rank = x.get_sizes(), len(window.kernel)
    require_table_size(math.prod(window.kernel))
    window_starts = [
        _emit_window_starts(pool_result, size, window, axis)
        for axis, size in enumerate(spatial_sizes)
    ]
    taps = x
    for axis in reversed(range(spatial_rank)):
        tap_offsets = np.arange(window.kernel[axis]) * window.dilations[axis]
        positions = _emit_tap_positions(
            window_starts[axis], tap_offsets, spatial_sizes[axis], window, axis
        )
        taps = taps.emit_op("Gather", positions, axis=2 + axis)
    taps = taps.transpose(0, 1, *range(2, taps.rank, 2), *range(3, taps.rank, 2))
    taps = taps.reshape(*pool_result.get_sizes(), math.prod(window.kernel))
    max_tap_index = taps.emit_op("ArgMax", axis=-1, keepdims=0)
    plane_indices = x.emit_range(batch_size * channel_count).reshape(
        batch_size, channel_count, *[1] * spatial_rank
    )
    flat_indices = plane_indices * multiply_sizes(spatial_sizes)
    for axis, tap_coordinates in enumerate(np.indices(window.kernel).reshape(spatial_rank, -1)):
        max_tap_offset = max_tap_index.wrap_operand(
            tap_coordinates * window.dilations[axis]
        ).emit_op("Gather", max_tap_index)
        window_start = window_starts[axis].reshape(-1, *[1] * (spatial_rank - 1 - axis))
        inner_sizes = (
            spatial_sizes[:axis] if op.get_attribute("storage_order") else spatial_sizes[axis + 1 :]
        )
        max_position = _emit_tap_positions(
            window_start, max_tap_offset, spatial_sizes[axis], window, axis
        )
        flat_indices += max_position * multiply_sizes(inner_sizes)
    return flat_indices


@RULES(*POOLS)
def expand_pool_variant(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Expand a pool that has an `Indices` result, or `ceil_mode` with SAME padding."""
    has_same_padding = op.get_attribute("auto_pad").startswith("SAME")
    if len(op.results) == 1 and not (has_same_padding and op.get_attribute("ceil_mode")):
        return None
    pool_result, indices_result = _emit_single_result_pool(op, rewriter), op.get_optional_result(1)
    if indices_result is None or indices_result.first_use is None:
        return pool_result.value
    return [
        pool_result.value,
        _emit_max_indices(op, OnnxExpression(rewriter, op.input), pool_result).value,
    ]


@RULES("MaxUnpool")
def expand_max_unpool(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Scatter `X` into a tensor of zeros. For a repeated index in `I`, the last value is stored."""
    operands = wrap_operands(op, rewriter)
    x, window = operands["X"], read_window(op, op.get_attribute("kernel_shape"))
    output_sizes = x.get_sizes()
    require_match(
        x.rank == len(window.kernel) + 2,
        f"kernel_shape={list(window.kernel)} does not match the input rank ({x.rank})",
    )
    if "output_shape" in operands:
        output_sizes = operands["output_shape"].get_elements()
    else:
        for axis, (kernel_size, stride) in enumerate(zip(window.kernel, window.strides)):
            output_sizes[2 + axis] = (
                (output_sizes[2 + axis] - 1) * stride + kernel_size - sum(window.get_padding(axis))
            )
    zeros = x.emit_zeros(multiply_sizes(output_sizes))
    return (
        zeros.emit_op("ScatterND", operands["I"].reshape(-1, 1), x.reshape(-1))
        .reshape(*output_sizes)
        .value
    )
