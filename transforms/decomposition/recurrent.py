"""Decomposition of LSTM, GRU and RNN into dense and elementwise layers, unrolled or in a Loop.

One dense layer computes the input projection of all time steps. Time and batch are assigned to H
and W in memory order, so neither a time-major nor a batch-major sequence is transposed.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.operators import RECURRENT_KINDS, OperatorLayer
from opt_tool.dialects.barracuda.slots import C, D, H, N, Slots, W, make_slot_shape
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_ranked_shape, make_tensor_type, require_static_dim
from opt_tool.dialects.onnx.types import is_omitted
from opt_tool.transforms.decomposition.limits import MAX_UNROLL_COUNT
from opt_tool.transforms.decomposition.registry import register_decomposition
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import emit_reshape, emit_slice
from opt_tool.transforms.rewriting.expressions import Expression, concatenate_expressions
from opt_tool.transforms.rewriting.loops import emit_counted_loop

MAX_SEQUENCE_LENGTH = MAX_UNROLL_COUNT

type Activation = Callable[[Expression], Expression]
type State = list[Expression | None]
"""The hidden state and, in an LSTM, the cell state. None represents zeros."""

(
    _INPUT_INDEX,
    _WEIGHTS_INDEX,
    _RECURRENT_WEIGHTS_INDEX,
    _BIAS_INDEX,
    _LENGTHS_INDEX,
    _INITIAL_HIDDEN_INDEX,
    _INITIAL_CELL_INDEX,
    _PEEPHOLES_INDEX,
) = range(8)
_DEFAULT_ACTIVATIONS = {
    "lstm": ("Sigmoid", "Tanh", "Tanh"),
    "gru": ("Sigmoid", "Tanh"),
    "rnn": ("Tanh",),
}
_ACTIVATION_FORMULAS: dict[str, tuple[int, Callable[..., Expression]]] = {
    "sigmoid": (0, lambda x: x.sigmoid()),
    "tanh": (0, lambda x: x.tanh()),
    "relu": (0, lambda x: x.relu()),
    "softsign": (0, lambda x: x.softsign()),
    "softplus": (0, lambda x: x.softplus()),
    "leakyrelu": (1, lambda x, alpha: x.leaky_relu(alpha=alpha)),
    "thresholdedrelu": (1, lambda x, alpha: x.thresholded_relu(alpha=alpha)),
    "elu": (1, lambda x, alpha: x.elu(alpha=alpha)),
    "hardsigmoid": (2, lambda x, alpha, beta: x.hard_sigmoid(alpha=alpha, beta=beta)),
    "scaledtanh": (2, lambda x, alpha, beta: (x * beta).tanh() * alpha),
    "affine": (2, lambda x, alpha, beta: x * alpha + beta),
}
"""Maps an activation name to its parameter count (alpha, then beta) and its formula."""


def _get_activations(layer: OperatorLayer, direction_count: int) -> Iterator[Activation | None]:
    """Yield the activation functions of `layer`.

    Yield None for an unknown name or a missing parameter, whose default depends on the runtime.
    """
    parameter_iterators = [
        iter(layer.get_optional_parameter("activation_alpha", tuple) or ()),
        iter(layer.get_optional_parameter("activation_beta", tuple) or ()),
    ]
    activation_names = (
        layer.get_optional_parameter("activations", tuple)
        or _DEFAULT_ACTIVATIONS[layer.kind] * direction_count
    )
    for name in activation_names[: len(_DEFAULT_ACTIVATIONS[layer.kind]) * direction_count]:
        parameter_count, formula = _ACTIVATION_FORMULAS.get(name.lower(), (0, None))
        parameters = [next(iterator, None) for iterator in parameter_iterators[:parameter_count]]
        yield (
            None if formula is None or None in parameters else _bind_parameters(formula, parameters)
        )


def _bind_parameters(formula: Callable[..., Expression], parameters: list[Any]) -> Activation:
    return lambda x: formula(x, *parameters)


def _slice_weights(weights: Expression, slot: int, start: int, end: int) -> Expression:
    """Slice `weights` along `slot`. Unlike `Expression.slice_slot`, this folds a constant."""
    slices = {slot: slice(start, end)}
    return weights.wrap_operand(emit_slice(weights.rewriter, weights.value, slices))


def _add_biases(lhs: Expression, rhs: Expression) -> Expression:
    """Add the vectors `lhs` and `rhs`, folding constants. A shorter `rhs` is padded with zeros."""
    padding_size = require_static_dim(lhs.shape[C]) - require_static_dim(rhs.shape[C])
    padding = np.zeros(make_slot_shape([padding_size], (C,)), lhs.dtype)
    lhs_array, rhs_array = get_constant(lhs.value), get_constant(rhs.value)
    if lhs_array is not None and rhs_array is not None:
        return lhs.wrap_operand(lhs_array + np.concatenate([rhs_array, padding], C))
    return lhs + (rhs.concat(padding, axis=C) if padding.size else rhs)


@dataclass
class _Cell:
    """The cell of one direction. Each `emit_*_step` takes the input projection and the state."""

    layer: OperatorLayer
    hidden_size: int
    activations: list[Activation]
    recurrent_weights: list[Expression]
    recurrent_bias: Expression | None
    peepholes: list[Expression]

    def slice_gates(
        self, gates: Expression, first_gate_index: int, gate_count: int = 1
    ) -> Expression:
        return gates.slice_slot(
            C,
            first_gate_index * self.hidden_size,
            (first_gate_index + gate_count) * self.hidden_size,
        )

    def emit_activation(self, activation_index: int, x: Expression) -> Expression:
        clip_threshold = self.layer.get_optional_parameter("clip", float)
        return self.activations[activation_index](
            x if clip_threshold is None else x.clip(min=-clip_threshold, max=clip_threshold)
        )

    def add_recurrence(
        self, projection: Expression, hidden_state: Expression | None, matrix_index: int = 0
    ) -> Expression:
        if hidden_state is None:
            return projection
        return projection + hidden_state.dense(self.recurrent_weights[matrix_index])

    def emit_rnn_step(
        self, projection: Expression, hidden_state: Expression | None
    ) -> list[Expression]:
        return [self.emit_activation(0, self.add_recurrence(projection, hidden_state))]

    def emit_gru_step(
        self, projection: Expression, hidden_state: Expression | None
    ) -> list[Expression]:
        gates = self.emit_activation(
            0, self.add_recurrence(self.slice_gates(projection, 0, 2), hidden_state)
        )
        update_gate, reset_gate = self.slice_gates(gates, 0), self.slice_gates(gates, 1)
        projection = self.slice_gates(projection, 2)
        if self.recurrent_bias is None:
            projection = self.add_recurrence(
                projection, hidden_state and reset_gate * hidden_state, 1
            )
        elif hidden_state is None:
            projection += reset_gate * self.recurrent_bias
        else:
            projection += reset_gate * hidden_state.dense(
                self.recurrent_weights[1], self.recurrent_bias
            )
        candidate_state = self.emit_activation(1, projection)
        return [
            candidate_state
            + update_gate
            * (-candidate_state if hidden_state is None else hidden_state - candidate_state)
        ]

    def emit_lstm_step(
        self, projection: Expression, hidden_state: Expression | None, cell_state: Expression | None
    ) -> list[Expression]:
        gates = self.add_recurrence(projection, hidden_state)
        fused_gates = (
            None if self.peepholes else self.emit_activation(0, self.slice_gates(gates, 0, 3))
        )

        def emit_gate(gate_index: int, peephole_state: Expression | None) -> Expression:
            if fused_gates is not None:
                return self.slice_gates(fused_gates, gate_index)
            gate = self.slice_gates(gates, gate_index)
            return self.emit_activation(
                0,
                gate
                if peephole_state is None
                else gate + peephole_state * self.peepholes[gate_index],
            )

        input_gate = emit_gate(0, cell_state)
        new_cell_state = input_gate * self.emit_activation(1, self.slice_gates(gates, 3))
        if cell_state is not None:
            new_cell_state += cell_state * (
                1 - input_gate
                if self.layer.get_parameter("input_forget", int)
                else emit_gate(2, cell_state)
            )
        return [emit_gate(1, new_cell_state) * self.activations[2](new_cell_state), new_cell_state]

    def emit_step(
        self, projection: Expression, state: State, is_active: Expression | None
    ) -> list[Expression]:
        """Emit the output, followed by the next state.

        A batch row for which `is_active` is false outputs 0 and retains its `state`.
        """
        new_state = getattr(self, f"emit_{self.layer.kind}_step")(projection, *state)
        if is_active is None:
            return [new_state[0], *new_state]
        value_pairs = zip((new_state[0], *new_state), (None, *state))
        return [
            value.select_elements(is_active, previous_value or 0)
            for value, previous_value in value_pairs
        ]


def _assign_time_and_batch_slots(layer: OperatorLayer, first_slot: int, second_slot: int) -> Slots:
    layout = layer.get_parameter("layout", int)
    return (H, W) if (first_slot < second_slot) != bool(layout) else (W, H)


def get_step_count(layer: OperatorLayer) -> int | None:
    time_slot = layer.slots[_INPUT_INDEX][layer.get_parameter("layout", int)]
    return get_ranked_shape(layer.inputs[_INPUT_INDEX])[time_slot]


class _Unroller:
    def __init__(self, layer: OperatorLayer, rewriter: LayerRewriter):
        self.layer = layer
        self.operands_by_index = {
            index: Expression(rewriter, value)
            for index, value in enumerate(layer.operands)
            if not is_omitted(value)
        }
        self.result_slots = layer.slots[len(layer.operands) :]
        first_slot, second_slot, _ = layer.slots[_INPUT_INDEX]
        self.time_slot, self.batch_slot = _assign_time_and_batch_slots(
            layer, first_slot, second_slot
        )
        self.x = self.emit_operand(
            _INPUT_INDEX, self.reorder_slots(self.time_slot, self.batch_slot, C)
        )

    def reorder_slots(self, *slots: int) -> Slots:
        """Reorder `slots` from `layout=0` (batch second to last) to the layer's `layout`."""
        return (
            (slots[-2], *slots[:-2], slots[-1])
            if self.layer.get_parameter("layout", int)
            else slots
        )

    def emit_operand(self, operand_index: int, target_slots: Slots) -> Expression:
        return self.operands_by_index[operand_index].move_slots(
            self.layer.slots[operand_index], target_slots
        )

    def emit_weights(self, operand_index: int, direction_index: int) -> Expression:
        """Emit one direction of a weight operand: a matrix in N and C, or a vector in C."""
        slots = (H, W, C) if operand_index in (_WEIGHTS_INDEX, _RECURRENT_WEIGHTS_INDEX) else (H, C)
        weights = _slice_weights(
            self.emit_operand(operand_index, slots), H, direction_index, direction_index + 1
        )
        shape = make_slot_shape(weights.shape[W:], (N, C))
        return weights.wrap_operand(emit_reshape(weights.rewriter, weights.value, shape))

    def emit_results(self) -> list[SSAValue | None] | None:
        layer = self.layer
        direction_count = 2 if layer.get_parameter("direction", str) == "bidirectional" else 1
        weight_operand_indices = self.operands_by_index.keys() & {
            _WEIGHTS_INDEX,
            _RECURRENT_WEIGHTS_INDEX,
            _BIAS_INDEX,
            _PEEPHOLES_INDEX,
        }
        activations = [
            activation for activation in _get_activations(layer, direction_count) if activation
        ]
        activation_count = len(_DEFAULT_ACTIVATIONS[layer.kind])
        if len(activations) != activation_count * direction_count or any(
            None in self.operands_by_index[index].shape for index in weight_operand_indices
        ):
            return None
        direction_results = [
            self.emit_direction(
                direction_index,
                activations[direction_index * activation_count :][:activation_count],
            )
            for direction_index in range(direction_count)
        ]
        replacements: list[SSAValue | None] = []
        for index, (result, slots) in enumerate(zip(layer.results, self.result_slots)):
            if result.first_use is None:
                replacements.append(None)
                continue
            source_slots = self.reorder_slots(
                *([self.time_slot] if index == 0 else []), D, self.batch_slot, C
            )
            permuted_results = [
                results[index].move_slots(source_slots, slots) for results in direction_results
            ]
            replacements.append(
                concatenate_expressions(permuted_results, slots[source_slots.index(D)]).value
            )
        return replacements

    def build_cell(
        self, direction_index: int, activations: list[Activation]
    ) -> tuple[_Cell, Expression]:
        """Return the cell of `direction_index`, and the input projection of all time steps."""
        recurrent_weights = self.emit_weights(_RECURRENT_WEIGHTS_INDEX, direction_index)
        total_gate_size, hidden_size = (
            require_static_dim(recurrent_weights.shape[slot]) for slot in (N, C)
        )
        biases = (
            self.emit_weights(_BIAS_INDEX, direction_index)
            if _BIAS_INDEX in self.operands_by_index
            else self.x.wrap_operand(np.zeros(2 * total_gate_size))
        )
        recurrent_bias, recurrent_matrices, hoisted_bias_size = (
            None,
            [recurrent_weights],
            total_gate_size,
        )
        if self.layer.kind == "gru":
            gate_bounds = ((0, 2 * hidden_size), (2 * hidden_size, total_gate_size))
            recurrent_matrices = [
                _slice_weights(recurrent_weights, N, start, end) for start, end in gate_bounds
            ]
            if self.layer.get_parameter("linear_before_reset", int):
                hoisted_bias_size = 2 * hidden_size
                recurrent_bias = _slice_weights(
                    biases, C, total_gate_size + hoisted_bias_size, 2 * total_gate_size
                )
        peepholes = []
        if _PEEPHOLES_INDEX in self.operands_by_index:
            peephole_vector = self.emit_weights(_PEEPHOLES_INDEX, direction_index)
            peephole_starts = range(0, 3 * hidden_size, hidden_size)
            peepholes = [
                _slice_weights(peephole_vector, C, start, start + hidden_size)
                for start in peephole_starts
            ]
        bias = _add_biases(
            _slice_weights(biases, C, 0, total_gate_size),
            _slice_weights(biases, C, total_gate_size, total_gate_size + hoisted_bias_size),
        )
        cell = _Cell(
            self.layer, hidden_size, activations, recurrent_matrices, recurrent_bias, peepholes
        )
        return cell, self.x.dense(self.emit_weights(_WEIGHTS_INDEX, direction_index), bias)

    def emit_initial_state(self, operand_index: int, direction_index: int) -> Expression | None:
        if operand_index not in self.operands_by_index:
            return None
        state_array = get_constant(self.operands_by_index[operand_index].value)
        if state_array is not None and not state_array.any():
            return None
        return self.emit_operand(
            operand_index, self.reorder_slots(D, self.batch_slot, C)
        ).slice_slot(D, direction_index, direction_index + 1)

    def emit_sequence_lengths(self) -> Expression | None:
        if _LENGTHS_INDEX not in self.operands_by_index:
            return None
        length_array = get_constant(self.operands_by_index[_LENGTHS_INDEX].value)
        has_full_length = length_array is not None and np.all(
            length_array == get_step_count(self.layer)
        )
        return None if has_full_length else self.emit_operand(_LENGTHS_INDEX, (self.batch_slot,))

    def emit_direction(
        self, direction_index: int, activations: list[Activation]
    ) -> list[Expression]:
        """Emit the output sequence of `direction_index`, followed by its final state."""
        layer, sequence_lengths = self.layer, self.emit_sequence_lengths()
        cell, projections = self.build_cell(direction_index, activations)
        state_operand_indices = (
            (_INITIAL_HIDDEN_INDEX, _INITIAL_CELL_INDEX)
            if layer.kind == "lstm"
            else (_INITIAL_HIDDEN_INDEX,)
        )
        state: State = [
            self.emit_initial_state(index, direction_index) for index in state_operand_indices
        ]
        time_stride = (
            -1 if direction_index or layer.get_parameter("direction", str) == "reverse" else 1
        )
        output_sequence, *final_state = self.emit_steps(
            cell, projections, state, sequence_lengths, time_stride
        )
        if sequence_lengths is not None:
            final_state = [value.select_elements(sequence_lengths > 0, 0) for value in final_state]
        return [output_sequence, *final_state]

    def emit_steps(
        self,
        cell: _Cell,
        projections: Expression,
        state: State,
        sequence_lengths: Expression | None,
        time_stride: int,
    ) -> list[Expression]:
        """Emit the output sequence, then the final state. `time_stride` is -1 for reverse order."""
        step_outputs = []
        for step_index in range(require_static_dim(get_step_count(self.layer)))[::time_stride]:
            projection = projections.slice_slot(self.time_slot, step_index, step_index + 1)
            output, *new_state = cell.emit_step(
                projection, state, sequence_lengths and sequence_lengths > step_index
            )
            step_outputs.append(output)
            state = [*new_state]
        return [concatenate_expressions(step_outputs[::time_stride], self.time_slot), *new_state]


class _LoopBuilder(_Unroller):
    """Emits one time step as the body of a Loop. Carried values and outputs are in ONNX order."""

    def emit_dim(self, slot: int) -> Expression:
        if (size := self.x.shape[slot]) is None:
            return self.x.size(axis=slot)
        return self.x.wrap_operand(self.x.rewriter.emit_constant(size, np.int64))

    def emit_zero_state(self, hidden_size: int) -> Expression:
        batch_size = self.x.shape[self.batch_slot]
        shape = make_slot_shape((batch_size, hidden_size), (self.batch_slot, C))
        dynamic_sizes = [self.emit_dim(self.batch_slot)] if batch_size is None else []
        return self.x.wrap_operand(0).expand(
            *dynamic_sizes, types=[make_tensor_type(self.x.dtype, shape)]
        )

    def emit_steps(
        self,
        cell: _Cell,
        projections: Expression,
        state: State,
        sequence_lengths: Expression | None,
        time_stride: int,
    ) -> list[Expression]:
        x, state_slots = self.x, (self.batch_slot, C)
        step_count = self.emit_dim(self.time_slot)
        is_sequence_used = self.layer.results[0].first_use is not None
        last_step_index = step_count - 1

        def emit_from_onnx(value: SSAValue, slots: Slots) -> Expression:
            return x.wrap_operand(value).from_onnx(slots=slots)

        def build_body(
            iteration_index: SSAValue, carried_values: Sequence[SSAValue]
        ) -> list[SSAValue]:
            step_index = emit_from_onnx(iteration_index, ())
            step_index = (step_index if time_stride == 1 else last_step_index - step_index).cast(
                "int32"
            )
            # `max(0)` lets range analysis prove that the index is non-negative.
            projection = projections.gather(step_index.max(0), axis=self.time_slot)
            output, *new_state = cell.emit_step(
                projection,
                [emit_from_onnx(value, state_slots) for value in carried_values],
                sequence_lengths and sequence_lengths > step_index,
            )
            yielded_values = [*new_state, output] if is_sequence_used else new_state
            return [value.to_onnx(slots=state_slots).value for value in yielded_values]

        initial_values = [
            (value or self.emit_zero_state(cell.hidden_size)).to_onnx(slots=state_slots).value
            for value in state
        ]
        state_shape = (x.shape[self.batch_slot], cell.hidden_size)
        sequence_type = make_tensor_type(x.dtype, (x.shape[self.time_slot], *state_shape))
        loop = emit_counted_loop(
            x.rewriter,
            step_count.to_onnx(slots=()).value,
            initial_values,
            [make_tensor_type(x.dtype, state_shape)] * len(state),
            [sequence_type] if is_sequence_used else [],
            build_body,
        )
        final_state = [emit_from_onnx(value, state_slots) for value in loop.results[: len(state)]]
        if not is_sequence_used:
            # The first entry is a placeholder for the unused output sequence.
            return [final_state[0], *final_state]
        output_sequence = emit_from_onnx(loop.results[-1], (H, W, C))
        output_sequence = x.wrap_operand(
            emit_slice(x.rewriter, output_sequence.value, {H: slice(None, None, time_stride)})
        )
        return [output_sequence.move_slots((H, W), (self.time_slot, self.batch_slot)), *final_state]


@register_decomposition("recurrent", *RECURRENT_KINDS)
def decompose_recurrent_layer(
    layer: OperatorLayer, rewriter: LayerRewriter
) -> list[SSAValue | None] | None:
    """Unroll `layer`. Requires a static sequence length from 1 to `MAX_SEQUENCE_LENGTH`."""
    step_count = get_step_count(layer)
    if not step_count or step_count > MAX_SEQUENCE_LENGTH:
        return None
    return _Unroller(layer, rewriter).emit_results()


@register_decomposition("recurrent_loop", *RECURRENT_KINDS)
def decompose_recurrent_to_loop(
    layer: OperatorLayer, rewriter: LayerRewriter
) -> list[SSAValue | None] | None:
    return _LoopBuilder(layer, rewriter).emit_results()
