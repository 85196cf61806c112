"""Expansion of the operators on 8-bit tensors to float operators in QDQ form."""

from itertools import batched

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.core.tensors import get_element_type
from opt_tool.dialects.onnx.ops import create_op
from opt_tool.dialects.onnx.types import UNKNOWN_TYPE
from opt_tool.transforms.contrib.registry import ContribOp, register_expansion
from opt_tool.transforms.rewriting.driver import Replacement
from opt_tool.transforms.rewriting.matchers import emit_onnx_transpose, require_match
from opt_tool.transforms.rewriting.onnx import OnnxRewriter
from opt_tool.transforms.rewriting.qdq import emit_dequantize, emit_product, emit_quantize

_UNARY_INPUTS = "X X_scale X_zero_point Y_scale Y_zero_point"
_WINDOW_ATTRIBUTES = dict.fromkeys(("auto_pad", "kernel_shape", "pads", "strides"))
_CONV_ATTRIBUTES = _WINDOW_ATTRIBUTES | dict.fromkeys(("dilations", "group"))
_POOL_ATTRIBUTES = _WINDOW_ATTRIBUTES | dict.fromkeys(("ceil_mode", "count_include_pad"))
_SINGLE_AXIS_SOFTMAX_OPSET = 13


def _emit_dequantized_input(
    op: ContribOp, rewriter: OnnxRewriter, input_name: str = "X", axis: int | None = None
) -> SSAValue:
    """Dequantize the input `input_name` with `{input_name}_scale` and `{input_name}_zero_point`."""
    scale, zero_point = (
        op.get_operand(f"{input_name}_scale"),
        op.get_optional_operand(f"{input_name}_zero_point"),
    )
    return emit_dequantize(rewriter, op.get_operand(input_name), scale, zero_point, axis=axis)


def _emit_quantized_output(op: ContribOp, rewriter: OnnxRewriter, y: SSAValue) -> SSAValue:
    """Quantize `y`. Without `Y_zero_point`, the result has the element type of the first input."""
    zero_point = op.get_optional_operand("Y_zero_point") or rewriter.emit_constant(
        0, rewriter.facts.require_dtype(op.operands[0])
    )
    return emit_quantize(rewriter, y, op.get_operand("Y_scale"), zero_point)


@register_expansion(
    "QuantizeLinear", "DequantizeLinear", inputs="x scale zero_point", attributes={"axis": None}
)
def expand_quantize_dequantize(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    return rewriter.emit(op.op_type, *op.operands, axis=op.get_attribute("axis"))


@register_expansion(
    "QLinearAdd",
    "QLinearMul",
    inputs="A A_scale A_zero_point B B_scale B_zero_point Y_scale Y_zero_point",
)
def expand_binary_op(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    operands = (
        _emit_dequantized_input(op, rewriter, "A"),
        _emit_dequantized_input(op, rewriter, "B"),
    )
    return _emit_quantized_output(
        op, rewriter, rewriter.emit(op.op_type.removeprefix("QLinear"), *operands)
    )


@register_expansion("QLinearSigmoid", inputs=_UNARY_INPUTS)
def expand_sigmoid(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    return _emit_quantized_output(
        op, rewriter, rewriter.emit("Sigmoid", _emit_dequantized_input(op, rewriter))
    )


@register_expansion("QLinearLeakyRelu", inputs=_UNARY_INPUTS, attributes={"alpha": 0.01})
def expand_leaky_relu(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    y = rewriter.emit(
        "LeakyRelu", _emit_dequantized_input(op, rewriter), alpha=op.get_attribute("alpha")
    )
    return _emit_quantized_output(op, rewriter, y)


@register_expansion("QLinearSoftmax", inputs=_UNARY_INPUTS, attributes={"axis": -1, "opset": 13})
def expand_softmax(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    """Expand to Softmax, which normalizes over all axes from `axis` if `opset` is below 13."""
    x, axis, emit = _emit_dequantized_input(op, rewriter), op.get_attribute("axis"), rewriter.emit
    last_axis_aliases = (-1, len(rewriter.facts.require_shape(x)) - 1)
    if op.get_attribute("opset") >= _SINGLE_AXIS_SOFTMAX_OPSET or axis in last_axis_aliases:
        return _emit_quantized_output(op, rewriter, emit("Softmax", x, axis=axis))
    flat_result = emit("Softmax", emit("Flatten", x, axis=axis), axis=1)
    return _emit_quantized_output(
        op, rewriter, emit("Reshape", flat_result, emit("Shape", x), allowzero=1)
    )


@register_expansion(
    "QLinearReduceMean", inputs=_UNARY_INPUTS, attributes={"axes": (), "keepdims": 1}
)
def expand_reduce_mean(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    x, axes = _emit_dequantized_input(op, rewriter), rewriter.emit_ints(*op.get_attribute("axes"))
    y = rewriter.emit("ReduceMean", x, axes, keepdims=op.get_attribute("keepdims"))
    return _emit_quantized_output(op, rewriter, y)


def _emit_spatial_op(
    op: ContribOp, rewriter: OnnxRewriter, *weights: SSAValue | None, **attributes: object
) -> SSAValue:
    x, is_channels_last = _emit_dequantized_input(op, rewriter), op.get_attribute("channels_last")
    if is_channels_last:
        last_axis = len(rewriter.facts.require_shape(x)) - 1
        x = emit_onnx_transpose(rewriter, x, [0, last_axis, *range(1, last_axis)])
    attributes = {name: op.get_attribute(name) for name in attributes}
    float_result = rewriter.emit(op.op_type.removeprefix("QLinear"), x, *weights, **attributes)
    y = _emit_quantized_output(op, rewriter, float_result)
    if is_channels_last:
        return emit_onnx_transpose(rewriter, y, [0, *range(2, last_axis + 1), 1])
    return y


@register_expansion(
    "QLinearGlobalAveragePool", inputs=_UNARY_INPUTS, attributes={"channels_last": 0}
)
def expand_global_average_pool(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    return _emit_spatial_op(op, rewriter)


@register_expansion(
    "QLinearAveragePool", inputs=_UNARY_INPUTS, attributes={"channels_last": 0, **_POOL_ATTRIBUTES}
)
def expand_average_pool(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    return _emit_spatial_op(op, rewriter, **_POOL_ATTRIBUTES)


@register_expansion(
    "QLinearConv",
    inputs="X X_scale X_zero_point W W_scale W_zero_point Y_scale Y_zero_point B",
    attributes={"channels_last": 0, **_CONV_ATTRIBUTES},
)
def expand_conv(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    if bias := op.get_optional_operand("B"):
        bias_scale = emit_product(rewriter, op.get_operand("X_scale"), op.get_operand("W_scale"))
        bias = emit_dequantize(rewriter, bias, bias_scale, axis=0)
    weights = _emit_dequantized_input(op, rewriter, "W", axis=0)
    return _emit_spatial_op(op, rewriter, weights, bias, **_CONV_ATTRIBUTES)


@register_expansion("QLinearConcat", inputs="Y_scale Y_zero_point ...", attributes={"axis": None})
def expand_concat(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    require_match(
        len(op.operands) % 3 == 2,
        f"each input requires a scale and a zero point, got {len(op.operands)} operands in total",
    )
    inputs = [
        emit_dequantize(rewriter, *quantized_operands)
        for quantized_operands in batched(op.operands[2:], 3, strict=True)
    ]
    y = rewriter.emit("Concat", *inputs, axis=op.get_attribute("axis"))
    return _emit_quantized_output(op, rewriter, y)


@register_expansion(
    "QLinearWhere",
    inputs="condition A A_scale A_zero_point B B_scale B_zero_point Y_scale Y_zero_point",
)
def expand_where(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    branch_values = (
        _emit_dequantized_input(op, rewriter, "A"),
        _emit_dequantized_input(op, rewriter, "B"),
    )
    return _emit_quantized_output(
        op, rewriter, rewriter.emit("Where", op.get_operand("condition"), *branch_values)
    )


@register_expansion(
    "QGemm",
    inputs="A A_scale A_zero_point B B_scale B_zero_point C Y_scale Y_zero_point",
    attributes={"alpha": 1.0, "transA": 0, "transB": 0},
)
def expand_gemm(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    """Expand to Gemm. `alpha` also scales C. Without `Y_scale`, the result is float32."""
    transpose_flags = {name: op.get_attribute(name) for name in ("transA", "transB")}
    alpha = rewriter.emit_constant(op.get_attribute("alpha"), np.float32)
    weight_scale = emit_product(rewriter, op.get_operand("B_scale"), alpha)
    weight_zero_point, weight_axis = (
        op.get_optional_operand("B_zero_point"),
        0 if transpose_flags["transB"] else 1,
    )
    weights = emit_dequantize(
        rewriter, op.get_operand("B"), weight_scale, weight_zero_point, axis=weight_axis
    )
    if bias := op.get_optional_operand("C"):
        bias_scale = emit_product(rewriter, op.get_operand("A_scale"), weight_scale)
        if not rewriter.facts.require_shape(bias):
            bias = rewriter.emit("Unsqueeze", bias, rewriter.emit_ints(0))
        bias = emit_dequantize(rewriter, bias, bias_scale, axis=-1)
    y = rewriter.emit(
        "Gemm", _emit_dequantized_input(op, rewriter, "A"), weights, bias, **transpose_flags
    )
    return _emit_quantized_output(op, rewriter, y) if op.get_optional_operand("Y_scale") else y


def _emit_matmul(op: ContribOp, rewriter: OnnxRewriter, x: SSAValue) -> SSAValue:
    y = rewriter.emit("MatMul", x, _emit_dequantized_input(op, rewriter, "B", axis=-1))
    dtype = rewriter.facts.require_dtype(op.get_operand("B_scale"))
    y = y if dtype == np.float32 else rewriter.emit("Cast", y, to=get_element_type(dtype).onnx_code)
    bias = op.get_optional_operand("bias")
    return y if bias is None else rewriter.emit("Add", y, bias)


@register_expansion(
    "MatMulIntegerToFloat", inputs="A B A_scale B_scale A_zero_point B_zero_point bias"
)
def expand_matmul_integer_to_float(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    return _emit_matmul(op, rewriter, _emit_dequantized_input(op, rewriter, "A"))


@register_expansion("DynamicQuantizeMatMul", inputs="A B B_scale B_zero_point bias")
def expand_dynamic_quantize_matmul(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    quantize_op = rewriter.insert_derived_op(
        create_op("DynamicQuantizeLinear", [op.get_operand("A")], [UNKNOWN_TYPE] * 3, {})
    )
    rewriter.facts.infer_op(quantize_op)
    return _emit_matmul(op, rewriter, emit_dequantize(rewriter, *quantize_op.results))
