"""Measures the noise that each source of rounding error causes in the model's outputs.

A probe runs the float model with the errors of some sources injected. Sources are first probed in
groups. Groups are split, in descending order of noise ratio, up to `_MAX_TOTAL_PROBE_COST`. Output
noise energies of separate sources are assumed additive. `search_assignment` corrects the predicted
sum by measuring written files.
"""

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, count
from math import ceil, prod
from typing import NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from opt_tool.checking.data import Sample
from opt_tool.checking.runners import RunError
from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.slots import C, N, make_slot_shape
from opt_tool.dialects.barracuda.spatial import ConvLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import Array
from opt_tool.quantization import selections
from opt_tool.quantization.accuracy import Accuracy
from opt_tool.quantization.calibration import CalibrationResult
from opt_tool.quantization.candidates import Candidates
from opt_tool.quantization.instrumentation import (
    InjectionPoint,
    Injector,
    open_injector,
    open_recorder,
)
from opt_tool.quantization.progress import ProgressFactory
from opt_tool.transforms.quantization import layers
from opt_tool.transforms.quantization.layers import Precision, WeightGroup
from opt_tool.transforms.quantization.parameters import ActivationParameters, Interval, WeightFormat
from opt_tool.transforms.quantization.rounding import QuantizedWeights
from opt_tool.transforms.quantization.weights import get_corrected_bias

_MAX_TOTAL_PROBE_COST = 7e11
"""The total cost limit for all probes, in the units of the cost model."""
_RUN_OVERHEAD_COST = 2e8
_MIN_PROBE_COUNT = 24
_MAX_SAMPLES_PER_PROBE = 8
_BRANCHING_FACTOR = 6
_NEGLIGIBLE_NOISE_FRACTION = 0.02
"""A group whose noise is below this fraction of the allowed noise is not split."""

type _Activations = Mapping[SSAValue, Array]


@dataclass
class Sensitivities:
    """Ratios of noise energy to signal energy in the output with the lowest SNR."""

    noise_by_weight_format: dict[tuple[WeightGroup, WeightFormat], float] = field(
        default_factory=dict
    )
    noise_by_dynamic_layer: dict[Layer, float] = field(default_factory=dict)
    noise_by_static_value: dict[SSAValue, float] = field(default_factory=dict)

    def get_activation_noise(self, layer: Layer, precision: Precision) -> float:
        """Return the noise of rounding a dynamic layer's input, or a static layer's result."""
        if precision in layers.DYNAMIC_RANGE_PRECISIONS:
            return self.noise_by_dynamic_layer.get(layer, 0)
        is_scale_preserved = layer.kind in layers.SCALE_PRESERVING_KINDS
        if precision != Precision.STATIC or is_scale_preserved or layers.get_clamping_user(layer):
            return 0
        return self.noise_by_static_value.get(layer.result, 0)


class _ErrorSource(NamedTuple):
    compute_injected_arrays: Callable[[_Activations], dict[int, Array]]
    """Returns the arrays to inject, keyed by the index of the injection point."""
    store_noise: Callable[[float], None]
    relative_error: float
    """The noise ratio of the rounded tensor, used to distribute a group's noise to its sources."""


def measure_sensitivities(
    module: ModuleOp,
    candidates: Candidates,
    calibration: CalibrationResult,
    model_cost: float,
    max_noise_ratio: float,
    create_progress: ProgressFactory,
) -> Sensitivities:
    entry_block = signature.get_main_function(module).body.block
    dynamic_layers = candidates.get_layers(Precision.DYNAMIC)
    recorded_layers = [
        layer
        for layer in dynamic_layers
        if layer.parent is entry_block and layers.get_activation_operands(layer)
    ]
    max_run_count = _MAX_TOTAL_PROBE_COST / (model_cost + _RUN_OVERHEAD_COST)
    formats_by_group = candidates.get_weight_formats()
    source_count = len(formats_by_group) + len(recorded_layers) + len(calibration.ranges)
    sample_count = min(max(int(max_run_count / max(source_count, 1)), 1), _MAX_SAMPLES_PER_PROBE)
    samples = calibration.tuning_samples[:sample_count]
    recorded_values = dict.fromkeys(
        [*calibration.ranges, *(layer.input for layer in recorded_layers)]
    )
    with open_recorder(module, list(recorded_values)) as recorder:
        activations = [
            recorder.record_values(selections.get_model_inputs(sample))[1] for sample in samples
        ]
    source_builder = _ErrorSourceBuilder(activations[0])
    source_lists = [
        [
            source_builder.add_static_value(value, interval)
            for value, interval in calibration.ranges.items()
        ],
        [
            source_builder.add_dynamic_input(
                layer, calibration.weights[candidates.weight_groups[layer], WeightFormat.INT8]
            )
            for layer in recorded_layers
        ],
        [
            error_source
            for weight_group, weight_formats in formats_by_group.items()
            for error_source in source_builder.add_weight_formats(
                weight_group,
                {
                    weight_format: calibration.weights[weight_group, weight_format]
                    for weight_format in weight_formats
                },
            )
        ],
    ]
    max_probe_count = max(int(max_run_count / len(samples)), _MIN_PROBE_COUNT)
    with (
        open_injector(
            module,
            source_builder.injection_points,
            has_fixed_selections=calibration.has_fixed_selections,
        ) as injector,
        create_progress(
            "probing layers", min(max_probe_count, sum(map(len, source_lists)))
        ) as progress_bar,
    ):
        run_probe = partial(_run_probe, injector, samples, activations)
        for _ in _run_grouped_probes(source_lists, run_probe, max_probe_count, max_noise_ratio):
            progress_bar.update()
    sensitivities = source_builder.sensitivities
    for layer in dynamic_layers:  # an unrecorded input defaults to the noise of the weights
        sensitivities.noise_by_dynamic_layer.setdefault(
            layer,
            sensitivities.noise_by_weight_format[
                candidates.weight_groups[layer], WeightFormat.INT8
            ],
        )
    return sensitivities


def _run_probe(
    injector: Injector,
    samples: Sequence[Sample],
    activations: Sequence[_Activations],
    error_sources: Sequence[_ErrorSource],
) -> float:
    accuracy = Accuracy()
    for sample, sample_activations in zip(samples, activations):
        injected_arrays = {
            point_index: array
            for error_source in error_sources
            for point_index, array in error_source.compute_injected_arrays(
                sample_activations
            ).items()
        }
        try:
            accuracy.add_outputs(
                sample.outputs, injector.run_with_errors(sample.inputs, injected_arrays)
            )
        except RunError:  # the errors changed a data-dependent shape
            return 1.0
    return accuracy.noise_ratio


def _run_grouped_probes(
    source_lists: Sequence[Sequence[_ErrorSource]],
    run_probe: Callable[[Sequence[_ErrorSource]], float],
    max_probe_count: int,
    max_noise_ratio: float,
) -> Iterator[None]:
    """Store the noise of every source, and yield after each probe."""
    splittable_groups: list[tuple[float, int, Sequence[_ErrorSource]]] = []
    probe_indices = count(1)
    is_exhaustive = sum(map(len, source_lists)) <= max_probe_count
    source_groups = [
        source_group
        for error_sources in filter(None, source_lists)
        for source_group in (
            batched(error_sources, 1, strict=True)
            if is_exhaustive
            else _split_source_group(error_sources)
        )
    ]
    while source_groups:
        for source_group in source_groups:
            noise_ratio, probe_index = run_probe(source_group), next(probe_indices)
            total_relative_error = sum(error_source.relative_error for error_source in source_group)
            for error_source in source_group:
                error_source.store_noise(
                    noise_ratio * error_source.relative_error / total_relative_error
                )
            if len(source_group) > 1 and noise_ratio > max_noise_ratio * _NEGLIGIBLE_NOISE_FRACTION:
                heapq.heappush(splittable_groups, (-noise_ratio, probe_index, source_group))
            yield
        should_split = splittable_groups and probe_index < max_probe_count
        source_groups = (
            _split_source_group(heapq.heappop(splittable_groups)[2]) if should_split else []
        )


def _split_source_group(error_sources: Sequence[_ErrorSource]) -> list[tuple[_ErrorSource, ...]]:
    return list(batched(error_sources, ceil(len(error_sources) / _BRANCHING_FACTOR), strict=False))


def compute_relative_error(array: Array, errors: Array) -> float:
    """Return the energy of `errors` over that of `array`, clipped to be positive and finite."""
    with np.errstate(all="ignore"):
        energy_ratio = np.vdot(errors, errors) / np.vdot(array, array)
    return float(np.clip(np.nan_to_num(energy_ratio), 1e-20, 1))


def _compute_result_error_energy(
    matrix: Array, weights: QuantizedWeights, input_rows: Array
) -> float:
    """Return the error energy of `input_rows @ matrix.T` with `weights`, as a positive number."""
    with np.errstate(all="ignore"):
        errors = input_rows @ (weights.dequantize_matrix() - matrix).T
        errors += 0 if weights.bias_correction is None else weights.bias_correction
        return float(np.clip(np.nan_to_num(np.vdot(errors, errors)), 1e-30, 1e30))


def _compute_finite_errors(rounded_array: Array, array: Array) -> Array:
    """Return `rounded_array - array`, with non-finite differences replaced by 0."""
    with np.errstate(all="ignore"):
        errors = rounded_array - array
        is_finite = np.isfinite(errors.sum())
    return np.asarray(errors if is_finite else np.where(np.isfinite(errors), errors, 0))


def _round_rows_to_int8(array: Array, row_size: int) -> Array:
    """Round each run of `row_size` elements to 8 bits, with its own asymmetric range."""
    if not array.size:
        return array
    rows = array.reshape(-1, row_size)
    with np.errstate(all="ignore"):
        range_widths = rows.max(1, keepdims=True, initial=0) - rows.min(1, keepdims=True, initial=0)
        scales = np.maximum(range_widths / 255, np.finfo(np.float32).tiny)
        return np.asarray(np.rint(rows / scales) * scales).reshape(array.shape)


class _ErrorSourceBuilder:
    """Creates the error sources, and their injection points."""

    def __init__(self, first_activations: _Activations):
        self.injection_points: list[InjectionPoint] = []
        self.sensitivities = Sensitivities()
        self._activations = first_activations
        self._constant_point_indices: dict[tuple[SSAValue, Layer | None], int] = {}

    def add_static_value(self, value: SSAValue, interval: Interval) -> _ErrorSource:
        producer_kind = value.owner.kind if isinstance(value.owner, Layer) else ""
        calibrated_parameters = ActivationParameters.create_for_interval(*interval)
        parameters = layers.FIXED_RESULT_PARAMETERS.get(producer_kind, calibrated_parameters)
        store_noise = partial(self.sensitivities.noise_by_static_value.__setitem__, value)
        return self._add_activation(InjectionPoint(value), parameters.round_array, store_noise)

    def add_dynamic_input(self, layer: Layer, weights: QuantizedWeights) -> _ErrorSource:
        has_range_per_image = isinstance(layer, ConvLayer) and not layers.is_pointwise_conv(layer)
        first_slot = N + 1 if has_range_per_image else C
        input_factors = np.float32(1) if weights.input_factors is None else weights.input_factors
        return self._add_activation(
            InjectionPoint(layer.input, layer),
            lambda array: (
                _round_rows_to_int8(array * input_factors, prod(array.shape[first_slot:]))
                / input_factors
            ),
            partial(self.sensitivities.noise_by_dynamic_layer.__setitem__, layer),
        )

    def _add_activation(
        self,
        injection_point: InjectionPoint,
        round_array: Callable[[Array], Array],
        store_noise: Callable[[float], None],
    ) -> _ErrorSource:
        point_index = len(self.injection_points)
        self.injection_points.append(injection_point)

        def compute_injected_arrays(activations: _Activations) -> dict[int, Array]:
            array = activations[injection_point.value]
            return {point_index: _compute_finite_errors(round_array(array), array)}

        rounding_errors = compute_injected_arrays(self._activations)[point_index]
        relative_error = compute_relative_error(
            self._activations[injection_point.value], rounding_errors
        )
        return _ErrorSource(compute_injected_arrays, store_noise, relative_error)

    def add_weight_formats(
        self, weight_group: WeightGroup, weights_by_format: Mapping[WeightFormat, QuantizedWeights]
    ) -> list[_ErrorSource]:
        """Return the error sources for the formats of `weight_group`.

        For a single layer with int4 formats, only `INT4_BLOCKWISE` is probed. The noise of each
        other format is scaled by its error in the layer's result.
        """
        probed_weights = weights_by_format.get(WeightFormat.INT4_BLOCKWISE)
        input_array = self._activations.get(weight_group.layers[0].input)
        if probed_weights is None or input_array is None or len(weight_group.layers) > 1:
            return [
                self._add_weights(weight_group, weights, {weight_format: 1})
                for weight_format, weights in weights_by_format.items()
            ]
        input_rows = np.nan_to_num(input_array.reshape(-1, weight_group.matrix.shape[1]))
        error_energies_by_format = {
            weight_format: _compute_result_error_energy(weight_group.matrix, weights, input_rows)
            for weight_format, weights in weights_by_format.items()
        }
        noise_factors_by_format = {
            weight_format: error_energy / error_energies_by_format[WeightFormat.INT4_BLOCKWISE]
            for weight_format, error_energy in error_energies_by_format.items()
        }
        return [self._add_weights(weight_group, probed_weights, noise_factors_by_format)]

    def _add_weights(
        self,
        weight_group: WeightGroup,
        weights: QuantizedWeights,
        noise_factors_by_format: Mapping[WeightFormat, float],
    ) -> _ErrorSource:
        """Return the error source of `weights`. Scale its noise by `noise_factors_by_format`."""

        def store_noise(noise_ratio: float) -> None:
            for weight_format, noise_factor in noise_factors_by_format.items():
                self.sensitivities.noise_by_weight_format[weight_group, weight_format] = (
                    noise_ratio * noise_factor
                )

        dequantized_matrix = weights.dequantize_matrix()
        injected_arrays: dict[int, Array] = {}
        for layer in weight_group.layers:
            self._replace_constant(
                layers.get_weight_constant(layer), None, dequantized_matrix, injected_arrays
            )
            bias = None if weights.bias_correction is None else get_corrected_bias(layer, weights)
            if bias is not None and layers.get_bias(layer) is None:  # add `bias` to the result
                injected_arrays[len(self.injection_points)] = bias.reshape(
                    make_slot_shape([-1], (C,))
                )
                self.injection_points.append(InjectionPoint(layer.result))
            else:
                self._replace_constant(layers.get_bias(layer), layer, bias, injected_arrays)
        return _ErrorSource(
            lambda _: injected_arrays,
            store_noise,
            compute_relative_error(weight_group.matrix, dequantized_matrix - weight_group.matrix),
        )

    def _replace_constant(
        self,
        value: SSAValue | None,
        user: Layer | None,
        replacement_array: Array | None,
        injected_arrays: dict[int, Array],
    ) -> None:
        if (
            value is None
            or replacement_array is None
            or (original_array := get_constant(value)) is None
        ):
            return
        if (value, user) not in self._constant_point_indices:
            self._constant_point_indices[value, user] = len(self.injection_points)
            self.injection_points.append(InjectionPoint(value, user, original_array))
        injected_arrays[self._constant_point_indices[value, user]] = replacement_array.reshape(
            original_array.shape
        )
