"""`--debug-rules`: reports why rewrite rules did not match."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from opt_tool.cli.messages import make_message
from opt_tool.dialects.core.diagnostics import Diagnostic
from opt_tool.transforms.rewriting.tracing import MatchFailure, trace_match_failures


@contextmanager
def print_match_failures(stage_name: str, input_name: str) -> Iterator[None]:
    """Print each distinct match failure of `stage_name` on exit, even after an exception."""
    failure_lines: dict[str, None] = {}  # the driver may retry a rule on the same op

    def record_failure(failure: MatchFailure) -> None:
        remark_text = f"{stage_name}: {failure.rule_name} did not match: {failure.reason}"
        failure_lines[
            str(make_message(Diagnostic("remark", remark_text, failure.op), input_name))
        ] = None

    try:
        with trace_match_failures(record_failure):
            yield
    finally:
        for line in failure_lines:
            print(line, file=sys.stderr)
