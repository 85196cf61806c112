"""Classification of float tensors by whether they can overflow, without reading weights."""

from enum import IntEnum
from weakref import WeakKeyDictionary

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import (
    ELEMENTWISE_LAYER_BY_KIND,
    BinaryLayer,
    ClipLayer,
    UnaryLayer,
)
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.operators import RECURRENT_KINDS
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import (
    get_dtype,
    is_float,
)
from opt_tool.dialects.onnx.types import is_omitted
from opt_tool.transforms.analysis.traversal import evaluate_value_memoized, skip_producers
from opt_tool.transforms.analysis.value_range import compute_bounds, get_activation_name
from opt_tool.transforms.rewriting.barracuda import get_defining_layer
from opt_tool.transforms.rewriting.driver import Rewriter

WEIGHTED_KINDS = frozenset(("conv", "conv_transpose", "dense", "matmul", *RECURRENT_KINDS))
NORM_KINDS = frozenset(("layer_norm", "rms_norm", "instance_norm", "group_norm", "lp_norm"))


_EXTREME_THRESHOLD = 1e12
_SATURATING_KINDS = frozenset(
    (
        *("sigmoid", "tanh", "relu6", "hard_sigmoid", "softsign", "erf", "sin", "cos", "atan"),
        *("sign", "softmax", "hardmax"),
    )
)
_UNBOUNDED_KINDS = frozenset(("exp", "sinh", "cosh", "tan", "reduce_prod"))


class Magnitude(IntEnum):
    BOUNDED = 0
    UNKNOWN = 1
    """Depends on a model input or a layer that may overflow, on a path without a weighted layer."""
    EXTREME = 2
    """Depends on a constant above `_EXTREME_THRESHOLD`, such as an additive mask."""


_MAGNITUDE_CACHE_BY_REWRITER = WeakKeyDictionary[Rewriter, dict[SSAValue, Magnitude]]()


def estimate_magnitude(value: SSAValue, rewriter: Rewriter) -> Magnitude:
    """Classify `value` without reading weights. Memoized per rewriter, for linear total time."""
    cache = _MAGNITUDE_CACHE_BY_REWRITER.setdefault(rewriter, {})
    return evaluate_value_memoized(value, cache, _get_magnitude_sources, _combine_magnitudes)


def _get_magnitude_sources(value: SSAValue) -> list[SSAValue]:
    """Return the operands whose magnitudes determine the magnitude of `value`."""
    layer = value.owner
    if not isinstance(layer, Layer) or _is_saturated(layer) or layer.kind in NORM_KINDS:
        return []
    operands = [operand for operand in layer.operands if not is_omitted(operand)]
    if layer.kind in WEIGHTED_KINDS:  # scanning weights would load the whole model
        return [operand for operand in operands if not _is_weight(operand)]
    if layer.kind == "div":
        return operands[:1]
    if layer.kind == "min":
        return [operand for operand in operands if _get_constant_sign(operand) <= 0]
    if layer.kind == "max":
        return [operand for operand in operands if _get_constant_sign(operand) >= 0]
    difference = (
        get_defining_layer(operands[0], ELEMENTWISE_LAYER_BY_KIND["sub"])
        if layer.kind == "relu"
        else None
    )
    # Subtracting a positive or adding a negative constant cannot increase the result.
    if difference is not None:
        minuend, subtrahend = difference.operands
        if _get_constant_sign(subtrahend) > 0:
            return [minuend]
        if _get_constant_sign(minuend) < 0:
            return [subtrahend]
    return operands


def _get_constant_sign(value: SSAValue) -> int:
    """Return 1 if `value` is an all-positive constant, -1 if all-negative, else 0."""
    low, high, _ = compute_bounds(value, depth=0)
    return (low > 0) - (high < 0)


def _is_weight(value: SSAValue) -> bool:
    return get_constant(skip_producers(value, ("cast", "dequantize"))) is not None


def _is_saturated(layer: Layer) -> bool:
    if isinstance(layer, UnaryLayer) and layer.kind == "exp":
        return compute_bounds(layer.input).high <= 0
    if isinstance(layer, ClipLayer):
        return bool(max(-layer.min, layer.max) <= _EXTREME_THRESHOLD)
    return bool({layer.kind, get_activation_name(layer)} & _SATURATING_KINDS)


def _combine_magnitudes(value: SSAValue, source_magnitudes: list[Magnitude]) -> Magnitude:
    layer = value.owner
    if is_omitted(value) or not is_float(get_dtype(value)):
        return Magnitude.BOUNDED
    if not isinstance(layer, Layer):
        return Magnitude.UNKNOWN
    if (array := get_constant(value)) is not None:
        max_magnitude = max(-float(array.min(initial=0)), float(array.max(initial=0)))
        return Magnitude.BOUNDED if max_magnitude <= _EXTREME_THRESHOLD else Magnitude.EXTREME
    magnitude = max(source_magnitudes, default=Magnitude.BOUNDED)
    if layer.kind in WEIGHTED_KINDS and len(source_magnitudes) < len(layer.operands):
        magnitude = Magnitude.BOUNDED if magnitude == Magnitude.UNKNOWN else magnitude
    return max(magnitude, Magnitude.UNKNOWN) if _may_overflow(layer) else magnitude


def _may_overflow(layer: Layer) -> bool:
    if _is_saturated(layer):
        return False
    if layer.kind in ("div", "reciprocal"):
        return compute_bounds(layer.operands[-1]).low <= 0
    if isinstance(layer, BinaryLayer) and layer.kind == "pow":
        return get_constant(layer.rhs) is None or compute_bounds(layer.rhs).low < 0
    return layer.kind in _UNBOUNDED_KINDS or get_activation_name(layer) in _UNBOUNDED_KINDS
