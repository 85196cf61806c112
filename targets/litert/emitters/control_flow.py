"""Emitters of If and Loop. Each region is a subgraph, whose inputs include its captured values."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from opt_tool.dialects.barracuda.layer import get_element_count
from opt_tool.dialects.barracuda.slots import RANK
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import DType, TypeShape, get_ranked_shape, require_static_dim
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.dialects.onnx.types import is_omitted
from opt_tool.targets.litert.emitters.block_emitter import create_tensor, encode_block, set_outputs
from opt_tool.targets.litert.emitters.encoder import BOOL, INT32, INT64, Encoder, register_emitter
from opt_tool.targets.litert.graph import Tensor

_UNBOUNDED_TRIP_COUNT = 2**63 - 1

_ITERATION_BLOCK_SIZES = (16384, 2048, 256, 16)
"""The maximum iteration count of each nested WHILE of a Loop with scan outputs, outermost first.

WHILE copies its variables in every iteration, so one accumulator would take quadratic time.
"""


def _find_captured_values(op: Operation) -> list[SSAValue]:
    """Return the computed values that the regions of `op` read from enclosing blocks."""
    nested_ops = [nested_op for region in op.regions for nested_op in region.walk()]
    nested_blocks = {nested_op.parent for nested_op in nested_ops}
    operands = dict.fromkeys(value for nested_op in nested_ops for value in nested_op.operands)
    return [
        value
        for value in operands
        if (value.owner if isinstance(value.owner, Block) else value.owner.parent)
        not in nested_blocks
        and get_constant(value) is None
        and not is_omitted(value)
    ]


def _create_tensor_like(tensor: Tensor) -> Tensor:
    return Tensor(tensor.dtype, tensor.shape, None, tensor.quantization)


def create_subgraph(parent_encoder: Encoder, name_prefix: str, inputs: Sequence[Tensor]) -> Encoder:
    encoder = Encoder(
        parent_encoder.subgraphs,
        f"{name_prefix}_{len(parent_encoder.subgraphs)}",
        parent_encoder.profile,
        parent_encoder.dims.analysis,
    )
    encoder.graph.inputs = list(map(_create_tensor_like, inputs))
    return encoder


def _encode_region(
    block: Block, values: Sequence[SSAValue], tensors: Sequence[Tensor], encoder: Encoder
) -> list[Tensor]:
    """Bind `values` to `tensors`, encode `block`, and return the yielded tensors."""
    for value, tensor in zip(values, tensors, strict=True):
        encoder.bind_value(value, tensor)
    encode_block(block, encoder)
    assert block.last_op is not None
    return [encoder.get_tensor(value, get_ranked_shape(value)) for value in block.last_op.operands]


@register_emitter("onnx.If")
def emit_if(op: OnnxOp, encoder: Encoder) -> list[Tensor]:
    """Emit `op` as an IF, which prepares both branches, even if invalid for the input sizes.

    A RESHAPE to a shape that is a subgraph input defers preparation until the branch runs.
    """
    captured_values = _find_captured_values(op)
    inputs = [encoder.get_any_view(value) for value in captured_values]
    dynamic_input_indices = [index for index, tensor in enumerate(inputs) if None in tensor.shape]
    inputs += [encoder.emit_shape(inputs[index]) for index in dynamic_input_indices]
    results = [create_tensor(result) for result in op.results]
    branch_encoders = []
    for branch_name, region in zip(("then", "else"), op.regions):
        branch_encoder = create_subgraph(encoder, branch_name, inputs)
        captured_tensors = branch_encoder.graph.inputs[: len(captured_values)]
        used_values = {value for nested_op in region.walk() for value in nested_op.operands}
        for index, shape_tensor in zip(
            dynamic_input_indices, branch_encoder.graph.inputs[len(captured_values) :]
        ):
            if captured_values[index] in used_values:
                captured_tensors[index] = branch_encoder.emit(
                    "RESHAPE", [captured_tensors[index], shape_tensor]
                )
        set_outputs(
            branch_encoder,
            _encode_region(region.block, captured_values, captured_tensors, branch_encoder),
        )
        branch_encoders.append(branch_encoder)
    encoder.add_operator(
        "IF",
        [encoder.get_tensor(op.get_operand("cond"), (1,)), *inputs],
        *results,
        thenSubgraphIndex=branch_encoders[0].subgraph_index,
        elseSubgraphIndex=branch_encoders[1].subgraph_index,
    )
    return results


class _LoopState(NamedTuple):
    """The variables of a WHILE."""

    counter: Tensor
    condition: Tensor
    carried_tensors: list[Tensor]
    scan_buffers: list[Tensor]
    """For each scan output, a matrix with a row for each iteration of the innermost WHILE."""
    element_shapes: list[Tensor]
    """For each scan output whose elements have a dynamic shape, the shape of one element."""
    local_tensors: list[Tensor]
    """The variables that the enclosing WHILE does not have."""

    def flatten_tensors(self) -> list[Tensor]:
        tensor_groups = (
            self.carried_tensors,
            self.scan_buffers,
            self.element_shapes,
            self.local_tensors,
        )
        return [
            self.counter,
            self.condition,
            *(tensor for tensor_group in tensor_groups for tensor in tensor_group),
        ]

    def unflatten_tensors(self, tensors: Sequence[Tensor]) -> _LoopState:
        """Group the leading `tensors` into a state with the same field lengths as `self`."""
        remaining_tensors = iter(tensors[2:])
        tensor_groups = (
            self.carried_tensors,
            self.scan_buffers,
            self.element_shapes,
            self.local_tensors,
        )
        return _LoopState(
            tensors[0],
            tensors[1],
            *(list(islice(remaining_tensors, len(tensor_group))) for tensor_group in tensor_groups),
        )


type _BodyEmitter = Callable[[Encoder, _LoopState, Tensor, list[Tensor]], _LoopState]
"""Maps the state, the counter limit and the captured tensors to the next state."""


class _LoopEncoder:
    def __init__(self, op: OnnxOp):
        self.op, self.body_block = op, op.regions[0].block
        self.captured_values = _find_captured_values(op)
        self.carried_shapes = [_get_carried_shape(value) for value in self.body_block.args[2:]]
        self.scan_outputs = [
            create_tensor(result) for result in op.results[len(self.carried_shapes) :]
        ]
        self.dynamic_scan_indices = [
            index
            for index, scan_output in enumerate(self.scan_outputs)
            if None in scan_output.shape[1:]
        ]

    def emit_results(self, encoder: Encoder) -> list[Tensor]:
        trip_count, condition, *initial_values = self.op.operands
        counter_limit = (
            encoder.emit_constant(_UNBOUNDED_TRIP_COUNT, INT64)
            if is_omitted(trip_count)
            else encoder.get_tensor(trip_count, ())
        )
        max_trip_count = (
            _UNBOUNDED_TRIP_COUNT if counter_limit.data is None else counter_limit.data.item()
        )
        buffer_row_count = max(1, min(max_trip_count, _ITERATION_BLOCK_SIZES[-1]))
        state = _LoopState(
            encoder.emit_constant(0, INT64),
            encoder.emit_constant(True, BOOL)
            if is_omitted(condition)
            else encoder.get_tensor(condition, ()),
            [
                encoder.extend_rank(encoder.get_tensor(value, get_ranked_shape(value)), len(shape))
                for value, shape in zip(initial_values, self.carried_shapes)
            ],
            [
                _emit_buffer(scan_output, buffer_row_count, encoder)
                for scan_output in self.scan_outputs
            ],
            [  # ONNX Runtime's shape after zero iterations
                encoder.emit_constant(
                    [0 if size is None else size for size in scan_output.shape[1:]]
                )
                for scan_output in map(self.scan_outputs.__getitem__, self.dynamic_scan_indices)
            ],
            [],
        )
        block_sizes = [
            size for size in _ITERATION_BLOCK_SIZES if self.scan_outputs and size < max_trip_count
        ]
        captured_tensors = [_get_captured_view(value, encoder) for value in self.captured_values]
        state, scan_elements = self.emit_iterations(
            block_sizes, encoder, state, counter_limit, captured_tensors
        )
        element_shapes_by_index = dict(zip(self.dynamic_scan_indices, state.element_shapes))
        results = list(state.carried_tensors)
        for scan_index, scan_output in enumerate(self.scan_outputs):
            iteration_count = scan_output.shape[0]
            leading_sizes: list[int | Tensor] = [
                encoder.emit_cast(encoder.emit_reshape(state.counter, (1,)), INT32)
                if iteration_count is None
                else iteration_count
            ]
            if scan_index in element_shapes_by_index:
                shape_parts = [
                    encoder.emit_int32_vector(leading_sizes),
                    element_shapes_by_index[scan_index],
                ]
                shape_tensor = encoder.emit(
                    "CONCATENATION", shape_parts, (len(scan_output.shape),), axis=0
                )
            else:
                shape_tensor = encoder.emit_int32_vector(
                    [*leading_sizes, *map(require_static_dim, scan_output.shape[1:])]
                )
            results.append(
                encoder.emit(
                    "RESHAPE", [scan_elements[scan_index], shape_tensor], scan_output.shape
                )
            )
        return results

    def emit_iterations(
        self,
        block_sizes: Sequence[int],
        encoder: Encoder,
        state: _LoopState,
        counter_limit: Tensor,
        captured_tensors: list[Tensor],
    ) -> tuple[_LoopState, list[Tensor]]:
        """Emit iterations up to `counter_limit`. Returns the final state and the scan elements."""
        if block_sizes:
            empty_accumulators = [
                encoder.emit_constant(np.zeros((1, 0)), buffer_tensor.dtype)
                for buffer_tensor in state.scan_buffers
            ]
            state = self.emit_while(
                partial(self.emit_iteration_block, block_sizes),
                encoder,
                state._replace(local_tensors=empty_accumulators),
                [counter_limit, *captured_tensors],
                [(1, None)] * len(empty_accumulators),
            )
            return state, state.local_tensors
        # int64 keeps DYNAMIC_UPDATE_SLICE on the CPU: the GPU accelerator updates the wrong row.
        row_offsets = [encoder.emit_constant([0, 0], INT64)] if state.scan_buffers else []
        state = self.emit_while(
            self.emit_iteration,
            encoder,
            state._replace(local_tensors=row_offsets),
            [counter_limit, *captured_tensors],
            [offset.shape for offset in row_offsets],
        )
        if all(
            scan_output.shape[0] == buffer_tensor.shape[0]
            for scan_output, buffer_tensor in zip(self.scan_outputs, state.scan_buffers)
        ):
            # Every row is written, and SLICE's result would be dynamic.
            return state, state.scan_buffers
        slice_sizes = encoder.emit(
            "ADD", [state.local_tensors[0], encoder.emit_constant([0, -1], INT64)]
        )
        return state, [
            encoder.emit("SLICE", [buffer, row_offsets[0], slice_sizes], (None, buffer.shape[1]))
            for buffer in state.scan_buffers
        ]

    def emit_iteration_block(
        self,
        block_sizes: Sequence[int],
        body_encoder: Encoder,
        state: _LoopState,
        counter_limit: Tensor,
        captured_tensors: list[Tensor],
    ) -> _LoopState:
        """Emit up to `block_sizes[0]` iterations.

        Their scan elements are appended to `state.local_tensors`.
        """
        block_end = body_encoder.emit(
            "ADD", [state.counter, body_encoder.emit_constant(block_sizes[0], INT64)]
        )
        counter_limit = body_encoder.emit("MINIMUM", [block_end, counter_limit])
        next_state, scan_elements = self.emit_iterations(
            block_sizes[1:], body_encoder, state, counter_limit, captured_tensors
        )
        accumulators = [
            body_encoder.emit(
                "CONCATENATION", [accumulator, _emit_row(tensor, body_encoder)], axis=1
            )
            for accumulator, tensor in zip(state.local_tensors, scan_elements)
        ]
        return next_state._replace(local_tensors=accumulators)

    def emit_iteration(
        self,
        body_encoder: Encoder,
        state: _LoopState,
        counter_limit: Tensor,
        captured_tensors: list[Tensor],
    ) -> _LoopState:
        """Emit the Loop's body, which writes its scan elements at `state.local_tensors[0]`."""
        condition, *yielded_tensors = _encode_region(
            self.body_block,
            [*self.body_block.args, *self.captured_values],
            [state.counter, state.condition, *state.carried_tensors, *captured_tensors],
            body_encoder,
        )
        scan_elements, updated_buffers = yielded_tensors[len(state.carried_tensors) :], []
        for buffer, element in zip(state.scan_buffers, scan_elements):
            element_row = _emit_row(element, body_encoder)
            if buffer.shape[1] is None:
                buffer = _emit_widened_buffer(buffer, element_row, body_encoder)
            updated_buffers.append(
                body_encoder.emit(
                    "DYNAMIC_UPDATE_SLICE", [buffer, element_row, *state.local_tensors]
                )
            )
        return _LoopState(
            body_encoder.emit("ADD", [state.counter, body_encoder.emit_constant(1, INT64)]),
            body_encoder.emit_reshape(condition, ()),
            [
                body_encoder.extend_rank(tensor, len(shape))
                for tensor, shape in zip(yielded_tensors, self.carried_shapes)
            ],
            updated_buffers,
            [body_encoder.emit_shape(scan_elements[index]) for index in self.dynamic_scan_indices],
            [
                body_encoder.emit("ADD", [offset, body_encoder.emit_constant([1, 0], INT64)])
                for offset in state.local_tensors
            ],
        )

    def emit_while(
        self,
        emit_body: _BodyEmitter,
        encoder: Encoder,
        initial_state: _LoopState,
        invariants: list[Tensor],
        local_shapes: Sequence[TypeShape],
    ) -> _LoopState:
        """Emit a WHILE. `invariants` are the counter limit and the captured tensors."""
        inputs = [*initial_state.flatten_tensors(), *invariants]
        outputs, variable_count = (
            list(map(_create_tensor_like, inputs)),
            len(inputs) - len(invariants),
        )
        result_state = initial_state.unflatten_tensors(outputs)
        for tensor, shape in zip(
            (*result_state.carried_tensors, *result_state.local_tensors),
            (*self.carried_shapes, *local_shapes),
            strict=True,
        ):
            tensor.shape = shape

        condition_encoder = create_subgraph(encoder, "condition", outputs)
        counter, condition, *_ = condition_encoder.graph.inputs
        is_below_limit = condition_encoder.emit(
            "LESS", [counter, condition_encoder.graph.inputs[variable_count]], dtype=BOOL
        )
        # ONNX Runtime uses the body's condition even if the loop has no condition operand.
        set_outputs(
            condition_encoder, [condition_encoder.emit("LOGICAL_AND", [is_below_limit, condition])]
        )

        body_encoder = create_subgraph(encoder, "body", outputs)
        counter_limit, *captured_tensors = body_encoder.graph.inputs[variable_count:]
        next_state = emit_body(
            body_encoder,
            result_state.unflatten_tensors(body_encoder.graph.inputs),
            counter_limit,
            captured_tensors,
        )
        set_outputs(body_encoder, next_state.flatten_tensors())
        # WHILE does not copy an input that is an output.
        body_encoder.graph.outputs += [counter_limit, *captured_tensors]
        encoder.add_operator(
            "WHILE",
            inputs,
            *outputs,
            condSubgraphIndex=condition_encoder.subgraph_index,
            bodySubgraphIndex=body_encoder.subgraph_index,
        )
        return result_state


def _get_captured_view(value: SSAValue, encoder: Encoder) -> Tensor:
    """Return a view of `value` in its slots, which avoids a RESHAPE in every iteration."""
    if len(get_ranked_shape(value)) != RANK:
        return encoder.get_any_view(value)
    return encoder.get_slot_view(value, encoder.choose_slots([value], max_rank=RANK))


def _get_carried_shape(argument: SSAValue) -> TypeShape:
    """Return the shape of the WHILE variable for `argument`.

    A unit axis precedes a dynamic first dimension, because WHILE treats a first dimension that
    varies between 0 and 1 as static.
    """
    shape = get_ranked_shape(argument)
    return (1, *shape) if shape[:1] == (None,) and len(shape) < RANK else shape


def _emit_row(tensor: Tensor, encoder: Encoder) -> Tensor:
    return encoder.emit_reshape(tensor, (1, get_element_count(tensor.shape)))


def _emit_zeros(sizes: Sequence[int | Tensor], dtype: DType, encoder: Encoder) -> Tensor:
    """Emit a zero matrix of shape `sizes`, computed at run time to reduce the file size."""
    zero_matrix = Tensor(dtype, tuple(size if isinstance(size, int) else None for size in sizes))
    inputs = [encoder.emit_constant([[0]], dtype), encoder.emit_int32_vector(sizes)]
    encoder.add_operator("BROADCAST_TO", inputs, zero_matrix)
    return zero_matrix


def _emit_buffer(scan_output: Tensor, row_count: int, encoder: Encoder) -> Tensor:
    """Emit a zero buffer for `scan_output`, with 0 columns if the element size is dynamic."""
    column_count = get_element_count(scan_output.shape[1:])
    buffer = _emit_zeros([row_count, column_count or 0], scan_output.dtype, encoder)
    buffer.shape = (row_count, column_count)
    return buffer


def _emit_widened_buffer(buffer: Tensor, row: Tensor, encoder: Encoder) -> Tensor:
    """Pad `buffer` with zeros to the column count of `row`."""
    missing_column_count = encoder.dims.emit_binary_op(
        "SUB", encoder.emit_dim(row, 1), encoder.emit_dim(buffer, 1)
    )
    zero_columns = _emit_zeros(
        [encoder.emit_dim(buffer, 0), missing_column_count], buffer.dtype, encoder
    )
    return encoder.emit("CONCATENATION", [buffer, zero_columns], axis=1)


@register_emitter("onnx.Loop")
def emit_loop(op: OnnxOp, encoder: Encoder) -> list[Tensor]:
    return _LoopEncoder(op).emit_results(encoder)
