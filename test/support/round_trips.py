"""Helpers that build ONNX models from text and compare round trips on ONNX Runtime."""

import os

import numpy as np
import onnx
from onnx import helper

import opt_tool

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime as ort


def parse_model(model_text, opset=21, **version_by_domain):
    opset_imports = ", ".join(
        f'"{domain}": {version}' for domain, version in {"": opset, **version_by_domain}.items()
    )
    return onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: [{opset_imports}]>\n{model_text}"
    )


def build_model(model_text, opset=23, signed=()):
    """Parse `model_text`, and generate seeded weights for valueless tensors declared in `<...>`.

    Weights are uniform in [0.2, 1), except that the tensors named in `signed` are normal with a
    standard deviation of fan_in ** -0.5.
    """
    model, rng = parse_model(model_text, opset), np.random.default_rng(1)
    node_output_names = {name for node in model.graph.node for name in node.output}
    for value_info in [
        value_info
        for value_info in model.graph.value_info
        if value_info.name not in node_output_names
    ]:
        tensor_type = value_info.type.tensor_type
        shape = [dim.dim_value for dim in tensor_type.shape.dim]
        if value_info.name in signed:
            elements = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        else:
            elements = rng.uniform(0.2, 1, shape)
        array = np.asarray(elements, helper.tensor_dtype_to_np_dtype(tensor_type.elem_type))
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, value_info.name))
        model.graph.value_info.remove(value_info)
    return model


def run_model(model, feeds):
    """Run `model`, a ModelProto or a path, on ONNX Runtime with optimization disabled."""
    session_options = ort.SessionOptions()
    session_options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session_options.intra_op_num_threads = 1
    session_options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, session_options).run(None, feeds)


def make_positive_inputs(model, **feed_overrides):
    """Return seeded inputs in [1, 9). A dynamic dimension has size 5."""
    rng = np.random.default_rng(0)
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    feeds = {}
    for graph_input in model.graph.input:
        if graph_input.name not in initializer_names:
            tensor_type = graph_input.type.tensor_type
            elements = rng.uniform(1, 9, [dim.dim_value or 5 for dim in tensor_type.shape.dim])
            dtype = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
            feeds[graph_input.name] = np.asarray(
                feed_overrides.get(graph_input.name, elements)
            ).astype(dtype)
    return feeds


def export_after_round_trip(model):
    """Import `model`, print and parse its IR, and export it to ONNX."""
    exported_model = opt_tool.to_onnx(opt_tool.parse(opt_tool.to_text(opt_tool.load(model))))
    onnx.checker.check_model(exported_model)
    return exported_model


def assert_round_trip_equivalent(model, **feed_overrides):
    """Assert that a round trip preserves the outputs of `model`, and return the exported model."""
    exported_model, feeds = (
        export_after_round_trip(model),
        make_positive_inputs(model, **feed_overrides),
    )
    for actual_array, expected_array in zip(
        run_model(exported_model, feeds), run_model(model, feeds), strict=True
    ):
        np.testing.assert_allclose(actual_array, expected_array, rtol=1e-5, atol=1e-6, strict=True)
    return exported_model


def get_op_types(model):
    return [node.op_type for node in model.graph.node]
