"""Decomposition of `depth_to_space` and `space_to_depth` into reshapes and a transpose."""

from opt_tool.dialects.barracuda.slots import C, D, H, N, W, make_slot_shape
from opt_tool.dialects.barracuda.spatial import BlockLayer, SpaceToDepthLayer
from opt_tool.transforms.decomposition.registry import register_decomposition
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import (
    emit_transpose,
    replace_dims,
)
from opt_tool.transforms.rewriting.driver import Replacement
from opt_tool.transforms.rewriting.sizes import (
    divide_size,
    emit_dynamic_reshape,
    emit_sizes,
    multiply_sizes,
)


@register_decomposition("depth_space", "depth_to_space", "space_to_depth")
def decompose_depth_space(layer: BlockLayer, rewriter: LayerRewriter) -> Replacement:
    """Rewrite `layer`, in DCR or CRD mode, as a reshape, a transpose and a reshape."""
    x, block_size = layer.input, layer.block
    is_space_to_depth = isinstance(layer, SpaceToDepthLayer)
    input_sizes = emit_sizes(rewriter, x)
    result_sizes = replace_dims(
        input_sizes,
        {
            slot: divide_size(input_sizes[slot], factor)
            if slot in layer.DIVIDED_SLOTS
            else input_sizes[slot] * factor
            for slot, factor in ((H, block_size), (W, block_size), (C, block_size**2))
        },
    )
    depth_sizes, space_sizes = (
        (result_sizes, input_sizes) if is_space_to_depth else (input_sizes, result_sizes)
    )
    sizes_by_label = {
        "y": multiply_sizes((depth_sizes[N], depth_sizes[H])),
        "x": depth_sizes[W],
        "c": space_sizes[C],
    }
    # y and x index the blocks, i and j the pixels of a block, and c the channels.
    label_orders = ["yxijc" if layer.mode == "DCR" else "yxcij", "yixjc"]
    source_labels, target_labels = label_orders[::-1] if is_space_to_depth else label_orders
    slots = (N, D, H, W, C)
    split_input = emit_dynamic_reshape(
        rewriter,
        x,
        make_slot_shape(
            [sizes_by_label.get(axis_label, block_size) for axis_label in source_labels], slots
        ),
    )
    source_slots_by_target = {
        slot: slots[source_labels.index(axis_label)]
        for slot, axis_label in zip(slots, target_labels)
    }
    return emit_dynamic_reshape(
        rewriter, emit_transpose(rewriter, split_input, source_slots_by_target), result_sizes
    )
