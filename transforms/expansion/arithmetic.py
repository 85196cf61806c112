"""Expansion of gated activations, Expm1, Log1p and cumulative operators."""

import math

from opt_tool.dialects.onnx.axis_rules import normalize_axis
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.expansion.preconditions import (
    promote_to_float32,
    require_static_size,
)
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import (
    get_attributes,
)
from opt_tool.transforms.rewriting.onnx import OnnxRewriter
from opt_tool.transforms.rewriting.onnx_expressions import (
    OnnxExpression,
)

RULES = Rules("onnx")

_MAX_SERIES_MAGNITUDE = 0.25
"""Expm1 and Log1p use a series below this input magnitude, to preserve the low bits."""


@RULES("SwiGLU")
def expand_swiglu(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    gate, x = (OnnxExpression(rewriter, operand) for operand in op.operands)
    return (gate.emit_op("Swish", **get_attributes(op)) * x).value


@RULES("GeGLU")
def expand_geglu(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    gate, x = (OnnxExpression(rewriter, operand) for operand in op.operands)
    gated_input = promote_to_float32(gate).emit_op(
        "Gelu", **get_attributes(op)
    ) * promote_to_float32(x)
    return gated_input.cast(x.dtype).value


def _emit_polynomial(x: OnnxExpression, coefficients: list[float]) -> OnnxExpression:
    """Emit the sum of `coefficients[i] * x ** (i + 1)` over all i."""
    partial_sum = x * coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        partial_sum = (partial_sum + coefficient) * x
    return partial_sum


def _emit_expm1(x: OnnxExpression) -> OnnxExpression:
    series = _emit_polynomial(x, [1 / math.factorial(power) for power in range(1, 7)])
    return series.select_elements(x.emit_op("Abs") < _MAX_SERIES_MAGNITUDE, x.emit_op("Exp") - 1)


def _emit_log1p(x: OnnxExpression) -> OnnxExpression:
    """Emit log(1 + `x`). For `x` near 0, use the Taylor series of 2 atanh(x / (x + 2))."""
    ratio = x / (x + 2)
    series = ratio * (_emit_polynomial(ratio * ratio, [2 / 3, 2 / 5, 2 / 7]) + 2)
    return series.select_elements(x.emit_op("Abs") < _MAX_SERIES_MAGNITUDE, (x + 1).emit_op("Log"))


@RULES("Expm1", "Log1p")
def expand_function_near_zero(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    x = OnnxExpression(rewriter, op.input)
    emit_function = _emit_expm1 if op.op_type == "Expm1" else _emit_log1p
    return emit_function(promote_to_float32(x)).cast(x.dtype).value


def _emit_shift(x: OnnxExpression, axis: int, offset: int, fill_value: float) -> OnnxExpression:
    """Shift `x` by `offset` elements along `axis`. A negative `offset` shifts toward index 0."""
    if offset > 0:
        return x.pad(axis, offset, 0, fill_value).slice(axis, 0, -offset)
    return x.pad(axis, 0, -offset, fill_value).slice(axis, -offset)


def _get_scan_offsets(x: OnnxExpression, axis: int) -> list[int]:
    """Return the shift offsets of a Hillis-Steele scan. Requires a static size along `axis`."""
    axis_size = require_static_size(x.get_size(axis), f"the input size along axis {axis}")
    return [1 << power for power in range((axis_size - 1).bit_length())]


@RULES("CumProd")
def expand_cumulative_product(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    x, direction = OnnxExpression(rewriter, op.input), -1 if op.get_attribute("reverse") else 1
    axis = normalize_axis(op, rewriter.facts.require_ints(op.get_operand("axis"))[0], x.rank)
    if op.get_attribute("exclusive"):
        x = _emit_shift(x, axis, direction, 1)
    for offset in _get_scan_offsets(x, axis):
        x *= _emit_shift(x, axis, direction * offset, 1)
    return x.value


@RULES("LogCumSumExp")
def expand_log_cumulative_sum_exp(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    x = promote_to_float32(OnnxExpression(rewriter, op.input))
    axis = normalize_axis(op, op.get_attribute("axis"), x.rank)
    for offset in _get_scan_offsets(x, axis):
        shifted_input = _emit_shift(x, axis, offset, -math.inf)
        # The difference of equal infinities would be NaN.
        difference = x.wrap_operand(0).select_elements(
            x.emit_op("Equal", shifted_input), x - shifted_input
        )
        x = x.emit_op("Max", shifted_input) + difference.emit_op("Abs").emit_op("Neg").emit_op(
            "Softplus"
        )
    return x.cast(rewriter.facts.require_dtype(op.input)).value


@RULES("CumSum")
def select_run_time_axis(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """For an `axis` that is computed at run time, sum along every axis and select one result."""
    x, axis = (OnnxExpression(rewriter, operand) for operand in op.operands)
    if rewriter.facts.get_constant(axis.value) is not None:
        return None
    result, *remaining_sums = (
        x.emit_op("CumSum", axis.wrap_operand(candidate_axis), **get_attributes(op))
        for candidate_axis in range(max(x.rank, 1))
    )
    for candidate_axis, axis_sum in enumerate(remaining_sums, 1):
        result = axis_sum.select_elements(
            (axis.reshape() % x.rank).emit_op("Equal", candidate_axis), result
        )
    return result.value
