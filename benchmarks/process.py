"""Subprocesses: measured commands, and isolated calls that may crash or hang."""

import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import cast

TIMEOUT_SECONDS = 600
MEASURE_USAGE_SCRIPT = Path(__file__).with_name("measure_usage.py")
# Idle thread pools spin, which would add CPU time to every tool that imports NumPy.
SINGLE_THREAD_VARIABLES = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
ANSI_COLOR_PATTERN = re.compile(r"\x1b\[[0-9;]*m")
ERROR_DIAGNOSTIC_PATTERN = re.compile(r"(?<=: )error: .*", re.DOTALL)


class BenchmarkError(Exception):
    """A tool failed, or its result is incorrect."""


class UnsupportedModelError(BenchmarkError):
    """opt-tool rejected a model that the output format cannot represent."""


@dataclass(frozen=True)
class ResourceUsage:
    cpu_seconds: float  # user and system, including child processes
    peak_bytes: int


def try_call[T](function: Callable[..., T], *args: object) -> T | BenchmarkError:
    """Return `function(*args)`, or the BenchmarkError that it raises."""
    try:
        return function(*args)
    except BenchmarkError as failure:
        return failure


def get_last_line(process_output: str) -> str:
    return ANSI_COLOR_PATTERN.sub("", process_output).strip().rpartition("\n")[2].strip()


def measure_command(command: Sequence[object]) -> tuple[ResourceUsage, str]:
    """Run `command`, and return its resource usage and standard output."""
    program_path = shutil.which(str(command[0]))
    if program_path is None:
        raise BenchmarkError(f"{command[0]} is not installed")
    # As in an activated environment: onnx2tf resolves onnxsim through PATH.
    search_path = os.pathsep.join([os.path.dirname(program_path), os.environ.get("PATH", "")])
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as usage_file:
        child_process = subprocess.Popen(
            [
                sys.executable,
                "-IS",
                MEASURE_USAGE_SCRIPT,
                usage_file.name,
                program_path,
                *map(str, command[1:]),
            ],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            env={**os.environ, **SINGLE_THREAD_VARIABLES, "PATH": search_path},
            start_new_session=True,
        )
        try:
            stdout, stderr = child_process.communicate(timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise BenchmarkError(f"timed out after {TIMEOUT_SECONDS} s") from None
        finally:
            if child_process.poll() is None:
                os.killpg(child_process.pid, signal.SIGKILL)
                child_process.wait()
        if child_process.returncode:
            raise BenchmarkError(get_last_line(stderr))
        exit_code, cpu_seconds, peak_bytes = usage_file.read().split()
    if int(exit_code):
        error_match = ERROR_DIAGNOSTIC_PATTERN.search(stderr)
        message = error_match[0] if error_match else get_last_line(stderr) or get_last_line(stdout)
        raise BenchmarkError(message or f"exit status {exit_code}")
    return ResourceUsage(float(cpu_seconds), int(peak_bytes)), stdout


def call_in_subprocess[T](function: Callable[..., T], *args: object) -> T:
    """Call `function` in a new process, since an invalid model can crash its runtime."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "runtimes"])
    receive_connection, send_connection = context.Pipe(duplex=False)
    child_process = context.Process(target=_send_result, args=(send_connection, function, args))
    child_process.start()
    send_connection.close()
    try:
        if not receive_connection.poll(TIMEOUT_SECONDS):
            raise BenchmarkError(f"timed out after {TIMEOUT_SECONDS} s")
        call_result = receive_connection.recv()
    except EOFError:
        raise BenchmarkError(f"the process crashed in {function.__name__}") from None
    finally:
        child_process.kill()
        child_process.join()
        receive_connection.close()
    if isinstance(call_result, BenchmarkError):
        raise call_result
    return cast(T, call_result)


def _send_result(
    send_connection: Connection, function: Callable[..., object], args: tuple[object, ...]
) -> None:
    # Discard the runtimes' C++ logs, which would be interleaved with the tables.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    try:
        send_connection.send(try_call(function, *args))
    except Exception as error:  # each runtime defines different exception types
        send_connection.send(BenchmarkError(f"runtime error: {error}"))
