"""The layers whose kernels read quantized weights directly, and have a float32 result.

The weights of any other float layer are read through a DEQUANTIZE.
"""

import numpy as np
from xdsl.ir import Operation, SSAValue

from opt_tool.dialects.barracuda.indexing import GatherLayer
from opt_tool.dialects.barracuda.linear import DenseLayer, MatMulLayer
from opt_tool.dialects.barracuda.slots import C, N, W, get_non_unit_slots
from opt_tool.dialects.barracuda.spatial import ConvLayer
from opt_tool.dialects.core.tensors import Array
from opt_tool.transforms.analysis.quantization import QuantizedConstant, get_quantized_constant

type ProductLayer = DenseLayer | ConvLayer | MatMulLayer

MAX_INT8_WEIGHT = 127
"""The largest int8 weight magnitude. With -128, the 16-bit sums of NEON kernels can overflow."""

_BLOCK_SIZE_MULTIPLE = 32  # required by XNNPACK
_MIN_INT4_WEIGHTS_SHAPE = (4, 32)  # the built-in kernel computes a smaller matrix incorrectly


def get_weights_operand(layer: ProductLayer) -> SSAValue:
    return layer.rhs if isinstance(layer, MatMulLayer) else layer.weights


def reads_quantized_weights(op: Operation) -> bool:
    if isinstance(op, GatherLayer):
        table = get_quantized_constant(op.input)
        return table is not None and has_lookup_kernel(op, table)
    if not isinstance(op, DenseLayer | ConvLayer | MatMulLayer) or not op.quantize_input:
        return False
    weights = get_quantized_constant(get_weights_operand(op))
    return weights is not None and has_dynamic_range_kernel(op, weights)


def _has_valid_parameters(weights: QuantizedConstant, channel_slot: int) -> bool:
    """Return whether `weights` is symmetric, with valid scales for a LiteRT kernel.

    The scales must be per tensor, per index of `channel_slot`, or per block.
    """
    scale, shape = weights.scale, weights.array.shape
    if not weights.is_symmetric or scale.dtype != "float32" or not weights.array.size:
        return False
    if not (np.isfinite(scale) & (scale >= np.finfo(np.float32).tiny)).all():
        return False
    if not weights.block_size:
        return set(weights.parameter_slots) <= {channel_slot}
    return (
        weights.array.dtype.name == "int4"
        and set(get_non_unit_slots(shape)) <= {channel_slot, C}
        and scale.shape == (*shape[:C], shape[C] // weights.block_size)
        and bool((round_to_float16(scale) == scale).all())
    )


def round_to_float16(array: Array) -> Array:
    with np.errstate(over="ignore"):
        return array.astype(np.float16)


def has_dynamic_range_kernel(layer: ProductLayer, weights: QuantizedConstant) -> bool:
    """Return whether XNNPACK has a dynamic-range kernel for `layer` with `weights`."""
    output_slot = (W if layer.transpose_right else C) if isinstance(layer, MatMulLayer) else N
    if not _has_valid_parameters(weights, output_slot):
        return False
    weights_array = weights.array
    if weights_array.dtype.name == "int4":
        return (
            isinstance(layer, DenseLayer)
            and weights_array.shape[N] >= _MIN_INT4_WEIGHTS_SHAPE[0]
            and weights_array.shape[C] >= _MIN_INT4_WEIGHTS_SHAPE[1]
            and weights_array.shape[C] % 2 == 0
            and weights.block_size % _BLOCK_SIZE_MULTIPLE == 0
        )
    if weights_array.dtype != "int8" or weights_array.min() < -MAX_INT8_WEIGHT:
        return False
    if isinstance(layer, ConvLayer):
        # The GPU accelerator ignores the strides of an int8 1x1 kernel.
        is_strided_pointwise = set(layer.window.kernel) == {1} and max(layer.window.strides) > 1
        return layer.groups == 1 and layer.get_spatial_rank() <= 2 and not is_strided_pointwise
    return isinstance(layer, DenseLayer) or set(get_non_unit_slots(weights_array.shape)) <= {W, C}


def has_lookup_kernel(layer: GatherLayer, table: QuantizedConstant) -> bool:
    """Return whether EMBEDDING_LOOKUP can gather and dequantize the rows of `table`.

    The GPU accelerator computes the lookup incorrectly with a per-tensor scale, and crashes with
    blockwise scales.
    """
    shape = table.array.shape
    if layer.axis == C or any(size != 1 for size in shape[: layer.axis]):
        return False
    if (
        table.block_size
        or not table.parameter_slots
        or not _has_valid_parameters(table, layer.axis)
    ):
        return False
    if table.array.dtype.name == "int4":  # each row starts at a byte boundary
        return bool(table.array.size // shape[layer.axis] % 2 == 0)
    return table.array.dtype == "int8"
