"""Removes the channels of an int8 convolution that the next convolution multiplies by zero.

Weight decay produces such channels in many trained networks. The integer results do not change.
"""

from math import ceil

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import DequantizeLayer, QuantizeLayer
from opt_tool.dialects.barracuda.slots import C, N
from opt_tool.dialects.barracuda.spatial import ConvLayer
from opt_tool.dialects.core.tensors import Array, get_dtype, get_ranked_shape, make_tensor_type
from opt_tool.targets.litert.quantization import get_quantization
from opt_tool.transforms.analysis.quantization import get_quantized_constant
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, get_defining_layer
from opt_tool.transforms.rewriting.driver import Replacement, Rules

RULES = Rules("barracuda")

_CHANNEL_ALIGNMENT = 8
"""Integer kernels pad the channel count to a multiple of this alignment."""

type _ChainLayer = ConvLayer | QuantizeLayer | DequantizeLayer


def _has_symmetric_constants(layer: ConvLayer) -> bool:
    constants = map(get_quantized_constant, layer.operands[1:])
    return all(
        constant and constant.is_symmetric and not constant.block_size for constant in constants
    )


def _match_producer_chain(value: SSAValue) -> list[_ChainLayer] | None:
    """Return an ungrouped convolution and the per-channel layers from it to `value`, in order."""
    chain_layers: list[_ChainLayer] = []
    while value.has_one_use() and isinstance(
        layer := value.owner, ConvLayer | QuantizeLayer | DequantizeLayer
    ):
        chain_layers.insert(0, layer)
        if not isinstance(layer, ConvLayer):
            if not ((quantization := get_quantization(layer)) and quantization.is_per_tensor):
                return None
        elif not _has_symmetric_constants(layer):
            return None
        elif layer.groups == 1:
            return chain_layers
        elif not layer.groups == get_ranked_shape(layer.input)[C] == get_ranked_shape(value)[C]:
            return None
        value = layer.input
    return None


def _emit_selected_channels(
    rewriter: LayerRewriter, value: SSAValue, slot: int, channel_indices: Array
) -> SSAValue:
    """Emit the symmetric quantized constant `value`, with only `channel_indices` in `slot`."""
    constant = get_quantized_constant(value)
    assert constant is not None
    integers, scale = (
        array.take(channel_indices, slot) if array.shape[slot] > 1 else array
        for array in (constant.array, constant.scale)
    )
    types = [make_tensor_type("float32", integers.shape)]
    return rewriter.emit("dequantize", *map(rewriter.emit_constant, (integers, scale)), types=types)


@RULES("conv")
def remove_unused_channels(layer: ConvLayer, rewriter: LayerRewriter) -> Replacement:
    """Requires that `layer.input` ends a single-use chain that `_match_producer_chain` matches."""
    weights = get_quantized_constant(layer.weights)
    if weights is None or layer.groups != 1 or not _has_symmetric_constants(layer):
        return None
    is_channel_used = weights.array.astype(bool).any(tuple(range(C)))
    retained_channel_count = ceil(is_channel_used.sum() / _CHANNEL_ALIGNMENT) * _CHANNEL_ALIGNMENT
    if not 0 < retained_channel_count < len(is_channel_used) or not get_defining_layer(
        layer.input, DequantizeLayer
    ):
        return None
    if (chain_layers := _match_producer_chain(layer.input)) is None:
        return None
    retained_indices = np.sort(np.argsort(~is_channel_used, kind="stable")[:retained_channel_count])
    x = chain_layers[0].input
    for chain_layer in chain_layers:
        if isinstance(chain_layer, ConvLayer):
            quantized_constants = [
                _emit_selected_channels(rewriter, value, slot, retained_indices)
                for value, slot in zip(chain_layer.operands[1:], (N, C))
            ]
            group_count = 1 if chain_layer.groups == 1 else retained_channel_count
            parameters = chain_layer.parameter_values | {"groups": group_count}
            x = rewriter.emit("conv", x, *quantized_constants, **parameters)
        else:
            result_types = [make_tensor_type(get_dtype(chain_layer.result), get_ranked_shape(x))]
            x = rewriter.emit(chain_layer.kind, x, *chain_layer.operands[1:], types=result_types)
    retained_weights = _emit_selected_channels(rewriter, layer.weights, C, retained_indices)
    return rewriter.emit_copy(layer, x, retained_weights, *layer.operands[2:]).result
