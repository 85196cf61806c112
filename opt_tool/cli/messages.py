"""Formatting of diagnostics, and their verification against `expected-error` comments."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xdsl.utils.lexer import Location

from opt_tool.dialects.core.diagnostics import (
    Diagnostic,
    OptToolError,
    TextError,
    escape_control_characters,
)
from opt_tool.dialects.core.locations import get_source_position

_EXPECTATION_PATTERN = re.compile(
    r"(?://|#)\s*expected-(error|warning|note|remark)(-re)?\s*(?:@([-+][0-9]{1,9}|above|below))?"
    r"\s*(?:\{\{(.*)\}\})?"
)


class Message(NamedTuple):
    location: Location | str
    severity: str
    text: str

    def __str__(self) -> str:
        """Format the message, escaping control characters except newlines before indented lines."""
        lines = f"{self.location}: {self.severity}: {self.text}".split("\n  ")
        return "\n  ".join(map(escape_control_characters, lines))


def make_message(diagnostic_or_error: Diagnostic | OptToolError, file_name: str) -> Message:
    """Convert `diagnostic_or_error` to a message, whose location defaults to `file_name`."""
    if isinstance(diagnostic_or_error, TextError):
        return Message(diagnostic_or_error.position, "error", diagnostic_or_error.message)
    source_location = (
        None if diagnostic_or_error.op is None else get_source_position(diagnostic_or_error.op)
    )
    severity = (
        diagnostic_or_error.severity if isinstance(diagnostic_or_error, Diagnostic) else "error"
    )
    return Message(source_location or file_name, severity, str(diagnostic_or_error))


class _Expectation(NamedTuple):
    comment_location: Location
    diagnostic_line: int
    severity: str
    text: str
    pattern: re.Pattern[str]

    def matches_message(self, message: Message) -> bool:
        return (
            message.severity == self.severity
            and (isinstance(message.location, str) or message.location.line == self.diagnostic_line)
            and self.pattern.search(message.text) is not None
        )


def _parse_expectations(
    source_text: str, file_name: str, first_line: int
) -> Iterator[_Expectation]:
    lines = source_text.split("\n")
    for line_index, line in enumerate(lines):
        if match := _EXPECTATION_PATTERN.search(line):
            severity, regex_suffix, line_offset, expected_text = match.groups()
            comment_location = Location(file_name, first_line + line_index, match.start() + 1)
            if expected_text is None:
                raise TextError(
                    f"expected-{severity} requires a message in {{{{...}}}}", comment_location
                )
            diagnostic_line_index = line_index
            if line_offset in ("above", "below"):
                while 0 <= diagnostic_line_index < len(lines) and _EXPECTATION_PATTERN.search(
                    lines[diagnostic_line_index]
                ):
                    diagnostic_line_index += 1 if line_offset == "below" else -1
            else:
                diagnostic_line_index += int(line_offset or 0)
            fragments = (
                re.split(r"\{\{(.*?)\}\}", expected_text) if regex_suffix else [expected_text]
            )
            regex_text = "".join(
                f"(?:{fragment})" if fragment_index % 2 else re.escape(fragment)
                for fragment_index, fragment in enumerate(fragments)
            )
            try:
                pattern = re.compile(regex_text)
            except re.error as error:
                raise TextError(
                    f"invalid regular expression '{regex_text}': {error.msg}", comment_location
                ) from None
            yield _Expectation(
                comment_location,
                first_line + diagnostic_line_index,
                severity,
                expected_text,
                pattern,
            )


def find_expectation_errors(
    messages: Sequence[Message], source_text: str, file_name: str, first_line: int
) -> list[Message]:
    """Return an error for each unexpected message and unmatched expectation in `source_text`."""
    unmatched_expectations = list(_parse_expectations(source_text, file_name, first_line))
    # Notes and remarks are verified only if `source_text` contains an expectation of that severity.
    checked_severities = {
        "error",
        "warning",
        *(expectation.severity for expectation in unmatched_expectations),
    }
    errors = []
    for message in messages:
        if matched_expectation := next(
            (
                candidate
                for candidate in unmatched_expectations
                if candidate.matches_message(message)
            ),
            None,
        ):
            unmatched_expectations.remove(matched_expectation)
        elif message.severity in checked_severities:
            error_text = f"unexpected {message.severity}: {message.text}"
            errors.append(Message(message.location, "error", error_text))
    return errors + [
        Message(
            expectation.comment_location,
            "error",
            f'expected {expectation.severity} "{expectation.text}" was not produced',
        )
        for expectation in unmatched_expectations
    ]
