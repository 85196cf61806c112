"""Elementwise layers. Operands are broadcast in each slot independently."""

import math
from typing import ClassVar

import numpy as np
from xdsl.irdl import (
    operand_def,
    opt_operand_def,
    result_def,
)

from opt_tool.dialects.barracuda.layer import (
    PureLayer,
    ResultType,
    broadcast_shapes,
    create_layer_class,
    define_layer,
    require_broadcast_to_shape,
    require_operand,
    require_same_dtype,
)
from opt_tool.dialects.barracuda.parameters import (
    REQUIRED,
    declare_bool_parameter,
    declare_float_parameter,
    declare_int_parameter,
    declare_onnx_attribute_parameter,
)
from opt_tool.dialects.barracuda.slots import RANK, C
from opt_tool.dialects.core.lazy_table import LazyTable
from opt_tool.dialects.core.op_table import ELEMENTWISE_OPS, ElementwiseOpDef
from opt_tool.dialects.core.tensors import (
    TypeShape,
    get_dtype,
    get_ranked_shape,
    is_float,
    require_static_dim,
)
from opt_tool.dialects.onnx.schemas import SCHEMAS


class ElementwiseLayer(PureLayer):
    """One of `ELEMENTWISE_OPS`. `scale_bias` is `x * scale + bias`; `relu6` clips to [0, 6]."""

    DEFINITION: ClassVar[ElementwiseOpDef]

    def infer_result_types(self) -> list[ResultType]:
        operands = self.operands[:]
        if self.DEFINITION.name == "where":
            condition = operands[0]
            require_operand("condition", condition, get_dtype(condition) == "bool", "have type i1")
        data_operands = {"where": operands[1:], "pow": operands[:1]}.get(
            self.DEFINITION.name, operands
        )
        require_same_dtype(*data_operands)
        dtype = np.dtype(bool) if self.DEFINITION.returns_bool else get_dtype(data_operands[0])
        return [
            ResultType(dtype, broadcast_shapes([get_ranked_shape(operand) for operand in operands]))
        ]


class UnaryLayer(ElementwiseLayer):
    input = operand_def()
    result = result_def()


class BinaryLayer(ElementwiseLayer):
    lhs = operand_def()
    rhs = operand_def()
    result = result_def()


class WhereLayer(ElementwiseLayer):
    condition = operand_def()
    true_value = operand_def()
    false_value = operand_def()
    result = result_def()


class ScaleBiasLayer(ElementwiseLayer):
    input = operand_def()
    scale = operand_def()
    bias = operand_def()
    result = result_def()


_DEFINITION_BY_KIND = {definition.name: definition for definition in ELEMENTWISE_OPS}
_TERNARY_BASE_CLASS_BY_KIND = {"where": WhereLayer, "scale_bias": ScaleBiasLayer}


def _define_elementwise_layer(layer_kind: str) -> type[ElementwiseLayer]:
    definition = _DEFINITION_BY_KIND[layer_kind]
    schema_attributes = SCHEMAS[definition.op_type].attributes if definition.op_type else {}
    parameters = {
        attribute_name: declare_onnx_attribute_parameter(
            attribute_kind, REQUIRED if is_required else default
        )
        for attribute_name, (attribute_kind, is_required, default) in schema_attributes.items()
    }
    base_class = (
        _TERNARY_BASE_CLASS_BY_KIND.get(definition.name)
        or (UnaryLayer, BinaryLayer)[definition.arity - 1]
    )
    return create_layer_class(base_class, definition.name, DEFINITION=definition, **parameters)


ELEMENTWISE_LAYER_BY_KIND = LazyTable(_DEFINITION_BY_KIND, _define_elementwise_layer)
"""The class of each elementwise layer, by kind."""


@define_layer
class ClipLayer(PureLayer):
    name = "barracuda.clip"

    input = operand_def()
    result = result_def()

    min = declare_float_parameter(-math.inf)
    max = declare_float_parameter(math.inf)

    def infer_result_types(self) -> list[ResultType]:
        requirement = "have a float type (use min and max for integers)"
        require_operand("input", self.input, is_float(get_dtype(self.input)), requirement)
        return self.derive_result_type()


@define_layer
class CastLayer(PureLayer):
    """Converts to the result's element type. Floats are truncated toward zero."""

    name = "barracuda.cast"

    input = operand_def()
    result = result_def()

    def infer_result_types(self) -> list[ResultType]:
        return [ResultType(get_dtype(self.result), get_ranked_shape(self.input))]


class _QuantizationLayer(PureLayer):
    """`scale` and the optional `zero_point` broadcast to the shape of `input`."""

    input = operand_def()
    scale = operand_def()
    zero_point = opt_operand_def()
    result = result_def()

    def infer_result_types(self) -> list[ResultType]:
        input_value, scale, *zero_points = self.operands
        quantized_value = input_value if isinstance(self, DequantizeLayer) else self.result
        require_operand("scale", scale, is_float(get_dtype(scale)), "have a float type")
        require_same_dtype(quantized_value, *zero_points)
        for operand in (scale, *zero_points):
            require_broadcast_to_shape(operand, self._get_parameter_shape())
        return [ResultType(get_dtype(self.result), get_ranked_shape(input_value))]

    def _get_parameter_shape(self) -> TypeShape:
        """Return the shape that `scale` and `zero_point` must broadcast to."""
        return get_ranked_shape(self.input)


@define_layer
class QuantizeLayer(_QuantizationLayer):
    name = "barracuda.quantize"

    saturate = declare_bool_parameter(True)


@define_layer
class DequantizeLayer(_QuantizationLayer):
    """With `block_size`, `scale` and `zero_point` have one element per block of slot C."""

    name = "barracuda.dequantize"

    block_size = declare_int_parameter(0)

    def _get_parameter_shape(self) -> TypeShape:
        shape = get_ranked_shape(self.input)
        if not self.block_size:
            return shape
        channel_count = shape[C]
        self.require_parameter(
            "block_size",
            self.block_size > 0
            and channel_count is not None
            and channel_count % self.block_size == 0,
            f"be positive and divide the static size of slot C ({channel_count})",
        )
        return (*shape[:C], require_static_dim(channel_count) // self.block_size)


@define_layer
class DynamicQuantizeLayer(PureLayer):
    """Quantizes `input` to uint8, and also returns the computed `scale` and `zero_point`.

    The quantized range is the range of `input`, extended to contain 0.
    """

    name = "barracuda.dynamic_quantize"

    input = operand_def()
    result = result_def()
    scale = result_def()
    zero_point = result_def()

    def infer_result_types(self) -> list[ResultType]:
        dtype, uint8, unit_shape = get_dtype(self.input), np.dtype(np.uint8), (1,) * RANK
        require_operand("input", self.input, dtype == "float32", "have type f32")
        return [
            ResultType(uint8, get_ranked_shape(self.input)),
            ResultType(dtype, unit_shape),
            ResultType(uint8, unit_shape),
        ]
