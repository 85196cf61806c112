"""Lowering of the matrix products. The name of the layout constraint selects the layer."""

from typing import NamedTuple

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.slots import C, H, N, W
from opt_tool.dialects.core.weights import permits_input_quantization
from opt_tool.dialects.onnx.operators.linear import MATMUL_OPS
from opt_tool.transforms.lowering.context import LoweringContext, register_lowering
from opt_tool.transforms.lowering.slot_assignment import SlotAssignment


class _OperandMapping(NamedTuple):
    """The operand indices and axis labels of the op that map to the layer's operands and axes."""

    lhs_index: int
    rhs_index: int
    row_label: str
    column_label: str


_UNSWAPPED_MAPPING, _SWAPPED_MAPPING = (
    _OperandMapping(0, 1, "m", "n"),
    _OperandMapping(1, 0, "n", "m"),
)


@register_lowering(*MATMUL_OPS)
def lower_matrix_product(context: LoweringContext) -> None:
    operand_order, _, variant = context.constraint.name.partition(" ")
    operand_mapping = _SWAPPED_MAPPING if operand_order == "swapped" else _UNSWAPPED_MAPPING
    if variant == "dense":
        _lower_to_dense(context, operand_mapping)
    else:
        _lower_to_matmul(
            context,
            operand_mapping,
            is_per_head=variant == "heads",
            is_rhs_transposed=variant == "transposed",
        )


def _lower_to_dense(context: LoweringContext, operand_mapping: _OperandMapping) -> None:
    contraction_factors = context.get_factors("k")
    batch_slots = context.assign_slots(
        excluded_labels=("k", operand_mapping.column_label), reserved_slot_count=1
    )
    assignment = batch_slots | {C: context.get_factors(operand_mapping.column_label)}
    operands = [
        context.get_operand(operand_mapping.lhs_index, batch_slots | {C: contraction_factors}),
        context.get_operand(operand_mapping.rhs_index, {N: assignment[C], C: contraction_factors}),
    ]
    can_quantize_input = permits_input_quantization(context.op.operands[operand_mapping.rhs_index])
    if _has_column_bias(context, operand_mapping.column_label):
        operands.append(context.get_operand("C", assignment))
        return context.emit_result_layer(
            "dense", operands, assignment, quantize_input=can_quantize_input
        )
    _emit_matrix_product(context, "dense", operands, assignment, quantize_input=can_quantize_input)


def _lower_to_matmul(
    context: LoweringContext,
    operand_mapping: _OperandMapping,
    *,
    is_per_head: bool,
    is_rhs_transposed: bool,
) -> None:
    contraction_factors = context.get_factors("k")
    if is_per_head:
        last_contraction_index = max(
            factor_index
            for factor_index, factor in enumerate(context.axis_order)
            if factor.label == "k"
        )
        batch_slots = {
            H: [
                factor
                for factor in context.axis_order[:last_contraction_index]
                if factor.label == operand_mapping.column_label
            ]
        }
        row_factors = [
            factor
            for factor in context.axis_order
            if factor.label not in ("k", operand_mapping.column_label)
        ]
        column_factors = list(context.axis_order[last_contraction_index + 1 :])
    else:
        batch_slots = context.assign_slots(excluded_labels=("m", "k", "n"), reserved_slot_count=2)
        row_factors = context.get_factors(operand_mapping.row_label)
        column_factors = context.get_factors(operand_mapping.column_label)
    rhs_slots = (
        {W: column_factors, C: contraction_factors}
        if is_rhs_transposed
        else {W: contraction_factors, C: column_factors}
    )
    operands = [
        context.get_operand(
            operand_mapping.lhs_index, batch_slots | {W: row_factors, C: contraction_factors}
        ),
        context.get_operand(operand_mapping.rhs_index, batch_slots | rhs_slots),
    ]
    _emit_matrix_product(
        context,
        "matmul",
        operands,
        batch_slots | {W: row_factors, C: column_factors},
        transpose_right=is_rhs_transposed,
    )


def _has_column_bias(context: LoweringContext, column_label: str) -> bool:
    """Return whether the op is a Gemm with alpha = beta = 1 and one bias element per column."""
    op = context.op
    if (
        op.op_type != "Gemm"
        or op.bias is None
        or (op.get_attribute("alpha"), op.get_attribute("beta")) != (1, 1)
    ):
        return False
    expected_axes = [
        (label, size)
        for label, size in context.get_result_axes()
        if label == column_label and size != 1
    ]
    return [(label, size) for label, size in context.get_axes(2) if size != 1] == expected_axes


def _emit_matrix_product(
    context: LoweringContext,
    layer_kind: str,
    operands: list[SSAValue],
    assignment: SlotAssignment,
    **parameters: bool,
) -> None:
    """Emit the matrix product, followed by the alpha scaling and the bias of a Gemm."""
    op, builder = context.op, context.builder
    if op.op_type == "MatMul" or (op.get_attribute("alpha") == 1 and op.bias is None):
        return context.emit_result_layer(layer_kind, operands, assignment, **parameters)

    def emit_scale(value: SSAValue, factor: float) -> SSAValue:
        dtype = context.facts.require_dtype(op.result)
        return (
            value if factor == 1 else builder.emit("mul", value, builder.emit_scalar(factor, dtype))
        )

    scaled_product = emit_scale(
        builder.emit(layer_kind, *operands, **parameters), op.get_attribute("alpha")
    )
    if op.bias is None or op.get_attribute("beta") == 0:
        return context.bind_result(scaled_product, assignment)
    bias = context.get_operand("C", assignment)
    context.emit_result_layer(
        "add", [scaled_product, emit_scale(bias, op.get_attribute("beta"))], assignment
    )
