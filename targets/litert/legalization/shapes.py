"""Rewriting layers to the shapes that LiteRT's kernels support.

Empty results become constants, ranks are reduced, and `top_k` moves to the innermost axis.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from xdsl.ir import Operation, SSAValue

from opt_tool.dialects.barracuda.constant import ConstantLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.linear import DenseLayer, MatMulLayer
from opt_tool.dialects.barracuda.reduction import AxisLayer, ReduceLayer, TopKLayer
from opt_tool.dialects.barracuda.slicing import ConcatLayer, SliceLayer
from opt_tool.dialects.barracuda.slots import ALL_SLOTS, RANK, C, Slots, W, get_non_unit_slots
from opt_tool.dialects.barracuda.spatial import ConvolutionLayer, SpatialNormLayer
from opt_tool.dialects.core.op_table import ELEMENTWISE_OPS, REDUCTIONS
from opt_tool.dialects.core.tensors import (
    get_dtype,
    get_ranked_shape,
    get_static_shape,
)
from opt_tool.targets.litert.checks import is_innermost_axis
from opt_tool.targets.litert.limits import MAX_COMMON_RANK
from opt_tool.targets.litert.profiles import GPU_PROFILE, get_runtime_profile
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import (
    clone_layer_with,
    drop_empty_inputs,
    group_slots_by_broadcast,
    replace_dims,
)
from opt_tool.transforms.rewriting.driver import EVERY_OP, Replacement, Rules
from opt_tool.transforms.rewriting.expressions import Expression
from opt_tool.transforms.rewriting.sizes import (
    Size,
    collapse_sizes_to_3d,
    emit_dynamic_expand,
    emit_dynamic_reshape,
    emit_size,
    emit_sizes,
    multiply_sizes,
)

RULES = Rules("barracuda")


@RULES(EVERY_OP)
def fold_empty_result(op: Operation, rewriter: LayerRewriter) -> Replacement:
    if not isinstance(op, Layer) or len(op.results) != 1 or isinstance(op, ConstantLayer):
        return None
    shape = get_static_shape(op.result)
    if shape is None or 0 not in shape or len(shape) != RANK:
        return None
    return rewriter.emit_constant(np.zeros(shape, get_dtype(op.result)))


RULES("concat")(drop_empty_inputs)


def _get_common_rank(layer: Layer) -> int:
    """Return the highest rank that every kernel and the profile of `layer` support."""
    return min(MAX_COMMON_RANK, get_runtime_profile(layer).max_rank)


def _exceeds_common_rank(layer: Layer, *slots: int) -> bool:
    """Return whether `slots` and the non-unit slots of `layer` outnumber `_get_common_rank`."""
    operands_and_results = (*layer.operands, *layer.results)
    used_slots = {
        *slots,
        *(
            slot
            for value in operands_and_results
            for slot in get_non_unit_slots(get_ranked_shape(value))
        ),
    }
    return len(used_slots) > GPU_PROFILE.max_rank and len(used_slots) > _get_common_rank(layer)


@RULES("softmax", "cumsum", "arg_max", "arg_min", "concat")
def collapse_around_axis(layer: AxisLayer | ConcatLayer, rewriter: LayerRewriter) -> Replacement:
    """Merge the slots before `layer.axis` into one slot, and those after it into another."""
    if not _exceeds_common_rank(layer, layer.axis):
        return None
    inputs = [
        emit_dynamic_reshape(rewriter, x, collapse_sizes_to_3d(emit_sizes(rewriter, x), layer.axis))
        for x in layer.operands
    ]
    y = clone_layer_with(rewriter, layer, *inputs, axis=W)
    result_sizes = emit_sizes(rewriter, layer.input, {layer.axis: emit_size(rewriter, y, W)})
    return _emit_result_reshape(rewriter, y, result_sizes, layer)


def _emit_result_reshape(
    rewriter: LayerRewriter, value: SSAValue, sizes: Sequence[Size], layer: Layer
) -> SSAValue:
    """Reshape `value` to `sizes`, keeping the static sizes in the result type of `layer`."""
    size_pairs = zip(get_ranked_shape(layer.result), sizes)
    return emit_dynamic_reshape(
        rewriter,
        value,
        [size if static_size is None else static_size for static_size, size in size_pairs],
    )


@RULES(*REDUCTIONS, "slice")
def split_by_axis(layer: ReduceLayer | SliceLayer, rewriter: LayerRewriter) -> Replacement:
    """Reduce or slice one axis at a time, on a rank-3 view."""
    is_separable = layer.kind[len("reduce_") :] in ("sum", "max", "min", "prod") or (
        layer.kind == "reduce_mean" and get_dtype(layer.result).kind == "f"
    )
    if not (is_separable or layer.kind == "slice"):
        return None
    if not _exceeds_common_rank(layer, *layer.axes):
        return None
    x, sizes = layer.input, emit_sizes(rewriter, layer.input)
    for index, slot in enumerate(layer.axes):
        axis_parameters = {
            name: per_axis_values[index : index + 1]
            for name, per_axis_values in layer.parameter_values.items()
        }
        dynamic_bounds = []
        if isinstance(layer, SliceLayer):
            bounds = layer.resolve_dynamic_values(layer.starts + layer.ends)
            dynamic_bounds = [
                bound for bound in bounds[index :: len(layer.axes)] if not isinstance(bound, int)
            ]
        collapsed_input = emit_dynamic_reshape(rewriter, x, collapse_sizes_to_3d(sizes, slot))
        x = rewriter.emit(
            layer.kind, collapsed_input, *dynamic_bounds, **axis_parameters | {"axes": (W,)}
        )
        sizes = replace_dims(sizes, {slot: emit_size(rewriter, x, W)})
    return _emit_result_reshape(rewriter, x, sizes, layer)


@RULES(*(kind.name for kind in ELEMENTWISE_OPS if kind.arity > 1))
def merge_broadcast_axes(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    """Merge adjacent slots with equal broadcast patterns.

    If the rank still exceeds the profile's `max_rank`, the operands are expanded.
    """
    rank = len(get_non_unit_slots(get_ranked_shape(layer.result)))
    if rank <= GPU_PROFILE.max_rank or rank <= (max_rank := get_runtime_profile(layer).max_rank):
        return None
    return _merge_broadcast_slots(
        layer, rewriter, RANK, max_rank, unexpanded_slot_count=max_rank - 1
    )


def _emit_broadcast_size(sizes: Sequence[Size]) -> Size:
    for size in sizes:
        if isinstance(size, int) and size != 1:
            return size
    dynamic_sizes = [size for size in sizes if not isinstance(size, int)]
    # Sizes 1 and 0 broadcast to 0.
    return (
        reduce(lambda lhs, rhs: lhs.max(rhs) * lhs.min(rhs).min(1), dynamic_sizes)
        if dynamic_sizes
        else 1
    )


def _merge_broadcast_slots(
    layer: Layer,
    rewriter: LayerRewriter,
    end_slot: int,
    max_slot_count: int,
    unexpanded_slot_count: int,
) -> Replacement:
    """Merge the slots before `end_slot` into at most `max_slot_count` slots.

    If the broadcast groups outnumber `max_slot_count`, or the broadcast depends on run-time sizes,
    the operands are expanded in all but the last `unexpanded_slot_count` slots.
    """
    non_unit_slots = get_non_unit_slots(get_ranked_shape(layer.result)[:end_slot])
    operand_sizes = [emit_sizes(rewriter, x) for x in layer.operands]
    result_sizes = [_emit_broadcast_size(sizes) for sizes in list(zip(*operand_sizes))[:end_slot]]
    operand_shapes = [get_ranked_shape(x) for x in layer.operands]
    slot_groups = group_slots_by_broadcast(non_unit_slots, operand_shapes)
    may_broadcast = any(
        None in sizes and len(sizes) - sizes.count(1) > 1
        for sizes in list(zip(*operand_shapes))[:end_slot]
    )
    if may_broadcast or len(slot_groups) > max_slot_count:
        split_index = len(non_unit_slots) - unexpanded_slot_count
        slot_groups = [
            non_unit_slots[:split_index],
            *((slot,) for slot in non_unit_slots[split_index:]),
        ]
        expanded_sizes = {slot: result_sizes[slot] for slot in non_unit_slots[:split_index]}
        operand_sizes = [replace_dims(sizes, expanded_sizes) for sizes in operand_sizes]
        operands = [
            emit_dynamic_expand(rewriter, *operand_and_sizes)
            for operand_and_sizes in zip(layer.operands, operand_sizes)
        ]
    elif len(slot_groups) < len(non_unit_slots):
        operands = list(layer.operands)
    else:
        return None
    merged_operands = [
        emit_dynamic_reshape(rewriter, x, _merge_slot_groups(sizes, slot_groups, end_slot))
        for x, sizes in zip(operands, operand_sizes)
    ]
    y = clone_layer_with(rewriter, layer, *merged_operands)
    return _emit_result_reshape(
        rewriter, y, (*result_sizes, *emit_sizes(rewriter, y)[end_slot:]), layer
    )


def _merge_slot_groups(
    sizes: Sequence[Size], slot_groups: list[Slots], end_slot: int
) -> list[Size]:
    """Return `sizes` with one slot for each of `slot_groups`, ending just before `end_slot`."""
    merged_sizes = [multiply_sizes([sizes[slot] for slot in slots]) for slots in slot_groups]
    return [*[1] * (end_slot - len(slot_groups)), *merged_sizes, *sizes[end_slot:]]


@RULES("dense")
def flatten_dense_batch(layer: DenseLayer, rewriter: LayerRewriter) -> Replacement:
    if not _exceeds_common_rank(layer, C) or len(
        get_non_unit_slots(get_ranked_shape(layer.input))
    ) < _get_common_rank(layer):
        return None
    x, *weights_and_bias = layer.operands
    *batch_sizes, feature_count = emit_sizes(rewriter, x)
    flattened_input = emit_dynamic_reshape(
        rewriter, x, (*[1] * W, multiply_sizes(batch_sizes), feature_count)
    )
    y = clone_layer_with(rewriter, layer, flattened_input, *weights_and_bias)
    return _emit_result_reshape(rewriter, y, (*batch_sizes, emit_size(rewriter, y, C)), layer)


@RULES("matmul")
def merge_batch_axes(layer: MatMulLayer, rewriter: LayerRewriter) -> Replacement:
    """Merge adjacent batch slots with equal broadcast patterns.

    If the rank still exceeds `_get_common_rank`, the operands are expanded.
    """
    if not _exceeds_common_rank(layer, W, C):
        return None
    return _merge_broadcast_slots(
        layer, rewriter, W, _get_common_rank(layer) - 2, unexpanded_slot_count=0
    )


@RULES("conv", "conv_transpose", "instance_norm", "group_norm")
def make_channel_count_static(
    layer: ConvolutionLayer | SpatialNormLayer, rewriter: LayerRewriter
) -> Replacement:
    """Replace a dynamic input channel count with the count that the weights imply."""
    x, weights, *remaining_operands = layer.operands
    channel_count = get_ranked_shape(weights)[C]
    if get_ranked_shape(x)[C] is not None or channel_count is None:
        return None
    channel_count *= layer.groups if isinstance(layer, ConvolutionLayer) else 1
    x = emit_dynamic_reshape(rewriter, x, emit_sizes(rewriter, x, {C: channel_count}))
    return clone_layer_with(rewriter, layer, x, weights, *remaining_operands)


@RULES("top_k")
def normalize_top_k(layer: TopKLayer, rewriter: LayerRewriter) -> Replacement:
    """Negate or transpose the input: TOPK_V2 selects the largest elements along the last axis."""
    x = Expression(rewriter, layer.input)
    is_innermost = is_innermost_axis(layer)
    if is_innermost and layer.largest:
        return None
    source_slots = ALL_SLOTS
    target_slots = (
        source_slots
        if is_innermost
        else (*source_slots[: layer.axis], C, *source_slots[layer.axis : C])
    )

    def invert_order(values: Expression) -> Expression:
        return values if layer.largest else -values if x.dtype.kind == "f" else -1 - values

    parameter_overrides = {"largest": True, "axis": target_slots[layer.axis]}
    top_k = clone_layer_with(
        rewriter,
        layer,
        invert_order(x).move_slots(source_slots, target_slots).value,
        *layer.dynamic_values,
        **parameter_overrides,
    )
    assert isinstance(top_k.owner, Operation)
    values, indices = (
        x.wrap_operand(result).move_slots(target_slots, source_slots)
        for result in top_k.owner.results
    )
    return [invert_order(values).value, indices.value]
