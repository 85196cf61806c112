"""Raising of the layers that slice, concatenate or pad along a slot."""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.slicing import ConcatLayer, PadLayer, SliceLayer
from opt_tool.transforms.raising.context import RaisingContext, register_raising


@register_raising(ConcatLayer)
def raise_concat(layer: ConcatLayer, context: RaisingContext) -> None:
    slots = context.select_common_slots(layer.inputs, [layer.axis])
    operands = [context.get_view(operand, slots) for operand in layer.operands]
    context.emit_result_op(layer, "Concat", operands, slots, axis=slots.index(layer.axis))


@register_raising(SliceLayer)
def raise_slice(layer: SliceLayer, context: RaisingContext) -> None:
    slots, axis_count = context.select_common_slots([layer.input], layer.axes), len(layer.axes)
    bounds = layer.resolve_dynamic_values(layer.starts + layer.ends)
    parameters: list[Sequence[int | SSAValue]] = [
        bounds[:axis_count],
        bounds[axis_count:],
        [slots.index(axis) for axis in layer.axes],
        layer.steps,
    ]
    parameter_operands = [
        context.emit_vector(parameter) if parameter else None for parameter in parameters
    ]
    context.emit_result_op(
        layer,
        "Slice" if axis_count else "Identity",
        [context.get_view(layer.input, slots), *parameter_operands],
        slots,
    )


@register_raising(PadLayer)
def raise_pad(layer: PadLayer, context: RaisingContext) -> None:
    slots = context.select_common_slots([layer.input], layer.axes)
    pad_sizes = layer.resolve_dynamic_values(layer.pads)
    pads_by_slot_per_edge = [
        dict(zip(layer.axes, edge_pads)) for edge_pads in (pad_sizes, pad_sizes[len(layer.axes) :])
    ]
    pads = context.emit_vector(
        pads_by_slot.get(slot, 0) for pads_by_slot in pads_by_slot_per_edge for slot in slots
    )
    fill_value = None if layer.fill_value is None else context.get_view(layer.fill_value, ())
    operands = [context.get_view(layer.input, slots), pads, fill_value]
    context.emit_result_op(layer, "Pad", operands, slots, mode=layer.parameter_values.get("mode"))
