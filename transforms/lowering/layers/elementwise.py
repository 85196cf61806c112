"""Lowering of the elementwise operators."""

from functools import reduce
from math import isfinite

import numpy as np

from opt_tool.dialects.core.op_table import ELEMENTWISE_OPS
from opt_tool.dialects.core.tensors import is_float
from opt_tool.dialects.onnx.interfaces import NotApplicable
from opt_tool.transforms.lowering.context import LoweringContext, register_lowering
from opt_tool.transforms.lowering.slot_assignment import get_layout_and_shape
from opt_tool.transforms.lowering.weights import permute_constant
from opt_tool.transforms.rewriting.matchers import get_attributes

_KIND_BY_OP_TYPE = {
    definition.op_type: definition.name for definition in ELEMENTWISE_OPS if definition.op_type
} | {"Sum": "add"}


@register_lowering(*_KIND_BY_OP_TYPE)
def lower_elementwise_op(context: LoweringContext) -> None:
    op, assignment = context.op, context.assign_slots()
    layer_kind, operands = _KIND_BY_OP_TYPE[op.op_type], context.get_operands(assignment)
    if op.op_type in ("Sum", "Min", "Max"):
        if len(operands) == 1:
            return context.bind_result(operands[0], assignment)
        operands = [
            reduce(lambda lhs, rhs: context.builder.emit(layer_kind, lhs, rhs), operands[:-1]),
            operands[-1],
        ]
    context.emit_result_layer(layer_kind, operands, assignment, **get_attributes(op))


@register_lowering("Mean")
def lower_mean(context: LoweringContext) -> None:
    assignment, builder = context.assign_slots(), context.builder
    operands = context.get_operands(assignment)
    operand_count = builder.emit_scalar(
        len(operands), context.facts.require_dtype(context.op.result)
    )
    context.emit_result_layer(
        "div",
        [reduce(lambda lhs, rhs: builder.emit("add", lhs, rhs), operands), operand_count],
        assignment,
    )


@register_lowering("Clip")
def lower_clip(context: LoweringContext) -> None:
    op, facts, assignment = context.op, context.facts, context.assign_slots()
    x, dtype = context.get_input(assignment), facts.require_dtype(op.input)
    bound_by_name = {
        bound_name: bound
        for bound_name in ("min", "max")
        if (bound := op.get_optional_operand(bound_name))
    }
    array_by_bound_name = {
        bound_name: facts.get_constant(bound) for bound_name, bound in bound_by_name.items()
    }
    constant_bounds = {
        bound_name: float(array.item())
        for bound_name, array in array_by_bound_name.items()
        if array is not None and array.size == 1
    }
    # An omitted bound defaults to the largest finite value, so infinite bounds must be explicit.
    has_finite_bounds = len(constant_bounds) == len(bound_by_name) and all(
        map(isfinite, constant_bounds.values())
    )
    if is_float(dtype) and dtype.itemsize <= 4 and has_finite_bounds:
        if constant_bounds == {"min": 0, "max": 6}:
            return context.emit_result_layer("relu6", [x], assignment)
        return context.emit_result_layer("clip", [x], assignment, **constant_bounds)
    for bound_name, layer_kind in (("min", "max"), ("max", "min")):
        if bound_name in bound_by_name:
            x = context.builder.emit(layer_kind, x, context.get_operand(bound_name, assignment))
    context.bind_result(x, assignment)


@register_lowering("Cast")
def lower_cast(context: LoweringContext) -> None:
    assignment = context.assign_slots()
    context.emit_result_layer("cast", context.get_operands(assignment), assignment)


@register_lowering("QuantizeLinear", "DequantizeLinear")
def lower_quantization(context: LoweringContext) -> None:
    assignment = context.assign_slots()
    layer_kind = "quantize" if context.op.op_type == "QuantizeLinear" else "dequantize"
    context.emit_result_layer(layer_kind, context.get_operands(assignment), assignment)


@register_lowering("DynamicQuantizeLinear")
def lower_dynamic_quantization(context: LoweringContext) -> None:
    assignment = context.assign_slots()
    context.emit_result_layer("dynamic_quantize", context.get_operands(assignment), assignment)


@register_lowering("BatchNormalization")
def lower_batch_norm(context: LoweringContext) -> None:
    op, builder, assignment = context.op, context.builder, context.assign_slots()
    constant_arrays = [context.facts.get_constant(operand) for operand in op.operands[1:]]
    norm_parameters = [array.astype(np.float64) for array in constant_arrays if array is not None]
    x, dtype = context.get_input(assignment), context.facts.require_dtype(op.input)
    if len(norm_parameters) == 4:
        gamma, beta, mean, variance = norm_parameters
        with np.errstate(all="ignore"):
            scale = gamma / np.sqrt(variance + op.get_attribute("epsilon"))
            scale_and_bias = [scale.astype(dtype), (beta - mean * scale).astype(dtype)]
        # For a type of fewer than 32 bits, rounding the product and the bias separately is
        # inaccurate.
        if dtype.itemsize >= 4 and all(np.isfinite(vector).all() for vector in scale_and_bias):
            layout, shape = get_layout_and_shape(context.get_axes(1), assignment)
            constant_operands = [
                builder.emit_constant(permute_constant(vector, layout, shape))  # type: ignore[arg-type]
                for vector in scale_and_bias
            ]
            return context.emit_result_layer("scale_bias", [x, *constant_operands], assignment)
    if any(context.facts.require_dtype(operand) != dtype for operand in op.operands):
        raise NotApplicable(f"an operand does not have the input's element type {dtype}")
    gamma_operand, beta_operand, mean_operand, variance_operand = context.get_operands(
        assignment, 1
    )
    shifted_variance = builder.emit(
        "add", variance_operand, builder.emit_scalar(op.get_attribute("epsilon"), dtype)
    )
    normalized_input = builder.emit(
        "div", builder.emit("sub", x, mean_operand), builder.emit("sqrt", shifted_variance)
    )
    context.emit_result_layer(
        "scale_bias", [normalized_input, gamma_operand, beta_operand], assignment
    )
