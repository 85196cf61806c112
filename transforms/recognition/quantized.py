"""Conversion of the quantized operators of standard ONNX to the QDQ form."""

from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from opt_tool.dialects.core.tensors import MAX_EXACT_FLOAT32_INTEGER, get_element_type
from opt_tool.dialects.onnx.ops import OnnxOp, producer
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import (
    get_attributes,
    get_commuted_operands,
    require_match,
    require_value,
)
from opt_tool.transforms.rewriting.onnx import OnnxPassRewriter, OnnxRewriter, OnnxRulePass
from opt_tool.transforms.rewriting.qdq import (
    emit_dequantize,
    emit_float_cast,
    emit_product,
    emit_quantize,
)

RULES, _INTEGER_RESULT_RULES = Rules("onnx"), Rules("onnx")

_BITS_PER_BYTE = 8


@dataclass(frozen=True)
class ExpandQuantized(OnnxRulePass):
    """Rewrite QLinear and integer operators into the QDQ form."""

    name = "expand-quantized"

    def rules(self) -> list[Rules]:
        return [RULES]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        super().apply(ctx, op)
        OnnxPassRewriter.rewrite_module(op, _INTEGER_RESULT_RULES)


@RULES("QLinearConv")
def expand_qlinear_conv(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    x, x_scale, x_zero_point, weights, weight_scale, weight_zero_point, y_scale, y_zero_point = (
        op.operands[:8]
    )
    if bias := op.get_optional_operand("B"):
        bias_scale = emit_product(rewriter, x_scale, weight_scale)
        bias = emit_dequantize(rewriter, bias, bias_scale, axis=0)
    y = rewriter.emit(
        "Conv",
        emit_dequantize(rewriter, x, x_scale, x_zero_point),
        emit_dequantize(rewriter, weights, weight_scale, weight_zero_point, axis=0),
        bias,
        **get_attributes(op),
    )
    return emit_quantize(rewriter, y, y_scale, y_zero_point)


@RULES("QLinearMatMul")
def expand_qlinear_matmul(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    lhs = emit_dequantize(rewriter, *op.operands[:3], axis=-2)
    rhs = emit_dequantize(rewriter, *op.operands[3:6], axis=-1)
    return emit_quantize(rewriter, rewriter.emit("MatMul", lhs, rhs), *op.operands[6:])


def _get_zero_points(op: OnnxOp) -> tuple[SSAValue | None, SSAValue | None]:
    """Return the input and weight zero points of the MatMulInteger or ConvInteger `op`."""
    return op.get_optional_operand(2), op.get_optional_operand(3)


@RULES("Mul")
def fold_scales_into_integer_op(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Match Cast(MatMulInteger or ConvInteger) * input scale * weight scale as a QDQ float op.

    Requires that the input of the integer op is the result of a DynamicQuantizeLinear.
    """
    cast_result, scale = op.operands if producer(op.lhs, "Cast") else op.operands[::-1]
    cast = producer(cast_result, "Cast")
    integer_op = producer(cast.input, "MatMulInteger", "ConvInteger") if cast else None
    quantizer = producer(integer_op.input, "DynamicQuantizeLinear") if integer_op else None
    if integer_op is None or quantizer is None:
        return None
    x, x_scale, x_zero_point = quantizer.results
    weights, (input_zero_point, weight_zero_point) = (
        integer_op.weights,
        _get_zero_points(integer_op),
    )
    require_match(
        (integer_op.input, input_zero_point) == (x, x_zero_point),
        "the input and its zero point are not results of one DynamicQuantizeLinear",
    )
    weight_scale = np.ones((), np.float32)
    if scale is not x_scale:
        scale_multiply = require_value(producer(scale, "Mul"), "the scale is not a product")
        weight_factors = [
            weight_factor
            for input_factor, weight_factor in get_commuted_operands(scale_multiply)
            if input_factor is x_scale
        ]
        require_match(weight_factors, "the scale is not a multiple of the input scale")
        weight_scale = require_value(
            rewriter.facts.get_constant(weight_factors[0]), "the weight scale is not a constant"
        )
    is_conv, weight_shape = (
        integer_op.op_type == "ConvInteger",
        rewriter.facts.require_shape(weights),
    )
    channel_shape = (
        (weight_shape[0], *[1] * (len(weight_shape) - 2)) if is_conv else weight_shape[-1:]
    )
    require_match(
        len(weight_shape) > 1
        and weight_scale.ndim <= len(rewriter.facts.require_shape(cast_result))
        and (
            weight_scale.size == 1
            or (weight_scale.shape[-len(channel_shape) :], weight_scale.size)
            == (channel_shape, channel_shape[0])
        ),
        f"the weight scale of shape {list(weight_scale.shape)}"
        " varies along an axis other than the output channels",
    )
    weight_scale_operand = rewriter.emit_constant(weight_scale.ravel())
    return rewriter.emit(
        "Conv" if is_conv else "MatMul",
        emit_dequantize(rewriter, x, x_scale, x_zero_point),
        emit_dequantize(
            rewriter, weights, weight_scale_operand, weight_zero_point, axis=0 if is_conv else -1
        ),
        **get_attributes(integer_op),
    )


@_INTEGER_RESULT_RULES("MatMulInteger")
def expand_vector_operands(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Unsqueeze operands of rank 1 to matrices, which `decompose_integer_matmul` requires."""
    operands, unit_axes = list(op.operands), []
    for index, axis in enumerate((-2, -1)):
        if len(rewriter.facts.require_shape(operands[index])) == 1:
            operands[index] = rewriter.emit("Unsqueeze", operands[index], rewriter.emit_ints(axis))
            unit_axes.append(axis)
    if not unit_axes:
        return None
    matmul_result = rewriter.emit("MatMulInteger", *operands)
    return rewriter.emit("Squeeze", matmul_result, rewriter.emit_ints(*unit_axes))


@_INTEGER_RESULT_RULES("ConvInteger")
def expand_conv_integer(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Split the input into digits of `digit_bit_width` bits, for which a float32 Conv is exact."""
    facts, emit, (x_zero_point, weight_zero_point) = (
        rewriter.facts,
        rewriter.emit,
        _get_zero_points(op),
    )
    x, weights = op.input, op.weights
    l1_norm = _get_max_l1_norm(op, rewriter)
    digit_bit_width = require_value(
        next(
            (
                bit_width
                for bit_width in (8, 4, 2, 1)
                if l1_norm << bit_width <= MAX_EXACT_FLOAT32_INTEGER
            ),
            None,
        ),
        f"the L1 norm {l1_norm} of an output channel's weights is too large for exact float32 sums",
    )
    unit_scale = rewriter.emit_constant(1, np.float32)
    float_weights = emit_dequantize(rewriter, weights, unit_scale, weight_zero_point, axis=0)
    remainder = emit_float_cast(rewriter, x)
    if x_zero_point is not None:
        require_match(set(facts.require_shape(x_zero_point)) <= {1}, "x_zero_point is not a scalar")
        remainder = emit("Sub", remainder, emit_float_cast(rewriter, x_zero_point))
    radix, digits = rewriter.emit_constant(1 << digit_bit_width, np.float32), []
    for _ in range(_BITS_PER_BYTE // digit_bit_width - 1):
        quotient = emit("Floor", emit("Div", remainder, radix))
        digits.append(emit("Sub", remainder, emit("Mul", quotient, radix)))
        remainder = quotient

    def emit_digit_conv(digit: SSAValue) -> SSAValue:
        conv_output = emit("Conv", digit, float_weights, **get_attributes(op))
        return emit("Cast", conv_output, to=get_element_type(np.dtype(np.int32)).onnx_code)

    accumulator = emit_digit_conv(remainder)
    for digit in reversed(digits):
        shifted_accumulator = emit(
            "Mul", accumulator, rewriter.emit_constant(1 << digit_bit_width, np.int32)
        )
        accumulator = emit("Add", shifted_accumulator, emit_digit_conv(digit))
    return accumulator


def _get_max_l1_norm(op: OnnxOp, rewriter: OnnxRewriter) -> int:
    """Return an upper bound on the L1 norm of the weights of one output channel of `op`."""
    weights, zero_point = op.weights, _get_zero_points(op)[1]
    weight_array = rewriter.facts.get_constant(weights)
    zero_points = (
        np.zeros(1, int) if zero_point is None else rewriter.facts.get_constant(zero_point)
    )
    if weight_array is None or zero_points is None:
        filter_shape = rewriter.facts.require_shape(weights)[1:]
        require_match(
            all(isinstance(size, int) for size in filter_shape), "the kernel shape is dynamic"
        )
        return int(np.prod(np.array(filter_shape))) << _BITS_PER_BYTE
    require_match(
        weight_array.size and zero_points.size in (1, len(weight_array)),
        f"w is empty, or w_zero_point has {zero_points.size} elements"
        f" for {len(weight_array)} channels",
    )
    centered_weights = weight_array.reshape(len(weight_array), -1).astype(
        np.int16
    ) - zero_points.reshape(-1, 1)
    return int(abs(centered_weights).sum(axis=1).max())
