"""Decompositions of `quantize` and `dequantize` into float32 arithmetic."""

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import DequantizeLayer, QuantizeLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import (
    get_dtype,
    get_element_type,
    get_ranked_shape,
    is_float,
    require_static_dim,
)
from opt_tool.transforms.decomposition.registry import register_decomposition
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import emit_cast, emit_reshape
from opt_tool.transforms.rewriting.driver import Replacement
from opt_tool.transforms.rewriting.matchers import require_match

_FLOAT32 = np.dtype(np.float32)


def _emit_zero_point(rewriter: LayerRewriter, zero_point: SSAValue | None) -> SSAValue | None:
    """Cast `zero_point` to float32. Return None if it is omitted or all zeros."""
    if zero_point is None:
        return None
    float_zero_point = emit_cast(rewriter, zero_point, _FLOAT32)
    return (
        float_zero_point
        if (zero_point_array := get_constant(float_zero_point)) is None or zero_point_array.any()
        else None
    )


@register_decomposition("quantize")
def decompose_quantize(layer: QuantizeLayer, rewriter: LayerRewriter) -> Replacement:
    """Emit clip(round(input / scale) + zero_point).

    Requires an integer result and a float32 scale.
    """
    x, scale = layer.input, layer.scale
    result_dtype = get_dtype(layer.result)
    if is_float(result_dtype) or get_dtype(scale) != _FLOAT32:
        return None
    min_value, level_count = get_element_type(result_dtype).integer_range
    y = rewriter.emit("round", rewriter.emit("div", emit_cast(rewriter, x, _FLOAT32), scale))
    if (float_zero_point := _emit_zero_point(rewriter, layer.zero_point)) is not None:
        y = rewriter.emit("add", y, float_zero_point)
    y = rewriter.emit("clip", y, min=min_value, max=min_value + level_count - 1)
    return emit_cast(rewriter, y, result_dtype)


@register_decomposition("dequantize")
def decompose_dequantize(layer: DequantizeLayer, rewriter: LayerRewriter) -> Replacement:
    """Emit (input - zero_point) * scale, folded if the operands are constant."""
    integer_values = emit_cast(rewriter, layer.input, _FLOAT32)
    y = emit_rescaling(rewriter, integer_values, layer.scale, layer.zero_point, layer.block_size)
    return emit_cast(rewriter, y, get_dtype(layer.result))


def emit_rescaling(
    rewriter: LayerRewriter,
    integer_values: SSAValue,
    scale: SSAValue,
    zero_point: SSAValue | None,
    block_size: int,
) -> SSAValue:
    """Dequantize `integer_values`, which have type float32."""
    y, shape = integer_values, get_ranked_shape(integer_values)
    float_zero_point = _emit_zero_point(rewriter, zero_point)
    kind_operand_pairs = [] if float_zero_point is None else [("sub", float_zero_point)]
    kind_operand_pairs.append(("mul", emit_cast(rewriter, scale, _FLOAT32)))
    if block_size:
        y = _emit_block_view(rewriter, y, block_size)
        kind_operand_pairs = [
            (layer_kind, _emit_block_view(rewriter, operand, 1))
            for layer_kind, operand in kind_operand_pairs
        ]
    for layer_kind, operand in kind_operand_pairs:
        lhs_array, rhs_array = get_constant(y), get_constant(operand)
        if lhs_array is None or rhs_array is None:
            y = rewriter.emit(layer_kind, y, operand)
        else:
            y = rewriter.emit_constant(
                lhs_array - rhs_array if layer_kind == "sub" else lhs_array * rhs_array
            )
    return emit_reshape(rewriter, y, shape) if block_size else y


def _emit_block_view(rewriter: LayerRewriter, value: SSAValue, block_size: int) -> SSAValue:
    """Split slot C of `value` into the block index in W and the index within the block in C."""
    leading_size, *middle_sizes, channel_count = shape = get_ranked_shape(value)
    require_match(
        leading_size == 1 and shape.count(None) < 2,
        f"blockwise input shape {shape} must have size 1 in slot S and at most one dynamic size",
    )
    block_count = require_static_dim(channel_count) // block_size
    return emit_reshape(rewriter, value, (*middle_sizes, block_count, block_size))
