"""A precision for each layer, and the pass that applies these precisions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import isfinite

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.passes import ModulePass

from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.core.attributes import decode_attribute
from opt_tool.dialects.core.diagnostics import InputError, UsageError, format_unknown_name
from opt_tool.transforms.quantization import layers
from opt_tool.transforms.quantization.layers import Precision, WeightGroup
from opt_tool.transforms.quantization.parameters import Interval, WeightFormat
from opt_tool.transforms.quantization.qdq import convert_ports_to_int8, insert_qdq
from opt_tool.transforms.quantization.rounding import QuantizedWeights, round_weights
from opt_tool.transforms.quantization.weights import WeightEmitter
from opt_tool.transforms.rewriting.driver import remove_dead_code

_PRECISION_ATTRIBUTE, _RANGE_ATTRIBUTE = "quantization.precision", "quantization.range"


@dataclass(frozen=True)
class QuantizationPlan:
    """Values are keyed by their index in `list_values`, so that a plan also applies to a clone."""

    precisions: Mapping[int, Precision]
    """Keyed by the result of each layer. Other layers are not quantized."""
    ranges: Mapping[int, Interval] = field(default_factory=dict)
    """Required for the operands and results of static layers."""
    weights: Mapping[int, QuantizedWeights] = field(default_factory=dict)
    """Keyed by the result of each group's first layer. Other weights are rounded to nearest."""
    has_int8_ports: bool = False


def list_values(function: FuncOp) -> list[SSAValue]:
    return [
        value
        for op in function.walk()
        for values in (op.results, *(region.block.args for region in op.regions))
        for value in values
    ]


def apply_plan(function: FuncOp, plan: QuantizationPlan) -> None:
    indexed_values, weight_groups_by_layer = (
        list_values(function),
        layers.find_weight_groups(function),
    )
    precisions_by_layer = {
        layer: precision
        for index, precision in sorted(plan.precisions.items())
        if precision != Precision.FLOAT and isinstance(layer := indexed_values[index].owner, Layer)
    }
    for layer, precision in precisions_by_layer.items():
        if not is_precision_supported(layer, precision, weight_groups_by_layer.get(layer)):
            raise InputError(f"the layer does not support the precision '{precision}'", layer)
    weights_by_result = {indexed_values[index]: weights for index, weights in plan.weights.items()}
    input_parameters_by_layer = insert_qdq(
        [
            layer
            for layer, precision in precisions_by_layer.items()
            if precision == Precision.STATIC
        ],
        {indexed_values[index]: interval for index, interval in plan.ranges.items()},
    )
    weight_emitter = WeightEmitter()
    weights_cache: dict[tuple[WeightGroup, WeightFormat], QuantizedWeights] = {}
    for layer, precision in precisions_by_layer.items():
        # A static lookup or matmul has a per-tensor constant operand, which `insert_qdq` rounded.
        if (weight_group := weight_groups_by_layer.get(layer)) and layers.get_weight_constant(
            layer
        ):
            cache_key = (weight_group, precision.weight_format)
            if cache_key not in weights_cache:
                weights = weights_by_result.get(weight_group.layers[0].result)
                weights_cache[cache_key] = weights or round_weights(
                    weight_group.matrix, precision.weight_format
                )
            weight_emitter.quantize_layer(
                layer, precision, weights_cache[cache_key], input_parameters_by_layer.get(layer)
            )
    remove_dead_code(function.body.block)
    if plan.has_int8_ports:
        convert_ports_to_int8(function)


def is_precision_supported(
    layer: Layer, precision: Precision, weight_group: WeightGroup | None
) -> bool:
    match precision:
        case Precision.STATIC:
            has_usable_weights = (
                weight_group is not None or layers.get_weight_constant(layer) is None
            )
            return layers.supports_static_int8(layer) and has_usable_weights
        case Precision.DYNAMIC:
            return weight_group is not None and layers.supports_dynamic_range(layer)
        case Precision.INT4 | Precision.INT4_PER_ROW:
            return weight_group is not None and layers.supports_int4(weight_group)
    return weight_group is not None or precision == Precision.FLOAT


@dataclass(frozen=True)
class ApplyQuantization(ModulePass):
    """Quantize layers as their `quantization.precision` and `quantization.range` specify."""

    name = "apply-quantization"
    changes_model = True

    default: str = "float"
    """The precision of each layer that has no attribute and supports it."""
    int8_io: bool = False
    """Make the inputs and outputs of static layers at the model's boundary int8."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.default not in Precision:
            raise UsageError(format_unknown_name("precision", self.default, list(Precision)))
        for function in signature.get_functions(op):
            apply_plan(function, self._extract_plan(function))

    def _extract_plan(self, function: FuncOp) -> QuantizationPlan:
        """Read the plan from the attributes in `function`, and remove those attributes."""
        indices_by_value = {value: index for index, value in enumerate(list_values(function))}
        weight_groups_by_layer, default_precision = (
            layers.find_weight_groups(function),
            Precision(self.default),
        )
        precisions_by_index, ranges_by_index = {}, {}
        inputs = signature.get_inputs(function)
        for port in inputs:
            if attribute := port.extra_attributes.pop(_RANGE_ATTRIBUTE, None):
                ranges_by_index[indices_by_value[port.value]] = _decode_range(attribute, function)
                signature.set_signature(function, inputs, signature.get_outputs(function))
        for op in function.walk():
            if not isinstance(op, Layer):
                continue
            if attribute := op.attributes.pop(_RANGE_ATTRIBUTE, None):
                ranges_by_index[indices_by_value[op.result]] = _decode_range(attribute, op)
            if attribute := op.attributes.pop(_PRECISION_ATTRIBUTE, None):
                if (precision_name := decode_attribute(attribute)) not in Precision:
                    raise InputError(
                        format_unknown_name("precision", str(precision_name), Precision), op
                    )
                precisions_by_index[indices_by_value[op.result]] = Precision(precision_name)
            elif is_precision_supported(op, default_precision, weight_groups_by_layer.get(op)):
                precisions_by_index[indices_by_value[op.result]] = default_precision
        return QuantizationPlan(precisions_by_index, ranges_by_index, has_int8_ports=self.int8_io)


def _decode_range(attribute: Attribute, op: Operation) -> Interval:
    match decode_attribute(attribute):
        case (float(min_value), float(max_value)) if min_value <= max_value and isfinite(
            max_value - min_value
        ):
            return min_value, max_value
    raise InputError(f"'{_RANGE_ATTRIBUTE}' must be finite [low, high], got {attribute}", op)
