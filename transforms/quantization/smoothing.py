"""Per-feature scaling between a dense layer's input and its weights (SmoothQuant).

Each row of the input and of the weights has one scale, so an outlier increases the rounding error
of every feature in its row.
"""

import numpy as np

from opt_tool.dialects.core.tensors import Array

_INPUT_EXPONENTS = (0, 0.25, 0.5, 0.75)
"""Exponent 0 equalizes the weight columns, and exponent 1 would equalize the input features."""
_MIN_NOISE_REDUCTION_BY_BIT_WIDTH = {8: 1.5, 4: 1.15}
"""A smaller reduction does not offset the latency of the added multiplication."""
_COMPENSATED_NOISE_FRACTION = 0.25
"""The fraction of the weights' rounding noise that remains after error compensation."""


def select_input_factors(matrix: Array, input_rows: Array, bit_width: int) -> Array | None:
    """Return the input factors that minimize the estimated noise.

    Return None if the noise reduction is at most `_MIN_NOISE_REDUCTION_BY_BIT_WIDTH[bit_width]`.
    `input_rows` is a sample of the input vectors. The columns of `matrix` must be divided by the
    factors, and then rounded to `bit_width` bits.
    """
    max_magnitudes, column_norms = np.abs(input_rows).max(0), np.linalg.norm(matrix, axis=0)
    # Bound the factors of the features that are near zero in `input_rows` or in `matrix`.
    max_magnitudes = np.maximum(max_magnitudes, np.median(max_magnitudes))
    column_norms = np.maximum(column_norms, np.median(column_norms) / 4)
    if not (max_magnitudes.all() and column_norms.all()):
        return None
    weight_ratios = column_norms / np.median(column_norms)
    input_ratios = max_magnitudes.min() / max_magnitudes
    best_factors, min_noise_energy = None, _estimate_noise_energy(matrix, input_rows, bit_width)
    min_noise_energy /= _MIN_NOISE_REDUCTION_BY_BIT_WIDTH[bit_width]
    for exponent in _INPUT_EXPONENTS:
        input_factors = weight_ratios ** (1 - exponent) * input_ratios**exponent
        noise_energy = _estimate_noise_energy(
            matrix / input_factors, input_rows * input_factors, bit_width
        )
        if noise_energy < min_noise_energy:
            best_factors, min_noise_energy = input_factors, noise_energy
    return best_factors


def _estimate_noise_energy(matrix: Array, input_rows: Array, bit_width: int) -> float:
    """Return the noise from rounding `input_rows` and `matrix`, up to a constant factor."""
    input_scales = (input_rows.max(1, initial=0) - input_rows.min(1, initial=0)) / 255
    weight_scales = np.abs(matrix).max(1) / (2 ** (bit_width - 1) - 1)
    with np.errstate(over="ignore"):
        input_noise = np.square(input_scales).mean() * np.vdot(matrix, matrix)
        weight_noise = np.square(weight_scales).sum() * input_rows.var(0).sum()
        return float(input_noise + _COMPENSATED_NOISE_FRACTION * weight_noise)
