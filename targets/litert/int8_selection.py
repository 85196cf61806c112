"""Selecting the layers that run on LiteRT's int8 kernels.

A selected layer reads the integer inputs of its `dequantize` operands, and writes integers with the
scale and zero point in its `litert.int8` attribute, so it needs no DEQUANTIZE or QUANTIZE.
"""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import DictionaryAttr, FloatAttr, IntegerAttr, ModuleOp, f32, i8, i16
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from opt_tool.dialects.barracuda.elementwise import ClipLayer, DequantizeLayer, QuantizeLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.linear import DenseLayer
from opt_tool.dialects.barracuda.reshaping import ReshapeLayer
from opt_tool.dialects.barracuda.slicing import ConcatLayer, PadLayer
from opt_tool.dialects.barracuda.slots import N
from opt_tool.dialects.barracuda.spatial import ConvolutionLayer, MaxPoolLayer, ResizeLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import Array, DType, get_dtype, get_ranked_shape
from opt_tool.dialects.core.traits import DataMovement, ReshapeLike, has_trait
from opt_tool.dialects.signature import get_functions
from opt_tool.targets.litert.activations import CLIP_OPCODES_BY_BOUNDS, get_fused_activation
from opt_tool.targets.litert.aliasing import is_alias
from opt_tool.targets.litert.graph import Quantization
from opt_tool.targets.litert.quantization import get_quantization
from opt_tool.targets.litert.weight_kernels import MAX_INT8_WEIGHT, reads_quantized_weights
from opt_tool.transforms.analysis.quantization import has_integer_only_attribute, is_integer_only

INT8_ATTRIBUTE = "litert.int8"

_RESCALING_KINDS = {
    *("add", "sub", "mul", "matmul", "reduce_mean", "reduce_sum"),
    *("hard_swish", "gelu", "leaky_relu", "relu", "relu6", "clip"),
}
_SCALE_RATIO_RANGE = (2.0**-10, 256.0)  # supported by all of XNNPACK's elementwise kernels
_ACCUMULATOR_RATIO_RANGE = (2.0**-32, 256.0)
_FIXED_QUANTIZATIONS = {
    "sigmoid": Quantization((1 / 256,), (-128,)),
    "softmax": Quantization((1 / 256,), (-128,)),
    "tanh": Quantization((1 / 128,), (0,)),
}
"""For each layer kind, the only result quantization that its int8 kernel supports."""
_EXTREMUM_KINDS = ("max", "min", "reduce_max", "reduce_min")
"""The layer kinds whose int8 kernel requires one quantization for the operands and the result."""
_INTEGER_ONLY_KINDS = {
    *_EXTREMUM_KINDS,
    *("hard_swish", "gelu", "leaky_relu", "relu", "relu6", "clip"),
    *("softmax", "matmul", "avg_pool", "reduce_sum", "quantize", "tile", "expand"),
}
"""The layer kinds selected only in integer-only models.

On XNNPACK, their float kernels are faster or more precise.
"""


class _QuantizedValue(NamedTuple):
    """The integers that represent a float32 value."""

    dtype: DType
    quantization: Quantization
    array: Array | None = None
    """The integer elements, or None if the value is not a constant."""


type _QuantizedValues = dict[SSAValue, _QuantizedValue]


@dataclass(frozen=True)
class LiteRtInt8(ModulePass):
    """Mark the layers that run on int8 kernels with the scale and zero point of their result."""

    name = "litert-int8"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in get_functions(op):
            _select_int8_layers(
                function.body.block,
                integer_only=is_integer_only(function),
                allow_double_rounding=has_integer_only_attribute(function),
            )


def get_int8_quantization(op: Operation) -> Quantization | None:
    """Return the quantization of the result of `op`, if `litert-int8` has selected `op`."""
    attribute = op.attributes.get(INT8_ATTRIBUTE)
    if not isinstance(attribute, DictionaryAttr):
        return None
    scale, zero_point = attribute.data["scale"], attribute.data["zero_point"]
    assert isinstance(scale, FloatAttr) and isinstance(zero_point, IntegerAttr)
    return Quantization((scale.value.data,), (zero_point.value.data,))


def _select_int8_layers(block: Block, *, integer_only: bool, allow_double_rounding: bool) -> None:
    """Mark the int8 layers of `block`. Values captured from enclosing blocks are float32."""
    quantized_values: _QuantizedValues = {}
    for op in block.ops:
        op.attributes.pop(INT8_ATTRIBUTE, None)
        for region in op.regions:
            _select_int8_layers(
                region.block, integer_only=integer_only, allow_double_rounding=allow_double_rounding
            )
        if isinstance(op, DequantizeLayer):
            if quantization := get_quantization(op):
                array = get_constant(op.input)
                quantized_values[op.result] = _QuantizedValue(
                    get_dtype(op.input), quantization, array
                )
        elif (
            quantized_values
            and isinstance(op, Layer)
            and op.operands
            and op.input in quantized_values
        ):
            if is_alias(op):
                quantized_values[op.result] = quantized_values[op.input]
            elif op.kind in _INTEGER_ONLY_KINDS and not integer_only:
                continue
            elif quantization := _select_quantization(
                op, quantized_values, allow_double_rounding=allow_double_rounding
            ):
                (scale,), (zero_point,), _ = quantization
                zero_point_type = i16 if get_dtype(op.result) == "uint8" else i8
                op.attributes[INT8_ATTRIBUTE] = DictionaryAttr(
                    {
                        "scale": FloatAttr(scale, f32),
                        "zero_point": IntegerAttr(zero_point, zero_point_type),
                    }
                )
                result = (get_fused_activation(op) or op).result
                quantized_values[result] = _QuantizedValue(np.dtype(np.int8), quantization)


def _get_per_tensor_int8_quantization(
    value: SSAValue, quantized_values: _QuantizedValues
) -> Quantization | None:
    quantized_value = quantized_values.get(value)
    if (
        quantized_value is None
        or quantized_value.dtype != "int8"
        or not quantized_value.quantization.is_per_tensor
    ):
        return None
    return quantized_value.quantization


def _preserves_quantization(layer: Layer) -> bool:
    """Return whether `layer` has an int8 kernel that only copies input elements or zeros."""
    if isinstance(layer, PadLayer):
        fill_values = [get_constant(value) for value in layer.tensor_operands[1:]]
        return all(fill_value is not None and not fill_value.any() for fill_value in fill_values)
    if isinstance(layer, ResizeLayer):
        return layer.mode == "nearest"
    if has_trait(layer, ReshapeLike) and not layer.get_dynamic_operand_count():
        return False
    if reads_quantized_weights(layer):
        return False
    return isinstance(layer, MaxPoolLayer) or has_trait(layer, DataMovement)


def get_user_quantization(layer: Layer) -> Quantization | None:
    """Return the quantization of the int8 `quantize` that is the only user of `layer`, or None.

    Static reshapes between `layer` and the `quantize` are skipped.
    """
    user = (get_fused_activation(layer) or layer).result.get_user_of_unique_use()
    while isinstance(user, ReshapeLayer) and not user.get_dynamic_operand_count():
        user = user.result.get_user_of_unique_use()
    if not isinstance(user, QuantizeLayer) or user.parent is not layer.parent:
        return None
    quantization = get_quantization(user) if get_dtype(user.result) == "int8" else None
    return quantization if quantization and quantization.is_per_tensor else None


def has_unary_kernel(layer: Layer, result_quantization: Quantization, *, exact: bool) -> bool:
    """Return whether an int8 kernel computes `layer`.

    Unless `exact` is set, the kernel's result may differ by one quantization step.
    """
    if isinstance(layer, ClipLayer):
        return (layer.min, layer.max) in CLIP_OPCODES_BY_BOUNDS
    if layer.kind in _FIXED_QUANTIZATIONS:
        return not exact or result_quantization == _FIXED_QUANTIZATIONS[layer.kind]
    return layer.kind in _RESCALING_KINDS and not (exact and layer.kind == "leaky_relu")


def _select_requantization(
    layer: QuantizeLayer, quantized_input: _QuantizedValue
) -> Quantization | None:
    """Return the quantization of `layer`, if QUANTIZE can requantize `quantized_input`."""
    result_quantization = get_quantization(layer)
    if result_quantization is None or not (
        result_quantization.is_per_tensor and quantized_input.quantization.is_per_tensor
    ):
        return None
    is_unchanged = (quantized_input.dtype, quantized_input.quantization) == (
        get_dtype(layer.result),
        result_quantization,
    )
    return (
        result_quantization
        if quantized_input.dtype.name in ("int8", "uint8") and not is_unchanged
        else None
    )


def _select_quantization(
    layer: Layer, quantized_values: _QuantizedValues, *, allow_double_rounding: bool
) -> Quantization | None:
    """Return the result quantization of `layer`, or None if it cannot run on an int8 kernel."""
    if isinstance(layer, QuantizeLayer):
        return _select_requantization(layer, quantized_values[layer.input])
    if (
        input_quantization := _get_per_tensor_int8_quantization(layer.input, quantized_values)
    ) is None:
        return None
    if _preserves_quantization(layer):
        inputs = layer.inputs if isinstance(layer, ConcatLayer) else ()
        has_equal_quantizations = all(
            _get_per_tensor_int8_quantization(value, quantized_values) == input_quantization
            for value in inputs
        )
        return (
            input_quantization
            if has_equal_quantizations and not get_fused_activation(layer)
            else None
        )
    if (result_quantization := get_user_quantization(layer)) is None:
        return None
    if layer.kind in _EXTREMUM_KINDS:
        has_equal_quantizations = all(
            _get_per_tensor_int8_quantization(value, quantized_values) == result_quantization
            for value in layer.operands
        )
        return result_quantization if has_equal_quantizations else None
    if fixed_quantization := _FIXED_QUANTIZATIONS.get(layer.kind):
        # The following `quantize` requantizes the result if the quantizations differ.
        return (
            fixed_quantization
            if allow_double_rounding or result_quantization == fixed_quantization
            else None
        )
    if layer.kind in ("avg_pool", "resize"):  # their kernels cannot change the scale
        return (
            input_quantization
            if allow_double_rounding or result_quantization == input_quantization
            else None
        )
    if isinstance(layer, ConvolutionLayer | DenseLayer):
        scales = _get_accumulator_scales(layer, input_quantization, quantized_values)
        min_ratio, max_ratio = _ACCUMULATOR_RATIO_RANGE
    elif layer.kind in _RESCALING_KINDS:
        operand_quantizations = [
            _get_per_tensor_int8_quantization(value, quantized_values) for value in layer.operands
        ]
        scales = [operand.scales[0] if operand else 0.0 for operand in operand_quantizations]
        scales = [prod(scales)] if layer.kind in ("mul", "matmul") else scales
        min_ratio, max_ratio = (
            _ACCUMULATOR_RATIO_RANGE if layer.kind == "matmul" else _SCALE_RATIO_RANGE
        )
    else:
        return None
    is_in_range = scales and all(
        min_ratio <= scale / result_quantization.scales[0] < max_ratio for scale in scales
    )
    return result_quantization if is_in_range else None


def _get_accumulator_scales(
    layer: ConvolutionLayer | DenseLayer,
    input_quantization: Quantization,
    quantized_values: _QuantizedValues,
) -> list[float]:
    """Return the scales of the int32 accumulator of `layer`, per tensor or per output channel.

    The list is empty unless the weights are symmetric in [-127, 127] and the int32 bias has the
    accumulator's scales.
    """
    weights = quantized_values.get(layer.weights)
    if weights is None or weights.array is None or weights.dtype != "int8":
        return []
    weight_scales, zero_points, axis = weights.quantization
    is_per_output_channel = axis == N and weights.array.shape == get_ranked_shape(layer.weights)
    if any(zero_points) or not (weights.quantization.is_per_tensor or is_per_output_channel):
        return []
    if weights.array.min(initial=0) < -MAX_INT8_WEIGHT:
        return []
    accumulator_scales = [input_quantization.scales[0] * scale for scale in weight_scales]
    if layer.bias is None:
        return accumulator_scales
    bias = quantized_values.get(layer.bias)
    if bias is None or bias.dtype != "int32":
        return []
    bias_scales, zero_points, _ = bias.quantization
    if any(zero_points) or len(bias_scales) != len(accumulator_scales):
        return []
    return (
        accumulator_scales
        if np.allclose(bias_scales, accumulator_scales, rtol=1e-6, atol=0)
        else []
    )
