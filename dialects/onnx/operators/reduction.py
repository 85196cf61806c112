"""Operators that combine elements along axes: reductions, softmax and normalization."""

from typing import Any

import numpy as np

from opt_tool.dialects.core.dims import Dim
from opt_tool.dialects.core.op_table import REDUCTIONS
from opt_tool.dialects.core.tensors import Array, DType
from opt_tool.dialects.onnx.axis_rules import (
    ANY_ORDER,
    AXIS_RULES,
    AxisRule,
    LayoutConstraint,
    make_axis_labels,
    make_axis_rule,
    make_unconstrained_rule,
    normalize_axes,
    normalize_axis,
    prefer_innermost_labels,
)
from opt_tool.dialects.onnx.interfaces import (
    DTYPE_RULES,
    FOLD_RULES,
    SHAPE_RULES,
    SIZE_RULES,
    InferredShape,
    NotApplicable,
    ShapeContext,
)
from opt_tool.dialects.onnx.operators.elementwise import (
    broadcast_shapes,
    decode_dtype,
    require_numpy_dtypes,
)
from opt_tool.dialects.onnx.operators.reshaping import get_optional_ints
from opt_tool.dialects.onnx.operators.spatial import SPATIAL_NORMS
from opt_tool.dialects.onnx.ops import OnnxOp

LAYER_NORMS = ("LayerNormalization", "RMSNormalization")
NORMS = (*SPATIAL_NORMS, *LAYER_NORMS)
REDUCTION_BY_GLOBAL_POOL = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}
REDUCTION_OPS = (*REDUCTIONS.values(), *REDUCTION_BY_GLOBAL_POOL, "ArgMax", "ArgMin")
SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")


def get_reduced_axes(op: OnnxOp, facts: ShapeContext) -> list[int]:
    rank = len(facts.require_shape(op.input))
    if op.op_type in REDUCTION_BY_GLOBAL_POOL:
        return list(range(2, rank))
    if op.op_type in ("ArgMax", "ArgMin"):
        return [normalize_axis(op, op.get_attribute("axis"), rank)]
    axes = get_optional_ints(op, facts, "axes") or ()
    if not axes:
        return [] if op.get_attribute("noop_with_empty_axes") else list(range(rank))
    return sorted({normalize_axis(op, axis, rank) for axis in axes})


def has_keepdims(op: OnnxOp) -> bool:
    return op.op_type in REDUCTION_BY_GLOBAL_POOL or bool(op.get_attribute("keepdims"))


@SHAPE_RULES(*REDUCTION_OPS)
def _infer_reduction_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    shape = facts.require_shape(op.input)
    try:
        reduced_axes = get_reduced_axes(op, facts)
    except NotApplicable:
        return [[None] * len(shape) if has_keepdims(op) else None]
    if has_keepdims(op):
        return [[1 if axis in reduced_axes else size for axis, size in enumerate(shape)]]
    return [[size for axis, size in enumerate(shape) if axis not in reduced_axes]]


_NUMPY_REDUCTION_BY_OP_TYPE: dict[str, Any] = {
    "ReduceSum": np.sum,
    "ReduceProd": np.prod,
    "ReduceMax": np.max,
    "ReduceMin": np.min,
    "ReduceMean": np.mean,
}


@FOLD_RULES(*_NUMPY_REDUCTION_BY_OP_TYPE)
def _fold_reduction(op: OnnxOp, facts: ShapeContext, x: Array, *_: Array) -> Any:
    require_numpy_dtypes(x)
    is_inexact = x.dtype.name == "float16" or (op.op_type == "ReduceMean" and x.dtype.kind != "f")
    if is_inexact or not x.size or not np.isfinite(x).all():
        raise NotApplicable
    return _evaluate_reduction(op, facts, x)


@SIZE_RULES("ReduceProd", "ReduceSum")
def _evaluate_reduction(op: OnnxOp, facts: ShapeContext, x: Array, *_: Array) -> Any:
    if x.dtype == object and facts.require_dtype(op.input).kind != "i":
        raise NotApplicable
    return _NUMPY_REDUCTION_BY_OP_TYPE[op.op_type](
        x, tuple(get_reduced_axes(op, facts)), keepdims=has_keepdims(op)
    )


@AXIS_RULES(*REDUCTION_OPS)
def _make_reduction_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule | None:
    labels, reduced_axes = (
        make_axis_labels(len(facts.require_shape(op.input))),
        get_reduced_axes(op, facts),
    )
    if not reduced_axes:
        return None
    result_labels = [
        label for axis, label in enumerate(labels) if has_keepdims(op) or axis not in reduced_axes
    ]
    unsplittable_labels = [labels[reduced_axes[0]]] if op.op_type.startswith("Arg") else []
    return make_axis_rule(
        op, facts, [labels], [result_labels], labels, unsplittable=unsplittable_labels
    )


# Operators along one axis


def get_operation_axis(op: OnnxOp, facts: ShapeContext) -> int:
    """Return the axis of `op`, which is a softmax, a CumSum or a TopK."""
    axes = (
        facts.require_ints(op.get_operand("axis"))
        if op.op_type == "CumSum"
        else [op.get_attribute("axis")]
    )
    return normalize_axes(op, axes, len(facts.require_shape(op.input)))[0]


@SHAPE_RULES(*SOFTMAXES, "CumSum", "LpNormalization")
def _infer_unchanged_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    if op.op_type != "CumSum":
        get_operation_axis(op, facts)
    return [facts.require_shape(op.input)]


@FOLD_RULES("CumSum")
def _fold_cumulative_sum(op: OnnxOp, facts: ShapeContext, x: Array, axis: Array) -> Any:
    if op.get_attribute("exclusive") or op.get_attribute("reverse") or x.dtype.itemsize < 4:
        raise NotApplicable
    return x.cumsum(get_operation_axis(op, facts), x.dtype)


@SHAPE_RULES("TopK")
def _infer_top_k_shapes(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    shape: list[Dim | None] = list(facts.require_shape(op.input))
    shape[get_operation_axis(op, facts)] = facts.require_dims(op.get_operand("K"))[0]
    return [shape, shape]


@AXIS_RULES(*SOFTMAXES, "CumSum", "TopK")
def _make_single_axis_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule:
    labels = make_axis_labels(len(facts.require_shape(op.input)))
    axis_label = labels[get_operation_axis(op, facts)]
    constraints = ANY_ORDER if op.op_type == "CumSum" else prefer_innermost_labels(axis_label)
    return make_axis_rule(
        op,
        facts,
        [labels],
        [labels] * 2,
        labels,
        unsplittable=[axis_label],
        constraints=constraints,
        onnx_constraints=ANY_ORDER,
    )


@AXIS_RULES("LpNormalization")
def _make_lp_norm_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule:
    return make_unconstrained_rule(op, facts, 1)


# Layer norms


@DTYPE_RULES("RMSNormalization")
def _infer_rms_norm_dtype(op: OnnxOp, facts: ShapeContext) -> DType:
    return facts.require_dtype(op.scale)


@SHAPE_RULES(*LAYER_NORMS)
def _infer_layer_norm_shapes(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    shape = facts.require_shape(op.input)
    axis = normalize_axis(op, op.get_attribute("axis"), len(shape))
    broadcast_shapes(op, [shape, *(facts.get_shape(operand) or () for operand in op.operands[1:])])
    for statistic_result in (op.get_optional_result(1), op.get_optional_result(2)):
        if statistic_result is not None:
            dtype = decode_dtype(op, op.get_attribute("stash_type"))
            facts.refine_tensor_type(
                statistic_result, dtype, (*shape[:axis], *[1] * (len(shape) - axis))
            )
    return [shape]


@AXIS_RULES(*LAYER_NORMS)
def _make_layer_norm_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule | None:
    has_mixed_dtypes = facts.require_dtype(op.input) != facts.require_dtype(op.scale)
    if (
        has_mixed_dtypes
        or op.get_attribute("stash_type") != 1
        or any(result.first_use for result in op.results[1:])
    ):
        return None
    labels = make_axis_labels(len(facts.require_shape(op.input)))
    normalized_labels = tuple(labels[op.get_attribute("axis") :])
    constraints, onnx_constraints = (
        prefer_innermost_labels(*normalized_labels),
        (LayoutConstraint((normalized_labels,)),),
    )
    return make_axis_rule(
        op,
        facts,
        [labels] * 3,
        [labels],
        labels,
        constraints=constraints,
        onnx_constraints=onnx_constraints,
    )
