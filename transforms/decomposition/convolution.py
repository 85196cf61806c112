"""Decompositions of convolutions into ungrouped, undilated, non-transposed 2D convolutions."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.layer import get_element_count
from opt_tool.dialects.barracuda.linear import DenseLayer
from opt_tool.dialects.barracuda.slots import C, D, H, N, W, make_slot_shape
from opt_tool.dialects.barracuda.spatial import (
    ConvLayer,
    ConvolutionLayer,
    ConvTransposeLayer,
    PoolLayer,
    WindowLayer,
)
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_ranked_shape, require_static_shape
from opt_tool.dialects.core.windows import Window
from opt_tool.transforms.decomposition.limits import require_unroll_count
from opt_tool.transforms.decomposition.registry import register_decomposition
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import (
    clone_layer_with,
    emit_activation,
    emit_chain,
    emit_gather,
    emit_pad,
    emit_reshape,
    emit_slice,
    emit_transpose,
    replace_dims,
)
from opt_tool.transforms.rewriting.driver import Replacement
from opt_tool.transforms.rewriting.sizes import (
    Size,
    collapse_sizes_to_3d,
    emit_dynamic_reshape,
    emit_size,
    emit_sizes,
    multiply_sizes,
)

_POOL_KINDS = ("max_pool", "avg_pool", "lp_pool")


def _get_bias_operands(layer: ConvolutionLayer) -> list[SSAValue]:
    return [] if layer.bias is None else [layer.bias]


def merge_depth_into_batch(rewriter: LayerRewriter, x: SSAValue) -> SSAValue:
    """Reshape `x` so that D is merged into N."""
    sizes = emit_sizes(rewriter, x)
    size_overrides = {N: multiply_sizes((sizes[N], sizes[D])), D: 1}
    return emit_dynamic_reshape(rewriter, x, replace_dims(sizes, size_overrides))


def merge_height_into_width(
    rewriter: LayerRewriter, x: SSAValue, sizes: Sequence[Size]
) -> SSAValue:
    """Reshape `x` to `sizes` with H merged into W, and D moved to H."""
    size_overrides = {D: 1, H: sizes[D], W: multiply_sizes((sizes[H], sizes[W]))}
    return emit_dynamic_reshape(rewriter, x, replace_dims(sizes, size_overrides))


def _get_tap_slice(window: Window, axis: int, tap_index: int, step: int = 1) -> slice:
    """Return the slice of a padded input that kernel tap `tap_index` reads along `axis`."""
    dilation, remaining_tap_count = window.dilations[axis], window.kernel[axis] - 1 - tap_index
    return slice(tap_index * dilation, -remaining_tap_count * dilation or None, step)


def emit_tap_slices(rewriter: LayerRewriter, layer: WindowLayer, x: SSAValue) -> Iterator[SSAValue]:
    """Yield the slice of the padded input `x` that each kernel tap reads, in row-major order."""
    window = layer.window
    require_unroll_count(layer, prod(window.kernel), "taps")
    for tap_indices in np.ndindex(window.kernel):
        slices = (
            _get_tap_slice(window, axis, i, window.strides[axis])
            for axis, i in enumerate(tap_indices)
        )
        yield emit_slice(rewriter, x, dict(zip(layer.spatial_slots, slices)))


@register_decomposition("auto_pad", "conv", *_POOL_KINDS)
def decompose_auto_pad(layer: WindowLayer, rewriter: LayerRewriter) -> Replacement:
    """Replace SAME padding with explicit pads. Requires a static size in each strided slot."""
    if layer.auto_pad == "NOTSET":
        return None
    input_shape = get_ranked_shape(layer.input)
    window = layer.window.resolve_auto_pad([input_shape[slot] for slot in layer.spatial_slots])
    if window is None:
        return None
    parameter_overrides = {"ceil_mode": False} if isinstance(layer, PoolLayer) else {}
    return clone_layer_with(
        rewriter, layer, *layer.operands, auto_pad="NOTSET", pads=window.pads, **parameter_overrides
    )


@register_decomposition("window_1d", "conv", "conv_transpose", *_POOL_KINDS)
def decompose_window_1d(layer: WindowLayer, rewriter: LayerRewriter) -> Replacement:
    """Rewrite a 1D window along W as a 2D window with H = 1."""
    if layer.get_spatial_rank() != 1:
        return None
    parameter_overrides = layer.window.select_axes(None, 0).get_parameters()
    if isinstance(layer, PoolLayer):
        parameter_overrides["kernel"] = (1, *layer.kernel)
    if isinstance(layer, ConvTransposeLayer) and layer.output_padding:
        parameter_overrides["output_padding"] = (0, *layer.output_padding)
    return clone_layer_with(rewriter, layer, *layer.operands, **parameter_overrides)


@register_decomposition("conv_pads", "conv")
def decompose_conv_pads(layer: ConvLayer, rewriter: LayerRewriter) -> Replacement:
    """Move explicit padding into a `pad` layer."""
    if not any(layer.pads) or layer.auto_pad != "NOTSET":
        return None
    padded_input = emit_pad(rewriter, layer.input, layer.spatial_slots, layer.pads)
    return clone_layer_with(
        rewriter, layer, padded_input, layer.weights, *_get_bias_operands(layer), pads=()
    )


@register_decomposition("conv_bias", "conv", "conv_transpose", "dense")
def decompose_conv_bias(
    layer: ConvolutionLayer | DenseLayer, rewriter: LayerRewriter
) -> Replacement:
    """Move the bias into an `add` layer."""
    if layer.bias is None:
        return None
    unbiased_output = clone_layer_with(
        rewriter, layer, layer.input, layer.weights, activation="none"
    )
    return emit_activation(rewriter, layer, rewriter.emit("add", unbiased_output, layer.bias))


@register_decomposition("conv_groups", "conv", "conv_transpose")
def decompose_conv_groups(layer: ConvolutionLayer, rewriter: LayerRewriter) -> Replacement:
    """Emit one convolution per group, and concatenate the results."""
    if layer.groups == 1:
        return None
    x, weights, bias_operands = layer.input, layer.weights, _get_bias_operands(layer)
    weight_shape = require_static_shape(weights)
    require_unroll_count(layer, layer.groups, "groups")
    group_input_channel_count, group_output_channel_count = (
        weight_shape[C],
        weight_shape[N] // layer.groups,
    )
    group_outputs = []
    for group_index in range(layer.groups):
        output_slice = slice(
            group_index * group_output_channel_count, (group_index + 1) * group_output_channel_count
        )
        operands = [
            emit_slice(
                rewriter,
                x,
                {
                    C: slice(
                        group_index * group_input_channel_count,
                        (group_index + 1) * group_input_channel_count,
                    )
                },
            ),
            emit_slice(rewriter, weights, {N: output_slice}),
            *(
                emit_slice(rewriter, bias_vector, {C: output_slice})
                for bias_vector in bias_operands
            ),
        ]
        group_outputs.append(clone_layer_with(rewriter, layer, *operands, groups=1))
    return rewriter.emit("concat", *group_outputs, axis=C)


@register_decomposition("depthwise_multiplier", "conv")
def decompose_depthwise_multiplier(layer: ConvLayer, rewriter: LayerRewriter) -> Replacement:
    """Repeat each input channel, so that the depthwise convolution has a depth multiplier of 1."""
    x, weights, bias_operands = layer.input, layer.weights, _get_bias_operands(layer)
    weight_shape = require_static_shape(weights)
    if weight_shape[C] != 1 or layer.groups in (1, weight_shape[N]):
        return None
    repeated_input = emit_gather(
        rewriter, x, C, np.arange(layer.groups).repeat(weight_shape[N] // layer.groups)
    )
    return clone_layer_with(
        rewriter, layer, repeated_input, weights, *bias_operands, groups=weight_shape[N]
    )


@register_decomposition("dilation_zeros", "conv", "conv_transpose")
def decompose_dilation_zeros(layer: ConvolutionLayer, rewriter: LayerRewriter) -> Replacement:
    """Insert zeros between the kernel taps. Requires constant weights that grow at most 4x."""
    x, weights, bias_operands = layer.input, layer.weights, _get_bias_operands(layer)
    window, weight_array = layer.window, get_constant(weights)
    effective_sizes = [window.get_effective_size(axis) for axis in range(layer.get_spatial_rank())]
    if (
        weight_array is None
        or not layer.is_dilated
        or prod(effective_sizes) > 4 * prod(window.kernel)
    ):
        return None
    output_channel_count, input_channel_count = weight_array.shape[N], weight_array.shape[C]
    dilated_weights = np.zeros(
        make_slot_shape(
            [output_channel_count, *effective_sizes, input_channel_count],
            (N, *layer.spatial_slots, C),
        ),
        weight_array.dtype,
    )
    slot_dilations = make_slot_shape(window.dilations, layer.spatial_slots)
    dilated_weights[tuple(slice(None, None, dilation) for dilation in slot_dilations)] = (
        weight_array
    )
    return clone_layer_with(
        rewriter, layer, x, rewriter.emit_constant(dilated_weights), *bias_operands, dilations=()
    )


@register_decomposition("dilation_taps", "conv")
def decompose_dilation_taps(layer: ConvLayer, rewriter: LayerRewriter) -> Replacement:
    """Rewrite a dilated convolution as a sum over its taps, each on a shifted input slice."""
    if not layer.is_dilated or layer.auto_pad != "NOTSET":
        return None
    window, weights, bias_operands = layer.window, layer.weights, _get_bias_operands(layer)
    x = emit_pad(rewriter, layer.input, layer.spatial_slots, window.pads)
    dilated_axes = [
        (axis, slot) for axis, slot in enumerate(layer.spatial_slots) if window.dilations[axis] > 1
    ]

    def emit_term(tap_indices: tuple[int, ...]) -> SSAValue:
        axis_tap_pairs = list(zip(dilated_axes, tap_indices))
        input_slice = emit_slice(
            rewriter,
            x,
            {slot: _get_tap_slice(window, axis, i) for (axis, slot), i in axis_tap_pairs},
        )
        weight_slice = emit_slice(
            rewriter, weights, {slot: slice(i, i + 1) for (_, slot), i in axis_tap_pairs}
        )
        operands = [input_slice, weight_slice, *([] if any(tap_indices) else bias_operands)]
        return clone_layer_with(
            rewriter, layer, *operands, dilations=(), pads=(), activation="none"
        )

    require_unroll_count(layer, prod(window.kernel[axis] for axis, _ in dilated_axes), "taps")
    terms = map(emit_term, product(*(range(window.kernel[axis]) for axis, _ in dilated_axes)))
    return emit_activation(rewriter, layer, emit_chain(rewriter, "add", terms))


@register_decomposition("conv_products", "conv")
def decompose_conv_products(layer: ConvLayer, rewriter: LayerRewriter) -> Replacement:
    """Rewrite an ungrouped `layer` as im2col and `dense`, a depthwise `layer` as a sum of taps."""
    if layer.auto_pad != "NOTSET" or (layer.groups > 1 and not layer.is_depthwise):
        return None
    x, weights, bias_operands = layer.input, layer.weights, _get_bias_operands(layer)
    x = emit_pad(rewriter, x, layer.spatial_slots, layer.window.pads)
    weight_shape = get_ranked_shape(weights)
    weight_matrix = emit_reshape(
        rewriter,
        weights,
        make_slot_shape([weight_shape[N], get_element_count(weight_shape[D:])], (N, C)),
    )
    tap_slices = emit_tap_slices(rewriter, layer, x)
    if layer.groups == 1:
        first_slice, *remaining_slices = tap_slices
        patches = (
            rewriter.emit("concat", first_slice, *remaining_slices, axis=C)
            if remaining_slices
            else first_slice
        )
        return rewriter.emit(
            "dense", patches, weight_matrix, *bias_operands, activation=layer.activation
        )
    tap_weights = emit_transpose(rewriter, weight_matrix, {N: C, C: N})
    terms = [
        rewriter.emit(
            "mul",
            tap_slice,
            emit_slice(rewriter, tap_weights, {N: slice(tap_index, tap_index + 1)}),
        )
        for tap_index, tap_slice in enumerate(tap_slices)
    ]
    return emit_activation(rewriter, layer, emit_chain(rewriter, "add", terms + bias_operands))


@register_decomposition("conv_3d", "conv")
def decompose_conv_3d(layer: ConvLayer, rewriter: LayerRewriter) -> Replacement:
    """Emit one 2D convolution per kernel tap in D, and sum the results."""
    x, weights, bias_operands = layer.input, layer.weights, _get_bias_operands(layer)
    if layer.get_spatial_rank() != 3 or layer.auto_pad != "NOTSET":
        return None
    window, base_output_sizes = (
        layer.window,
        emit_sizes(rewriter, x, {C: require_static_shape(weights)[N]}),
    )

    if window.is_identity(1) and window.is_identity(2):
        operands_2d = (
            merge_height_into_width(rewriter, value, emit_sizes(rewriter, value))
            for value in (x, weights)
        )
        y = clone_layer_with(
            rewriter,
            layer,
            *operands_2d,
            *bias_operands,
            **window.select_axes(0, None).get_parameters(),
        )
        return emit_dynamic_reshape(
            rewriter, y, replace_dims(base_output_sizes, {D: emit_size(rewriter, y, H)})
        )
    x, tap_count = emit_pad(rewriter, x, (D,), window.get_padding(0)), window.kernel[0]

    input_slices = []

    def emit_term(tap_index: int) -> SSAValue:
        input_slices.append(
            emit_slice(rewriter, x, {D: _get_tap_slice(window, 0, tap_index, window.strides[0])})
        )
        input_2d = merge_depth_into_batch(rewriter, input_slices[-1])
        weight_slice = emit_slice(rewriter, weights, {D: slice(tap_index, tap_index + 1)})
        parameter_overrides = window.select_axes(1, 2).get_parameters() | (
            {"activation": "none"} if tap_count > 1 else {}
        )
        return clone_layer_with(
            rewriter,
            layer,
            input_2d,
            weight_slice,
            *([] if tap_index else bias_operands),
            **parameter_overrides,
        )

    require_unroll_count(layer, tap_count, "taps")
    y = emit_chain(rewriter, "add", map(emit_term, range(tap_count)))
    y = emit_activation(rewriter, layer, y) if tap_count > 1 else y
    size_overrides = {N: base_output_sizes[N], D: emit_size(rewriter, input_slices[0], D)}
    return emit_dynamic_reshape(rewriter, y, emit_sizes(rewriter, y, size_overrides))


@register_decomposition("conv_transpose_pads", "conv_transpose")
def decompose_conv_transpose_pads(
    layer: ConvTransposeLayer, rewriter: LayerRewriter
) -> Replacement:
    """Replace the pads of a transposed convolution with a slice of its result."""
    pads, spatial_rank = layer.window.pads, layer.get_spatial_rank()
    if not any(pads) or min(pads) < 0:
        return None
    output_padding = layer.output_padding or (0,) * spatial_rank
    end_crops = [
        trailing_pad - output_pad
        for trailing_pad, output_pad in zip(pads[spatial_rank:], output_padding)
    ]
    remaining_padding = (
        tuple(max(-end_crop, 0) for end_crop in end_crops) if min(end_crops) < 0 else ()
    )
    uncropped_output = clone_layer_with(
        rewriter, layer, *layer.operands, pads=(), output_padding=remaining_padding
    )
    crops = zip(layer.spatial_slots, pads, end_crops)
    return emit_slice(
        rewriter,
        uncropped_output,
        {
            slot: slice(start_crop, -max(end_crop, 0) or None)
            for slot, start_crop, end_crop in crops
        },
    )


@register_decomposition("conv_transpose")
def decompose_conv_transpose(layer: ConvTransposeLayer, rewriter: LayerRewriter) -> Replacement:
    """Insert zeros between the input elements, and convolve with the flipped kernel."""
    x, weights, bias_operands = layer.input, layer.weights, _get_bias_operands(layer)
    window, spatial_rank = layer.window, layer.get_spatial_rank()
    leading_pads, trailing_pads = [], []
    for axis, output_padding in enumerate(layer.output_padding or (0,) * spatial_rank):
        leading_pad, trailing_pad = window.get_padding(axis)
        leading_pads.append(window.get_effective_size(axis) - 1 - leading_pad)
        trailing_pads.append(
            window.get_effective_size(axis) - trailing_pad + output_padding - window.strides[axis]
        )
        x = _emit_zero_insertion(rewriter, x, layer.spatial_slots[axis], window.strides[axis])
    pads = (*leading_pads, *trailing_pads)
    if min(pads) < 0:
        x, pads = emit_pad(rewriter, x, layer.spatial_slots, pads), ()
    flipped_weights = emit_slice(
        rewriter, weights, dict.fromkeys(layer.spatial_slots, slice(None, None, -1))
    )
    shared_parameters = {
        name: getattr(layer, name) for name in ("dilations", "groups", "activation")
    }
    return rewriter.emit(
        "conv",
        x,
        flipped_weights,
        *bias_operands,
        strides=(1,) * spatial_rank,
        pads=pads,
        **shared_parameters,
    )


def _emit_zero_insertion(rewriter: LayerRewriter, x: SSAValue, slot: int, stride: int) -> SSAValue:
    """Insert `stride - 1` zeros after each element of `x` along `slot`."""
    if stride == 1:
        return x
    sizes = emit_sizes(rewriter, x)
    collapsed_input = emit_dynamic_reshape(rewriter, x, collapse_sizes_to_3d(sizes, slot, H))
    padded_input = emit_pad(rewriter, collapsed_input, (W,), (0, stride - 1))
    return emit_dynamic_reshape(
        rewriter, padded_input, replace_dims(sizes, {slot: sizes[slot] * stride})
    )
