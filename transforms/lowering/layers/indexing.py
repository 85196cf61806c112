"""Lowering of Gather."""

from opt_tool.dialects.barracuda.slots import C
from opt_tool.dialects.onnx.operators.slicing import (
    SliceBounds,
)
from opt_tool.transforms.lowering.context import LoweringContext, register_lowering
from opt_tool.transforms.lowering.layers.slicing import emit_slice


@register_lowering("Gather")
def lower_gather(context: LoweringContext) -> None:
    op, assignment = context.op, context.assign_slots(excluded_labels=["index"])
    x, axis = context.get_input(assignment), op.get_attribute("axis")
    label, axis_size = context.get_axes(0)[axis]
    constant_indices = context.facts.get_constant(op.get_operand("indices"))
    scalar_index = (
        constant_indices.item()
        if constant_indices is not None and constant_indices.size == 1
        else None
    )
    if (
        scalar_index is not None
        and isinstance(axis_size, int)
        and -axis_size <= scalar_index < axis_size
    ):
        if axis_size == 1:
            return context.bind_result(x, assignment)
        axis_bounds = SliceBounds(scalar_index % axis_size, scalar_index % axis_size + 1, 1)
        return context.bind_result(
            emit_slice(context, x, assignment, {axis: axis_bounds}), assignment
        )
    flat_indices = context.get_operand("indices", {C: context.get_factors("index")})
    context.emit_result_layer(
        "gather", [x, flat_indices], assignment, axis=context.get_slot(assignment, label)
    )
