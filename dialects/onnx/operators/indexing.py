"""Operators that gather, scatter or select elements by index."""

from typing import Any

import numpy as np

from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.dims import multiply_dims
from opt_tool.dialects.core.tensors import Array
from opt_tool.dialects.onnx.axis_rules import (
    AXIS_RULES,
    AxisRule,
    make_axis_labels,
    make_axis_rule,
    make_unconstrained_rule,
    normalize_axis,
)
from opt_tool.dialects.onnx.interfaces import (
    FOLD_RULES,
    SHAPE_RULES,
    SIZE_RULES,
    InferredShape,
    NotApplicable,
    ShapeContext,
)
from opt_tool.dialects.onnx.ops import OnnxOp


@SHAPE_RULES("Gather")
def _infer_gather_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    data_shape, indices_shape = map(facts.require_shape, op.operands)
    axis = normalize_axis(op, op.get_attribute("axis"), len(data_shape))
    return [(*data_shape[:axis], *indices_shape, *data_shape[axis + 1 :])]


@FOLD_RULES("Gather")
@SIZE_RULES("Gather")
def _fold_gather(op: OnnxOp, facts: ShapeContext, x: Array, indices: Array) -> Any:
    axis_size = x.shape[op.get_attribute("axis")]
    if indices.dtype == object or not np.all((-axis_size <= indices) & (indices < axis_size)):
        raise NotApplicable  # not an error: the op may be in a branch that never runs
    return x.take(indices, op.get_attribute("axis"))


@AXIS_RULES("Gather")
def _make_gather_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule:
    """Build the rule of a Gather, in which the flattened indices replace the gathered axis."""
    data_shape, indices_shape = map(facts.require_shape, op.operands)
    labels, axis, index_count = (
        make_axis_labels(len(data_shape)),
        op.get_attribute("axis") % len(data_shape),
        multiply_dims(indices_shape),
    )
    result_axes = tuple(zip(labels, (*data_shape[:axis], index_count, *data_shape[axis + 1 :])))
    operand_axes = [tuple(zip(labels, data_shape)), (("index", index_count),)]
    return make_axis_rule(
        op,
        facts,
        operand_axes,
        [result_axes],
        ["index", *labels],
        unsplittable=[labels[axis], "index"],
    )


@SHAPE_RULES("GatherElements")
def _infer_gather_elements_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    return [facts.require_shape(op.get_operand("indices"))]


@SHAPE_RULES("ScatterElements", "ScatterND", "Trilu")
def _infer_unchanged_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    return [facts.require_shape(op.input)]


@FOLD_RULES("GatherElements")
def _fold_gather_elements(op: OnnxOp, facts: ShapeContext, x: Array, indices: Array) -> Any:
    coordinates: list[Array] = list(np.indices(indices.shape, sparse=True))
    try:
        coordinates[op.get_attribute("axis")] = indices
        return x[tuple(coordinates)].reshape(indices.shape)
    except IndexError, ValueError:
        raise NotApplicable from None


@AXIS_RULES("GatherElements", "ScatterElements")
def _make_gather_scatter_elements_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule:
    return make_unconstrained_rule(op, facts, 3)


@SHAPE_RULES("GatherND")
def _infer_gather_nd_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    data_shape, indices_shape = map(facts.require_shape, op.operands)
    if not indices_shape:
        raise InputError("operand 'indices' must have rank 1 or more, got a scalar", op)
    if not isinstance(indices_shape[-1], int):
        raise NotApplicable
    return [
        (*indices_shape[:-1], *data_shape[op.get_attribute("batch_dims") + indices_shape[-1] :])
    ]


@FOLD_RULES("GatherND")
def _fold_gather_nd(op: OnnxOp, facts: ShapeContext, x: Array, indices: Array) -> Any:
    if op.get_attribute("batch_dims"):
        raise NotApplicable
    try:
        return x[tuple(np.moveaxis(indices, -1, 0))]
    except IndexError:
        raise NotApplicable from None


@FOLD_RULES("ScatterND")
def _fold_scatter_nd(
    op: OnnxOp, facts: ShapeContext, x: Array, indices: Array, updates: Array
) -> Any:
    if op.get_attribute("reduction") != "none":
        raise NotApplicable
    result = x.copy()
    try:
        result[tuple(np.moveaxis(indices, -1, 0))] = updates
    except IndexError, ValueError:
        raise NotApplicable from None
    return result


@FOLD_RULES("Trilu")
def _fold_trilu(op: OnnxOp, facts: ShapeContext, x: Array, k: Array | None = None) -> Any:
    if x.ndim < 2 or x.dtype.kind not in "biuf":
        raise NotApplicable
    diagonal_offset = 0 if k is None else min(max(k.item(), -x.shape[-2]), x.shape[-1])
    return (np.triu if op.get_attribute("upper") else np.tril)(x, diagonal_offset)


@SHAPE_RULES("NonZero")
def _infer_non_zero_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    input_array = facts.get_constant(op.input)
    if input_array is not None and input_array.dtype.kind in "biuf" and input_array.ndim > 0:
        return [(input_array.ndim, int(np.count_nonzero(input_array)))]
    return [(facts.get_rank(op.input) or None, None)]


@FOLD_RULES("NonZero")
def _fold_non_zero(op: OnnxOp, facts: ShapeContext, x: Array) -> Any:
    return np.array(x.nonzero())


@SHAPE_RULES("NonMaxSuppression")
def _infer_non_max_suppression_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    return [(None, 3)]
