"""Comparison of two sets of outputs under per-output tolerances."""

from typing import Any

import numpy as np

from opt_tool.checking.runners import NamedValues
from opt_tool.checking.tolerances import FLOAT32_RELATIVE_ERROR, Tolerance, Tolerances
from opt_tool.dialects.core.tensors import Array, format_shape, is_float

# Magnitudes of at least this threshold represent infinity in masks, and are excluded from the error
# scale.
_INFINITY_THRESHOLD = 1e30
_MAX_MASK_VALUE, _MIN_MASK_RATIO = -9e3, 100  # finite mask values, such as -10000 or -1e9
_CHANNEL_SCALE_FACTOR, _MIN_CHANNEL_SCALE_RATIO, _MIN_CHANNEL_ELEMENTS = 10, 1 / 32, 16


def find_differences(
    expected_outputs: NamedValues, actual_outputs: NamedValues, tolerances: Tolerances
) -> dict[str, str]:
    """Return a description of the difference for each output that does not match."""
    description_by_output = {
        name: _describe_difference(value, actual_outputs[name], tolerances[name])
        if name in actual_outputs
        else "is missing"
        for name, value in expected_outputs.items()
    }
    return {name: description for name, description in description_by_output.items() if description}


def _describe_difference(expected: Any, actual: Any, tolerance: Tolerance) -> str:
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        expected, actual = (
            np.array(list(expected.values())),
            np.array([actual[key] for key in expected]),
        )
    if isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            return f"has {len(actual)} elements, not {len(expected)}"
        return next(
            filter(
                None,
                (
                    _describe_difference(expected_item, actual_item, tolerance)
                    for expected_item, actual_item in zip(expected, actual)
                ),
            ),
            "",
        )
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
        return (
            ""
            if expected is None and actual is None
            else f"has type {type(actual).__name__}, not {type(expected).__name__}"
        )
    if type_mismatch := describe_type_mismatch(expected, actual):
        return type_mismatch
    is_approximate = (
        tolerance.is_quantized and tolerance.is_explicit and expected.dtype.kind in "iu"
    )
    if (
        expected.dtype.kind == "c"
        or is_float(expected.dtype)
        or (is_approximate and expected.itemsize <= 2)
    ):
        return _describe_numeric_difference(expected, actual, tolerance)
    mismatch_count = int(np.count_nonzero(expected != actual))
    if mismatch_count and expected.dtype.kind in "iu":
        absolute_errors = np.abs(expected.astype(object) - actual.astype(object))
        count_text = f"{mismatch_count:,} of {expected.size:,}"
        return f"differs by up to {np.max(absolute_errors)} in {count_text} values"
    return f"differs in {mismatch_count:,} of {expected.size:,} values" if mismatch_count else ""


def describe_type_mismatch(expected: Array, actual: Array) -> str:
    if expected.dtype != actual.dtype:
        return f"is {actual.dtype.name}, not {expected.dtype.name}"
    if expected.shape != actual.shape:
        return f"has shape {format_shape(actual.shape)}, not {format_shape(expected.shape)}"
    return ""


def get_excess_errors(expected: Array, actual: Array, tolerance: Tolerance) -> Array:
    """Return `actual - expected`, with 0 for errors within `tolerance` and infinity for NaN."""
    expected, actual = _widen_array(expected), _widen_array(actual)
    allowed_errors = _get_allowed_errors(expected, tolerance)
    with np.errstate(all="ignore"):
        errors = actual - expected
        is_close = np.isclose(actual, expected, rtol=0, atol=allowed_errors, equal_nan=True)
    return np.where(is_close, 0, np.where(np.isnan(errors), np.inf, errors))


def _widen_array(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _describe_numeric_difference(expected: Array, actual: Array, tolerance: Tolerance) -> str:
    errors = np.abs(get_excess_errors(expected, actual, tolerance))
    if not errors.any():
        return ""
    allowed_error = _get_allowed_errors(_widen_array(expected), tolerance).flat[errors.argmax()]
    return (
        f"differs by up to {errors.max():.3g} in {np.count_nonzero(errors):,}"
        f" of {expected.size:,} values ({allowed_error:.3g} is allowed)"
    )


def _get_allowed_errors(expected: Array, tolerance: Tolerance) -> Array:
    magnitudes = np.where(np.isfinite(expected), np.abs(expected), 0)
    is_mask = magnitudes >= _INFINITY_THRESHOLD
    if not tolerance.is_explicit:
        is_mask |= _find_mask_values(np.where(is_mask | (magnitudes == 0), 0, expected.real))
    error_scales = np.where(
        is_mask, magnitudes, _get_error_scales(np.where(is_mask, 0, magnitudes), tolerance)
    )
    return np.asarray(np.maximum(tolerance.relative_error * error_scales, tolerance.absolute_error))


def _find_mask_values(values: Array) -> Array:
    """Return a boolean array that selects the mask values, such as -10000, in `values`.

    Mask values are the elements within a fraction `1 / _MIN_MASK_RATIO` of the minimum, if the
    minimum is at most `_MAX_MASK_VALUE` and its magnitude is at least `_MIN_MASK_RATIO` times the
    magnitude of every other element.
    """
    min_value = values.min(initial=0)
    is_mask = values <= min_value * (1 - 1 / _MIN_MASK_RATIO)
    if min_value <= _MAX_MASK_VALUE:
        max_unmasked_magnitude = np.abs(np.where(is_mask, 0, values)).max()
        if 0 < max_unmasked_magnitude * _MIN_MASK_RATIO <= -min_value:
            return np.asarray(is_mask)
    return np.zeros(values.shape, bool)


def _get_error_scales(magnitudes: Array, tolerance: Tolerance) -> Array:
    """Return the factor for `tolerance.relative_error` at each element of `magnitudes`.

    The factor is the maximum of `magnitudes`, limited to `_CHANNEL_SCALE_FACTOR` times the maximum
    of the element's channel. Otherwise a detector's box coordinates, in pixels, would hide any
    error in the scores of the same tensor.
    """
    max_magnitude = magnitudes.max(initial=0)
    error_scales = np.full(magnitudes.shape, max_magnitude)
    # Tolerances above FLOAT32_RELATIVE_ERROR apply to the whole tensor, not per channel.
    if tolerance.relative_error <= FLOAT32_RELATIVE_ERROR and not tolerance.is_explicit:
        for axis, axis_size in enumerate(magnitudes.shape):
            if axis_size > 1 and magnitudes.size >= axis_size * _MIN_CHANNEL_ELEMENTS:
                other_axes = tuple(
                    other_axis for other_axis in range(magnitudes.ndim) if other_axis != axis
                )
                channel_scales = magnitudes.max(other_axes, keepdims=True) * _CHANNEL_SCALE_FACTOR
                error_scales = np.minimum(
                    error_scales,
                    np.maximum(channel_scales, max_magnitude * _MIN_CHANNEL_SCALE_RATIO),
                )
    return error_scales
