"""Moving dense layers and 1x1 convolutions across a resampling, to reduce their pixel count."""

from typing import NamedTuple

import numpy as np
from xdsl.ir import Operation, SSAValue

from opt_tool.dialects.barracuda.layer import ActivatedLayer, Layer, get_element_count
from opt_tool.dialects.barracuda.linear import DenseLayer
from opt_tool.dialects.barracuda.slicing import ConcatLayer
from opt_tool.dialects.barracuda.slots import C, N, make_slot_shape
from opt_tool.dialects.barracuda.spatial import AvgPoolLayer, ConvLayer, ResizeLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.dims import SYMBOL_SIZE_ESTIMATE
from opt_tool.dialects.core.tensors import Array, get_ranked_shape
from opt_tool.targets.litert.xnnpack.cost_model import (
    MIN_SPEEDUP,
    get_elementwise_cost,
    get_gemm_cost,
)
from opt_tool.targets.litert.xnnpack.kernel_selection import is_pointwise_layer
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, get_defining_layer
from opt_tool.transforms.rewriting.builders import clone_layer_with, emit_activation, emit_chain
from opt_tool.transforms.rewriting.driver import Replacement, Rules

RULES = Rules("barracuda")

_NOMINAL_RESIZE_SCALE = 2
"""The scale assumed for a resize to computed sizes, which usually match a skip connection."""


class _AffineMap(NamedTuple):
    """`matrix @ channels + bias` at every pixel, before any activation."""

    matrix: Array
    bias: Array

    def emit_dense(
        self, x: SSAValue, rewriter: LayerRewriter, activation: str = "none"
    ) -> SSAValue:
        weights = rewriter.emit_constant(
            self.matrix.reshape(make_slot_shape(self.matrix.shape, (N, C)))
        )
        bias = [rewriter.emit_constant(self.bias)] if self.bias.any() else []
        return rewriter.emit("dense", x, weights, *bias, activation=activation)


def _match_affine_map(op: Operation) -> _AffineMap | None:
    if not isinstance(op, ConvLayer | DenseLayer) or not is_pointwise_layer(op):
        return None
    weights = get_constant(op.weights)
    if weights is None or weights.dtype != "float32":
        return None
    matrix = weights.reshape(weights.shape[N], weights.shape[C])
    bias = np.zeros(len(matrix), np.float32) if op.bias is None else get_constant(op.bias)
    return None if bias is None else _AffineMap(matrix, bias.ravel())


def _match_producer_map(layer: Layer) -> tuple[_AffineMap, SSAValue] | None:
    """Return the affine map that produces the input of `layer`, and that map's input.

    Requires a producer with one use and no activation.
    """
    producer = get_defining_layer(layer.input, ActivatedLayer)
    if producer is None or producer.activation != "none" or not producer.result.has_one_use():
        return None
    affine_map = _match_affine_map(producer)
    return None if affine_map is None else (affine_map, producer.input)


def _count_static_pixels(value: SSAValue) -> int:
    """Return the pixel count per image of `value`, or 0 if the count is dynamic."""
    return get_element_count(get_ranked_shape(value)[N + 1 : C]) or 0


def _count_static_channels(value: SSAValue) -> int:
    """Return the channel count of `value`, or 0 if the count is dynamic."""
    channel_count = get_ranked_shape(value)[C]
    return 0 if channel_count is None else channel_count


def _estimate_pixel_counts(resize_layer: ResizeLayer) -> tuple[int, int]:
    """Return the pixel counts of the input and of the result, at nominal dynamic sizes."""
    input_pixel_count = result_pixel_count = 1
    for axis, slot in enumerate(resize_layer.spatial_slots):
        input_size, result_size = (
            get_ranked_shape(x)[slot] for x in (resize_layer.input, resize_layer.result)
        )
        input_size = SYMBOL_SIZE_ESTIMATE if input_size is None else input_size
        if result_size is None:
            result_size = int(
                input_size
                * (resize_layer.scales[axis] if resize_layer.scales else _NOMINAL_RESIZE_SCALE)
            )
        input_pixel_count, result_pixel_count = (
            input_pixel_count * input_size,
            result_pixel_count * result_size,
        )
    return input_pixel_count, result_pixel_count


def _match_profitable_upsampling(value: SSAValue, output_channel_count: int) -> ResizeLayer | None:
    resize_layer, input_channel_count = (
        get_defining_layer(value, ResizeLayer),
        _count_static_channels(value),
    )
    if resize_layer is None or not value.has_one_use():
        return None
    input_pixel_count, result_pixel_count = _estimate_pixel_counts(resize_layer)
    pixel_cost = input_channel_count * get_gemm_cost(output_channel_count)
    current_cost = result_pixel_count * pixel_cost + get_elementwise_cost(
        result_pixel_count * input_channel_count
    )
    hoisted_cost = input_pixel_count * pixel_cost + 3 * get_elementwise_cost(
        result_pixel_count * output_channel_count
    )
    return resize_layer if current_cost > MIN_SPEEDUP * hoisted_cost else None


@RULES("conv", "dense")
def hoist_above_upsampling(layer: ActivatedLayer, rewriter: LayerRewriter) -> Replacement:
    """Move a 1x1 `layer` before a resize.

    The two layers commute: `layer` mixes only channels, and the resize only pixels.
    """
    x = layer.input
    concat_layer = get_defining_layer(x, ConcatLayer)
    input_values = (
        concat_layer.inputs if concat_layer and concat_layer.axis == C and x.has_one_use() else [x]
    )
    channel_counts = [_count_static_channels(value) for value in input_values]
    resize_layers = [
        _match_profitable_upsampling(value, _count_static_channels(layer.result))
        for value in input_values
    ]
    if (
        not any(resize_layers)
        or not all(channel_counts)
        or (affine_map := _match_affine_map(layer)) is None
    ):
        return None
    input_index_by_channel, partial_results = (
        np.arange(len(input_values)).repeat(channel_counts),
        list[SSAValue](),
    )

    def emit_partial_map(input_indices: list[int], map_input: SSAValue) -> SSAValue:
        bias = np.zeros_like(affine_map.bias) if partial_results else affine_map.bias
        matrix = affine_map.matrix[:, np.isin(input_index_by_channel, input_indices)]
        return _AffineMap(matrix, bias).emit_dense(map_input, rewriter)

    for index, resize_layer in enumerate(resize_layers):
        if resize_layer is not None:
            partial_result = emit_partial_map([index], resize_layer.input)
            partial_results.append(
                clone_layer_with(
                    rewriter, resize_layer, partial_result, *resize_layer.dynamic_values
                )
            )
    if unresized_indices := [
        index for index, resize_layer in enumerate(resize_layers) if resize_layer is None
    ]:
        first_input, *remaining_inputs = (input_values[index] for index in unresized_indices)
        unresized_input = (
            rewriter.emit("concat", first_input, *remaining_inputs, axis=C)
            if remaining_inputs
            else first_input
        )
        partial_results.append(emit_partial_map(unresized_indices, unresized_input))
    return emit_activation(rewriter, layer, emit_chain(rewriter, "add", partial_results))


@RULES("dense")
def compose_dense_layers(layer: DenseLayer, rewriter: LayerRewriter) -> Replacement:
    """Compose `layer` with its affine producer, if the composition has fewer weights."""
    producer_match = _match_producer_map(layer)
    if producer_match is None or (consumer_map := _match_affine_map(layer)) is None:
        return None
    producer_map, x = producer_match
    if (
        len(consumer_map.matrix) * producer_map.matrix.shape[1]
        >= producer_map.matrix.size + consumer_map.matrix.size
    ):
        return None
    with np.errstate(all="ignore"):
        composed_map = _AffineMap(
            consumer_map.matrix @ producer_map.matrix,
            consumer_map.matrix @ producer_map.bias + consumer_map.bias,
        )
    if not all(np.isfinite(array).all() for array in composed_map):
        return None
    return composed_map.emit_dense(x, rewriter, layer.activation)


@RULES("avg_pool", "global_avg_pool")
def sink_below_average_pool(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    """Move the affine producer of `layer` after `layer`. Requires that no padding is averaged."""
    producer_match = _match_producer_map(layer)
    input_pixel_count, result_pixel_count = map(_count_static_pixels, (layer.input, layer.result))
    if producer_match is None or not 0 < 2 * result_pixel_count <= input_pixel_count:
        return None
    is_padding_counted = isinstance(layer, AvgPoolLayer) and layer.count_include_pad
    if is_padding_counted and not layer.parameter_values.keys().isdisjoint(("pads", "auto_pad")):
        return None
    affine_map, x = producer_match
    return affine_map.emit_dense(clone_layer_with(rewriter, layer, x), rewriter)
