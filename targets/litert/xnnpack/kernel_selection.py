"""Rewriting layers into convolutions for which XNNPACK selects faster microkernels."""

from math import prod

from opt_tool.dialects.barracuda.elementwise import ScaleBiasLayer
from opt_tool.dialects.barracuda.layer import get_element_count
from opt_tool.dialects.barracuda.linear import DenseLayer
from opt_tool.dialects.barracuda.slots import C, H, N, W, get_non_unit_slots, make_slot_shape
from opt_tool.dialects.barracuda.spatial import ConvLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.dims import SYMBOL_SIZE_ESTIMATE
from opt_tool.dialects.core.tensors import get_dtype, get_ranked_shape
from opt_tool.targets.litert.size_estimates import estimate_shape
from opt_tool.targets.litert.xnnpack.conv2d import (
    emit_concat,
    emit_weights,
    get_stored_array,
    is_ungrouped_spatial_conv,
    match_general_conv,
)
from opt_tool.targets.litert.xnnpack.cost_model import (
    TILE_WIDTH,
    get_conv_cost,
    get_full_width_saving,
    get_operator_cost,
)
from opt_tool.transforms.analysis.rounding_sensitivity import is_rounding_sensitive
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import clone_layer_with
from opt_tool.transforms.rewriting.driver import Replacement, Rules

RULES = Rules("barracuda")
SPLITTING_RULES = Rules("barracuda")
FAST_MATH_RULES = Rules("barracuda")

_MIN_FULL_WIDTH_SAVING = 100_000
"""The minimum saved cost per layer, which offsets the compile time of two added reshapes."""
_MIN_PIXEL_COUNT = 12
"""With fewer pixels, loading the weights takes longer than the arithmetic."""
_MIN_DEPTHWISE_CHANNEL_COUNT = 8
_MIN_SPLIT_SPEEDUP = 1.03
_CONCAT_ROW_COST = 150  # the overhead per pixel and input, excluding the element copies


def is_pointwise_layer(layer: ConvLayer | DenseLayer) -> bool:
    """Return whether `layer` is a dense layer, or a 1x1 convolution equal to a dense layer."""
    if isinstance(layer, DenseLayer):
        return True
    return layer.groups == 1 and all(map(layer.window.is_identity, range(layer.get_spatial_rank())))


@RULES("conv", "dense")
def select_full_width_kernel(layer: ConvLayer | DenseLayer, rewriter: LayerRewriter) -> Replacement:
    """Rewrite a pointwise `layer` as a convolution of one row, with a vertical stride of 2.

    The stride does not affect the result. It prevents XNNPACK from using its fully connected
    operator, which has a slower kernel for some output channel counts. Requires constant float
    weights, a bias, and static sizes in all slots but N.
    """
    result_shape = get_ranked_shape(layer.result)
    input_channel_count = get_ranked_shape(layer.input)[C] or 0
    saved_cost_per_pixel = get_full_width_saving(input_channel_count, result_shape[C] or 0)
    if not saved_cost_per_pixel or not is_pointwise_layer(layer):
        return None
    batch_size = None if result_shape[N] is None else 1
    pixel_count = get_element_count((*result_shape[:N], *result_shape[N + 1 : C]))
    if not pixel_count or 0 in result_shape or get_dtype(layer.result) != "float32":
        return None
    pixel_count *= estimate_shape(layer.result)[N]
    if (
        pixel_count < _MIN_PIXEL_COUNT
        or pixel_count * saved_cost_per_pixel < _MIN_FULL_WIDTH_SAVING
        or layer.bias is None
        or any(get_stored_array(value) is None for value in (layer.weights, layer.bias))
    ):
        return None
    row_shape = make_slot_shape((batch_size, pixel_count, input_channel_count), (N, W, C))
    result_row = rewriter.emit(
        "conv",
        rewriter.emit_reshape(layer.input, row_shape),
        layer.weights,
        layer.bias,
        strides=(2, 1),
        activation=layer.activation,
    )
    return rewriter.emit_reshape(result_row, result_shape)


@SPLITTING_RULES("conv")
def split_remainder_channels(layer: ConvLayer, rewriter: LayerRewriter) -> Replacement:
    """Compute the output channels of the last, partly used tile in a separate convolution.

    XNNPACK selects the half-width kernel for that convolution. Requires an ungrouped 2D `layer`
    with a kernel larger than 1x1, constant operands, and a remainder of at most half an AVX2 tile.
    """
    *pixel_sizes, channel_count = get_ranked_shape(layer.result)
    remainder_channel_count = (channel_count or 0) % (TILE_WIDTH // 2)
    if not channel_count or not 0 < remainder_channel_count <= TILE_WIDTH // 4 < channel_count:
        return None
    if not is_ungrouped_spatial_conv(layer) or (conv := match_general_conv(layer)) is None:
        return None
    bias_arrays = [array for array in map(get_stored_array, conv.bias) if array is not None]
    if len(bias_arrays) != len(conv.bias):
        return None
    pixel_count = prod(SYMBOL_SIZE_ESTIMATE if size is None else size for size in pixel_sizes)
    split_index = channel_count - remainder_channel_count
    unsplit_cost, *part_costs = (
        get_conv_cost(
            pixel_count, prod(conv.window.kernel), conv.weights.shape[3], output_channel_count
        )
        for output_channel_count in (channel_count, split_index, remainder_channel_count)
    )
    concat_cost = (
        get_operator_cost(pixel_count * channel_count) + 2 * pixel_count * _CONCAT_ROW_COST
    )
    if unsplit_cost < _MIN_SPLIT_SPEEDUP * (sum(part_costs) + concat_cost):
        return None
    partial_results = [
        clone_layer_with(
            rewriter,
            layer,
            layer.input,
            emit_weights(rewriter, conv.weights[channel_slice], (N, H, W, C)),
            *(emit_weights(rewriter, array.ravel()[channel_slice], (C,)) for array in bias_arrays),
        )
        for channel_slice in (slice(split_index), slice(split_index, None))
    ]
    return emit_concat(rewriter, partial_results, C)


@FAST_MATH_RULES("scale_bias")
def convert_scale_bias_to_depthwise(layer: ScaleBiasLayer, rewriter: LayerRewriter) -> Replacement:
    """Rewrite `layer` as a 1x1 depthwise convolution, into which a following relu is fused.

    Requires a float32 feature map with a static height and width, and constant channel vectors.
    XNNPACK pads the kernel to three taps, so a NaN or an infinity affects two more pixels.
    """
    input_shape = get_ranked_shape(layer.input)
    channel_count, pixel_count = input_shape[C] or 0, get_element_count(input_shape[H:C]) or 0
    if (
        channel_count < _MIN_DEPTHWISE_CHANNEL_COUNT
        or pixel_count < _MIN_PIXEL_COUNT
        or get_dtype(layer.input) != "float32"
        or not set(get_non_unit_slots(input_shape)) <= {N, H, W, C}
    ):
        return None
    scale, bias = get_constant(layer.scale), get_constant(layer.bias)
    vector_shape = make_slot_shape([channel_count], (C,))
    if scale is None or bias is None or not scale.shape == bias.shape == vector_shape:
        return None
    if is_rounding_sensitive(rewriter):  # the kernel may use a fused multiply-add
        return None
    weights = emit_weights(rewriter, scale.ravel(), (N,))
    return rewriter.emit(
        "conv", layer.input, weights, layer.bias, strides=(1, 1), groups=channel_count
    )
