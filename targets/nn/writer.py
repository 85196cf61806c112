"""Validates a module, converts its main function to a `Network` and writes the file."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.constant import ConstantLayer
from opt_tool.dialects.barracuda.elementwise import CastLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.slots import format_slots
from opt_tool.dialects.core.attributes import decode_attribute
from opt_tool.dialects.core.diagnostics import Diagnostic, emit_diagnostic
from opt_tool.dialects.core.locations import get_node_name
from opt_tool.dialects.core.tensors import Array, get_dtype, get_ranked_shape
from opt_tool.targets.files import open_atomic
from opt_tool.targets.nn import validation
from opt_tool.targets.nn.diagnostics import collect_warnings
from opt_tool.targets.nn.emitters import EMITTERS
from opt_tool.targets.nn.layer_types import LayerType
from opt_tool.targets.nn.legalization.recurrent_state import STATE_INPUT_ATTRIBUTE
from opt_tool.targets.nn.network_builder import NetworkBuilder, TensorBinding, encode_shape
from opt_tool.targets.nn.serialization import (
    LayerRecord,
    Network,
    StateRecord,
    Tensor,
    write_network,
)

_FLOAT16_LAYER_TYPES = (LayerType.CONV_2D, LayerType.DEPTHWISE_CONV_2D, LayerType.DENSE)
"""The layers that combine float16 weights with float32 tensors correctly."""


def write_nn_file(
    module: ModuleOp,
    path: Path,
    legalize_module: Callable[[ModuleOp], ModuleOp],
    diagnostics: Sequence[Diagnostic],
) -> None:
    """Write `module` to `path`, storing the warnings of `diagnostics` and of this target."""
    function = signature.get_main_function(module)
    validation.require_lowered_function(function)
    validation.require_representable_tensors(function)
    target_warnings = collect_warnings(function)
    legalized_function = signature.get_main_function(legalize_module(module))
    validation.require_legal_function(legalized_function, function)
    network = _build_network(legalized_function)
    # Inspect the original `function`: legalization folds the cast of a float16 constant.
    if any(_is_float16_constant(op) for op in function.walk()):
        float32_layer = _find_float32_layer(network.layers)
        network.is_float16 = float32_layer is None and network.weight_bytes > 0
        if float32_layer and any(map(_is_widened_float16_constant, function.walk())):
            target_warnings.append(_create_float32_warning(float32_layer))
    validation.require_serializable_network(network)
    network.warnings = [
        (get_node_name(diagnostic.op) if diagnostic.op else "", diagnostic.message)
        for diagnostic in (*diagnostics, *target_warnings)
        if diagnostic.severity == "warning"
    ]
    with open_atomic(path) as file:
        write_network(network, file)
    for warning in target_warnings:
        emit_diagnostic(warning)


def _build_network(function: FuncOp) -> Network:
    inputs, outputs = signature.get_inputs(function), signature.get_outputs(function)
    builder, state_by_input_name = NetworkBuilder(), dict[str, StateRecord]()
    for port in outputs:
        if STATE_INPUT_ATTRIBUTE in port.extra_attributes:
            input_name = decode_attribute(port.extra_attributes[STATE_INPUT_ATTRIBUTE])
            state_shape = encode_shape(get_ranked_shape(port.value))
            state_by_input_name[input_name] = StateRecord(state_shape, input_name, port.name)
    for port in inputs:
        tensor, shape = Tensor(port.name), get_ranked_shape(port.value)
        # Barracuda's buffer allocation ignores the shapes of states.
        if port.name in state_by_input_name:
            tensor = builder.add_layer(f"{port.name}/read", LayerType.EXPAND, [tensor], pool=shape)
        builder.bindings[port.value] = TensorBinding(tensor, shape)
    for op in function.body.block.ops:
        if isinstance(op, Layer):
            EMITTERS[op.kind](op, builder)
    output_value_by_name = {port.name: port.value for port in outputs}
    builder.assign_names((port.name for port in inputs), output_value_by_name)
    return Network(
        inputs={
            port.name: encode_shape(get_ranked_shape(port.value))
            for port in inputs
            if port.name not in state_by_input_name
        },
        outputs=list(output_value_by_name),
        states=list(state_by_input_name.values()),
        layers=builder.layers,
        producer=("ONNX", "", "opt-tool"),
        metadata={
            f"slots:{port.name}": format_slots(port.slots)
            for port in (*inputs, *outputs)
            if port.slots is not None
        },
    )


def _find_float32_layer(layers: list[LayerRecord]) -> LayerRecord | None:
    """Return the first of `layers` with a dataset that does not support float16."""
    for layer in layers:
        is_type_supported = layer.type in _FLOAT16_LAYER_TYPES
        if not all(is_type_supported and _is_exact_in_float16(array) for array in layer.datasets):
            return layer
    return None


def _create_float32_warning(layer: LayerRecord) -> Diagnostic:
    return Diagnostic(
        "warning",
        "the float16 weights are stored as float32, so the file is not smaller: a .nn file has one"
        f" weight type, and the {LayerType(layer.type).name} layer '{layer.name}' requires float32",
    )


def _is_widened_float16_constant(op: Operation) -> bool:
    """Return whether `op` is a cast of a float16 constant to float32, as `quantize-fp16` emits."""
    is_widening = isinstance(op, CastLayer) and get_dtype(op.result) == "float32"
    return is_widening and _is_float16_constant(op.operands[0].owner)


def _is_float16_constant(op: object) -> bool:
    return isinstance(op, ConstantLayer) and op.array.dtype == np.float16


def _is_exact_in_float16(array: Array) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(array.astype(np.float16), array, equal_nan=True)
