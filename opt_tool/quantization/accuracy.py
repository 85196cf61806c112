"""Measures the signal-to-noise ratio (SNR) of the outputs of a written model file."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from opt_tool.checking.data import Sample
from opt_tool.checking.runners import NamedValues, open_runner
from opt_tool.dialects.core.tensors import Array, is_float
from opt_tool.dialects.signature import get_inputs, get_main_function, get_outputs
from opt_tool.transforms.quantization.qdq import MASK_THRESHOLD, get_port_parameters, replace_masks

MAX_SNR_DB = 200.0
_MAX_NOISE_RATIO = 1e6


def convert_noise_ratio_to_db(noise_ratio: float) -> float:
    """Return the SNR in dB for `noise_ratio`, which is noise energy over signal energy."""
    return min(-10 * math.log10(max(noise_ratio, 1e-30)), MAX_SNR_DB)


def convert_db_to_noise_ratio(snr_db: float) -> float:
    return float(10 ** (-snr_db / 10))


class Accuracy:
    """The energy of the signal and of the error in each output, summed over samples."""

    def __init__(self) -> None:
        self._signal_energy_by_output: dict[str, float] = defaultdict(float)
        self._noise_energy_by_output: dict[str, float] = defaultdict(float)
        self._top1_row_count = self._top1_match_count = 0

    def add_outputs(self, expected_outputs: NamedValues, actual_outputs: NamedValues) -> None:
        for name, value in expected_outputs.items():
            signal_energy, noise_energy = _compute_energies(
                _flatten_value(value), _flatten_value(actual_outputs[name])
            )
            self._signal_energy_by_output[name] += signal_energy
            self._noise_energy_by_output[name] += noise_energy

    def add_top1_matches(self, expected_outputs: NamedValues, actual_outputs: NamedValues) -> None:
        """Count the rows of the first output whose expected and actual argmax are equal."""
        output_name, scores = next(iter(expected_outputs.items()), ("", None))
        if not (
            isinstance(scores, np.ndarray) and is_float(scores.dtype) and 1 <= scores.ndim <= 3
        ):
            return
        if scores.shape[-1] > 1 and scores.shape == actual_outputs[output_name].shape:
            is_match = scores.argmax(-1) == actual_outputs[output_name].argmax(-1)
            self._top1_row_count += is_match.size
            self._top1_match_count += int(is_match.sum())

    @property
    def noise_ratios(self) -> dict[str, float]:
        return {
            name: min(
                noise_energy / max(self._signal_energy_by_output[name], 1e-300), _MAX_NOISE_RATIO
            )
            for name, noise_energy in self._noise_energy_by_output.items()
        }

    @property
    def noise_ratio(self) -> float:
        """The maximum of `noise_ratios`."""
        return max(self.noise_ratios.values(), default=0.0)

    @property
    def top1_agreement(self) -> float | None:
        return self._top1_match_count / self._top1_row_count if self._top1_row_count else None


def has_measurable_output(sample: Sample) -> bool:
    """Return whether an output of `sample` has an element that is neither infinite nor NaN."""
    output_arrays = map(_flatten_value, sample.outputs.values())
    return any(
        np.isfinite(array).any() if is_float(array.dtype) else array.size for array in output_arrays
    )


def _flatten_value(value: Any) -> Array:
    """Return the elements of `value`, which is a tensor, a sequence, a map or None."""
    if isinstance(value, list | dict):
        elements = value.values() if isinstance(value, dict) else value
        return np.concatenate([_flatten_value(item) for item in elements] or [np.zeros(0)])
    return np.zeros(0) if value is None else np.ravel(value)


def _compute_energies(expected: Array, actual: Array) -> tuple[float, float]:
    """Return the signal and noise energies, or for integers the element and mismatch counts."""
    if expected.shape != actual.shape:  # a data-dependent size: missing elements count as errors
        element_count = max(expected.size, actual.size)
        expected, actual = (
            np.pad(array, (0, element_count - array.size)) for array in (expected, actual)
        )
    if not is_float(expected.dtype) and expected.dtype != "uint8":  # uint8 usually stores pixels
        return expected.size, float(np.count_nonzero(expected != actual))
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    with np.errstate(all="ignore"):
        if not (np.isfinite(expected.sum()) and expected.min(initial=0) > MASK_THRESHOLD):
            is_masked = (replace_masks(expected) != expected) & (actual <= MASK_THRESHOLD)
            is_equal = (actual == expected) | np.isnan(actual) & np.isnan(expected)
            is_compared = ~(is_masked | is_equal & ~np.isfinite(expected))
            expected, actual = expected[is_compared], actual[is_compared]
        errors = actual - expected
        signal_energy, noise_energy = float(expected @ expected), float(errors @ errors)
    return (
        (signal_energy, noise_energy)
        if math.isfinite(signal_energy + noise_energy)
        else (0.0, math.inf)
    )


def run_written_file(
    module: ModuleOp, format: str, samples: Iterable[Sample]
) -> Iterable[tuple[Sample, NamedValues]]:
    """Write `module` as `format`, and yield its outputs for `samples`, converting int8 ports."""
    function = get_main_function(module)
    parameters_by_input, parameters_by_output = (
        {port.name: parameters for port in ports if (parameters := get_port_parameters(port))}
        for ports in (get_inputs(function), get_outputs(function))
    )
    with open_runner(module, format) as runner:
        for sample in samples:
            inputs = dict(sample.inputs)
            for name, parameters in parameters_by_input.items():
                if inputs[name].dtype != "int8":
                    inputs[name] = parameters.quantize_array(inputs[name])
            outputs = runner.run_in_original_order(inputs)
            for name, parameters in parameters_by_output.items():
                if sample.outputs[name].dtype != "int8":
                    outputs[name] = parameters.dequantize_array(outputs[name])
            yield sample, outputs
