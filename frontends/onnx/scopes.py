"""Name resolution within one graph or one inlined function call."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from xdsl.dialects.builtin import NoneType
from xdsl.ir import Block, SSAValue

from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.onnx.ops import NoValueOp
from opt_tool.dialects.onnx.protos import pb
from opt_tool.frontends.onnx.nodes import Node, decode_name, get_used_names, normalize_domain


def read_opsets(opset_imports: Iterable[pb.OperatorSetIdProto]) -> dict[str, int]:
    return {normalize_domain(opset.domain): opset.version for opset in opset_imports}


@dataclass
class InsertionBlock:
    """The block to which ops are appended. An inlined function uses the block of its caller."""

    block: Block
    nesting_depth: int = 0

    @cached_property
    def no_value(self) -> SSAValue:
        op = NoValueOp.create_placeholder()
        self.block.add_op(op)
        return op.results[0]


@dataclass
class Scope:
    """The names that are visible in one graph or one inlined function call."""

    insertion_block: InsertionBlock
    opsets: dict[str, int]
    nodes: Sequence[Node]
    outputs: Sequence[str]
    value_infos: Sequence[Iterable[pb.ValueInfoProto]]
    outer_scope: Scope | None = None
    """The enclosing scope, whose values a subgraph may capture."""
    depth: int = 0
    name_prefix: str = ""
    """A prefix that makes the names in an inlined call unique."""
    call_attributes: dict[str, tuple[pb.AttributeProto, Scope]] = field(default_factory=dict)
    """The call's attributes, each with its defining scope."""
    caller: Scope | None = None
    result_names: dict[str, str] = field(default_factory=dict)
    """Maps the function's output names to their names in `caller`."""
    values: dict[str, SSAValue] = field(default_factory=dict)

    def get_value(self, name: str) -> SSAValue:
        """Resolve `name` in this or an enclosing scope. The empty name is an omitted input."""
        scope: Scope | None = self
        while scope is not None:
            if name in scope.values:
                return scope.values[name]
            scope = scope.outer_scope
        if name:
            raise InputError(f"the name '{decode_name(name)}' is not defined")
        return self.insertion_block.no_value

    def get_output_value(self, name: str) -> SSAValue:
        value = self.get_value(name)
        if isinstance(value.type, NoneType):
            raise InputError(f"the output '{decode_name(name)}' has no value")
        return value

    def get_ir_name(self, name: str) -> str:
        """Return the name that the tensor `name` has in op locations."""
        if self.caller is not None and name in self.result_names:
            return self.caller.get_ir_name(self.result_names[name])
        return self.name_prefix + decode_name(name) if name else ""

    def get_declared_type(self, name: str) -> pb.TypeProto | None:
        """Return the type that the model declares for `name`, if any."""
        if name in self._value_info_by_name:
            return self._value_info_by_name[name].type
        if self.caller is not None and name in self.result_names:
            return self.caller.get_declared_type(self.result_names[name])
        return None

    def is_used(self, name: str) -> bool:
        return bool(name) and (name in self._consumed_names or name in self._output_names)

    def has_consumer(self, name: str) -> bool:
        """Whether `name` is a node's input, or the output of a subgraph or function."""
        is_nested = self.outer_scope is not None or self.caller is not None
        return name in self._consumed_names or (is_nested and name in self._output_names)

    @cached_property
    def _value_info_by_name(self) -> dict[str, pb.ValueInfoProto]:
        value_infos = (
            value_info for value_info_group in self.value_infos for value_info in value_info_group
        )
        return {
            value_info.name: value_info
            for value_info in value_infos
            if value_info.type.WhichOneof("value")
        }

    @cached_property
    def _consumed_names(self) -> set[str]:
        return {name for node in self.nodes for name in get_used_names(node)}

    @cached_property
    def _output_names(self) -> set[str]:
        return set(self.outputs)
