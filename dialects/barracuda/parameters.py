"""Layer parameters: op properties that are accessed as Python values and print as `name=value`."""

import math
import re
from collections.abc import Callable, Collection
from typing import Any, Self, overload

import numpy as np
from xdsl.dialects.builtin import DYNAMIC_INDEX, BoolAttr
from xdsl.ir import Attribute, Operation
from xdsl.parser import Parser

from opt_tool.dialects.barracuda.slots import Slots, format_slots, parse_slots
from opt_tool.dialects.core import attributes as attrs
from opt_tool.dialects.core.xdsl_compat import get_attribute_cache

REQUIRED: Any = object()

_ATTRIBUTE_BY_BOOL = {value: BoolAttr.from_bool(value) for value in (False, True)}
_VALUE_BY_KEYWORD = {"true": True, "false": False, "inf": math.inf, "nan": math.nan, "_": ""}
_IDENTIFIER_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9_]*")


class Parameter[T](property):
    """A Python view of an op's property. Subclasses `property`, so that IRDL accepts it.

    `decode` converts a parsed literal or a decoded attribute to the value, or raises ValueError.
    """

    name: str

    def __init__(
        self,
        encode: Callable[[T], Attribute],
        decode: Callable[[Any], T],
        default: T,
        convert_to_literal: Callable[[T], object] = lambda value: value,
    ):
        self.encode, self.decode, self.default, self.convert_to_literal = (
            encode,
            decode,
            default,
            convert_to_literal,
        )

    def format_value(self, value: T) -> str:
        return format_literal(self.convert_to_literal(value))

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload  # type: ignore[override]
    def __get__(self, op: None, owner: type) -> Self: ...
    @overload
    def __get__(self, op: Operation, owner: type) -> T: ...
    def __get__(self, op: Operation | None, owner: type) -> T | Self:
        if op is None:
            return self
        attribute = op.properties.get(self.name)
        if attribute is None:
            return self.default
        # Layers share attribute objects, so the decoded value is cached on the attribute.
        value_by_decoder: dict[object, T] = get_attribute_cache(attribute).setdefault(
            "_decoded", {}
        )
        if self.decode not in value_by_decoder:
            value_by_decoder[self.decode] = self.decode(attrs.decode_attribute(attribute))
        return value_by_decoder[self.decode]

    def __set__(self, op: Operation, value: T) -> None:
        if value is None or value == self.default:
            op.properties.pop(self.name, None)
        else:
            op.properties[self.name] = self.encode(value)


def _make_value_error(expected_description: str, value: object) -> ValueError:
    return ValueError(f"expected {expected_description}, got {format_literal(value)[:60]}")


def _require_type(value: Any, expected_description: str, *allowed_types: type) -> Any:
    if not isinstance(value, allowed_types):
        raise _make_value_error(expected_description, value)
    return value


def _decode_int(value: Any) -> int:
    if not DYNAMIC_INDEX <= _require_type(value, "an integer", int) < 2**63:
        raise _make_value_error("a 64-bit integer", value)
    return int(value)


def _decode_float(value: Any) -> float:
    magnitude = abs(_require_type(value, "a number", int, float))
    if magnitude > 3.5e38 and magnitude != math.inf:
        raise ValueError(f"expected a number in the float32 range, got {str(value)[:60]}")
    return float(value)


def _decode_string(value: Any) -> str:
    return str(_require_type(value, "a string", str))


def _make_list_decoder[T](decode_element: Callable[[Any], T]) -> Callable[[Any], tuple[T, ...]]:
    return lambda value: tuple(map(decode_element, _require_type(value, "a list", tuple)))


def declare_int_parameter(default: int = REQUIRED) -> Parameter[int]:
    return Parameter(attrs.make_int_attr, _decode_int, default)


def declare_ints_parameter(default: tuple[int, ...] = REQUIRED) -> Parameter[tuple[int, ...]]:
    return Parameter(attrs.make_ints_attr, _make_list_decoder(_decode_int), default)


def declare_dynamic_ints_parameter(
    default: tuple[int | None, ...] = REQUIRED,
) -> Parameter[tuple[int | None, ...]]:
    """Declare an integer list in which each `?` (None) is the next trailing scalar operand."""

    def encode_values(values: tuple[int | None, ...]) -> Attribute:
        return attrs.make_ints_attr(
            DYNAMIC_INDEX if value is None else max(value, DYNAMIC_INDEX + 1) for value in values
        )

    return Parameter(
        encode_values,
        _make_list_decoder(
            lambda value: None if value in (None, DYNAMIC_INDEX) else _decode_int(value)
        ),
        default,
    )


def declare_float_parameter(default: float = REQUIRED) -> Parameter[float]:
    return Parameter(attrs.make_float_attr, _decode_float, default)


def declare_floats_parameter(default: tuple[float, ...] = REQUIRED) -> Parameter[tuple[float, ...]]:
    return Parameter(attrs.make_floats_attr, _make_list_decoder(_decode_float), default)


def declare_bool_parameter(default: bool = False) -> Parameter[bool]:
    return Parameter(
        lambda value: _ATTRIBUTE_BY_BOOL[bool(value)],
        lambda value: bool(_require_type(value, "true or false", int)),
        default,
    )


def declare_string_parameter(
    choices: Collection[str] = (), default: str = REQUIRED
) -> Parameter[str]:
    def decode_choice(value: Any) -> str:
        if choices and value not in choices:
            raise _make_value_error(f"one of {', '.join(choices)}", value)
        return _decode_string(value)

    return Parameter(attrs.make_string_attr, decode_choice, default)


def declare_strings_parameter(default: tuple[str, ...] = REQUIRED) -> Parameter[tuple[str, ...]]:
    return Parameter(attrs.make_strings_attr, _make_list_decoder(_decode_string), default)


def _decode_slots(value: Any) -> Slots:
    return parse_slots(_require_type(value, "slot letters, such as HW", str))


def declare_slots_parameter() -> Parameter[Slots]:
    return Parameter(
        lambda value: attrs.make_string_attr(format_slots(value)),
        _decode_slots,
        REQUIRED,
        format_slots,
    )


def declare_slot_lists_parameter() -> Parameter[tuple[Slots, ...]]:
    def format_slot_lists(slot_lists: tuple[Slots, ...]) -> tuple[str, ...]:
        return tuple(map(format_slots, slot_lists))

    return Parameter(
        lambda value: attrs.make_strings_attr(format_slot_lists(value)),
        _make_list_decoder(_decode_slots),
        REQUIRED,
        format_slot_lists,
    )


def declare_slot_parameter() -> Parameter[int]:
    def decode_slot(value: Any) -> int:
        if len(slots := _decode_slots(value)) != 1:
            raise _make_value_error("one slot letter", value)
        return slots[0]

    def format_slot(slot: int) -> str:
        return format_slots([slot])

    return Parameter(
        lambda value: attrs.make_string_attr(format_slot(value)), decode_slot, REQUIRED, format_slot
    )


def declare_onnx_attribute_parameter(attribute_kind: str, default: Any) -> Parameter[Any]:
    """Declare a parameter for an ONNX attribute of type `attribute_kind`."""
    factory_by_kind: dict[str, Callable[..., Parameter[Any]]] = {
        "int": declare_int_parameter,
        "ints": declare_ints_parameter,
        "float": declare_float_parameter,
        "floats": declare_floats_parameter,
        "string": declare_string_parameter,
        "strings": declare_strings_parameter,
    }
    return factory_by_kind[attribute_kind](default=default)


def format_literal(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(format_literal, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):  # MLIR float literals require a decimal point
        with np.errstate(over="ignore"):
            mantissa, separator, exponent = str(np.float32(value)).partition("e")
        if mantissa[-1].isdigit() and "." not in mantissa:
            mantissa += ".0"
        return mantissa + separator + exponent
    if isinstance(value, str):
        if _IDENTIFIER_PATTERN.fullmatch(value) and value not in _VALUE_BY_KEYWORD:
            return value
        return str(attrs.make_string_attr(value)) if value else "_"
    return "?" if value is None else str(value)


def parse_literal(parser: Parser) -> object:
    if parser.parse_optional_punctuation("["):
        if parser.parse_optional_punctuation("]"):
            return ()
        elements = parser.parse_comma_separated_list(
            parser.Delimiter.NONE, lambda: _parse_scalar(parser)
        )
        parser.parse_punctuation("]")
        return tuple(elements)
    return _parse_scalar(parser)


def _parse_scalar(parser: Parser) -> object:
    if (identifier := parser.parse_optional_identifier()) is not None:
        return _VALUE_BY_KEYWORD.get(identifier, identifier)
    if (string_literal := parser.parse_optional_str_literal()) is not None:
        return string_literal
    if parser.parse_optional_punctuation("?"):
        return None
    sign = -1 if parser.parse_optional_punctuation("-") else 1
    return sign * (math.inf if parser.parse_optional_keyword("inf") else parser.parse_number())
