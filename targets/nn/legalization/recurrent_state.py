"""Pairs each state input of a recurrent layer with the output that holds its next value."""

from collections import Counter
from dataclasses import replace

from xdsl.dialects.func import FuncOp
from xdsl.ir import OpResult, SSAValue

from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.elementwise import CastLayer
from opt_tool.dialects.barracuda.indexing import GatherLayer
from opt_tool.dialects.barracuda.operators import RECURRENT_KINDS, OperatorLayer
from opt_tool.dialects.barracuda.reshaping import ReshapeLayer, TransposeLayer
from opt_tool.dialects.barracuda.slicing import ConcatLayer, SliceLayer
from opt_tool.dialects.core.attributes import make_string_attr
from opt_tool.dialects.core.tensors import get_static_shape

STATE_INPUT_ATTRIBUTE = "barracuda.memory"
"""Output attribute that names the input to which the output is copied between executions."""

_STATE_OPERAND_BY_RESULT_INDEX = {1: "initial_h", 2: "initial_c"}
"""Maps the result index of a final state to the name of its initial-state operand."""


def _find_source_values(value: SSAValue) -> set[SSAValue]:
    """Return the values whose elements are rearranged, selected or concatenated into `value`."""
    source_values, visited_values, worklist = set(), {value}, [value]
    while worklist:
        value = worklist.pop()
        match value.owner:
            case ConcatLayer() as layer:
                inputs = set(layer.inputs)
            case (
                ReshapeLayer() | TransposeLayer() | SliceLayer() | GatherLayer() | CastLayer()
            ) as layer:
                inputs = {layer.input}
            case _:
                source_values.add(value)
                continue
        worklist += inputs - visited_values
        visited_values |= inputs
    return source_values


def _get_initial_state(final_state: SSAValue) -> SSAValue | None:
    layer = final_state.owner
    if not isinstance(layer, OperatorLayer) or layer.kind not in RECURRENT_KINDS:
        return None
    assert isinstance(final_state, OpResult)
    operand_name = _STATE_OPERAND_BY_RESULT_INDEX.get(final_state.index)
    return layer.get_optional_operand(operand_name) if operand_name else None


def _find_initial_states(output: SSAValue) -> set[SSAValue]:
    """Return the sources of the initial states, if `output` consists only of final states."""
    source_values: set[SSAValue] = set()
    for initial_state in map(_get_initial_state, _find_source_values(output)):
        if initial_state is None:
            return set()
        source_values |= _find_source_values(initial_state)
    return source_values


def annotate_recurrent_states(function: FuncOp) -> None:
    """Set the state attribute on each output of `function` that is a state input's next value.

    The input and the output must correspond one to one, and have the same static shape and slots.
    """
    inputs, outputs = signature.get_inputs(function), signature.get_outputs(function)
    inputs_by_value, input_name_by_output_index = {port.value: port for port in inputs}, {}
    for output_index, port in enumerate(outputs):
        initial_states = _find_initial_states(port.value)
        state_port = inputs_by_value.get(initial_states.pop()) if len(initial_states) == 1 else None
        shape = get_static_shape(port.value)
        if (
            state_port
            and shape
            and (get_static_shape(state_port.value), state_port.slots) == (shape, port.slots)
        ):
            input_name_by_output_index[output_index] = state_port.name
    output_count_by_input_name = Counter(input_name_by_output_index.values())
    for output_index, input_name in input_name_by_output_index.items():
        if output_count_by_input_name[input_name] == 1:
            port = outputs[output_index]
            attributes = port.extra_attributes | {
                STATE_INPUT_ATTRIBUTE: make_string_attr(input_name)
            }
            outputs[output_index] = replace(port, extra_attributes=attributes)
    if input_name_by_output_index:
        signature.set_signature(function, inputs, outputs)
