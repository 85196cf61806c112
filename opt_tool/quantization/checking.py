"""`--check` for a quantized model, which compares its SNR with the declared `--min-snr`."""

from collections.abc import Sequence
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from opt_tool.checking.checker import check_model
from opt_tool.checking.comparison import find_differences
from opt_tool.checking.data import Sample, generate_samples, validate_inputs
from opt_tool.checking.runners import NamedValues, RunError, has_runtime, open_runner
from opt_tool.checking.tolerances import Tolerance, derive_tolerances
from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.elementwise import CastLayer, DequantizeLayer, QuantizeLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.diagnostics import CheckError, UsageError, collect_diagnostics
from opt_tool.dialects.core.tensors import get_dtype
from opt_tool.model import Model
from opt_tool.pass_manager import run_passes
from opt_tool.quantization import selections
from opt_tool.quantization.accuracy import Accuracy, convert_noise_ratio_to_db, run_written_file
from opt_tool.quantization.stage import QuantizationStage
from opt_tool.quantization.summary import get_summary
from opt_tool.signatures import map_signatures


def check_quantized_model(
    model: Model,
    inputs: NamedValues | None,
    format: str,
    tolerance: float | None,
    *,
    is_signature: bool = False,
) -> list[str]:
    """Check the float stages of `model`, then compare its quantized file with their result.

    If `model.original` is already quantized, it is the reference.
    """
    if model.signatures:
        notes_by_signature = map_signatures(
            model.signatures,
            lambda _, signature_model: check_quantized_model(
                signature_model, inputs, format, tolerance, is_signature=True
            ),
        )
        return [
            f"signature '{name}': {note}"
            for name, notes in notes_by_signature.items()
            for note in notes
        ]
    if model.original is None:
        raise UsageError("a model that was compiled in place has no original to check against")
    reference_module, notes, input_sets = model.original, [], [] if inputs is None else [inputs]
    for stage_index, stage in enumerate(model.stages):
        if isinstance(stage, QuantizationStage):
            reference_module, float_stages = model.original.clone(), model.stages[:stage_index]
            with collect_diagnostics():
                run_passes(float_stages, reference_module)
            float_model = replace(model, module=reference_module, stages=float_stages)
            input_sets = input_sets or list(stage.held_out_inputs)
            notes = check_model(float_model, inputs, format, tolerance=tolerance)
    try:
        with collect_diagnostics():
            module, reference_module = model.module.clone(), reference_module.clone()
            function, reference_function = map(
                signature.get_main_function, (module, reference_module)
            )
            if all(map(selections.has_selected_outputs, (function, reference_function))):
                selections.add_selection_outputs(reference_function)
                selections.convert_selections_to_inputs(function)
            samples = _create_samples(reference_module, input_sets)
            runtime_format = format if has_runtime(format) else "onnx"
            snr_db_by_output = _compare_outputs(
                module, reference_module, runtime_format, samples, tolerance
            )
    except RunError as error:
        raise CheckError(f"check failed: the quantized model does not run ({error})") from None
    data_description = (
        "seeded data" if not input_sets else "the given inputs" if inputs else "held-out samples"
    )
    min_snr_db = (get_summary(model.module) or {}).get("min_snr_db", 0)
    for name, snr_db in sorted(snr_db_by_output.items(), key=lambda item: item[1])[:1]:
        message = f"output '{name}' has an SNR of {snr_db:.1f} dB on {data_description}"
        if snr_db < min_snr_db:
            option_names = "--check-inputs" if is_signature else "--calibration or --check-inputs"
            hint = "" if input_sets else f"; give real data with {option_names}"
            raise CheckError(f"check failed: {message}, below the declared {min_snr_db:g}{hint}")
        notes.append(f"{message}, and {min_snr_db:g} is declared")
    return notes


def _create_samples(reference_module: ModuleOp, input_sets: Sequence[NamedValues]) -> list[Sample]:
    input_ports = signature.get_inputs(signature.get_main_function(reference_module))
    with open_runner(reference_module) as runner:
        if not input_sets:
            return [
                selections.create_sample(*sample)
                for sample in generate_samples(runner, input_ports, {})[0]
            ]
        return [
            selections.create_sample(inputs, runner.run_in_original_order(inputs))
            for inputs in (validate_inputs(input_set, input_ports) for input_set in input_sets)
        ]


def _is_lossy_conversion(op: Operation) -> bool:
    if isinstance(op, CastLayer):
        return get_dtype(op.input) == "float16" and get_constant(op.input) is not None
    return isinstance(op, QuantizeLayer | DequantizeLayer)


def _find_quantized_outputs(module: ModuleOp) -> set[str]:
    """Return the names of the outputs that depend on the elements of a quantized tensor."""
    function = signature.get_main_function(module)
    lossy_ops = (op for op in function.body.block.ops if any(map(_is_lossy_conversion, op.walk())))
    dependent_values = selections.find_dependent_values(function, lossy_ops)
    return {port.name for port in signature.get_outputs(function) if port.value in dependent_values}


def _compare_outputs(
    module: ModuleOp,
    reference_module: ModuleOp,
    format: str,
    samples: Sequence[Sample],
    tolerance: float | None,
) -> dict[str, float]:
    """Return the SNR of each quantized output. Raise a CheckError if another output differs."""
    quantized_output_names, accuracy = _find_quantized_outputs(module), Accuracy()
    tolerances_by_output = derive_tolerances(reference_module)
    if tolerance is not None:
        tolerances_by_output = dict.fromkeys(
            tolerances_by_output, Tolerance(tolerance, is_explicit=True)
        )
        quantized_output_names = set()
    for sample, actual in run_written_file(module, format, samples):
        expected = {name: value for name, value in sample.outputs.items() if name in actual}
        accuracy.add_outputs(
            {name: expected[name] for name in expected if name in quantized_output_names}, actual
        )
        float_outputs = {
            name: value for name, value in expected.items() if name not in quantized_output_names
        }
        for name, description in find_differences(
            float_outputs, actual, tolerances_by_output
        ).items():
            raise CheckError(f"check failed: after quantization, output '{name}' {description}")
    return {
        name: convert_noise_ratio_to_db(noise_ratio)
        for name, noise_ratio in accuracy.noise_ratios.items()
    }
