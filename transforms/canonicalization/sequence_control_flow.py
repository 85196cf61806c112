"""Replacement of the sequences that Loop, If and SequenceMap produce with tensors."""

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from opt_tool.dialects.core.tensors import (
    get_dtype,
    get_element_type,
    get_ranked_shape,
    get_tensor_spec,
    make_tensor_type,
)
from opt_tool.dialects.core.xdsl_compat import set_type
from opt_tool.dialects.onnx.operators.control import drop_local_dims, get_yielded_values
from opt_tool.dialects.onnx.ops import OnnxOp, create_op, producer
from opt_tool.dialects.onnx.types import UNKNOWN_TYPE, SeqType
from opt_tool.transforms.canonicalization.sequences import (
    ElementBuilder,
    emit_concatenation,
    get_sequence_elements,
)
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.loops import emit_counted_loop, inline_block, insert_into_block
from opt_tool.transforms.rewriting.matchers import require_match, require_value
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

RULES = Rules("onnx")


def _find_append_op(body: Block, carried_index: int) -> OnnxOp | None:
    """Find the append to carried value `carried_index`. Requires no other user in `body`."""
    body_argument, yielded_value = (
        body.args[2 + carried_index],
        get_yielded_values(body)[1 + carried_index],
    )
    append_op = producer(yielded_value, "SequenceInsert")
    if (
        append_op is None
        or append_op.input is not body_argument
        or append_op.get_optional_operand("position")
    ):
        return None
    return append_op if body_argument.has_one_use() and yielded_value.has_one_use() else None


def _move_regions(op: OnnxOp, rewriter: OnnxRewriter, operands: list[SSAValue]) -> OnnxOp:
    """Insert a copy of `op` that has `operands`, the regions of `op` and inferred result types."""
    result_count = len(get_yielded_values(op.regions[0].block)) - (op.op_type == "Loop")
    new_op = type(op).create(
        operands=operands,
        result_types=[UNKNOWN_TYPE] * result_count,
        regions=[op.detach_region(region) for region in op.regions],
        location=op.location,
    )
    rewriter.facts.infer_op(rewriter.insert_op(new_op))
    return new_op


def _get_terminator(body: Block) -> Operation:
    assert body.last_op is not None
    return body.last_op


def _get_concat_axis(sequence: SSAValue, rank: int) -> int:
    """Return the axis of the ConcatFromSequence that reads `sequence`. Requires no other user."""
    users = [use.operation for use in sequence.uses]
    require_match(
        [user.name for user in users] == ["onnx.ConcatFromSequence"],
        "the elements may differ in shape, and ConcatFromSequence is not the only user",
    )
    (concat,) = users
    assert isinstance(concat, OnnxOp)
    axis: int = concat.get_attribute("axis")
    require_match(
        not concat.get_attribute("new_axis") and -rank <= axis < rank,
        f"the elements may differ in shape, and new_axis is set or axis={axis} is out of range"
        f" for rank {rank}",
    )
    return axis % rank


def _convert_to_scan_output(
    loop: OnnxOp,
    rewriter: OnnxRewriter,
    carried_index: int,
    append_op: OnnxOp,
    initial_elements: list[ElementBuilder],
) -> list[SSAValue]:
    """Replace a carried sequence of `loop` with a SplitToSequence of a new scan output."""
    stacked_prefix = (
        emit_concatenation(rewriter, initial_elements, 0, new_axis=True)
        if initial_elements
        else None
    )
    body, operands = loop.regions[0].block, list(loop.operands)
    yielded_values = [*get_yielded_values(body), append_op.get_operand("tensor")]
    del operands[2 + carried_index], yielded_values[1 + carried_index]
    _get_terminator(body).set_operands(yielded_values)
    body.erase_op(append_op)
    body.erase_arg(body.args[2 + carried_index])
    results: list[SSAValue] = list(_move_regions(loop, rewriter, operands).results)
    stacked_output = results.pop()
    if stacked_prefix is not None:
        stacked_output = rewriter.emit("Concat", stacked_prefix, stacked_output, axis=0)
    split_op = create_op(
        "SplitToSequence", [stacked_output], [loop.results[carried_index].type], {"keepdims": 0}
    )
    results.insert(carried_index, rewriter.insert_derived_op(split_op).result)
    return results


def _convert_to_growing_tensor(
    loop: OnnxOp,
    rewriter: OnnxRewriter,
    carried_index: int,
    append_op: OnnxOp,
    initial_elements: list[ElementBuilder],
) -> list[SSAValue]:
    """Replace a carried sequence of `loop` with a carried tensor that concatenates its elements."""
    appended_tensor, operands = append_op.get_operand("tensor"), list(loop.operands)
    carried_shape, dtype = list(get_ranked_shape(appended_tensor)), get_dtype(appended_tensor)
    axis = _get_concat_axis(loop.results[carried_index], len(carried_shape))
    if initial_elements:
        operands[2 + carried_index] = emit_concatenation(
            rewriter, initial_elements, axis, new_axis=False
        )
    else:
        carried_shape[axis] = 0
        empty_shape = [
            require_value(size, f"the elements have a dynamic size outside axis {axis}")
            for size in carried_shape
        ]
        operands[2 + carried_index] = rewriter.emit_constant(np.zeros(empty_shape, dtype))
    carried_shape[axis] = None
    body, carried_type = loop.regions[0].block, make_tensor_type(dtype, tuple(carried_shape))
    set_type(body.args[2 + carried_index], carried_type)
    concat_op = create_op(
        "Concat",
        [body.args[2 + carried_index], appended_tensor],
        [carried_type],
        {"axis": axis},
        append_op.location,
    )
    body.insert_op_before(concat_op, append_op)
    _get_terminator(body).operands[1 + carried_index] = concat_op.result
    body.erase_op(append_op)
    results: list[SSAValue] = list(_move_regions(loop, rewriter, operands).results)
    construct_op = create_op(
        "SequenceConstruct", [results[carried_index]], [loop.results[carried_index].type], {}
    )
    results[carried_index] = rewriter.insert_derived_op(construct_op).result
    return results


@RULES("Loop")
def replace_appended_sequence(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Replace a carried sequence of static initial length that the body only appends to."""
    body, facts = op.regions[0].block, rewriter.facts
    append_ops = (
        _find_append_op(body, carried_index) for carried_index in range(len(op.operands) - 2)
    )
    for carried_index, append_op in enumerate(append_ops):
        if append_op is None:
            continue
        initial_elements = get_sequence_elements(op.operands[2 + carried_index], rewriter)
        appended_tensor = append_op.get_operand("tensor")
        is_shape_invariant = None not in (
            drop_local_dims(facts.require_shape(appended_tensor), body, facts) or ()
        )
        # After zero iterations, the dynamic dimensions of a scan output are undefined.
        is_stackable = is_shape_invariant and all(
            facts.require_shape(emit_element()) == get_ranked_shape(appended_tensor)
            for emit_element in initial_elements
        )
        convert_sequence = _convert_to_scan_output if is_stackable else _convert_to_growing_tensor
        return convert_sequence(op, rewriter, carried_index, append_op, initial_elements)
    return None


@RULES("If")
def replace_yielded_sequence(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Make `op` yield tensors. Requires sequences of equal static, positive length."""
    result_index = next(
        (result.index for result in op.results if isinstance(result.type, SeqType)), None
    )
    if result_index is None:
        return None
    branch_blocks = [region.block for region in op.regions]
    branch_elements = [
        get_sequence_elements(get_yielded_values(branch_block)[result_index], rewriter)
        for branch_block in branch_blocks
    ]
    sequence_length = len(branch_elements[0])
    require_match(
        0 < sequence_length == len(branch_elements[1]),
        f"the sequence lengths {sequence_length} and {len(branch_elements[1])}"
        " must be equal and positive",
    )
    condition = rewriter.emit("Identity", op.input)  # the sweep resumes at the first inserted op
    for block, elements in zip(branch_blocks, branch_elements):
        yielded_values = list(get_yielded_values(block))
        with insert_into_block(rewriter, block):
            yielded_values[result_index : result_index + 1] = [
                emit_element() for emit_element in elements
            ]
        _get_terminator(block).set_operands(yielded_values)
    results: list[SSAValue] = list(_move_regions(op, rewriter, [condition]).results)
    element_results = results[result_index : result_index + sequence_length]
    construct_op = create_op(
        "SequenceConstruct", element_results, [op.results[result_index].type], {}
    )
    results[result_index : result_index + sequence_length] = [
        rewriter.insert_derived_op(construct_op).result
    ]
    return results


@RULES("SequenceMap")
def convert_sequence_map_to_loop(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Rewrite `op` as a Loop that `replace_appended_sequence` matches.

    Requires each sequence operand to be the result of SplitToSequence.
    """
    sequence_operands = [value for value in op.operands if isinstance(value.type, SeqType)]
    require_match(
        sequence_operands
        and all(producer(value, "SplitToSequence") for value in sequence_operands),
        "a sequence operand is not the result of SplitToSequence",
    )
    body, emit = op.regions[0].block, rewriter.emit
    require_match(
        len(body.args) == len(op.operands),
        f"the body has {len(body.args)} arguments for {len(op.operands)} operands",
    )
    result_specs = [
        require_value(get_tensor_spec(value.type), "the tensor type of a body result is unknown")
        for value in get_yielded_values(body)
    ]
    sequence_length = emit("SequenceLength", op.input)
    empty_sequences = [
        emit("SequenceEmpty", dtype=get_element_type(spec.dtype).onnx_code) for spec in result_specs
    ]

    def build_body(iteration_index: SSAValue, carried_values: list[SSAValue]) -> list[SSAValue]:
        body_arguments = [
            emit("SequenceAt", operand, iteration_index)
            if operand in sequence_operands
            else operand
            for operand in op.operands
        ]
        result_elements = inline_block(rewriter, body, body_arguments)
        return [
            emit("SequenceInsert", *insert_operands)
            for insert_operands in zip(carried_values, result_elements)
        ]

    carried_types = [value.type for value in empty_sequences]
    return emit_counted_loop(
        rewriter, sequence_length, empty_sequences, carried_types, [], build_body
    ).results
