"""Encoding legal functions as subgraphs."""

from collections.abc import Mapping

from xdsl.dialects.func import FuncOp

from opt_tool.dialects import signature
from opt_tool.dialects.core.tensors import TypeShape, get_dtype
from opt_tool.dialects.signature import Port
from opt_tool.targets.litert.emitters import (  # noqa: F401 (these register their emitters)
    activations,
    control_flow,
    convolution,
    elementwise,
    indexing,
    linear,
    non_max_suppression,
    quantization,
    random,
    reduction,
    reshaping,
    slicing,
    spatial,
)
from opt_tool.targets.litert.emitters.block_emitter import encode_block, set_outputs
from opt_tool.targets.litert.emitters.encoder import Encoder
from opt_tool.targets.litert.graph import Subgraph, Tensor
from opt_tool.targets.litert.profiles import get_runtime_profile

_DATA_DEPENDENT_OPCODES = ("RANGE", "WHILE", "IF", "WHERE", "FILL")
"""The operators whose result shape may depend on the values of any input."""
_SHAPE_OPERAND_OPCODES = (
    "SLICE",
    "STRIDED_SLICE",
    "RESHAPE",
    "TILE",
    "BROADCAST_TO",
    "TOPK_V2",
)
"""The operators whose result shape depends on the values of the inputs after the first."""


def _get_port_shape(port: Port) -> TypeShape:
    assert port.shape is not None
    return port.shape and tuple(port.shape[axis] for axis in port.perm)


def encode_functions(functions: Mapping[str, FuncOp]) -> list[Subgraph]:
    """Encode `functions`, which are keyed by signature key and must have no legality violations."""
    subgraphs: list[Subgraph] = []
    for signature_key, function in functions.items():
        encoder = Encoder(
            subgraphs, signature_key if subgraphs else "main", get_runtime_profile(function)
        )
        encoder.graph.signature_key = signature_key
        _encode_function(function, encoder)
    return subgraphs


def _encode_function(function: FuncOp, encoder: Encoder) -> None:
    for port in signature.get_inputs(function):
        tensor = Tensor(get_dtype(port.value), _get_port_shape(port), name=port.name)
        encoder.graph.inputs.append(tensor)
        encoder.bind_value(port.value, tensor)
    encode_block(function.body.block, encoder)
    output_ports = signature.get_outputs(function)
    outputs = [encoder.get_tensor(port.value, _get_port_shape(port)) for port in output_ports]
    set_outputs(encoder, _copy_data_dependent_outputs(outputs, encoder))
    for port, tensor in zip(output_ports, encoder.graph.outputs):
        tensor.name = port.name


def _copy_data_dependent_outputs(outputs: list[Tensor], encoder: Encoder) -> list[Tensor]:
    """Copy `outputs` of data-dependent shape, which LiteRT's Python API cannot read if empty."""
    data_dependent_tensors = {
        tensor
        for op in encoder.graph.operators
        if op.opcode in _DATA_DEPENDENT_OPCODES
        or (
            op.opcode in _SHAPE_OPERAND_OPCODES
            and any(operand and operand.data is None for operand in op.inputs[1:])
        )
        for tensor in op.outputs
        if None in tensor.shape
    }
    return [
        encoder.emit("CAST", [tensor]) if tensor in data_dependent_tensors else tensor
        for tensor in outputs
    ]
