"""Distinguishes rounding ties from errors in a quantized model.

A value halfway between two integers may be rounded up or down by correct kernels. In a deep model,
one tie rounded differently changes the rounding of later values, until outputs differ by several
percent. An equally large tolerance would mask errors. A difference is accepted on two conditions:

- Without rounding, the original and the compiled IR match within the float tolerance.
- The difference is bounded by the error of the original IR when its ties are perturbed.
"""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from opt_tool.checking.comparison import describe_type_mismatch, find_differences, get_excess_errors
from opt_tool.checking.data import Sample
from opt_tool.checking.quantizers import (
    dither_dynamic_quantizers,
    jitter_quantizers,
    remove_rounding,
)
from opt_tool.checking.runners import ModelRunner, NamedValues, open_runner
from opt_tool.checking.tolerances import Tolerance, Tolerances, derive_tolerances
from opt_tool.dialects.core.diagnostics import OptToolError
from opt_tool.dialects.core.tensors import Array, is_float

_JITTER_CONFIGS = ((1e-5, 1e-5, 1), (-1e-5, -1e-5, 1), (-2.5e-4, 2.5e-4, 30))
"""(low, high, run count) of each relative perturbation.

If low == high, all ties are rounded in the same direction.
"""
_DITHERED_RUN_COUNT = 30
_TIE_NOISE_SAFETY_FACTOR = 2
_STATISTIC_NAMES = ("largest error", "mean error", "offset", "gain error")


class TieAnalysis:
    """Measures the error that rounding ties cause in `original_module`.

    Runners are created on first use and closed by `exit_stack`. `has_dynamic_range` is true if the
    runtime computes its own scales for dynamic quantization.
    """

    def __init__(
        self,
        original_module: ModuleOp,
        tolerances: Tolerances,
        exit_stack: ExitStack,
        *,
        has_dynamic_range: bool = False,
    ):
        self.has_dynamic_range = has_dynamic_range
        self.original_module = original_module
        self.tolerances = tolerances
        self.exit_stack = exit_stack
        self.runners_by_jitter_range: dict[tuple[float, float], ModelRunner] = {}
        self.sample: Sample | None = None
        self.tie_noise_measurements: Iterator[dict[str, Array]] = iter(())
        self.bounds_by_output: dict[str, Array] = {}
        """The bounds on each output's error statistics, from the completed runs on `sample`."""

    def filter_mismatches(
        self,
        sample: Sample,
        actual_outputs: NamedValues,
        compiled_module: ModuleOp,
        mismatches: dict[str, str],
    ) -> dict[str, str]:
        """Return the `mismatches` of `compiled_module` on `sample` that ties do not explain."""
        candidate_names = [
            name
            for name in mismatches
            if self.tolerances[name].is_quantized
            and not self.tolerances[name].is_explicit
            and _are_outputs_comparable(sample.outputs[name], actual_outputs.get(name))
        ]
        if not candidate_names:
            return mismatches
        reasons_by_output = self._compare_without_rounding(
            sample.inputs, compiled_module, candidate_names
        )
        remaining_names = [name for name in candidate_names if name not in reasons_by_output]
        reasons_by_output |= self._compare_with_tie_noise(sample, actual_outputs, remaining_names)
        return {
            name: description + reasons_by_output.get(name, "")
            for name, description in mismatches.items()
            if name in reasons_by_output or name not in candidate_names
        }

    def _compare_without_rounding(
        self, inputs: NamedValues, compiled_module: ModuleOp, output_names: list[str]
    ) -> dict[str, str]:
        if (unrounded_original := remove_rounding(self.original_module)) is None:
            return {}
        if (unrounded_compiled := remove_rounding(compiled_module)) is None:
            return {}
        expected_outputs, actual_outputs = (
            _compute_float_outputs(unrounded_original, inputs),
            _compute_float_outputs(unrounded_compiled, inputs),
        )
        common_outputs = {
            name: expected_outputs[name]
            for name in output_names
            if name in expected_outputs and name in actual_outputs
        }
        mismatches = find_differences(
            common_outputs, actual_outputs, derive_tolerances(unrounded_original)
        )
        return {
            name: f", and without rounding it {description}"
            for name, description in mismatches.items()
        }

    def _compare_with_tie_noise(
        self, sample: Sample, actual_outputs: NamedValues, output_names: list[str]
    ) -> dict[str, str]:
        errors_by_output = {
            name: _measure_error(sample.outputs[name], actual_outputs[name], self.tolerances[name])
            for name in output_names
        }
        if sample is not self.sample:
            self.sample, self.tie_noise_measurements = (
                sample,
                self._measure_tie_noise(sample.inputs),
            )
            self.bounds_by_output = {
                name: np.zeros(len(_STATISTIC_NAMES)) for name in sample.outputs
            }
        while exceeding_names := [
            name
            for name in output_names
            if not all(errors_by_output[name] <= self.bounds_by_output[name])
        ]:
            if (noise_by_output := next(self.tie_noise_measurements, None)) is None:
                break
            for name, noise_statistics in noise_by_output.items():
                if np.isfinite(noise_statistics).all():
                    self.bounds_by_output[name] = np.maximum(
                        self.bounds_by_output[name], _TIE_NOISE_SAFETY_FACTOR * noise_statistics
                    )
        reasons_by_output = {}
        for name in exceeding_names:
            statistic_index = int(np.argmin(errors_by_output[name] <= self.bounds_by_output[name]))
            reasons_by_output[name] = (
                f", and its {_STATISTIC_NAMES[statistic_index]}"
                f" is {errors_by_output[name][statistic_index]:.3g}"
                f" where rounding ties explain {self.bounds_by_output[name][statistic_index]:.3g}"
            )
        return reasons_by_output

    def _measure_tie_noise(self, inputs: NamedValues) -> Iterator[dict[str, Array]]:
        """Yield the error statistics by output for each run on `inputs` with perturbed ties."""
        with suppress(OptToolError):  # with no measurement, no difference is attributed to ties
            # The baseline is the imported IR, so that an importer error does not count as noise.
            baseline_outputs = self._get_jittered_runner(0, 0).run_in_original_order(inputs)
            for runner in self._iterate_runners():
                yield {
                    name: _measure_error(baseline_outputs[name], output, self.tolerances[name])
                    for name, output in runner.run_in_original_order(inputs).items()
                    if _are_outputs_comparable(baseline_outputs[name], output)
                }

    def _iterate_runners(self) -> Iterator[ModelRunner]:
        """Yield a runner of a perturbed variant of `original_module`, once per run."""
        if self._dithered_runner is not None:
            yield from repeat(self._dithered_runner, _DITHERED_RUN_COUNT)
        for low, high, run_count in _JITTER_CONFIGS:
            yield from repeat(self._get_jittered_runner(low, high), run_count)

    @cached_property
    def _dithered_runner(self) -> ModelRunner | None:
        dithered_module = (
            dither_dynamic_quantizers(self.original_module) if self.has_dynamic_range else None
        )
        return (
            None
            if dithered_module is None
            else self.exit_stack.enter_context(open_runner(dithered_module))
        )

    def _get_jittered_runner(self, low: float, high: float) -> ModelRunner:
        if (low, high) not in self.runners_by_jitter_range:
            jittered_module = jitter_quantizers(self.original_module, low, high)
            self.runners_by_jitter_range[low, high] = self.exit_stack.enter_context(
                open_runner(jittered_module)
            )
        return self.runners_by_jitter_range[low, high]


def _are_outputs_comparable(expected: Any, actual: Any) -> bool:
    return (
        isinstance(expected, np.ndarray)
        and isinstance(actual, np.ndarray)
        and (expected.dtype.kind in "biu" or is_float(expected.dtype))
        and not describe_type_mismatch(expected, actual)
    )


def _compute_float_outputs(module: ModuleOp, inputs: NamedValues) -> dict[str, Array]:
    """Return the float outputs of `module` on `inputs`, or an empty dict if inference fails."""
    try:
        with open_runner(module) as runner:
            outputs = runner.run_in_original_order(inputs)
    except OptToolError:
        return {}
    return {
        name: value
        for name, value in outputs.items()
        if isinstance(value, np.ndarray) and is_float(value.dtype)
    }


def _measure_error(expected: Array, actual: Array, tolerance: Tolerance) -> Array:
    """Return the statistics of `actual - expected`, in the order of `_STATISTIC_NAMES`.

    Zero-mean noise cancels in the offset and the gain error; systematic errors do not.
    """
    if not is_float(expected.dtype):
        tolerance = Tolerance()
    excess_errors = get_excess_errors(expected, actual, tolerance).ravel()
    if not excess_errors.size:
        return np.zeros(len(_STATISTIC_NAMES))
    centered_values = np.nan_to_num(expected.astype(np.float64).ravel(), posinf=0, neginf=0)
    centered_values -= centered_values.mean()
    with np.errstate(all="ignore"):
        gain_error = excess_errors @ centered_values / (centered_values @ centered_values or 1)
        return np.array(
            [
                abs(excess_errors).max(),
                abs(excess_errors).mean(),
                abs(excess_errors.mean()),
                abs(gain_error),
            ]
        )
