"""Estimates the latency of a layer at each precision, in units of one float32 multiply-add.

The costs are constants for two classes of CPU, so that the result of the search does not depend on
the host CPU.
"""

from collections.abc import Mapping
from math import ceil, prod
from typing import NamedTuple

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.indexing import GatherLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.linear import DenseLayer, MatMulLayer
from opt_tool.dialects.barracuda.slots import C, N
from opt_tool.dialects.barracuda.spatial import ConvLayer, ConvolutionLayer, ConvTransposeLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_tensor_spec
from opt_tool.targets.litert.xnnpack.cost_model import OPERATOR_COST
from opt_tool.transforms.quantization import layers
from opt_tool.transforms.quantization.layers import Precision

_NOMINAL_DIM_SIZE = 32
"""The assumed size of a dynamic dimension that was not observed during calibration."""
_DOT_PRODUCT_WIDTH = 8
"""Integer kernels pad the input channels of each tap to a multiple of this width."""
_TRANSPOSE_CONV_PIXEL_COST = 1000
"""The overhead of TRANSPOSE_CONV per result pixel. `litert-tune` avoids it for float weights."""


class KernelCosts(NamedTuple):
    """The costs of XNNPACK's kernels on one class of CPU."""

    multiply_add_costs: Mapping[Precision, float]
    """Has an entry for each precision with integer arithmetic."""
    float_tile_width: int
    """The float matrix product computes this many output channels per tile."""
    integer_tile_width: int
    rescale_cost: float
    """The cost of converting one int32 accumulator to the result type."""
    integer_tap_cost: float
    """The overhead of an integer convolution, per result element and tap."""
    weight_byte_cost: float
    float_depthwise_cost: float
    int8_depthwise_cost: float
    float_element_cost: float
    int8_element_cost: float
    conversion_element_cost: float
    range_row_cost: float
    """The overhead of computing the dynamic range of one input row."""


AVX2_COSTS = KernelCosts(
    multiply_add_costs={
        Precision.STATIC: 0.92,
        Precision.DYNAMIC: 0.88,
        Precision.INT4: 1.75,
        Precision.INT4_PER_ROW: 0.72,
    },
    float_tile_width=16,
    integer_tile_width=8,
    rescale_cost=18,
    integer_tap_cost=5,
    weight_byte_cost=2,
    float_depthwise_cost=3,
    int8_depthwise_cost=3.3,
    float_element_cost=7,
    int8_element_cost=9,
    conversion_element_cost=4,
    range_row_cost=1000,
)
"""A CPU without int8 dot products. Measured for each kernel on AMD Zen 3."""

VNNI_COSTS = KernelCosts(
    multiply_add_costs={
        Precision.STATIC: 0.27,
        Precision.DYNAMIC: 0.27,
        Precision.INT4: 0.38,
        Precision.INT4_PER_ROW: 0.27,
    },
    float_tile_width=32,
    integer_tile_width=16,
    rescale_cost=6,
    integer_tap_cost=2,
    weight_byte_cost=4,
    float_depthwise_cost=5,
    int8_depthwise_cost=3,
    float_element_cost=12,
    int8_element_cost=8,
    conversion_element_cost=7,
    range_row_cost=1500,
)
"""A CPU with int8 dot products. Fitted to the latencies of whole models on AVX-512 VNNI."""


class CostModel:
    def __init__(self, kernel_costs: KernelCosts, element_counts: Mapping[SSAValue, int]):
        """`element_counts` has an entry for each value that calibration recorded."""
        self._kernel_costs, self._element_counts = kernel_costs, element_counts

    def estimate_function_cost(self, function: FuncOp) -> float:
        """Return the cost of `function` with every layer in float."""
        return OPERATOR_COST + sum(
            self.estimate_layer_cost(op, Precision.FLOAT)
            for op in function.walk()
            if isinstance(op, Layer) and get_constant(op.result) is None
        )

    def estimate_conversion_cost(self, value: SSAValue) -> float:
        """Return the cost of a QUANTIZE or a DEQUANTIZE of `value`."""
        element_cost = self._kernel_costs.conversion_element_cost
        return OPERATOR_COST + element_cost * self._count_elements(value)

    def estimate_layer_cost(self, layer: Layer, precision: Precision) -> float:
        if layer.kind == "reshape":
            return 0
        if isinstance(layer, DenseLayer | ConvolutionLayer | MatMulLayer):
            return OPERATOR_COST + self._estimate_matrix_product_cost(layer, precision)
        element_count = self._count_elements(layer.result)
        if layer.operands and not isinstance(layer, GatherLayer):
            element_count = max(element_count, self._count_elements(layer.input))
        if precision == Precision.STATIC:
            return OPERATOR_COST + element_count * self._kernel_costs.int8_element_cost
        return OPERATOR_COST + element_count * self._kernel_costs.float_element_cost

    def _estimate_matrix_product_cost(self, layer: Layer, precision: Precision) -> float:
        kernel_costs, result_element_count = self._kernel_costs, self._count_elements(layer.result)
        weight_shape = _get_nominal_shape(layer.operands[1])
        is_integer_kernel = precision in kernel_costs.multiply_add_costs
        if isinstance(layer, MatMulLayer):
            input_channel_count, tap_count = _get_nominal_shape(layer.input)[C], 1
            output_channel_count = _get_nominal_shape(layer.result)[C]
        else:
            input_channel_count, tap_count = weight_shape[C], prod(weight_shape[N + 1 : C])
            group_count = layer.groups if isinstance(layer, ConvolutionLayer) else 1
            output_channel_count = weight_shape[N] // group_count
        if isinstance(layer, ConvTransposeLayer):
            tap_count = ceil(tap_count / prod(layer.strides))
        if isinstance(layer, ConvLayer) and layer.groups > 1 and input_channel_count == 1:
            tap_cost = (
                kernel_costs.int8_depthwise_cost
                if is_integer_kernel
                else kernel_costs.float_depthwise_cost
            )
            element_cost = tap_count * tap_cost
        elif is_integer_kernel:
            tap_cost = kernel_costs.multiply_add_costs[precision] * _round_up_to_multiple(
                input_channel_count, _DOT_PRODUCT_WIDTH
            )
            tap_cost += kernel_costs.integer_tap_cost if tap_count > 1 else 0
            element_cost = tap_count * tap_cost + kernel_costs.rescale_cost
            element_cost *= _compute_padding_ratio(
                output_channel_count, kernel_costs.integer_tile_width
            )
        else:
            element_cost = tap_count * input_channel_count
            element_cost *= _compute_padding_ratio(
                output_channel_count, kernel_costs.float_tile_width
            )
        # Weight-only weights are expanded to float32 when the model is loaded.
        bytes_per_weight = precision.weight_format.bit_width / 8 if is_integer_kernel else 4
        layer_cost = result_element_count * element_cost
        layer_cost += prod(weight_shape) * bytes_per_weight * kernel_costs.weight_byte_cost
        if isinstance(layer, ConvTransposeLayer) and precision != Precision.FLOAT:
            pixel_count = result_element_count / max(weight_shape[N], 1)
            layer_cost += pixel_count * _TRANSPOSE_CONV_PIXEL_COST
        if precision in layers.DYNAMIC_RANGE_PRECISIONS:
            layer_cost += self._estimate_dynamic_range_cost(layer)
        return layer_cost

    def _estimate_dynamic_range_cost(self, layer: Layer) -> float:
        """Return the cost of computing the ranges of the input of `layer`, and quantizing it."""
        has_row_ranges = not isinstance(layer, ConvLayer) or layers.is_pointwise_conv(layer)
        row_count = self._count_elements(layer.input) / max(_get_nominal_shape(layer.input)[C], 1)
        row_cost = self._kernel_costs.range_row_cost if has_row_ranges else 0
        return 1.5 * self.estimate_conversion_cost(layer.input) + row_count * row_cost

    def _count_elements(self, value: SSAValue) -> int:
        if value in self._element_counts:
            return self._element_counts[value]
        nominal_count, producer = prod(_get_nominal_shape(value)), value.owner
        if not (isinstance(producer, Layer) and producer.operands and None in _get_shape(value)):
            return nominal_count
        # Scale by the ratio of the observed to the nominal element count of `producer.input`.
        nominal_input_count = max(prod(_get_nominal_shape(producer.input)), 1)
        observed_input_count = self._element_counts.get(producer.input, nominal_input_count)
        return nominal_count * observed_input_count // nominal_input_count


def _round_up_to_multiple(size: int, alignment: int) -> int:
    return ceil(size / alignment) * alignment


def _compute_padding_ratio(channel_count: int, tile_width: int) -> float:
    """Return padded channel count / `channel_count`. A half tile costs 2/3 of a tile."""
    if channel_count <= tile_width // 2:
        return 2 / 3 * tile_width / max(channel_count, 1)
    return _round_up_to_multiple(channel_count, tile_width) / channel_count


def _get_shape(value: SSAValue) -> tuple[int | None, ...]:
    spec = get_tensor_spec(value.type)
    return () if spec is None or spec.shape is None else spec.shape


def _get_nominal_shape(value: SSAValue) -> list[int]:
    return [_NOMINAL_DIM_SIZE if size is None else size for size in _get_shape(value)]
