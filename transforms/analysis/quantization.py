"""Queries about quantized values in the `barracuda` dialect."""

from typing import NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import DequantizeLayer, DynamicQuantizeLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.slots import RANK, Slots, get_non_unit_slots
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import Array, get_dtype, get_tensor_spec, is_float
from opt_tool.dialects.core.traits import DataMovement, has_trait
from opt_tool.dialects.signature import get_terminator

INTEGER_ONLY_ATTRIBUTE = "opt_tool.integer_only"
"""A module attribute that selects integer kernels even if float kernels are faster or more precise.
"""


class QuantizedConstant(NamedTuple):
    """The rank-8 operands of a `dequantize` of integer constants."""

    array: Array
    scale: Array
    zero_point: Array
    block_size: int = 0

    @property
    def is_symmetric(self) -> bool:
        return not self.zero_point.astype(bool).any()

    @property
    def parameter_slots(self) -> Slots:
        """The slots along which the scale or the zero point varies."""
        return get_non_unit_slots(np.broadcast_shapes(self.scale.shape, self.zero_point.shape))


def get_quantized_constant(value: SSAValue) -> QuantizedConstant | None:
    layer = value.owner
    if not isinstance(layer, DequantizeLayer):
        return None
    array, scale = get_constant(layer.input), get_constant(layer.scale)
    if array is None or scale is None or is_float(array.dtype):
        return None
    zero_point = (
        np.zeros((1,) * RANK, array.dtype)
        if layer.zero_point is None
        else get_constant(layer.zero_point)
    )
    if zero_point is None:
        return None
    return QuantizedConstant(array, scale, zero_point, layer.block_size)


def is_data_movement_or_pad(layer: Layer) -> bool:
    return has_trait(layer, DataMovement) or layer.kind == "pad"


def find_source(value: SSAValue) -> SSAValue:
    """Follow first operands from `value` through data-movement and pad layers to their source."""
    while isinstance(layer := value.owner, Layer) and is_data_movement_or_pad(layer):
        value = layer.input
    return value


def get_dynamic_quantizer(value: SSAValue) -> DynamicQuantizeLayer | None:
    """Return the `dynamic_quantize` layer if `value` dequantizes its three results, else None."""
    layer = value.owner
    if isinstance(layer, DequantizeLayer) and get_dtype(value) == "float32":
        quantizer = layer.input.owner
        if (
            isinstance(quantizer, DynamicQuantizeLayer)
            and tuple(layer.operands) == quantizer.results
        ):
            return quantizer
    return None


def has_integer_only_attribute(function: FuncOp) -> bool:
    module = function.parent_op()
    return isinstance(module, ModuleOp) and INTEGER_ONLY_ATTRIBUTE in module.attributes


def is_integer_only(function: FuncOp) -> bool:
    """Whether the module has `INTEGER_ONLY_ATTRIBUTE`, or 8-bit ports and no float port."""
    if has_integer_only_attribute(function):
        return True
    port_values = (*function.body.block.args, *get_terminator(function).operands)
    port_dtypes = {spec.dtype for value in port_values if (spec := get_tensor_spec(value.type))}
    has_8bit_port = any(dtype.name in ("int8", "uint8") for dtype in port_dtypes)
    return has_8bit_port and not any(map(is_float, port_dtypes))
