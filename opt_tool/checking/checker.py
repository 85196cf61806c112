"""Compares a compiled model with its original, and finds the first stage that causes a mismatch."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from opt_tool.checking.branches import generate_branch_inputs
from opt_tool.checking.comparison import describe_type_mismatch, find_differences
from opt_tool.checking.data import Sample, generate_samples, validate_inputs
from opt_tool.checking.runners import (
    ModelRunner,
    NamedValues,
    RunError,
    create_source_runner,
    has_runtime,
    open_runner,
)
from opt_tool.checking.sensitivity import add_sensitive_samples, is_output_unstable
from opt_tool.checking.ties import TieAnalysis
from opt_tool.checking.tolerances import Tolerance, Tolerances, derive_tolerances
from opt_tool.dialects import signature
from opt_tool.dialects.core.diagnostics import (
    CheckError,
    InputError,
    OptToolError,
    UsageError,
    collect_diagnostics,
)
from opt_tool.dialects.core.tensors import format_shape
from opt_tool.model import Model
from opt_tool.pass_manager import InputShapeStage, run_passes
from opt_tool.signatures import map_signatures

_INSTABILITY_HINT = (
    "; the original also exceeds the tolerance if its inputs change by 1 ULP, so rounding may be"
    " the cause: use other inputs, or check the subgraph before the unstable op with --pass cut"
)


type _FileRunnerOpener = Callable[[], AbstractContextManager[ModelRunner]]
"""Loads the model under test from a file that contains several signatures."""


def check_model(
    model: Model, inputs: NamedValues | None, format: str, *, tolerance: float | None = None
) -> list[str]:
    """Raise a CheckError on a mismatch, or return notes on the outputs that were not compared.

    `model` is written as `format` and run on `inputs`, or on seeded data if `inputs` is None.
    `tolerance` is the maximum error, as a fraction of each output's largest magnitude.
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise UsageError(f"tolerance must be finite and non-negative, got {tolerance}")
    if model.signatures:
        return _check_signatures(model, inputs, format, tolerance)
    return _check_function(model, inputs, format, tolerance)


def _check_signatures(
    model: Model, inputs: NamedValues | None, format: str, tolerance: float | None
) -> list[str]:
    """Check each signature of `model`. If `inputs` is not None, a signature must accept it."""
    input_error_by_signature = {}
    for name, signature_model in model.signatures.items() if inputs is not None else ():
        try:
            ports = signature.get_inputs(signature.get_main_function(signature_model.module))
            validate_inputs(inputs or {}, ports)
        except InputError as error:
            input_error_by_signature[name] = error
    if len(input_error_by_signature) == len(model.signatures):
        raise InputError(
            f"no signature accepts the inputs: {next(iter(input_error_by_signature.values()))}"
        )

    def check_signature(name: str, signature_model: Model) -> list[str]:
        open_file_runner = (
            partial(open_runner, model.module, format, name) if format == "tflite" else None
        )
        signature_inputs = None if name in input_error_by_signature else inputs
        signature_model = replace(signature_model, source=model.source)
        notes = _check_function(
            signature_model, signature_inputs, format, tolerance, open_file_runner
        )
        if name in input_error_by_signature:
            notes.append("the inputs do not match the signature, so the check used seeded data")
        return [f"signature '{name}': {note}" for note in notes]

    return [
        note
        for notes in map_signatures(model.signatures, check_signature).values()
        for note in notes
    ]


def _check_function(
    model: Model,
    inputs: NamedValues | None,
    format: str,
    tolerance: float | None,
    open_file_runner: _FileRunnerOpener | None = None,
) -> list[str]:
    if model.original is None:
        raise UsageError(
            "cannot check a model compiled with in_place=True: its original IR was overwritten"
        )
    with collect_diagnostics() as replayed_diagnostics:
        try:
            return _Checker(model, model.original, inputs, tolerance).check_outputs(
                format, open_file_runner
            )
        finally:
            replayed_diagnostics.clear()  # replayed passes emit duplicates of their diagnostics


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(f"'{name}'" for name in names[:5]) + (", ..." if len(names) > 5 else "")


class _Reference(NamedTuple):
    """The runner, tolerances and tie analysis of the reference model."""

    runner: ModelRunner
    tolerances: Tolerances
    tie_analysis: TieAnalysis


class _Checker:
    """Compares versions of the IR. `version` is the number of stages applied to the original IR."""

    def __init__(
        self,
        model: Model,
        original_module: ModuleOp,
        inputs: NamedValues | None,
        tolerance: float | None,
    ):
        self.model = model
        self.original_module = original_module
        self.user_inputs = inputs
        self.explicit_tolerance = tolerance
        self.notes: list[str] = []

    def check_outputs(self, format: str, open_file_runner: _FileRunnerOpener | None) -> list[str]:
        if not has_runtime(format):
            if format != "mlir":
                self.notes.append(
                    f".{format} has no supported runtime, so the check ran the IR raised to ONNX"
                )
            format = "onnx"
        stages, final_module = self.model.stages, self.model.module
        model_change_indices = [
            i for i, stage in enumerate(stages) if getattr(stage, "changes_model", False)
        ]
        reference_version = model_change_indices[-1] + 1 if model_change_indices else 0
        samples = self._compare_versions(
            reference_version, len(stages), final_module, format, self.user_inputs, open_file_runner
        )
        if model_change_indices and (changed_output_names := self._find_changed_outputs(samples)):
            for start_version, end_version in zip(
                [0, *(index + 1 for index in model_change_indices)], model_change_indices
            ):
                if start_version < end_version or (
                    end_version == 0 and self.model.source is not None
                ):
                    self._compare_stages_between_changes(start_version, end_version)
            self.notes.append(
                f"'{stages[reference_version - 1].name}' changes the model, so "
                f"{_format_names(changed_output_names)} can no longer be compared with the input;"
                " the reference is the IR after that pass"
            )
        return list(dict.fromkeys(self.notes))

    def _replay_stages(self, version: int, *extra_stages: ModulePass) -> ModuleOp:
        stages = [*self.model.stages[:version], *extra_stages]
        module = self.original_module.clone() if stages else self.original_module
        run_passes(stages, module)
        return module

    def _get_input_ports(self, start_version: int, end_version: int) -> list[signature.Port]:
        """Return the input ports that `end_version` must accept.

        The ports are read from `start_version`, because a faulty pass may have narrowed the input
        types.
        """
        shape_stages = [
            stage
            for stage in self.model.stages[start_version:end_version]
            if isinstance(stage, InputShapeStage)
        ]
        return signature.get_inputs(
            signature.get_main_function(self._replay_stages(start_version, *shape_stages))
        )

    def _derive_tolerances(self, module: ModuleOp) -> Tolerances:
        """Derive the tolerances of `module`, capped at the tolerances of `original_module`."""
        tolerances = derive_tolerances(module)
        if module is not self.original_module:
            for name, original_tolerance in derive_tolerances(self.original_module).items():
                if (
                    name in tolerances
                    and original_tolerance.relative_error < tolerances[name].relative_error
                ):
                    tolerances[name] = tolerances[name]._replace(
                        relative_error=original_tolerance.relative_error
                    )
        if self.explicit_tolerance is None:
            return tolerances
        return {
            name: Tolerance(
                self.explicit_tolerance, 0.0, derived_tolerance.is_quantized, is_explicit=True
            )
            for name, derived_tolerance in tolerances.items()
        }

    @contextmanager
    def _open_reference(self, version: int, format: str = "onnx") -> Iterator[_Reference]:
        module = self._replay_stages(version)
        with ExitStack() as exit_stack:
            try:
                if version == 0 and self.model.source is not None:
                    runner = create_source_runner(self.model.source)
                else:
                    runner = exit_stack.enter_context(open_runner(module))
            except RunError as error:
                raise CheckError(f"ONNX Runtime cannot load the original: {error}") from error
            tolerances = self._derive_tolerances(module)
            tie_analysis = TieAnalysis(
                module, tolerances, exit_stack, has_dynamic_range=format == "tflite"
            )
            yield _Reference(runner, tolerances, tie_analysis)

    def _compare_versions(
        self,
        start_version: int,
        end_version: int,
        compiled_module: ModuleOp,
        format: str,
        inputs: NamedValues | None,
        open_file_runner: _FileRunnerOpener | None = None,
    ) -> list[Sample]:
        """Check `compiled_module`, the IR at `end_version`, against the IR at `start_version`."""
        ports = self._get_input_ports(start_version, end_version)
        with self._open_reference(start_version, format) as reference:
            samples = self._create_samples(reference.runner, ports, inputs)
            if inputs is None:
                samples = self._extend_samples(reference, ports, samples, start_version)
            sample = samples[0]
            try:
                with (
                    open_file_runner()
                    if open_file_runner
                    else open_runner(compiled_module, format) as runner
                ):
                    for sample in samples:
                        actual_outputs = runner.run_in_original_order(sample.inputs)
                        if mismatches := self._find_mismatches(
                            reference, sample, actual_outputs, compiled_module
                        ):
                            break
                    else:
                        return samples
                output_name, description = next(iter(mismatches.items()))
                failure_text = f"output '{output_name}' {description}"
                if len(mismatches) > 1:
                    failure_text += f"; other mismatches: {_format_names(list(mismatches)[1:])}"
                hint = ""
                if not reference.tolerances[output_name].is_quantized and is_output_unstable(
                    reference.runner, sample, output_name, reference.tolerances
                ):
                    hint = _INSTABILITY_HINT
            except RunError as error:
                failure_text, hint = f"the compiled model fails to run ({error})", ""
            failing_stage_text = self._describe_failing_stage(
                reference, start_version, end_version, sample, format
            )
        if any(None in (port.shape or ()) for port in ports):
            shape_by_input_name = {
                input_name: getattr(value, "shape", None)
                for input_name, value in sample.inputs.items()
            }
            shape_texts = (
                f"{name}={format_shape(shape)}" for name, shape in shape_by_input_name.items()
            )
            failure_text += f" with {' '.join(shape_texts)}"
        raise CheckError(f"check failed: {failure_text}; {failing_stage_text}{hint}")

    def _compare_stages_between_changes(self, start_version: int, end_version: int) -> None:
        """Check the stages from `start_version` to `end_version`, before a `changes_model` pass."""
        try:
            with self._open_reference(start_version) as reference:
                sample = self._create_samples(
                    reference.runner, self._get_input_ports(start_version, end_version), None
                )[0]
        except CheckError:
            return  # the `changes_model` pass may remove the ops that fail to run
        self._compare_versions(
            start_version, end_version, self._replay_stages(end_version), "onnx", sample.inputs
        )

    def _create_samples(
        self, reference_runner: ModelRunner, ports: list[signature.Port], inputs: NamedValues | None
    ) -> list[Sample]:
        if inputs is None:
            samples, has_single_shape = generate_samples(reference_runner, ports, {})
            if has_single_shape:
                self.notes.append(
                    "checked one input shape only: the original fails on all other shapes"
                )
            return samples
        inputs = validate_inputs(inputs, ports)
        try:
            return [Sample(inputs, reference_runner.run_in_original_order(inputs))]
        except RunError as error:
            raise CheckError(f"the original fails to run on the given inputs: {error}") from error

    def _extend_samples(
        self,
        reference: _Reference,
        ports: list[signature.Port],
        samples: list[Sample],
        version: int,
    ) -> list[Sample]:
        """Return `samples`, extended to cover other If branches and insensitive outputs."""
        function = signature.get_main_function(self._replay_stages(version))
        for branch_inputs in generate_branch_inputs(function):
            with suppress(CheckError):
                samples = samples + generate_samples(reference.runner, ports, branch_inputs)[0]
        samples, insensitive_output_names = add_sensitive_samples(
            reference.runner, function, samples, reference.tolerances
        )
        if insensitive_output_names:
            self.notes.append(
                f"{_format_names(insensitive_output_names)} is insensitive to seeded data,"
                " so errors may be undetected;"
                " specify representative inputs with --check-inputs FILE.npz"
            )
        return samples

    def _find_mismatches(
        self,
        reference: _Reference,
        sample: Sample,
        actual_outputs: NamedValues,
        compiled_module: ModuleOp,
    ) -> dict[str, str]:
        mismatches = find_differences(sample.outputs, actual_outputs, reference.tolerances)
        if not mismatches:
            return mismatches
        rerun_outputs = reference.runner.run_in_original_order(sample.inputs)
        for name in find_differences(sample.outputs, rerun_outputs, reference.tolerances):
            if (
                name in mismatches
                and name in actual_outputs
                and not describe_type_mismatch(rerun_outputs[name], actual_outputs[name])
            ):
                self.notes.append(f"output '{name}' is random: only its shape was checked")
                del mismatches[name]
        unexplained_mismatches = reference.tie_analysis.filter_mismatches(
            sample, actual_outputs, compiled_module, mismatches
        )
        if tie_output_names := [name for name in mismatches if name not in unexplained_mismatches]:
            self.notes.append(
                f"the difference in {_format_names(tie_output_names)} is within the error caused by"
                " rounding ties in the quantized original;"
                " --check-tolerance sets a fixed bound instead"
            )
        return unexplained_mismatches

    def _find_changed_outputs(self, samples: list[Sample]) -> list[str]:
        """Return the names of the outputs that `changes_model` passes removed or altered."""
        changed_output_names = [
            port.name
            for port in signature.get_outputs(signature.get_main_function(self.original_module))
        ]
        with suppress(CheckError, RunError), self._open_reference(0) as reference:
            expected_outputs = reference.runner.run_in_original_order(samples[0].inputs)
            changed_output_names = list(
                find_differences(expected_outputs, samples[0].outputs, reference.tolerances)
            )
        return changed_output_names

    def _describe_failing_stage(
        self,
        reference: _Reference,
        start_version: int,
        end_version: int,
        sample: Sample,
        format: str,
    ) -> str:
        """Replay the stages from `start_version`; describe the first stage to fail on `sample`."""
        module = self._replay_stages(start_version).clone()
        if (
            start_version == 0
            and self.model.source is not None
            and self._has_mismatch(reference, module, sample)
        ):
            return "the mismatch occurs on import and export alone, without any pass"
        for stage in self.model.stages[start_version:end_version]:
            run_passes([stage], module)
            if self._has_mismatch(reference, module, sample):
                return f"the first pass that changes the result is '{stage.name}'"
        return f"the IR matches after every pass, so the difference is in the .{format} file"

    def _has_mismatch(self, reference: _Reference, module: ModuleOp, sample: Sample) -> bool:
        try:
            with open_runner(module) as runner:
                actual_outputs = runner.run_in_original_order(sample.inputs)
        except OptToolError:
            return True
        return bool(self._find_mismatches(reference, sample, actual_outputs, module))
