"""Matching of arithmetic with scalar constants as a polynomial, independent of the op order."""

from math import isfinite
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.core.tensors import Array, DType
from opt_tool.dialects.onnx.interfaces import NotApplicable
from opt_tool.dialects.onnx.ops import OnnxOp, producer
from opt_tool.transforms.rewriting.matchers import (
    get_scalar,
    get_single_use_producer,
    require_match,
)

_MAX_MATCH_DEPTH = 6


class ScalarAffine(NamedTuple):
    """The function `slope * x + offset`."""

    x: SSAValue
    slope: float = 1.0
    offset: float = 0.0


def match_scalar_affine(op: OnnxOp) -> ScalarAffine | None:
    if op.op_type not in ("Add", "Sub", "Mul", "Div"):
        return None
    lhs, rhs = op.operands
    x, constant = lhs, get_scalar(rhs)
    if constant is None:
        x, constant = rhs, get_scalar(lhs)
    if constant is None or not isfinite(constant):
        return None
    match op.op_type:
        case "Add":
            return ScalarAffine(x, 1, constant)
        case "Sub":
            return ScalarAffine(x, 1, -constant) if x is lhs else ScalarAffine(x, -1, constant)
        case "Mul":
            return ScalarAffine(x, constant)
    return ScalarAffine(x, 1 / constant) if x is lhs and constant else None


def extend_scalar_affine(affine: ScalarAffine) -> ScalarAffine:
    """Compose `affine` with the single-use scalar arithmetic that produces `affine.x`."""
    for _ in range(_MAX_MATCH_DEPTH):
        op = get_single_use_producer(affine.x, "Add", "Sub", "Mul", "Div")
        if op is None or (inner_affine := match_scalar_affine(op)) is None:
            break
        affine = ScalarAffine(
            inner_affine.x,
            affine.slope * inner_affine.slope,
            affine.slope * inner_affine.offset + affine.offset,
        )
    return affine


def match_cubic(value: SSAValue, x: SSAValue, remaining_depth: int = _MAX_MATCH_DEPTH) -> Array:
    """Return the coefficients of `value` as a cubic in `x`, in order of increasing degree."""
    if value is x:
        return np.array([0.0, 1, 0, 0])
    if (constant := get_scalar(value)) is not None and isfinite(constant):
        return np.array([constant, 0, 0, 0])
    op = producer(value, "Add", "Sub", "Mul", "Div", "Pow")
    if op is None or not remaining_depth:
        raise NotApplicable(
            f"the gate's argument is not a polynomial of the input within {_MAX_MATCH_DEPTH} ops"
        )
    lhs, rhs = (match_cubic(operand, x, remaining_depth - 1) for operand in op.operands)
    if op.op_type in ("Add", "Sub"):
        return lhs + rhs if op.op_type == "Add" else lhs - rhs
    if op.op_type == "Mul":
        return _multiply_cubics(lhs, rhs)
    require_match(
        rhs[0] and not rhs[1:].any(), f"the second operand of {op.op_type} is zero or not constant"
    )
    if op.op_type == "Div":
        return lhs / rhs[0]  # type: ignore[no-any-return]
    require_match(rhs[0] in (2, 3), f"the exponent {rhs[0]} is not 2 or 3")
    return _multiply_cubics(lhs, lhs if rhs[0] == 2 else _multiply_cubics(lhs, lhs))


def _multiply_cubics(lhs: Array, rhs: Array) -> Array:
    product_coefficients = np.convolve(lhs, rhs)
    require_match(not product_coefficients[4:].any(), "the polynomial's degree exceeds 3")
    return product_coefficients[:4]


def are_values_close(dtype: DType, *value_pairs: tuple[float, float]) -> bool:
    """Whether each (actual, expected) pair is within a relative error of 2 eps of `dtype`."""
    tolerance = 2 * float(np.finfo(dtype).eps)
    return all(
        abs(actual - expected) <= tolerance * abs(expected) for actual, expected in value_pairs
    )
