"""Single-pass verification. xDSL's verifier ignores dominance and prints the module on errors."""

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.traits import IsTerminator
from xdsl.utils.exceptions import VerifyException

from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.slots import RANK, get_non_unit_slots, parse_slots
from opt_tool.dialects.core.attributes import decode_attribute
from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.tensors import are_shapes_compatible, get_tensor_spec
from opt_tool.dialects.core.verification_cache import VerificationCache
from opt_tool.dialects.core.xdsl_compat import get_operands, has_successors
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.dialects.onnx.types import OptType, SeqType, UnknownType

_RETURN_OP_NAMES = ("func.return", "onnx.Return")


def verify_module(module: ModuleOp) -> None:
    """Raise InputError for the first invalid op."""
    _Verifier().visit_op(module, set())


class _Verifier:
    def __init__(self) -> None:
        self._is_terminator_by_class: dict[type[Operation], bool] = {}
        self._cache = VerificationCache()

    def visit_op(self, op: Operation, visible_values: set[SSAValue]) -> None:
        if not visible_values.issuperset(get_operands(op)):
            operand_index = next(
                i for i, value in enumerate(get_operands(op)) if value not in visible_values
            )
            raise InputError(f"operand {operand_index} is used before it is defined", op)
        try:
            self._verify_placement(op)
            if isinstance(op, OnnxOp | Layer):
                self._cache.verify_op(op)
            elif not isinstance(op, func.ReturnOp):  # xDSL would require equal return types
                op.verify_()
            if isinstance(op, func.FuncOp) and op.body.blocks:
                _verify_function(op)
        except VerifyException as error:
            raise InputError(str(error).strip().partition("\n")[0], op) from None
        for region in op.regions:
            if len(region.blocks) != 1 and not isinstance(op, func.FuncOp):
                raise InputError(
                    f"each region must be one block, got {len(region.blocks)} blocks", op
                )
            for block in region.blocks:
                self._visit_block(block, set() if isinstance(op, func.FuncOp) else visible_values)

    def _visit_block(self, block: Block, visible_values: set[SSAValue]) -> None:
        defined_values: list[SSAValue] = [*block.args]
        visible_values.update(defined_values)
        for op in block.ops:
            self.visit_op(op, visible_values)
            visible_values.update(op.results)
            defined_values += op.results
        visible_values.difference_update(defined_values)

    def _verify_placement(self, op: Operation) -> None:
        if has_successors(op):
            raise VerifyException("cannot branch to other blocks")
        op_class = type(op)
        if op_class not in self._is_terminator_by_class:
            self._is_terminator_by_class[op_class] = op_class.has_trait(IsTerminator)
        if self._is_terminator_by_class[op_class]:
            if op.next_op is not None:
                raise VerifyException("must be the last op of its block")
            parent = op.parent_op()
            if op.results or op.regions:
                raise VerifyException(
                    f"must have no results or regions, got {len(op.results)} and {len(op.regions)}"
                )
            if isinstance(parent, ModuleOp):
                raise VerifyException("must be inside a function")
            if op.name in _RETURN_OP_NAMES and not isinstance(parent, func.FuncOp):
                raise VerifyException("can only terminate a function")


def _verify_function(function: func.FuncOp) -> None:
    terminator = function.body.blocks[0].last_op
    if (block_count := len(function.body.blocks)) != 1:
        raise VerifyException(f"the body must be one block, got {block_count} blocks")
    if terminator is None or terminator.name not in _RETURN_OP_NAMES:
        last_op_name = terminator.name if terminator else "an empty block"
        raise VerifyException(
            f"the body must end in onnx.Return or func.return, got {last_op_name}"
        )
    result_types = function.function_type.outputs.data
    if len(result_types) != len(terminator.operands):
        message = f"returns {len(terminator.operands)} values, expected {len(result_types)}"
        raise InputError(message, terminator)
    for index, (expected_type, actual_type) in enumerate(
        zip(result_types, terminator.operand_types)
    ):
        if not _are_types_compatible(expected_type, actual_type):
            raise InputError(
                f"result {index} has type {actual_type}, but is declared as {expected_type}",
                terminator,
            )
    for port_kind, port_values, port_attributes in (
        ("input", function.body.block.args, function.arg_attrs),
        ("output", terminator.operands, function.res_attrs),
    ):
        if port_attributes and len(port_attributes) != len(port_values):
            raise VerifyException(
                f"has {len(port_attributes)} {port_kind} attribute dictionaries, "
                f"expected {len(port_values)} (one per {port_kind})"
            )
        for index, (value, attribute_dictionary) in enumerate(
            zip(port_values, port_attributes or ())
        ):
            try:
                _verify_port(
                    value,
                    {
                        key: decode_attribute(attribute)
                        for key, attribute in attribute_dictionary.data.items()
                    },
                )
            except ValueError as error:
                raise VerifyException(f"{port_kind} {index}: {error}") from None
    input_names: set[str] = set()
    for port in signature.get_inputs(function):
        if port.name in input_names:
            raise VerifyException(f"two inputs are named '{port.name}'")
        input_names.add(port.name)


def _are_types_compatible(lhs_type: Attribute, rhs_type: Attribute) -> bool:
    while isinstance(lhs_type, SeqType | OptType) and isinstance(rhs_type, type(lhs_type)):
        lhs_type, rhs_type = lhs_type.element, rhs_type.element
    lhs_spec, rhs_spec = get_tensor_spec(lhs_type), get_tensor_spec(rhs_type)
    if lhs_spec and rhs_spec:
        return lhs_spec.dtype == rhs_spec.dtype and are_shapes_compatible(
            lhs_spec.shape, rhs_spec.shape
        )
    return (
        lhs_type == rhs_type
        or isinstance(lhs_type, UnknownType)
        or isinstance(rhs_type, UnknownType)
    )


def _verify_port(value: SSAValue, attributes: dict[str, object]) -> None:
    for attribute_name in (signature.NAME_ATTRIBUTE, signature.SLOTS_ATTRIBUTE):
        if not isinstance(attributes.get(attribute_name, ""), str):
            raise ValueError(
                f"'{attribute_name}' must be a string, got {attributes[attribute_name]}"
            )
    spec = get_tensor_spec(value.type)
    shape = spec.shape if spec else None
    rank = None if shape is None else len(shape)
    if (slot_letters := attributes.get(signature.SLOTS_ATTRIBUTE)) is not None:
        slots = parse_slots(slot_letters)
        if shape is None or rank != RANK:
            raise ValueError(
                f"'{signature.SLOTS_ATTRIBUTE}' requires a tensor of rank {RANK}, got {value.type}"
            )
        if not set(get_non_unit_slots(shape)) <= set(slots):
            raise ValueError(
                f"slots other than '{slot_letters}' must have size 1, got {value.type}"
            )
        rank = len(slots)
    dim_params = attributes.get(signature.DIM_PARAMS_ATTRIBUTE) or ()
    for dim_param in dim_params if isinstance(dim_params, tuple) else str(dim_params).split(","):
        axis_text, separator, _ = str(dim_param).strip().partition(":")
        if not (
            isinstance(dim_param, str)
            and separator
            and axis_text.isdecimal()
            and len(axis_text) < 9
        ):
            raise ValueError(
                f"'{signature.DIM_PARAMS_ATTRIBUTE}' must contain pairs such as 0:batch, "
                f"got '{dim_param}'"
            )
        if rank is not None and int(axis_text) >= rank:
            raise ValueError(
                f"'{signature.DIM_PARAMS_ATTRIBUTE}' names axis {axis_text} of a rank-{rank} tensor"
            )
