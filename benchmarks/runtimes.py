"""ONNX Runtime, OpenVINO and LiteRT, each on one thread."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Protocol

import onnxruntime as ort
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from models import Arrays, Model


class LoadedModel(Protocol):
    def run_inference(self, feeds: Arrays) -> Arrays:
        """Return the outputs for `feeds`, by name."""

    def repeat_inference(self) -> None:
        """Run again on the feeds of the last `run_inference`, without reading the outputs."""


def create_onnx_session(path: Path, profile_prefix: Path | None = None) -> ort.InferenceSession:
    """Create a session with graph optimization disabled. `profile_prefix` enables profiling."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if profile_prefix is not None:
        options.enable_profiling = True
        options.profile_file_prefix = str(profile_prefix)
        # The profile omits the shapes of prepacked weights.
        options.add_session_config_entry("session.disable_prepacking", "1")
    return _create_cpu_session(path, options)


def _create_cpu_session(path: Path, options: ort.SessionOptions) -> ort.InferenceSession:
    options.intra_op_num_threads = 1
    return ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def _run_session(session: ort.InferenceSession, feeds: Arrays) -> Arrays:
    output_names = [output.name for output in session.get_outputs()]
    return dict(zip(output_names, session.run(None, feeds), strict=True))


def run_onnx(path: Path, feeds: Arrays) -> Arrays:
    return _run_session(create_onnx_session(path), feeds)


class OnnxRuntimeModel:
    """An ONNX model on ONNX Runtime, with static input shapes and all graph optimizations."""

    def __init__(self, model: Model) -> None:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        for symbol, size in model.read_symbol_sizes().items():
            options.add_free_dimension_override_by_name(symbol, size)
        self._session = _create_cpu_session(model.path, options)
        self._feeds: Arrays = {}

    def run_inference(self, feeds: Arrays) -> Arrays:
        self._feeds = feeds
        return _run_session(self._session, feeds)

    def repeat_inference(self) -> None:
        self._session.run(None, self._feeds)


class OpenVinoModel:
    """An ONNX model on OpenVINO's CPU device, with static input shapes and float32 arithmetic."""

    def __init__(self, model: Model, package_directory: Path) -> None:
        sys.path.append(str(package_directory))
        core = import_module("openvino").Core()
        openvino_model = core.read_model(model.path)
        if model.has_dynamic_shapes:
            openvino_model.reshape({spec.name: list(spec.shape) for spec in model.inputs})
        properties = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": 1,
            "ENABLE_CPU_PINNING": False,
        }
        self._request = core.compile_model(openvino_model, "CPU", properties).create_infer_request()
        self._output_names = model.read_output_names()

    def run_inference(self, feeds: Arrays) -> Arrays:
        outputs = self._request.infer(feeds)
        return {name: outputs[name] for name in self._output_names}

    def repeat_inference(self) -> None:
        self._request.infer(share_outputs=True)


class LiteRTModel:
    """A .tflite file on LiteRT, with inputs and outputs named as in its signature."""

    def __init__(self, path: Path, *, use_xnnpack: bool = True) -> None:
        resolver_type = (
            OpResolverType.AUTO if use_xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        )
        self.interpreter = Interpreter(
            str(path), num_threads=1, experimental_op_resolver_type=resolver_type
        )
        if self.interpreter.get_signature_list():
            signature = self.interpreter.get_signature_runner()
            self.inputs = signature.get_input_details()
            self.outputs = signature.get_output_details()
        else:
            self.inputs = {
                tensor["name"]: tensor for tensor in self.interpreter.get_input_details()
            }
            self.outputs = {
                tensor["name"]: tensor for tensor in self.interpreter.get_output_details()
            }

    def run_inference(self, feeds: Arrays) -> Arrays:
        interpreter = self.interpreter
        for name, array in feeds.items():
            if tuple(self.inputs[name]["shape"]) != array.shape:
                interpreter.resize_tensor_input(self.inputs[name]["index"], array.shape)
        interpreter.allocate_tensors()
        interpreter.reset_all_variables()
        for name, array in feeds.items():
            interpreter.set_tensor(self.inputs[name]["index"], array)
        interpreter.invoke()
        return {
            name: interpreter.get_tensor(tensor["index"]) for name, tensor in self.outputs.items()
        }

    def repeat_inference(self) -> None:
        self.interpreter.invoke()
