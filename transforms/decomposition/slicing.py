"""Decompositions of `pad` and `slice` into slices, gathers and concatenations."""

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.slicing import PadLayer, SliceLayer
from opt_tool.dialects.barracuda.slots import W
from opt_tool.dialects.core.tensors import Array, get_dtype, get_ranked_shape, require_static_dim
from opt_tool.transforms.decomposition.limits import SMALL_TABLE_SIZE, require_table_size
from opt_tool.transforms.decomposition.registry import register_decomposition
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import (
    clone_layer_with,
    collapse_shape_to_3d,
    emit_expand,
    emit_gather,
    emit_slice,
    replace_dims,
)
from opt_tool.transforms.rewriting.driver import Replacement
from opt_tool.transforms.rewriting.sizes import (
    collapse_sizes_to_3d,
    emit_dynamic_reshape,
    emit_size,
    emit_sizes,
    get_parameter_sizes,
    split_sizes,
)


def get_padding_source_indices(input_size: int, pads: tuple[int, int], mode: str) -> Array:
    """Return the input index of each result element, for the `mode` reflect, edge or wrap."""
    return _get_source_indices(np.arange(-pads[0], input_size + pads[1]), input_size, mode)


def _get_source_indices(coordinates: Array, input_size: int, mode: str) -> Array:
    """Return the input index that `mode` padding copies to each of `coordinates`."""
    if mode == "edge" or input_size == 1:
        return coordinates.clip(0, input_size - 1)
    if mode == "wrap":
        return coordinates % input_size
    source_indices: Array = (
        input_size - 1 - np.abs(coordinates % (2 * input_size - 2) - (input_size - 1))
    )
    return source_indices


@register_decomposition("pad_crop", "pad")
def decompose_pad_crop(layer: PadLayer, rewriter: LayerRewriter) -> Replacement:
    """Replace negative pads with a slice: after the pad in constant mode, otherwise before."""
    pads_by_slot = layer.get_padding_by_slot()
    if not pads_by_slot or min(map(min, pads_by_slot.values())) >= 0:
        return None
    crops_by_slot = {
        slot: slice(max(-leading_pad, 0), min(trailing_pad, 0) or None)
        for slot, (leading_pad, trailing_pad) in pads_by_slot.items()
    }
    pads = tuple(max(require_static_dim(pad_size), 0) for pad_size in layer.pads)
    x, *fill_operands = layer.operands
    if not any(pads):
        return emit_slice(rewriter, x, crops_by_slot)
    if layer.mode == "constant":  # the crop may overlap the padding at the opposite end
        return emit_slice(
            rewriter, clone_layer_with(rewriter, layer, x, *fill_operands, pads=pads), crops_by_slot
        )
    return clone_layer_with(rewriter, layer, emit_slice(rewriter, x, crops_by_slot), pads=pads)


@register_decomposition("pad_slots", "pad")
def decompose_pad_slots(layer: PadLayer, rewriter: LayerRewriter) -> Replacement:
    """Pad one slot at a time, as W of an NWC tensor."""
    x, *fill_operands = layer.tensor_operands
    if layer.axes == (W,) and get_ranked_shape(x) == collapse_shape_to_3d(get_ranked_shape(x), W):
        return None
    sizes, pads = emit_sizes(rewriter, x), get_parameter_sizes(rewriter, layer, layer.pads)
    for slot, *slot_pads in zip(layer.axes, pads, pads[len(layer.axes) :]):
        if slot_pads != [0, 0]:
            collapsed_input = emit_dynamic_reshape(rewriter, x, collapse_sizes_to_3d(sizes, slot))
            pads_parameter, dynamic_pads = split_sizes(slot_pads)
            x = clone_layer_with(
                rewriter,
                layer,
                collapsed_input,
                *fill_operands,
                *dynamic_pads,
                axes=(W,),
                pads=pads_parameter,
            )
            sizes = replace_dims(sizes, {slot: emit_size(rewriter, x, W)})
    return emit_dynamic_reshape(rewriter, x, sizes)


@register_decomposition("pad_concat", "pad")
def decompose_pad_concat(layer: PadLayer, rewriter: LayerRewriter) -> Replacement:
    """Rewrite constant padding as `concat`. Requires static sizes in the other slots."""
    pads_by_slot = layer.get_padding_by_slot()
    if (
        pads_by_slot is None
        or layer.mode != "constant"
        or any(min(pads) < 0 for pads in pads_by_slot.values())
    ):
        return None
    x, *fill_operands = layer.operands
    fill_value = fill_operands[0] if fill_operands else rewriter.emit_constant(0, get_dtype(x))
    for slot, (leading_pad, trailing_pad) in pads_by_slot.items():
        border_shapes = [
            replace_dims(get_ranked_shape(x), {slot: pad_size})
            for pad_size in (leading_pad, trailing_pad)
        ]
        if None in border_shapes[0]:
            return None
        leading_border = (
            [emit_expand(rewriter, fill_value, border_shapes[0])] if leading_pad else []
        )
        trailing_border = (
            [emit_expand(rewriter, fill_value, border_shapes[1])] if trailing_pad else []
        )
        x = rewriter.emit("concat", *leading_border, x, *trailing_border, axis=slot)
    return x


def _emit_border(
    rewriter: LayerRewriter, x: SSAValue, slot: int, source_indices: Array
) -> list[SSAValue]:
    """Gather `source_indices`, if any. Slicing `x` first keeps the indices exact in float32."""
    if not source_indices.size:
        return []
    start, end = int(source_indices.min()), int(source_indices.max()) + 1
    return [
        emit_gather(
            rewriter,
            emit_slice(rewriter, x, {slot: slice(start, end)}),
            slot,
            source_indices - start,
        )
    ]


@register_decomposition("pad_gather", "pad")
def decompose_pad_gather(layer: PadLayer, rewriter: LayerRewriter) -> Replacement:
    """Rewrite reflect, edge and wrap padding as gathers. Requires static sizes in padded slots."""
    pads_by_slot = layer.get_padding_by_slot()
    if pads_by_slot is None or layer.mode == "constant":
        return None
    x: SSAValue = layer.input
    for slot, pads in pads_by_slot.items():
        axis_size = get_ranked_shape(x)[slot]
        if not axis_size or min(pads) < 0:
            return None
        require_table_size(layer, sum(pads))
        if axis_size <= SMALL_TABLE_SIZE:
            x = emit_gather(
                rewriter, x, slot, get_padding_source_indices(axis_size, pads, layer.mode)
            )
            continue
        leading_border, trailing_border = (
            _emit_border(rewriter, x, slot, _get_source_indices(coordinates, axis_size, layer.mode))
            for coordinates in (np.arange(-pads[0], 0), np.arange(axis_size, axis_size + pads[1]))
        )
        x = rewriter.emit("concat", *leading_border, x, *trailing_border, axis=slot)
    return x


@register_decomposition("slice_steps", "slice")
def decompose_slice_steps(layer: SliceLayer, rewriter: LayerRewriter) -> Replacement:
    """Rewrite steps other than 1 as gathers. Requires static bounds and sizes in strided slots."""
    if layer.get_dynamic_operand_count() or set(layer.effective_steps) <= {1}:
        return None
    ranges_by_slot, contiguous_slices, strided_ranges = layer.get_ranges(), {}, {}
    for slot, start, end, step in zip(layer.axes, layer.starts, layer.ends, layer.effective_steps):
        index_range = ranges_by_slot[slot]
        if step == 1:
            contiguous_slices[slot] = slice(start, end)
        elif not index_range:
            return None
        elif len(index_range) == 1:
            contiguous_slices[slot] = slice(index_range[0], index_range[0] + 1)
        else:
            strided_ranges[slot] = index_range
    x = emit_slice(rewriter, layer.input, contiguous_slices)
    for slot, index_range in strided_ranges.items():
        require_table_size(layer, len(index_range))
        x = emit_gather(
            rewriter, x, slot, np.arange(index_range.start, index_range.stop, index_range.step)
        )
    return x
