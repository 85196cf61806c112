"""Computing sums of squares within the range of float16, in which 256 squared overflows.

The elements of each reduced group are divided by their largest magnitude before they are squared.
In float32, the results differ only by rounding.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.layer import Layer, get_element_count
from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.dialects.barracuda.reduction import ReduceLayer, RmsNormLayer
from opt_tool.dialects.barracuda.slots import get_slot_sizes
from opt_tool.dialects.core.tensors import get_dtype, get_ranked_shape
from opt_tool.targets.litert.gpu.value_ranges import MIN_NORMAL_FLOAT16, get_float_scalar
from opt_tool.targets.litert.legalization.guards import GUARDED_ATTRIBUTE, mark_layer_guarded
from opt_tool.transforms.analysis.rounding_sensitivity import is_value_rounding_sensitive
from opt_tool.transforms.decomposition import is_always_applicable, select_decompositions
from opt_tool.transforms.decomposition.norms import (
    NormLayer,
    emit_centered_input,
    emit_group_reduction,
    emit_normalization,
)
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, get_defining_layer
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.expressions import Expression
from opt_tool.transforms.rewriting.matchers import require_match

RULES = select_decompositions(
    dict.fromkeys(("reduce_l2", "reduce_sum_square", "lrn"), is_always_applicable)
)
MEAN_RULES = Rules("barracuda")
"""Rules that run after `RULES`, on the means of squares that are not the operand of a `sqrt`."""

_MAX_DIVISOR = 2.0**13
"""The divisor must be finite for an infinite element to produce infinity instead of NaN."""
_MAX_SUMMED_ELEMENT_COUNT = 1000
"""The maximum number of scaled squares, each at most 64, whose sum is finite in float16."""

type _GroupReducer = Callable[[Expression, str], Expression]


class _ScaledSquares(NamedTuple):
    divisor: Expression
    scaled_input: Expression
    reduced_squares: Expression
    """The sum or mean of the squares plus epsilon, divided by the square of `divisor`."""


def _emit_scaled_squares(
    x: Expression,
    reduce_groups: _GroupReducer,
    reduction_kind: str,
    epsilon: float,
    *,
    may_be_infinite: bool = True,
) -> _ScaledSquares:
    """Emit the squares of `x / divisor`, reduced by `reduce_groups`.

    `divisor` is the largest magnitude in each group, but at least the square root of `epsilon`
    and `MIN_NORMAL_FLOAT16`.
    """
    min_divisor = max(math.sqrt(epsilon), MIN_NORMAL_FLOAT16)
    divisor = reduce_groups(x.abs(), "reduce_max").max(min_divisor)
    if may_be_infinite:
        divisor = divisor.min(max(_MAX_DIVISOR, min_divisor))
    scaled_input = x / divisor
    reduced_squares = reduce_groups(mark_layer_guarded(scaled_input * scaled_input), reduction_kind)
    if epsilon:
        divisor_ratio = min_divisor / divisor
        scaled_epsilon = divisor_ratio * divisor_ratio
        if min_divisor == MIN_NORMAL_FLOAT16:
            scaled_epsilon *= epsilon / min_divisor**2
        reduced_squares += scaled_epsilon
    return _ScaledSquares(divisor, scaled_input, reduced_squares)


@RULES("layer_norm", "rms_norm", "instance_norm", "group_norm")
def scale_norm_input(layer: NormLayer, rewriter: LayerRewriter) -> Replacement:
    """Scale the input of `layer` by a divisor that cancels in the normalization.

    Requires float32 and a finite, non-negative epsilon.
    """
    if get_dtype(layer.input) != "float32":
        return None
    require_match(
        0 <= layer.epsilon < math.inf, f"epsilon={layer.epsilon} is negative or not finite"
    )
    if (x := emit_centered_input(layer, rewriter)) is None:
        return None
    _, scaled_input, variance = _emit_scaled_squares(
        x,
        lambda value, reduction_kind: emit_group_reduction(layer, value, reduction_kind),
        "reduce_mean",
        layer.epsilon,
        may_be_infinite=isinstance(layer, RmsNormLayer),  # centering turns infinity into NaN
    )
    stddev = mark_layer_guarded(variance.sqrt())
    return emit_normalization(layer, scaled_input, stddev.reciprocal())


@RULES("lp_norm")
def scale_lp_norm_input(layer: OperatorLayer, rewriter: LayerRewriter) -> Replacement:
    """Divide the float32 `layer.input` by its maximum magnitude along the normalized axis."""
    x, (input_slots, _) = Expression(rewriter, layer.input), layer.slots
    if GUARDED_ATTRIBUTE in layer.attributes or x.dtype != "float32" or 0 in x.shape:
        return None
    max_magnitude = x.abs().reduce_max(axes=(input_slots[layer.get_parameter("axis", int)],))
    scaled_input = x / max_magnitude.max(MIN_NORMAL_FLOAT16).min(_MAX_DIVISOR)
    return mark_layer_guarded(
        x.wrap_operand(rewriter.emit_copy(layer, scaled_input.value).result)
    ).value


def _require_rounding_insensitive(layer: Layer, rewriter: LayerRewriter) -> None:
    require_match(
        not is_value_rounding_sensitive(layer.result, rewriter),
        f"a discontinuous layer depends on the rounding of {layer.kind}, which scaling changes",
    )


def _match_square(value: SSAValue) -> SSAValue | None:
    """Return the base of `value` if `value` is a float32 square without `GUARDED_ATTRIBUTE`."""
    layer = get_defining_layer(value, Layer)
    if layer is None or GUARDED_ATTRIBUTE in layer.attributes or get_dtype(value) != "float32":
        return None
    is_product = layer.kind == "mul" and len(set(layer.operands)) == 1
    is_power = layer.kind == "pow" and get_float_scalar(layer.operands[1]) == 2
    return layer.operands[0] if is_product or is_power else None


def _split_epsilon(value: SSAValue) -> tuple[SSAValue, float]:
    """Split `value` into a tensor and an added finite, non-negative scalar, which may be 0."""
    if (layer := get_defining_layer(value, Layer)) and layer.kind == "add":
        for addend, constant in (layer.operands, layer.operands[::-1]):
            epsilon = get_float_scalar(constant)
            if epsilon is not None and 0 <= epsilon < math.inf:
                return addend, epsilon
    return value, 0.0


@RULES("sqrt")
def scale_root_of_squares(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    """Scale the input of an L2 norm or a standard deviation, which may add an epsilon."""
    radicand, epsilon = _split_epsilon(layer.input)
    while (
        reshape_layer := get_defining_layer(radicand, Layer)
    ) and reshape_layer.kind == "reshape":
        radicand = reshape_layer.input
    reduction = get_defining_layer(radicand, ReduceLayer)
    if reduction is None or reduction.kind not in ("reduce_sum", "reduce_mean"):
        return None
    if (x := _match_square(reduction.input)) is None:
        return None
    _require_rounding_insensitive(layer, rewriter)
    result_shape = get_ranked_shape(layer.result)
    require_match(
        result_shape.count(None) <= 1 or result_shape == get_ranked_shape(radicand),
        f"the reduction is reshaped to {result_shape}, which has several dynamic dimensions",
    )
    element_count = get_element_count(get_slot_sizes(x, reduction.axes))
    require_match(element_count != 0, f"a slot in axes={reduction.axes} has size 0")
    reduction_kind, mean_to_sum_factor = reduction.kind, 1
    if reduction_kind == "reduce_sum" and (element_count or 0) > _MAX_SUMMED_ELEMENT_COUNT:
        reduction_kind, mean_to_sum_factor = "reduce_mean", element_count or 1
    divisor, _, reduced_squares = _emit_scaled_squares(
        Expression(rewriter, x),
        lambda value, layer_kind: value.emit_op(layer_kind, axes=reduction.axes),
        reduction_kind,
        epsilon / mean_to_sum_factor,
    )
    scaled_root = mark_layer_guarded(reduced_squares.sqrt())
    if mean_to_sum_factor > 1:
        scaled_root *= math.sqrt(mean_to_sum_factor)
    return (scaled_root * divisor).reshape(result_shape).value


@MEAN_RULES("reduce_mean")
def scale_mean_of_squares(layer: ReduceLayer, rewriter: LayerRewriter) -> Replacement:
    """Scale the input of a mean of squares, since individual squares may overflow float16."""
    if (x := _match_square(layer.input)) is None:
        return None
    _require_rounding_insensitive(layer, rewriter)
    require_match(0 not in get_slot_sizes(x, layer.axes), f"a slot in axes={layer.axes} has size 0")
    divisor, _, mean_square = _emit_scaled_squares(
        Expression(rewriter, x),
        lambda value, layer_kind: value.emit_op(layer_kind, axes=layer.axes),
        layer.kind,
        epsilon=0,
    )
    return (mean_square * divisor * divisor).value
