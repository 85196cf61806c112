"""Raising of quantization and dequantization."""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import (
    DequantizeLayer,
    DynamicQuantizeLayer,
    QuantizeLayer,
)
from opt_tool.dialects.barracuda.indexing import GatherLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.linear import DenseLayer
from opt_tool.dialects.barracuda.slots import C, N, Slots, get_non_unit_slots, get_slot_sizes
from opt_tool.dialects.core.diagnostics import UnsupportedError
from opt_tool.dialects.core.tensors import (
    get_dtype,
    get_element_type,
    get_ranked_shape,
    make_tensor_type,
)
from opt_tool.dialects.core.weights import permit_input_quantization
from opt_tool.dialects.onnx.ops import create_op
from opt_tool.transforms.analysis.quantization import get_dynamic_quantizer, get_quantized_constant
from opt_tool.transforms.raising.context import RaisingContext, register_raising

type _ViewGetter = Callable[[SSAValue, Slots], SSAValue]


def emit_cast(value: SSAValue, dtype: DTypeLike, context: RaisingContext) -> SSAValue:
    if get_dtype(value) == dtype:
        return value
    return context.emit(
        "Cast", [value], dtype=dtype, to=get_element_type(np.dtype(dtype)).onnx_code
    )


def emit_quantization(
    layer: Layer, x: SSAValue, slots: Slots, context: RaisingContext, get_view: _ViewGetter
) -> SSAValue:
    """Emit the quantize or dequantize `layer` on `x`, a view with `slots`.

    `get_view` returns the views of the scale and the zero point.
    """
    dtype, parameters = get_dtype(layer.result), layer.operands[1:]
    parameter_slots = {get_non_unit_slots(get_ranked_shape(parameter)) for parameter in parameters}
    attributes = dict(layer.parameter_values)
    block_size = attributes.pop("block_size", 0)
    if block_size and C in slots:
        axis = slots.index(C)
        parameter_views = [
            _emit_block_parameter(get_view(parameter, slots), x, axis, block_size, context)
            for parameter in parameters
        ]
        attributes |= {"axis": axis, "block_size": block_size}
    elif len(parameter_slots) == 1 and len(axis_slots := parameter_slots.pop()) < 2:
        parameter_views = [get_view(parameter, axis_slots) for parameter in parameters]
        attributes["axis"] = slots.index(axis_slots[0]) if axis_slots else None
    elif isinstance(layer, QuantizeLayer):
        raise UnsupportedError(
            "ONNX requires the scale and the zero point to vary along the same single axis,"
            f" but their types are {', '.join(str(value.type) for value in parameters)}",
            layer,
        )
    else:
        operand_views = (x, *(get_view(parameter, slots) for parameter in parameters))
        float_input, scale, *zero_point = (
            emit_cast(view, np.float32, context) for view in operand_views
        )
        centered_input = (
            context.emit("Sub", [float_input, *zero_point]) if zero_point else float_input
        )
        return emit_cast(context.emit("Mul", [centered_input, scale]), dtype, context)
    if isinstance(layer, QuantizeLayer):
        op_type, is_dtype_implied = "QuantizeLinear", len(parameters) == 2 or dtype == np.uint8
    else:
        op_type, is_dtype_implied = "DequantizeLinear", dtype == get_dtype(parameters[0])
    output_dtype_code = None if is_dtype_implied else get_element_type(dtype).onnx_code
    return context.emit(
        op_type, [x, *parameter_views], dtype=dtype, output_dtype=output_dtype_code, **attributes
    )


def _emit_block_parameter(
    parameter: SSAValue, x: SSAValue, axis: int, block_size: int, context: RaisingContext
) -> SSAValue:
    """Expand `parameter` to one element per block of `x`: DequantizeLinear does not broadcast."""
    divisors = [
        block_size if input_axis == axis else 1 for input_axis in range(len(get_ranked_shape(x)))
    ]
    expanded_shape = tuple(
        size and size // divisor for size, divisor in zip(get_ranked_shape(x), divisors)
    )
    if get_ranked_shape(parameter) == expanded_shape:
        return parameter
    dtype = get_dtype(parameter)
    if get_element_type(dtype).bit_width < 8:  # Expand does not support sub-byte types
        parameter = emit_cast(parameter, np.int8, context)
    input_shape = context.emit("Shape", [x], (len(expanded_shape),), np.int64)
    shape_operand = context.emit("Div", [input_shape, context.emit_vector(divisors)])
    return emit_cast(
        context.emit("Expand", [parameter, shape_operand], expanded_shape), dtype, context
    )


def raise_quantized_gather(
    layer: GatherLayer, indices: SSAValue, slots: Slots, context: RaisingContext
) -> None:
    """Gather from the quantized constants that `layer` reads, and dequantize only the result."""
    dequantize = layer.input.owner
    assert isinstance(dequantize, DequantizeLayer)

    def emit_gather(view: SSAValue, axis: int) -> SSAValue:
        shape = list(get_ranked_shape(view))
        shape[axis] = get_ranked_shape(indices)[0]
        return context.emit("Gather", [view, indices], tuple(shape), axis=axis)

    def get_gathered_view(value: SSAValue, view_slots: Slots) -> SSAValue:
        view = context.get_view(value, view_slots)
        # Gather does not support sub-byte types
        if get_element_type(get_dtype(view)).bit_width < 8:
            view = emit_cast(view, np.int8, context)
        if value is not dequantize.input and get_ranked_shape(value)[layer.axis] == 1:
            return view
        return emit_gather(view, view_slots.index(layer.axis))

    if dequantize.block_size and layer.axis == C:
        gathered_result = emit_gather(context.get_view(layer.input, slots), slots.index(C))
    else:
        gathered_input = get_gathered_view(dequantize.input, slots)
        gathered_result = emit_quantization(
            dequantize, gathered_input, slots, context, get_gathered_view
        )
    context.bind_value(layer.result, gathered_result, slots)


@register_raising(DynamicQuantizeLayer)
def raise_dynamic_quantize(layer: DynamicQuantizeLayer, context: RaisingContext) -> None:
    slots = context.get_preferred_slots(layer.input)
    result_slot_pairs = list(zip(layer.results, (slots, (), ())))
    result_types = [
        make_tensor_type(get_dtype(layer_result), get_slot_sizes(layer_result, result_slots))
        for layer_result, result_slots in result_slot_pairs
    ]
    x = context.get_view(layer.input, slots)
    op = context.append_op(
        create_op("DynamicQuantizeLinear", [x], result_types, {}, context.location)
    )
    for (layer_result, view_slots), onnx_result in zip(result_slot_pairs, op.results):
        context.bind_value(layer_result, onnx_result, view_slots)


def emit_weights_view(layer: Layer, slots: Slots, context: RaisingContext) -> SSAValue:
    """Emit the view `slots` of the weights of `layer`, annotated with its `quantize_input`."""
    view = context.get_view(layer.operands[1], slots)
    if layer.parameter_values.get("quantize_input"):
        permit_input_quantization(view)
    return view


def emit_integer_matmul(
    layer: DenseLayer, slots: Slots, context: RaisingContext
) -> SSAValue | None:
    """Emit `layer` without its bias as a MatMulInteger, or return None if it is not eligible.

    Requires a dynamically quantized input, and 8-bit weights quantized per tensor or per output
    channel.
    """
    quantizer, quantized_weights = (
        get_dynamic_quantizer(layer.input),
        get_quantized_constant(layer.weights),
    )
    if quantizer is None or quantized_weights is None or context.dim_equality is None:
        return None
    is_per_output_channel = not quantized_weights.block_size and set(
        quantized_weights.parameter_slots
    ) <= {N}
    if not is_per_output_channel or quantized_weights.array.dtype.name not in ("int8", "uint8"):
        return None
    dequantize = layer.weights.owner
    assert isinstance(dequantize, DequantizeLayer)
    weight_scale, *weight_zero_point = (
        context.get_view(value, get_non_unit_slots(get_ranked_shape(value)))
        for value in dequantize.operands[1:]
    )
    operands = [
        context.get_view(quantizer.result, slots),
        context.get_view(dequantize.input, (C, N)),
        context.get_view(quantizer.zero_point, ()),
        *weight_zero_point,
    ]
    integer_product = context.emit(
        "MatMulInteger", operands, get_slot_sizes(layer.result, slots), np.int32
    )
    input_scale = context.get_view(quantizer.scale, ())
    combined_scale = context.emit(
        "Mul",
        [input_scale, emit_cast(weight_scale, np.float32, context)],
        get_ranked_shape(weight_scale),
    )
    return context.emit("Mul", [emit_cast(integer_product, np.float32, context), combined_scale])
