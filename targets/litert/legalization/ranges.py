"""Correcting the element count of a float `range` to the count that ONNX computes in float64.

RANGE divides in float32: from 0 to 0.3 in steps of 0.1, it returns 3 elements and ONNX returns 4.
"""

import math

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import CastLayer
from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_dtype, get_static_shape
from opt_tool.targets.litert.legalization.guards import GUARDED_ATTRIBUTE, mark_layer_guarded
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, get_defining_layer
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.expressions import Expression
from opt_tool.transforms.rewriting.sizes import emit_dynamic_slice

RULES = Rules("barracuda")

_SPLIT_FACTOR = 2**12 + 1


def _is_integer_valued(value: SSAValue) -> bool:
    if (array := get_constant(value)) is not None:
        return float(array.item()).is_integer()
    cast = get_defining_layer(value, CastLayer)
    return cast is not None and get_dtype(cast.input).kind in "iu"


def _split_significand(x: Expression) -> tuple[Expression, Expression]:
    """Split `x` into two 12-bit terms (Veltkamp's split), whose products are exact in float32."""
    scaled_input = x * _SPLIT_FACTOR
    high_term = scaled_input - (scaled_input - x)
    return high_term, x - high_term


def _emit_element_count(start: Expression, limit: Expression, delta: Expression) -> Expression:
    """Emit ceil((`limit` - `start`) / `delta`) exactly, using the sign of the remainder."""
    constant_arrays = [get_constant(x.value) for x in (start, limit, delta)]
    constant_scalars = [float(array.item()) for array in constant_arrays if array is not None]
    if (
        len(constant_scalars) == len(constant_arrays)
        and constant_scalars[2]
        and all(map(math.isfinite, constant_scalars))
    ):
        element_count = min(
            max(math.ceil((constant_scalars[1] - constant_scalars[0]) / constant_scalars[2]), 0),
            2**62,
        )
        return start.wrap_operand(start.rewriter.emit_constant(element_count, "int64"))
    span = limit - start
    rounded_start = limit - span
    span_error = (limit - (span + rounded_start)) + (rounded_start - start)
    rounded_quotient = (span / delta).round()
    rounded_product = rounded_quotient * delta
    (quotient_high, quotient_low), (delta_high, delta_low) = map(
        _split_significand, (rounded_quotient, delta)
    )
    product_error = quotient_high * delta_high - rounded_product + quotient_high * delta_low
    product_error = product_error + quotient_low * delta_high + quotient_low * delta_low
    remainder = (span - rounded_product) + (span_error - product_error)
    return (rounded_quotient.cast("int64") + (remainder * delta.sign() > 0).cast("int64")).max(0)


@RULES("range")
def correct_element_count(layer: OperatorLayer, rewriter: LayerRewriter) -> Replacement:
    """Extend the range by two elements, then slice it to the element count that ONNX computes.

    Applies only if an operand may be a non-integer.
    """
    if GUARDED_ATTRIBUTE in layer.attributes or get_dtype(layer.result) != "float32":
        return None
    if get_static_shape(layer.result) is not None or all(map(_is_integer_valued, layer.inputs)):
        return None
    start, limit, delta = (Expression(rewriter, value) for value in layer.inputs)
    extended_range = rewriter.emit_copy(layer, start.value, (limit + delta * 2).value, delta.value)
    elements, (slot,) = (
        mark_layer_guarded(start.wrap_operand(extended_range.result)),
        layer.slots[-1],
    )
    slice_bounds = 0, _emit_element_count(start, limit, delta)
    return emit_dynamic_slice(rewriter, elements.value, {slot: slice_bounds})
