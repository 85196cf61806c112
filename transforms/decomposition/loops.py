"""Conversion of a lowered Scan to a Loop, and Loop unrolling."""

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.slots import DEFAULT_SLOTS, RANK, Slots
from opt_tool.dialects.core.tensors import (
    get_dtype,
    get_ranked_shape,
    get_shape,
    get_static_shape,
    make_tensor_type,
)
from opt_tool.dialects.onnx.operators.control import get_trip_count
from opt_tool.dialects.onnx.ops import ConstantOp, OnnxOp
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.transforms.analysis.loop_state import get_carried_range
from opt_tool.transforms.decomposition.limits import MAX_UNROLL_COUNT
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import emit_slice
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.expressions import Expression, concatenate_expressions
from opt_tool.transforms.rewriting.loops import emit_counted_loop, inline_block
from opt_tool.transforms.rewriting.matchers import require_match, require_value

SCAN_RULES, UNROLLING_RULES = Rules("onnx"), Rules("onnx")

_MAX_UNROLLED_OP_COUNT = 16 * MAX_UNROLL_COUNT


def _get_slots(value: SSAValue) -> Slots:
    shape = require_value(get_shape(value), f"type {value.type} is not a ranked tensor")
    require_match(len(shape) <= RANK, f"rank {len(shape)} exceeds the slot count {RANK}")
    return DEFAULT_SLOTS[len(shape)]


def _remove_axis[T](axis_entries: tuple[T, ...], axis: int) -> tuple[T, ...]:
    axis %= len(axis_entries)
    return (*axis_entries[:axis], *axis_entries[axis + 1 :])


def _get_scan_options(op: OnnxOp, input_or_output: str, scan_count: int) -> list[tuple[int, int]]:
    """Return the axis and the direction (1 is reverse) of each scan input or output of `op`."""
    axes, directions = (
        op.get_attribute(f"scan_{input_or_output}_{name}") or [0] * scan_count
        for name in ("axes", "directions")
    )
    require_match(
        len(axes) == len(directions) == scan_count,
        f"scan_{input_or_output}_axes={axes} and"
        f" scan_{input_or_output}_directions={directions}"
        f" must have {scan_count} entries",
    )
    return list(zip(axes, directions))


@SCAN_RULES("Scan")
def convert_scan_to_loop(op: OnnxOp, rewriter: LayerRewriter) -> Replacement:
    """Rewrite the Scan `op` as a Loop. Requires scan inputs and outputs of rank at most 8."""
    body, state_count = op.regions[0].block, get_carried_range(op).value_count
    scan_inputs, scan_outputs = op.operands[state_count:], op.results[state_count:]
    input_options = _get_scan_options(op, "input", len(scan_inputs))
    output_options = _get_scan_options(op, "output", len(scan_outputs))
    input_slots, output_slots = (
        list(map(_get_slots, scan_inputs)),
        list(map(_get_slots, scan_outputs)),
    )
    scan_tensors = [
        Expression(rewriter, x).from_onnx(slots=scan_slots)
        for x, scan_slots in zip(scan_inputs, input_slots)
    ]
    first_input, first_scan_slot = scan_tensors[0], input_slots[0][input_options[0][0]]
    if (static_length := first_input.shape[first_scan_slot]) is None:
        sequence_length = first_input.size(axis=first_scan_slot)
        trip_count, last_index = sequence_length.to_onnx(slots=()).value, sequence_length - 1
    else:
        trip_count = rewriter.insert_op(
            ConstantOp.create_from_array(np.array(static_length))
        ).result
        last_index = first_input.wrap_operand(rewriter.emit_constant(static_length - 1, np.int64))

    def build_body(iteration_index: SSAValue, carried_values: list[SSAValue]) -> list[SSAValue]:
        step_index, elements = Expression(rewriter, iteration_index).from_onnx(slots=()), []
        for tensor, slots, (axis, is_reverse) in zip(scan_tensors, input_slots, input_options):
            element = tensor.gather(
                last_index - step_index if is_reverse else step_index, axis=slots[axis]
            )
            elements.append(element.to_onnx(slots=_remove_axis(slots, axis)).value)
        return inline_block(rewriter, body, [*carried_values, *elements])

    scan_types = [
        make_tensor_type(get_dtype(y), (shape[axis], *_remove_axis(shape, axis)))
        for y, shape, (axis, _) in zip(
            scan_outputs, map(get_ranked_shape, scan_outputs), output_options
        )
    ]
    initial_values, carried_types = op.operands[:state_count], body.arg_types[:state_count]
    loop = emit_counted_loop(
        rewriter, trip_count, initial_values, carried_types, scan_types, build_body
    )
    results: list[SSAValue] = list(loop.results[:state_count])
    for stacked_output, slots, (axis, is_reverse) in zip(
        loop.results[state_count:], output_slots, output_options
    ):
        y = Expression(rewriter, stacked_output).from_onnx(slots=slots)
        if is_reverse:
            y = y.wrap_operand(emit_slice(rewriter, y.value, {slots[0]: slice(None, None, -1)}))
        y = y.move_slots(slots, (slots[axis], *_remove_axis(slots, axis)))
        results.append(y.to_onnx(slots=slots).value)
    return results


@UNROLLING_RULES("Loop")
def unroll_loop(op: OnnxOp, rewriter: LayerRewriter) -> Replacement:
    """Unroll `op`. Requires a constant, positive trip count, no early exit, and static shapes."""
    body, carried_values = op.regions[0].block, list(op.operands[2:])
    trip_count = require_value(get_trip_count(op, ShapeAnalysis()), "the trip count is dynamic")
    require_match(
        trip_count * len(body.ops) <= _MAX_UNROLLED_OP_COUNT,
        f"{trip_count} iterations of {len(body.ops)} ops exceed {_MAX_UNROLLED_OP_COUNT} ops",
    )
    for value in (*body.args, *op.results):
        require_match(
            get_static_shape(value) is not None,
            f"a body argument or a result has the dynamic shape {value.type}",
        )
    scan_slots = list(map(_get_slots, op.results[len(carried_values) :]))
    scan_elements: list[list[Expression]] = [[] for _ in scan_slots]
    for iteration_index in range(trip_count):
        constant_arguments = [
            rewriter.insert_op(
                ConstantOp.create_from_array(np.full(get_static_shape(argument) or (), constant))
            ).result
            for argument, constant in zip(body.args, (iteration_index, True))
        ]
        _, *yielded_values = inline_block(rewriter, body, [*constant_arguments, *carried_values])
        carried_values = yielded_values[: len(carried_values)]
        for elements, slots, value in zip(
            scan_elements, scan_slots, yielded_values[len(carried_values) :]
        ):
            elements.append(Expression(rewriter, value).from_onnx(slots=slots[1:]))
    return carried_values + [
        concatenate_expressions(elements, slots[0]).to_onnx(slots=slots).value
        for elements, slots in zip(scan_elements, scan_slots)
    ]
