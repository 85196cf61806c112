"""ONNX's node test cases, and their variants with constant inputs."""

import warnings
from functools import cache

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases


@cache
def load_node_cases():
    with warnings.catch_warnings(action="ignore"):
        return sorted(collect_testcases(None), key=lambda case: case.name)


def convert_to_array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic | int | float) else value


def bind_constant_inputs(model, feeds):
    """Return a copy of `model` with constants for tensor inputs after the first, and its feeds."""
    constant_names = [
        name for name, value in list(feeds.items())[1:] if isinstance(value, np.ndarray)
    ]
    if len(feeds) == 1 and model.graph.node[0].op_type in ("ConstantOfShape", "Range"):
        constant_names = list(feeds)
    bound_model = onnx.ModelProto()
    bound_model.CopyFrom(model)
    bound_model.ir_version = max(bound_model.ir_version, 4)
    del bound_model.graph.input[:]
    bound_model.graph.input.extend(
        graph_input for graph_input in model.graph.input if graph_input.name not in constant_names
    )
    bound_model.graph.initializer.extend(
        numpy_helper.from_array(feeds[constant_name], constant_name)
        for constant_name in constant_names
    )
    return bound_model, {name: value for name, value in feeds.items() if name not in constant_names}
