"""Decomposition of Compress, and folding of the indexing ops that have an empty operand."""

import numpy as np

from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import require_match
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

RULES = Rules("onnx")


@RULES("Compress")
def expand_compress(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Gather at the indices of the true elements of `condition`, which may have any length."""
    x, condition, axis = op.input, op.get_operand("condition"), op.get_attribute("axis")
    emit, emit_ints, facts = rewriter.emit, rewriter.emit_ints, rewriter.facts
    if axis is None:
        x, axis = emit("Reshape", x, emit_ints(-1)), 0
    shape = facts.require_shape(x)
    require_match(
        -len(shape) <= axis < len(shape), f"axis={axis} is out of range for rank {len(shape)}"
    )
    axis %= len(shape)
    if (condition_array := facts.get_constant(condition)) is not None and isinstance(
        axis_size := shape[axis], int
    ):
        return emit(
            "Gather",
            x,
            rewriter.emit_constant(np.flatnonzero(condition_array[:axis_size]), np.int64),
            axis=axis,
        )
    if facts.get_shape(condition) != shape[axis : axis + 1]:
        condition = emit(
            "Slice", condition, emit_ints(0), emit("Shape", x, start=axis, end=axis + 1)
        )
    return emit("Gather", x, emit("Squeeze", emit("NonZero", condition), emit_ints(0)), axis=axis)


@RULES("ScatterND", "ScatterElements")
def remove_empty_scatter(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    return op.input if 0 in rewriter.facts.require_shape(op.get_operand("updates")) else None


@RULES("NonMaxSuppression")
def fold_empty_suppression(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    if 0 not in rewriter.facts.require_shape(op.get_operand("scores")):
        return None
    return rewriter.emit_constant(np.zeros((0, 3)), np.int64)
