"""Rewrites native layers to meet the operand requirements of Barracuda's kernels."""

from collections import Counter

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import BinaryLayer, WhereLayer
from opt_tool.dialects.barracuda.layer import broadcast_shapes, get_element_count
from opt_tool.dialects.barracuda.linear import DenseLayer, MatMulLayer
from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.dialects.barracuda.reduction import ReduceLayer
from opt_tool.dialects.barracuda.reshaping import ExpandLayer, FillLikeLayer, SizeLayer
from opt_tool.dialects.barracuda.slots import (
    ALL_SLOTS,
    C,
    N,
    W,
    get_non_unit_slots,
    get_slot_sizes,
    make_slot_shape,
)
from opt_tool.dialects.core.tensors import (
    get_byte_size,
    get_dtype,
    get_ranked_shape,
    make_tensor_type,
)
from opt_tool.targets.nn.kernel_support import NHWC_SLOTS, are_constants, has_uniform_batch, is_4d
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, get_defining_layer
from opt_tool.transforms.rewriting.builders import (
    drop_empty_inputs,
    emit_activation,
    emit_expand,
    emit_reshape,
    emit_slice,
    emit_transpose,
    group_slots_by_broadcast,
    is_reshapable,
)
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.expressions import Expression

_BOX_SLOTS = (N, C, W)
"""The slots in which NonMaxSuppression expects the axes of its boxes and scores."""

_MAX_COPIED_BYTES = 1 << 16

RULES = Rules("barracuda")


@RULES("dense")
def convert_dense_to_matmul(layer: DenseLayer, rewriter: LayerRewriter) -> Replacement:
    """Convert `layer` to `matmul` if its weights are not constant: Dense requires constants."""
    return None if are_constants(layer.weights) else _emit_matmul(layer, rewriter)


def _emit_matmul(layer: DenseLayer, rewriter: LayerRewriter) -> SSAValue:
    x, weights, *bias = layer.operands
    y = rewriter.emit("matmul", x, emit_transpose(rewriter, weights, {W: C, C: N}))
    return emit_activation(rewriter, layer, rewriter.emit("add", y, *bias) if bias else y)


def _emit_transposed_matmul(layer: DenseLayer, rewriter: LayerRewriter) -> SSAValue:
    """Emit `(weights @ x.T).T`, which reads the weights without a transposed copy."""
    x, weights, *bias = layer.operands
    row_count, weights_shape = get_element_count(get_ranked_shape(x)[:C]), get_ranked_shape(weights)
    input_matrix = rewriter.emit_reshape(x, make_slot_shape([row_count, weights_shape[C]], (W, C)))
    weight_matrix = rewriter.emit_reshape(
        weights, make_slot_shape([weights_shape[N], weights_shape[C]], (W, C))
    )
    transposed_result = rewriter.emit(
        "matmul", weight_matrix, emit_transpose(rewriter, input_matrix, {W: C, C: W})
    )
    y = rewriter.emit_reshape(
        emit_transpose(rewriter, transposed_result, {W: C, C: W}), get_ranked_shape(layer.result)
    )
    return emit_activation(rewriter, layer, rewriter.emit("add", y, *bias) if bias else y)


def create_weight_sharing_rules(function: FuncOp) -> Rules:
    """Create rules that convert dense layers of `function` with shared weights to `matmul`.

    Layers cannot share a dataset, but `matmul` layers can share a loaded constant.
    """
    dense_layers = (op for op in function.body.block.ops if isinstance(op, DenseLayer))
    use_count_by_weights, rules = (
        Counter(dense_layer.weights for dense_layer in dense_layers),
        Rules("barracuda"),
    )

    @rules("dense")
    def share_weights(layer: DenseLayer, rewriter: LayerRewriter) -> Replacement:
        x, weights = layer.input, layer.weights
        is_loaded = any(not isinstance(use.operation, DenseLayer) for use in weights.uses)
        if is_loaded and get_byte_size(weights) > _MAX_COPIED_BYTES and is_reshapable(x):
            return _emit_transposed_matmul(layer, rewriter)
        is_copy_too_large = (use_count_by_weights[weights] - 1) * get_byte_size(
            weights
        ) > _MAX_COPIED_BYTES
        return _emit_matmul(layer, rewriter) if is_copy_too_large and is_reshapable(x) else None

    return rules


@RULES("matmul")
def legalize_matmul(layer: MatMulLayer, rewriter: LayerRewriter) -> Replacement:
    """Remove the transpose flag and partial batch broadcasts of `layer`, which MatMul lacks."""
    lhs, rhs = layer.operands
    if are_constants(rhs) and not get_non_unit_slots(get_ranked_shape(rhs)[:W]):
        output_slot, input_slot = (W, C) if layer.transpose_right else (C, W)
        return rewriter.emit(
            "dense", lhs, emit_transpose(rewriter, rhs, {N: output_slot, C: input_slot})
        )
    if layer.transpose_right:
        return rewriter.emit("matmul", lhs, emit_transpose(rewriter, rhs, {W: C, C: W}))
    batch_shape = broadcast_shapes([get_ranked_shape(lhs)[:W], get_ranked_shape(rhs)[:W]])
    if has_uniform_batch(layer) or None in get_ranked_shape(lhs) + get_ranked_shape(rhs):
        return None
    expanded_operands = (
        emit_expand(rewriter, value, batch_shape + get_ranked_shape(value)[W:])
        for value in (lhs, rhs)
    )
    return rewriter.emit("matmul", *expanded_operands)


@RULES("reduce_sum", "reduce_mean", "reduce_max", "reduce_min", "reduce_prod")
def split_reduction(layer: ReduceLayer, rewriter: LayerRewriter) -> Replacement:
    """Split `layer` into one reduction per slot, outermost first, for contiguous reads."""
    x: SSAValue = layer.input
    reduced_slots = [slot for slot in get_non_unit_slots(get_ranked_shape(x)) if slot in layer.axes]
    if len(reduced_slots) == len(layer.axes) == 1:
        return None
    for slot in reduced_slots:
        x = rewriter.emit(layer.kind, x, axes=(slot,))
    return x


@RULES("add", "sub", "mul", "div", "min", "max", "pow")
def collapse_operands_to_4d(layer: BinaryLayer, rewriter: LayerRewriter) -> Replacement:
    """Merge adjacent slots of `layer` that broadcast identically: the fast kernels require 4D."""
    if is_4d(layer.result) or not all(map(is_reshapable, (layer.result, *layer.operands))):
        return None
    result_shape, operand_shapes = (
        get_ranked_shape(layer.result),
        list(map(get_ranked_shape, layer.operands)),
    )
    slot_groups = group_slots_by_broadcast(get_non_unit_slots(result_shape), operand_shapes)
    has_dynamic_operand = any(None in operand_shape for operand_shape in operand_shapes)
    if len(slot_groups) > len(NHWC_SLOTS) or (has_dynamic_operand and None not in result_shape):
        return None
    target_slots = NHWC_SLOTS[len(NHWC_SLOTS) - len(slot_groups) :]

    def emit_4d_reshape(value: SSAValue) -> SSAValue:
        group_sizes = [
            get_element_count(get_slot_sizes(value, tuple(slots))) for slots in slot_groups
        ]
        return emit_reshape(rewriter, value, make_slot_shape(group_sizes, target_slots))

    collapsed_result = rewriter.emit(layer.kind, *map(emit_4d_reshape, layer.operands))
    return rewriter.emit_reshape(collapsed_result, result_shape)


@RULES("where")
def broadcast_where_condition(layer: WhereLayer, rewriter: LayerRewriter) -> Replacement:
    """Broadcast the condition of `layer` to the shape of `true_value` where Barracuda does not.

    Applies if `true_value` and `false_value` have the result's shape, or the condition is 4D and
    `true_value` is not.
    """
    condition, true_value, false_value = layer.operands
    static_slots = [
        slot for slot, size in enumerate(get_ranked_shape(layer.result)) if size not in (1, None)
    ]
    are_values_full_size = all(
        get_ranked_shape(value)[slot] != 1
        for value in (true_value, false_value)
        for slot in static_slots
    )
    if set(get_non_unit_slots(get_ranked_shape(true_value))) <= set(
        get_non_unit_slots(get_ranked_shape(condition))
    ):
        return None
    if not are_values_full_size and (is_4d(true_value) or not is_4d(condition)):
        return None
    false_tensor = rewriter.emit("fill_like", true_value, rewriter.emit_constant(False))
    return rewriter.emit(
        "where", rewriter.emit("or", condition, false_tensor), true_value, false_value
    )


@RULES("fill_like")
def broadcast_computed_fill_value(layer: FillLikeLayer, rewriter: LayerRewriter) -> Replacement:
    if are_constants(layer.fill_value):
        return None
    return _emit_broadcast_like(rewriter, layer.fill_value, layer.input)


def _emit_broadcast_like(rewriter: LayerRewriter, value: SSAValue, reference: SSAValue) -> SSAValue:
    dtype = get_dtype(value)
    zeros = rewriter.emit("fill_like", reference, rewriter.emit_constant(0, dtype))
    return rewriter.emit("or" if dtype.kind == "b" else "add", value, zeros)


@RULES("expand")
def convert_expand_to_broadcast(layer: ExpandLayer, rewriter: LayerRewriter) -> Replacement:
    """Convert `layer` to broadcasts, if each dynamic size is the result of a `size` layer."""
    if not layer.get_dynamic_operand_count():
        return None
    x, result_sizes = layer.input, layer.resolve_dynamic_values(get_ranked_shape(layer.result))
    for slot, size in enumerate(result_sizes):
        if isinstance(size, int):
            if get_ranked_shape(x)[slot] != size:
                zero_vector = rewriter.emit_constant(
                    np.zeros(make_slot_shape([size], (slot,)), bool)
                )
                x = _emit_broadcast_like(rewriter, x, zero_vector)
        elif size_layer := get_defining_layer(size, SizeLayer):
            slice_by_slot = {
                other_slot: slice(0, 1) for other_slot in ALL_SLOTS if other_slot != size_layer.axis
            }
            size_vector = emit_slice(rewriter, size_layer.input, slice_by_slot)
            x = _emit_broadcast_like(
                rewriter, x, rewriter.emit_reshape(size_vector, make_slot_shape([None], (slot,)))
            )
        else:
            return None
    return x


RULES("concat")(drop_empty_inputs)


@RULES("non_max_suppression")
def transpose_suppression_operands(layer: OperatorLayer, rewriter: LayerRewriter) -> Replacement:
    expected_slots = (_BOX_SLOTS, _BOX_SLOTS, *layer.slots[2:-1], (N, C))
    if layer.slots == expected_slots:
        return None
    boxes, scores, *threshold_operands = layer.operands
    transposed_operands = (
        Expression(rewriter, value).move_slots(slots, _BOX_SLOTS).value
        for value, slots in zip((boxes, scores), layer.slots)
    )
    operands = (*transposed_operands, *threshold_operands)
    result_types = [make_tensor_type(np.int64, make_slot_shape([None, 3], (N, C)))]
    selected_indices = rewriter.emit(
        layer.kind,
        *operands,
        types=result_types,
        **(layer.parameter_values | {"slots": expected_slots}),
    )
    return Expression(rewriter, selected_indices).move_slots((N, C), layer.slots[-1]).value
