"""Matching and building the 2D convolutions that the tuning rules rewrite."""

from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import CastLayer
from opt_tool.dialects.barracuda.slots import C, H, N, W, get_slot_sizes, make_slot_shape
from opt_tool.dialects.barracuda.spatial import ConvLayer, ConvolutionLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import (
    Array,
    get_dtype,
    get_ranked_shape,
    make_tensor_type,
    require_static_dim,
)
from opt_tool.dialects.core.windows import Window
from opt_tool.targets.litert.window_support import extend_axes_to_2d
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, get_defining_layer
from opt_tool.transforms.rewriting.builders import emit_pad, emit_slice, replace_dims
from opt_tool.transforms.rewriting.sizes import emit_dynamic_reshape, emit_sizes


class Conv2D:
    """A float32 convolution with constant weights and explicit pads, viewed as 2D."""

    def __init__(self, layer: ConvolutionLayer, weights: Array):
        self.input = layer.input
        self.bias = [] if layer.bias is None else [layer.bias]
        self.weights = weights.reshape(
            [get_static_size(layer.weights, slot) for slot in (N, H, W, C)]
        )
        window, spatial_rank = layer.window, layer.get_spatial_rank()
        pads = (
            *extend_axes_to_2d(window.pads[:spatial_rank], 0),
            *extend_axes_to_2d(window.pads[spatial_rank:], 0),
        )
        self.window = Window(
            extend_axes_to_2d(window.kernel),
            extend_axes_to_2d(window.strides),
            extend_axes_to_2d(window.dilations),
            pads,
        )


class StaticConv2D(Conv2D):
    """A `Conv2D` with a static height and width."""

    def __init__(self, layer: ConvolutionLayer, weights: Array):
        super().__init__(layer, weights)
        self.input_sizes = [get_static_size(layer.input, slot) for slot in (H, W)]
        self.result_sizes = [get_static_size(layer.result, slot) for slot in (H, W)]


def get_stored_array(value: SSAValue) -> Array | None:
    """Return the array of `value` if it is a constant, or a cast of a float16 constant."""
    cast_layer = get_defining_layer(value, CastLayer)
    return get_constant(
        cast_layer.input if cast_layer and get_dtype(cast_layer.input) == "float16" else value
    )


def match_general_conv(layer: ConvolutionLayer) -> Conv2D | None:
    """Match a float32 `layer` with explicit pads, whose weights may be stored as float16."""
    weights = get_stored_array(layer.weights)
    if weights is None or get_dtype(layer.result) != "float32":
        return None
    if get_ranked_shape(layer.input)[C] is None or layer.get_spatial_rank() > 2:
        return None
    return Conv2D(layer, weights) if layer.auto_pad == "NOTSET" else None


def match_conv(layer: ConvolutionLayer) -> Conv2D | None:
    """Match as `match_general_conv` does, but require float32 weights and no dilation."""
    is_supported = not layer.is_dilated and get_constant(layer.weights) is not None
    return match_general_conv(layer) if is_supported else None


def _make_static_conv(layer: ConvolutionLayer, conv: Conv2D | None) -> StaticConv2D | None:
    input_and_result_sizes = get_ranked_shape(layer.input)[H:] + get_ranked_shape(layer.result)[H:]
    return (
        None
        if conv is None or None in input_and_result_sizes
        else StaticConv2D(layer, conv.weights)
    )


def match_general_static_conv(layer: ConvolutionLayer) -> StaticConv2D | None:
    """Match as `match_general_conv` does, but require a static height and width."""
    return _make_static_conv(layer, match_general_conv(layer))


def match_static_conv(layer: ConvolutionLayer) -> StaticConv2D | None:
    """Match as `match_conv` does, but require a static height and width."""
    return _make_static_conv(layer, match_conv(layer))


def get_static_size(value: SSAValue, slot: int) -> int:
    """Return the size of `value` in `slot`. Requires a static size."""
    return require_static_dim(get_ranked_shape(value)[slot])


def is_ungrouped_spatial_conv(layer: ConvLayer) -> bool:
    """Return whether `layer` has one group and a kernel larger than 1x1."""
    return get_ranked_shape(layer.weights)[H:C] != (1, 1) and layer.groups == 1


def is_finite_array(array: Array) -> bool:
    """Return whether all elements of `array` are finite. NumPy's `isfinite` is slow on float16."""
    if array.dtype == "float16":
        exponent_mask = 0x7C00
        return bool((array.view(np.uint16) & exponent_mask).max(initial=0) < exponent_mask)
    return bool(np.isfinite(array).all())


def has_finite_constants(conv: Conv2D) -> bool:
    """Return whether the weights and the bias of `conv` are finite constants."""
    constant_arrays = [conv.weights, *map(get_stored_array, conv.bias)]
    return all(array is not None and is_finite_array(array) for array in constant_arrays)


def emit_weights(rewriter: LayerRewriter, weights: Array, slots: tuple[int, ...]) -> SSAValue:
    """Emit a constant with the axes of `weights` in `slots`. Float16 is cast to float32."""
    shape = make_slot_shape(weights.shape, slots)
    constant = rewriter.emit_constant(weights.reshape(shape))
    if weights.dtype != "float16":
        return constant
    return rewriter.emit("cast", constant, types=[make_tensor_type("float32", shape)])


def emit_conv2d(
    rewriter: LayerRewriter, x: SSAValue, weights: Array, *bias: SSAValue, **parameters: Any
) -> SSAValue:
    """Emit a 2D convolution with rank-4 `weights`. Negative `pads` crop the input."""
    pads = parameters["pads"]
    for size, leading_pad, trailing_pad in zip(get_slot_sizes(x, (H, W)), pads, pads[2:]):
        # The crop may overlap the opposite padding, so pad before cropping.
        if size is None and leading_pad * trailing_pad < 0:
            x, pads = emit_pad(rewriter, x, (H, W), pads), (0, 0, 0, 0)
            break
    # A dilation has no effect on an axis with one tap, and would prevent XNNPACK's 1x1 kernel.
    dilations = tuple(
        dilation if tap_count > 1 else 1
        for dilation, tap_count in zip(parameters.get("dilations", (1, 1)), weights.shape[1:])
    )
    parameters["dilations"] = dilations if max(dilations) > 1 else ()
    weights_value = emit_weights(rewriter, weights, (N, H, W, C))
    parameters["pads"] = tuple(max(pad_width, 0) for pad_width in pads) if max(pads) > 0 else ()
    return rewriter.emit("conv", emit_crop(rewriter, x, pads), weights_value, *bias, **parameters)


def emit_crop(rewriter: LayerRewriter, x: SSAValue, pads: tuple[int, ...]) -> SSAValue:
    """Crop the height and width of `x` by the negative elements of `pads`."""
    crop_slices = {
        slot: slice(max(-leading_pad, 0), min(trailing_pad, 0) or None)
        for slot, leading_pad, trailing_pad in zip((H, W), pads, pads[2:])
    }
    return emit_slice(rewriter, x, crop_slices)


def emit_concat(rewriter: LayerRewriter, inputs: list[SSAValue], slot: int) -> SSAValue:
    return rewriter.emit("concat", *inputs, axis=slot) if len(inputs) > 1 else inputs[0]


def emit_interleave(rewriter: LayerRewriter, inputs: list[SSAValue], slot: int) -> SSAValue:
    """Interleave the n `inputs` along `slot` (H or W): result[i * n + k] = inputs[k][i]."""
    if len(inputs) == 1:
        return inputs[0]
    sizes = emit_sizes(rewriter, inputs[0])
    concatenated_inputs = rewriter.emit("concat", *inputs, axis=slot + 1)
    return emit_dynamic_reshape(
        rewriter, concatenated_inputs, replace_dims(sizes, {slot: sizes[slot] * len(inputs)})
    )
