"""Workarounds for LiteRT kernels whose results differ from ONNX's by more than rounding.

Each workaround applies only if the range of the operand, or a user of the result, requires it.
"""

import math
from collections.abc import Callable
from functools import reduce
from operator import mul
from typing import Any

import numpy as np

from opt_tool.dialects.barracuda.elementwise import BinaryLayer
from opt_tool.dialects.barracuda.layer import Layer, get_element_count
from opt_tool.dialects.barracuda.reduction import ReduceLayer
from opt_tool.dialects.barracuda.slots import C, N, get_slot_sizes, make_slot_shape
from opt_tool.dialects.barracuda.spatial import AvgPoolLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_dtype
from opt_tool.targets.litert.legalization.guards import GUARDED_ATTRIBUTE, mark_layer_guarded
from opt_tool.targets.litert.size_estimates import estimate_element_count
from opt_tool.transforms.analysis.magnitude import Magnitude, estimate_magnitude
from opt_tool.transforms.analysis.rounding_sensitivity import is_value_rounding_sensitive
from opt_tool.transforms.analysis.value_range import compute_bounds
from opt_tool.transforms.decomposition.elementwise import expand_small_power
from opt_tool.transforms.decomposition.limits import require_table_size
from opt_tool.transforms.decomposition.pooling import compute_required_pads, count_averaged_taps
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import emit_pad
from opt_tool.transforms.rewriting.driver import Replacement, Rule, Rules
from opt_tool.transforms.rewriting.expressions import Expression

type GuardBuilder = Callable[[Any, Expression], Expression | None]

RULES = Rules("barracuda")

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_SIGMOID_SATURATION = 128.0
_MAX_EXP_INPUT = 88.0
_MAX_FACTOR = 2.0**64
_MAX_POW_ELEMENT_COUNT = 4096
_MIN_NEWTON_DIVISOR = 2.0**-14  # normal in float16, in which GPUs may compute


def _register_guard(*layer_kinds: str) -> Callable[[GuardBuilder], Rule]:
    """Register `build_guard(layer, x)` as a rule for unguarded layers with a float32 input."""

    def register_rule(build_guard: GuardBuilder) -> Rule:
        def apply_guard(layer: Layer, rewriter: LayerRewriter) -> Replacement:
            if GUARDED_ATTRIBUTE in layer.attributes or get_dtype(layer.input) != "float32":
                return None
            expression = build_guard(layer, Expression(rewriter, layer.input))
            return None if expression is None else expression.value

        return RULES(*layer_kinds)(apply_guard)

    return register_rule


def _may_have_extreme_magnitude(x: Expression) -> bool:
    return estimate_magnitude(x.value, x.rewriter) > Magnitude.BOUNDED


def _may_exceed_threshold(x: Expression, threshold: float) -> bool:
    return _may_have_extreme_magnitude(x) and compute_bounds(x.value).high > threshold


def _apply_layer_to_factors(layer_kind: str, x: Expression) -> list[Expression]:
    """Apply `layer_kind` to two factors of `x`. A finite factor is at most `_MAX_FACTOR`."""
    factors = x.min(_MAX_FACTOR), (x * (1 / _MAX_FACTOR)).max(1)
    return [mark_layer_guarded(factor.emit_op(layer_kind)) for factor in factors]


@_register_guard("sigmoid")
def clamp_sigmoid(layer: Layer, x: Expression) -> Expression | None:
    """Clamp `x`, because XNNPACK's AVX-512 kernel returns NaN for magnitudes above 1e27."""
    if not _may_have_extreme_magnitude(x):
        return None
    return mark_layer_guarded(x.max(-_SIGMOID_SATURATION).min(_SIGMOID_SATURATION).sigmoid())


@_register_guard("exp")
def split_exp(layer: Layer, x: Expression) -> Expression | None:
    """Split exp into two factors: XNNPACK overflows for x > 88.38, float32 for x > 88.72."""
    if not _may_exceed_threshold(x, _MAX_EXP_INPUT):
        return None
    return mark_layer_guarded(x.min(_MAX_EXP_INPUT).exp()) * mark_layer_guarded(
        (x - _MAX_EXP_INPUT).relu().exp()
    )


@_register_guard("log")
def propagate_log_non_finite(layer: Layer, x: Expression) -> Expression:
    """Correct XNNPACK's log, which returns about 88 for NaN, +inf and every `x` above 2.4e38."""
    if _may_exceed_threshold(x, _MAX_FACTOR):
        low_factor_log, high_factor_log = _apply_layer_to_factors("log", x)
        finite_log = low_factor_log + high_factor_log
    else:
        finite_log = mark_layer_guarded(x.log())
    return finite_log + (x - _FLOAT32_MAX).relu()  # 0 unless x is +inf or NaN


@_register_guard("sqrt")
def correct_sqrt(layer: Layer, x: Expression) -> Expression | None:
    """Correct XNNPACK's sqrt, which is inexact on perfect squares and for `x` above 8.5e37.

    Above 8.5e37, the relative error is 50%. POW is correctly rounded but slow. One Newton step
    makes the roots of perfect squares exact.
    """
    is_rounding_sensitive = is_value_rounding_sensitive(layer.result, x.rewriter)
    if is_rounding_sensitive and estimate_element_count(x.shape) <= _MAX_POW_ELEMENT_COUNT:
        return mark_layer_guarded(x.max(-1).pow(0.5))  # pow(-inf, 0.5) is +inf, not NaN
    if _may_exceed_threshold(x, _MAX_FACTOR):
        low_factor_root, high_factor_root = _apply_layer_to_factors("sqrt", x)
        root = low_factor_root * high_factor_root
    elif is_rounding_sensitive:
        root = mark_layer_guarded(x.sqrt())
    else:
        return None
    return _refine_root(x, root) if is_rounding_sensitive else root


def _refine_root(x: Expression, root: Expression) -> Expression:
    """Apply a Newton step to `root` where it exceeds `_MIN_NEWTON_DIVISOR`.

    The divisor is clamped to avoid 0 / 0 and inf / inf.
    """
    refined_root = (root + x / root.max(_MIN_NEWTON_DIVISOR).min(_MAX_FACTOR)) * 0.5
    return mark_layer_guarded(refined_root.max(root.min(_MIN_NEWTON_DIVISOR)))


@_register_guard("pow")
def correct_fractional_power(layer: BinaryLayer, x: Expression) -> Expression | None:
    """Correct the base of a power that is decomposed into square roots.

    Square roots differ from `pow` at -inf and -0.
    """
    exponent = get_constant(layer.rhs)
    if exponent is None or exponent.size != 1 or not (4 * float(exponent.item())).is_integer():
        return None
    if float(exponent.item()).is_integer():
        return None
    if not _may_have_extreme_magnitude(x) or compute_bounds(x.value).low >= 0:
        return None
    base = x.max(-_FLOAT32_MAX) + (-_FLOAT32_MAX - x).relu()  # +inf for -inf, and +0 for -0
    return expand_small_power(layer, base, x.wrap_operand(layer.rhs))


@_register_guard("min", "max")
def propagate_nan(layer: BinaryLayer, x: Expression) -> Expression | None:
    """Propagate NaN, which XNNPACK on x86 ignores unless one operand is a scalar constant."""
    constant_arrays = [get_constant(operand) for operand in layer.operands]
    if any(array is not None and array.size == 1 for array in constant_arrays):
        return None
    computed_operands = [
        x.wrap_operand(value)
        for value, array in zip(layer.operands, constant_arrays)
        if array is None
    ]
    if not any(map(_may_have_extreme_magnitude, computed_operands)):
        return None
    result = mark_layer_guarded(x.emit_op(layer.kind, layer.rhs))
    for computed_operand in computed_operands:
        result += (
            computed_operand.clip(min=-1.0, max=1.0) - 1
        ).relu()  # 0 unless the operand is NaN
    return result


@_register_guard("reduce_mean")
def divide_sum(layer: ReduceLayer, x: Expression) -> Expression | None:
    """Compute the mean as sum / element count; XNNPACK multiplies by an inexact reciprocal."""
    element_count = get_element_count(get_slot_sizes(x.value, layer.axes))
    if (element_count and element_count.bit_count() == 1) or not is_value_rounding_sensitive(
        layer.result, x.rewriter
    ):
        return None
    if element_count is not None:
        return x.reduce_sum(axes=layer.axes) / element_count
    reduced_sizes = (x.size(axis=slot).cast(x.dtype) for slot in layer.axes)
    return x.reduce_sum(axes=layer.axes) / reduce(mul, reduced_sizes)


@_register_guard("avg_pool")
def divide_window_sums(layer: AvgPoolLayer, x: Expression) -> Expression | None:
    """Compute the pool as window sums / tap counts; XNNPACK multiplies by an inexact reciprocal.

    The sums are one depthwise convolution with unit weights per axis.
    """
    channel_count, window = x.shape[C], layer.window
    if (
        layer.auto_pad != "NOTSET"
        or not channel_count
        or None in get_slot_sizes(x.value, layer.spatial_slots)
    ):
        return None
    is_reciprocal_exact = math.prod(layer.kernel).bit_count() == 1 and not any(
        compute_required_pads(layer)
    )
    if is_reciprocal_exact or not is_value_rounding_sensitive(layer.result, x.rewriter):
        return None
    require_table_size(layer, max(layer.kernel) * channel_count)
    window_sums = x.wrap_operand(
        emit_pad(x.rewriter, x.value, layer.spatial_slots, compute_required_pads(layer))
    )
    for axis, slot in enumerate(layer.spatial_slots):
        axis_window = window.select_axes(
            *(axis if other_slot == slot else None for other_slot in layer.spatial_slots)
        )
        unit_weights = np.ones(make_slot_shape([channel_count, window.kernel[axis]], (N, slot)))
        window_sums = window_sums.conv(
            unit_weights, groups=channel_count, **axis_window.get_parameters() | {"pads": ()}
        )
    return window_sums / reduce(mul, map(x.wrap_operand, count_averaged_taps(layer) or ()))
