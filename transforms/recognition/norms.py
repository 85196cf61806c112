"""Recognition of layer, RMS, instance and group norms that are decomposed into reductions."""

from itertools import islice
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.permutations import invert_permutation
from opt_tool.dialects.onnx.operators.reduction import get_reduced_axes, has_keepdims
from opt_tool.dialects.onnx.ops import OnnxOp, producer
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.transforms.recognition.activations import require_composite_dtype
from opt_tool.transforms.recognition.polynomials import ScalarAffine, extend_scalar_affine
from opt_tool.transforms.recognition.spatial_norms import try_emit_spatial_norm
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import (
    emit_onnx_transpose,
    get_commuted_operands,
    get_operands_constant_last,
    get_scalar,
    get_single_use_producer,
    require_match,
)
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

RULES = Rules("onnx")

_MEAN_OPS = ("ReduceMean", "GlobalAveragePool")


class _RootMeanSquare(NamedTuple):
    """The expression `sqrt(mean(input * input, axes) + epsilon)`."""

    input: SSAValue
    axes: list[int]
    epsilon: float


def _match_power(value: SSAValue, exponent: float) -> SSAValue | None:
    """Match `value == base ** exponent`, and return `base`."""
    op = get_single_use_producer(value, "Pow", "Mul", "Sqrt", "Reciprocal", "Div")
    if op is None:
        return None
    lhs, rhs = op.input, op.operands[-1]
    if op.op_type == "Pow":
        return lhs if get_scalar(rhs) == exponent else None
    if op.op_type == "Mul":
        return lhs if exponent == 2 and lhs is rhs else None
    if op.op_type == "Sqrt":
        return lhs if exponent == 0.5 else None
    is_inverse = op.op_type == "Reciprocal" or get_scalar(lhs) == 1
    return _match_power(rhs, -exponent) if is_inverse and exponent < 0 else None


def _match_root_mean_square(
    value: SSAValue, exponent: float, facts: ShapeAnalysis
) -> _RootMeanSquare | None:
    if (radicand := _match_power(value, exponent)) is None:
        return None
    variance, slope, epsilon = extend_scalar_affine(ScalarAffine(radicand))
    mean = get_single_use_producer(variance, *_MEAN_OPS)
    if mean is None or slope != 1 or epsilon < 0 or not has_keepdims(mean):
        return None
    deviation = _match_power(mean.input, 2)
    return (
        None
        if deviation is None
        else _RootMeanSquare(deviation, get_reduced_axes(mean, facts), epsilon)
    )


def _match_mean_subtraction(
    rms: _RootMeanSquare, facts: ShapeAnalysis
) -> tuple[SSAValue, SSAValue] | None:
    """Match `rms.input == x - mean(x)` over `rms.axes`, and return `x` and the mean."""
    difference = producer(rms.input, "Sub")
    mean = difference and producer(difference.rhs, *_MEAN_OPS)
    if difference is None or mean is None or mean.input is not difference.lhs:
        return None
    has_same_axes = has_keepdims(mean) and get_reduced_axes(mean, facts) == rms.axes
    return (mean.input, mean.result) if has_same_axes else None


def _emit_norm(rewriter: OnnxRewriter, op_type: str, x: SSAValue, rms: _RootMeanSquare) -> SSAValue:
    """Emit the norm `op_type` of `x` over `rms.axes`.

    Requires the spatial axes of a feature map, a single axis, or trailing axes. Trailing axes from
    axis 2 are rejected, since they may be spatial axes of an NCHW tensor.
    """
    assert isinstance(rewriter.op, OnnxOp)
    dtype, axes = require_composite_dtype(x, rewriter.op, rewriter.facts), rms.axes
    if op_type == "LayerNormalization" and (
        norm := try_emit_spatial_norm(rewriter, x, axes, rms.epsilon)
    ):
        return norm
    shape = rewriter.facts.require_shape(x)
    require_match(
        len(axes) == 1 or (axes and axes == list(range(axes[0], len(shape))) and axes[0] != 2),
        f"the reduced axes {axes} are not trailing, or may be spatial axes",
    )
    reduced_sizes = [size for axis in axes if isinstance(size := shape[axis], int)]
    require_match(len(reduced_sizes) == len(axes), f"one of the reduced axes {axes} is dynamic")
    perm = [axis for axis in range(len(shape)) if axis not in axes] + axes
    operands = (
        emit_onnx_transpose(rewriter, x, perm),
        rewriter.emit_constant(np.ones(reduced_sizes, dtype)),
    )
    result = rewriter.emit(op_type, *operands, axis=-len(axes), epsilon=rms.epsilon)
    return emit_onnx_transpose(rewriter, result, invert_permutation(perm))


def _match_constant_gain(value: SSAValue) -> tuple[SSAValue, list[SSAValue]]:
    """Match `value == x * constant` and return `(x, [constant])`, or else `(value, [])`."""
    if multiply := get_single_use_producer(value, "Mul"):
        for operand, gain in get_commuted_operands(multiply):
            if get_constant(gain) is not None:
                return operand, [gain]
    return value, []


@RULES("Div", "Mul")
def recognize_norm(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Match a value divided by its single-use root mean square as a layer or RMS norm.

    The value and the reciprocal root mean square may each have a constant factor.
    """
    is_division = op.op_type == "Div"
    lhs, rhs = op.operands
    for x, factor in [(lhs, rhs)] if is_division else [(lhs, rhs), (rhs, lhs)]:
        factor, outer_gains = (factor, []) if is_division else _match_constant_gain(factor)
        if (
            rms := _match_root_mean_square(factor, 0.5 if is_division else -0.5, rewriter.facts)
        ) is None:
            continue
        x, inner_gains = _match_constant_gain(x)
        if rms.input is x:
            mean_subtraction = _match_mean_subtraction(rms, rewriter.facts)
            op_type = "LayerNormalization" if mean_subtraction else "RMSNormalization"
            result = _emit_norm(
                rewriter, op_type, mean_subtraction[0] if mean_subtraction else x, rms
            )
            for gain in inner_gains + outer_gains:
                result = rewriter.emit("Mul", result, gain)
            return result
    return None


@RULES("Add")
def recognize_distributed_layer_norm(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Match the Keras layer norm `x * k + (bias - mean * k)`, with `k = scale / stddev`."""
    for mul_operand, sub_operand in get_commuted_operands(op):
        scaled_input, offset_op = (
            get_single_use_producer(mul_operand, "Mul"),
            get_single_use_producer(sub_operand, "Sub"),
        )
        scaled_mean = offset_op and get_single_use_producer(offset_op.rhs, "Mul")
        if scaled_input is None or offset_op is None or scaled_mean is None:
            continue
        for x, factor in get_commuted_operands(scaled_input):
            factor_op = producer(factor, "Mul")
            if (
                factor_op is None
                or factor not in scaled_mean.operands
                or any(islice(factor.uses, 2, None))
            ):
                continue
            reciprocal, scale = get_operands_constant_last(factor_op)
            rms = _match_root_mean_square(reciprocal, -0.5, rewriter.facts)
            lhs, rhs = scaled_mean.operands
            mean = rhs if lhs is factor else lhs
            if rms is not None and _match_mean_subtraction(rms, rewriter.facts) == (x, mean):
                result = _emit_norm(rewriter, "LayerNormalization", x, rms)
                return rewriter.emit("Add", rewriter.emit("Mul", result, scale), offset_op.lhs)
    return None
