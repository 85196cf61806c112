"""Helpers that write small models as .tflite files and read their flatbuffers."""

from typing import NamedTuple

from ai_edge_litert import schema_py_generated as schema

import opt_tool
from support.rewrites import make_signed_inputs
from support.round_trips import build_model

_OPERATOR_NAME_BY_CODE = {
    builtin_code: name for name, builtin_code in vars(schema.BuiltinOperator).items()
}


class Operator(NamedTuple):
    name: str
    version: int
    inputs: list
    """The input tensors as `schema.TensorT` objects, excluding omitted inputs."""
    constants: list
    """For each input, its data if the input is a constant, else None."""
    options: object


def read_model(path):
    return schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)


def read_operators(path, operator_name=None):
    """Return the main subgraph's operators, filtered by `operator_name` if it is given."""
    model, operators = read_model(path), []
    for op in model.subgraphs[0].operators:
        operator_code = model.operatorCodes[op.opcodeIndex]
        inputs = [
            model.subgraphs[0].tensors[tensor_index]
            for tensor_index in op.inputs
            if tensor_index >= 0
        ]
        constants = [model.buffers[tensor.buffer].data for tensor in inputs]
        operators.append(
            Operator(
                _OPERATOR_NAME_BY_CODE[operator_code.builtinCode],
                operator_code.version,
                inputs,
                constants,
                op.builtinOptions,
            )
        )
    return [op for op in operators if operator_name in (None, op.name)]


def get_operator_names(path):
    return [op.name for op in read_operators(path)]


def save_checked_model(directory, proto, **feeds):
    """Save `proto` as .tflite without tuning, after comparing the result with ONNX Runtime."""
    tflite_path = directory / "model.tflite"
    model = opt_tool.compile(opt_tool.load(proto), "layout-nhwc,prepare-litert{tune=false}")
    opt_tool.check(model, make_signed_inputs(proto) | feeds, format="tflite")
    opt_tool.save(model, tflite_path)
    return tflite_path


def save_onnx_text(directory, onnx_text, **feeds):
    return save_checked_model(directory, build_model(onnx_text, signed=("w", "bias")), **feeds)
