"""Replaces the float weights and biases of layers with quantized constants."""

from collections.abc import Hashable

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda import LAYERS
from opt_tool.dialects.barracuda.elementwise import DequantizeLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.linear import DenseLayer
from opt_tool.dialects.barracuda.slots import C, make_slot_shape
from opt_tool.dialects.barracuda.spatial import ConvolutionLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import Array, require_static_shape
from opt_tool.transforms.quantization import layers
from opt_tool.transforms.quantization.emission import LayerInserter
from opt_tool.transforms.quantization.layers import Precision
from opt_tool.transforms.quantization.parameters import INT4_BLOCK_SIZE, ActivationParameters
from opt_tool.transforms.quantization.qdq import replace_masks
from opt_tool.transforms.quantization.rounding import QuantizedWeights

_MAX_INT32_BIAS = 2.0**30
"""Half the range of the int32 accumulator. The other half is reserved for the products."""
_MIN_SCALE_RATIO = 2.0**-20
"""The minimum of scale / largest scale. Kernels require a rescaling factor of at least 2^-32."""


def get_corrected_bias(layer: Layer, weights: QuantizedWeights) -> Array | None:
    """Return the bias of `layer` plus `weights.bias_correction`, or None for a computed bias."""
    if not isinstance(layer, DenseLayer | ConvolutionLayer):
        return None
    bias_operand, bias_correction = layer.bias, weights.bias_correction
    if bias_operand is None:
        return bias_correction
    if (bias := get_constant(bias_operand)) is None:
        return None
    return bias.ravel() if bias_correction is None else bias.ravel() + bias_correction


class WeightEmitter:
    """Emits quantized weights. The tied layers in a block share one `dequantize`."""

    def __init__(self) -> None:
        self._dequantized_weights: dict[Hashable, tuple[QuantizedWeights, SSAValue]] = {}

    def quantize_layer(
        self,
        layer: Layer,
        precision: Precision,
        weights: QuantizedWeights,
        input_parameters: ActivationParameters | None,
    ) -> None:
        """Replace the weights of `layer`. A static `precision` requires `input_parameters`."""
        operands, inserter = list(layer.operands), LayerInserter(layer)
        bias = get_corrected_bias(layer, weights)
        if precision == Precision.STATIC:
            assert input_parameters is not None
            bias = None if bias is None else replace_masks(bias)
            weights = _increase_small_scales(weights, bias, input_parameters.scale)
            if bias is not None:
                bias_scales = weights.scales.ravel() * np.float32(input_parameters.scale)
                operands[2:] = [_emit_int32_bias(bias, bias_scales, inserter)]
        elif bias is not None and weights.bias_correction is not None:
            operands[2:] = [inserter.emit_constant(bias)]
        if weights.input_factors is not None:
            input_factors = inserter.emit_constant(weights.input_factors)
            operands[0] = inserter.emit_elementwise_layer(
                LAYERS["mul"], "float32", layer.input, input_factors
            )
        operands[layers.get_weight_index(layer)] = self._emit_weights(layer, weights)
        layer.set_operands(operands)
        if precision in layers.DYNAMIC_RANGE_PRECISIONS and layers.supports_dynamic_range(layer):
            _enable_input_quantization(layer)

    def _emit_weights(self, layer: Layer, weights: QuantizedWeights) -> SSAValue:
        weight_shape = require_static_shape(layer.operands[layers.get_weight_index(layer)])
        cache_key = (id(weights), weight_shape, layer.parent)
        if cache_key not in self._dequantized_weights:
            inserter, (row_count, block_count) = LayerInserter(layer), weights.scales.shape
            row_slot = layers.get_row_slot(layer)
            scale_shape = list(make_slot_shape([block_count], (C,)))
            if row_slot is not None:
                scale_shape[row_slot] *= row_count
            dequantized_value = inserter.emit_elementwise_layer(
                DequantizeLayer,
                "float32",
                inserter.emit_constant(weights.integers.reshape(weight_shape)),
                inserter.emit_constant(weights.scales.reshape(scale_shape)),
                **({"block_size": INT4_BLOCK_SIZE} if block_count > 1 else {}),
            )
            # Storing `weights` prevents the reuse of its id.
            self._dequantized_weights[cache_key] = (weights, dequantized_value)
        return self._dequantized_weights[cache_key][1]


def _emit_int32_bias(bias: Array, scales: Array, inserter: LayerInserter) -> SSAValue:
    quantized_bias = inserter.emit_constant(np.rint(bias / scales.astype(np.float64)), np.int32)
    return inserter.emit_elementwise_layer(
        DequantizeLayer, "float32", quantized_bias, inserter.emit_constant(scales)
    )


def _increase_small_scales(
    weights: QuantizedWeights, bias: Array | None, input_scale: float
) -> QuantizedWeights:
    """Increase the scales of near-zero rows of `weights` to the minimum that kernels support."""
    scales = np.maximum(weights.scales, weights.scales.max() * np.float32(_MIN_SCALE_RATIO))
    if bias is not None:
        bias_magnitudes = np.abs(bias).reshape(len(scales), -1).max(1, keepdims=True)
        scales = np.maximum(scales, bias_magnitudes / np.float32(input_scale * _MAX_INT32_BIAS))
    if np.array_equal(scales, weights.scales):
        return weights
    integers = np.rint(weights.integers * (weights.scales / scales)).astype(np.int8)
    return weights._replace(integers=integers, scales=scales)


def _enable_input_quantization(layer: Layer) -> None:
    """Set `quantize_input`. A pointwise `layer` becomes dense, to have a range for each pixel."""
    if not layers.is_pointwise_conv(layer):
        layer.get_parameters()["quantize_input"].__set__(layer, True)
        return
    assert isinstance(layer, ConvolutionLayer)
    dense_layer = DenseLayer.create_from_operands(
        *layer.operands,
        types=layer.result_types,
        location=layer.location,
        activation=layer.activation,
        quantize_input=True,
    )
    layer.result.replace_all_uses_with(LayerInserter(layer).insert_layer(dense_layer))
