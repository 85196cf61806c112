"""Decompositions of elementwise layers into formulas of more basic layers."""

import math
from collections.abc import Callable

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda import ACTIVATED_KINDS
from opt_tool.dialects.barracuda.elementwise import ClipLayer
from opt_tool.dialects.barracuda.layer import ActivatedLayer, Layer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import is_float
from opt_tool.transforms.decomposition.registry import register_decomposition
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.expressions import Expression


@register_decomposition("activation", *ACTIVATED_KINDS)
def split_activation(layer: ActivatedLayer, rewriter: LayerRewriter) -> SSAValue | None:
    """Move a fused activation into a separate layer."""
    if layer.activation == "none":
        return None
    unfused_layer = rewriter.emit_copy(layer, *layer.operands, activation="none")
    return rewriter.emit(layer.activation, unfused_layer.result)


def _emit_scale(x: Expression, factor: float) -> Expression:
    return x if factor == 1 else x * factor


def _expand_erf(layer: Layer, x: Expression) -> Expression:
    """Solve gelu(z) = z (1 + erf(x)) / 2 with z = x sqrt(2) for erf(x).

    For |x| < 0.1, use a Taylor series instead.
    """
    gelu_input = x.clip(min=-5.0, max=5.0) * math.sqrt(2)
    square = x * x
    series = x * ((square * 0.1 - 1 / 3) * square + 1) * (2 / math.sqrt(math.pi))
    return series.select_elements(square < 0.01, gelu_input.gelu() / gelu_input * 2 - 1)


def _expand_gelu(layer: Layer, x: Expression) -> Expression:
    if layer.get_parameter("approximate", str) == "tanh":
        erf = (x * (x * x * 0.044715 + 1) * math.sqrt(2 / math.pi)).tanh()
    else:
        erf = (x * math.sqrt(0.5)).erf()
    return x * 0.5 * (erf + 1)


def _expand_softplus(layer: Layer, x: Expression) -> Expression:
    """Emit relu(x) + log(1 + 1 / e) with e = exp(|x|), without forming `1 + 1 / e`.

    The logarithm is Gauss's continued fraction in e + 1/2. Each level adds 5 bits of precision.
    """
    denominator = shifted_exponential = x.abs().exp() + 0.5
    for level in range(np.finfo(x.dtype).nmant // 5, 0, -1):
        denominator = shifted_exponential - level**2 / (16 * level**2 - 4) / denominator
    return x.relu() + 1 / denominator


def _expand_mish(layer: Layer, x: Expression) -> Expression:
    """Emit x / (1 + 2 / n) with n = e (e + 2) and e = exp(x), which is x tanh(softplus(x))."""
    exponential = x.exp()
    return x / (2 / (exponential * (exponential + 2)) + 1)


def _emit_series_near_zero(
    x: Expression, coefficients: tuple[float, ...], closed_form: Expression
) -> Expression:
    """Emit x (1 + c[0] x^2 + ...) with c = `coefficients` for |x| < 1/8, else `closed_form`.

    The logarithm in `closed_form` loses precision for an argument near 1.
    """
    square = x * x
    polynomial = square * coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        polynomial = (polynomial + coefficient) * square
    return (x * (polynomial + 1)).select_elements(square < 1 / 64, closed_form)


def _expand_asinh(layer: Layer, x: Expression) -> Expression:
    """Emit log(|x| + sqrt(x^2 + 1)) with |x| factored out, to avoid overflow."""
    reciprocal = 1 / x
    magnitude = x.abs().log() + ((reciprocal * reciprocal + 1).sqrt() + 1).log()
    return _emit_series_near_zero(x, (-1 / 6, 3 / 40, -5 / 112), x.sign() * magnitude)


def _expand_atanh(layer: Layer, x: Expression) -> Expression:
    return _emit_series_near_zero(x, (1 / 3, 1 / 5, 1 / 7), ((1 + x).log() - (1 - x).log()) * 0.5)


def _expand_prelu(layer: Layer, x: Expression, slope: Expression) -> Expression:
    """Emit max(x, 0) + min(x, 0) * `slope`.

    A non-finite constant `slope` uses a slower `where` layer, since 0 * `slope` would be NaN.
    """
    slope_array = get_constant(slope.value)
    if slope_array is not None and not np.isfinite(slope_array).all():
        return (x * slope).select_elements(x < 0, x)
    return x.max(0) + x.min(0) * slope


def _expand_is_inf(layer: Layer, x: Expression) -> Expression:
    detects_positive = layer.get_parameter("detect_positive", int)
    detects_negative = layer.get_parameter("detect_negative", int)
    if detects_positive and detects_negative:
        return x.abs().equal(math.inf)
    if detects_positive:
        return x.equal(math.inf)
    return x.equal(-math.inf) if detects_negative else x > math.inf  # x > inf is always false


def _expand_clip(layer: ClipLayer, x: Expression) -> Expression:
    x = x if layer.min == -math.inf else x.max(layer.min)
    return x if layer.max == math.inf else x.min(layer.max)


def _emit_square(x: Expression) -> Expression:
    return x * x


def _emit_three_halves_power(x: Expression) -> Expression:
    return x * x.sqrt()


_BUILDERS_BY_EXPONENT: dict[float, Callable[[Expression], Expression]] = {
    0.25: lambda x: x.sqrt().sqrt(),
    0.5: lambda x: x.sqrt(),
    0.75: lambda x: _emit_three_halves_power(x.sqrt()),
    1: lambda x: x,
    1.5: _emit_three_halves_power,
    2: _emit_square,
    3: lambda x: _emit_square(x) * x,
    4: lambda x: _emit_square(_emit_square(x)),
}


def expand_small_power(layer: Layer, x: Expression, exponent: Expression) -> Expression | None:
    """Rewrite `pow` as `mul` and `sqrt`.

    Requires a scalar constant `exponent` whose magnitude is in `_BUILDERS_BY_EXPONENT`.
    """
    exponent_array = get_constant(exponent.value)
    if exponent_array is None or exponent_array.size != 1:
        return None
    exponent_value = float(exponent_array.item())
    if abs(exponent_value) not in _BUILDERS_BY_EXPONENT or not (
        is_float(x.dtype) or exponent_value in (1, 2, 3, 4)
    ):
        return None
    if exponent_value < -1:  # the reciprocal of an underflowed power would be infinite
        return (
            _BUILDERS_BY_EXPONENT[-exponent_value](1 / x)
            if exponent_value.is_integer()
            else _BUILDERS_BY_EXPONENT[3](1 / x.sqrt())
        )
    power = _BUILDERS_BY_EXPONENT[abs(exponent_value)](x)
    return power if exponent_value > 0 else 1 / power


def emit_truncated_remainder(x: Expression, y: Expression) -> Expression:
    """Emit the remainder with the sign of `x`, using `mod`, whose result has the sign of `y`."""
    if is_float(x.dtype):
        remainder = x.abs().mod(y.abs())
        return (-remainder).select_elements(x < 0, remainder)
    remainder = x.mod(y)  # `abs` overflows on the minimum integer
    divisor_array = get_constant(y.value)
    has_wrong_sign = (x < 0) & (remainder > 0)
    if divisor_array is None or (divisor_array < 0).any():
        has_wrong_sign |= (x > 0) & (remainder < 0)
    return (remainder - y).select_elements(has_wrong_sign, remainder)


def _expand_truncated_mod(layer: Layer, x: Expression, y: Expression) -> Expression | None:
    return emit_truncated_remainder(x, y) if layer.get_parameter("fmod", int) else None


_FORMULAS_BY_LAYER_KIND: dict[str, Callable[..., Expression | None]] = {
    "scale_bias": lambda _, x, scale, bias: x * scale + bias,
    "clip": _expand_clip,
    "relu": lambda _, x: x.max(0),
    "relu6": lambda _, x: x.max(0).min(6),
    "leaky_relu": lambda layer, x: x.max(0) + x.min(0) * layer.alpha,
    "prelu": _expand_prelu,
    "swish": lambda layer, x: x * _emit_scale(x, layer.alpha).sigmoid(),
    "hard_sigmoid": lambda layer, x: (x * layer.alpha + layer.beta).clip(min=0.0, max=1.0),
    "hard_swish": lambda _, x: x * x.hard_sigmoid(alpha=1 / 6),
    "gelu": _expand_gelu,
    "erf": _expand_erf,
    "mish": _expand_mish,
    "softplus": _expand_softplus,
    "softsign": lambda _, x: x / (x.abs() + 1),
    "elu": lambda layer, x: x.relu() + _emit_scale(x.min(0).exp() - 1, layer.alpha),
    "selu": lambda layer, x: x.elu(alpha=layer.alpha) * layer.gamma,
    "celu": lambda layer, x: x.relu() + (((x / layer.alpha).exp() - 1) * layer.alpha).min(0),
    "thresholded_relu": lambda layer, x: x.select_elements(x > layer.alpha, 0),
    "shrink": lambda layer, x: (x + layer.bias).select_elements(
        x < -layer.lambd, (x - layer.bias).select_elements(x > layer.lambd, 0)
    ),
    "reciprocal": lambda _, x: 1 / x,
    "sign": lambda _, x: (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype),
    "abs": lambda _, x: x.max(-x),
    "tan": lambda _, x: x.sin() / x.cos(),
    "asin": lambda _, x: (x / ((1 - x) * (1 + x)).sqrt()).atan(),
    "acos": lambda _, x: ((1 - x).sqrt() / (1 + x).sqrt()).atan() * 2,
    "sinh": lambda _, x: x.tanh() * x.cosh(),
    "cosh": lambda _, x: (x - math.log(2)).exp() + (-math.log(2) - x).exp(),
    "asinh": _expand_asinh,
    "acosh": lambda _, x: ((x - 1) * 0.5).sqrt().asinh() * 2,
    "atanh": _expand_atanh,
    "is_nan": lambda _, x: ~x.equal(x),
    "is_inf": _expand_is_inf,
    "xor": lambda _, x, y: ~x.equal(y),
    "bitwise_not": lambda _, x: x.bitwise_xor(~x.dtype.type(0)),
}
"""Maps a layer kind, also the decomposition's name, to `formula(layer, *operands)`."""


def _register_formula(
    decomposition_name: str, layer_kind: str, formula: Callable[..., Expression | None]
) -> None:
    @register_decomposition(decomposition_name, layer_kind)
    def apply_formula(layer: Layer, rewriter: LayerRewriter) -> SSAValue | None:
        result = formula(layer, *(Expression(rewriter, operand) for operand in layer.operands))
        return None if result is None else result.value


for _layer_kind, _formula in _FORMULAS_BY_LAYER_KIND.items():
    _register_formula(_layer_kind, _layer_kind, _formula)
_register_formula("small_power", "pow", expand_small_power)
_register_formula("truncated_mod", "mod", _expand_truncated_mod)
