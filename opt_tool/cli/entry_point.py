"""The entry point. Only `main` changes process state, so `run` can be called in-process."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from io import TextIOWrapper
from typing import NoReturn

from opt_tool.cli.arguments import parse_arguments
from opt_tool.cli.dataclass_cache import install_dataclass_cache

_SIGINT_STATUS, _SIGPIPE_STATUS = 130, 141  # the shell convention: 128 + the signal number


def run(argv: Sequence[str]) -> int:
    """Execute the command line `argv`, and return its exit status."""
    try:
        arguments = parse_arguments(argv)
    except SystemExit as exit_request:
        return int(exit_request.code or 0)
    from opt_tool.cli.command import Command

    return Command(arguments).execute_command()


def run_without_traceback(argv: Sequence[str]) -> int:
    """Call `run(argv)`, and convert any exception to an exit status and a one-line message."""
    try:
        exit_status = run(argv)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _SIGINT_STATUS
    except BrokenPipeError:
        return _SIGPIPE_STATUS
    except Exception as error:
        _report_crash(error)
        return 1
    return exit_status


def main() -> NoReturn:
    gc.disable()  # the IR stays reachable until exit, so garbage collection frees nothing
    install_dataclass_cache()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # avoids thread pool startup
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that partial files are removed
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    exit_status = run_without_traceback(sys.argv[1:])
    with suppress(OSError):
        sys.stderr.flush()
    os._exit(exit_status)  # skips deallocating the IR, which would dominate a short run


def _report_crash(error: Exception) -> None:
    import traceback

    if os.environ.get("OPT_TOOL_TRACEBACK"):
        traceback.print_exception(error)
    if isinstance(error, MemoryError):
        message = "out of memory"
    elif isinstance(error, OSError):
        message = str(error)
    else:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        error_summary = traceback.format_exception_only(error)[0].strip().partition("\n")[0][:300]
        location = f"{os.path.basename(frame.filename)}:{frame.lineno}"
        hint = "OPT_TOOL_TRACEBACK=1 prints the traceback"
        message = f"internal error at {location}: {error_summary} ({hint})"
    print(f"opt-tool: error: {message}", file=sys.stderr)
