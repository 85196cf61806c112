"""Lowering of DynamicQuantizeLinear and MatMulInteger to layers on integers stored as float32."""

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import DynamicQuantizeLayer
from opt_tool.dialects.barracuda.slots import (
    RANK,
    C,
    N,
    W,
    get_last_slots,
    get_non_unit_slots,
    make_slot_shape,
)
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import (
    MAX_EXACT_FLOAT32_INTEGER,
    Array,
    get_ranked_shape,
    get_shape,
    make_tensor_type,
)
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.dialects.onnx.types import is_omitted
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import make_slot_vector
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.expressions import Expression

RULES = Rules("onnx")
DYNAMIC_QUANTIZE_RULES = Rules("barracuda")

_UINT8_MAX = 255


def _has_supported_shapes(op: OnnxOp) -> bool:
    values = [value for value in (*op.operands, *op.results) if not is_omitted(value)]
    shapes = [get_shape(value) for value in values]
    return all(shape is not None and len(shape) <= RANK and 0 not in shape for shape in shapes)


def _emit_from_onnx(value: SSAValue, rewriter: LayerRewriter) -> Expression:
    if (array := get_constant(value)) is not None:
        return Expression(rewriter, rewriter.emit_constant(array))
    return Expression(
        rewriter,
        rewriter.emit("from_onnx", value, slots=get_last_slots(len(get_ranked_shape(value)))),
    )


def _emit_to_onnx(value: Expression, result: SSAValue) -> SSAValue:
    return value.to_onnx(
        slots=get_last_slots(len(get_ranked_shape(result))), types=[result.type]
    ).value


def _emit_min_max(x: Expression) -> tuple[Expression, Expression]:
    """Emit the minimum and the maximum of 0 and the elements of `x`."""
    axes = get_non_unit_slots(x.shape) or (C,)
    return x.reduce_min(axes=axes).min(0), x.reduce_max(axes=axes).max(0)


def _emit_zero_point(min_value: Expression, scale: Expression) -> Expression:
    return (-min_value / scale).clip(min=0, max=_UINT8_MAX).round()


@DYNAMIC_QUANTIZE_RULES("dynamic_quantize")
def decompose_dynamic_quantize(layer: DynamicQuantizeLayer, rewriter: LayerRewriter) -> Replacement:
    x = Expression(rewriter, layer.input)
    min_value, max_value = _emit_min_max(x)
    scale = ((max_value - min_value) / _UINT8_MAX).select_elements(max_value > min_value, 1)
    zero_point = _emit_zero_point(min_value, scale)
    quantized_input = ((x / scale).round() + zero_point).clip(min=0, max=_UINT8_MAX)
    return [quantized_input.cast("uint8").value, scale.value, zero_point.cast("uint8").value]


def emit_dynamic_rounding(rewriter: LayerRewriter, value: SSAValue) -> SSAValue:
    """Quantize `value` dynamically and dequantize it, with float arithmetic only."""
    x = Expression(rewriter, value)
    min_value, max_value = _emit_min_max(x)
    scale = ((max_value - min_value) / _UINT8_MAX).max(float(np.finfo(np.float32).tiny))
    zero_point = _emit_zero_point(min_value, scale)
    return ((x / scale).round().max(-zero_point).min(_UINT8_MAX - zero_point) * scale).value


def _compute_exact_chunk_size(weights: Array) -> int:
    """Return a row count such that the float32 product with each chunk of `weights` is exact.

    This holds for any uint8 input. The caller subtracts the zero point from `weights`.
    """
    chunk_size, magnitudes = len(weights), np.abs(weights)
    while chunk_size > 1:
        column_sums = (
            magnitudes[start : start + chunk_size].sum(axis=0)
            for start in range(0, len(magnitudes), chunk_size)
        )
        if all(
            int(chunk_sums.max()) * _UINT8_MAX <= MAX_EXACT_FLOAT32_INTEGER
            for chunk_sums in column_sums
        ):
            break
        chunk_size = -(-chunk_size // 2)
    return chunk_size


@RULES("MatMulInteger")
def decompose_integer_matmul(op: OnnxOp, rewriter: LayerRewriter) -> Replacement:
    """Split the contraction axis into chunks whose sums are exact in float32.

    Requires a static contraction size.
    """
    if (
        not _has_supported_shapes(op)
        or min(len(get_ranked_shape(value)) for value in (op.lhs, op.rhs)) < 2
    ):
        return None
    lhs, rhs = _emit_from_onnx(op.lhs, rewriter), _emit_from_onnx(op.rhs, rewriter)
    lhs_zero_point, rhs_zero_point = (
        None if value is None else _emit_from_onnx(value, rewriter)
        for value in map(op.get_optional_operand, ("a_zero_point", "b_zero_point"))
    )
    lhs_zero_point, rhs_zero_point = (
        lhs_zero_point or lhs.wrap_operand(0),
        rhs_zero_point or rhs.wrap_operand(0),
    )
    if (contraction_size := rhs.shape[W]) is None or get_non_unit_slots(lhs_zero_point.shape):
        return None
    float_lhs = lhs.cast("float32") - lhs_zero_point.cast("float32")
    rhs_array, zero_point_array = get_constant(rhs.value), get_constant(rhs_zero_point.value)
    if (
        rhs_array is not None
        and zero_point_array is not None
        and rhs_array.size == contraction_size * rhs_array.shape[C]
    ):
        rhs_matrix, zero_points = (
            rhs_array.reshape(contraction_size, -1),
            zero_point_array.reshape(-1, 1),
        )
        chunk_size = _compute_exact_chunk_size(rhs_matrix.astype(np.int16) - zero_points.T)

        def emit_partial_product(start: int, end: int) -> Expression:
            quantized_weights, zero_point = (
                rhs.wrap_operand(array.reshape(make_slot_shape(array.shape, (N, C))))
                for array in (rhs_matrix[start:end].T, zero_points)
            )
            unit_scales, float_type = (
                make_slot_vector(N, np.ones(len(zero_points))),
                make_tensor_type("float32", quantized_weights.shape),
            )
            weights = quantized_weights.dequantize(
                float_lhs.wrap_operand(unit_scales), zero_point, types=[float_type]
            )
            return float_lhs.slice_slot(C, start, end).dense(weights)
    else:
        float_rhs, chunk_size = (
            rhs.cast("float32") - rhs_zero_point.cast("float32"),
            MAX_EXACT_FLOAT32_INTEGER // _UINT8_MAX**2,
        )

        def emit_partial_product(start: int, end: int) -> Expression:
            return float_lhs.slice_slot(C, start, end).matmul(float_rhs.slice_slot(W, start, end))

    first_product, *remaining_products = (
        emit_partial_product(start, min(start + chunk_size, contraction_size)).cast("int32")
        for start in range(0, contraction_size, chunk_size)
    )
    return _emit_to_onnx(sum(remaining_products, first_product), op.result)
