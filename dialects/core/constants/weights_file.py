"""The weights file (docs/stored-ir.md), for tensors that satisfy `is_large_array`."""

import struct
import zlib
from math import prod
from pathlib import Path
from typing import BinaryIO

from opt_tool.dialects.core.constants.literals import decode_bytes
from opt_tool.dialects.core.constants.mmap import iterate_chunks
from opt_tool.dialects.core.input_files import read_file
from opt_tool.dialects.core.tensors import Array, DType

FORMAT_VERSION = 1
"""The version of both the IR text and the weights file."""

_HEADER = struct.Struct("<16sI")
_MAGIC = b"opt-tool weights"
_ALIGNMENT = 64


class WeightsWriter:
    def __init__(self, file: BinaryIO):
        self._file = file
        self._byte_count = file.write(_HEADER.pack(_MAGIC, FORMAT_VERSION))
        self.fingerprint = 0
        """A checksum of all tensors written so far."""

    def add_tensor(self, array: Array) -> tuple[int, int]:
        """Append `array`, and return its offset and checksum."""
        offset = self._byte_count + self._file.write(bytes(-self._byte_count % _ALIGNMENT))
        self._byte_count, checksum = offset + array.nbytes, 0
        for chunk in iterate_chunks(array):
            chunk_bytes = chunk.view("u1").data
            self._file.write(chunk_bytes)
            checksum = zlib.crc32(chunk_bytes, checksum)
        self.fingerprint = zlib.crc32(
            struct.pack("<QI", self._byte_count, checksum), self.fingerprint
        )
        return offset, checksum


class WeightsReader:
    """Reads the weights file `file_name` in `directory`. All failures raise ValueError."""

    def __init__(self, directory: Path, file_name: str):
        self._file_name = file_name
        try:
            weights_path = (directory / file_name).resolve()
            if Path(file_name).is_absolute() or not weights_path.is_relative_to(
                directory.resolve()
            ):
                raise self._make_error("is outside the directory of the IR")
            if not weights_path.is_file():
                raise self._make_error("is missing")
            if weights_path.stat().st_size < _HEADER.size:
                raise self._make_error("is truncated")
            self._data = read_file(weights_path)
        except (OSError, RuntimeError) as error:  # RuntimeError indicates a symlink loop
            raise self._make_error(f"cannot be read: {error}") from error
        magic, version = _HEADER.unpack_from(self._data)
        if magic != _MAGIC:
            raise self._make_error("was not written by opt-tool")
        if version != FORMAT_VERSION:
            raise self._make_error(f"has format {version}, expected format {FORMAT_VERSION}")

    def read_tensor(
        self, offset: int, checksum: int, dtype: DType, shape: tuple[int, ...]
    ) -> Array:
        end_offset = offset + prod(shape) * dtype.itemsize
        if end_offset > len(self._data):
            raise self._make_error(
                f"is truncated: expected at least {end_offset:,} bytes, got {len(self._data):,}"
            )
        tensor_bytes = self._data[offset:end_offset]
        if zlib.crc32(tensor_bytes) != checksum:
            raise self._make_error(f"does not match this IR: checksum mismatch at offset {offset}")
        return decode_bytes(tensor_bytes, dtype).reshape(shape)

    def _make_error(self, reason: str) -> ValueError:
        return ValueError(f"weights file '{self._file_name}' {reason}")
