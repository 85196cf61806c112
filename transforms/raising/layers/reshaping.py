"""Raising of the layers that reshape, transpose or broadcast a tensor."""

from functools import partial

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.constant import ConstantLayer
from opt_tool.dialects.barracuda.reshaping import (
    ExpandLayer,
    FillLikeLayer,
    FromOnnxLayer,
    ReshapeLayer,
    SizeLayer,
    TileLayer,
    ToOnnxLayer,
    TransposeLayer,
)
from opt_tool.dialects.barracuda.slots import (
    ALL_SLOTS,
    N,
    Slots,
    get_non_unit_slots,
    get_slot_sizes,
    is_data_reordered,
)
from opt_tool.dialects.core.tensors import get_ranked_shape
from opt_tool.transforms.raising.context import (
    RaisedValue,
    RaisingContext,
    make_array_view,
    register_raising,
)


@register_raising(ConstantLayer)
def raise_constant(layer: ConstantLayer, context: RaisingContext) -> None:
    context.defer_layer(
        layer, lambda slots: context.emit_constant(make_array_view(layer.array, slots))
    )


@register_raising(TransposeLayer)
def raise_transpose(layer: TransposeLayer, context: RaisingContext) -> None:
    perm = layer.perm
    context.defer_layer(
        layer, lambda slots: context.get_view(layer.input, tuple(perm[slot] for slot in slots))
    )


@register_raising(ReshapeLayer)
def raise_reshape(layer: ReshapeLayer, context: RaisingContext) -> None:
    if _is_dynamic_no_op(layer, context):
        return context.defer_layer(layer, partial(context.get_view, layer.input))

    def emit_view(slots: Slots) -> SSAValue:
        result = layer.result
        if is_data_reordered(get_ranked_shape(result), slots, ALL_SLOTS):
            sorted_slots = tuple(sorted(slots))
            row_major_view = RaisedValue(context.get_view(result, sorted_slots), sorted_slots)
            return context.convert_view(result, row_major_view, slots)
        input_view = context.get_row_major_view(layer.input)
        return context.emit_reshape(input_view, get_slot_sizes(result, slots), layer.dynamic_values)

    context.defer_layer(layer, emit_view)


def _is_dynamic_no_op(layer: ReshapeLayer | ExpandLayer, context: RaisingContext) -> bool:
    """Whether the scalar operands of `layer` provably equal the dimensions of its input."""
    if (
        not layer.dynamic_values
        or context.dim_equality is None
        or layer.input.type != layer.result.type
    ):
        return False
    return context.dim_equality.get_shape(layer.input) == context.dim_equality.get_shape(
        layer.result
    )


@register_raising(ToOnnxLayer)
def raise_to_onnx(layer: ToOnnxLayer, context: RaisingContext) -> None:
    context.unslotted_values[layer.result] = context.get_view(layer.input, layer.slots)


@register_raising(FromOnnxLayer)
def raise_from_onnx(layer: FromOnnxLayer, context: RaisingContext) -> None:
    context.bind_value(layer.result, context.get_unslotted_value(layer.input), layer.slots)


@register_raising(SizeLayer)
def raise_size(layer: SizeLayer, context: RaisingContext) -> None:
    context.bind_value(layer.result, context.emit_size(layer.input, layer.axis), (N,))


@register_raising(TileLayer)
def raise_tile(layer: TileLayer, context: RaisingContext) -> None:
    slots = context.select_common_slots([layer.input], layer.axes)
    repeat_counts = dict(zip(layer.axes, layer.resolve_dynamic_values(layer.repeats)))
    repeats = context.emit_vector(repeat_counts.get(slot, 1) for slot in slots)
    context.emit_result_op(layer, "Tile", [context.get_view(layer.input, slots), repeats], slots)


@register_raising(ExpandLayer)
def raise_expand(layer: ExpandLayer, context: RaisingContext) -> None:
    if _is_dynamic_no_op(layer, context):
        slots = context.get_preferred_slots(layer.input)
        return context.bind_value(layer.result, context.get_view(layer.input, slots), slots)
    shape = get_ranked_shape(layer.result)
    slots = context.select_common_slots([layer.input], get_non_unit_slots(shape))
    target_sizes = layer.resolve_dynamic_values(shape)
    operands = [
        context.get_broadcast_view(layer.input, slots),
        context.emit_vector(target_sizes[slot] for slot in slots),
    ]
    context.emit_result_op(layer, "Expand", operands, slots)


@register_raising(FillLikeLayer)
def raise_fill_like(layer: FillLikeLayer, context: RaisingContext) -> None:
    shape_source, fill_value = layer.input, layer.fill_value
    slots = context.get_preferred_slots(shape_source)
    shape = context.emit("Shape", [context.get_view(shape_source, slots)], (len(slots),), np.int64)
    context.emit_result_op(layer, "Expand", [context.get_view(fill_value, ()), shape], slots)
