"""Rewrites int8 convolutions with few input channels, such as the first layer of an image model.

XNNPACK's integer kernels pad the input channels of each tap to a multiple of 8. With the columns of
a window concatenated along the channels, a 7x7x3 kernel costs 7x24 multiply-adds instead of 49x8.
"""

from math import ceil

import numpy as np

from opt_tool.dialects.barracuda.elementwise import DequantizeLayer
from opt_tool.dialects.barracuda.slots import C, H, N, W, make_slot_shape
from opt_tool.dialects.barracuda.spatial import ConvLayer
from opt_tool.dialects.core.tensors import get_ranked_shape, make_tensor_type
from opt_tool.transforms.analysis.quantization import get_quantized_constant
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, get_defining_layer
from opt_tool.transforms.rewriting.builders import emit_pad, emit_slice, replace_dims
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import require_match

RULES = Rules("barracuda")

_MAX_INPUT_CHANNEL_COUNT = 4
_MIN_OUTPUT_CHANNEL_COUNT = 16
"""With fewer output channels, copying the windows takes longer than the removed multiply-adds."""


@RULES("conv")
def pack_window_columns(layer: ConvLayer, rewriter: LayerRewriter) -> Replacement:
    """Concatenate the columns of each window along the channels.

    Requires a 2D `layer` with symmetric int8 weights, an int8 input and a static width. Output
    columns are grouped by their index modulo `column_group_count`. The windows of one group do not
    overlap, so they form one contiguous slice of the input.
    """
    weights = get_quantized_constant(layer.weights)
    if weights is None or get_defining_layer(layer.input, DequantizeLayer) is None:
        return None
    if layer.get_spatial_rank() != 2 or layer.groups != 1:
        return None
    output_channel_count, kernel_height, kernel_width, input_channel_count = (
        weights.array.shape[slot] for slot in (N, H, W, C)
    )
    if kernel_width == 1 or input_channel_count > _MAX_INPUT_CHANNEL_COUNT:
        return None
    require_match(
        output_channel_count >= _MIN_OUTPUT_CHANNEL_COUNT,
        f"the output channel count {output_channel_count} is below {_MIN_OUTPUT_CHANNEL_COUNT}",
    )
    require_match(
        weights.is_symmetric and set(weights.parameter_slots) <= {N},
        "'weights' has a zero point, or a scale that varies within an output channel",
    )
    require_match(
        layer.auto_pad == "NOTSET" and not layer.is_dilated,
        f"'auto_pad' is {layer.auto_pad} and 'dilations' is {layer.dilations}",
    )
    input_shape, output_width = get_ranked_shape(layer.input), get_ranked_shape(layer.result)[W]
    if (input_width := input_shape[W]) is None or not output_width or input_shape.count(None) > 1:
        return None
    (top_pad, left_pad, bottom_pad, _), (row_stride, column_stride) = (
        layer.window.pads,
        layer.window.strides,
    )
    column_group_count = ceil(kernel_width / column_stride)
    window_width, window_count = (
        column_group_count * column_stride,
        ceil(output_width / column_group_count),
    )
    window_element_count, slice_width = (
        window_width * input_channel_count,
        window_count * window_width,
    )
    right_pad = slice_width + window_width - column_stride - left_pad - input_width
    padded_input = emit_pad(rewriter, layer.input, (W,), (left_pad, max(right_pad, 0)))
    column_group_windows = [
        rewriter.emit_reshape(
            emit_slice(
                rewriter, padded_input, {W: slice(start_column, start_column + slice_width)}
            ),
            replace_dims(input_shape, {W: window_count, C: window_element_count}),
        )
        for start_column in range(0, window_width, column_stride)
    ]
    packed_windows = rewriter.emit_reshape(
        rewriter.emit("concat", *column_group_windows, axis=C)
        if column_group_count > 1
        else column_group_windows[0],
        replace_dims(input_shape, {W: window_count * column_group_count, C: window_element_count}),
    )
    weight_rows = weights.array.reshape(output_channel_count * kernel_height, -1)
    packed_weight_array = np.pad(
        weight_rows, [(0, 0), (0, window_element_count - weight_rows.shape[1])]
    ).reshape(
        make_slot_shape([output_channel_count, kernel_height, window_element_count], (N, H, C))
    )
    packed_weights = rewriter.emit(
        "dequantize",
        *map(rewriter.emit_constant, (packed_weight_array, weights.scale)),
        types=[make_tensor_type("float32", packed_weight_array.shape)],
    )
    return rewriter.emit(
        "conv",
        emit_slice(rewriter, packed_windows, {W: slice(output_width)}),
        packed_weights,
        *layer.operands[2:],
        strides=(row_stride, 1),
        pads=(top_pad, 0, bottom_pad, 0),
        activation=layer.activation,
    )
