"""Value-range analysis: bounds on the elements of a tensor, and whether they can be extreme.

`RangeAnalysis` traverses producers up to the graph inputs. `compute_bounds` applies the same
interval rules to a bounded depth and reads no weights.

An extreme value is an infinity, or a number of magnitude `_EXTREME_MAGNITUDE` or more, which may
overflow in a kernel. Graph inputs and constants can contain them, and exp, log, pow and division
can produce them. Two assumptions exclude them from typical networks: sums and products of
non-extreme values do not overflow, and a graph input is not extreme where a convolution, matrix
product or norm reads it.
"""

import math
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import (
    ClipLayer,
)
from opt_tool.dialects.barracuda.layer import ActivatedLayer, Layer
from opt_tool.dialects.barracuda.reduction import ArgLayer, CumSumLayer, ReduceLayer
from opt_tool.dialects.barracuda.reshaping import SizeLayer
from opt_tool.dialects.barracuda.slots import get_slot_sizes
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.constants.mmap import get_memory_axis_order, iterate_chunks
from opt_tool.dialects.core.tensors import (
    Array,
    TypeShape,
    get_dtype,
    get_element_type,
    get_ranked_shape,
    get_tensor_spec,
    is_float,
)
from opt_tool.dialects.core.traits import DataMovement, HasWeights, has_trait
from opt_tool.transforms.analysis.traversal import VIEW_KINDS, evaluate_value_memoized

_EXTREME_MAGNITUDE = 1e28
_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)


class ExtremeSource(IntEnum):
    """The origin of a tensor's extreme values. A higher-valued member includes the lower ones."""

    NONE = 0
    INPUT = 1
    MODEL = 2


class ValueRange(NamedTuple):
    """Bounds on the elements other than NaN. An infinite bound means that the bound is unknown."""

    low: float = -math.inf
    high: float = math.inf
    source: ExtremeSource = ExtremeSource.NONE
    """The origin of the extreme values within these bounds, if any."""

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def has_extreme_negative(self) -> bool:
        return bool(self.source) and self.low <= -_EXTREME_MAGNITUDE

    @property
    def has_extreme_positive(self) -> bool:
        return bool(self.source) and self.high >= _EXTREME_MAGNITUDE

    @property
    def has_extreme(self) -> bool:
        return self.has_extreme_negative or self.has_extreme_positive


_UNKNOWN_RANGE = ValueRange(source=ExtremeSource.MODEL)
_FIXED_RANGES = {
    **dict.fromkeys(("sigmoid", "hard_sigmoid", "softmax"), ValueRange(0, 1)),
    **dict.fromkeys(("tanh", "erf", "sin", "cos", "sign"), ValueRange(-1, 1)),
    **dict.fromkeys(("asin", "acos", "atan"), ValueRange(-4, 4)),
}
_BOUNDED_REDUCTIONS = (
    *("reduce_max", "reduce_min", "reduce_mean"),
    *("max_pool", "global_max_pool", "global_avg_pool"),
)
"""Layer kinds whose results are between the minimum and the maximum of the input."""


def get_activation_name(layer: Layer) -> str:
    return layer.activation if isinstance(layer, ActivatedLayer) else "none"


def _get_dim_bound(size: int | None) -> float:
    return size or math.inf


def _merge_ranges(ranges: Iterable[ValueRange]) -> ValueRange:
    lower_bounds, upper_bounds, extreme_sources = zip(*ranges)
    return ValueRange(min(lower_bounds), max(upper_bounds), max(extreme_sources))


def _add_ranges(x: ValueRange, y: ValueRange) -> ValueRange:
    return ValueRange(x.low + y.low, x.high + y.high, max(x.source, y.source))


def _negate_range(x: ValueRange) -> ValueRange:
    return ValueRange(-x.high, -x.low, x.source)


def _multiply_ranges(x: ValueRange, y: ValueRange) -> ValueRange:
    products = [
        x_bound * y_bound if x_bound and y_bound else 0 for x_bound in x[:2] for y_bound in y[:2]
    ]
    return ValueRange(min(products), max(products), max(x.source, y.source))


def _clear_unused_extreme_source(x: ValueRange) -> ValueRange:
    return x if x.has_extreme else ValueRange(x.low, x.high)


def _invert_range(x: ValueRange) -> ValueRange:
    if x.low > 0 or x.high < 0:
        return _clear_unused_extreme_source(ValueRange(1 / x.high, 1 / x.low, ExtremeSource.MODEL))
    return _UNKNOWN_RANGE


def _clip_range(x: ValueRange, low: float, high: float) -> ValueRange:
    source = ExtremeSource.MODEL if max(low, -high) >= _EXTREME_MAGNITUDE else x.source
    return ValueRange(min(max(x.low, low), high), min(max(x.high, low), high), source)


def _include_float32_rounding(x: ValueRange) -> ValueRange:
    """Extend `x` to contain its bounds rounded to float32, in which 2**31 - 1 becomes 2**31."""
    with np.errstate(over="ignore"):
        low, high = np.array([x.low, x.high], np.float32).tolist()
    return ValueRange(min(x.low, low), max(x.high, high), x.source)


def _get_sum_range(term_range: ValueRange) -> ValueRange:
    """Return the range of a sum of any number of values in `term_range`."""
    low, high = 0 if term_range.low >= 0 else -math.inf, 0 if term_range.high <= 0 else math.inf
    return ValueRange(low, high, term_range.source)


def _get_partial_sum_range(term_range: ValueRange, shape: TypeShape) -> ValueRange:
    """Return the range of any partial sum of a tensor of `shape` with values in `term_range`."""
    return _multiply_ranges(term_range, ValueRange(0, math.prod(map(_get_dim_bound, shape))))


def _clear_input_extreme_source(x: ValueRange) -> ValueRange:
    return ValueRange(x.low, x.high) if x.source == ExtremeSource.INPUT else x


def _get_constant_range(array: Array) -> ValueRange:
    low, high = math.inf, -math.inf
    for chunk in iterate_chunks(array.transpose(get_memory_axis_order(array))):
        values = chunk if chunk.dtype.itemsize >= 4 else chunk.astype(np.float32)
        low = min(low, float(np.fmin.reduce(values)))
        high = max(high, float(np.fmax.reduce(values)))
    return ValueRange(low, high, ExtremeSource.MODEL)


def _get_activation_range(activation: str, x: ValueRange) -> ValueRange:
    """Return the range of the parameterless unary function `activation` over `x`."""
    match activation:
        case "none":
            return x
        case "relu" | "relu6":
            return _clip_range(x, 0, 6 if activation == "relu6" else math.inf)
        case "neg":
            return _negate_range(x)
        case "abs":
            return ValueRange(max(x.low, -x.high, 0), x.magnitude, x.source)
        case "sqrt":
            low = math.sqrt(x.low) if x.low >= _SMALLEST_NORMAL else 0
            return ValueRange(low, math.sqrt(max(x.high, 0)), x.source)
        case "floor" | "ceil" | "round":
            return ValueRange(float(np.floor(x.low)), float(np.ceil(x.high)), x.source)
        case "reciprocal":
            return _invert_range(x)
        case "exp":
            high = math.exp(x.high) if x.high < 88 else math.inf
            low = math.exp(min(max(x.low, -200), 88))  # positive, so 1 / exp(x) is positive
            return ValueRange(low, high, ExtremeSource.MODEL)
        case "log":
            if x.low < _SMALLEST_NORMAL:
                return _UNKNOWN_RANGE
            return ValueRange(math.log(x.low), math.log(x.high), x.source)
        case "swish" | "hard_swish" | "gelu" | "mish":
            return ValueRange(-1, math.inf, x.source)
        case "sinh" | "cosh" | "atanh":
            return _UNKNOWN_RANGE
    return _FIXED_RANGES.get(activation, ValueRange(source=x.source))


def _get_layer_range(layer: Layer, operand_ranges: list[ValueRange]) -> ValueRange:
    """Return the range of the result of `layer` before its fused activation."""
    layer_kind, merged_range = layer.kind, _merge_ranges(operand_ranges or [ValueRange()])
    match layer_kind, operand_ranges:
        case "concat", _:
            return merged_range
        case _, [x, *_] if has_trait(layer, DataMovement) or layer_kind in _BOUNDED_REDUCTIONS:
            return x
        case _, [x, weights, *bias] if has_trait(layer, HasWeights):
            sum_range = _get_sum_range(_multiply_ranges(x, weights))
            return _clear_input_extreme_source(
                _add_ranges(sum_range, bias[0]) if bias else sum_range
            )
        case "instance_norm", _:
            return _clear_input_extreme_source(ValueRange(source=merged_range.source))
        case "where" | "fill_like", [_, *choice_ranges]:
            return _merge_ranges(choice_ranges)
        case "pad" | "avg_pool", _:
            return _merge_ranges([merged_range, ValueRange(0, 0)])
        case "cast", [x]:
            if is_float(get_dtype(layer.result)):
                return x
            return _include_float32_rounding(x) if get_dtype(layer.input) == "float32" else x
        case "add", [x, y]:
            return _add_ranges(x, y)
        case "sub", [x, y]:
            return _add_ranges(x, _negate_range(y))
        case "mul", [x, y]:
            if len(set(layer.operands)) == 1:
                x = y = _get_activation_range("abs", x)
            return _multiply_ranges(x, y)
        case "div", [x, y]:
            return _multiply_ranges(x, _invert_range(y))
        case "scale_bias", [x, scale, bias]:
            return _add_ranges(_multiply_ranges(x, scale), bias)
        case "min", [x, y]:
            return ValueRange(merged_range.low, min(x.high, y.high), merged_range.source)
        case "max", [x, y]:
            return ValueRange(max(x.low, y.low), merged_range.high, merged_range.source)
        case _, [x] if isinstance(layer, ClipLayer):
            return _clip_range(x, layer.min, layer.max)
        case "cumsum", [x] if isinstance(layer, CumSumLayer):
            return _get_partial_sum_range(x, get_slot_sizes(layer.input, (layer.axis,)))
        case "reduce_sum", [x] if isinstance(layer, ReduceLayer):
            if is_float(get_dtype(layer.result)):
                return _get_sum_range(x)
            return _get_partial_sum_range(x, get_slot_sizes(layer.input, layer.axes))
        case "mod", [_, divisor] if not is_float(get_dtype(layer.result)):
            return ValueRange(-divisor.magnitude, divisor.magnitude)
        case "non_max_suppression", _:
            _, scores, *_ = layer.operands
            return ValueRange(-1, max(map(_get_dim_bound, get_ranked_shape(scores))))
        case _ if isinstance(layer, ArgLayer | SizeLayer):
            return ValueRange(0, _get_dim_bound(get_ranked_shape(layer.input)[layer.axis]))
        case "swish", [x] if layer.parameter_values.get("alpha", 1) != 1:
            return ValueRange(source=x.source)
        case "pow" | "reduce_prod", _:
            return _UNKNOWN_RANGE
        case _, [x]:
            return _get_activation_range(layer_kind, x)
    return ValueRange(source=merged_range.source)


def _restrict_to_type(value: SSAValue, bounds: ValueRange) -> ValueRange:
    spec = get_tensor_spec(value.type)
    if not bounds.low <= bounds.high:  # NaN bounds, or a constant that is all NaN
        bounds = _UNKNOWN_RANGE
    if spec is None or is_float(spec.dtype):
        return _clear_unused_extreme_source(bounds)
    if spec.dtype.kind not in "iu":
        return ValueRange(0, 1) if spec.dtype.kind == "b" else ValueRange()
    type_min, value_count = get_element_type(spec.dtype).integer_range
    bounds = _get_activation_range("round", bounds)  # integer casts and divisions truncate
    if type_min <= bounds.low and bounds.high < type_min + value_count:
        return ValueRange(bounds.low, bounds.high)
    return ValueRange(type_min, type_min + value_count - 1)


class RangeAnalysis:
    """Computes ranges on demand. The ranges remain valid under rewrites that preserve values."""

    def __init__(self) -> None:
        self._ranges: dict[SSAValue, ValueRange] = {}

    def get_range(self, value: SSAValue) -> ValueRange:
        return evaluate_value_memoized(value, self._ranges, _get_layer_operands, _compute_range)

    def get_preactivation_range(self, layer: Layer) -> ValueRange:
        """Return the range of the values that the fused activation of `layer` is applied to."""
        return _get_layer_range(layer, [self.get_range(operand) for operand in layer.operands])


def _get_layer_operands(value: SSAValue) -> Sequence[SSAValue]:
    return value.owner.operands if isinstance(value.owner, Layer) else ()


def _compute_range(value: SSAValue, operand_ranges: list[ValueRange]) -> ValueRange:
    layer = value.owner
    if not isinstance(layer, Layer):
        bounds = ValueRange(source=ExtremeSource.INPUT)
    elif len(layer.results) > 1:
        bounds = _UNKNOWN_RANGE
    elif (array := get_constant(value)) is not None:
        bounds = _UNKNOWN_RANGE if array.dtype.kind in "Oc" else _get_constant_range(array)
    else:
        bounds = _get_activation_range(
            get_activation_name(layer), _get_layer_range(layer, operand_ranges)
        )
    return _restrict_to_type(value, bounds)


_LOCALLY_BOUNDED_KINDS = frozenset(
    (
        *VIEW_KINDS,
        "relu",
        "relu6",
        "abs",
        "clip",
        "sqrt",
        "reduce_mean",
        "add",
        "mul",
        "min",
        "max",
    )
)
"""The layer kinds whose operands `compute_bounds` visits."""


def compute_bounds(value: SSAValue, depth: int = 10) -> ValueRange:
    """Bound the non-NaN elements of `value`, visiting at most `depth` levels of producers."""
    if (array := get_constant(value)) is not None:
        return (
            _get_constant_range(array)
            if array.size and not np.isnan(array).any()
            else _UNKNOWN_RANGE
        )
    layer = value.owner
    if not isinstance(layer, Layer) or not depth or not is_float(get_dtype(value)):
        return _UNKNOWN_RANGE
    if (activation := get_activation_name(layer)) != "none":
        return ValueRange(0) if activation in ("relu", "relu6") else _UNKNOWN_RANGE
    if layer.kind == "exp":
        return ValueRange(0)
    if layer.kind == "sub" and _is_maximum_of(*layer.operands):
        return ValueRange(high=0)
    if layer.kind not in _LOCALLY_BOUNDED_KINDS:
        return _UNKNOWN_RANGE
    bounds = _compute_range(
        value, [compute_bounds(operand, depth - 1) for operand in layer.operands]
    )
    return bounds._replace(low=0) if 0 < bounds.low < _SMALLEST_NORMAL else bounds  # underflow


def _is_maximum_of(value: SSAValue, maximum: SSAValue) -> bool:
    layer = maximum.owner
    return isinstance(layer, Layer) and layer.kind == "reduce_max" and value in layer.operands
