"""The result of a legality check: the reason for a failure, and the hints to resolve it."""

from typing import NamedTuple

INPUT_SHAPE_HINT = "make the input shapes static with --input-shape"
DIM_OR_INPUT_SHAPE_HINT = "make the input shapes static with --dim or --input-shape"


class CheckFailure(NamedTuple):
    reason: str
    hint: str = ""
    """A command-line option that resolves the failure, other than static input shapes."""
    shape_hint: str = ""
    """The hint to make the input shapes static. Empty if static shapes are not a fix."""
    requires_static_sizes: bool = False
    """Whether a dynamic size can cause the failure."""

    def add_shape_hint(self) -> CheckFailure:
        return self._replace(shape_hint=INPUT_SHAPE_HINT, requires_static_sizes=True)

    def format_hints(self) -> str:
        return ", or else ".join(filter(None, (self.shape_hint, self.hint)))

    def format_message(self) -> str:
        return "; ".join(filter(None, (self.reason, self.format_hints())))


type CheckResult = CheckFailure | str | None
"""None if the check passes. A string is the reason of a failure that has no other fields."""


def convert_to_check_failure(failure: CheckFailure | str) -> CheckFailure:
    return CheckFailure(failure) if isinstance(failure, str) else failure
