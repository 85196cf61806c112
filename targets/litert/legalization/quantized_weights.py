"""Rewriting quantized weights into the forms that LiteRT's kernels read."""

from functools import lru_cache

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import CastLayer, DequantizeLayer
from opt_tool.dialects.barracuda.indexing import GatherLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.linear import DenseLayer, MatMulLayer
from opt_tool.dialects.barracuda.reshaping import ReshapeLayer
from opt_tool.dialects.barracuda.slots import RANK, C, N, get_non_unit_slots, make_slot_shape
from opt_tool.dialects.barracuda.spatial import ConvLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import (
    ELEMENT_TYPE_BY_CODE,
    Array,
    get_dtype,
    get_ranked_shape,
    get_static_shape,
    make_tensor_type,
)
from opt_tool.dialects.core.traits import ReadsShapeOnly, has_trait
from opt_tool.targets.litert.int8_selection import get_user_quantization
from opt_tool.targets.litert.weight_kernels import (
    MAX_INT8_WEIGHT,
    has_dynamic_range_kernel,
    has_lookup_kernel,
    reads_quantized_weights,
    round_to_float16,
)
from opt_tool.transforms.analysis.quantization import (
    QuantizedConstant,
    find_source,
    get_dynamic_quantizer,
    get_quantized_constant,
    is_data_movement_or_pad,
    is_integer_only,
)
from opt_tool.transforms.decomposition.integer_matmul import emit_dynamic_rounding
from opt_tool.transforms.decomposition.quantization import emit_rescaling
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, get_defining_layer
from opt_tool.transforms.rewriting.builders import clone_layer_with, emit_activation, emit_gather
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import require_match, require_value

CONSTANT_RULES, KERNEL_RULES, ROUNDING_RULES = (Rules("barracuda") for _ in range(3))

_INT4_ELEMENT_TYPE_CODE = 22
_SMALL_WEIGHT_COUNT = 4096
"""The maximum element count of weights that may be stored in a larger form, such as float32."""
_MAX_REPEATED_FRACTION = 1 / 4
_MIN_WEIGHTS_PER_CHANNEL = 256
"""The weight count per input channel below which repeating channels is slower than float32."""
_MAX_SCALE_ERROR = 2.0**-10  # relative to the largest scale of an output channel
_UNIT_SHAPE = (1,) * RANK


def _emit_weights(rewriter: LayerRewriter, weights: QuantizedConstant) -> SSAValue:
    operand_arrays = weights[:2] if weights.is_symmetric else weights[:3]
    return rewriter.emit(
        "dequantize",
        *map(rewriter.emit_constant, operand_arrays),
        types=[make_tensor_type("float32", weights.array.shape)],
        block_size=weights.block_size,
    )


def _make_symmetric_constant(array: Array, scale: Array, block_size: int = 0) -> QuantizedConstant:
    return QuantizedConstant(array, scale, np.zeros(_UNIT_SHAPE, array.dtype), block_size)


def _emit_unscaled_weights(rewriter: LayerRewriter, array: Array) -> SSAValue:
    """Emit the integer `array` and a `dequantize` to float32 with a scale of 1."""
    return _emit_weights(
        rewriter, _make_symmetric_constant(array, np.ones(_UNIT_SHAPE, np.float32))
    )


def _is_unscaled(weights: QuantizedConstant) -> bool:
    return weights.is_symmetric and not weights.block_size and bool((weights.scale == 1).all())


def _get_float32_weights(value: SSAValue) -> QuantizedConstant | None:
    weights = get_quantized_constant(value)
    is_float32 = weights is not None and weights.scale.dtype == get_dtype(value) == "float32"
    return weights if is_float32 else None


# Constants


@CONSTANT_RULES("dequantize")
def promote_scale(layer: DequantizeLayer, rewriter: LayerRewriter) -> Replacement:
    """Fold the cast that promotes a float16 scale."""
    cast = get_defining_layer(layer.scale, CastLayer)
    if cast is None or (array := get_constant(cast.input)) is None:
        return None
    scale = rewriter.emit_constant(array.astype(get_dtype(cast.result)))
    return rewriter.emit_copy(layer, layer.input, scale, *layer.operands[2:]).result


@CONSTANT_RULES("dequantize")
def convert_weights_to_signed(layer: DequantizeLayer, rewriter: LayerRewriter) -> Replacement:
    """Subtract 128 from uint8 weights, or 8 from uint4 weights, and from their zero point."""
    weights = _get_float32_weights(layer.result)
    if weights is None or weights.array.dtype.name not in ("uint8", "uint4"):
        return None
    dtype = np.dtype(weights.array.dtype.name.removeprefix("u"))
    sign_bit = 0x80 if dtype == np.int8 else 0x8
    array, zero_point = (
        (unsigned_array.view(np.uint8) ^ sign_bit).view(dtype)
        for unsigned_array in (weights.array, weights.zero_point)
    )
    return _emit_weights(rewriter, weights._replace(array=array, zero_point=zero_point))


@CONSTANT_RULES("reshape")
def fold_reshape_into_weights(layer: ReshapeLayer, rewriter: LayerRewriter) -> Replacement:
    """Fold a reshape that only moves unit slots. The result shares the buffer of the input."""
    weights, shape = _get_float32_weights(layer.input), get_static_shape(layer.result)
    if weights is None or shape is None:
        return None
    input_slots, result_slots = get_non_unit_slots(weights.array.shape), get_non_unit_slots(shape)
    require_match(
        weights.array.squeeze().shape == tuple(shape[slot] for slot in result_slots)
        and (shape[C] == weights.array.shape[C] or not weights.block_size),
        f"the reshape from {weights.array.shape} to {shape} splits, merges or moves "
        "an axis of the quantization parameters",
    )
    array, scale, zero_point = (
        operand.reshape(
            make_slot_shape([operand.shape[slot] for slot in input_slots], result_slots)
        )
        for operand in weights[:3]
    )
    return _emit_weights(rewriter, QuantizedConstant(array, scale, zero_point, weights.block_size))


# Kernels


@KERNEL_RULES("dense", "conv", "matmul")
def enable_input_quantization(
    layer: DenseLayer | ConvLayer | MatMulLayer, rewriter: LayerRewriter
) -> Replacement:
    """Set `quantize_input` on a layer whose input the model quantizes dynamically."""
    if layer.quantize_input or not get_dynamic_quantizer(find_source(layer.input)):
        return None
    return clone_layer_with(rewriter, layer, *layer.operands, quantize_input=True)


@KERNEL_RULES("dense", "conv")
def make_weights_symmetric(layer: DenseLayer | ConvLayer, rewriter: LayerRewriter) -> Replacement:
    """Subtract the zero point from int8 weights, which must then lie in [-127, 127].

    An input channel with a weight outside that range is repeated, and the weight is split across
    the copies.
    """
    weights = _get_float32_weights(layer.weights)
    if weights is None or weights.array.dtype != "int8" or weights.block_size:
        return None
    is_statically_quantized = get_user_quantization(layer) and get_defining_layer(
        find_source(layer.input), DequantizeLayer
    )
    if not (is_statically_quantized or layer.quantize_input) or not set(
        weights.parameter_slots
    ) <= {N}:
        return None
    if weights.is_symmetric and weights.array.min(initial=0) >= -MAX_INT8_WEIGHT:
        return None
    array, repeated_channels = _split_large_weights(
        weights.array.astype(np.int16) - weights.zero_point
    )
    symmetric_weights, x = _make_symmetric_constant(array, weights.scale), layer.input
    require_match(
        is_statically_quantized or has_dynamic_range_kernel(layer, symmetric_weights),
        f"the {layer.kind} layer has no integer kernel",
    )
    if repeated_channels.size:
        channel_count = weights.array.shape[C]
        group_count = layer.groups if isinstance(layer, ConvLayer) else 1
        is_within_repetition_limit = group_count == 1 and (
            repeated_channels.size <= channel_count * _MAX_REPEATED_FRACTION
            or weights.array.size <= _SMALL_WEIGHT_COUNT
        )
        require_match(
            is_within_repetition_limit or is_integer_only(rewriter.function),
            f"{repeated_channels.size} input channels would be repeated for weights "
            f"outside [-127, 127], with groups={group_count} and {channel_count} channels",
        )
        require_match(
            is_statically_quantized
            or isinstance(layer, DenseLayer)
            or weights.array.size >= channel_count * _MIN_WEIGHTS_PER_CHANNEL,
            f"the float kernel is faster below {_MIN_WEIGHTS_PER_CHANNEL} weights per channel",
        )
        if group_count == 1:
            x = rewriter.emit("concat", x, emit_gather(rewriter, x, C, repeated_channels), axis=C)
        else:
            channel_indices = np.concatenate([np.arange(channel_count), repeated_channels])
            x = emit_gather(
                rewriter,
                x,
                C,
                np.add.outer(np.arange(group_count) * channel_count, channel_indices).ravel(),
            )
    return clone_layer_with(
        rewriter, layer, x, _emit_weights(rewriter, symmetric_weights), *layer.operands[2:]
    )


def _split_large_weights(weights: Array) -> tuple[Array, Array]:
    """Split `weights` into int8 terms in [-127, 127].

    Returns the terms concatenated along C, and the indices of the repeated input channels.
    """
    channel_indices = np.arange(weights.shape[C])
    weight_terms, term_channels = [], []
    while channel_indices.size:
        clipped_weights = np.clip(weights, -MAX_INT8_WEIGHT, MAX_INT8_WEIGHT)
        weight_terms.append(clipped_weights.astype(np.int8))
        term_channels.append(channel_indices)
        has_remainder = (weights != clipped_weights).any(axis=tuple(range(C)))
        weights, channel_indices = (
            weights[..., has_remainder] - clipped_weights[..., has_remainder],
            channel_indices[has_remainder],
        )
    return np.concatenate(weight_terms, C), np.concatenate(term_channels)[term_channels[0].size :]


@KERNEL_RULES("dense")
def make_blocks_symmetric(layer: DenseLayer, rewriter: LayerRewriter) -> Replacement:
    """Convert int4 blocks to positive float16 scales and zero point 0, as the kernel requires.

    A negative scale is negated, and its block is complemented (each weight q becomes -1 - q). The
    zero points become a second dense layer, whose input is the sum of each input block.
    """
    weights = _get_float32_weights(layer.weights)
    if weights is None or weights.array.dtype.name != "int4" or not weights.block_size:
        return None
    if not layer.quantize_input or reads_quantized_weights(layer):
        return None
    shape, block_size = weights.array.shape, weights.block_size
    scale_shape = (*shape[:C], shape[C] // block_size)
    scale = np.broadcast_to(weights.scale, scale_shape)
    rounded_scale = round_to_float16(abs(scale)).astype(np.float32)
    require_match(
        (
            abs(rounded_scale - abs(scale)) <= _MAX_SCALE_ERROR * abs(scale).max(C, keepdims=True)
        ).all(),
        "a weight scale is outside the range of float16",
    )

    def complement_blocks(blocks: Array) -> Array:
        """Complement the `blocks` with a negative scale, and zero the `blocks` with scale 0."""
        complemented_blocks = blocks.astype(np.int8) ^ -(scale < 0).astype(np.int8)[..., None]
        masked_blocks: Array = complemented_blocks * (rounded_scale > 0)[..., None]
        return masked_blocks

    complemented_weights = complement_blocks(
        weights.array.reshape(*scale_shape, block_size)
    ).reshape(shape)
    zero_point_offsets = round_to_float16(
        -rounded_scale * complement_blocks(weights.zero_point[..., None])[..., 0]
    )
    symmetric_weights = _make_symmetric_constant(
        complemented_weights.astype(weights.array.dtype),
        np.where(rounded_scale > 0, rounded_scale, 1),
        block_size,
    )
    require_match(
        has_dynamic_range_kernel(layer, symmetric_weights)
        and np.isfinite(zero_point_offsets).all(),
        "the layer has no blockwise kernel, or a zero point offset overflows float16",
    )
    operands = (layer.input, _emit_weights(rewriter, symmetric_weights), *layer.operands[2:])
    if not zero_point_offsets.any():
        return clone_layer_with(rewriter, layer, *operands)
    block_sum_weights = _emit_unscaled_weights(
        rewriter, _make_block_sum_weights(scale_shape[C], block_size)
    )
    block_sums = rewriter.emit("dense", layer.input, block_sum_weights, quantize_input=True)
    offset_weights = rewriter.emit(
        "cast",
        rewriter.emit_constant(zero_point_offsets),
        types=[make_tensor_type("float32", scale_shape)],
    )
    symmetric_product = clone_layer_with(rewriter, layer, *operands, activation="none")
    corrected_product = rewriter.emit(
        "add", symmetric_product, rewriter.emit("dense", block_sums, offset_weights)
    )
    return emit_activation(rewriter, layer, corrected_product)


@lru_cache(maxsize=8)
def _make_block_sum_weights(block_count: int, block_size: int) -> Array:
    """Return weights that sum each block.

    The result is cached so that layers share one buffer. It is int4 if `block_count` is at least 4,
    as the int4 kernel requires.
    """
    sum_weights = np.repeat(np.eye(block_count, dtype=np.int8), block_size, axis=1)
    sum_weights = (
        sum_weights.astype(ELEMENT_TYPE_BY_CODE[_INT4_ELEMENT_TYPE_CODE].dtype)
        if block_count >= 4
        else sum_weights
    )
    return sum_weights.reshape(make_slot_shape(sum_weights.shape, (N, C)))


@KERNEL_RULES("gather")
def gather_before_dequantize(layer: GatherLayer, rewriter: LayerRewriter) -> Replacement:
    """Gather the quantized rows and their parameters, if no lookup kernel supports the table."""
    quantized_table, dequantize_layer = _get_float32_weights(layer.input), layer.input.owner
    if quantized_table is None or reads_quantized_weights(layer) or _is_unscaled(quantized_table):
        return None
    assert isinstance(dequantize_layer, DequantizeLayer)
    require_match(
        quantized_table.array.dtype.name == "int4"
        or (quantized_table.array.dtype == "int8" and quantized_table.parameter_slots),
        "GATHER reads an int8 table with a single scale directly",
    )
    require_match(
        layer.axis != C or not quantized_table.block_size, "axis=C is quantized blockwise"
    )

    def gather_rows(value: SSAValue) -> SSAValue:
        is_broadcast = get_ranked_shape(value)[layer.axis] == 1
        return value if is_broadcast else clone_layer_with(rewriter, layer, value, layer.indices)

    unit_scales = np.ones(
        make_slot_shape([quantized_table.array.shape[layer.axis]], (layer.axis,)), np.float32
    )
    unscaled_table = _make_symmetric_constant(quantized_table.array, unit_scales)
    uses_lookup_kernel = quantized_table.array.dtype.name == "int4" and has_lookup_kernel(
        layer, unscaled_table
    )
    float_table = (
        _emit_weights(rewriter, unscaled_table)
        if uses_lookup_kernel
        else _emit_unscaled_weights(rewriter, quantized_table.array)
    )
    gathered_integers = clone_layer_with(rewriter, layer, float_table, layer.indices)
    scale_table, float16_scales = dequantize_layer.scale, round_to_float16(quantized_table.scale)
    if quantized_table.block_size and np.array_equal(float16_scales, quantized_table.scale):
        scale_table = rewriter.emit(
            "cast", rewriter.emit_constant(float16_scales), types=[scale_table.type]
        )
    scale = gather_rows(scale_table)
    zero_point = None
    if not quantized_table.is_symmetric:
        zero_point = gather_rows(
            _emit_unscaled_weights(rewriter, quantized_table.zero_point.astype(np.int8))
        )
    return emit_rescaling(
        rewriter, gathered_integers, scale, zero_point, quantized_table.block_size
    )


@ROUNDING_RULES("dequantize")
def remove_dynamic_rounding(layer: DequantizeLayer, rewriter: LayerRewriter) -> Replacement:
    """Remove dynamic quantization if every user has a kernel that quantizes its input itself."""
    quantizer = require_value(
        get_dynamic_quantizer(layer.result), "the input is not quantized dynamically"
    )
    worklist, visited_layers = [layer.result], set[Layer]()
    while worklist:
        for use in worklist.pop().uses:
            user = use.operation
            if (
                isinstance(user, Layer)
                and is_data_movement_or_pad(user)
                and not reads_quantized_weights(user)
            ):
                worklist += () if user in visited_layers else user.results
                visited_layers.add(user)
            else:
                require_match(
                    has_trait(user, ReadsShapeOnly)
                    or (use.index == 0 and reads_quantized_weights(user)),
                    f"the user {user.name} has no dynamic-range kernel",
                )
    return quantizer.input


@ROUNDING_RULES("dequantize")
def decompose_dynamic_rounding(layer: DequantizeLayer, rewriter: LayerRewriter) -> Replacement:
    """Compute dynamic quantization in float32, since XNNPACK has no casts to and from uint8."""
    quantizer = get_dynamic_quantizer(layer.result)
    return emit_dynamic_rounding(rewriter, quantizer.input) if quantizer else None


def rescale_weights_at_run_time(layer: DequantizeLayer, rewriter: LayerRewriter) -> Replacement:
    """Store weights as integers, and apply their scale and zero point at run time.

    Applies to more than `_SMALL_WEIGHT_COUNT` weights whose scale and zero point a LiteRT tensor
    cannot store.
    """
    weights = _get_float32_weights(layer.result)
    if weights is None or weights.array.dtype.name not in ("int8", "int4"):
        return None
    require_match(
        weights.array.size > _SMALL_WEIGHT_COUNT,
        f"the weight count ({weights.array.size}) does not exceed {_SMALL_WEIGHT_COUNT}",
    )
    require_match(
        all(
            isinstance(user, DenseLayer | MatMulLayer | GatherLayer)
            or (isinstance(user, ConvLayer) and user.get_spatial_rank() <= 2)
            for user in (use.operation for use in layer.result.uses)
        ),
        "a user may require constant weights",
    )
    unscaled_weights = _emit_unscaled_weights(rewriter, weights.array)
    return emit_rescaling(
        rewriter, unscaled_weights, layer.scale, layer.zero_point, weights.block_size
    )
