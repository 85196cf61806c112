"""Recognition of activations that are decomposed into arithmetic ops."""

from math import inf, isnan, pi, sqrt
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.core.tensors import NUMPY_FLOAT_DTYPES, DType
from opt_tool.dialects.onnx.interfaces import NotApplicable
from opt_tool.dialects.onnx.ops import OnnxOp, producer
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.transforms.analysis.rounding_sensitivity import is_rounding_sensitive
from opt_tool.transforms.recognition.polynomials import (
    ScalarAffine,
    are_values_close,
    extend_scalar_affine,
    match_cubic,
    match_scalar_affine,
)
from opt_tool.transforms.rewriting.affine import get_max_stable_shift, match_affine
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import (
    get_commuted_operands,
    get_scalar,
    get_single_use_producer,
    get_single_user,
    require_match,
)
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

RULES = Rules("onnx")

_CLAMP_OPS = ("Relu", "Clip", "Min", "Max")
_GATE_OPS = ("Sigmoid", "HardSigmoid", "Clip", "Erf", "Tanh")
_GELU_COEFFICIENTS_BY_GATE = {
    "Erf": (0, sqrt(0.5), 0, 0),
    "Tanh": (0, sqrt(2 / pi), 0, 0.044715 * sqrt(2 / pi)),
}


def require_composite_dtype(x: SSAValue, op: OnnxOp, facts: ShapeAnalysis) -> DType:
    """Return the element type of `x`, which must be float16 or float32.

    `x` must also have the rank of `op.result`.
    """
    dtype = facts.require_dtype(x)
    require_match(
        dtype in NUMPY_FLOAT_DTYPES and dtype.itemsize <= 4,
        f"the element type {dtype.name} is not float16 or float32",
    )
    require_match(
        len(facts.require_shape(x)) == len(facts.require_shape(op.result)),
        "a constant broadcasts the input to a higher rank",
    )
    return dtype


def _match_clamp(op: OnnxOp, dtype: DType) -> tuple[SSAValue, float, float]:
    """Return the input, minimum and maximum of `op`.

    Clip's defaults are the finite dtype limits.
    """
    x, max_finite = op.input, float(np.finfo(dtype).max)
    min_value: float | None = 0.0
    max_value: float | None = inf
    if op.op_type == "Clip":
        min_operand, max_operand = op.get_optional_operand("min"), op.get_optional_operand("max")
        min_value = -max_finite if min_operand is None else get_scalar(min_operand)
        max_value = max_finite if max_operand is None else get_scalar(max_operand)
    elif op.op_type != "Relu":
        require_match(
            len(op.operands) == 2, f"{op.op_type} has {len(op.operands)} operands, expected 2"
        )
        x, bound = op.operands
        if get_scalar(bound) is None:
            x, bound = bound, x
        min_value, max_value = (
            (get_scalar(bound), inf) if op.op_type == "Max" else (-inf, get_scalar(bound))
        )
    if min_value is None or max_value is None or isnan(min_value) or isnan(max_value):
        raise NotApplicable(
            f"a bound (min={min_value}, max={max_value}) is NaN or not a scalar constant"
        )
    return x, min(min_value, max_value), max_value


@RULES(*_CLAMP_OPS)
def merge_clamps(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Merge consecutive clamps. Requires a float input, and scalar constant bounds."""
    has_inner_clamp = any(get_single_use_producer(operand, *_CLAMP_OPS) for operand in op.operands)
    if op.op_type != "Max" and not has_inner_clamp:
        return None
    dtype = rewriter.facts.require_dtype(op.result)
    require_match(dtype in NUMPY_FLOAT_DTYPES, f"the element type {dtype.name} is not a float")
    x, min_value, max_value = _match_clamp(op, dtype)
    if inner_clamp := get_single_use_producer(x, *_CLAMP_OPS):
        x, inner_min, inner_max = _match_clamp(inner_clamp, dtype)
        min_value, max_value = (
            min(max(bound, min_value), max_value) for bound in (inner_min, inner_max)
        )
    require_composite_dtype(x, op, rewriter.facts)
    if (min_value, max_value) == (0, inf):
        return rewriter.emit("Relu", x)
    bound_operands = (
        [rewriter.emit_constant(bound, dtype) for bound in (min_value, max_value)]
        if inner_clamp
        else None
    )
    return bound_operands and rewriter.emit("Clip", x, *bound_operands)


def _match_result_affine(op: OnnxOp) -> ScalarAffine:
    affine = match_scalar_affine(op)
    return ScalarAffine(op.result) if affine is None else extend_scalar_affine(affine)


@RULES("Clip", "Mul", "Div", "Add")
def recognize_hard_sigmoid(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Match a shifted value that is clipped and scaled to the range [0, 1] as HardSigmoid."""
    outer_affine = _match_result_affine(op)
    clip = op if op.op_type == "Clip" else get_single_use_producer(outer_affine.x, "Clip")
    if clip is None:
        return None
    inner_affine = extend_scalar_affine(ScalarAffine(clip.input))
    require_match(inner_affine.offset, "the input of the Clip has no offset")
    dtype = require_composite_dtype(inner_affine.x, op, rewriter.facts)
    _, min_value, max_value = _match_clamp(clip, dtype)
    require_match(
        are_values_close(
            dtype,
            (outer_affine.slope * min_value, -outer_affine.offset),
            (outer_affine.slope * max_value, 1 - outer_affine.offset),
        ),
        f"the result range [{min_value}, {max_value}] * {outer_affine.slope}"
        f" + {outer_affine.offset} is not [0, 1]",
    )
    alpha, beta = (
        outer_affine.slope * inner_affine.slope,
        outer_affine.slope * inner_affine.offset + outer_affine.offset,
    )
    require_match(
        outer_affine.slope > 0 and abs(alpha) < 1e4 and abs(beta) <= get_max_stable_shift(dtype),
        f"expected output slope {outer_affine.slope} > 0, |alpha| {abs(alpha)} < 1e4"
        f" and |beta| {abs(beta)} <= {get_max_stable_shift(dtype)}",
    )
    require_match(not is_rounding_sensitive(rewriter), "the result is rounding-sensitive")
    return rewriter.emit("HardSigmoid", inner_affine.x, alpha=alpha, beta=beta)


def _match_gate(
    x: SSAValue, gate_affine: ScalarAffine, gate: OnnxOp, dtype: DType
) -> tuple[str, dict[str, Any], float]:
    """Match `x * gate_affine` as a scaled activation: (op type, attributes, multiplier)."""
    if gate.op_type == "Tanh" and (softplus := get_single_use_producer(gate.input, "Softplus")):
        require_match(
            softplus.input is x and not gate_affine.offset,
            f"the Softplus input is not `x`, or the gate offset {gate_affine.offset} != 0",
        )
        return "Mish", {}, gate_affine.slope
    coefficients = match_cubic(gate.input, x).tolist()
    if gate.op_type in _GELU_COEFFICIENTS_BY_GATE:
        expected_coefficients = _GELU_COEFFICIENTS_BY_GATE[gate.op_type]
        require_match(
            are_values_close(
                dtype,
                (gate_affine.offset, gate_affine.slope),
                *zip(coefficients, expected_coefficients),
            ),
            f"the gate offset {gate_affine.offset} differs from its slope {gate_affine.slope},"
            f" or the coefficients {coefficients} differ from Gelu's {expected_coefficients}",
        )
        return (
            "Gelu",
            {"approximate": "tanh"} if gate.op_type == "Tanh" else {},
            2 * gate_affine.slope,
        )
    offset, slope, *higher_coefficients = coefficients
    require_match(
        not gate_affine.offset and not any(higher_coefficients),
        f"the gate has offset {gate_affine.offset} != 0"
        f" or a nonlinear argument with coefficients {coefficients}",
    )
    if gate.op_type == "Sigmoid":
        require_match(
            not offset and abs(slope) < 1e4,
            f"the Sigmoid's argument has offset {offset} != 0 or |slope| {abs(slope)} >= 1e4",
        )
        return "Swish", {} if slope == 1 else {"alpha": slope}, gate_affine.slope
    if gate.op_type == "Clip":
        _, min_value, upper_bound = _match_clamp(gate, dtype)
        require_match(
            min_value == 0 < upper_bound,
            f"the Clip has min={min_value} and max={upper_bound}, expected min=0 and max > 0",
        )
        slope, offset = slope / upper_bound, offset / upper_bound
    else:
        upper_bound = 1
        slope, offset = (
            slope * gate.get_attribute("alpha"),
            offset * gate.get_attribute("alpha") + gate.get_attribute("beta"),
        )
    require_match(
        are_values_close(dtype, (slope, 1 / 6), (offset, 0.5)),
        f"slope={slope} and offset={offset} differ from 1/6 and 0.5 of HardSwish",
    )
    return "HardSwish", {}, upper_bound * gate_affine.slope


@RULES("Mul", "Div")
def recognize_gated_activation(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Match `x * f(x)` with a single-use `f(x)` as Swish, HardSwish, Mish or Gelu."""
    outer_affine = _match_result_affine(op)
    multiply = op if outer_affine.x is op.result else get_single_use_producer(outer_affine.x, "Mul")
    if multiply is None or multiply.op_type != "Mul" or outer_affine.offset:
        return None
    factors = [extend_scalar_affine(ScalarAffine(operand)) for operand in multiply.operands]
    for (x, slope, offset), gate_affine in (factors, factors[::-1]):
        if not offset and (gate := get_single_use_producer(gate_affine.x, *_GATE_OPS)):
            dtype = require_composite_dtype(x, op, rewriter.facts)
            op_type, attributes, multiplier = _match_gate(x, gate_affine, gate, dtype)
            multiplier *= slope * outer_affine.slope
            if are_values_close(dtype, (multiplier, 1)):
                return rewriter.emit(op_type, x, **attributes)
            # If `user` multiplies by a scalar, the rule matches again at `user`, with the combined
            # multiplier.
            user = get_single_user(op.result)
            user_affine = match_scalar_affine(user) if isinstance(user, OnnxOp) else None
            require_match(
                (user_affine is None or user_affine.offset) and 1e-4 < abs(multiplier) < 1e4,
                "a scalar multiplication follows,"
                f" or |multiplier| {abs(multiplier)} is not in (1e-4, 1e4)",
            )
            activation = rewriter.emit(op_type, x, **attributes)
            return rewriter.emit("Mul", activation, rewriter.emit_constant(multiplier, dtype))
    return None


@RULES("Max")
def recognize_leaky_relu(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Match `max(x, alpha * x)` with 0 < alpha < 1 as LeakyRelu."""
    for x, scaled_operand in get_commuted_operands(op) if len(op.operands) == 2 else ():
        scale_op = get_single_use_producer(scaled_operand, "Mul", "Div")
        if (
            scale_op
            and (affine := match_scalar_affine(scale_op))
            and affine.x is x
            and 0 < affine.slope < 1
        ):
            require_composite_dtype(x, op, rewriter.facts)
            return rewriter.emit("LeakyRelu", x, alpha=affine.slope)
    return None


@RULES("Add")
def recognize_prelu(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Match `relu(x) + constant * relu(-x)`, which Keras exports, as PRelu."""
    for lhs, rhs in get_commuted_operands(op):
        positive_relu, multiply = (
            get_single_use_producer(lhs, "Relu"),
            get_single_use_producer(rhs, "Mul"),
        )
        scale_affine = match_affine(multiply, rewriter.facts) if positive_relu else None
        negative_relu = get_single_use_producer(scale_affine.x, "Relu") if scale_affine else None
        negation = producer(negative_relu.input, "Neg") if negative_relu else None
        if (
            positive_relu
            and scale_affine
            and negation
            and (x := negation.input) is positive_relu.input
        ):
            slopes = rewriter.emit_constant(
                -scale_affine.scale, require_composite_dtype(x, op, rewriter.facts)
            )
            return rewriter.emit("PRelu", x, slopes)
    return None


@RULES("Pow")
def replace_square_with_mul(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Rewrite Pow(x, 2) as Mul(x, x). Requires a float16 or float32 `x`."""
    require_match(get_scalar(op.rhs) == 2, "the exponent is not the constant 2")
    require_composite_dtype(op.lhs, op, rewriter.facts)
    return rewriter.emit("Mul", op.lhs, op.lhs)
