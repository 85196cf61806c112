"""Emitters of pools, resizes and depth/space layers. A 1D feature map is NHWC with height 1."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert.schema_py_generated import Padding
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.slots import get_slot_sizes
from opt_tool.dialects.barracuda.spatial import (
    AvgPoolLayer,
    BlockLayer,
    ConvLayer,
    PoolLayer,
    ResizeLayer,
    WindowLayer,
)
from opt_tool.dialects.core.tensors import get_ranked_shape
from opt_tool.targets.litert.emitters.activations import get_activation_options
from opt_tool.targets.litert.emitters.encoder import NHWC, Encoder, register_emitter
from opt_tool.targets.litert.emitters.slicing import emit_flattened_padding, emit_padding
from opt_tool.targets.litert.graph import Tensor
from opt_tool.targets.litert.window_support import (
    extend_axes_to_2d,
    get_effective_pads,
    get_resize_options,
    has_same_padding,
)


def emit_window_input(
    layer: WindowLayer, encoder: Encoder, allow_same_padding: bool = True
) -> tuple[Tensor, dict[str, Any]]:
    """Emit the input of `layer`, zero-padded unless SAME padding applies.

    Returns the input and the operator options for the window.
    """
    x = encoder.get_slot_view(layer.input, NHWC)
    pads, (stride_h, stride_w) = get_effective_pads(layer), extend_axes_to_2d(layer.strides)
    options = {"strideH": stride_h, "strideW": stride_w, **get_activation_options(layer)}
    if not np.any(pads):
        return x, options | {"padding": Padding.VALID}
    if allow_same_padding and has_same_padding(layer):
        return x, options | {"padding": Padding.SAME}
    nhwc_pads = [(0, 0), *extend_axes_to_2d(pads, (0, 0)), (0, 0)]
    # XNNPACK fuses a rank-4 PAD into a convolution.
    emit_pad = emit_padding if isinstance(layer, ConvLayer) else emit_flattened_padding
    return emit_pad(x, nhwc_pads, None, encoder), options | {"padding": Padding.VALID}


@register_emitter("max_pool", "avg_pool")
def emit_pool(layer: PoolLayer, encoder: Encoder) -> Tensor:
    includes_padding = isinstance(layer, AvgPoolLayer) and layer.count_include_pad
    x, options = emit_window_input(layer, encoder, allow_same_padding=not includes_padding)
    options["filterHeight"], options["filterWidth"] = extend_axes_to_2d(layer.kernel)
    opcode = "AVERAGE_POOL_2D" if isinstance(layer, AvgPoolLayer) else "MAX_POOL_2D"
    return encoder.emit(opcode, [x], get_slot_sizes(layer.result, NHWC), **options)


@register_emitter("resize")
def emit_resize(layer: ResizeLayer, encoder: Encoder) -> Tensor:
    x, shape = encoder.get_slot_view(layer.input, NHWC), get_slot_sizes(layer.result, NHWC)
    options = get_resize_options(layer)
    assert options is not None
    opcode = "RESIZE_BILINEAR" if layer.mode == "linear" else "RESIZE_NEAREST_NEIGHBOR"
    spatial_sizes = extend_axes_to_2d(_emit_resized_sizes(layer, encoder))
    return encoder.emit(opcode, [x, encoder.emit_int32_vector(spatial_sizes)], shape, **options)


def _emit_resized_sizes(layer: ResizeLayer, encoder: Encoder) -> Sequence[int | SSAValue | Tensor]:
    """Emit the spatial sizes of the result of `layer`. Requires integer scales on dynamic axes."""
    if layer.sizes:
        return layer.resolve_dynamic_values(layer.sizes)
    dims, shape = encoder.dims, get_ranked_shape(layer.result)
    return [
        dims.emit_binary_op("MUL", encoder.emit_slot_size(layer.input, slot), int(scale))
        if (size := shape[slot]) is None
        else size
        for slot, scale in zip(layer.spatial_slots, layer.scales)
    ]


@register_emitter("depth_to_space", "space_to_depth")
def emit_block_layer(layer: BlockLayer, encoder: Encoder) -> Tensor:
    x, shape = encoder.get_slot_view(layer.input, NHWC), get_slot_sizes(layer.result, NHWC)
    return encoder.emit(layer.kind.upper(), [x], shape, blockSize=layer.block)
