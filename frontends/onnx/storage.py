"""Access to tensor data that is stored in the model file or in external data files."""

import mmap
import os
from pathlib import Path

from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.input_files import read_file
from opt_tool.dialects.onnx.protos import pb
from opt_tool.frontends.onnx.wire import BYTE_RANGE_KEY

# Each memory mapping uses a file descriptor, and some models have one file per tensor.
_MAX_MAPPED_FILES = 128


class TensorStorage:
    """Locates tensor data. `model_data` is the content of `path`, if weights were stripped."""

    def __init__(self, path: Path | None = None, model_data: memoryview | None = None):
        self._model_path = path
        self._model_data = model_data
        self._data_by_path: dict[Path, memoryview] = {}
        self._data_by_location: dict[str, memoryview] = {}
        self._mapped_file_count = 0

    def locate_data(self, tensor: pb.TensorProto, byte_count: int) -> memoryview:
        external_data = {field.key: field.value for field in tensor.external_data}
        if BYTE_RANGE_KEY in external_data and self._model_data is not None:
            start_text, _, end_text = str(external_data[BYTE_RANGE_KEY]).partition(":")
            return self._model_data[
                _parse_byte_count("offset", start_text) : _parse_byte_count("offset", end_text)
            ]
        location = external_data.get("location", "")
        if location not in self._data_by_location:
            self._data_by_location[location] = self._open_data_file(location)
        file_data = self._data_by_location[location]
        offset = _parse_byte_count("offset", external_data.get("offset", "0"))
        end_offset = offset + (
            _parse_byte_count("length", external_data.get("length", "0")) or byte_count
        )
        if end_offset > len(file_data):
            size_text = f"it has {len(file_data):,} bytes, but the tensor ends at {end_offset:,}"
            raise InputError(f"the external data file '{location}' is truncated: {size_text}")
        return file_data[offset:end_offset]

    def _open_data_file(self, location: str) -> memoryview:
        if not location or not isinstance(location, str) or "\0" in location:
            raise InputError(f"the external data has no valid location, got {location!r}")
        if self._model_path is None:
            raise InputError(
                f"the tensor data is in the file '{location}'; load the model from its path"
            )
        try:
            # In a download cache, the model and its data are symlinks into the same directory.
            model_directory, real_model_directory = (
                self._model_path.parent.resolve(),
                self._model_path.resolve().parent,
            )
            data_path = Path(os.path.realpath(model_directory / location))
            is_in_model_directory = (
                data_path.is_relative_to(model_directory)
                or data_path.parent == real_model_directory
            )
            if (
                Path(location).is_absolute()
                or ".." in Path(location).parts
                or not is_in_model_directory
            ):
                raise InputError(f"the external data '{location}' is outside the model's directory")
            if not data_path.is_file():
                raise InputError(f"the external data file '{location}' is missing")
            if data_path not in self._data_by_path:
                self._data_by_path[data_path] = read_file(
                    data_path, allow_mmap=self._mapped_file_count < _MAX_MAPPED_FILES
                )
                self._mapped_file_count += isinstance(self._data_by_path[data_path].obj, mmap.mmap)
        except OSError as error:
            raise InputError(f"cannot read '{location}': {error.strerror}") from error
        return self._data_by_path[data_path]


def _parse_byte_count(field_name: str, digits: str) -> int:
    if not (isinstance(digits, str) and digits.isdecimal() and len(digits) < 20):
        raise InputError(f"the external data has the invalid {field_name} {digits!r}")
    return int(digits)
