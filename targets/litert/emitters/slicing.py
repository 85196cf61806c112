"""Emitters of concat, slice, pad and tile."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.layer import get_element_count
from opt_tool.dialects.barracuda.reshaping import TileLayer
from opt_tool.dialects.barracuda.slicing import ConcatLayer, PadLayer, SliceLayer
from opt_tool.dialects.barracuda.slots import (
    get_slot_sizes,
)
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.dims import is_non_negative_dim
from opt_tool.dialects.core.tensors import TypeShape
from opt_tool.targets.litert.emitters.encoder import Encoder, register_emitter
from opt_tool.targets.litert.gpu_ranks import extend_rank, get_pad_rank
from opt_tool.targets.litert.graph import Tensor
from opt_tool.targets.litert.limits import MAX_COMMON_RANK, MAX_INT32


class Bounds(NamedTuple):
    """The range that STRIDED_SLICE selects on one axis. An `end` of None is the axis size."""

    start: int | SSAValue | Tensor
    end: int | SSAValue | Tensor | None
    step: int = 1


@register_emitter("concat")
def emit_concat(layer: ConcatLayer, encoder: Encoder) -> Tensor:
    slots = encoder.choose_slots(layer.operands, layer.axis)
    inputs = [encoder.get_slot_view(value, slots) for value in layer.operands]
    return encoder.emit(
        "CONCATENATION", inputs, get_slot_sizes(layer.result, slots), axis=slots.index(layer.axis)
    )


@register_emitter("slice")
def emit_slice(layer: SliceLayer, encoder: Encoder) -> Tensor:
    x, ranges_by_slot = layer.input, layer.get_ranges()
    slots = encoder.choose_slots([x], *layer.axes, max_rank=MAX_COMMON_RANK)
    contiguous_ranges_by_slot = {
        slot: index_range
        for slot, index_range in ranges_by_slot.items()
        if index_range and (index_range.step == 1 or len(index_range) == 1)
    }
    if not (is_contiguous := contiguous_ranges_by_slot.keys() == ranges_by_slot.keys()):
        slots = encoder.extend_constant_slots(x, slots)
    tensor, shape = encoder.get_slot_view(x, slots), get_slot_sizes(layer.result, slots)
    if is_contiguous:
        offsets = [
            contiguous_ranges_by_slot[slot].start if slot in contiguous_ranges_by_slot else 0
            for slot in slots
        ]
        return emit_crop(tensor, offsets, shape, encoder)
    starts_and_ends = layer.resolve_dynamic_values(layer.starts + layer.ends)
    bounds_by_slot = {}
    for slot, start, end, step in zip(
        layer.axes, starts_and_ends, starts_and_ends[len(layer.axes) :], layer.effective_steps
    ):
        if (index_range := ranges_by_slot[slot]) is not None:
            # STRIDED_SLICE would read an end of -1 as the last index.
            end = index_range.stop if index_range.stop >= 0 else -(2**31)
            bounds_by_slot[slot] = Bounds(index_range.start, end, index_range.step)
        else:
            bounds_by_slot[slot] = _emit_dynamic_bounds(x, slot, Bounds(start, end, step), encoder)
    return emit_strided_slice(tensor, [bounds_by_slot.get(slot) for slot in slots], shape, encoder)


def _emit_dynamic_bounds(x: SSAValue, slot: int, bounds: Bounds, encoder: Encoder) -> Bounds:
    """Emit STRIDED_SLICE bounds that are equivalent to ONNX's `bounds` at every size of `slot`."""
    start, end, step = bounds
    if step < 0:
        if isinstance(start, int) and start >= -1:
            return bounds
        # ONNX clamps `start` to index 0, and STRIDED_SLICE clamps it to index -1.
        min_start = encoder.dims.emit_binary_op("SUB", 0, encoder.emit_slot_size(x, slot))
        start = encoder.dims.emit_binary_op(
            "MAXIMUM", encoder.emit_int32_vector([start]), min_start
        )
        return Bounds(start, end, step)
    if step > 1 or not isinstance(start, int) or not isinstance(end, int):
        return bounds
    # XNNPACK accepts constant bounds with step 1, and does not clamp them.
    start = 0 if start <= -MAX_INT32 else start
    is_unbounded = end >= MAX_INT32
    if is_unbounded or (start < 0) == (end < 0):
        min_axis_size = abs(start) if is_unbounded else max(abs(start), abs(end))
    else:
        min_axis_size = abs(start) + abs(end)
    is_ordered = is_unbounded or end < 0 <= start or (start < end and (start < 0) == (end < 0))
    if is_ordered and is_non_negative_dim(encoder.dims.get_shape(x)[slot] - min_axis_size):
        return Bounds(start, None if is_unbounded else end, step)
    # A non-constant `end` selects the built-in kernel, which clamps both bounds.
    axis_size = encoder.emit_slot_size(x, slot)
    if is_unbounded:
        return Bounds(start, axis_size, step)
    zero = encoder.dims.emit_binary_op("MUL", axis_size, 0)
    return Bounds(start, encoder.dims.emit_binary_op("ADD", zero, max(end, -MAX_INT32)), step)


def emit_crop(x: Tensor, offsets: Sequence[int], shape: TypeShape, encoder: Encoder) -> Tensor:
    """Emit the region of `x` with `shape` at `offsets`. Dynamic dimensions are not cropped."""
    if None not in shape:
        crop_sizes = encoder.emit_constant(np.array(shape))
        return encoder.emit("SLICE", [x, encoder.emit_constant(offsets), crop_sizes], shape)
    # SLICE would have a dynamic output, which prevents the model from loading on the GPU.
    bounds = [
        None if size is None else Bounds(start, start + size) for start, size in zip(offsets, shape)
    ]
    return emit_strided_slice(x, bounds, shape, encoder)


def emit_strided_slice(
    x: Tensor, bounds: Sequence[Bounds | None], shape: TypeShape, encoder: Encoder
) -> Tensor:
    """Emit a STRIDED_SLICE of `x`. `bounds[axis]` is None for an axis that is not sliced."""
    starts, ends, steps = zip(
        *(axis_bounds or Bounds(0, size) for axis_bounds, size in zip(bounds, x.shape))
    )
    end_mask = sum(1 << axis for axis, end in enumerate(ends) if end is None)
    bound_vectors = starts, [0 if end is None else end for end in ends], steps
    return encoder.emit(
        "STRIDED_SLICE",
        [x, *map(encoder.emit_int32_vector, bound_vectors)],
        shape,
        endMask=end_mask,
    )


@register_emitter("pad")
def emit_pad(layer: PadLayer, encoder: Encoder) -> Tensor:
    x, *fill_operands = layer.tensor_operands
    slots = encoder.choose_slots([x], *layer.axes, max_rank=MAX_COMMON_RANK)
    tensor = encoder.get_slot_view(x, slots)
    is_zero_fill = not fill_operands or (
        (fill_array := get_constant(fill_operands[0])) is not None and not fill_array.any()
    )
    fill_tensor = None if is_zero_fill else encoder.get_tensor(fill_operands[0], (1,))
    if (static_pads_by_slot := layer.get_padding_by_slot()) is not None:
        static_pads = [static_pads_by_slot.get(slot, (0, 0)) for slot in slots]
        return emit_flattened_padding(tensor, static_pads, fill_tensor, encoder)
    pads = layer.resolve_dynamic_values(layer.pads)
    pads_by_slot = dict(zip(layer.axes, zip(pads, pads[len(layer.axes) :])))
    pads_vector = encoder.emit_int32_vector(
        [pad for slot in slots for pad in pads_by_slot.get(slot, (0, 0))]
    )
    inputs = [
        tensor,
        encoder.emit_reshape(pads_vector, (len(slots), 2)),
        *([fill_tensor] if fill_tensor else []),
    ]
    return encoder.emit(
        "PADV2" if fill_tensor else "PAD", inputs, get_slot_sizes(layer.result, slots)
    )


def emit_padding(
    x: Tensor, pads: Sequence[Sequence[int]], fill_tensor: Tensor | None, encoder: Encoder
) -> Tensor:
    """Pad the last `len(pads)` axes of `x` with `fill_tensor`. Leading unit axes may be added."""
    x = encoder.extend_rank(x, get_pad_rank(x, pads, fill_tensor))
    pads = [(0, 0)] * (len(x.shape) - len(pads)) + list(pads)
    shape = tuple(
        None if size is None else size + sum(axis_pads) for size, axis_pads in zip(x.shape, pads)
    )
    inputs = [x, encoder.emit_constant(pads)]
    if fill_tensor is None:
        return encoder.emit("PAD", inputs, shape)
    return encoder.emit("PADV2", [*inputs, fill_tensor], shape)


def emit_flattened_padding(
    x: Tensor, pads: Sequence[Sequence[int]], fill_tensor: Tensor | None, encoder: Encoder
) -> Tensor:
    """Pad `x` with the last padded axis and all later axes merged, since PAD copies row by row."""
    last_padded_axis = max(
        (axis for axis, axis_pads in enumerate(pads) if any(axis_pads)), default=0
    )
    axis_size, inner_element_count = (
        x.shape[last_padded_axis],
        get_element_count(x.shape[last_padded_axis + 1 :]),
    )
    if (
        last_padded_axis == len(pads) - 1
        or not axis_size
        or not inner_element_count
        or x.shape.count(None) > 1
    ):
        return emit_padding(x, pads, fill_tensor, encoder)
    flat_pads = [
        *pads[:last_padded_axis],
        [pad_size * inner_element_count for pad_size in pads[last_padded_axis]],
    ]
    flat_shape = extend_rank(
        (*x.shape[:last_padded_axis], axis_size * inner_element_count),
        get_pad_rank(x, flat_pads, fill_tensor),
    )
    padded_tensor = emit_padding(
        encoder.emit_reshape(x, flat_shape), flat_pads, fill_tensor, encoder
    )
    outer_shape = padded_tensor.shape[-1 - last_padded_axis : -1]
    return encoder.emit_reshape(
        padded_tensor,
        (*outer_shape, axis_size + sum(pads[last_padded_axis]), *x.shape[last_padded_axis + 1 :]),
    )


@register_emitter("tile")
def emit_tile(layer: TileLayer, encoder: Encoder) -> Tensor:
    x = layer.input
    repeats_by_slot = dict(zip(layer.axes, layer.resolve_dynamic_values(layer.repeats)))
    slots = encoder.extend_constant_slots(x, encoder.choose_slots([x], *layer.axes))
    repeat_counts = encoder.emit_int32_vector([repeats_by_slot.get(slot, 1) for slot in slots])
    return encoder.emit(
        "TILE",
        [encoder.get_slot_view(x, slots), repeat_counts],
        get_slot_sizes(layer.result, slots),
    )
