"""Accuracy measurement for models whose outputs are selected rows, such as detections.

A small error in the scores reorders the results of TopK or NonMaxSuppression, and an elementwise
SNR counts the permutation as noise. Such a model is measured with the indices of the float model as
extra inputs, and with the operands that determine the indices as extra outputs.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from math import prod

import numpy as np
from xdsl.dialects.builtin import UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from opt_tool.checking.data import Sample
from opt_tool.checking.runners import NamedValues
from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.reshaping import FromOnnxLayer, ToOnnxLayer
from opt_tool.dialects.barracuda.slots import get_non_unit_slots
from opt_tool.dialects.core.locations import get_node_name
from opt_tool.dialects.core.tensors import Array, get_ranked_shape, get_tensor_spec, is_float
from opt_tool.dialects.core.traits import HasWeights, ReadsShapeOnly, has_trait
from opt_tool.dialects.signature import Port
from opt_tool.transforms.analysis.filtered_sizes import FILTERED_INPUT_ATTRIBUTE
from opt_tool.transforms.quantization.layers import is_float32

_SELECTION_KINDS = {"top_k", "non_max_suppression", "non_zero"}
_INDEX_PORT_PREFIX = "opt_tool.selection."
_MAX_RELATIVE_ROW_ERROR = 0.1
"""Two float rows match if their distance is at most this fraction of the expected row's norm."""
_MAX_COMPARED_ROW_COUNT = 1024


@dataclass
class _Selections:
    ops: list[Operation] = field(default_factory=list)
    index_values: list[SSAValue] = field(default_factory=list)
    operand_ports: list[Port] = field(default_factory=list)


def _get_nested_kinds(op: Operation) -> set[str]:
    return {layer.kind for layer in op.walk() if isinstance(layer, Layer)}


def _has_nested_weights(op: Operation) -> bool:
    return any(has_trait(nested_op, HasWeights) for nested_op in op.walk())


def _get_data_operands(op: Operation) -> list[SSAValue]:
    """Return the values whose elements `op` or its nested ops read."""
    return [
        operand
        for nested_op in op.walk()
        if not has_trait(nested_op, ReadsShapeOnly)
        for operand in nested_op.operands
    ]


def find_dependent_values(function: FuncOp, source_ops: Iterable[Operation]) -> set[SSAValue]:
    """Return the results of `source_ops`, and the top-level values computed from their elements."""
    dependent_values: set[SSAValue] = {result for op in source_ops for result in op.results}
    for op in function.body.block.ops:
        if not dependent_values.isdisjoint(_get_data_operands(op)):
            dependent_values.update(op.results)
    return dependent_values


def _create_port(name: str, value: SSAValue) -> Port:
    return Port(name, value, slots=get_non_unit_slots(get_ranked_shape(value)))


def _get_index_values(op: Operation) -> list[SSAValue]:
    """Return the results of the selection `op`, in slot layout, except the values of a top_k."""
    if isinstance(op, Layer):
        return [op.results[-1]]
    users = (use.operation for result in op.results for use in result.uses)
    return [user.result for user in users if isinstance(user, FromOnnxLayer)]


def _find_selections(function: FuncOp) -> _Selections:
    """Return the top-level selections that read the result of a layer with weights."""
    selections = _Selections()
    float_sources_by_value: dict[SSAValue, list[SSAValue]] = {}  # the nearest float values upstream
    for op in function.body.block.ops:
        operand_sources = list(
            dict.fromkeys(
                source
                for value in _get_data_operands(op)
                for source in float_sources_by_value.get(value, ())
            )
        )
        has_weights = _has_nested_weights(op)
        if not (has_weights or operand_sources):
            continue
        index_values = []
        if not has_weights and _get_nested_kinds(op) & _SELECTION_KINDS:
            index_values = _get_index_values(op)
            op_name = get_node_name(op) or op.name
            for source in operand_sources:
                port_name = f"{op_name} (selection operand {len(selections.operand_ports)})"
                selections.operand_ports.append(_create_port(port_name, source))
            selections.ops.append(op)
            selections.index_values += index_values
        for result in op.results:
            is_slot_tensor = isinstance(op, Layer) and not isinstance(op, ToOnnxLayer)
            if result not in index_values and not (index_values and op.regions):
                is_measurable = is_slot_tensor and is_float32(result)
                if result_sources := [result] if is_measurable else operand_sources:
                    float_sources_by_value[result] = result_sources
    return selections


def has_selected_outputs(function: FuncOp) -> bool:
    """Return whether a selection determines the order of the output rows of `function`.

    Return False for a selection that only routes data between layers, as in a mixture of experts.
    """
    selections = _find_selections(function)
    if not selections.index_values:
        return False
    downstream_values = find_dependent_values(function, selections.ops[-1:])
    is_postprocessing = not any(
        isinstance(value.owner, Operation) and _has_nested_weights(value.owner)
        for value in downstream_values
    )
    indices_shape = get_ranked_shape(selections.index_values[-1])
    selected_row_counts = {size for size in indices_shape if size not in (1, None)}
    row_shape = _get_row_shape(_get_selected_outputs(function))
    return (
        is_postprocessing
        or "non_max_suppression" in _get_nested_kinds(function)
        or (bool(row_shape) and selected_row_counts == {row_shape[-1]})
    )


def add_selection_outputs(function: FuncOp) -> None:
    """Make `function` also return the operands and the indices of its selections."""
    selections = _find_selections(function)
    index_ports = [
        _create_port(f"{_INDEX_PORT_PREFIX}{index}", value)
        for index, value in enumerate(selections.index_values)
    ]
    outputs = [*signature.get_outputs(function), *selections.operand_ports, *index_ports]
    signature.set_signature(function, signature.get_inputs(function), outputs)


def create_sample(inputs: NamedValues, outputs: NamedValues) -> Sample:
    """Return a sample in which the indices from `add_selection_outputs` are inputs."""
    # ONNX Runtime returns int64 as `longlong`, which LiteRT rejects as an input type.
    indices_by_port_name = {
        name: array.astype(array.dtype.name)
        for name, array in outputs.items()
        if name.startswith(_INDEX_PORT_PREFIX)
    }
    other_outputs = {
        name: value for name, value in outputs.items() if name not in indices_by_port_name
    }
    return Sample({**inputs, **indices_by_port_name}, other_outputs)


def get_model_inputs(sample: Sample) -> NamedValues:
    """Return the inputs of `sample`, without the indices that `create_sample` added."""
    return {
        name: value
        for name, value in sample.inputs.items()
        if not name.startswith(_INDEX_PORT_PREFIX)
    }


def convert_selections_to_inputs(function: FuncOp) -> None:
    """Make the selected indices inputs of `function`, and the selections' operands outputs."""
    selections, block = _find_selections(function), function.body.block
    inputs = signature.get_inputs(function)
    outputs = [*signature.get_outputs(function), *selections.operand_ports]
    arguments_by_value = {}
    for index, value in enumerate(selections.index_values):
        arguments_by_value[value] = block.insert_arg(value.type, len(block.args))
        value.replace_all_uses_with(arguments_by_value[value])
        port = _create_port(f"{_INDEX_PORT_PREFIX}{index}", arguments_by_value[value])
        inputs.append(replace(port, extra_attributes={FILTERED_INPUT_ATTRIBUTE: UnitAttr()}))
    outputs = [
        replace(port, value=arguments_by_value.get(port.value, port.value)) for port in outputs
    ]
    signature.set_signature(function, inputs, outputs)


def _get_selected_outputs(function: FuncOp) -> list[Port]:
    """Return the tensor outputs of `function` that depend on a selection, except for scalars."""
    dependent_values = find_dependent_values(function, _find_selections(function).ops)
    return [
        port
        for port in signature.get_outputs(function)
        if port.value in dependent_values
        and get_tensor_spec(port.value.type)
        and any(size != 1 for size in port.shape or ())
    ]


def _get_row_shape(ports: Sequence[Port]) -> list[int | None]:
    """Return the leading dimensions that all of `ports` share, which index the rows."""
    shapes = [port.permute_to_original_order(port.shape or ()) for port in ports]
    common_sizes = takewhile(lambda sizes: len(set(sizes)) == 1, zip(*shapes))
    max_rank = max(map(len, shapes), default=0)
    return [sizes[0] for sizes in common_sizes][: max(max_rank - 1, 1)]


class RowMatcher:
    """Counts the output rows that two models have in common, regardless of their order."""

    def __init__(self, function: FuncOp):
        ports = _get_selected_outputs(function)
        self._output_names = [port.name for port in ports]
        self._row_rank = len(_get_row_shape(ports))
        self._row_count = self._match_count = 0

    def add_outputs(self, expected: NamedValues, actual: NamedValues) -> None:
        match_matrices = [
            _match_rows(self._reshape_rows(expected[name]), self._reshape_rows(actual[name]))
            for name in self._output_names
        ]
        for shape in {matrix.shape for matrix in match_matrices}:
            is_match = np.all([matrix for matrix in match_matrices if matrix.shape == shape], 0)
            self._row_count += max(shape)
            self._match_count += int(min(is_match.any(0).sum(), is_match.any(1).sum()))

    def _reshape_rows(self, array: Array) -> Array:
        row_count, row_size = (
            prod(array.shape[: self._row_rank]),
            prod(array.shape[self._row_rank :]),
        )
        return array.reshape(row_count, row_size)[:_MAX_COMPARED_ROW_COUNT]

    @property
    def row_agreement(self) -> float:
        return self._match_count / self._row_count if self._row_count else 1.0


def _match_rows(expected: Array, actual: Array) -> Array:
    """Return a matrix that is true where a row of `expected` matches a row of `actual`."""
    if expected.shape[1] != actual.shape[1]:
        return np.zeros((len(expected), len(actual)), bool)
    max_relative_error = _MAX_RELATIVE_ROW_ERROR if is_float(expected.dtype) else 0
    expected, actual = (
        np.nan_to_num(rows.astype(np.float32)).astype(np.float64) for rows in (expected, actual)
    )
    expected_energies = np.square(expected).sum(1, keepdims=True)
    squared_distances = expected_energies + np.square(actual).sum(1) - 2 * expected @ actual.T
    return np.asarray(squared_distances <= max_relative_error**2 * expected_energies)
