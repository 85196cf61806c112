"""Reading the scale and zero point of `quantize` and `dequantize` layers."""

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import DequantizeLayer, QuantizeLayer
from opt_tool.dialects.barracuda.slots import get_non_unit_slots
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import Array
from opt_tool.targets.litert.graph import Quantization

type QuantizationLayer = QuantizeLayer | DequantizeLayer

TABLE_INDEX_ATTRIBUTE = "litert.table_index"
"""Marks a `quantize` whose result is used as integer indices into a lookup table."""


def get_zero_point(layer: QuantizationLayer) -> Array | None:
    """Return the zero point of `layer`: 0 if it is omitted, and None if it is not a constant."""
    return np.zeros((), np.int8) if layer.zero_point is None else get_constant(layer.zero_point)


def get_quantization(layer: QuantizationLayer) -> Quantization | None:
    """Return the parameters of `layer`, or None if a LiteRT tensor cannot store them.

    The scale and zero point must be constants that vary along at most one axis, and each scale
    must be a positive, normal float32.
    """
    scale, zero_point = get_constant(layer.scale), get_zero_point(layer)
    if isinstance(layer, DequantizeLayer) and layer.block_size:
        return None
    if scale is None or zero_point is None or scale.dtype != "float32":
        return None
    if not (np.isfinite(scale) & (scale >= np.finfo(np.float32).tiny)).all():
        return None
    scale, zero_point = np.broadcast_arrays(scale, zero_point)
    axis, *other_axes = get_non_unit_slots(scale.shape) or (0,)
    if other_axes:
        return None
    return Quantization(tuple(scale.ravel().tolist()), tuple(zero_point.ravel().tolist()), axis)


def get_parameter_operands(layer: QuantizationLayer) -> list[SSAValue]:
    """Return the `scale` operand of `layer`, followed by its `zero_point` if it has one."""
    return [layer.scale] if layer.zero_point is None else [layer.scale, layer.zero_point]
