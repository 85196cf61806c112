"""Emitters of `quantize` and `dequantize`.

A `dequantize` only sets the scale and zero point of its operand's tensors. The encoder adds a
DEQUANTIZE when a user reads the result as float32. Layers selected by `litert-int8` read integers.
"""

from dataclasses import replace
from math import prod

import numpy as np

from opt_tool.dialects.barracuda.elementwise import DequantizeLayer, QuantizeLayer
from opt_tool.dialects.barracuda.indexing import GatherLayer
from opt_tool.dialects.barracuda.slots import C, Slots, get_slot_sizes
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_dtype, get_static_shape
from opt_tool.targets.litert.emitters.encoder import (
    FLOAT32,
    INT32,
    Encoder,
    TensorViews,
    register_emitter,
)
from opt_tool.targets.litert.emitters.indexing import emit_normalized_indices
from opt_tool.targets.litert.gpu_ranks import CPU_ONLY_RANK
from opt_tool.targets.litert.graph import Tensor
from opt_tool.targets.litert.quantization import TABLE_INDEX_ATTRIBUTE, get_quantization
from opt_tool.targets.litert.weight_kernels import (
    ProductLayer,
    get_weights_operand,
    reads_quantized_weights,
)
from opt_tool.transforms.analysis.integer_bounds import is_non_negative


@register_emitter("quantize")
def emit_quantize(layer: QuantizeLayer, encoder: Encoder) -> None:
    """Emit a QUANTIZE, unless the input is already stored as int8 with the same quantization.

    If `litert-int8` has selected `layer`, the QUANTIZE converts the stored integers directly.
    """
    quantization, dtype = get_quantization(layer), get_dtype(layer.result)
    stored_views = encoder.get_views(layer.input).stored_views
    stored_tensor = next(iter(stored_views.values()), None)
    if (
        stored_tensor
        and stored_tensor.dtype == dtype == "int8"
        and stored_tensor.quantization == quantization
    ):
        views = stored_views
    else:
        result = encoder.emit("QUANTIZE", [encoder.get_any_view(layer.input)], dtype=dtype)
        result.quantization = quantization
        views = {result.shape: result}
    # On the GPU accelerator, a CAST of the result would read dequantized values.
    if TABLE_INDEX_ATTRIBUTE in layer.attributes:
        result = encoder.extend_rank(next(iter(views.values())), CPU_ONLY_RANK)
        views = {result.shape: result}
    encoder.bind_views(layer.result, TensorViews(views=views, stored_views={}))


@register_emitter("dequantize")
def emit_dequantize(layer: DequantizeLayer, encoder: Encoder) -> None:
    quantization, views = get_quantization(layer), encoder.get_views(layer.input).views
    # Copy the constant's tensor: its other users may have different quantization parameters.
    if (array := get_constant(layer.input)) is not None:
        block_scales = _create_block_scales(layer) if layer.block_size else None
        views = {array.shape: replace(views[array.shape], block_scales=block_scales)}
    for tensor in views.values():  # also sets the quantization of a model input
        tensor.quantization = quantization
    encoder.bind_views(layer.result, TensorViews(views={}, stored_views=views))


def _create_block_scales(layer: DequantizeLayer) -> Tensor:
    scale = get_constant(layer.scale)
    assert scale is not None
    scale_matrix = scale.reshape(-1, scale.shape[C]).astype(np.float16)
    return Tensor(scale_matrix.dtype, scale_matrix.shape, scale_matrix)


def get_weights_view(layer: ProductLayer, slots: Slots, encoder: Encoder) -> Tensor:
    """Return a view of the weights of `layer`, which stays quantized if the kernel supports it."""
    uses_stored_type = encoder.reads_stored_types or reads_quantized_weights(layer)
    with encoder.use_stored_types(enabled=uses_stored_type):
        return encoder.get_slot_view(get_weights_operand(layer), slots)


def emit_embedding_lookup(layer: GatherLayer, encoder: Encoder) -> Tensor:
    """Emit `layer` as an EMBEDDING_LOOKUP. Requires `reads_quantized_weights(layer)`."""
    table_shape = get_static_shape(layer.input)
    assert table_shape is not None
    row_count, row_size = table_shape[layer.axis], prod(table_shape[layer.axis + 1 :])
    with encoder.use_stored_types(enabled=True):
        embedding_table = encoder.get_tensor(layer.input, (row_count, row_size))
    index_shape = get_slot_sizes(layer.result, (layer.axis,))
    indices = encoder.emit_cast(encoder.get_tensor(layer.indices, index_shape), INT32)
    if not is_non_negative(layer.indices):
        indices = emit_normalized_indices(indices, encoder.emit_constant([row_count]), encoder)
    gathered_rows = Tensor(FLOAT32, (*index_shape, row_size))
    encoder.add_operator("EMBEDDING_LOOKUP", [indices, embedding_table], gathered_rows)
    return gathered_rows
