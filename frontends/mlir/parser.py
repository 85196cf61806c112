"""xDSL's parser, with bit-exact constants, resource limits, node names and source positions."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self, cast

from xdsl.dialects.builtin import (
    BytesAttr,
    DenseArrayBase,
    FileLineColLoc,
    IntAttr,
    LocationAttr,
    ModuleOp,
    StringAttr,
    UnknownLoc,
)
from xdsl.ir import Attribute, AttributeInvT, Operation, Region, SSAValue, TypeAttribute
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.utils.lexer import Input, Location, Span
from xdsl.utils.mlir_lexer import MLIRTokenKind as TokenKind

from opt_tool.dialects.barracuda import LAYERS
from opt_tool.dialects.context import create_context
from opt_tool.dialects.core.attributes import make_ints_attr
from opt_tool.dialects.core.constants import literals
from opt_tool.dialects.core.constants.attribute import make_weights_attr
from opt_tool.dialects.core.constants.strings import unquote_string
from opt_tool.dialects.core.constants.syntax import parse_optional_array
from opt_tool.dialects.core.diagnostics import format_unknown_name
from opt_tool.dialects.core.locations import get_location_names, make_location
from opt_tool.dialects.core.tensors import ELEMENT_TYPES, make_tensor_type
from opt_tool.dialects.core.xdsl_compat import create_unchecked_attribute, set_value_name
from opt_tool.frontends.mlir.lexer import SUFFIX_ID_PATTERN, Lexer

MAX_NESTING_DEPTH = 64
"""The maximum combined nesting depth of regions, attributes and types."""
NESTING_ERROR_MESSAGE = f"nesting exceeds the limit of {MAX_NESTING_DEPTH} levels"
MAX_ALIAS_LENGTH, MAX_ALIAS_DEPTH = 1 << 16, 8
"""Limits on the expansion of an alias that uses other aliases, which can grow exponentially."""

_MAX_CACHED_TEXT_LENGTH = 2000
_FLOAT_ARRAY_PATTERN = re.compile(r"<(b?f16|f32|f64): ([^<>]++)>")
_SIMPLE_TENSOR_TYPE_PATTERN = re.compile(r"tensor<((?:(?:[0-9]{1,18}|\?)x)*+)([a-zA-Z0-9]++)>")
_INTEGER_LIST_PATTERN = re.compile(r"\[(-?[0-9]{1,18}(?:, -?[0-9]{1,18})*+)\]")
_TYPED_NUMBER_PATTERN = re.compile(r"-?[0-9][-+.0-9e]*+ : (?:si64|i64|f32)(?=[,}\]])")
_ELEMENT_TYPES_BY_NAME = {str(element_type.type): element_type for element_type in ELEMENT_TYPES}
_ELEMENT_TYPES_BY_NAME |= {
    f"si{bit_width}": _ELEMENT_TYPES_BY_NAME[f"i{bit_width}"] for bit_width in (2, 4, 8, 16, 32, 64)
}
_FLAT_DICTIONARY_PATTERN = r"\{[^{}#\"\n/]*+(?:\"[^\"\\\n]*+\"[^{}#\"\n/]*+)*+\}"
_FLAT_PROPERTIES_PATTERN = re.compile(f"<{_FLAT_DICTIONARY_PATTERN}>")
_FLAT_ATTRIBUTES_PATTERN = re.compile(_FLAT_DICTIONARY_PATTERN)
_ALIAS_PATTERN = re.compile(f"[#!]{SUFFIX_ID_PATTERN}")
_LOCATION_ALIAS_PATTERN = re.compile(rf"^(#{SUFFIX_ID_PATTERN}) = (?=loc\()", re.MULTILINE)


class _ValueTable(dict[str, tuple[SSAValue, ...]]):
    """A value table that is truncated after each region. xDSL's per-region copy is quadratic."""

    def copy(self) -> Self:
        return self


class ExactParser(Parser):
    def __init__(self, text: str, file_name: str, first_line: int):
        super().__init__(create_context(), "", file_name)
        self._parser_state.lexer = Lexer(Input(text, file_name))
        self.ssa_values = _ValueTable()
        self._text = text
        self._file_name = StringAttr(file_name)
        self._nesting_depth = 0
        self._parse_cache: dict[str, Any] = {}
        self._length_and_depth_by_alias: dict[str, tuple[int, int]] = {}
        self._last_offset, self._line_number, self._line_start_offset = 0, first_line, 0

    def parse_file(self) -> ModuleOp:
        self._resume_from(0)
        if self._current_token.kind is TokenKind.EOF:
            self.raise_error("the input is empty", 0)
        return self.parse_module()

    def get_position(self, offset: int) -> Location:
        """Return the line and column of `offset`, scanning only from the previous call's offset."""
        text, last_offset = self._text, self._last_offset
        if offset < last_offset:
            self._line_number -= text.count("\n", offset, last_offset)
            self._line_start_offset = text.rfind("\n", 0, offset) + 1
        elif newline_count := text.count("\n", last_offset, offset):
            self._line_number += newline_count
            self._line_start_offset = text.rfind("\n", last_offset, offset) + 1
        self._last_offset = offset
        return Location(
            self._file_name.data, self._line_number, offset - self._line_start_offset + 1
        )

    def _make_source_location(self, offset: int) -> FileLineColLoc:
        _, line, column = self.get_position(offset)
        return create_unchecked_attribute(
            FileLineColLoc,
            filename=self._file_name,
            line=create_unchecked_attribute(IntAttr, data=line),
            column=create_unchecked_attribute(IntAttr, data=column),
        )

    def _parse_nested_element[T](self, parse_function: Callable[[], T]) -> T:
        if self._nesting_depth == MAX_NESTING_DEPTH:
            self.raise_error(NESTING_ERROR_MESSAGE)
        self._nesting_depth += 1
        parse_result = parse_function()
        self._nesting_depth -= 1
        return parse_result

    def _parse_cached_element[T](
        self, pattern: re.Pattern[str], parse_function: Callable[[], T]
    ) -> T:
        """Parse each distinct text that matches `pattern` only once."""
        match = pattern.match(self._text, self.pos, self.pos + _MAX_CACHED_TEXT_LENGTH)
        if match is None:
            return parse_function()
        parse_result: T | None = self._parse_cache.get(match[0])
        if parse_result is None:
            parse_result = self._parse_cache[match[0]] = parse_function()
        else:
            self._resume_from(match.end())
        return parse_result

    def parse_optional_characters(self, text: str) -> str | None:
        """Consume the next token if it equals `text`.

        This method is a hot path, so it bypasses xDSL's accessors.
        """
        state = self._parser_state
        span = state.current_token.span
        if span.end - span.start != len(text) or not self._text.startswith(text, span.start):
            return None
        state.current_token = state.lexer.lex()
        return text

    # Types and attributes

    def parse_optional_type(self) -> TypeAttribute | None:
        match = _SIMPLE_TENSOR_TYPE_PATTERN.match(self._text, self.pos)
        if match is None or match[2] not in _ELEMENT_TYPES_BY_NAME:
            return self._parse_nested_element(super().parse_optional_type)
        if match[0] not in self._parse_cache:
            shape = tuple(None if size == "?" else int(size) for size in match[1].split("x")[:-1])
            self._parse_cache[match[0]] = make_tensor_type(
                _ELEMENT_TYPES_BY_NAME[match[2]].dtype, shape
            )
        self._resume_from(match.end())
        return cast(TypeAttribute, self._parse_cache[match[0]])

    def parse_shape_dimension(self, allow_dynamic: bool = True) -> int:
        start_offset = self.pos
        size = super().parse_shape_dimension(allow_dynamic)
        if size >> 63 > 0:
            self.raise_error(f"dimension {size} must fit in 63 bits", start_offset)
        return size

    def parse_optional_attribute(self) -> Attribute | None:
        if match := _INTEGER_LIST_PATTERN.match(self._text, self.pos):
            self._resume_from(match.end())
            return make_ints_attr(map(int, match[1].split(",")))
        array = parse_optional_array(self)
        if array is not None:
            return make_weights_attr(array)
        parse_function = super().parse_optional_attribute
        return self._parse_cached_element(
            _TYPED_NUMBER_PATTERN, lambda: self._parse_nested_element(parse_function)
        )

    def _parse_builtin_densearray_attr(self) -> DenseArrayBase | None:
        """Parse a dense array, including hexadecimal floats, which xDSL prints but cannot parse."""
        match = _FLOAT_ARRAY_PATTERN.match(self._text, self.pos)
        if match is None:
            return super()._parse_builtin_densearray_attr()
        element_type = _ELEMENT_TYPES_BY_NAME[match[1]]
        array = literals.parse_array(
            f"[{match[2]}]", element_type.dtype, (match[2].count(",") + 1,)
        )
        self._resume_from(match.end())
        return DenseArrayBase.new([element_type.type, BytesAttr(array.tobytes())])

    def _parse_alias_def(self) -> None:
        start_offset, alias_name = self.pos, self._current_token.text
        super()._parse_alias_def()  # type: ignore[no-untyped-call]
        if isinstance(self.attribute_aliases[alias_name], LocationAttr):
            return
        definition_text = self._text[start_offset + len(alias_name) : self.pos]
        lengths_and_depths = [
            self._length_and_depth_by_alias[alias]
            for alias in _ALIAS_PATTERN.findall(definition_text)
            if alias in self._length_and_depth_by_alias
        ]
        expanded_length = len(definition_text) + sum(length for length, _ in lengths_and_depths)
        alias_depth = 1 + max((depth for _, depth in lengths_and_depths), default=0)
        if lengths_and_depths and (
            expanded_length > MAX_ALIAS_LENGTH or alias_depth > MAX_ALIAS_DEPTH
        ):
            limit_text = f"{MAX_ALIAS_LENGTH:,} characters or {MAX_ALIAS_DEPTH} levels of aliases"
            self.raise_error(
                f"the expansion of {alias_name} exceeds the limit of {limit_text}", start_offset
            )
        self._length_and_depth_by_alias[alias_name] = (expanded_length, alias_depth)

    def parse_optional_properties_dict(self) -> dict[str, Attribute]:
        return dict(
            self._parse_cached_element(
                _FLAT_PROPERTIES_PATTERN, super().parse_optional_properties_dict
            )
        )

    def parse_optional_attr_dict(self) -> dict[str, Attribute]:
        return dict(
            self._parse_cached_element(_FLAT_ATTRIBUTES_PATTERN, super().parse_optional_attr_dict)
        )

    def parse_optional_str_literal(self) -> str | None:
        token = self._parse_optional_token(TokenKind.STRING_LIT)
        return None if token is None else cast(str, unquote_string(token.text))

    # Locations

    def _parse_location(self) -> LocationAttr:
        """Parse nested name locations iteratively, because each result adds a nesting level."""
        location_names: list[str] = []
        while self._current_token.kind is TokenKind.STRING_LIT and self._is_next_character("("):
            location_names.append(self.parse_str_literal())
            self.parse_punctuation("(")
        if self._current_token.kind is TokenKind.HASH_IDENT:
            innermost_location = self._parse_nested_element(self._parse_location_alias)
        else:
            innermost_location = self._parse_nested_element(super()._parse_location)
        for _ in location_names:
            self.parse_punctuation(")")
        return (
            make_location(*location_names, *get_location_names(innermost_location))
            if location_names
            else innermost_location
        )

    def _is_next_character(self, character: str) -> bool:
        return self._text.startswith(character, self._current_token.span.end)

    @cached_property
    def _offset_by_location_alias(self) -> dict[str, int]:
        return {match[1]: match.end() for match in _LOCATION_ALIAS_PATTERN.finditer(self._text)}

    def _parse_location_alias(self) -> LocationAttr:
        """Resolve a location alias. mlir-opt prints the definition after the uses."""
        alias_token = self._consume_token()
        if alias_token.text not in self._parse_cache:
            if alias_token.text not in self._offset_by_location_alias:
                self.raise_error(f"undefined location '{alias_token.text}'", alias_token.span)
            self._resume_from(self._offset_by_location_alias[alias_token.text])
            self._parse_cache[alias_token.text] = self.parse_optional_location() or UnknownLoc()
            self._resume_from(alias_token.span.end)
        return cast(LocationAttr, self._parse_cache[alias_token.text])

    # Ops and values

    def parse_operation(self) -> Operation:
        source_location = self._make_source_location(self.pos)
        op = super().parse_operation()
        location_names = get_location_names(op.location) or [""]
        for attribute_dictionary in (op.attributes, op.properties):
            if isinstance(node_name := attribute_dictionary.get("onnx_node_name"), StringAttr):
                location_names[0] = node_name.data
                del attribute_dictionary["onnx_node_name"]
        op.location = make_location(*location_names, source_location=source_location)
        return op

    def _get_op_by_name(self, name: str) -> type[Operation]:
        dialect_name, _, layer_kind = name.partition(".")
        if dialect_name == "barracuda" and layer_kind in LAYERS:
            return LAYERS[layer_kind]  # a lookup in `self.ctx` would create every layer class
        op_class = self.ctx.get_optional_op(name, dialect_stack=self._parser_state.dialect_stack)
        if op_class is None:
            op_names = (op.name for op in self.ctx.loaded_ops)
            name_offset = max(self._text.rfind(name, 0, self.lexer.pos), 0)
            self.raise_error(format_unknown_name("op", name[:100], op_names), name_offset)
        return op_class

    def parse_optional_region(
        self, arguments: Sequence[Parser.Argument] | None = None
    ) -> Region | None:
        outer_value_count, parse_function = len(self.ssa_values), super().parse_optional_region
        region = self._parse_nested_element(lambda: parse_function(arguments))
        while len(self.ssa_values) > outer_value_count:
            self.ssa_values.popitem()
        return region

    def resolve_operand(
        self, operand: UnresolvedOperand, type: AttributeInvT
    ) -> SSAValue[AttributeInvT]:
        value = self._get_value(operand)
        if value.type is not type and value.type != type:
            self.raise_error(f"{operand.span.text} is a {value.type}, not a {type}", operand.span)
        return cast(SSAValue[AttributeInvT], value)

    def _parse_optional_operand_without_type(self) -> SSAValue | None:
        operand = self.parse_optional_unresolved_operand()
        return None if operand is None else self._get_value(operand)

    def _get_value(self, operand: UnresolvedOperand) -> SSAValue:
        name = operand.span.text
        values = self.ssa_values.get(name[1:])
        if values is None:
            self.raise_error(f"{name} is used before it is defined", operand.span)
        if operand.index >= len(values):
            self.raise_error(f"{name} has no result #{operand.index}", operand.span)
        return values[operand.index]

    def _register_ssa_definition(self, name: str, values: Sequence[SSAValue], span: Span) -> None:
        if name in self.ssa_values:
            self.raise_error(f"%{name} is already defined", span)
        self._define_values(name, tuple(values))

    def _define_values(self, name: str, values: tuple[SSAValue, ...]) -> None:
        self.ssa_values[name] = values
        if not name.isdecimal():
            for value in values:
                set_value_name(value, name)
