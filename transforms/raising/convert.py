"""The convert-barracuda-to-onnx pass."""

from dataclasses import dataclass, replace
from functools import cache

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.passes import ModulePass

from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.layer import ActivatedLayer, Layer
from opt_tool.dialects.barracuda.slots import ALL_SLOTS, get_slot_sizes
from opt_tool.dialects.core.attributes import make_ints_attr
from opt_tool.dialects.core.locations import derive_location
from opt_tool.dialects.core.permutations import is_identity
from opt_tool.dialects.core.tensors import get_dtype, make_tensor_type
from opt_tool.dialects.signature import Port
from opt_tool.transforms.analysis.dim_equality import DimEqualityAnalysis
from opt_tool.transforms.raising.context import (
    RAISING_FUNCTION_BY_LAYER_CLASS,
    RaisingContext,
    RaisingFunction,
)
from opt_tool.transforms.raising.layers import elementwise
from opt_tool.transforms.rewriting.driver import remove_dead_code


@dataclass(frozen=True)
class ConvertBarracudaToOnnx(ModulePass):
    """Raise layers to standard ONNX. Inputs and outputs keep the axis order of their slots."""

    name = "convert-barracuda-to-onnx"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in list(signature.get_functions(op)):
            if signature.is_lowered(function):
                op.body.block.insert_op_before(_raise_function(function), function)
                op.body.block.detach_op(function)


def raise_module(module: ModuleOp) -> ModuleOp:
    """Return a raised copy of `module`, or `module` itself if it has no lowered function."""
    lowered_functions = [
        function for function in signature.get_functions(module) if signature.is_lowered(function)
    ]
    if not lowered_functions:
        return module
    ops = [
        _raise_function(op) if isinstance(op, FuncOp) and op in lowered_functions else op.clone()
        for op in module.ops
    ]
    return ModuleOp(ops, dict(module.attributes))


def _raise_function(function: FuncOp) -> FuncOp:
    block = Block()
    context = RaisingContext(block, DimEqualityAnalysis(function))
    input_ports = list[Port]()
    output_ports = list[Port]()
    for port in signature.get_inputs(function):
        slots = tuple(sorted(port.slots or ()))
        if port.slots is None:
            argument = context.unslotted_values[port.value] = block.insert_arg(
                port.value.type, len(input_ports)
            )
        else:
            argument_type = make_tensor_type(
                get_dtype(port.value), get_slot_sizes(port.value, slots)
            )
            argument = block.insert_arg(argument_type, len(input_ports))
            context.bind_value(port.value, argument, slots)
        input_ports.append(_make_raised_port(port, argument))
    _raise_ops(function.body.block, context)
    for port in signature.get_outputs(function):
        slots = tuple(sorted(port.slots or ()))
        output_value = (
            context.get_unslotted_value(port.value)
            if port.slots is None
            else context.get_view(port.value, slots)
        )
        output_ports.append(_make_raised_port(port, output_value))
    block.add_op(signature.get_terminator(function).create())
    raised_function = function.clone_without_regions()
    raised_function.body.add_block(block)
    signature.set_signature(raised_function, input_ports, output_ports)
    remove_dead_code(block)
    return raised_function


def _make_raised_port(port: Port, value: SSAValue) -> Port:
    if port.slots is None:
        return replace(port, value=value)
    dim_names = {
        new_axis: port.dim_names[old_axis]
        for new_axis, old_axis in enumerate(port.perm)
        if old_axis in port.dim_names
    }
    extra_attributes = {
        key: attribute
        for key, attribute in port.extra_attributes.items()
        if key != signature.PERM_ATTRIBUTE
    }
    if not is_identity(port.total_perm):
        extra_attributes[signature.PERM_ATTRIBUTE] = make_ints_attr(port.total_perm)
    return replace(
        port, value=value, slots=None, dim_names=dim_names, extra_attributes=extra_attributes
    )


@cache
def get_raising_function(layer_class: type[Layer]) -> RaisingFunction:
    return next(
        RAISING_FUNCTION_BY_LAYER_CLASS[base_class]
        for base_class in layer_class.__mro__
        if base_class in RAISING_FUNCTION_BY_LAYER_CLASS
    )


def _raise_ops(block: Block, context: RaisingContext) -> None:
    """Raise every op of `block` except the terminator."""
    for op in block.ops:
        if isinstance(op, Layer):
            context.location = derive_location(op)
            for operand in op.operands:
                if operand in context.unslotted_values:  # a rank-8 result of a non-layer op
                    context.bind_value(operand, context.unslotted_values[operand], ALL_SLOTS)
            get_raising_function(type(op))(op, context)
            if isinstance(op, ActivatedLayer) and op.activation != "none":
                slots = context.get_preferred_slots(op.result)
                context.bind_value(
                    op.result,
                    elementwise.emit_activation(
                        op.activation, context.get_view(op.result, slots), context
                    ),
                    slots,
                )
        elif op.next_op is not None:
            _copy_op(op, context)


def _copy_op(op: Operation, context: RaisingContext) -> None:
    new_op = type(op).create(
        operands=[context.get_unslotted_value(operand) for operand in op.operands],
        result_types=op.result_types,
        properties=op.properties,
        attributes=op.attributes,
        location=op.location,
        regions=[Region(_raise_body(region.block, context)) for region in op.regions],
    )
    context.append_op(new_op)
    context.unslotted_values.update(zip(op.results, new_op.results))


def _raise_body(source_block: Block, context: RaisingContext) -> Block:
    target_block = Block(arg_types=source_block.arg_types)
    context.unslotted_values.update(zip(source_block.args, target_block.args))
    with context.enter_block(target_block):
        _raise_ops(source_block, context)
        if source_block.last_op is not None:
            _copy_op(source_block.last_op, context)
    return target_block
