"""The convert-onnx-to-barracuda pass."""

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.passes import ModulePass

from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.slots import DEFAULT_SLOTS, RANK, Slots, make_slot_shape
from opt_tool.dialects.core.attributes import decode_attribute
from opt_tool.dialects.core.diagnostics import InputError, UnsupportedError
from opt_tool.dialects.core.weights import is_weight
from opt_tool.dialects.onnx.interfaces import NotApplicable
from opt_tool.dialects.onnx.ops import NoValueOp, OnnxOp
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.dialects.signature import Port
from opt_tool.transforms.layout.axis_order import LAYOUT_ATTR, get_axis_rule, is_slottable
from opt_tool.transforms.layout.layouts import get_permuted_layout
from opt_tool.transforms.lowering.builder import make_slotted_type
from opt_tool.transforms.lowering.context import LoweringContext, register_lowering
from opt_tool.transforms.lowering.conversions import LoweredValue
from opt_tool.transforms.lowering.layers import operators, shape_ops
from opt_tool.transforms.lowering.value_map import ValueMap
from opt_tool.transforms.rewriting.driver import remove_dead_code
from opt_tool.transforms.target_profile import get_profile


@dataclass(frozen=True)
class ConvertOnnxToBarracuda(ModulePass):
    """Lower each op to layers in its assigned order, or in ONNX order if it has none."""

    name = "convert-onnx-to-barracuda"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in signature.get_functions(op):
            if not signature.is_lowered(function):
                _lower_function(function)


def has_layer(op: Operation, facts: ShapeAnalysis) -> bool:
    if not isinstance(op, OnnxOp):
        return False
    if (
        is_weight(op.result)
        or shape_ops.can_lower_op(op, facts)
        or operators.can_lower_op(op, facts)
    ):
        return True
    return get_axis_rule(op, facts) is not None and op.op_type in register_lowering


def _lower_function(function: FuncOp) -> None:
    facts, source_block, target_block = ShapeAnalysis(function), function.body.block, Block()
    value_map = ValueMap(facts, get_profile(function), target_block)
    lowered_inputs = list[Port]()
    lowered_outputs = list[Port]()
    for port in signature.get_inputs(function):
        slots = _get_port_slots(port)
        if slots is None:
            argument = target_block.insert_arg(port.value.type, len(lowered_inputs))
            value_map.bind_unslotted_value(port.value, argument)
        else:
            shape = facts.require_shape(port.value)
            slot_shape = make_slot_shape(shape, slots)
            argument = target_block.insert_arg(
                make_slotted_type(facts.require_dtype(port.value), slot_shape), len(lowered_inputs)
            )
            layout = get_permuted_layout(shape, replace(port, slots=slots).perm)
            value_map.bind_lowered_value(port.value, LoweredValue(argument, slot_shape, layout))
        argument.name_hint = port.value.name_hint
        lowered_inputs.append(_make_lowered_port(port, argument, slots))
    _lower_ops(source_block, value_map)
    value_map.builder.source_op = None
    for port in signature.get_outputs(function):
        slots = _get_port_slots(port)
        if slots is None:
            value = value_map.get_unslotted_value(port.value)
        else:
            shape = facts.require_shape(port.value)
            layout = get_permuted_layout(shape, replace(port, slots=slots).perm)
            value = value_map.get_value_in_shape(
                port.value, layout, make_slot_shape(shape, slots)
            ).value
        lowered_outputs.append(_make_lowered_port(port, value, slots))
    terminator = signature.get_terminator(function)
    target_block.add_op(type(terminator).create(location=terminator.location))
    function.body.detach_block(source_block)
    function.body.add_block(target_block)
    signature.set_signature(function, lowered_inputs, lowered_outputs)
    remove_dead_code(target_block)


def _get_port_slots(port: Port) -> Slots | None:
    rank = len(port.shape or ())
    if not is_slottable(port.value) or rank > RANK:
        return None
    if LAYOUT_ATTR not in port.extra_attributes:
        return DEFAULT_SLOTS[rank]
    perm_tokens = str(decode_attribute(port.extra_attributes[LAYOUT_ATTR])).split()
    if sorted(perm_tokens) != [str(axis) for axis in range(rank)]:
        raise InputError(
            f"the {LAYOUT_ATTR} of '{port.name}' must be a permutation of {rank} axes,"
            f" not '{' '.join(perm_tokens)}'"
        )
    return tuple(DEFAULT_SLOTS[rank][perm_tokens.index(str(axis))] for axis in range(rank))


def _make_lowered_port(port: Port, value: SSAValue, slots: Slots | None) -> Port:
    extra_attributes = {
        key: attribute for key, attribute in port.extra_attributes.items() if key != LAYOUT_ATTR
    }
    return replace(port, value=value, slots=slots, extra_attributes=extra_attributes)


def _lower_ops(block: Block, value_map: ValueMap) -> None:
    """Lower every op of `block` except the terminator."""
    for op in block.ops:
        if (
            op.next_op is None
            or isinstance(op, NoValueOp)
            or (op.results and is_weight(op.results[0]))
        ):
            continue
        value_map.builder.source_op = op
        if not (isinstance(op, OnnxOp) and _try_lower_op(op, value_map)):
            _copy_op(op, value_map)


def _try_lower_op(op: OnnxOp, value_map: ValueMap) -> bool:
    facts = value_map.facts
    rule = get_axis_rule(op, facts)
    try:
        if rule is not None and op.op_type in register_lowering:
            register_lowering[op.op_type](LoweringContext(op, rule, value_map))
        elif operators.can_lower_op(op, facts):
            operators.lower_op(
                op, None if rule is None else LoweringContext(op, rule, value_map), value_map
            )
        elif shape_ops.can_lower_op(op, facts):
            shape_ops.lower_op(op, value_map)
        else:
            return False
    except NotApplicable:  # for example, `op` requires more than `RANK` slots
        return False
    return True


def _copy_op(op: Operation, value_map: ValueMap) -> None:
    """Copy `op` with its operands in ONNX order, and lower the ops in its regions."""
    if isinstance(op, CallOp):
        raise UnsupportedError(f"cannot lower the call to {op.callee}; inline the function", op)
    new_op = type(op).create(
        operands=[value_map.get_unslotted_value(operand) for operand in op.operands],
        result_types=op.result_types,
        properties=op.properties,
        attributes={key: value for key, value in op.attributes.items() if key != LAYOUT_ATTR},
        location=op.location,
        regions=[Region(_lower_body(region.block, value_map)) for region in op.regions],
    )
    for result, new_result in zip(op.results, value_map.builder.append_op(new_op).results):
        value_map.bind_unslotted_value(result, new_result)


def _lower_body(source_block: Block, value_map: ValueMap) -> Block:
    target_block = Block(arg_types=source_block.arg_types)
    for argument, new_argument in zip(source_block.args, target_block.args):
        value_map.bind_unslotted_value(argument, new_argument)
    with value_map.builder.enter_block(target_block):
        _lower_ops(source_block, value_map)
        if source_block.last_op is not None:
            _copy_op(source_block.last_op, value_map)
    return target_block
