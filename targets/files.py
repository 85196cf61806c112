"""Atomic replacement of output files, with a check that no input file is overwritten."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from opt_tool.dialects.core.diagnostics import OptToolError, UsageError

_protected_paths: ContextVar[tuple[Path, ...]] = ContextVar("protected_paths", default=())


@contextmanager
def protect_files(paths: Iterable[Path]) -> Iterator[None]:
    """In this context, a write to a file in `paths`, or to a link to it, raises a UsageError."""
    with _protected_paths.set((*_protected_paths.get(), *paths)):
        yield


def is_same_file(first_path: Path, second_path: Path) -> bool:
    """Return whether `first_path` and `second_path` refer to one regular file, existing or not."""
    if os.path.exists(first_path) and os.path.exists(second_path):
        return first_path.is_file() and first_path.samefile(second_path)
    return first_path.resolve() == second_path.resolve()


def require_not_input(output_path: Path, input_paths: Iterable[Path]) -> None:
    if os.path.exists(output_path) and any(
        is_same_file(output_path, input_path) for input_path in input_paths
    ):
        raise UsageError(
            f"writing '{output_path}' would overwrite an input file; use a different path"
        )


def make_temporary_path(path: Path) -> Path:
    return path.with_name(f".{os.urandom(6).hex()}.part")


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` on success, and is deleted on an exception."""
    require_not_input(path, _protected_paths.get())
    try:
        if path.exists() and not path.is_file():  # a device or a pipe cannot be replaced
            with path.open("wb") as file:
                yield file
            return
        resolved_path = path.resolve()
        temporary_path = make_temporary_path(resolved_path)
        try:
            with temporary_path.open("xb") as file:
                yield file
            with suppress(FileNotFoundError):
                temporary_path.chmod(stat.S_IMODE(resolved_path.stat().st_mode))
            temporary_path.replace(resolved_path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OptToolError(f"cannot write '{path}': {error.strerror or error}") from error
