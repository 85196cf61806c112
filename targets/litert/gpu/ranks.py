"""Merging slots of the layers that only the accelerator limits to rank 4.

The layers whose rank is also limited on the CPU are in `legalization/shapes.py`.
"""

from math import prod

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import CastLayer
from opt_tool.dialects.barracuda.indexing import GatherLayer
from opt_tool.dialects.barracuda.layer import Layer, get_element_count
from opt_tool.dialects.barracuda.reshaping import ExpandLayer, TileLayer, TransposeLayer
from opt_tool.dialects.barracuda.slicing import PadLayer
from opt_tool.dialects.barracuda.slots import C, H, N, W, get_non_unit_slots, make_slot_shape
from opt_tool.dialects.core.op_table import ELEMENTWISE_OPS
from opt_tool.dialects.core.tensors import get_dtype, get_ranked_shape, get_static_shape
from opt_tool.targets.litert.aliasing import is_alias
from opt_tool.targets.litert.profiles import GPU_PROFILE
from opt_tool.transforms.decomposition import select_decompositions
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import (
    clone_layer_with,
    collapse_shape_to_3d,
    emit_reshape,
    emit_transpose,
    is_reshapable,
    replace_dims,
)
from opt_tool.transforms.rewriting.driver import Replacement
from opt_tool.transforms.rewriting.expressions import Expression


def _exceeds_gpu_rank(*values: SSAValue) -> bool:
    slots = {slot for value in values for slot in get_non_unit_slots(get_ranked_shape(value))}
    return len(slots) > GPU_PROFILE.max_rank


def _is_high_rank_pad(layer: PadLayer) -> bool:
    return _exceeds_gpu_rank(layer.input, layer.result)


RULES = select_decompositions({"pad_slots": _is_high_rank_pad})


@RULES(
    "cast", "clip", *(definition.name for definition in ELEMENTWISE_OPS if definition.arity == 1)
)
def flatten_unary_layer(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    """Merge the slots before C in `layer`. Requires at most one dynamic dimension."""
    if not _exceeds_gpu_rank(layer.input) or not is_reshapable(layer.input):
        return None
    if get_dtype(layer.result) == "int64":
        return None  # runs on the CPU; `narrow_int64_layer` would undo the rewrite of a cast
    x = Expression(rewriter, layer.input)
    flat_input = x.reshape(make_slot_shape((get_element_count(x.shape[:C]), x.shape[C]), (W, C)))
    if isinstance(layer, CastLayer):
        return flat_input.cast(get_dtype(layer.result)).reshape(x.shape).value
    flat_result = rewriter.emit(layer.kind, flat_input.value, **layer.parameter_values)
    assert isinstance(flat_result.owner, Layer)
    flat_result.owner.attributes.update(layer.attributes)
    return emit_reshape(rewriter, flat_result, x.shape)


@RULES("gather")
def collapse_gather_input(layer: GatherLayer, rewriter: LayerRewriter) -> Replacement:
    """Gather from a rank-3 view of `layer.input`. Requires at most one dynamic dimension."""
    if not _exceeds_gpu_rank(layer.input, layer.result):
        return None
    if not is_reshapable(layer.input) or not is_reshapable(layer.result):
        return None
    x = emit_reshape(
        rewriter, layer.input, collapse_shape_to_3d(get_ranked_shape(layer.input), layer.axis)
    )
    gathered_rows = clone_layer_with(rewriter, layer, x, layer.indices, axis=W)
    return emit_reshape(rewriter, gathered_rows, get_ranked_shape(layer.result))


@RULES("expand", "tile")
def split_tile_by_slot(layer: ExpandLayer | TileLayer, rewriter: LayerRewriter) -> Replacement:
    """Tile a rank-3 view of `layer.input` along one slot at a time. Requires static shapes."""
    input_shape, result_shape = map(get_static_shape, (layer.input, layer.result))
    if input_shape is None or result_shape is None or not _exceeds_gpu_rank(layer.result):
        return None
    x = Expression(rewriter, layer.input)
    for slot, (input_size, result_size) in enumerate(zip(input_shape, result_shape)):
        if input_size != result_size:
            collapsed_input = x.reshape(collapse_shape_to_3d(x.shape, slot))
            repeated_input = collapsed_input.tile(axes=(W,), repeats=(result_size // input_size,))
            x = repeated_input.reshape(replace_dims(x.shape, {slot: result_size}))
    return x.value


@RULES("transpose")
def split_transpose(layer: TransposeLayer, rewriter: LayerRewriter) -> Replacement:
    """Move one group of adjacent slots at a time, on a rank-4 view. Requires a static shape."""
    shape = get_static_shape(layer.input)
    if shape is None or not _exceeds_gpu_rank(layer.input) or is_alias(layer):
        return None
    x, remaining_slots = layer.input, list(get_non_unit_slots(shape))
    target_slots = [slot for slot in layer.perm if slot in remaining_slots]
    while target_slots:
        group_start = group_end = remaining_slots.index(target_slots[0])
        while remaining_slots[group_end : group_end + 1] == target_slots[:1] != []:
            group_end, target_slots = group_end + 1, target_slots[1:]
        if group_start:
            slot_groups = (
                remaining_slots[:group_start],
                remaining_slots[group_start:group_end],
                remaining_slots[group_end:],
            )
            group_sizes = [prod(shape[slot] for slot in slots) for slots in slot_groups]
            x = emit_reshape(
                rewriter,
                x,
                make_slot_shape([prod(shape) // prod(group_sizes), *group_sizes], (N, H, W, C)),
            )
            x = emit_transpose(rewriter, x, {H: W, W: H})
        del remaining_slots[group_start:group_end]
    return emit_reshape(rewriter, x, get_ranked_shape(layer.result))
