"""Raising of the elementwise layers."""

import math

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import (
    ELEMENTWISE_LAYER_BY_KIND,
    CastLayer,
    ClipLayer,
    DequantizeLayer,
    ElementwiseLayer,
    QuantizeLayer,
)
from opt_tool.dialects.barracuda.layer import Layer, broadcast_shapes
from opt_tool.dialects.barracuda.slots import Slots
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import (
    get_byte_size,
    get_dtype,
    get_element_type,
    get_ranked_shape,
)
from opt_tool.transforms.raising.context import RaisingContext, register_raising
from opt_tool.transforms.raising.layers.quantization import emit_quantization


def emit_activation(
    layer_kind: str, x: SSAValue, context: RaisingContext, **attributes: float
) -> SSAValue:
    if layer_kind == "relu6":
        return _emit_clip(x, 0, 6, context)
    if layer_kind == "swish":  # the Swish operator requires opset 24
        alpha = attributes.get("alpha", 1)
        scaled_input = (
            x
            if alpha == 1
            else context.emit("Mul", [x, context.emit_constant(alpha, get_dtype(x))])
        )
        return context.emit("Mul", [x, context.emit("Sigmoid", [scaled_input])])
    return context.emit(ELEMENTWISE_LAYER_BY_KIND[layer_kind].DEFINITION.op_type or "", [x])


def _emit_clip(
    x: SSAValue, min_value: float, max_value: float, context: RaisingContext
) -> SSAValue:
    bound_pairs = zip((min_value, max_value), (-math.inf, math.inf))
    bound_operands = [
        None if bound == infinite_bound else context.emit_constant(bound, get_dtype(x))
        for bound, infinite_bound in bound_pairs
    ]
    return context.emit("Clip", [x, *bound_operands])


@register_raising(ElementwiseLayer)
def raise_elementwise_layer(layer: ElementwiseLayer, context: RaisingContext) -> None:
    slots, layer_kind = context.select_common_slots(layer.operands[:]), layer.DEFINITION.name
    full_rank_operand = (
        layer.input if layer_kind == "prelu" else max(layer.operands, key=get_byte_size)
    )
    operands = [
        (context.get_view if operand is full_rank_operand else context.get_broadcast_view)(
            operand, slots
        )
        for operand in layer.operands
    ]
    if layer_kind in ("relu6", "swish"):
        context.bind_value(
            layer.result,
            emit_activation(layer_kind, operands[0], context, **layer.parameter_values),
            slots,
        )
    elif layer_kind == "scale_bias":
        scaled_input = context.emit("Mul", operands[:2], _infer_broadcast_shape(*operands[:2]))
        context.emit_result_op(layer, "Add", [scaled_input, operands[2]], slots)
    else:
        context.emit_result_op(
            layer, layer.DEFINITION.op_type or "", operands, slots, **layer.parameter_values
        )


def _infer_broadcast_shape(lhs: SSAValue, rhs: SSAValue) -> tuple[int | None, ...]:
    shapes = get_ranked_shape(lhs), get_ranked_shape(rhs)
    rank = max(map(len, shapes))
    return broadcast_shapes([(1,) * (rank - len(shape)) + shape for shape in shapes])


@register_raising(ClipLayer)
def raise_clip(layer: ClipLayer, context: RaisingContext) -> None:
    slots = context.get_preferred_slots(layer.input)
    x = context.get_view(layer.input, slots)
    context.bind_value(layer.result, _emit_clip(x, layer.min, layer.max, context), slots)


@register_raising(CastLayer, QuantizeLayer, DequantizeLayer)
def raise_type_conversion(layer: Layer, context: RaisingContext) -> None:
    def emit_view(slots: Slots) -> SSAValue:
        x, dtype = context.get_view(layer.input, slots), get_dtype(layer.result)
        if isinstance(layer, CastLayer):
            return context.emit("Cast", [x], dtype=dtype, to=get_element_type(dtype).onnx_code)
        return emit_quantization(layer, x, slots, context, context.get_view)

    if get_constant(layer.input) is not None:  # permute a weight at compile time
        context.defer_layer(layer, emit_view)
    else:
        slots = context.get_preferred_slots(layer.input)
        context.bind_value(layer.result, emit_view(slots), slots)
