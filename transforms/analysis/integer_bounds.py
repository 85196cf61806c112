"""Bounds on integer tensors that follow from the pattern of their producers."""

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import (
    CastLayer,
)
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.reduction import ArgLayer
from opt_tool.dialects.barracuda.reshaping import SizeLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import (
    get_dtype,
)
from opt_tool.transforms.analysis.traversal import VIEW_KINDS, skip_producers


def is_non_negative(value: SSAValue) -> bool:
    """Whether the integer tensor `value` is provably non-negative.

    Legality checks repeat this query after legalization, so it matches only patterns that every
    rewrite preserves. A rewrite could invalidate a proof that uses interval arithmetic.
    """
    value = skip_producers(value, VIEW_KINDS)
    if not isinstance(layer := value.owner, Layer):
        return False
    lower_bound_arrays = map(get_constant, layer.operands if layer.kind == "max" else [value])
    if any(array is not None and array.min(initial=0) >= 0 for array in lower_bound_arrays):
        return True
    is_top_k_index = layer.kind == "top_k" and value is not layer.result
    return is_top_k_index or isinstance(layer, ArgLayer) or layer.kind in ("abs", "non_zero")


_INT32_SUBTYPES = ("bool", "int8", "uint8", "int16", "uint16", "int32")
_NON_INCREASING_KINDS = (*VIEW_KINDS, "gather", "expand", "div")
"""Layer kinds whose integer result has at most the magnitude of their first operand."""


def fits_int32(value: SSAValue) -> bool:
    """Whether the integer tensor `value` provably fits int32, assuming that all dimensions fit."""
    value = skip_producers(value, _NON_INCREASING_KINDS, depth=15)
    if (array := get_constant(value)) is not None:
        return bool(((array > -(2**31)) & (array < 2**31)).all())
    if not isinstance(layer := value.owner, Layer):
        return False
    if isinstance(layer, CastLayer):
        return get_dtype(layer.input).name in _INT32_SUBTYPES
    is_top_k_index = layer.kind == "top_k" and value is not layer.result
    return is_top_k_index or isinstance(layer, ArgLayer | SizeLayer)
