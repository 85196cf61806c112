"""Rewriting arithmetic with scalar constants outside the normal range of float16.

Every rule leaves the float32 result unchanged, except for the sign of a zero.
"""

import math

from opt_tool.dialects.barracuda.elementwise import BinaryLayer, ClipLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.core.tensors import get_dtype
from opt_tool.targets.litert.gpu.value_ranges import (
    MAX_FLOAT16,
    MIN_NORMAL_FLOAT16,
    get_float_scalar,
    get_value_range,
)
from opt_tool.targets.litert.legalization.guards import GUARDED_ATTRIBUTE, mark_layer_guarded
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import clone_layer_with
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.expressions import Expression
from opt_tool.transforms.rewriting.matchers import require_match

RULES = Rules("barracuda")

_MAX_POWER_OF_TWO = 2.0**15
_MIN_SUBNORMAL_FLOAT16 = 2.0**-24
_SUBNORMAL_TO_ZERO_FACTOR = 2.0**-11
"""In float16, the product of this factor and any subnormal number rounds to 0."""
_MIN_EPSILON = 2.0**-100
"""The smallest supported epsilon.

Its product with `_SUBNORMAL_TO_ZERO_FACTOR` is a normal float32.
"""


def _split_scalar_operand(layer: Layer, rewriter: LayerRewriter) -> tuple[Expression, float] | None:
    """Return the tensor operand and the scalar constant operand of `layer`, or None.

    For a division, the scalar must be the divisor.
    """
    operand_orders = [layer.operands, layer.operands[::-1]][: 1 if layer.kind == "div" else 2]
    for tensor, constant in operand_orders:
        if (scalar := get_float_scalar(constant)) is not None:
            return Expression(rewriter, tensor), scalar
    return None


@RULES("mul", "div")
def split_scale_factor(layer: BinaryLayer, rewriter: LayerRewriter) -> Replacement:
    """Split a scalar operand into a power of two and a cofactor, if both are normal in float16."""
    if (operands := _split_scalar_operand(layer, rewriter)) is None:
        return None
    x, scalar = operands
    if MAX_FLOAT16 < abs(scalar) <= MAX_FLOAT16 * _MAX_POWER_OF_TWO:
        power_of_two = 2.0 ** math.ceil(math.log2(abs(scalar) / MAX_FLOAT16))
    elif MIN_NORMAL_FLOAT16**2 <= abs(scalar) < MIN_NORMAL_FLOAT16:
        power_of_two = 2.0 ** math.floor(math.log2(abs(scalar) / MIN_NORMAL_FLOAT16))
    else:
        return None
    cofactor = x.wrap_operand(scalar / power_of_two)
    return clone_layer_with(
        rewriter, layer, x.emit_op(layer.kind, power_of_two).value, cofactor.value
    )


@RULES("mul")
def select_zero_product(layer: BinaryLayer, rewriter: LayerRewriter) -> Replacement:
    """Select 0 where the tensor operand is 0, if the scalar factor exceeds `MAX_FLOAT16`.

    Such a factor is infinite in float16, and 0 times infinity is NaN.
    """
    if GUARDED_ATTRIBUTE in layer.attributes:
        return None
    operands = _split_scalar_operand(layer, rewriter)
    if operands is None or not MAX_FLOAT16 < abs(operands[1]) < math.inf:
        return None
    x, factor = operands
    return x.wrap_operand(0).select_elements(x.equal(0), mark_layer_guarded(x * factor)).value


@RULES("add", "max", "clip")
def clamp_underflowed_epsilon(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    """Replace a result that underflows in float16 with `MIN_NORMAL_FLOAT16`.

    Requires that the result's lower bound is an epsilon that is subnormal in float16 and, for a
    sum, that the other addend is non-negative. The underflow test is never true in float32.
    """
    if GUARDED_ATTRIBUTE in layer.attributes or get_dtype(layer.result) != "float32":
        return None
    if isinstance(layer, ClipLayer):
        x, epsilon = Expression(rewriter, layer.input), min(layer.min, layer.max)
    elif operands := _split_scalar_operand(layer, rewriter):
        x, epsilon = operands
    else:
        return None
    if not _MIN_EPSILON <= epsilon < MIN_NORMAL_FLOAT16:
        return None
    if layer.kind == "add":
        lower_bound = get_value_range(x.value, rewriter).low
        require_match(
            lower_bound >= 0, f"the lower bound of the addend ({lower_bound}) is negative"
        )
    result = mark_layer_guarded(x.wrap_operand(rewriter.emit_copy(layer, *layer.operands).result))
    if all(use.operation.name == "barracuda.log" for use in layer.result.uses):
        # The logarithm of a subnormal number is finite. `MIN_NORMAL_FLOAT16` is selected on GPUs
        # that flush subnormals to 0.
        for replacement in (_MIN_SUBNORMAL_FLOAT16, MIN_NORMAL_FLOAT16):
            result = x.wrap_operand(replacement).select_elements(result.equal(0), result)
        return result.value
    has_underflowed = (result * _SUBNORMAL_TO_ZERO_FACTOR).equal(0)
    return result.max(MIN_NORMAL_FLOAT16).select_elements(has_underflowed, result).value
