"""Emitters of convolutions."""

from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_litert.schema_py_generated import Padding
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.linear import DenseLayer
from opt_tool.dialects.barracuda.slots import C, H, N, W, get_slot_sizes
from opt_tool.dialects.barracuda.spatial import (
    ConvLayer,
    ConvolutionLayer,
    ConvTransposeLayer,
)
from opt_tool.dialects.core.tensors import get_ranked_shape, require_static_dim
from opt_tool.targets.litert.emitters.activations import get_activation_options
from opt_tool.targets.litert.emitters.encoder import NHWC, Encoder, register_emitter
from opt_tool.targets.litert.emitters.quantization import get_weights_view
from opt_tool.targets.litert.emitters.slicing import Bounds, emit_crop, emit_strided_slice
from opt_tool.targets.litert.emitters.spatial import emit_window_input
from opt_tool.targets.litert.gpu_ranks import are_weights_computed
from opt_tool.targets.litert.graph import Quantization, Tensor
from opt_tool.targets.litert.int8_selection import get_int8_quantization
from opt_tool.targets.litert.window_support import (
    extend_axes_to_2d,
    get_transposed_crops,
)


def emit_bias(
    layer: ConvolutionLayer | DenseLayer, x: Tensor, weights: Tensor, encoder: Encoder
) -> Tensor:
    """Emit the bias of `layer`, or a vector of zeros if it has none."""
    if layer.bias is not None:
        return encoder.get_slot_view(layer.bias, (C,))
    output_channel_count = require_static_dim(get_ranked_shape(layer.weights)[N])
    if x.quantization is None or weights.quantization is None:
        return encoder.emit_constant(np.zeros(output_channel_count), x.dtype)
    bias_scales = tuple(x.quantization.scales[0] * scale for scale in weights.quantization.scales)
    quantization = Quantization(bias_scales, (0,) * len(bias_scales))
    return replace(encoder.emit_constant(np.zeros(output_channel_count)), quantization=quantization)


def _emit_depthwise_weights(weights: SSAValue, encoder: Encoder) -> Tensor:
    """Transpose `weights` so that the output channels are last, as DEPTHWISE_CONV_2D requires."""
    permutation, weights_shape = (3, 1, 2, 0), get_slot_sizes(weights, NHWC)
    transposed_shape = tuple(weights_shape[axis] for axis in permutation)
    stored_weights = encoder.get_stored_constant(weights)
    if stored_weights is None or stored_weights.data is None:
        return encoder.emit(
            "TRANSPOSE",
            [encoder.get_slot_view(weights, NHWC), encoder.emit_constant(permutation)],
            transposed_shape,
        )
    quantization = stored_weights.quantization
    if quantization is not None and not quantization.is_per_tensor:
        quantization = quantization._replace(axis=3)
    transposed_array = stored_weights.data.reshape(
        tuple(map(require_static_dim, weights_shape))
    ).transpose(permutation)
    transposed_weights = Tensor(
        stored_weights.dtype, transposed_shape, transposed_array, quantization, stored_weights.name
    )
    return (
        transposed_weights
        if encoder.reads_stored_types or transposed_weights.dtype == "float32"
        else encoder.emit_dequantize(transposed_weights)
    )


def _is_int8_pointwise_conv(layer: ConvLayer, encoder: Encoder) -> bool:
    """Return whether `layer` is int8 and 1x1.

    The GPU accelerator ignores the strides and groups of such a convolution.
    """
    return encoder.reads_stored_types and set(layer.window.kernel) == {1}


def _emit_subsampling(
    layer: ConvLayer, x: Tensor, options: dict[str, Any], encoder: Encoder
) -> Tensor:
    """Subsample `x` with an identity depthwise convolution; XNNPACK does not run STRIDED_SLICE."""
    channel_count = require_static_dim(x.shape[3])
    identity_weights = encoder.emit_constant(np.ones((1, 1, 1, channel_count)), np.int8)
    zero_bias = encoder.emit_constant(np.zeros(channel_count))
    assert x.quantization is not None
    inputs = [
        x,
        replace(identity_weights, quantization=Quantization((1.0,), (0,))),
        replace(zero_bias, quantization=Quantization(x.quantization.scales, (0,))),
    ]
    result_shape = (*get_slot_sizes(layer.result, NHWC)[:3], channel_count)
    options = options | {"fusedActivationFunction": 0, "depthMultiplier": 1}
    return encoder.emit("DEPTHWISE_CONV_2D", inputs, result_shape, **options)


def _needs_conv_per_group(layer: ConvLayer, encoder: Encoder) -> bool:
    """Return whether the GPU accelerator would ignore `layer.groups`.

    Groups are ignored for an int8 1x1 convolution, and for computed weights.
    """
    stored_weights = encoder.get_stored_constant(layer.weights)
    return _is_int8_pointwise_conv(layer, encoder) or are_weights_computed(
        stored_weights, encoder.reads_stored_types
    )


def _slice_output_channels(tensor: Tensor, channel_range: slice, encoder: Encoder) -> Tensor:
    """Slice `tensor` on axis 0, which is also the axis of any per-channel quantization."""
    shape = (channel_range.stop - channel_range.start, *tensor.shape[1:])
    if tensor.data is None:
        return emit_crop(tensor, [channel_range.start] + [0] * (len(shape) - 1), shape, encoder)
    quantization = tensor.quantization
    if quantization is not None and not quantization.is_per_tensor:
        quantization = Quantization(
            quantization.scales[channel_range], quantization.zero_points[channel_range]
        )
    sliced_array = tensor.data.reshape(tensor.static_shape)[channel_range]
    return Tensor(tensor.dtype, shape, sliced_array, quantization, tensor.name)


def _emit_conv_per_group(
    layer: ConvLayer, x: Tensor, options: dict[str, Any], encoder: Encoder
) -> Tensor:
    """Emit one CONV_2D per group. Weights are split before DEQUANTIZE, so XNNPACK packs them."""
    weights_operand, result_shape = layer.weights, get_slot_sizes(layer.result, NHWC)
    has_constant_weights = encoder.get_stored_constant(weights_operand) is not None
    with encoder.use_stored_types(enabled=has_constant_weights):
        weights = encoder.get_slot_view(weights_operand, NHWC)
    bias, quantization = emit_bias(layer, x, weights, encoder), get_int8_quantization(layer)
    input_channels_per_group, output_channels_per_group = (
        require_static_dim(size) // layer.groups for size in (x.shape[3], result_shape[3])
    )
    group_results = []
    for group_index in range(layer.groups):
        channel_range = slice(
            group_index * output_channels_per_group, (group_index + 1) * output_channels_per_group
        )
        group_weights = _slice_output_channels(weights, channel_range, encoder)
        inputs = [
            emit_crop(
                x,
                [0, 0, 0, group_index * input_channels_per_group],
                (*x.shape[:3], input_channels_per_group),
                encoder,
            ),
            encoder.emit_dequantize(group_weights)
            if has_constant_weights and not encoder.reads_stored_types
            else group_weights,
            _slice_output_channels(bias, channel_range, encoder),
        ]
        group_results.append(
            encoder.emit(
                "CONV_2D", inputs, (*result_shape[:3], output_channels_per_group), **options
            )
        )
        group_results[-1].quantization = quantization
    return encoder.emit("CONCATENATION", group_results, result_shape, axis=3)


@register_emitter("conv")
def emit_conv(layer: ConvLayer, encoder: Encoder) -> Tensor:
    x, options = emit_window_input(layer, encoder)
    options["dilationHFactor"], options["dilationWFactor"] = extend_axes_to_2d(
        layer.window.dilations
    )
    result_shape = get_slot_sizes(layer.result, NHWC)
    is_depthwise = layer.groups == x.shape[3] != 1
    if not is_depthwise and _is_int8_pointwise_conv(layer, encoder) and max(layer.strides) > 1:
        x = _emit_subsampling(layer, x, options, encoder)
        options |= {"strideH": 1, "strideW": 1}
    if is_depthwise:
        opcode, weights = "DEPTHWISE_CONV_2D", _emit_depthwise_weights(layer.weights, encoder)
        options["depthMultiplier"] = require_static_dim(result_shape[3]) // layer.groups
    elif layer.groups > 1 and _needs_conv_per_group(layer, encoder):
        return _emit_conv_per_group(layer, x, options, encoder)
    else:
        opcode, weights = "CONV_2D", get_weights_view(layer, NHWC, encoder)
    return encoder.emit(
        opcode, [x, weights, emit_bias(layer, x, weights, encoder)], result_shape, **options
    )


@register_emitter("conv_transpose")
def emit_conv_transpose(layer: ConvTransposeLayer, encoder: Encoder) -> Tensor:
    """Emit the unpadded result of `layer` and crop it, unless SAME padding gives the same crop."""
    x, result_shape = encoder.get_slot_view(layer.input, NHWC), get_slot_sizes(layer.result, NHWC)
    strides, kernel_shape = extend_axes_to_2d(layer.strides), extend_axes_to_2d(layer.window.kernel)
    crops = extend_axes_to_2d(get_transposed_crops(layer), (0, 0))
    is_same_padding = all(
        start + end == kernel_size - stride >= 0 and start == (start + end) // 2
        for (start, end), kernel_size, stride in zip(crops, kernel_shape, strides)
    )
    uncropped_sizes = [encoder.emit_slot_size(layer.input, N)]
    for slot, (_, end), kernel_size, stride in zip((H, W), crops, kernel_shape, strides):
        extra_size = 0 if is_same_padding else kernel_size - stride + max(-end, 0)
        size = encoder.emit_slot_size(layer.input, slot)
        if isinstance(size, int):
            uncropped_sizes.append(size * stride + extra_size)
        else:
            size = encoder.dims.emit_binary_op("MUL", size, stride)
            uncropped_sizes.append(
                encoder.dims.emit_binary_op("ADD", size, extra_size) if extra_size else size
            )
    uncropped_sizes.append(require_static_dim(result_shape[3]))
    weights = encoder.get_slot_view(layer.weights, NHWC)
    is_cropped = not is_same_padding and max(map(max, crops)) > 0
    uncropped_shape = tuple(size if isinstance(size, int) else None for size in uncropped_sizes)
    result = encoder.emit(
        "TRANSPOSE_CONV",
        [
            encoder.emit_int32_vector(uncropped_sizes),
            weights,
            x,
            emit_bias(layer, x, weights, encoder),
        ],
        (result_shape[0], *uncropped_shape[1:]) if is_cropped else result_shape,
        x.dtype,
        padding=Padding.SAME if is_same_padding else Padding.VALID,
        strideH=strides[0],
        strideW=strides[1],
        **get_activation_options(layer),
    )
    if not is_cropped:
        return result
    if None not in result_shape[1:]:
        return emit_crop(result, [0, *(start for start, _ in crops), 0], result_shape, encoder)
    crop_bounds = [Bounds(start, -end if end > 0 else None) for start, end in crops]
    return emit_strided_slice(result, [None, *crop_bounds, None], result_shape, encoder)
