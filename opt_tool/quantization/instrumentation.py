"""Creates copies of the float model that output intermediate values, or inject errors into them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from opt_tool.checking.runners import ModelRunner, NamedValues, open_runner
from opt_tool.dialects import signature
from opt_tool.dialects.barracuda import LAYERS
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.slots import Slots, get_non_unit_slots, make_slot_shape
from opt_tool.dialects.core.tensors import Array, get_ranked_shape, make_tensor_type
from opt_tool.dialects.core.xdsl_compat import set_type
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.dialects.signature import Port
from opt_tool.quantization import selections
from opt_tool.transforms.quantization.emission import LayerInserter
from opt_tool.transforms.raising.convert import raise_module
from opt_tool.transforms.rewriting.driver import remove_dead_code

_PORT_NAME_PREFIX = "opt_tool.instrumentation."


def _clone_module(module: ModuleOp) -> tuple[ModuleOp, FuncOp, dict[SSAValue, SSAValue]]:
    cloned_values: dict[SSAValue, SSAValue] = {}
    cloned_module = module.clone(cloned_values)
    return cloned_module, signature.get_main_function(cloned_module), cloned_values


def _get_slots(value: SSAValue) -> Slots:
    return get_non_unit_slots(get_ranked_shape(value))


@dataclass(frozen=True)
class Recorder:
    _runner: ModelRunner
    _values_by_port_name: Mapping[str, SSAValue]

    def record_values(self, inputs: NamedValues) -> tuple[NamedValues, dict[SSAValue, Array]]:
        """Return the outputs for `inputs`, and the rank-8 array of each recorded value."""
        outputs, arrays_by_value = self._runner.run_in_original_order(inputs), {}
        for name, value in self._values_by_port_name.items():
            array = outputs.pop(name)
            arrays_by_value[value] = array.reshape(make_slot_shape(array.shape, _get_slots(value)))
        return outputs, arrays_by_value


@contextmanager
def open_recorder(
    module: ModuleOp, values: Sequence[SSAValue], *, has_selection_outputs: bool = False
) -> Iterator[Recorder]:
    """Yield a recorder of `values`, which must be defined in the main function's entry block."""
    cloned_module, function, cloned_values = _clone_module(module)
    if has_selection_outputs:
        selections.add_selection_outputs(function)
    values_by_port_name = {
        f"{_PORT_NAME_PREFIX}{index}": value for index, value in enumerate(values)
    }
    recorded_ports = [
        Port(name, cloned_values[value], slots=_get_slots(value))
        for name, value in values_by_port_name.items()
    ]
    outputs = [*signature.get_outputs(function), *recorded_ports]
    signature.set_signature(function, signature.get_inputs(function), outputs)
    with open_runner(cloned_module) as runner:
        yield Recorder(runner, values_by_port_name)


class InjectionPoint(NamedTuple):
    """An array that is added to `value`, or that replaces a constant `value`."""

    value: SSAValue
    user: Layer | None = None
    """The only user that reads the modified value. None selects all users of `value`."""
    original_array: Array | None = None
    """The original array, if `value` is a constant."""


class _InjectionPort(NamedTuple):
    name: str
    slots: Slots
    """The slot of each axis of the ONNX input."""

    def convert_array(self, array: Array) -> Array:
        unit_slots = [slot for slot in range(array.ndim) if slot not in self.slots]
        shape = [array.shape[slot] for slot in self.slots]
        return np.asarray(array.transpose(*unit_slots, *self.slots).reshape(shape), order="C")


@dataclass(frozen=True)
class Injector:
    _runner: ModelRunner
    _ports: Sequence[_InjectionPort]
    _default_feeds: NamedValues

    def run_with_errors(
        self, inputs: NamedValues, injected_arrays: Mapping[int, Array]
    ) -> NamedValues:
        """Return the outputs for `inputs`, with `injected_arrays` applied.

        `injected_arrays` maps an injection point's index to a rank-8 error or replacement constant.
        """
        injected_feeds = {
            self._ports[index].name: self._ports[index].convert_array(array)
            for index, array in injected_arrays.items()
        }
        return self._runner.run_in_original_order(
            {**self._default_feeds, **inputs, **injected_feeds}
        )


@contextmanager
def open_injector(
    module: ModuleOp, injection_points: Sequence[InjectionPoint], *, has_fixed_selections: bool
) -> Iterator[Injector]:
    """Create one session for all `injection_points`: session creation is slower than inference."""
    cloned_module, function, cloned_values = _clone_module(module)
    if has_fixed_selections:
        selections.convert_selections_to_inputs(function)
    inputs, outputs = signature.get_inputs(function), signature.get_outputs(function)
    block, injection_ports = function.body.block, []
    for index, injection_point in enumerate(injection_points):
        value, shape = cloned_values[injection_point.value], get_ranked_shape(injection_point.value)
        if injection_point.original_array is None:
            # The dimensions are dynamic, so that a scalar or a vector can broadcast.
            shape = tuple(1 if size == 1 else None for size in shape)
        argument = block.insert_arg(make_tensor_type("float32", shape), len(block.args))
        injection_ports.append(
            Port(f"{_PORT_NAME_PREFIX}{index}", argument, slots=_get_slots(value))
        )
        if injection_point.user is None:
            uses = [(use.operation, use.index) for use in value.uses]
            inserter = LayerInserter.create_after_definition(value)
        else:
            user = cloned_values[injection_point.user.result].owner
            assert isinstance(user, Layer)
            operand_index = list(injection_point.user.operands).index(injection_point.value)
            value, uses = user.operands[operand_index], [(user, operand_index)]
            inserter = LayerInserter(user)
        replacement: SSAValue = argument
        if injection_point.original_array is None:
            add_layer = LAYERS["add"].create_from_operands(value, argument, types=[value.type])
            replacement = inserter.insert_layer(add_layer)
        for op, operand_index in uses:
            op.operands[operand_index] = replacement
    returned_values = signature.get_terminator(function).operands
    outputs = [replace(port, value=value) for port, value in zip(outputs, returned_values)]
    signature.set_signature(function, [*inputs, *injection_ports], outputs)
    remove_dead_code(block)
    onnx_module = raise_module(cloned_module)
    folded_ports = _fold_input_transposes(signature.get_main_function(onnx_module), injection_ports)
    zero_error = np.zeros(make_slot_shape([], ()), np.float32)
    default_feeds = {
        port.name: port.convert_array(
            zero_error if injection_point.original_array is None else injection_point.original_array
        )
        for port, injection_point in zip(folded_ports, injection_points)
    }
    with open_runner(onnx_module) as runner:
        yield Injector(runner, folded_ports, default_feeds)


def _fold_input_transposes(function: FuncOp, ports: Sequence[Port]) -> list[_InjectionPort]:
    """Fold the Transpose of each of `ports`, the last inputs of `function`, into its slots."""
    block, folded_ports = function.body.block, []
    for port, argument in zip(ports, block.args[len(block.args) - len(ports) :]):
        slots, user = port.slots or (), argument.get_user_of_unique_use()
        if isinstance(user, OnnxOp) and user.op_type == "Transpose":
            slots = tuple(slots[axis] for axis in user.get_attribute("perm"))
            set_type(argument, user.results[0].type)
            user.results[0].replace_all_uses_with(argument)
        folded_ports.append(_InjectionPort(port.name, slots))
    remove_dead_code(block)
    signature.update_function_type(function)
    return folded_ports
