"""Replacements for public xDSL APIs that are missing or slow.

Outside the MLIR parser and printer, this is the only module that uses xDSL's private members.
"""

from abc import ABCMeta
from collections.abc import Callable
from operator import attrgetter
from typing import Any, Self

from xdsl.ir import Attribute, Operation, OpResult, SSAValue, SSAValues
from xdsl.parser import AttrParser, Parser

_MAX_COPIED_OPERAND_COUNT = 32

get_operands: Callable[[Operation], tuple[SSAValue, ...]] = attrgetter("_operands")
"""`op.operands` without allocating a view, for code that runs on every op."""

get_attribute_cache: Callable[[Attribute], dict[str, Any]] = vars
"""Returns a per-attribute dict for decoded values. A global cache would require slow hashing."""

get_result_at: Callable[[tuple[OpResult, ...], int], OpResult] = tuple.__getitem__
"""`results[index]` without the Python-level `__getitem__` of xDSL's tuple subclass."""


class NominalMeta(ABCMeta):
    """The metaclass of IR classes that have no virtual subclasses, for a faster `isinstance`.

    xDSL's classes are abstract base classes, so a failing check searches all of their subclasses.
    """

    __instancecheck__ = type.__instancecheck__
    __subclasscheck__ = type.__subclasscheck__


def create_unchecked_attribute[T: Attribute](cls: type[T], **parameters: object) -> T:
    """Build an attribute that is known to be valid, ten times faster than calling `cls`."""
    attribute = object.__new__(cls)
    attribute.__dict__.update(parameters)
    return attribute


def set_type(value: SSAValue, type: Attribute) -> None:
    """Set the type of `value` in place. xDSL's rewriter would replace `value` with a new object."""
    value._type = type


def has_successors(op: Operation) -> bool:
    return bool(op._successors)


class _SuffixedNameHint(str):
    """A valid name hint that also stores the name's numeric suffix, which xDSL strips."""

    full_name: str

    def set_full_name(self, full_name: str) -> Self:
        self.full_name = full_name
        return self


def set_value_name(value: SSAValue, name: str) -> None:
    """Set the name hint so that `get_value_name` returns `name`, also on clones of `value`."""
    hint = SSAValue.extract_valid_name_hint(name)
    value._name_hint = name if hint == name else _SuffixedNameHint(hint).set_full_name(name)


def get_value_name(value: SSAValue) -> str:
    """Return the name of `value` in MLIR text, without `%`; empty for a numbered value."""
    hint = value._name_hint
    return hint.full_name if type(hint) is _SuffixedNameHint else hint


class UseReplacer:
    """Replaces uses in linear time. xDSL copies all of an op's operands to change one.

    An op with more than `_MAX_COPIED_OPERAND_COUNT` operands stores them in a list until
    `commit_operands` is called.
    """

    def __init__(self) -> None:
        self._uncommitted_users: list[Operation] = []

    def replace_uses(self, old_value: SSAValue, new_value: SSAValue) -> None:
        for use in tuple(old_value.uses):
            user = use.operation
            if len(user._operands) <= _MAX_COPIED_OPERAND_COUNT:
                user.operands[use.index] = new_value
                continue
            if not isinstance(user._operands, list):
                user._operands = list(user._operands)  # type: ignore[assignment]
                self._uncommitted_users.append(user)
            user._operands[use.index] = new_value  # type: ignore[index]
            old_value.remove_use(use)
            new_value.add_use(use)

    def commit_operands(self) -> None:
        for user in self._uncommitted_users:
            user._operands = SSAValues(user._operands)
        self._uncommitted_users.clear()


def get_token_text(parser: AttrParser) -> str:
    return parser._current_token.text


def resume_parsing(parser: AttrParser, text_offset: int) -> None:
    parser._resume_from(text_offset)


def parse_generic_op(parser: Parser, op_class: type[Operation]) -> Operation:
    """Parse the generic syntax that follows an op's name."""
    return parser._parse_generic_operation(op_class)


def parse_optional_operand(parser: Parser) -> SSAValue | None:
    """Parse an operand that has no type annotation. xDSL deprecates the public method."""
    return parser._parse_optional_operand_without_type()
