"""Expansion of operators that select or rearrange elements by their indices."""

import numpy as np

from opt_tool.dialects.onnx.axis_rules import normalize_axes, normalize_axis
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.expansion.preconditions import require_static_size
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import require_match
from opt_tool.transforms.rewriting.onnx import OnnxRewriter
from opt_tool.transforms.rewriting.onnx_expressions import (
    OnnxExpression,
    emit_max_size,
    multiply_sizes,
    wrap_operands,
)

RULES = Rules("onnx")


@RULES("EyeLike")
def expand_eye_like(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    x = OnnxExpression(rewriter, op.input)
    require_match(x.rank == 2, f"the input must have rank 2, got {x.rank}")
    column_indices = x.emit_range(x.get_size(1)) - op.get_attribute("k")
    is_diagonal = x.emit_range(x.get_size(0), 1).emit_op("Equal", column_indices)
    return is_diagonal.cast(rewriter.facts.require_dtype(op.result)).value


@RULES("CenterCropPad")
def expand_center_crop_pad(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    x, shape = (OnnxExpression(rewriter, operand) for operand in op.operands)
    axes, target_sizes = op.get_attribute("axes") or range(x.rank), shape.get_elements()
    require_match(
        len(axes) == len(target_sizes),
        f"shape must have one element for each axis ({len(axes)}), got {len(target_sizes)}",
    )
    for axis, target_size in zip(normalize_axes(op, axes, x.rank), target_sizes):
        input_size = x.get_size(axis)
        total_padding, crop_start = (
            emit_max_size(target_size - input_size, 0),
            emit_max_size(input_size - target_size, 0) // 2,
        )
        x = x.pad(axis, total_padding // 2, total_padding - total_padding // 2).slice(
            axis, crop_start, crop_start + target_size
        )
    return x.value


def _gather_per_batch(x: OnnxExpression, indices: OnnxExpression, axis: int) -> OnnxExpression:
    """Gather from `x` along `axis`, using one row of `indices` for each batch element.

    Emits no Transpose.
    """
    input_sizes, index_count = x.get_sizes(), indices.get_size(1)
    if input_sizes[0] == 1:
        return x.emit_op("Gather", indices.reshape(index_count), axis=axis)
    row_count = multiply_sizes(input_sizes[:axis])
    row_offsets = (x.emit_range(row_count) * input_sizes[axis]).reshape(*input_sizes[:axis], 1)
    flat_indices = row_offsets + indices.reshape(input_sizes[0], *[1] * (axis - 1), index_count)
    return x.reshape(row_count * input_sizes[axis], *input_sizes[axis + 1 :]).emit_op(
        "Gather", flat_indices
    )


@RULES("TensorScatter")
def expand_tensor_scatter(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Gather each row of the result from the concatenation of `past_cache` and `update`."""
    operands, mode = wrap_operands(op, rewriter), op.get_attribute("mode")
    cache, update = operands["past_cache"], operands["update"]
    axis = normalize_axis(op, op.get_attribute("axis"), cache.rank)
    require_match(axis > 0, f"axis={axis} must not be the batch axis")
    require_match(mode in ("linear", "circular"), f"mode={mode} is unknown")
    cache_length, update_length = cache.get_size(axis), update.get_size(axis)
    if "write_indices" not in operands:
        return update.emit_op("Concat", cache.slice(axis, update_length), axis=axis).value
    cache_indices = cache.emit_range(cache_length)
    update_indices = cache_indices - operands["write_indices"].reshape(-1, 1)
    update_indices = update_indices % cache_length if mode == "circular" else update_indices
    source_indices = (update_indices + cache_length).select_elements(
        (update_indices > -1) & (update_indices < update_length), cache_indices
    )
    return _gather_per_batch(cache.emit_op("Concat", update, axis=axis), source_indices, axis).value


@RULES("ReverseSequence")
def expand_reverse_sequence(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    x, sequence_lengths = (OnnxExpression(rewriter, operand) for operand in op.operands)
    batch_axis, time_axis = op.get_attribute("batch_axis"), op.get_attribute("time_axis")
    require_match(
        {batch_axis, time_axis} == {0, 1},
        f"batch_axis and time_axis must be 0 and 1, got {batch_axis} and {time_axis}",
    )
    time_indices = x.emit_range(x.get_size(time_axis))
    reversed_time_indices = sequence_lengths.reshape(-1, 1) - 1 - time_indices
    source_indices = time_indices.select_elements(reversed_time_indices < 0, reversed_time_indices)
    return (
        _gather_per_batch(x.move_axis(batch_axis, 0), source_indices, 1)
        .move_axis(0, batch_axis)
        .value
    )


@RULES("Unsqueeze")
def expand_run_time_unsqueeze(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Expand `op` to Reshape. Requires a non-constant `axes` operand of static length."""
    x, axes = (OnnxExpression(rewriter, operand) for operand in op.operands)
    if rewriter.facts.get_constant(axes.value) is not None:
        return None
    axes = axes.reshape(-1, 1)
    result_rank = x.rank + require_static_size(axes.get_size(0), "the length of axes")
    is_inserted_axis = (axes % result_rank).emit_op("Equal", np.arange(result_rank)).cast("int64")
    is_input_axis = 1 - is_inserted_axis.reduce("ReduceSum", [0], keepdims=False)
    candidate_sizes = x.emit_size_vector(1, *x.get_sizes())
    result_shape = candidate_sizes.emit_op(
        "Gather", is_input_axis.emit_op("CumSum", 0) * is_input_axis
    )
    return x.reshape(*result_shape.get_elements()).value
