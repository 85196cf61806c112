"""Division, powers and bitwise operations over the full int64 range.

LiteRT's int64 kernels are ADD, SUB, MUL, FLOOR_MOD, comparisons and casts. They wrap around on
overflow, and the GPU accelerator runs none of them.
"""

from functools import reduce
from operator import mul

import numpy as np

from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.targets.litert.gpu_ranks import mark_cpu_only
from opt_tool.transforms.decomposition.elementwise import emit_truncated_remainder
from opt_tool.transforms.rewriting.expressions import Expression

_WORD_MODULUS = 2**32
_MAX_CASTABLE_FLOAT = 2.0**63 - 2.0**39
_REFINEMENT_COUNT = 3
"""The number of float32 estimates of a quotient, each of which adds at least 21 correct bits."""


def get_uniform_integer(x: Expression) -> int | None:
    """Return the value of `x`, if it is a single-element constant with an integer value."""
    array = get_constant(x.value)
    if array is None or array.size != 1 or not float(array.item()).is_integer():
        return None
    return int(array.item())


def _wrap_to_int64(integer: int) -> int:
    return (integer + 2**63) % 2**64 - 2**63


def _multiply_by_constant(x: Expression, factor: int) -> Expression:
    return x if factor == 1 else x * _wrap_to_int64(factor)


def _divide_by_word_modulus(dividend: Expression) -> Expression:
    """Divide `dividend`, a multiple of 2**32, by 2**32, using 2**32 = -1 (mod 2**32 + 1)."""
    return _WORD_MODULUS // 2 - (dividend + _WORD_MODULUS // 2).mod(_WORD_MODULUS + 1)


def _split_words(x: Expression) -> tuple[Expression, Expression]:
    """Return the signed high 32 bits of `x`, and the unsigned low 32 bits."""
    low_word = x.mod(_WORD_MODULUS)
    return _divide_by_word_modulus(x - low_word), low_word


def _divide_by_power_of_two(dividend: Expression, exponent: int) -> Expression:
    """Divide `dividend` by `2**exponent`. Requires a remainder of 0."""
    if exponent == 0:
        return dividend
    if exponent >= 32:
        return _divide_by_power_of_two(_divide_by_word_modulus(dividend), exponent - 32)
    high_word, low_word = (word * (1 << (32 - exponent)) for word in _split_words(dividend))
    return high_word + _divide_by_word_modulus(low_word)


def _emit_exact_division(exact_dividend: Expression, divisor: Expression) -> Expression:
    """Divide `exact_dividend` by `divisor`. Requires a remainder of 0."""
    if constant_divisor := get_uniform_integer(divisor):
        exponent = (constant_divisor & -constant_divisor).bit_length() - 1
        modular_inverse = pow(constant_divisor >> exponent, -1, 2**64)
        return _multiply_by_constant(
            _divide_by_power_of_two(exact_dividend, exponent), modular_inverse
        )

    def estimate_quotient(dividend: Expression) -> Expression:
        ratio = mark_cpu_only(dividend.cast("float32") / float_divisor)
        return mark_cpu_only(mark_cpu_only(ratio.min(_MAX_CASTABLE_FLOAT)).round()).cast("int64")

    float_divisor = divisor.cast("float32")
    quotient = estimate_quotient(exact_dividend)
    for _ in range(_REFINEMENT_COUNT - 1):
        quotient += estimate_quotient(exact_dividend - quotient * divisor)
    return quotient


def emit_division(dividend: Expression, divisor: Expression) -> Expression:
    """Emit `dividend / divisor`, truncated toward zero."""
    return _emit_exact_division(dividend - emit_truncated_remainder(dividend, divisor), divisor)


def _emit_power_by_squaring(base: Expression, exponent: Expression) -> Expression:
    """Emit `base ** exponent`. Requires `exponent` in [0, 64)."""
    factors: list[Expression] = []
    for bit_index in range(6):
        base = base * base if bit_index else base
        factors.append(base.select_elements(exponent.mod(2 << bit_index) > (1 << bit_index) - 1, 1))
    return reduce(mul, factors)


def emit_power(base: Expression, exponent: Expression) -> Expression:
    """Emit `base ** exponent`. A negative `exponent` gives 0 unless `base` is 1 or -1."""
    if (
        constant_exponent := get_uniform_integer(exponent)
    ) is not None and 0 < constant_exponent < 64:
        power = base
        for exponent_bit in f"{constant_exponent:b}"[1:]:
            power = power * power * base if exponent_bit == "1" else power * power
        return power
    exponent = exponent.cast("int64")
    is_negative = exponent < 0
    # With an exponent >= 64, only the bases -1, 0 and 1 do not overflow. Their powers depend only
    # on the parity of the exponent.
    reduced_exponent = (exponent.mod(2) + 62).select_elements(
        is_negative | (exponent > 63), exponent
    )
    is_fraction = is_negative & ((base > 1) | (base < -1))
    return base.wrap_operand(0).select_elements(
        is_fraction, _emit_power_by_squaring(base, reduced_exponent)
    )


def emit_bit_shift(
    x: Expression, shift_count: Expression, direction: str, bit_width: int
) -> Expression:
    """Shift `x` arithmetically. A `shift_count` outside [0, `bit_width`) shifts out every bit."""
    if (constant_shift := get_uniform_integer(shift_count)) is not None:
        constant_shift = constant_shift if 0 <= constant_shift < bit_width else 64
        if direction == "LEFT":
            return _multiply_by_constant(x, 2**constant_shift)
        if constant_shift > 62:
            return x.min(0).max(-1)
        return _divide_by_power_of_two(x - x.mod(2**constant_shift), constant_shift)
    shift_count = shift_count.cast("int64")
    is_count_in_range = (shift_count > -1) & (
        shift_count < (bit_width if direction == "LEFT" else min(bit_width, 63))
    )
    factor = _emit_power_by_squaring(
        x.wrap_operand(2), shift_count.select_elements(is_count_in_range, 0)
    )
    if direction == "LEFT":
        return (x * factor).select_elements(is_count_in_range, 0)
    return _emit_exact_division(x - x.mod(factor), factor).select_elements(
        is_count_in_range, x.min(0).max(-1)
    )


def _emit_word_operation(layer_kind: str, x: Expression, y: Expression) -> Expression:
    """Apply `layer_kind` to int32 `x` and `y`, using x + y = (x ^ y) + 2 (x & y). Returns int64."""
    xor_bits = x.bitwise_xor(y).cast("int64")
    if layer_kind == "bitwise_xor":
        return xor_bits
    and_bits = _divide_by_word_modulus(
        (x.cast("int64") + y.cast("int64") - xor_bits) * (_WORD_MODULUS // 2)
    )
    return and_bits if layer_kind == "bitwise_and" else and_bits + xor_bits


def _split_int32_words(x: Expression) -> list[Expression]:
    if (array := get_constant(x.value)) is None:
        return [word.cast("int32") for word in _split_words(x)]
    words = (np.asarray(word).astype(np.int32) for word in (array >> 32, array))
    return [x.wrap_operand(x.rewriter.emit_constant(word)) for word in words]


def emit_bitwise_op(layer_kind: str, x: Expression, y: Expression) -> Expression:
    """Apply the bitwise `layer_kind` to `x` and `y`, which have one integer type. Returns int64."""
    for operand, mask in ((x, get_uniform_integer(y)), (y, get_uniform_integer(x))):
        if (
            layer_kind == "bitwise_and"
            and mask
            and 0 < mask < 2**62
            and (mask + 1).bit_count() == 1
        ):
            return operand.cast("int64").mod(mask + 1)
    if x.dtype != "int64":
        return _emit_word_operation(layer_kind, x.cast("int32"), y.cast("int32"))
    high_word, low_word = (
        _emit_word_operation(layer_kind, *words)
        for words in zip(_split_int32_words(x), _split_int32_words(y))
    )
    return high_word * _WORD_MODULUS + low_word.mod(_WORD_MODULUS)
