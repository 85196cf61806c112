"""Runs the command line in the test process."""

import io
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from opt_tool import cli


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str


def run_command(*arguments):
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        status = cli.run([str(argument) for argument in arguments])
    return CommandResult(status, stdout.getvalue(), stderr.getvalue())
