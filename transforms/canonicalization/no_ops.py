"""Removal of ops that return their input unchanged."""

from collections.abc import Callable

import numpy as np

from opt_tool.dialects.onnx.operators.reduction import get_reduced_axes
from opt_tool.dialects.onnx.operators.reshaping import get_permutation
from opt_tool.dialects.onnx.operators.slicing import get_padding_by_axis, get_slice_bounds
from opt_tool.dialects.onnx.operators.spatial import get_resize_parameters
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import RESHAPE_OPS
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

RULES = Rules("onnx")


def _preserves_shape(op: OnnxOp, facts: ShapeAnalysis) -> bool:
    return facts.require_shape(op.input) == facts.require_shape(op.result)


def _is_inference_dropout(op: OnnxOp, facts: ShapeAnalysis) -> bool:
    training_mode = op.get_optional_operand("training_mode")
    is_training = training_mode is not None and any(facts.require_ints(training_mode))
    return not is_training and not any(mask.first_use for mask in op.results[1:])


def _is_identity_transpose(op: OnnxOp, facts: ShapeAnalysis) -> bool:
    rank = len(facts.require_shape(op.input))
    return get_permutation(op, rank) == tuple(range(rank))


def _is_identity_cast(op: OnnxOp, facts: ShapeAnalysis) -> bool:
    dtype = facts.require_dtype(op.result)
    # A Cast to float8 saturates infinities.
    return facts.require_dtype(op.input) == dtype and "float8" not in dtype.name


def _is_identity_gather(op: OnnxOp, facts: ShapeAnalysis) -> bool:
    if (indices := facts.get_constant(op.get_operand("indices"))) is None:
        return False
    axis_size = facts.require_shape(op.input)[op.get_attribute("axis")]
    return indices.shape == (axis_size,) and np.array_equal(indices, np.arange(len(indices)))


_NO_OP_PREDICATES: dict[str, Callable[[OnnxOp, ShapeAnalysis], bool]] = {
    "Identity": lambda op, facts: True,
    "Dropout": _is_inference_dropout,
    "Cast": _is_identity_cast,
    "Transpose": _is_identity_transpose,
    "Gather": _is_identity_gather,
    "Slice": lambda op, facts: not get_slice_bounds(op, facts),
    "Pad": lambda op, facts: not get_padding_by_axis(op, facts),
    "Resize": lambda op, facts: not get_resize_parameters(op, facts).axes,
    "Split": lambda op, facts: len(op.results) == 1,
    **dict.fromkeys((*RESHAPE_OPS, "Expand", "Tile"), _preserves_shape),
    **dict.fromkeys(("Concat", "Sum", "Mean", "Max", "Min"), lambda op, _: len(op.operands) == 1),
    **dict.fromkeys(
        ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"),
        lambda op, facts: not get_reduced_axes(op, facts),
    ),
}


@RULES(*_NO_OP_PREDICATES)
def remove_no_op(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    return op.input if _NO_OP_PREDICATES[op.op_type](op, rewriter.facts) else None


_IDENTITY_ELEMENTS = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1}


@RULES(*_IDENTITY_ELEMENTS)
def remove_identity_operand(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Remove `op` if one operand is its identity element and does not broadcast the other."""
    facts = rewriter.facts
    lhs, rhs = op.operands
    for operand, constant_operand in (
        [(lhs, rhs), (rhs, lhs)] if op.op_type in ("Add", "Mul") else [(lhs, rhs)]
    ):
        constant_array, identity_element = (
            facts.get_constant(constant_operand),
            _IDENTITY_ELEMENTS[op.op_type],
        )
        if (
            constant_array is not None
            and constant_array.size
            and constant_array.flat[0] == identity_element
            and np.all(constant_array == identity_element)
        ):
            operand_shape = facts.get_shape(operand)
            if constant_array.ndim == 0 or (
                operand_shape is not None and operand_shape == facts.get_shape(op.result)
            ):
                return operand
    return None
