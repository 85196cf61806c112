"""Arithmetic on integer types that LiteRT's kernels reject, computed in a supported type."""

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import BinaryLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.reduction import ArgLayer
from opt_tool.dialects.barracuda.spatial import MaxPoolLayer
from opt_tool.dialects.core.op_table import REDUCTIONS
from opt_tool.dialects.core.tensors import get_dtype, get_dtype_name
from opt_tool.targets.litert.legalization import int64
from opt_tool.transforms.analysis.integer_bounds import fits_int32, is_non_negative
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.expressions import Expression

RULES = Rules("barracuda")

_NARROW_TYPES = ("int8", "uint8", "int16", "uint16")
_PROMOTED_TYPES = dict.fromkeys(_NARROW_TYPES, "int32") | {"uint32": "int64"}
_ARITHMETIC_KINDS = (
    *("add", "sub", "mul", "div", "mod", "min", "max", "abs", "neg", "sign", "cumsum"),
    *("equal", "less", "greater", "less_equal", "greater_equal", *REDUCTIONS),
)


def _emit_layer_in_dtype(dtype: str, layer: Layer, rewriter: LayerRewriter) -> SSAValue:
    first_operand, *remaining_operands = (
        Expression(rewriter, value).cast(dtype) for value in layer.operands
    )
    return (
        first_operand.emit_op(layer.kind, *remaining_operands, **layer.parameter_values)
        .cast(get_dtype(layer.result))
        .value
    )


@RULES(*_ARITHMETIC_KINDS)
def promote_narrow_integers(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    """Compute in a wider type. The cast to the result type preserves wraparound."""
    dtype = _PROMOTED_TYPES.get(get_dtype_name(get_dtype(layer.input)))
    return None if dtype is None else _emit_layer_in_dtype(dtype, layer, rewriter)


@RULES("add", "sub", "mul", "equal", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not")
def reinterpret_uint64(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    """Compute uint64 as int64: these layers produce the same bits for both types."""
    return (
        _emit_layer_in_dtype("int64", layer, rewriter)
        if get_dtype(layer.input) == "uint64"
        else None
    )


@RULES("max_pool")
def promote_narrow_max_pool(layer: MaxPoolLayer, rewriter: LayerRewriter) -> Replacement:
    is_narrow = get_dtype_name(get_dtype(layer.result)) in _NARROW_TYPES
    return _emit_layer_in_dtype("float32", layer, rewriter) if is_narrow else None


@RULES("div")
def decompose_int64_division(layer: BinaryLayer, rewriter: LayerRewriter) -> Replacement:
    if get_dtype(layer.result) != "int64":
        return None
    if fits_int32(layer.lhs) and fits_int32(layer.rhs):
        return _emit_layer_in_dtype("int32", layer, rewriter)
    return int64.emit_division(*(Expression(rewriter, value) for value in layer.operands)).value


@RULES("bitwise_and", "bitwise_or", "bitwise_xor")
def decompose_bitwise_layer(layer: BinaryLayer, rewriter: LayerRewriter) -> Replacement:
    """Decompose a bitwise layer, unless it is a BITWISE_XOR of at most 32 bits, which is native."""
    x, y = (Expression(rewriter, value) for value in layer.operands)
    if layer.kind == "bitwise_xor" and x.dtype != "int64":
        return None
    return int64.emit_bitwise_op(layer.kind, x, y).cast(x.dtype).value


@RULES("bit_shift")
def decompose_bit_shift(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    direction = layer.get_parameter("direction", str)
    x, shift_count = (Expression(rewriter, value) for value in layer.operands)
    signed_input = x.cast("int64")
    shifted_input = int64.emit_bit_shift(signed_input, shift_count, direction, 8 * x.dtype.itemsize)
    if x.dtype == "uint64" and direction == "RIGHT":  # undo the sign extension
        shift_count = shift_count.cast("int64")
        sign_shift_count = (64 - shift_count).select_elements(
            (shift_count > -1) & (shift_count < 64), 0
        )
        shifted_input += int64.emit_bit_shift(
            (signed_input < 0).cast("int64"), sign_shift_count, "LEFT", 64
        )
    return shifted_input.cast(x.dtype).value


@RULES("arg_max", "arg_min")
def compare_with_extremum(layer: ArgLayer, rewriter: LayerRewriter) -> Replacement:
    """Replace an input type that ARG_MAX rejects with an int32 mask of the extremum's indices."""
    x = Expression(rewriter, layer.input)
    if get_dtype_name(x.dtype) not in ("int16", "uint16", "uint32", "int64"):
        return None
    x = x.cast("int64")
    extremum = x.emit_op(layer.kind.replace("arg", "reduce"), axes=(layer.axis,))
    return x.equal(extremum).cast("int32").arg_max(**layer.parameter_values).value


@RULES("pow")
def decompose_int64_power(layer: BinaryLayer, rewriter: LayerRewriter) -> Replacement:
    """Emulate an integer power in int64. Requires a signed base and an integer-valued exponent."""
    base, exponent = (Expression(rewriter, value) for value in layer.operands)
    if base.dtype.kind != "i" or base.dtype == exponent.dtype == "int32":
        return None
    if exponent.dtype.kind not in "iu" and int64.get_uniform_integer(exponent) is None:
        return None
    return int64.emit_power(base.cast("int64"), exponent).cast(base.dtype).value


@RULES("pow")
def truncate_negative_power(layer: BinaryLayer, rewriter: LayerRewriter) -> Replacement:
    """Guard POW against a negative int32 exponent, which gives 0 unless the base is 1 or -1."""
    base, exponent = (Expression(rewriter, value) for value in layer.operands)
    if base.dtype != "int32" or exponent.dtype != "int32" or is_non_negative(exponent.value):
        return None
    is_negative = exponent < 0
    power = base.pow(exponent.mod(2).select_elements(is_negative, exponent).max(0))
    return (
        base.wrap_operand(0).select_elements(is_negative & ((base > 1) | (base < -1)), power).value
    )


@RULES("pow")
def cast_integer_exponent(layer: BinaryLayer, rewriter: LayerRewriter) -> Replacement:
    base_dtype, exponent_dtype = map(get_dtype, layer.operands)
    if base_dtype != "float32" or exponent_dtype.kind not in "iu":
        return None
    return _emit_layer_in_dtype("float32", layer, rewriter)
