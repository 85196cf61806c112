"""Rewriting pads, max pool padding and `depth_to_space` into layers that XNNPACK supports."""

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.slicing import PadLayer
from opt_tool.dialects.barracuda.slots import C, N, get_slot_sizes
from opt_tool.dialects.barracuda.spatial import ConvolutionLayer, DepthToSpaceLayer, MaxPoolLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_dtype, get_ranked_shape, is_float
from opt_tool.targets.litert.limits import MAX_COPIED_PADDING
from opt_tool.targets.litert.window_support import get_effective_pads, has_same_padding
from opt_tool.transforms.analysis.value_range import compute_bounds
from opt_tool.transforms.decomposition.limits import SMALL_TABLE_SIZE
from opt_tool.transforms.decomposition.registry import select_decompositions
from opt_tool.transforms.decomposition.slicing import get_padding_source_indices
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, get_defining_layer
from opt_tool.transforms.rewriting.builders import (
    clone_layer_with,
    emit_gather,
    emit_pad,
    emit_slice,
)
from opt_tool.transforms.rewriting.driver import Replacement


def _has_large_padded_axis(layer: PadLayer) -> bool:
    padded_sizes = get_slot_sizes(layer.result, layer.axes)
    return any(size is not None and size > SMALL_TABLE_SIZE for size in padded_sizes)


RULES = select_decompositions({"pad_gather": _has_large_padded_axis})

_MAX_SLICE_COUNT = 4


def _emit_padding_slices(
    x: SSAValue, slot: int, source_indices: list[int], rewriter: LayerRewriter
) -> list[SSAValue]:
    if len(source_indices) > _MAX_SLICE_COUNT:
        return [emit_gather(rewriter, x, slot, source_indices)]
    slices_by_index = {
        i: emit_slice(rewriter, x, {slot: slice(i, i + 1)}) for i in dict.fromkeys(source_indices)
    }
    return [slices_by_index[index] for index in source_indices]


@RULES("pad")
def convert_pad_to_concat(layer: PadLayer, rewriter: LayerRewriter) -> Replacement:
    """Rewrite reflect, edge and wrap padding as a concat. MIRROR_PAD copies element by element."""
    x, pads_by_slot = layer.input, layer.get_padding_by_slot()
    if pads_by_slot is None or layer.mode == "constant":
        return None
    for slot, (start_pad, end_pad) in reversed(pads_by_slot.items()):
        axis_size = get_ranked_shape(x)[slot]
        if (
            not axis_size
            or min(start_pad, end_pad) < 0
            or max(start_pad, end_pad) > MAX_COPIED_PADDING
        ):
            return None
        # The number of elements that the padding reads at each end of the axis.
        edge_size = max(start_pad, end_pad) + 1
        edge_indices = np.r_[
            : min(edge_size, axis_size), max(edge_size, axis_size - edge_size) : axis_size
        ]
        source_indices = edge_indices[
            get_padding_source_indices(len(edge_indices), (start_pad, end_pad), layer.mode)
        ].tolist()
        leading_slices = _emit_padding_slices(x, slot, source_indices[:start_pad], rewriter)
        trailing_slices = _emit_padding_slices(
            x, slot, source_indices[start_pad + len(edge_indices) :], rewriter
        )
        x = (
            rewriter.emit("concat", *leading_slices, x, *trailing_slices, axis=slot)
            if leading_slices or trailing_slices
            else x
        )
    return x


@RULES("max_pool")
def separate_pool_padding(layer: MaxPoolLayer, rewriter: LayerRewriter) -> Replacement:
    """Move padding other than SAME to a pad layer that does not affect any window's maximum.

    The fill value is 0 for a non-negative input. Otherwise the pad replicates the edge element,
    which every window that reads the padding also contains. A pad with -inf, which neither XNNPACK
    nor the GPU accelerator supports, is used only for an empty window or a dynamic axis.
    """
    x = layer.input
    spatial_sizes = get_slot_sizes(x, layer.spatial_slots) + get_slot_sizes(
        layer.result, layer.spatial_slots
    )
    if (
        0 in spatial_sizes
        or layer.is_dilated
        or layer.auto_pad != "NOTSET"
        or len(layer.spatial_slots) > 2
    ):
        return None
    start_pads, end_pads = zip(*get_effective_pads(layer))
    pads = start_pads + end_pads
    if not any(pads) or min(pads) < 0 or has_same_padding(layer):
        return None
    has_empty_window = any(
        pad_size >= kernel_size for pad_size, kernel_size in zip(pads, layer.kernel * 2)
    )
    if not has_empty_window and compute_bounds(x, depth=1).low >= 0:
        x = emit_pad(rewriter, x, layer.spatial_slots, pads)
    elif has_empty_window or None in spatial_sizes:  # edge padding of a dynamic axis is a gather
        dtype = get_dtype(x)
        lowest_value = -np.inf if is_float(dtype) else np.iinfo(dtype).min
        x = emit_pad(
            rewriter, x, layer.spatial_slots, pads, rewriter.emit_constant(lowest_value, dtype)
        )
    else:
        x = rewriter.emit("pad", x, axes=layer.spatial_slots, pads=pads, mode="edge")
    return clone_layer_with(rewriter, layer, x, pads=(), ceil_mode=False)


@RULES("depth_to_space")
def convert_crd_to_dcr(layer: DepthToSpaceLayer, rewriter: LayerRewriter) -> Replacement:
    """Convert to mode=DCR, LiteRT's only mode, by permuting the producing convolution's filters."""
    x = layer.input
    channel_count, conv = get_ranked_shape(x)[C], get_defining_layer(x, ConvolutionLayer)
    if layer.mode == "DCR" or channel_count is None:
        return None
    if channel_count == layer.block**2 or layer.block == 1:
        return clone_layer_with(rewriter, layer, x, mode="DCR")
    if conv is None or conv.groups != 1 or not x.has_one_use():
        return None
    channel_permutation, permuted_constants = (
        np.arange(channel_count).reshape(-1, layer.block**2).T.ravel(),
        [],
    )
    for value, slot in ((conv.weights, N), (conv.bias, C)):
        if value is None:
            continue
        if (array := get_constant(value)) is None:
            return None
        permuted_constants.append(rewriter.emit_constant(array.take(channel_permutation, slot)))
    return clone_layer_with(
        rewriter,
        layer,
        clone_layer_with(rewriter, conv, conv.input, *permuted_constants),
        mode="DCR",
    )
