"""Reading of model files, with a record of the files that were read."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, Self

_MIN_MMAP_BYTES = 1 << 18


class InputFile(NamedTuple):
    """The path of a file, and its metadata at the time it was read."""

    path: Path
    inode: int
    byte_count: int
    modification_time_ns: int

    @classmethod
    def create_from_stat(cls, path: Path, stat: os.stat_result) -> Self:
        return cls(path.absolute(), stat.st_ino, stat.st_size, stat.st_mtime_ns)

    def is_modified(self) -> bool:
        try:
            return self != self.create_from_stat(self.path, self.path.stat())
        except OSError:
            return True


_recorded_input_files: ContextVar[list[InputFile] | None] = ContextVar("input_files", default=None)
_is_mmap_enabled = ContextVar("use_mmap", default=False)


@contextmanager
def record_input_files(*, use_mmap: bool = False) -> Iterator[list[InputFile]]:
    """Collect the files that `read_file` reads.

    With `use_mmap`, files of at least `_MIN_MMAP_BYTES` are memory-mapped.
    """
    input_files: list[InputFile] = []
    with _recorded_input_files.set(input_files), _is_mmap_enabled.set(use_mmap):
        yield input_files


def read_file(path: Path, *, allow_mmap: bool = True) -> memoryview:
    """Read `path`. Copies by default, because overwriting the file changes a memory mapping."""
    with path.open("rb") as file:
        stat = os.fstat(file.fileno())
        if (input_files := _recorded_input_files.get()) is not None:
            input_files.append(InputFile.create_from_stat(path, stat))
        if allow_mmap and _is_mmap_enabled.get() and stat.st_size >= _MIN_MMAP_BYTES:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return memoryview(file.read())
