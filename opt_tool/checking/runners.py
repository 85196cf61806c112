"""One interface for running a model file on ONNX Runtime or LiteRT."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from opt_tool import formats
from opt_tool.checking.unsigned_weights import avoid_saturation
from opt_tool.dialects import signature
from opt_tool.dialects.core.diagnostics import CheckError, OptToolError
from opt_tool.dialects.core.permutations import invert_permutation, is_identity
from opt_tool.dialects.onnx.runtime import create_onnx_runner
from opt_tool.targets.target import WriteOptions

type NamedValues = Mapping[str, Any]
"""Maps each port name to an array, or to a list of arrays for a sequence."""
type RunFunction = Callable[[NamedValues], dict[str, Any]]
type PermsByPort = Mapping[str, tuple[int, ...]]


class RunError(OptToolError):
    """A runtime rejected a model or its inputs."""


@contextmanager
def _convert_to_run_error() -> Iterator[None]:
    try:
        yield
    except OptToolError, MemoryError:
        raise
    except Exception as error:  # the runtimes' exception types have no common base
        raise RunError(" ".join(str(error).split())[:400] or type(error).__name__) from error


def _create_onnx_runner(source: Path | bytes) -> RunFunction:
    return create_onnx_runner(avoid_saturation(source))


def _create_litert_runner(model_path: Path, signature_key: str | None = None) -> RunFunction:
    try:
        interpreter_module = import_module("ai_edge_litert.interpreter")
    except ImportError:
        raise CheckError("running a .tflite file requires `pip install opt-tool[litert]`") from None
    with _suppress_native_logging():
        interpreter = interpreter_module.Interpreter(model_content=model_path.read_bytes())
        signature_runner = interpreter.get_signature_runner(signature_key)

    def run_signature(inputs: NamedValues) -> dict[str, Any]:
        with _suppress_native_logging():
            outputs = signature_runner(
                **{name: np.asarray(value) for name, value in inputs.items()}
            )
        # a rank-0 output is a NumPy scalar
        return {name: np.asarray(value) for name, value in outputs.items()}

    return run_signature


@contextmanager
def _suppress_native_logging() -> Iterator[None]:
    """Redirect standard error to the null device, since LiteRT's logging cannot be disabled."""
    saved_stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as null_file:
            os.dup2(null_file.fileno(), 2)
        yield
    finally:
        os.dup2(saved_stderr, 2)
        os.close(saved_stderr)


_RUNNER_FACTORIES_BY_FORMAT: dict[str, Callable[[Path], RunFunction]] = {
    "onnx": _create_onnx_runner,
    "tflite": _create_litert_runner,
}
"""The runner factory for each format. Other formats are checked as IR, raised to ONNX."""


def has_runtime(format: str) -> bool:
    return format in _RUNNER_FACTORIES_BY_FORMAT


@dataclass(frozen=True)
class ModelRunner:
    run_function: RunFunction
    input_perms: PermsByPort
    output_perms: PermsByPort

    def run_inference(self, inputs: NamedValues) -> dict[str, Any]:
        with _convert_to_run_error():
            return self.run_function(inputs)

    def run_in_original_order(self, inputs: NamedValues) -> dict[str, Any]:
        inverse_output_perms = {
            name: invert_permutation(perm) for name, perm in self.output_perms.items()
        }
        with _convert_to_run_error():
            return _permute_values(
                self.run_function(_permute_values(inputs, self.input_perms)), inverse_output_perms
            )


def _permute_values(values_by_port: NamedValues, perms_by_port: PermsByPort) -> dict[str, Any]:
    return {
        name: np.transpose(value, perms_by_port[name]).copy() if name in perms_by_port else value
        for name, value in values_by_port.items()
    }


def _get_port_perms(ports: list[signature.Port]) -> PermsByPort:
    perms_by_port = {port.name: port.total_perm for port in ports}
    return {name: perm for name, perm in perms_by_port.items() if not is_identity(perm)}


@contextmanager
def open_runner(
    module: ModuleOp, format: str = "onnx", signature_name: str | None = None
) -> Iterator[ModelRunner]:
    """Write `module` to a temporary file with the target for `format`, and yield its runner.

    `signature_name` selects one of the signatures of a .tflite file.
    """
    create_run_function = _RUNNER_FACTORIES_BY_FORMAT[format]
    if signature_name is None:
        function = signature.get_main_function(module)
    else:
        function = signature.get_signatures(module)[signature_name]
        create_run_function = partial(_create_litert_runner, signature_key=signature_name)
    with TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        model_path = Path(temporary_directory, f"model.{format}")
        formats.get_target(format).write_module(module, model_path, WriteOptions())
        with _convert_to_run_error():
            run_function = create_run_function(model_path)
        yield ModelRunner(
            run_function,
            _get_port_perms(signature.get_inputs(function)),
            _get_port_perms(signature.get_outputs(function)),
        )


def create_source_runner(source: Path | bytes) -> ModelRunner:
    """Load the ONNX model `source` directly, bypassing the importer."""
    with _convert_to_run_error():
        if isinstance(source, Path) and formats.get_extension(source) == "onnxtxt":
            from onnx.parser import parse_model

            source = parse_model(source.read_text(encoding="utf-8-sig")).SerializeToString()
        return ModelRunner(_create_onnx_runner(source), {}, {})
