"""Inserts `quantize` and `dequantize` pairs around static layers, and propagates parameters."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from math import prod

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.elementwise import DequantizeLayer, QuantizeLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.linear import DenseLayer
from opt_tool.dialects.barracuda.spatial import ConvolutionLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.tensors import Array, get_dtype
from opt_tool.dialects.core.xdsl_compat import set_type
from opt_tool.transforms.quantization import layers
from opt_tool.transforms.quantization.emission import LayerInserter
from opt_tool.transforms.quantization.parameters import ActivationParameters, Interval
from opt_tool.transforms.rewriting.barracuda import get_defining_layer
from opt_tool.transforms.rewriting.driver import remove_dead_code

MASK_THRESHOLD = -9e3
"""Values below this threshold, such as -10000, -1e30 and -inf, may be additive masks."""
MASK_MARGIN = 128.0
"""The offset of a replaced mask below the other elements, larger than typical attention scores."""

_ADDITIVE_KINDS = ("add", "sub")
_RESCALING_KINDS = (*_ADDITIVE_KINDS, "mul", "reduce_mean", "reduce_sum", *layers.FUSED_ACTIVATIONS)
_MIN_SUMMAND_SCALE_RATIO, _MAX_OPERAND_SCALE_RATIO = 2.0**-9, 2.0**7
"""Limits of operand scale / result scale, within the [2^-10, 2^8) that integer kernels support."""


def insert_qdq(
    static_layers: Sequence[Layer], ranges: Mapping[SSAValue, Interval]
) -> dict[Layer, ActivationParameters]:
    """Round the operands and results of `static_layers`, which must be in program order.

    Return the parameters of each layer's first operand. A value that a float layer defines is
    rounded only for its static users.
    """
    static_layer_set = set(static_layers)
    qdq_inserter = _QdqInserter(_propagate_ranges(static_layers, ranges))
    clamping_layers: set[Layer] = set()
    input_parameters_by_layer = {}
    for layer in static_layers:
        if layer not in clamping_layers:
            qdq_inserter.round_operands(layer)
            input_parameters_by_layer[layer] = qdq_inserter.parameters_by_value[layer.input]
        if (user := layers.get_clamping_user(layer)) and user in static_layer_set:
            clamping_layers.add(user)
        else:
            qdq_inserter.round_result(layer)
    return input_parameters_by_layer


class _QdqInserter:
    def __init__(self, ranges: Mapping[SSAValue, Interval]):
        self.parameters_by_value: dict[SSAValue, ActivationParameters] = {}
        """The parameters of the result of each inserted `dequantize`."""
        self._ranges_by_value = ranges
        self._rounded_values: dict[Hashable, SSAValue] = {}

    def round_operands(self, layer: Layer) -> None:
        """Round the float32 operands of `layer`, subject to `SHARED_SCALE_KINDS`."""
        required_parameters = (
            self._get_calibrated_parameters(layer.result, layer)
            if layer.kind in layers.SHARED_SCALE_KINDS
            else None
        )
        has_weights = isinstance(layer, DenseLayer | ConvolutionLayer)
        for index, value in enumerate(layer.operands[: 1 if has_weights else None]):
            existing_parameters = self.parameters_by_value.get(value)
            if layers.is_float32(value) and (
                existing_parameters is None
                or required_parameters not in (None, existing_parameters)
            ):
                is_constant = get_constant(value) is not None  # its scale depends on `layer`
                cache_key = (value, required_parameters, layer if is_constant else layer.parent)
                if cache_key not in self._rounded_values:
                    self._rounded_values[cache_key] = self._round_operand(
                        value, required_parameters, layer
                    )
                layer.operands[index] = self._rounded_values[cache_key]

    def _round_operand(
        self, value: SSAValue, required_parameters: ActivationParameters | None, layer: Layer
    ) -> SSAValue:
        inserter = LayerInserter(layer)
        if (array := get_constant(value)) is None:
            return self._emit_qdq(
                value,
                required_parameters or self._get_calibrated_parameters(value, layer),
                inserter,
            )
        array = np.nan_to_num(array if layer.kind in ("max", "min") else replace_masks(array))
        interval = float(array.min(initial=0)), float(array.max(initial=0))
        if layer.kind in _ADDITIVE_KINDS:
            min_result, max_result = self._ranges_by_value.get(layer.result, (0, 0))
            interval = _widen_interval(
                interval, (max_result - min_result) * _MIN_SUMMAND_SCALE_RATIO
            )
        parameters = required_parameters or ActivationParameters.create_for_interval(*interval)
        quantized_value = inserter.emit_constant(parameters.quantize_array(array))
        return self._emit_dequantize(quantized_value, parameters, inserter)

    def round_result(self, layer: Layer) -> None:
        if layer.kind in layers.SCALE_PRESERVING_KINDS:
            parameters = self.parameters_by_value[layer.input]
        elif layer.kind in layers.FIXED_RESULT_PARAMETERS:
            parameters = layers.FIXED_RESULT_PARAMETERS[layer.kind]
        else:
            parameters = self._get_calibrated_parameters(
                layer.result, layer, self._get_min_result_scale(layer)
            )
        uses = list(layer.result.uses)
        rounded_result = self._emit_qdq(
            layer.result, parameters, LayerInserter.create_after_definition(layer.result)
        )
        for use in uses:
            use.operation.operands[use.index] = rounded_result

    def _get_min_result_scale(self, layer: Layer) -> float:
        """Return the smallest result scale that the kernel of `layer` supports for its operands."""
        if layer.kind not in _RESCALING_KINDS:
            return 0
        if layer.input not in self.parameters_by_value:  # `layer` is fused into its producer
            producer = layer.input.owner
            assert isinstance(producer, Layer)
            return self._get_min_result_scale(producer)
        operand_scales = [
            self.parameters_by_value[value].scale
            for value in layer.operands
            if value in self.parameters_by_value
        ]
        return (
            prod(operand_scales) if layer.kind == "mul" else max(operand_scales)
        ) / _MAX_OPERAND_SCALE_RATIO

    def _get_calibrated_parameters(
        self, value: SSAValue, layer: Layer, min_scale: float = 0
    ) -> ActivationParameters:
        if value not in self._ranges_by_value:
            value_role = "result" if value is layer.result else "operand"
            raise InputError(f"the static layer's {value_role} has no 'quantization.range'", layer)
        return ActivationParameters.create_for_interval(
            *_widen_interval(self._ranges_by_value[value], 255 * min_scale)
        )

    def _emit_qdq(
        self, value: SSAValue, parameters: ActivationParameters, inserter: LayerInserter
    ) -> SSAValue:
        parameter_constants = _emit_parameters(parameters, inserter)
        quantized_value = inserter.emit_elementwise_layer(
            QuantizeLayer, "int8", value, *parameter_constants
        )
        return self._emit_dequantize(quantized_value, parameters, inserter, parameter_constants)

    def _emit_dequantize(
        self,
        quantized_value: SSAValue,
        parameters: ActivationParameters,
        inserter: LayerInserter,
        parameter_constants: Sequence[SSAValue] = (),
    ) -> SSAValue:
        parameter_constants = parameter_constants or _emit_parameters(parameters, inserter)
        dequantized_value = inserter.emit_elementwise_layer(
            DequantizeLayer, "float32", quantized_value, *parameter_constants
        )
        self.parameters_by_value[dequantized_value] = parameters
        return dequantized_value


def _propagate_ranges(
    static_layers: Sequence[Layer], ranges: Mapping[SSAValue, Interval]
) -> dict[SSAValue, Interval]:
    """Return `ranges`, adjusted for the constraints on the operand scales of `static_layers`.

    A single-use operand of a layer in `SHARED_SCALE_KINDS` has the range of the result, so that it
    is rounded only once.
    """
    propagated_ranges, static_layer_set = dict(ranges), set(static_layers)
    for layer in reversed(static_layers):
        if (result_range := propagated_ranges.get(layer.result)) is None:
            continue
        min_width = (result_range[1] - result_range[0]) * _MIN_SUMMAND_SCALE_RATIO
        for value in layer.operands:
            if layer.kind in layers.SHARED_SCALE_KINDS and value.has_one_use():
                propagated_ranges[value] = result_range
            elif layer.kind in _ADDITIVE_KINDS:
                while (
                    isinstance(producer := value.owner, Layer)
                    and producer in static_layer_set
                    and producer.kind in layers.SCALE_PRESERVING_KINDS
                ):
                    value = producer.input
                if value in propagated_ranges:
                    propagated_ranges[value] = _widen_interval(propagated_ranges[value], min_width)
    return propagated_ranges


def _widen_interval(interval: Interval, min_width: float) -> Interval:
    """Scale `interval`, extended to contain 0, so that its width is at least `min_width`."""
    min_value, max_value = min(interval[0], 0), max(interval[1], 0)
    if (interval_width := max_value - min_value) >= min_width:
        return interval
    return (
        (min_value * min_width / interval_width, max_value * min_width / interval_width)
        if interval_width
        else (0, min_width)
    )


def _emit_parameters(parameters: ActivationParameters, inserter: LayerInserter) -> list[SSAValue]:
    return [
        inserter.emit_constant(parameters.scale, np.float32),
        inserter.emit_constant(parameters.zero_point, np.int8),
    ]


def replace_masks(array: Array, margin: float = MASK_MARGIN) -> Array:
    """Replace the elements of `array` that are at most `MASK_THRESHOLD` with `-margin - m`.

    `m` is the maximum unmasked magnitude. Return `array` if a mask has a magnitude below `50 * m`.
    """
    is_mask = array <= MASK_THRESHOLD
    if not is_mask.any():
        return array
    max_unmasked_magnitude = np.abs(array[~is_mask]).max(initial=0)
    if max_unmasked_magnitude * 50 > -array[is_mask].max():
        return array
    return np.where(is_mask, np.float32(-margin - max_unmasked_magnitude), array)


def convert_ports_to_int8(function: FuncOp) -> None:
    """Remove the `quantize` that is an input's only user, and the `dequantize` of an output."""
    inputs, outputs = signature.get_inputs(function), signature.get_outputs(function)
    for port in inputs:
        if isinstance(user := port.value.get_user_of_unique_use(), QuantizeLayer):
            set_type(port.value, user.result.type)
            user.result.replace_all_uses_with(port.value)
    for index, port in enumerate(outputs):
        layer = get_defining_layer(port.value, DequantizeLayer)
        if layer and get_defining_layer(layer.input, QuantizeLayer):
            outputs[index] = replace(port, value=layer.input)
    signature.set_signature(function, inputs, outputs)
    remove_dead_code(function.body.block)


def get_port_parameters(port: signature.Port) -> ActivationParameters | None:
    """Return the per-tensor parameters of `port`, or None if it is not a quantized int8 port."""
    layer = get_defining_layer(port.value, QuantizeLayer) or next(
        (use.operation for use in port.value.uses if isinstance(use.operation, DequantizeLayer)),
        None,
    )
    if layer is None or get_dtype(port.value) != "int8":
        return None
    scale, zero_point = get_constant(layer.scale), get_constant(layer.zero_point)
    if scale is None or zero_point is None or scale.size != 1 or zero_point.size != 1:
        return None
    return ActivationParameters(scale.item(), zero_point.item())
