"""Emitters of matrix products."""

from typing import Any

from opt_tool.dialects.barracuda.linear import DenseLayer, MatMulLayer
from opt_tool.dialects.barracuda.slots import C, N, W, get_slot_sizes
from opt_tool.targets.litert.emitters.activations import get_activation_options
from opt_tool.targets.litert.emitters.convolution import emit_bias
from opt_tool.targets.litert.emitters.encoder import Encoder, register_emitter
from opt_tool.targets.litert.emitters.quantization import get_weights_view
from opt_tool.targets.litert.gpu_ranks import MATRIX_RANK, are_weights_computed, extend_rank
from opt_tool.targets.litert.graph import Tensor
from opt_tool.targets.litert.limits import MAX_COMMON_RANK


@register_emitter("dense")
def emit_dense(layer: DenseLayer, encoder: Encoder) -> Tensor:
    slots = encoder.choose_slots([layer.input], C)
    x = encoder.get_slot_view(layer.input, slots, MATRIX_RANK)
    weights = get_weights_view(layer, (N, C), encoder)
    has_bias = layer.bias is not None or encoder.reads_stored_types
    bias = emit_bias(layer, x, weights, encoder) if has_bias else None
    result_shape = extend_rank(get_slot_sizes(layer.result, slots), MATRIX_RANK)
    options: dict[str, Any] = {"keepNumDims": len(result_shape) != 2}
    if is_dynamic_range := weights.dtype != x.dtype:
        options["asymmetricQuantizeInputs"] = True
    activation_options = get_activation_options(layer)
    if bias and are_weights_computed(
        encoder.get_stored_constant(layer.weights), encoder.reads_stored_types or is_dynamic_range
    ):
        # The GPU accelerator would ignore a fused bias.
        matrix_product = encoder.emit(
            "FULLY_CONNECTED", [x, weights, None], result_shape, **options
        )
        return encoder.emit("ADD", [matrix_product, bias], **activation_options)
    return encoder.emit(
        "FULLY_CONNECTED", [x, weights, bias], result_shape, **options, **activation_options
    )


@register_emitter("matmul")
def emit_matmul(layer: MatMulLayer, encoder: Encoder) -> Tensor:
    slots = encoder.choose_slots(layer.operands, W, C, max_rank=MAX_COMMON_RANK)
    lhs, rhs = encoder.get_slot_view(layer.lhs, slots), get_weights_view(layer, slots, encoder)
    return encoder.emit(
        "BATCH_MATMUL",
        [lhs, rhs],
        get_slot_sizes(layer.result, slots),
        adjY=layer.transpose_right,
        asymmetricQuantizeInputs=rhs.dtype != lhs.dtype,
    )
