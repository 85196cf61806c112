"""Replacement of sequences and optionals with the tensors that they contain."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.core.tensors import get_element_type, get_tensor_spec
from opt_tool.dialects.onnx.ops import OnnxOp, create_op, producer
from opt_tool.dialects.onnx.types import SeqType
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.loops import inline_block
from opt_tool.transforms.rewriting.matchers import (
    DimSource,
    emit_dim,
    emit_onnx_reshape,
    emit_onnx_transpose,
    require_match,
    require_value,
)
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

RULES = Rules("onnx")

_MAX_SEQUENCE_LENGTH = 1024
_INT64_CODE = get_element_type(np.dtype(np.int64)).onnx_code

type ElementBuilder = Callable[[], SSAValue]
"""A function that emits one sequence element on demand, so that unused elements are not sliced."""


def _get_position(
    op: OnnxOp, rewriter: OnnxRewriter, sequence_length: int, default_index: int = 0
) -> int:
    """Return the constant `position` operand of `op`, checked against `sequence_length`."""
    if (position_operand := op.get_optional_operand("position")) is None:
        positions: tuple[int, ...] = (default_index,)
    else:
        positions = rewriter.facts.require_ints(position_operand)
    index_count = sequence_length + (op.op_type == "SequenceInsert")
    require_match(
        len(positions) == 1 and -sequence_length <= positions[0] < index_count,
        f"position={list(positions)} is not one index into {sequence_length} elements",
    )
    return positions[0]


def _get_split_axis(split: OnnxOp, rewriter: OnnxRewriter) -> int:
    axis, rank = split.get_attribute("axis"), len(rewriter.facts.require_shape(split.input))
    require_match(-rank <= axis < rank, f"axis={axis} is out of range for rank {rank}")
    return int(axis % rank)


def _get_chunk_size(split: OnnxOp, rewriter: OnnxRewriter) -> int | None:
    """Return the chunk size of `split`, or None if its `split` operand is a list of sizes."""
    if (split_operand := split.get_optional_operand("split")) is None:
        return 1
    if rewriter.facts.require_shape(split_operand):
        return None
    (chunk_size,) = rewriter.facts.require_ints(split_operand)
    require_match(chunk_size > 0, f"the chunk size split={chunk_size} is not positive")
    return chunk_size


def _is_unstacking(split: OnnxOp) -> bool:
    """Return whether `split` removes the split axis from its elements."""
    return split.get_optional_operand("split") is None and not split.get_attribute("keepdims")


def _emit_chunk(
    split: OnnxOp, rewriter: OnnxRewriter, start: int | SSAValue, end: int | SSAValue
) -> SSAValue:
    axes = rewriter.emit_ints(split.get_attribute("axis"))
    bounds = [
        rewriter.emit_ints(bound) if isinstance(bound, int) else bound for bound in (start, end)
    ]
    element = rewriter.emit("Slice", split.input, *bounds, axes)
    return rewriter.emit("Squeeze", element, axes) if _is_unstacking(split) else element


def _get_split_elements(split: OnnxOp, rewriter: OnnxRewriter) -> list[ElementBuilder]:
    """Return a builder for each element of `split`. Requires a static element count."""
    facts, emit = rewriter.facts, rewriter.emit
    if (chunk_size := _get_chunk_size(split, rewriter)) is not None:
        axis_size = facts.require_shape(split.input)[_get_split_axis(split, rewriter)]
        element_count = require_value(
            -(-axis_size // chunk_size) if isinstance(axis_size, int) else None,
            "the size of the split axis is dynamic",
        )
        require_match(
            element_count <= _MAX_SEQUENCE_LENGTH,
            f"the sequence length {element_count} exceeds {_MAX_SEQUENCE_LENGTH}",
        )
        chunk_offsets = [index * chunk_size for index in range(element_count + 1)]
    elif (
        chunk_size_array := facts.get_constant(chunk_sizes := split.get_operand("split"))
    ) is not None:
        chunk_offsets = list(accumulate(chunk_size_array.ravel().tolist(), initial=0))
    else:

        def emit_chunk(index: int) -> SSAValue:
            int64_sizes = emit("Cast", chunk_sizes, to=_INT64_CODE)
            start, end = (
                emit("ReduceSum", emit("Slice", int64_sizes, *map(rewriter.emit_ints, (0, stop))))
                for stop in (index, index + 1)
            )
            return _emit_chunk(split, rewriter, start, end)

        chunk_count, *_ = facts.require_shape(chunk_sizes)
        element_count = require_value(
            chunk_count if isinstance(chunk_count, int) else None,
            "the length of the split operand is dynamic",
        )
        require_match(
            element_count <= _MAX_SEQUENCE_LENGTH,
            f"the sequence length {element_count} exceeds {_MAX_SEQUENCE_LENGTH}",
        )
        return [partial(emit_chunk, index) for index in range(element_count)]
    return [
        partial(_emit_chunk, split, rewriter, *chunk_bounds)
        for chunk_bounds in pairwise(chunk_offsets)
    ]


def _wrap_value(value: SSAValue) -> ElementBuilder:
    return lambda: value


def get_sequence_elements(sequence: SSAValue, rewriter: OnnxRewriter) -> list[ElementBuilder]:
    """Return a builder for each element of `sequence`.

    Requires a static length, and constant insert and erase positions.
    """
    update_ops: list[OnnxOp] = []
    while update_op := producer(sequence, "SequenceInsert", "SequenceErase"):
        require_match(
            len(update_ops) < _MAX_SEQUENCE_LENGTH,
            f"the sequence has more than {_MAX_SEQUENCE_LENGTH} inserts and erases",
        )
        update_ops.append(update_op)
        sequence = update_op.input
    source_op = require_value(
        producer(sequence, "SequenceConstruct", "SequenceEmpty", "SplitToSequence"),
        "the sequence is not built by SequenceConstruct, SequenceEmpty or SplitToSequence",
    )
    is_split = source_op.op_type == "SplitToSequence"
    elements = _get_split_elements(source_op, rewriter) if is_split else []
    elements += () if is_split else map(_wrap_value, source_op.operands)
    for update_op in reversed(update_ops):
        if update_op.op_type == "SequenceErase":
            del elements[_get_position(update_op, rewriter, len(elements), -1)]
        else:
            insert_index = _get_position(update_op, rewriter, len(elements), len(elements))
            elements.insert(insert_index, _wrap_value(update_op.get_operand("tensor")))
    return elements


def emit_concatenation(
    rewriter: OnnxRewriter, elements: list[ElementBuilder], axis: int, *, new_axis: bool
) -> SSAValue:
    require_match(elements, "the sequence is empty")
    tensors = [emit_element() for emit_element in elements]
    if new_axis:
        tensors = [rewriter.emit("Unsqueeze", x, rewriter.emit_ints(axis)) for x in tensors]
    return rewriter.emit("Concat", *tensors, axis=axis)


@RULES("ConcatFromSequence")
def fold_concat_of_split(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Fold `op` if its input is a SplitToSequence that has the same axis or keepdims=0."""
    if (split := producer(op.input, "SplitToSequence")) is None:
        return None
    x, split_axis = split.input, _get_split_axis(split, rewriter)
    input_rank, new_axis = len(rewriter.facts.require_shape(x)), op.get_attribute("new_axis")
    concat_axis, result_rank = (
        op.get_attribute("axis"),
        input_rank - _is_unstacking(split) + new_axis,
    )
    require_match(
        -result_rank <= concat_axis < result_rank,
        f"axis={concat_axis} is out of range for rank {result_rank}",
    )
    concat_axis %= result_rank
    if not _is_unstacking(split):
        require_match(
            concat_axis == split_axis and not new_axis,
            f"new_axis is set, or axis={concat_axis} differs from the split axis {split_axis}",
        )
        return x
    perm = [index for index in range(input_rank) if index != split_axis]
    perm.insert(concat_axis, split_axis)
    stacked_value = emit_onnx_transpose(rewriter, x, perm)
    if new_axis:
        return stacked_value
    result_dims: list[DimSource] = [[(x, index)] for index in perm]
    result_dims[concat_axis : concat_axis + 2] = [
        [(x, index) for index in perm[concat_axis : concat_axis + 2]]
    ]
    return emit_onnx_reshape(rewriter, stacked_value, result_dims)


@RULES("ConcatFromSequence")
def fold_concat_from_sequence(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    elements = get_sequence_elements(op.input, rewriter)
    return emit_concatenation(
        rewriter, elements, op.get_attribute("axis"), new_axis=op.get_attribute("new_axis")
    )


@RULES("SequenceAt")
def fold_sequence_at(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Replace `op` with the element at its `position`, which must be a constant in range."""
    rewriter.facts.require_ints(op.get_operand("position"))
    elements = get_sequence_elements(op.input, rewriter)
    return elements[_get_position(op, rewriter, len(elements))]()


def _emit_chunk_count(split: OnnxOp, rewriter: OnnxRewriter) -> SSAValue:
    """Emit the element count of `split`, with shape [1]."""
    if (chunk_size := _get_chunk_size(split, rewriter)) is None:
        return rewriter.emit("Shape", split.get_operand("split"))
    axis_size = emit_dim(rewriter, [(split.input, _get_split_axis(split, rewriter))])
    padded_size = rewriter.emit("Add", axis_size, rewriter.emit_ints(chunk_size - 1))
    return rewriter.emit("Div", padded_size, rewriter.emit_ints(chunk_size))


@RULES("SequenceAt")
def fold_sequence_at_split(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Read an element from the input of a SplitToSequence. Requires a constant chunk size."""
    if (split := producer(op.input, "SplitToSequence")) is None:
        return None
    chunk_size = require_value(
        _get_chunk_size(split, rewriter), "the split operand is not a scalar"
    )
    position, emit, emit_ints = op.get_operand("position"), rewriter.emit, rewriter.emit_ints
    if chunk_size == 1:
        indices = emit_onnx_reshape(rewriter, position, [] if _is_unstacking(split) else [1])
        return emit("Gather", split.input, indices, axis=split.get_attribute("axis"))
    index = emit("Cast", emit_onnx_reshape(rewriter, position, [1]), to=_INT64_CODE)
    if (position_array := rewriter.facts.get_constant(position)) is None or (
        position_array < 0
    ).any():
        wrapped_index = emit("Add", index, _emit_chunk_count(split, rewriter))
        index = emit("Where", emit("Less", index, emit_ints(0)), wrapped_index, index)
    start = emit("Mul", index, emit_ints(chunk_size))
    return _emit_chunk(split, rewriter, start, emit("Add", start, emit_ints(chunk_size)))


@RULES("SequenceAt")
def convert_sequence_at_to_gather(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Gather from the stacked elements at a dynamic `position`. Requires equal shapes."""
    position = op.get_operand("position")
    require_match(
        rewriter.facts.get_constant(position) is None,
        "position is a constant that fold_sequence_at rejected",
    )
    tensors = [emit_element() for emit_element in get_sequence_elements(op.input, rewriter)]
    element_shapes = set(map(rewriter.facts.require_shape, tensors))
    require_match(len(element_shapes) == 1, "the elements may differ in shape")
    stacked_value = emit_concatenation(rewriter, list(map(_wrap_value, tensors)), 0, new_axis=True)
    return rewriter.emit("Gather", stacked_value, emit_onnx_reshape(rewriter, position, []))


@RULES("SequenceLength")
def fold_sequence_length(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    if split := producer(op.input, "SplitToSequence"):
        return emit_onnx_reshape(rewriter, _emit_chunk_count(split, rewriter), [])
    return rewriter.emit_constant(len(get_sequence_elements(op.input, rewriter)), np.int64)


@RULES("SequenceMap")
def unroll_sequence_map(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Inline the body once per element. Requires sequences of equal static, positive length."""
    body, sequence_length = op.regions[0].block, len(get_sequence_elements(op.input, rewriter))
    operand_elements = [
        get_sequence_elements(value, rewriter)
        if isinstance(value.type, SeqType)
        else [_wrap_value(value)] * sequence_length
        for value in op.operands
    ]
    require_match(
        sequence_length
        and {*map(len, operand_elements)} == {sequence_length}
        and len(body.args) == len(operand_elements),
        f"the sequence length {sequence_length} is 0 or differs between operands,"
        f" or the body does not have {len(operand_elements)} arguments",
    )
    iteration_results = [
        inline_block(rewriter, body, [emit_element() for emit_element in iteration_elements])
        for iteration_elements in zip(*operand_elements)
    ]
    return [
        rewriter.insert_derived_op(
            create_op("SequenceConstruct", tensors, [result.type], {})
        ).result
        for tensors, result in zip(zip(*iteration_results), op.results)
    ]


@RULES("OptionalHasElement", "OptionalGetElement")
def fold_optional_access(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Fold `op` if its input is omitted, not an optional, or the result of Optional."""
    value = op.get_optional_operand(0)
    if optional_op := producer(value, "Optional"):
        value = optional_op.get_optional_operand(0)
    elif value is not None and not (get_tensor_spec(value.type) or isinstance(value.type, SeqType)):
        return None
    if op.op_type == "OptionalGetElement":
        return value
    return rewriter.emit_constant(value is not None)
