"""Lowering of the operators that slice, concatenate or pad along an axis."""

from itertools import accumulate

from xdsl.ir import SSAValue

from opt_tool.dialects.onnx.operators.slicing import (
    SliceBounds,
    get_padding_by_axis,
    get_slice_bounds,
    get_split_sizes,
)
from opt_tool.transforms.lowering.builder import make_slotted_type
from opt_tool.transforms.lowering.context import LoweringContext, register_lowering
from opt_tool.transforms.lowering.slot_assignment import (
    SlotAssignment,
)


@register_lowering("Concat")
def lower_concat(context: LoweringContext) -> None:
    assignment = context.assign_slots()
    label = context.rule.label_order[context.op.get_attribute("axis")]
    context.emit_result_layer(
        "concat",
        context.get_operands(assignment),
        assignment,
        axis=context.get_slot(assignment, label),
    )


def emit_slice(
    context: LoweringContext,
    x: SSAValue,
    assignment: SlotAssignment,
    bounds_by_axis: dict[int, SliceBounds],
    result_index: int = 0,
) -> SSAValue:
    slot_bounds = []
    for axis, axis_bounds in bounds_by_axis.items():
        label, axis_size = context.get_axes(0)[axis]
        slot, selected_indices = (
            context.get_slot(assignment, label),
            axis_bounds.get_indices(axis_size),
        )
        if selected_indices is not None:
            axis_bounds = SliceBounds(
                selected_indices.start,
                selected_indices.stop if selected_indices.stop >= 0 else -axis_size - 1,
                axis_bounds.step,
            )
        block_size = assignment[slot][0].stride  # elements of the axis per index of the slot
        slot_bounds.append(
            (slot, axis_bounds.start // block_size, axis_bounds.end // block_size, axis_bounds.step)
        )
    slots, starts, ends, steps = zip(*sorted(slot_bounds))
    starts_and_ends, dynamic_values = context.builder.emit_dynamic_values(starts + ends)
    dtype = context.facts.require_dtype(context.op.input)
    return context.builder.emit(
        "slice",
        x,
        *dynamic_values,
        axes=slots,
        starts=starts_and_ends[: len(slots)],
        ends=starts_and_ends[len(slots) :],
        steps=steps if set(steps) != {1} else (),
        types=[make_slotted_type(dtype, context.get_result_shape(assignment, result_index))],
    )


@register_lowering("Slice")
def lower_slice(context: LoweringContext) -> None:
    assignment, bounds_by_axis = context.assign_slots(), get_slice_bounds(context.op, context.facts)
    x = context.get_input(assignment)
    context.bind_result(
        emit_slice(context, x, assignment, bounds_by_axis) if bounds_by_axis else x, assignment
    )


@register_lowering("Split")
def lower_split(context: LoweringContext) -> None:
    assignment, axis = context.assign_slots(), context.op.get_attribute("axis")
    x = context.get_input(assignment)
    split_ends = list(accumulate(get_split_sizes(context.op, context.facts)))
    for result_index, (start, end) in enumerate(zip([0, *split_ends], split_ends)):
        if context.op.get_optional_result(result_index):
            context.bind_result(
                emit_slice(
                    context, x, assignment, {axis: SliceBounds(start, end, 1)}, result_index
                ),
                assignment,
                result_index,
            )


@register_lowering("Pad")
def lower_pad(context: LoweringContext) -> None:
    op = context.op
    assignment = context.assign_slots()
    pads_by_axis = get_padding_by_axis(context.op, context.facts)
    operands = [context.get_input(assignment)]
    if not pads_by_axis:
        return context.bind_result(operands[0], assignment)
    fill_value = context.facts.get_constant(op.get_optional_operand("constant_value"))
    if (
        op.get_attribute("mode") == "constant"
        and op.get_optional_operand("constant_value")
        and (fill_value is None or any(fill_value.tobytes()))
    ):
        operands.append(context.get_operand("constant_value", assignment))
    slots, leading_pads, trailing_pads = zip(
        *sorted(
            (context.get_slot(assignment, str(axis)), *pads_by_axis[axis]) for axis in pads_by_axis
        )
    )
    pads, dynamic_values = context.builder.emit_dynamic_values(leading_pads + trailing_pads)
    context.emit_result_layer(
        "pad",
        operands + dynamic_values,
        assignment,
        axes=slots,
        pads=pads,
        mode=op.get_attribute("mode"),
    )
