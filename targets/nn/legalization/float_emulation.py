"""Emulates integer truncation and wraparound, because Barracuda stores all elements as floats."""

from collections.abc import Iterator

import numpy as np
from xdsl.ir import Operation, SSAValue

from opt_tool.dialects.barracuda.elementwise import BinaryLayer, CastLayer
from opt_tool.dialects.barracuda.layer import ActivatedLayer, Layer
from opt_tool.dialects.barracuda.reshaping import ReshapeLayer, TransposeLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import (
    MAX_EXACT_FLOAT32_INTEGER,
    DType,
    get_dtype,
    get_element_type,
    is_float,
)
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import emit_cast
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.expressions import Expression

_INTEGER_PRESERVING_LAYER_KINDS = ("add", "sub", "mul", "clip", "cast", "slice", "dense", "matmul")

RULES = Rules("barracuda")


def is_integer(dtype: DType) -> bool:
    return "int" in get_element_type(dtype).numpy_name


def _is_integer_valued(value: SSAValue, max_depth: int = 4) -> bool:
    """Return whether `value` is provably integer-valued, searching `max_depth` producer levels."""
    layer = value.owner
    if not is_float(get_dtype(value)):
        return True
    if (array := get_constant(value)) is not None:
        return bool(np.all(array == np.floor(array)))
    if not isinstance(layer, Layer) or not max_depth:
        return False
    if layer.kind == "clip" and any(
        bound != np.floor(bound) for bound in layer.parameter_values.values()
    ):
        return False
    has_activation = isinstance(layer, ActivatedLayer) and layer.activation != "none"
    if layer.kind in _INTEGER_PRESERVING_LAYER_KINDS and not has_activation:
        return all(_is_integer_valued(operand, max_depth - 1) for operand in layer.operands)
    return layer.kind in ("floor", "ceil", "round", "sign")


def _can_cast_wrap(source_dtype: DType, target_dtype: DType) -> bool:
    """Return whether a cast from `source_dtype` to `target_dtype` can wrap around.

    Only integers that are exact in float32 are considered.
    """
    if not (is_integer(source_dtype) and is_integer(target_dtype)):
        return False
    source_min, source_range_size = get_element_type(source_dtype).integer_range
    target_min, target_range_size = get_element_type(target_dtype).integer_range
    return target_range_size <= MAX_EXACT_FLOAT32_INTEGER and (
        source_min < target_min or source_min + source_range_size > target_min + target_range_size
    )


def _is_identity_cast(layer: CastLayer) -> bool:
    """Return whether the cast `layer` preserves every element when stored as a float."""
    source_dtype, target_dtype = get_dtype(layer.input), get_dtype(layer.result)
    if is_float(target_dtype) or source_dtype in (target_dtype, np.dtype(bool)):
        return True
    return (
        is_integer(target_dtype)
        and _is_integer_valued(layer.input)
        and not _can_cast_wrap(source_dtype, target_dtype)
    )


def _emit_truncation(x: Expression) -> Expression:
    return x.sign() * x.abs().floor()


@RULES("cast")
def emulate_cast(layer: CastLayer, rewriter: LayerRewriter) -> Replacement:
    x, target_dtype = Expression(rewriter, layer.input), get_dtype(layer.result)
    if "O" in (x.dtype.kind, target_dtype.kind):
        return None
    if get_constant(x.value) is not None and target_dtype.kind == "f":
        return emit_cast(rewriter, x.value, target_dtype)
    if _is_identity_cast(layer):
        return None
    if target_dtype.kind == "b":
        return (~x.equal(0)).value
    if is_float(x.dtype):
        return _emit_truncation(x).cast(target_dtype).value
    if not _can_cast_wrap(x.dtype, target_dtype):
        return None
    (min_value, modulus), x = get_element_type(target_dtype).integer_range, x.cast("float32")
    return (x - ((x - min_value) / modulus).floor() * modulus).cast(target_dtype).value


@RULES("div", "mod")
def emulate_integer_division(layer: BinaryLayer, rewriter: LayerRewriter) -> Replacement:
    """Compute `layer` in floats. The quotient is floored for `mod` with fmod=0, else truncated."""
    dtype = get_dtype(layer.result)
    if not is_integer(dtype):
        return None
    x, y = (Expression(rewriter, operand).cast("float32") for operand in layer.operands)
    is_floored = layer.kind == "mod" and not layer.get_parameter("fmod", int)
    quotient = (x / y).floor() if is_floored else _emit_truncation(x / y)
    return (quotient if layer.kind == "div" else x - quotient * y).cast(dtype).value


def find_consumers(value: SSAValue) -> Iterator[Operation]:
    """Yield the users of `value`, skipping reshapes, transposes and casts."""
    worklist = [value]
    while worklist:
        for use in worklist.pop().uses:
            if isinstance(use.operation, ReshapeLayer | TransposeLayer | CastLayer):
                worklist += use.operation.results
            else:
                yield use.operation
