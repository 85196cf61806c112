"""Builders of QuantizeLinear and DequantizeLinear ops from the operands of a quantized operator."""

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.core.tensors import get_element_type
from opt_tool.transforms.rewriting.matchers import require_match
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

_FLOAT32 = np.dtype(np.float32)


def emit_float_cast(rewriter: OnnxRewriter, value: SSAValue) -> SSAValue:
    if rewriter.facts.require_dtype(value) == _FLOAT32:
        return value
    return rewriter.emit("Cast", value, to=get_element_type(_FLOAT32).onnx_code)


def emit_product(rewriter: OnnxRewriter, lhs: SSAValue, rhs: SSAValue) -> SSAValue:
    """Emit the product of the scales `lhs` and `rhs`, folded if both are constants."""
    lhs_array, rhs_array = rewriter.facts.get_constant(lhs), rewriter.facts.get_constant(rhs)
    if lhs_array is None or rhs_array is None:
        return rewriter.emit("Mul", lhs, rhs)
    return rewriter.emit_constant(lhs_array * rhs_array)


def _is_scalar(rewriter: OnnxRewriter, value: SSAValue) -> bool:
    return all(size == 1 for size in rewriter.facts.require_shape(value))


def _emit_scalar(rewriter: OnnxRewriter, value: SSAValue) -> SSAValue:
    if not rewriter.facts.require_shape(value):
        return value
    return rewriter.emit("Reshape", value, rewriter.emit_ints())


def emit_dequantize(
    rewriter: OnnxRewriter,
    x: SSAValue,
    scale: SSAValue,
    zero_point: SSAValue | None = None,
    *,
    axis: int | None = None,
) -> SSAValue:
    """Dequantize `x` to float32.

    `scale` and `zero_point` are scalars, vectors along `axis`, or broadcast against `x`.
    """
    facts, emit = rewriter.facts, rewriter.emit
    parameters = [emit_float_cast(rewriter, scale), *([zero_point] if zero_point else [])]
    if all(_is_scalar(rewriter, value) for value in parameters):
        return emit("DequantizeLinear", x, *(_emit_scalar(rewriter, value) for value in parameters))
    shape = facts.require_shape(x)
    require_match(
        axis is not None and -len(shape) <= axis < len(shape),
        f"scale or zero_point is not a scalar, and axis={axis} is invalid for rank {len(shape)}",
    )
    assert axis is not None
    axis_size = shape[axis]
    if isinstance(axis_size, int) and all(
        facts.require_shape(value) in ((), (1,), (axis_size,)) for value in parameters
    ):
        per_axis_parameters = [
            value
            if facts.require_shape(value) == (axis_size,)
            else emit("Expand", value, rewriter.emit_ints(axis_size))
            for value in parameters
        ]
        return emit("DequantizeLinear", x, *per_axis_parameters, axis=axis % len(shape))
    trailing_axes = range(1, len(shape) - axis % len(shape))
    float_scale, *float_zero_point = (
        emit("Unsqueeze", value, rewriter.emit_ints(*trailing_axes))
        if len(facts.require_shape(value)) == 1 and trailing_axes
        else value
        for value in (emit_float_cast(rewriter, value) for value in parameters)
    )
    float_input = emit_float_cast(rewriter, x)
    return emit(
        "Mul",
        emit("Sub", float_input, *float_zero_point) if float_zero_point else float_input,
        float_scale,
    )


def emit_quantize(
    rewriter: OnnxRewriter, x: SSAValue, scale: SSAValue, zero_point: SSAValue
) -> SSAValue:
    require_match(
        _is_scalar(rewriter, scale) and _is_scalar(rewriter, zero_point),
        "the scale or the zero point of the result is not a scalar",
    )
    parameters = emit_float_cast(rewriter, scale), zero_point
    return rewriter.emit(
        "QuantizeLinear", x, *(_emit_scalar(rewriter, value) for value in parameters)
    )
