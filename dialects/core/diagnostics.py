"""Error types, and the collection of warnings that passes emit."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

from xdsl.ir import Operation
from xdsl.utils.lexer import Location

from opt_tool.dialects.core.locations import describe_op


class OptToolError(Exception):
    """The base class of user-facing errors. `op`, if given, is the location of the error."""

    def __init__(self, message: str, op: Operation | None = None):
        super().__init__(message)
        self.message = message
        self.op = op
        self.diagnostics: tuple[Diagnostic, ...] = ()
        """The warnings and notes that were emitted before the error."""

    def __str__(self) -> str:
        return self.message if self.op is None else f"{describe_op(self.op)}: {self.message}"


class InputError(OptToolError):
    """A file or model is malformed, is inconsistent or exceeds a limit."""


class TextError(InputError):
    """A syntax error at `position`."""

    def __init__(self, message: str, position: Location):
        super().__init__(message)
        self.position = position

    def __str__(self) -> str:
        return f"{self.position}: {self.message}"


class CheckError(OptToolError):
    """The outputs of the compiled and original models differ, or cannot be compared."""


class UsageError(OptToolError):
    """A pass, option or argument is unknown or malformed."""


class UnsupportedError(OptToolError):
    """The model is valid, but the target cannot run it exactly."""


@dataclass(frozen=True)
class Diagnostic:
    severity: Literal["warning", "note", "remark"]
    message: str
    op: Operation | None = None

    def __str__(self) -> str:
        return self.message if self.op is None else f"{describe_op(self.op)}: {self.message}"


class LoweringWarning(Diagnostic):
    """Ops remain in the `onnx` dialect. A runtime's writer legalizes them or reports an error."""


_active_diagnostics: ContextVar[list[Diagnostic] | None] = ContextVar("diagnostics", default=None)


@contextmanager
def collect_diagnostics() -> Iterator[list[Diagnostic]]:
    """Collect the diagnostics emitted within the context instead of printing them."""
    diagnostics: list[Diagnostic] = []
    token = _active_diagnostics.set(diagnostics)
    try:
        yield diagnostics
    except OptToolError as error:
        error.diagnostics = (*diagnostics, *error.diagnostics)
        raise
    finally:
        _active_diagnostics.reset(token)


def emit_diagnostic(diagnostic: Diagnostic) -> None:
    diagnostics = _active_diagnostics.get()
    if diagnostics is None:  # no collector is active, as under xdsl-opt
        print(f"{diagnostic.severity}: {diagnostic}", file=sys.stderr)
    else:
        diagnostics.append(diagnostic)


def emit_warning(message: str, op: Operation | None = None) -> None:
    emit_diagnostic(Diagnostic("warning", message, op))


def format_unknown_name(category: str, name: str, valid_names: Iterable[str]) -> str:
    """Build an error message for `name` that suggests the closest match in `valid_names`."""
    from difflib import get_close_matches

    close_matches = get_close_matches(name, list(valid_names), n=1, cutoff=0.4)
    return f"unknown {category} '{name}'" + (
        f"; did you mean '{close_matches[0]}'?" if close_matches else ""
    )


def escape_control_characters(text: str) -> str:
    """Escape line breaks and other control characters, which names in a model may contain."""
    return (
        text
        if text.isprintable()
        else "".join(
            character if character.isprintable() else repr(character)[1:-1] for character in text
        )
    )
