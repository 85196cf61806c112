"""Writing the weights file of an `.mlir` file. Existing files stay valid if writing fails.

A weights file is named by a hash of its content, so replacing the `.mlir` commits both files
atomically. No existing weights file is overwritten or deleted: a copy of an earlier `.mlir`, under
any name and in any directory, may reference it.
"""

import filecmp
import glob
import os
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO, Self

from opt_tool.dialects.core.constants.strings import quote_string
from opt_tool.dialects.core.constants.syntax import STORED_PREFIX
from opt_tool.dialects.core.constants.weights_file import WeightsWriter
from opt_tool.dialects.core.tensors import Array
from opt_tool.targets.files import make_temporary_path

_NAME_PLACEHOLDER = "\0"  # the printer escapes every other NUL character


class WeightsFile:
    """The weights file for `text_path`. It is created only if a tensor is added."""

    def __init__(self, text_path: Path):
        self._text_path = text_path
        self._temporary_path = make_temporary_path(text_path)
        self._file: BinaryIO | None = None
        self._writer: WeightsWriter | None = None
        self._reference_by_array_id: dict[int, tuple[str, Array]] = {}
        self._text_inode = _get_inode(text_path)
        self._file_name = ""
        self._created_path: Path | None = None

    def __enter__(self) -> Self:
        return self

    def add_tensor(self, array: Array) -> str:
        """Store `array`, and return the MLIR text that references it."""
        if self._writer is None:
            self._file = self._temporary_path.open("xb")
            self._writer = WeightsWriter(self._file)
        if id(array) not in self._reference_by_array_id:
            offset, checksum = self._writer.add_tensor(array)
            reference = f"{STORED_PREFIX}<{_NAME_PLACEHOLDER}, {offset}, 0x{checksum:08X}>"
            # keeps `array` alive, so that its id is not reused
            self._reference_by_array_id[id(array)] = (reference, array)
        return self._reference_by_array_id[id(array)][0]

    def commit_file(self) -> None:
        """Rename the temporary file to its final name, or reuse a file with the same content."""
        if self._file is None or self._writer is None:
            return
        self._file.close()
        for fingerprint in count(self._writer.fingerprint):
            self._file_name = f"{self._text_path.name}.{fingerprint % 2**32:08x}.weights"
            weights_path = self._text_path.with_name(self._file_name)
            if not os.path.lexists(weights_path):
                self._created_path = self._temporary_path.replace(weights_path)
                return
            if (
                weights_path.is_file()
                and not weights_path.is_symlink()
                and filecmp.cmp(weights_path, self._temporary_path, False)
            ):
                return

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        if self._file is not None:
            # `commit_file` already raised any close error, or another exception is propagating.
            with suppress(OSError):
                self._file.close()
            self._temporary_path.unlink(missing_ok=True)
        # Keep the weights file if an interrupt occurred after the `.mlir` was replaced.
        if (
            exception_type
            and self._created_path
            and _get_inode(self._text_path) == self._text_inode
        ):
            self._created_path.unlink(missing_ok=True)

    def find_superseded_files(self) -> list[Path]:
        """Return the other weights files that were written for the same `text_path`."""
        pattern = f"{glob.escape(self._text_path.name)}.{'[0-9a-f]' * 8}.weights"
        return sorted(
            path for path in self._text_path.parent.glob(pattern) if path.name != self._file_name
        )

    def substitute_file_name(self, text: str) -> str:
        return text.replace(_NAME_PLACEHOLDER, quote_string(self._file_name))


def _get_inode(path: Path) -> int | None:
    return path.stat().st_ino if os.path.exists(path) else None
