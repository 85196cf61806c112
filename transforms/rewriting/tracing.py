"""Reporting of the precondition that made a rewrite rule fail to match."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from xdsl.ir import Operation

from opt_tool.dialects.onnx.interfaces import NotApplicable


class MatchFailure(NamedTuple):
    rule_name: str
    op: Operation
    error: NotApplicable

    @property
    def reason(self) -> str:
        """The message of `error`, or else the name of the function that raised `error`."""
        traceback = self.error.__traceback__
        if self.error.args or traceback is None:
            return str(self.error)
        while traceback.tb_next is not None:
            traceback = traceback.tb_next
        return f"{traceback.tb_frame.f_code.co_name} failed"


type MatchListener = Callable[[MatchFailure], None]

_listener = ContextVar[MatchListener | None]("match_listener", default=None)


@contextmanager
def trace_match_failures(listener: MatchListener) -> Iterator[None]:
    """Call `listener` whenever a rule raises `NotApplicable` inside the `with` block.

    A later rule may erase `MatchFailure.op`, so `listener` must read the op during the call.
    """
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report_match_failure(rule: object, op: Operation, error: NotApplicable) -> None:
    if (listener := _listener.get()) is not None:
        rule_name = getattr(rule, "__name__", type(rule).__name__)
        listener(MatchFailure(rule_name, op, error))
