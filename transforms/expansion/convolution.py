"""Expansion of Col2Im, and of convolutions whose padding no layer supports."""

import math

from opt_tool.dialects.core.windows import split_padding
from opt_tool.dialects.onnx.operators.spatial import (
    compute_conv_transpose_excess_sizes,
    get_output_padding,
)
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.expansion.preconditions import (
    read_window,
    require_static_size,
)
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import (
    clone_op_with,
    require_match,
)
from opt_tool.transforms.rewriting.onnx import OnnxRewriter
from opt_tool.transforms.rewriting.onnx_expressions import (
    OnnxExpression,
    emit_max_size,
    multiply_sizes,
    wrap_operands,
)

RULES = Rules("onnx")


@RULES("ConvTranspose")
def resolve_negative_padding(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Make the padding explicit if the output size exceeds the unpadded result size on some axis.

    As in ONNX Runtime, `output_shape` then adds output padding, and SAME padding has no effect.
    """
    output_shape, auto_pad = op.get_attribute("output_shape"), op.get_attribute("auto_pad")
    if not (output_shape or auto_pad.startswith("SAME")):
        return None
    kernel_sizes = OnnxExpression(rewriter, op.weights).get_sizes()[2:]
    kernel_shape = tuple(require_static_size(size, "the kernel size of W") for size in kernel_sizes)
    window, input_sizes = read_window(op, kernel_shape), rewriter.facts.require_shape(op.input)[2:]
    total_pads = compute_conv_transpose_excess_sizes(op, window, input_sizes)
    if min(total_pads) >= 0:
        return None
    output_padding = [
        pad_size + (max(-total_pad, 0) if output_shape else 0)
        for pad_size, total_pad in zip(get_output_padding(op, window), total_pads)
    ]
    require_match(
        all(pad_size < stride for pad_size, stride in zip(output_padding, window.strides)),
        f"output_shape={output_shape} exceeds the unpadded result size by a stride or more",
    )
    pads = split_padding([max(total_pad, 0) for total_pad in total_pads], auto_pad)
    return clone_op_with(
        rewriter, op, auto_pad=None, output_shape=None, pads=pads, output_padding=output_padding
    )


@RULES("CausalConvWithState")
def expand_causal_conv(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Prepend `past_state`, or zeros, and emit a depthwise Conv. Requires a static weight shape."""
    operands, dilation = wrap_operands(op, rewriter), op.get_attribute("dilation")
    x, weights, activation = operands["input"], operands["weight"], op.get_attribute("activation")
    require_match(activation in ("none", "silu", "swish"), f"activation={activation} is unknown")
    channel_count, _, kernel_size = (
        require_static_size(size_expression, "each dimension of weight")
        for size_expression in weights.get_sizes()
    )
    state_size = (kernel_size - 1) * dilation
    if "past_state" in operands:
        padded_input = operands["past_state"].emit_op("Concat", x, axis=2)
    else:
        padded_input = x.pad(2, state_size, 0)
    y = padded_input.emit_op(
        "Conv", weights, operands.get("bias"), group=channel_count, dilations=[dilation]
    )
    present_state = (
        padded_input.slice(2, -state_size) if state_size else padded_input.slice(2, 0, 0)
    )
    return [(y if activation == "none" else y * y.emit_op("Sigmoid")).value, present_state.value]


def _emit_overlap_add(x: OnnxExpression, dilation: int, stride: int) -> OnnxExpression:
    """Sum element [:, tap, block, :] of `x` into [:, tap * `dilation` + block * `stride`, :].

    Non-overlapping taps share a row. A pad and a reshape then shift row i by i * `row_shift`.
    """
    outer_size, tap_count, block_count, inner_size = x.get_sizes()
    tap_count = require_static_size(tap_count, "block_shape")
    taps_per_row, row_shift = (stride, stride) if dilation == 1 else (1, dilation)
    row_count = -(-tap_count // taps_per_row)
    if isinstance(block_count, int) and block_count < min(row_count, tap_count // max(stride, 2)):
        # Swapping the tap and block axes reduces `row_count`.
        return _emit_overlap_add(x.transpose(0, 2, 1, 3), stride, dilation)
    rows = x.resize_axis(1, row_count * taps_per_row)
    rows = rows.reshape(outer_size, row_count, taps_per_row, block_count, inner_size).transpose(
        0, 1, 3, 2, 4
    )
    rows = rows.resize_axis(3, stride).reshape(
        outer_size, row_count, block_count * stride, inner_size
    )
    result_length = block_count * stride + (row_count - 1) * row_shift
    if row_count == 1:
        return rows.reshape(outer_size, result_length, inner_size)
    flat_rows = rows.pad(2, 0, row_count * row_shift).reshape(
        outer_size, row_count * (result_length + row_shift), inner_size
    )
    shifted_rows = flat_rows.slice(1, 0, -row_count * row_shift).reshape(
        outer_size, row_count, result_length, inner_size
    )
    return shifted_rows.reduce("ReduceSum", [1], keepdims=False)


@RULES("Col2Im")
def expand_col2im(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Expand `op` to an overlap-add along each spatial axis. Requires a constant `block_shape`."""
    operands = wrap_operands(op, rewriter)
    x, image_sizes = operands["input"], operands["image_shape"].get_elements()
    block_shape = operands["block_shape"].get_elements()
    kernel_shape = tuple(require_static_size(axis_size, "block_shape") for axis_size in block_shape)
    window, spatial_rank = read_window(op, kernel_shape), len(kernel_shape)
    require_match(
        x.rank == 3 and len(image_sizes) == spatial_rank,
        f"expected an input of rank 3 and {spatial_rank} image_shape elements, got rank {x.rank}"
        f" and {len(image_sizes)} elements",
    )
    batch_size, channel_count = x.get_size(0), x.get_size(1) // math.prod(kernel_shape)
    block_counts = [
        emit_max_size(
            axis_size + (sum(window.get_padding(axis)) - window.get_effective_size(axis) + stride),
            0,
        )
        // stride
        for axis, (axis_size, stride) in enumerate(zip(image_sizes, window.strides))
    ]
    interleaved_axes = [
        2 + axis + offset for axis in range(spatial_rank) for offset in (0, spatial_rank)
    ]
    x = x.reshape(batch_size, channel_count, *kernel_shape, *block_counts).transpose(
        0, *interleaved_axes, 1
    )
    for axis, axis_size in enumerate(image_sizes):
        outer_size = multiply_sizes([batch_size, *image_sizes[:axis]])
        inner_size = multiply_sizes(
            [channel_count, *kernel_shape[axis + 1 :], *block_counts[axis + 1 :]]
        )
        x = x.reshape(outer_size, kernel_shape[axis], block_counts[axis], inner_size)
        x = _emit_overlap_add(x, window.dilations[axis], window.strides[axis])
        x = x.resize_axis(1, axis_size + window.pads[axis]).slice(1, window.pads[axis])
    return x.reshape(batch_size, *image_sizes, channel_count).move_axis(-1, 1).value
