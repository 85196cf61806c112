"""Lowering to an `OperatorLayer`, with a slot for each axis of each tensor."""

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.operators import OPERATOR_LAYERS_BY_OP_TYPE
from opt_tool.dialects.barracuda.slots import DEFAULT_SLOTS, RANK, Slots, make_slot_shape
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.dialects.onnx.types import is_omitted
from opt_tool.transforms.layout.axis_order import is_slottable
from opt_tool.transforms.layout.layouts import ONNX_ORDER
from opt_tool.transforms.lowering.builder import make_slotted_type
from opt_tool.transforms.lowering.context import LoweringContext
from opt_tool.transforms.lowering.conversions import LoweredValue
from opt_tool.transforms.lowering.slot_assignment import SlotAssignment
from opt_tool.transforms.lowering.value_map import ValueMap


def can_lower_op(op: OnnxOp, facts: ShapeAnalysis) -> bool:
    return op.op_type in OPERATOR_LAYERS_BY_OP_TYPE and all(
        is_omitted(value) or (is_slottable(value) and len(facts.require_shape(value)) <= RANK)
        for value in (*op.operands, *op.results)
    )


def lower_op(op: OnnxOp, context: LoweringContext | None, value_map: ValueMap) -> None:
    """Lower `op`. Tensors with axes in the rule use the assigned order; others use ONNX order."""
    facts, operand_count = value_map.facts, len(op.operands)
    tensors = (*op.operands, *op.results)
    slots_by_tensor = list[Slots]()
    assignment_by_tensor = dict[int, SlotAssignment]()
    for tensor_index, value in enumerate(tensors):
        slots_by_tensor.append(
            () if is_omitted(value) else DEFAULT_SLOTS[len(facts.require_shape(value))]
        )
        if context is not None and context.rule.tensors[tensor_index] is not None:
            labels = [label for label, _ in context.get_axes(tensor_index)]
            assignment_by_tensor[tensor_index] = {
                slot: [factor]
                for slot, factor in zip(slots_by_tensor[tensor_index], context.get_factors(*labels))
            }
            slots_by_tensor[tensor_index] = tuple(
                context.get_slot(assignment_by_tensor[tensor_index], label) for label in labels
            )

    def get_operand(tensor_index: int, value: SSAValue) -> SSAValue:
        if context is not None and tensor_index in assignment_by_tensor:
            return context.get_operand(tensor_index, assignment_by_tensor[tensor_index])
        return (
            value_map.get_unslotted_value(value)
            if is_omitted(value)
            else value_map.get_value_in_onnx_order(value).value
        )

    operands = [get_operand(tensor_index, value) for tensor_index, value in enumerate(op.operands)]
    result_shapes = [
        make_slot_shape(facts.get_shape(result) or (), result_slots)
        for result, result_slots in zip(op.results, slots_by_tensor[operand_count:])
    ]
    result_types = [
        result.type if is_omitted(result) else make_slotted_type(facts.require_dtype(result), shape)
        for result, shape in zip(op.results, result_shapes)
    ]
    layer = OPERATOR_LAYERS_BY_OP_TYPE[op.op_type].create_from_operands(
        *operands, types=result_types, location=op.location, slots=tuple(slots_by_tensor)
    )
    layer.properties.update(op.properties)
    for result_index, result in enumerate(value_map.builder.append_op(layer).results):
        if context is not None and operand_count + result_index in assignment_by_tensor:
            context.bind_result(
                result, assignment_by_tensor[operand_count + result_index], result_index
            )
        elif not is_omitted(result):
            value_map.bind_lowered_value(
                op.results[result_index],
                LoweredValue(result, result_shapes[result_index], ONNX_ORDER),
            )
