"""Reads and validates calibration samples, one at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager
from math import prod
from os import PathLike
from pathlib import Path
from typing import IO, Any, NamedTuple
from zipfile import BadZipFile, ZipFile
from zlib import error as ZlibError

import numpy as np

from opt_tool.checking.data import validate_inputs
from opt_tool.checking.runners import NamedValues
from opt_tool.dialects.core.diagnostics import InputError, UsageError
from opt_tool.dialects.core.tensors import Array
from opt_tool.dialects.signature import Port

type Calibration = str | PathLike[str] | NamedValues | Iterable[NamedValues]
"""An .npz file or a mapping with the samples on a new leading axis, or an iterable of samples."""

MIN_SAMPLE_COUNT = 4
_MAX_READ_BYTES = 1 << 24


class SampleStream(NamedTuple):
    samples: Iterator[NamedValues]
    sample_count: int | None


class _StackedArray(NamedTuple):
    shape: tuple[int, ...]
    slices: Iterator[Array]


@contextmanager
def open_samples(calibration: Calibration, ports: Sequence[Port]) -> Iterator[SampleStream]:
    """Open `calibration`. The samples have the original axis order and the dtypes of `ports`."""
    with ExitStack() as exit_stack:
        if isinstance(calibration, str | PathLike):
            sample_stream = _unstack_arrays(_open_npz(Path(calibration), exit_stack))
        elif isinstance(calibration, Mapping):
            arrays_by_name = {
                name: _convert_to_array(name, value) for name, value in calibration.items()
            }
            sample_stream = _unstack_arrays(
                {
                    name: _StackedArray(array.shape, iter(np.atleast_1d(array)))
                    for name, array in arrays_by_name.items()
                }
            )
        elif isinstance(calibration, Iterable):
            sample_count = len(calibration) if isinstance(calibration, Sized) else None
            sample_stream = SampleStream(iter(calibration), sample_count)
        else:
            raise UsageError(
                "calibration must be an .npz file, a dict of stacked arrays or an iterable of"
                f" dicts, not {type(calibration).__name__}"
            )
        yield sample_stream._replace(samples=_validate_samples(sample_stream.samples, ports))


def _convert_to_array(input_name: str, value: Any) -> Array:
    try:
        return np.asarray(value)
    except ValueError:
        raise InputError(
            f"calibration input '{input_name}' has an inhomogeneous shape;"
            " pass samples of different shapes as a list of dicts"
        ) from None


def _unstack_arrays(arrays_by_name: Mapping[str, _StackedArray]) -> SampleStream:
    for name, array in arrays_by_name.items():
        if not array.shape:
            raise InputError(
                f"calibration input '{name}' has no leading axis of samples: its rank is 0"
            )
    sample_counts_by_name = {name: array.shape[0] for name, array in arrays_by_name.items()}
    if len(set(sample_counts_by_name.values())) > 1:
        counts_text = ", ".join(
            f"{sample_count} for '{name}'" for name, sample_count in sample_counts_by_name.items()
        )
        raise InputError(f"the calibration inputs have differing sample counts: {counts_text}")
    sample_tuples = zip(*(array.slices for array in arrays_by_name.values()))
    return SampleStream(
        (dict(zip(arrays_by_name, sample_tuple)) for sample_tuple in sample_tuples),
        max(sample_counts_by_name.values(), default=0),
    )


@contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read '{path}': {error.strerror or error}") from error
    except (ValueError, EOFError, RuntimeError, BadZipFile, ZlibError) as error:
        raise InputError(f"'{path}' is not a valid .npz file ({error})") from error


def _open_npz(path: Path, exit_stack: ExitStack) -> dict[str, _StackedArray]:
    """Open the arrays in `path`. Unlike `numpy.load`, this reads one sample at a time."""
    with _convert_read_errors(path):
        archive = exit_stack.enter_context(ZipFile(path))
        files_by_array_name = {
            member_name.removesuffix(".npy"): exit_stack.enter_context(archive.open(member_name))
            for member_name in archive.namelist()
        }
        return {name: _open_npy(file, name, path) for name, file in files_by_array_name.items()}


def _open_npy(file: IO[bytes], array_name: str, npz_path: Path) -> _StackedArray:
    npy_format = np.lib.format
    is_version_1 = npy_format.read_magic(file) == (1, 0)
    read_header = (
        npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
    )
    shape, is_fortran_order, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError(
            f"array '{array_name}' of '{npz_path}' is pickled; only numeric arrays are read"
        )

    def read_array(array_shape: tuple[int, ...]) -> Array:
        buffer, byte_count = bytearray(), prod(array_shape) * dtype.itemsize
        with _convert_read_errors(npz_path):
            while len(buffer) < byte_count:
                if not (chunk := file.read(min(byte_count - len(buffer), _MAX_READ_BYTES))):
                    raise EOFError(f"array '{array_name}' is truncated")
                buffer += chunk
            return np.frombuffer(buffer, dtype).reshape(array_shape)

    if is_fortran_order:  # the samples are interleaved
        return _StackedArray(shape, iter(np.atleast_1d(read_array(shape[::-1]).T)))
    return _StackedArray(shape, (read_array(shape[1:]) for _ in range(shape[0] if shape else 0)))


def _validate_samples(
    samples: Iterator[NamedValues], ports: Sequence[Port]
) -> Iterator[NamedValues]:
    sample_count = 0
    for sample_index, sample in enumerate(samples):
        if not isinstance(sample, Mapping):
            raise UsageError(
                f"calibration sample {sample_index} must be a dict of arrays by input name, not"
                f" {type(sample).__name__}"
            )
        try:
            inputs = validate_inputs(sample, ports)
        except InputError as error:
            shape_hint = "; samples are stacked on a new leading axis, in ONNX order"
            raise InputError(
                f"calibration sample {sample_index}: {error.message}"
                + (shape_hint if "must have shape" in error.message else "")
            ) from None
        for name, value in inputs.items():
            sample_dtype = np.asarray(sample[name]).dtype
            if sample_dtype.kind in "biu" and np.asarray(value).dtype.kind == "f":
                raise InputError(
                    f"calibration sample {sample_index}: input '{name}' must be"
                    f" {value.dtype.name}, not {sample_dtype.name};"
                    " preprocess the samples as for inference"
                )
            # -inf is valid in an additive mask.
            if np.asarray(value).dtype.kind == "f" and not np.all(value < np.inf):
                raise InputError(
                    f"calibration sample {sample_index}: input '{name}' has NaN or +inf"
                )
        sample_count += 1
        # A generator may reuse its buffers for the next sample.
        yield {
            name: value.copy() if isinstance(value, np.ndarray) else value
            for name, value in inputs.items()
        }
    if sample_count < MIN_SAMPLE_COUNT:
        raise InputError(
            f"calibration requires at least {MIN_SAMPLE_COUNT} samples, because a quarter of them"
            f" is held out to measure accuracy, but got {sample_count}"
        )
