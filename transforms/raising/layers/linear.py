"""Raising of the matrix products."""

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.linear import DenseLayer, MatMulLayer
from opt_tool.dialects.barracuda.slots import C, N, Slots, W, get_non_unit_slots, get_slot_sizes
from opt_tool.dialects.core.tensors import get_byte_size, get_dtype, get_ranked_shape, is_float
from opt_tool.transforms.raising.context import RaisingContext, register_raising
from opt_tool.transforms.raising.layers.quantization import emit_integer_matmul, emit_weights_view

_MIN_TIED_EMBEDDING_BYTES = 1 << 16


@register_raising(DenseLayer)
def raise_dense(layer: DenseLayer, context: RaisingContext) -> None:
    x, weights = layer.input, layer.weights
    bias_operands = [] if layer.bias is None else [context.get_view(layer.bias, (C,))]
    input_slots = context.select_common_slots([x], [C])
    row_slots = tuple(slot for slot in input_slots if slot != C)
    non_unit_slots = [slot for slot in get_non_unit_slots(get_ranked_shape(x)) if slot != C]
    if input_slots[-1] != C and len(non_unit_slots) < 2:  # e.g. a global pool's result
        row_slots = (non_unit_slots[0] if non_unit_slots else N,)
    slots = (*row_slots, C)
    matmul_result = emit_integer_matmul(layer, slots, context)
    if matmul_result is None and is_float(get_dtype(x)) and len(row_slots) == 1:
        return context.emit_result_op(
            layer,
            "Gemm",
            [context.get_view(x, slots), emit_weights_view(layer, (N, C), context), *bias_operands],
            slots,
            transB=1,
        )
    if matmul_result is None and is_float(get_dtype(x)) and _is_tied_embedding(weights):
        matmul_result = _emit_flattened_gemm(layer, slots, context)
    elif matmul_result is None:
        operands = [context.get_view(x, slots), emit_weights_view(layer, (C, N), context)]
        matmul_result = context.emit("MatMul", operands, get_slot_sizes(layer.result, slots))
    context.bind_value(
        layer.result,
        context.emit("Add", [matmul_result, *bias_operands]) if bias_operands else matmul_result,
        slots,
    )


def _is_tied_embedding(weights: SSAValue) -> bool:
    """Whether `weights` has at least `_MIN_TIED_EMBEDDING_BYTES` bytes and a non-`dense` user.

    A MatMul would require a transposed copy of such weights.
    """
    has_min_size = get_byte_size(weights) >= _MIN_TIED_EMBEDDING_BYTES
    return has_min_size and any(not isinstance(use.operation, DenseLayer) for use in weights.uses)


def _emit_flattened_gemm(layer: DenseLayer, slots: Slots, context: RaisingContext) -> SSAValue:
    x, weights = context.get_view(layer.input, slots), emit_weights_view(layer, (N, C), context)
    output_channel_count, input_channel_count = get_ranked_shape(weights)
    flat_input = context.emit("Flatten", [x], (None, input_channel_count), axis=len(slots) - 1)
    gemm_result = context.emit(
        "Gemm", [flat_input, weights], (None, output_channel_count), transB=1
    )
    leading_dims = context.emit("Shape", [x], (len(slots) - 1,), np.int64, end=-1)
    result_shape = context.emit(
        "Concat", [leading_dims, context.emit_size(layer.weights, N)], (len(slots),), axis=0
    )
    return context.emit(
        "Reshape", [gemm_result, result_shape], get_slot_sizes(layer.result, slots), allowzero=1
    )


@register_raising(MatMulLayer)
def raise_matmul(layer: MatMulLayer, context: RaisingContext) -> None:
    lhs, rhs = layer.lhs, layer.rhs
    batch_slots = tuple(
        slot for slot in context.select_common_slots([lhs, rhs], [W, C]) if slot not in (W, C)
    )
    slots = (*batch_slots, W, C)
    if not batch_slots and layer.transpose_right and is_float(get_dtype(lhs)):
        return context.emit_result_op(
            layer,
            "Gemm",
            [context.get_view(lhs, slots), emit_weights_view(layer, slots, context)],
            slots,
            transB=1,
        )
    rhs_slots = (C, W) if layer.transpose_right else (W, C)
    context.emit_result_op(
        layer,
        "MatMul",
        [
            context.get_view(lhs, slots),
            emit_weights_view(layer, (*batch_slots, *rhs_slots), context),
        ],
        slots,
    )
