"""Lowering of the operators that reshape, transpose or broadcast a tensor."""

from opt_tool.dialects.barracuda.slots import RANK
from opt_tool.dialects.core.dims import (
    convert_to_type_shape,
    make_max_dim,
    make_min_dim,
    multiply_dims,
)
from opt_tool.dialects.core.tensors import get_ranked_shape
from opt_tool.dialects.core.traits import ReshapeLike, ViewLike, has_trait
from opt_tool.dialects.core.weights import is_weight
from opt_tool.dialects.onnx.op_traits import get_op_types
from opt_tool.dialects.onnx.operators.reshaping import get_fill_value
from opt_tool.dialects.onnx.ops import producer
from opt_tool.transforms.layout.axis_order import get_layout, has_layout
from opt_tool.transforms.lowering.context import LoweringContext, register_lowering
from opt_tool.transforms.lowering.conversions import LoweredValue, emit_reshape
from opt_tool.transforms.lowering.slot_assignment import (
    get_layout_and_shape,
)
from opt_tool.transforms.lowering.value_map import get_default_slot_shape


@register_lowering(*get_op_types(ViewLike))
def lower_view(context: LoweringContext) -> None:
    """Bind the result to the lowered input with a new layout, without moving data."""
    input_axes, result_axes, input_value = (
        context.get_axes(0),
        context.get_result_axes(),
        context.op.input,
    )
    if multiply_dims(size for _, size in input_axes) == multiply_dims(
        size for _, size in result_axes
    ):
        layout = get_layout(input_axes, context.axis_order)
        lowered_value = (
            None
            if is_weight(input_value)
            else context.value_map.find_value_in_layout(input_value, layout)
        )
        if lowered_value is None:
            is_reshape = has_trait(context.op, ReshapeLike) and context.op.op_type != "Identity"
            if is_reshape and not layout:
                shape = get_default_slot_shape(context.facts.require_shape(context.op.result))
            else:
                shape = get_layout_and_shape(
                    input_axes, context.create_allocator().allocate_slots(context.axis_order)
                )[1]
            lowered_value = context.value_map.get_value_in_layout(input_value, layout, shape)
        view = lowered_value._replace(layout=get_layout(result_axes, context.axis_order))
        return context.value_map.bind_lowered_value(context.op.result, view)
    assignment = context.assign_slots()
    x, shape = context.get_input(assignment), context.get_result_shape(assignment)
    if get_ranked_shape(x) != convert_to_type_shape(shape):
        layout, input_shape = get_layout_and_shape(input_axes, assignment)
        x = emit_reshape(context.builder, LoweredValue(x, input_shape, layout), shape).value
    context.bind_result(x, assignment)


@register_lowering("Tile")
def lower_tile(context: LoweringContext) -> None:
    assignment = context.assign_slots()
    repeat_counts = context.facts.require_dims(context.op.get_operand("repeats"))
    x = context.get_input(assignment)
    slot_repeats = sorted(
        (context.get_slot(assignment, str(axis)), repeat_count)
        for axis, repeat_count in enumerate(repeat_counts)
        if repeat_count != 1
    )
    if not slot_repeats:
        return context.bind_result(x, assignment)
    repeats, dynamic_values = context.builder.emit_dynamic_values(
        repeat_count for _, repeat_count in slot_repeats
    )
    context.emit_result_layer(
        "tile",
        [x, *dynamic_values],
        assignment,
        axes=tuple(slot for slot, _ in slot_repeats),
        repeats=repeats,
    )


@register_lowering("Expand")
def lower_expand(context: LoweringContext) -> None:
    op, assignment = context.op, context.assign_slots()
    x, result_sizes = context.get_input(assignment), list(context.get_result_shape(assignment))
    # If the input size or the requested size may be 1 at run time, compute the broadcast size.
    # Broadcasting 1 with 0 yields 0.
    input_size_by_label = dict(context.get_axes(0))
    for (label, size), requested_size in zip(
        context.get_result_axes()[::-1], context.facts.require_dims(op.get_operand("shape"))[::-1]
    ):
        if not isinstance(size, int) and label in dict(context.rule.unsplittable):
            input_size = input_size_by_label.get(label, 1)
            if size not in (input_size, requested_size):
                size = make_max_dim(input_size, requested_size) * make_min_dim(
                    make_min_dim(input_size, requested_size), 1
                )
            result_sizes[context.get_slot(assignment, label)] = size
    dynamic_dims = [
        size
        for size, static_size in zip(
            result_sizes, convert_to_type_shape(context.get_result_shape(assignment))
        )
        if static_size is None
    ]
    context.emit_result_layer(
        "expand", [x, *map(context.builder.emit_dim, dynamic_dims)], assignment
    )


@register_lowering("ConstantOfShape")
def lower_constant_of_shape(context: LoweringContext) -> None:
    op, value_map = context.op, context.value_map
    fill_value = context.builder.emit_constant(get_fill_value(op).reshape((1,) * RANK))
    shape_op = producer(op.input, "Shape")
    shape_source = None if shape_op is None else shape_op.input
    has_same_shape = shape_source is not None and context.facts.get_shape(
        shape_source
    ) == context.facts.get_shape(op.result)
    if shape_source is not None and has_same_shape and has_layout(shape_source):
        primary_value = value_map.get_primary_value(shape_source)
        layout = get_layout(context.get_result_axes(), context.axis_order)
        filled_value = context.builder.emit("fill_like", primary_value.value, fill_value)
        return value_map.bind_lowered_value(
            op.result, LoweredValue(filled_value, primary_value.shape, layout)
        )
    assignment = context.assign_slots()
    context.emit_result_layer(
        "expand",
        [fill_value, *context.builder.emit_dynamic_values(context.get_result_shape(assignment))[1]],
        assignment,
    )
