"""A fast, bit-exact xDSL printer. Locations are printed with names but no source positions."""

from collections.abc import Callable, Sequence

from xdsl.dialects.builtin import FunctionType, ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, SSAValue

from opt_tool.dialects.core.constants.attribute import TensorPrinter, WeightsAttr, print_tensor
from opt_tool.dialects.core.constants.strings import quote_string
from opt_tool.dialects.core.locations import get_location_names
from opt_tool.dialects.core.tensors import Array
from opt_tool.dialects.core.xdsl_compat import get_value_name
from opt_tool.targets.names import NameAllocator

_CHUNKS_PER_WRITE = 1 << 14
_MAX_CHUNK_LENGTH = 1 << 20


class ExactPrinter(TensorPrinter):
    def __init__(
        self,
        write_text: Callable[[str], object],
        use_generic_syntax: bool,
        format_reference: Callable[[Array], str] | None,
    ):
        super().__init__(print_generic_format=use_generic_syntax)
        self._write_text = write_text
        self._format_reference = format_reference
        self._chunks: list[str] = []
        self._flush_count = 0
        # Keyed by id, because hashing an attribute is slow. The stored reference prevents id reuse.
        self._attribute_cache: dict[int, tuple[str, Attribute]] = {}
        self._name_by_value: dict[SSAValue, str] = {}
        self._name_allocator = NameAllocator()
        self._next_value_id = 0

    def print_module(self, module: ModuleOp) -> None:
        self.print_op(module)
        self._chunks.append("\n")
        self._flush_chunks()

    def format_large_tensor(self, array: Array) -> str | None:
        return None if self._format_reference is None else self._format_reference(array)

    def _flush_chunks(self) -> None:
        self._write_text("".join(self._chunks))
        self._chunks.clear()
        self._flush_count += 1

    def print_string(self, text: str, *, indent: int | None = None) -> None:
        if len(text) > _MAX_CHUNK_LENGTH:
            self._flush_chunks()
            for offset in range(0, len(text), _MAX_CHUNK_LENGTH):
                self._write_text(text[offset : offset + _MAX_CHUNK_LENGTH])
        else:
            self._chunks.append(text)

    def _print_new_line(self, indent: int | None = None, print_message: bool = True) -> None:
        if len(self._chunks) > _CHUNKS_PER_WRITE:
            self._flush_chunks()
        self._chunks.append("\n" + "  " * self._indent)

    def print_string_literal(self, string: str) -> None:
        self._chunks.append(quote_string(string))

    def print_bytes_literal(self, bytestring: bytes) -> None:
        self._chunks.append(quote_string(bytestring))

    def print_attribute(self, attribute: Attribute) -> None:
        chunks = self._chunks
        if cache_entry := self._attribute_cache.get(id(attribute)):
            chunks.append(cache_entry[0])
        elif type(attribute) is WeightsAttr:
            print_tensor(self, attribute)
        else:
            start_index, flush_count = len(chunks), self._flush_count
            super().print_attribute(attribute)
            if flush_count == self._flush_count:
                self._attribute_cache[id(attribute)] = ("".join(chunks[start_index:]), attribute)

    def print_ssa_value(self, value: SSAValue) -> str:
        name = self._get_ssa_name(value)
        self._chunks.append("%" + name)
        return name

    def _get_ssa_name(self, value: SSAValue) -> str:
        name = self._name_by_value.get(value)
        if name is None:
            name_hint = get_value_name(value)
            if not name_hint or not name_hint.isascii():
                name = str(self._next_value_id)
                self._next_value_id += 1
            else:
                name = self._name_allocator.allocate_name(name_hint)
            self._name_by_value[value] = name
        return name

    def print_op(self, op: Operation) -> None:
        if type(op) is FuncOp:
            self._name_allocator, self._next_value_id = NameAllocator(), 0
        chunks = self._chunks
        if op.results:
            chunks.append(f"%{', %'.join(map(self._get_ssa_name, op.results))} = ")
        if self.print_generic_format or type(op).print is Operation.print:
            chunks.append(f'"{op.name}"')
            self.print_op_with_default_format(op)
        else:
            chunks.append(op.name)
            op.print(self)
        if location_names := get_location_names(op.location):
            chunks.append(
                f" loc({'('.join(map(quote_string, location_names))}{')' * len(location_names)}"
            )

    def print_op_with_default_format(self, op: Operation) -> None:
        chunks, operands = self._chunks, op._operands
        chunks.append(f"(%{', %'.join(map(self._get_ssa_name, operands))})" if operands else "()")
        if op.properties:
            self._print_attribute_dict(" <{", op.properties, "}>")
        if op.regions:
            self.print_regions(op.regions)
        if op.attributes:
            self._print_attribute_dict(" {", op.attributes, "}")
        chunks.append(" : (")
        self._print_types(operands)
        if len(op.results) == 1 and type(next(iter(op.results))._type) is not FunctionType:
            chunks.append(") -> ")
            self._print_types(op.results)
        else:
            chunks.append(") -> (")
            self._print_types(op.results)
            chunks.append(")")

    def _print_types(self, values: Sequence[SSAValue]) -> None:
        for index, value in enumerate(values):
            if index:
                self._chunks.append(", ")
            self.print_attribute(value._type)

    def _print_attribute_dict(
        self, prefix: str, attributes: dict[str, Attribute], suffix: str
    ) -> None:
        self._chunks.append(prefix)
        self.print_list(attributes.items(), self._print_attr_string)
        self._chunks.append(suffix)
