"""Selects the precision of each layer of a lowered module, and measures the resulting accuracy."""

import math
from collections.abc import Sequence
from importlib.util import find_spec

from xdsl.dialects.builtin import ModuleOp

from opt_tool.checking.data import Sample
from opt_tool.dialects import signature
from opt_tool.dialects.core.diagnostics import CheckError, InputError
from opt_tool.pass_manager import run_passes
from opt_tool.quantization import selections
from opt_tool.quantization.accuracy import (
    Accuracy,
    convert_db_to_noise_ratio,
    convert_noise_ratio_to_db,
    has_measurable_output,
    run_written_file,
)
from opt_tool.quantization.assignment import AssignmentProgram
from opt_tool.quantization.calibration import calibrate_model
from opt_tool.quantization.candidates import Assignment, Candidates, find_candidates
from opt_tool.quantization.cost_model import AVX2_COSTS, CostModel
from opt_tool.quantization.integer_only import require_integer_kernels, require_static_layers
from opt_tool.quantization.layer_report import describe_float16_layers, describe_layers
from opt_tool.quantization.options import QuantizationOptions
from opt_tool.quantization.progress import ProgressFactory
from opt_tool.quantization.search import Trial, search_assignment
from opt_tool.quantization.sensitivity import measure_sensitivities
from opt_tool.quantization.stage import QuantizationStage
from opt_tool.quantization.summary import Summary
from opt_tool.transforms.quantization.layers import Precision
from opt_tool.transforms.quantization.plan import QuantizationPlan, list_values

_MAX_TUNING_COST = 6e10
"""The cost limit for the tuning samples of one trial, in the units of the cost model."""
_RUNTIME_NAMES_BY_FORMAT = {"tflite": "LiteRT", "onnx": "ONNX Runtime"}
_REPORTED_LAYER_COUNT = 3


def _select_runtime_format(output_format: str) -> str:
    """Return the format used to measure accuracy: for `mlir`, tflite if LiteRT is installed."""
    has_litert = find_spec("ai_edge_litert") is not None
    return (
        "tflite"
        if output_format == "tflite" or (output_format == "mlir" and has_litert)
        else "onnx"
    )


class Quantizer:
    """Selects precisions for `module`, the result of `prepare-quantization`, without editing it."""

    def __init__(
        self, module: ModuleOp, options: QuantizationOptions, create_progress: ProgressFactory
    ):
        self._module, self._options, self._create_progress = module, options, create_progress
        self._function = signature.get_main_function(module)
        self._runtime_format = _select_runtime_format(options.format)
        self._max_noise_ratio = convert_db_to_noise_ratio(options.min_snr_db)
        has_samples = options.calibration is not None
        self._candidates = (
            Candidates({}, {})
            if options.mode == "fp16"
            else find_candidates(self._function, options.mode, has_samples=has_samples)
        )
        if options.mode == "int8-full":
            require_static_layers(self._function, self._candidates)
        self._calibration = calibrate_model(
            module, self._candidates, options.calibration, create_progress
        )
        held_out_samples = self._calibration.held_out_samples
        if held_out_samples and not any(map(has_measurable_output, held_out_samples)):
            raise InputError(
                "accuracy cannot be measured: every output of the float model is empty, infinite"
                f" or NaN on the {len(held_out_samples)} held-out calibration samples"
            )
        cost_model = CostModel(AVX2_COSTS, self._calibration.element_counts)
        self._float_cost = cost_model.estimate_function_cost(self._function)

    def create_stage(self) -> QuantizationStage:
        """Return the quantization stage.

        Raise a CheckError if the held-out SNR is below `min_snr_db`.
        """
        options, held_out_samples = self._options, self._calibration.held_out_samples
        if options.mode == "fp16":
            plan, layer_rows = None, describe_float16_layers(self._function)
            accuracy = self._measure_plan(None, held_out_samples)[0] if held_out_samples else None
        else:
            assignment, accuracy, layer_rows = self._select_assignment()
            plan = self._create_plan(assignment)
        summary: Summary = {"mode": options.mode, "min_snr_db": options.min_snr_db}
        if accuracy is not None:
            self._require_accuracy(accuracy, layer_rows)
            summary |= {
                "snr_db": convert_noise_ratio_to_db(accuracy.noise_ratio),
                "outputs": [
                    {"name": name, "snr_db": convert_noise_ratio_to_db(noise_ratio)}
                    for name, noise_ratio in accuracy.noise_ratios.items()
                ],
                "sample_count": self._calibration.sample_count,
                "held_out_count": len(held_out_samples),
                "runtime": _RUNTIME_NAMES_BY_FORMAT[self._runtime_format],
            }
            if self._calibration.has_fixed_selections:
                summary["row_agreement"] = self._measure_row_agreement(plan)
            else:
                summary["top1_agreement"] = accuracy.top1_agreement
        held_out_inputs = [selections.get_model_inputs(sample) for sample in held_out_samples]
        return QuantizationStage(plan, summary | {"layers": layer_rows}, held_out_inputs)

    def _select_assignment(self) -> tuple[Assignment, Accuracy | None, list[Summary]]:
        candidates, calibration = self._candidates, self._calibration
        sensitivities, accuracy = None, None
        if calibration.held_out_samples and candidates.precisions:
            sensitivities = measure_sensitivities(
                self._module,
                candidates,
                calibration,
                self._float_cost,
                self._max_noise_ratio,
                self._create_progress,
            )
        if self._options.mode == "int8-full" or not candidates.precisions:
            assignment = unconstrained_assignment = dict.fromkeys(
                candidates.precisions, Precision.STATIC
            )
        else:
            assignment_program = AssignmentProgram(
                self._function,
                self._options.mode,
                candidates,
                calibration.element_counts,
                sensitivities,
            )
            assignment = unconstrained_assignment = assignment_program.select_assignment(math.inf)[
                0
            ]
            if sensitivities is not None:
                assignment, accuracy, _ = search_assignment(
                    assignment_program,
                    self._max_noise_ratio,
                    self._measure_assignment,
                    self._create_progress,
                )
        if accuracy is None and calibration.held_out_samples:
            plan = self._create_plan(assignment)
            accuracy = self._measure_plan(plan, calibration.held_out_samples)[0]
        layer_rows = describe_layers(
            self._function,
            candidates,
            calibration,
            sensitivities,
            assignment,
            unconstrained_assignment,
        )
        return assignment, accuracy, layer_rows

    def _create_plan(self, assignment: Assignment) -> QuantizationPlan:
        indices_by_value = {value: index for index, value in enumerate(list_values(self._function))}
        precisions_by_index, weights_by_index = {}, {}
        for layer, precision in assignment.items():
            if precision == Precision.FLOAT:
                continue
            precisions_by_index[indices_by_value[layer.result]] = precision
            if weight_group := self._candidates.weight_groups.get(layer):
                first_result_index = indices_by_value[weight_group.layers[0].result]
                weights_by_index[first_result_index] = self._calibration.weights[
                    weight_group, precision.weight_format
                ]
        ranges_by_index = {
            indices_by_value[value]: interval
            for value, interval in self._calibration.ranges.items()
        }
        return QuantizationPlan(
            precisions_by_index, ranges_by_index, weights_by_index, self._options.int8_io
        )

    def _apply_plan_to_clone(self, plan: QuantizationPlan | None) -> ModuleOp:
        module = self._module.clone()
        run_passes([QuantizationStage(plan)], module)
        return module

    def _measure_assignment(self, assignment: Assignment) -> Trial:
        tuning_sample_count = max(int(_MAX_TUNING_COST / self._float_cost), 2)
        accuracies = self._measure_plan(
            self._create_plan(assignment),
            self._calibration.held_out_samples,
            self._calibration.tuning_samples[:tuning_sample_count],
        )
        return Trial(assignment, *accuracies)

    def _measure_plan(
        self, plan: QuantizationPlan | None, *sample_sets: Sequence[Sample]
    ) -> list[Accuracy]:
        """Write the file for `plan`, and return its accuracy on each of `sample_sets`."""
        module = self._apply_plan_to_clone(plan)
        if self._calibration.has_fixed_selections:
            selections.convert_selections_to_inputs(signature.get_main_function(module))
        accuracies = [Accuracy() for _ in sample_sets]
        accuracy_per_sample = [
            accuracy for accuracy, samples in zip(accuracies, sample_sets) for _ in samples
        ]
        all_samples = [sample for samples in sample_sets for sample in samples]
        for (sample, outputs), accuracy in zip(
            run_written_file(module, self._runtime_format, all_samples), accuracy_per_sample
        ):
            accuracy.add_outputs(sample.outputs, outputs)
            accuracy.add_top1_matches(sample.outputs, outputs)
        if self._options.mode == "int8-full" and self._runtime_format == "tflite":
            require_integer_kernels(module)
        return accuracies

    def _measure_row_agreement(self, plan: QuantizationPlan | None) -> float:
        """Return the held-out row agreement of the file for `plan`, without fixed selections."""
        row_matcher = selections.RowMatcher(self._function)
        samples = [
            Sample(selections.get_model_inputs(sample), sample.outputs)
            for sample in self._calibration.held_out_samples
        ]
        module = self._apply_plan_to_clone(plan)
        for sample, outputs in run_written_file(module, self._runtime_format, samples):
            row_matcher.add_outputs(sample.outputs, outputs)
        return row_matcher.row_agreement

    def _require_accuracy(self, accuracy: Accuracy, layer_rows: Sequence[Summary]) -> None:
        if accuracy.noise_ratio <= self._max_noise_ratio:
            return
        output_name, noise_ratio = max(accuracy.noise_ratios.items(), key=lambda item: item[1])
        snr_db = convert_noise_ratio_to_db(noise_ratio)
        message = (
            f"{self._options.mode} reaches an SNR of {snr_db:.1f} dB in output"
            f" '{output_name}', but --min-snr is {self._options.min_snr_db:g}"
        )
        snr_key = "weight_snr_db" if self._options.mode == "fp16" else "snr_db"
        measured_rows = [row for row in layer_rows if row.get(snr_key) is not None]
        if lowest_snr_rows := sorted(measured_rows, key=lambda row: row[snr_key])[
            :_REPORTED_LAYER_COUNT
        ]:
            message += "; the layers with the lowest SNR are " + ", ".join(
                f"'{row['node']}' ({row['kind']}, {row[snr_key]:.1f} dB)" for row in lowest_snr_rows
            )
        if self._options.mode == "int8-full":
            message += "; --quantize int8 can keep these layers in float"
        raise CheckError(message)
