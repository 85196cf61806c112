"""Computes activation ranges and rounded weights in one pass over the calibration samples."""

from dataclasses import dataclass, field

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from opt_tool.checking.data import Sample
from opt_tool.checking.runners import RunError
from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.indexing import GatherLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.linear import DenseLayer
from opt_tool.dialects.barracuda.spatial import ConvLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.tensors import Array
from opt_tool.quantization import selections
from opt_tool.quantization.candidates import Candidates
from opt_tool.quantization.instrumentation import open_recorder
from opt_tool.quantization.progress import ProgressFactory
from opt_tool.quantization.samples import Calibration, open_samples
from opt_tool.quantization.statistics import (
    Histogram,
    MomentAccumulator,
    get_observable_interval,
    select_mask_margin,
)
from opt_tool.transforms.quantization import layers
from opt_tool.transforms.quantization.layers import Precision, WeightGroup
from opt_tool.transforms.quantization.parameters import Interval, WeightFormat
from opt_tool.transforms.quantization.rounding import QuantizedWeights, round_weights
from opt_tool.transforms.quantization.smoothing import select_input_factors

_MAX_HELD_OUT_SAMPLE_COUNT = 32
_MAX_PROBE_SAMPLE_COUNT = 8
_MAX_FITTED_SAMPLE_COUNT = 20
_MIN_SMOOTHING_ROW_COUNT = 96
"""Smoothing requires at least this many output features and sampled input rows."""


@dataclass
class CalibrationResult:
    has_fixed_selections: bool = False
    """Whether the samples have the extra inputs and outputs that `selections` describes."""
    held_out_samples: list[Sample] = field(default_factory=list)
    """Every fourth sample, up to `_MAX_HELD_OUT_SAMPLE_COUNT`. Used only to measure accuracy."""
    probe_samples: list[Sample] = field(default_factory=list)
    """Every eighth sample, up to `_MAX_PROBE_SAMPLE_COUNT`. Not used for weight rounding."""
    fitted_samples: list[Sample] = field(default_factory=list)
    """The first `_MAX_FITTED_SAMPLE_COUNT` samples that are used for weight rounding."""
    sample_count: int = 0
    element_counts: dict[SSAValue, int] = field(default_factory=dict)
    """The element count of each recorded value in the last sample."""
    ranges: dict[SSAValue, Interval] = field(default_factory=dict)
    weights: dict[tuple[WeightGroup, WeightFormat], QuantizedWeights] = field(default_factory=dict)

    @property
    def tuning_samples(self) -> list[Sample]:
        return self.probe_samples + self.fitted_samples


def calibrate_model(
    module: ModuleOp,
    candidates: Candidates,
    calibration: Calibration | None,
    create_progress: ProgressFactory,
) -> CalibrationResult:
    result = CalibrationResult()
    accumulators_by_group: dict[WeightGroup, MomentAccumulator] = {}
    if calibration is not None:
        accumulators_by_group = _record_samples(
            module, candidates, calibration, create_progress, result
        )
    formats_by_group = candidates.get_weight_formats()
    with create_progress("rounding weights", len(formats_by_group)) as progress_bar:
        for weight_group, weight_formats in formats_by_group.items():
            accumulator = accumulators_by_group.pop(weight_group, None)
            input_moments = accumulator.compute_moments() if accumulator else None
            bit_width = min(weight_format.bit_width for weight_format in weight_formats)
            input_factors = _select_input_factors(weight_group, bit_width, candidates, accumulator)
            for weight_format in weight_formats:
                result.weights[weight_group, weight_format] = round_weights(
                    weight_group.matrix, weight_format, input_moments, input_factors
                )
            progress_bar.update()
    return result


def _select_input_factors(
    weight_group: WeightGroup,
    bit_width: int,
    candidates: Candidates,
    accumulator: MomentAccumulator | None,
) -> Array | None:
    """Return the smoothing factors, or None unless `weight_group` is one non-static dense layer."""
    input_rows = accumulator.retained_rows if accumulator else None
    if (
        input_rows is None
        or min(len(input_rows), len(weight_group.matrix)) < _MIN_SMOOTHING_ROW_COUNT
    ):
        return None
    if (
        len(weight_group.layers) > 1
        or Precision.STATIC in candidates.precisions[weight_group.layers[0]]
    ):
        return None
    return select_input_factors(weight_group.matrix, input_rows, bit_width)


def _find_compensated_layer(weight_group: WeightGroup) -> Layer | None:
    """Return the layer of `weight_group` whose input statistics determine the weight rounding.

    No other layer may multiply by the weights, but an embedding lookup may share them.
    """
    match [layer for layer in weight_group.layers if not isinstance(layer, GatherLayer)]:
        case [DenseLayer() | ConvLayer() as layer] if layers.get_activation_operands(layer):
            has_constant_bias = layer.bias is None or get_constant(layer.bias) is not None
            has_row_scales = len(weight_group.matrix) == layers.get_weight_row_count(layer)
            return layer if has_constant_bias and has_row_scales else None
    return None


def _record_samples(
    module: ModuleOp,
    candidates: Candidates,
    calibration: Calibration,
    create_progress: ProgressFactory,
    result: CalibrationResult,
) -> dict[WeightGroup, MomentAccumulator]:
    """Store the samples and the ranges in `result`, and return the input statistics by group."""
    function = signature.get_main_function(module)
    result.has_fixed_selections = selections.has_selected_outputs(function)
    histograms_by_value = {
        value: Histogram(select_mask_margin(value)) for value in candidates.get_static_values()
    }
    accumulators_by_group = {
        weight_group: MomentAccumulator(layer)
        for weight_group in candidates.get_weight_formats()
        if (layer := _find_compensated_layer(weight_group)) and layer.parent is function.body.block
    }
    layer_inputs = (accumulator.layer.input for accumulator in accumulators_by_group.values())
    recorded_values = list(dict.fromkeys([*histograms_by_value, *layer_inputs]))
    with (
        open_samples(calibration, signature.get_inputs(function)) as sample_stream,
        open_recorder(
            module, recorded_values, has_selection_outputs=result.has_fixed_selections
        ) as recorder,
        create_progress("calibrating", sample_stream.sample_count) as progress_bar,
    ):
        for sample_index, inputs in enumerate(sample_stream.samples):
            try:
                outputs, activations_by_value = recorder.record_values(inputs)
            except RunError as error:
                raise InputError(
                    f"the model fails on calibration sample {sample_index}: {error}"
                ) from None
            sample, result.sample_count = (
                selections.create_sample(inputs, outputs),
                sample_index + 1,
            )
            result.element_counts = {
                value: array.size for value, array in activations_by_value.items()
            }
            progress_bar.update()
            if sample_index % 4 == 3 and len(result.held_out_samples) < _MAX_HELD_OUT_SAMPLE_COUNT:
                result.held_out_samples.append(sample)
                continue
            for value, histogram in histograms_by_value.items():
                histogram.add_array(activations_by_value[value])
            if sample_index % 8 == 1 and len(result.probe_samples) < _MAX_PROBE_SAMPLE_COUNT:
                result.probe_samples.append(sample)
                continue
            for accumulator in accumulators_by_group.values():
                accumulator.add_array(activations_by_value[accumulator.layer.input])
            if len(result.fitted_samples) < _MAX_FITTED_SAMPLE_COUNT:
                result.fitted_samples.append(sample)
    for value, histogram in histograms_by_value.items():
        result.ranges[value] = histogram.select_range(get_observable_interval(value))
    return accumulators_by_group
