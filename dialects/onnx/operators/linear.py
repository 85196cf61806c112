"""Matrix multiplication and recurrent operators."""

from typing import Any

from xdsl.ir import SSAValue

from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.dims import Shape, are_dims_known_unequal
from opt_tool.dialects.core.tensors import Array, format_shape
from opt_tool.dialects.core.weights import is_weight
from opt_tool.dialects.onnx.axis_rules import (
    AXIS_RULES,
    AxisRule,
    LayoutConstraint,
    Penalty,
    make_axis_rule,
    require_innermost_labels,
)
from opt_tool.dialects.onnx.interfaces import (
    FOLD_RULES,
    SHAPE_RULES,
    InferredShape,
    NotApplicable,
    ShapeContext,
)
from opt_tool.dialects.onnx.operators.elementwise import broadcast_shapes
from opt_tool.dialects.onnx.ops import OnnxOp, producer

MATMUL_OPS = ("MatMul", "Gemm")
RECURRENT_OPS = ("LSTM", "GRU", "RNN")


def _infer_product_shape(op: OnnxOp, lhs_shape: Shape, rhs_shape: Shape) -> Shape:
    if (
        not lhs_shape
        or not rhs_shape
        or are_dims_known_unequal(lhs_shape[-1], rhs_shape[max(-2, -len(rhs_shape))])
    ):
        raise InputError(
            f"cannot multiply lhs shape {format_shape(lhs_shape)}"
            f" by rhs shape {format_shape(rhs_shape)}",
            op,
        )
    column_dims = rhs_shape[-1:] if len(rhs_shape) > 1 else ()
    return (
        *broadcast_shapes(op, (lhs_shape[:-2], rhs_shape[:-2])),
        *lhs_shape[-2:-1],
        *column_dims,
    )


@SHAPE_RULES("MatMul")
def _infer_matmul_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    return [_infer_product_shape(op, *map(facts.require_shape, op.operands))]


@SHAPE_RULES("Gemm")
def _infer_gemm_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    lhs_shape, rhs_shape = facts.get_shape(op.lhs), facts.get_shape(op.rhs)
    if lhs_shape is None or rhs_shape is None:
        return [(None, None)]
    if len(lhs_shape) != 2 or len(rhs_shape) != 2:
        raise InputError(
            f"operands must have rank 2, got shapes {format_shape(lhs_shape)}"
            f" and {format_shape(rhs_shape)}",
            op,
        )
    lhs_shape = lhs_shape[::-1] if op.get_attribute("transA") else lhs_shape
    rhs_shape = rhs_shape[::-1] if op.get_attribute("transB") else rhs_shape
    result_shape = _infer_product_shape(op, lhs_shape, rhs_shape)
    if bias := op.bias:
        broadcast_shapes(op, (result_shape, facts.get_shape(bias) or ()))
    return [result_shape]


@FOLD_RULES("MatMul")
def _fold_matmul(op: OnnxOp, facts: ShapeContext, lhs: Array, rhs: Array) -> Any:
    if lhs.dtype.itemsize < 4:
        raise NotApplicable
    return lhs @ rhs


# Labels: "m" is the lhs rows, "k" the contraction axis, and "n" the rhs columns. Runtimes pack the
# rhs before multiplying, so a transposed rhs has negligible cost. Swapping the operands transposes
# the result.
_DIRECT_LAYOUT = require_innermost_labels("m", "k", "n", name="direct")
_SWAPPED_LAYOUT = require_innermost_labels(
    "n", "k", "m", penalty=Penalty.SWAPPED_OPERANDS, name="swapped"
)
_TRANSPOSED_RHS_LAYOUT = require_innermost_labels(
    "m", "n", "k", penalty=Penalty.TRANSPOSED_RHS, name="direct transposed"
)
_SWAPPED_TRANSPOSED_LAYOUT = require_innermost_labels(
    "n", "m", "k", penalty=Penalty.SWAPPED_AND_TRANSPOSED, name="swapped transposed"
)

# The dense layouts are fastest, because a dense layer packs its weights once and fuses its bias.
_DENSE_LAYOUT = require_innermost_labels("k", "n", name="direct dense")
_SWAPPED_DENSE_LAYOUT = require_innermost_labels("k", "m", name="swapped dense")
_PER_HEAD_LAYOUT = LayoutConstraint(
    _DENSE_LAYOUT.innermost, Penalty.PER_HEAD_MATMUL, "direct heads", hoisted_label="n"
)


def _get_matmul_constraints(
    op: OnnxOp, facts: ShapeContext
) -> tuple[tuple[LayoutConstraint, ...], tuple[LayoutConstraint, ...]]:
    """Return the layout constraints of `op` as a layer, and as an ONNX operator."""

    def is_weight_matrix(value: SSAValue) -> bool:
        return is_weight(value) and all(size == 1 for size in facts.require_shape(value)[:-2])

    def add_lhs_penalty(*constraints: LayoutConstraint) -> tuple[LayoutConstraint, ...]:
        return tuple(
            constraint._replace(penalty=Penalty.WEIGHTS_AS_LHS) for constraint in constraints
        )

    if is_weight_matrix(op.rhs):
        if producer(op.rhs, "DequantizeLinear"):  # only dense layers have integer kernels
            return (_DENSE_LAYOUT,), (_DENSE_LAYOUT,)
        return (
            _DENSE_LAYOUT,
            _PER_HEAD_LAYOUT,
            *add_lhs_penalty(_SWAPPED_LAYOUT, _SWAPPED_TRANSPOSED_LAYOUT),
        ), (_DENSE_LAYOUT,)
    if is_weight_matrix(op.lhs):
        return (_SWAPPED_DENSE_LAYOUT, *add_lhs_penalty(_DIRECT_LAYOUT, _TRANSPOSED_RHS_LAYOUT)), (
            _DIRECT_LAYOUT,
            _SWAPPED_DENSE_LAYOUT,
        )
    constraints = (
        _DIRECT_LAYOUT,
        _TRANSPOSED_RHS_LAYOUT,
        _SWAPPED_LAYOUT,
        _SWAPPED_TRANSPOSED_LAYOUT,
    )
    return constraints, constraints if op.op_type == "Gemm" else (_DIRECT_LAYOUT, _SWAPPED_LAYOUT)


@AXIS_RULES(*MATMUL_OPS)
def _make_matmul_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule | None:
    operand_ranks = [len(facts.require_shape(operand)) for operand in (op.lhs, op.rhs)]
    batch_labels = [f"b{axis}" for axis in range(max(operand_ranks) - 2)]
    row_labels = ["m"] if operand_ranks[0] > 1 else []
    column_labels = ["n"] if operand_ranks[1] > 1 else []
    lhs_labels, rhs_labels = [*batch_labels, *row_labels, "k"], [*batch_labels, "k", *column_labels]
    if op.op_type == "Gemm":
        if facts.require_dtype(op.result).kind in "iu" and (
            op.get_attribute("alpha"),
            op.get_attribute("beta"),
        ) != (1, 1):
            return None
        lhs_labels = lhs_labels[::-1] if op.get_attribute("transA") else lhs_labels
        rhs_labels = rhs_labels[::-1] if op.get_attribute("transB") else rhs_labels
    result_labels, label_order = (
        [*batch_labels, *row_labels, *column_labels],
        [*batch_labels, *row_labels, "k", *column_labels],
    )
    constraints, onnx_constraints = _get_matmul_constraints(op, facts)
    return make_axis_rule(
        op,
        facts,
        [lhs_labels, rhs_labels, result_labels],
        [result_labels],
        label_order,
        constraints=constraints,
        onnx_constraints=onnx_constraints,
    )


# Recurrent operators


@SHAPE_RULES(*RECURRENT_OPS)
def _infer_recurrent_shapes(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    input_shape, weights_shape, recurrence_shape = map(facts.require_shape, op.operands[:3])
    if {len(input_shape), len(weights_shape), len(recurrence_shape)} != {
        3
    } or are_dims_known_unequal(input_shape[2], weights_shape[2]):
        raise InputError(
            f"operand 'X' of shape {format_shape(input_shape)} does not match"
            f" 'W' of shape {format_shape(weights_shape)}"
            f" and 'R' of shape {format_shape(recurrence_shape)}",
            op,
        )
    direction_count, hidden_size = (
        2 if op.get_attribute("direction") == "bidirectional" else 1,
        recurrence_shape[2],
    )
    if op.get_attribute("layout"):
        return [
            (input_shape[0], input_shape[1], direction_count, hidden_size),
            *[(input_shape[0], direction_count, hidden_size)] * 2,
        ]
    return [
        (input_shape[0], direction_count, input_shape[1], hidden_size),
        *[(direction_count, input_shape[1], hidden_size)] * 2,
    ]


@AXIS_RULES(*RECURRENT_OPS)
def _make_recurrent_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule | None:
    """Build a rule for time-major or batch-major sequences. Other tensors keep their ONNX order."""
    if op.get_attribute("layout"):
        return None
    label_order = ["t", "direction", "b", "x", "y"]
    onnx_constraint = require_innermost_labels(*label_order)
    constraints = (
        onnx_constraint,
        require_innermost_labels("t", "b", "direction", "x", "y"),
        require_innermost_labels("b", "t", "direction", "x", "y"),
    )
    sequence_labels = [["t", "b", "x"]], [["t", "direction", "b", "y"]]
    return make_axis_rule(
        op,
        facts,
        *sequence_labels,
        label_order,
        unsplittable=label_order,
        constraints=constraints,
        onnx_constraints=(onnx_constraint,),
    )
