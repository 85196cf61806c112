"""Chunked access to memory-mapped weights. The pages of each chunk are released after use."""

import mmap
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opt_tool.dialects.core.tensors import Array

_MIN_RELEASE_BYTES = 1 << 16
_CHUNK_ELEMENT_COUNT = 1 << 18


def get_mmap(array: Array) -> mmap.mmap | None:
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, mmap.mmap) else None


def release_pages(array: Array) -> None:
    """Release the resident pages of a memory-mapped `array`, which reload on the next access."""
    mapping = get_mmap(array) if array.nbytes >= _MIN_RELEASE_BYTES else None
    if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
        base_address = byte_bounds(np.frombuffer(mapping, np.uint8))[0]
        start_offset, end_offset = (address - base_address for address in byte_bounds(array))
        start_offset -= start_offset % mmap.PAGESIZE
        mapping.madvise(mmap.MADV_DONTNEED, start_offset, end_offset - start_offset)


def iterate_chunks(array: Array) -> Iterator[Array]:
    """Yield `array` in row-major order as contiguous vectors, releasing their pages."""
    if array.flags.c_contiguous:
        flat_array = array.reshape(-1)
        for start_index in range(0, flat_array.size, _CHUNK_ELEMENT_COUNT):
            yield flat_array[start_index : start_index + _CHUNK_ELEMENT_COUNT]
            release_pages(flat_array[start_index : start_index + _CHUNK_ELEMENT_COUNT])
    else:
        yield from map(_flatten_view, _split_into_chunks(array))
        release_pages(array)


def _split_into_chunks(array: Array) -> Iterator[Array]:
    """Yield consecutive views of `array`, each of at most `_CHUNK_ELEMENT_COUNT` elements."""
    row_size = array.size // len(array)
    if row_size > _CHUNK_ELEMENT_COUNT:
        for row in array:
            yield from _split_into_chunks(row)
    else:
        for start_index in range(0, len(array), _CHUNK_ELEMENT_COUNT // row_size):
            yield array[start_index : start_index + _CHUNK_ELEMENT_COUNT // row_size]


def _flatten_view(view: Array) -> Array:
    if view.size < 1 << 16 or view.strides[-1] < 1024 or view.shape[-1] > view.size >> 4:
        return np.ascontiguousarray(view).reshape(-1)
    # NumPy incurs a cache miss per element of a transposed matrix; tiling is 3 times as fast.
    contiguous_copy = np.empty(view.shape, view.dtype)
    for start_index in range(0, view.shape[-1], 16):
        contiguous_copy[..., start_index : start_index + 16] = view[
            ..., start_index : start_index + 16
        ]
    return contiguous_copy.reshape(-1)


def multiply_in_chunks(array: Array, factors: Array) -> Array:
    """Compute `array * factors`, releasing the mapped pages of `array` after each chunk."""
    if not _is_mapped_with_multiple_chunks(array):
        product: Array = array * factors
        return product
    product = np.empty_like(array, np.result_type(array, factors))
    for array_chunk, factor_chunk, product_chunk in _iterate_chunks_in_file_order(
        array, np.broadcast_to(factors, array.shape), product
    ):
        np.multiply(array_chunk, factor_chunk, out=product_chunk)
    return product


def reshape_in_chunks(array: Array, shape: tuple[int, ...]) -> Array:
    """Reshape `array` to `shape`. Any copy is chunked, and releases each chunk's mapped pages."""
    if not _is_mapped_with_multiple_chunks(array):
        return array.reshape(shape)
    with suppress(ValueError):
        return array.reshape(shape, copy=False)
    array_copy = np.empty(array.shape, array.dtype)
    for input_chunk, output_chunk in _iterate_chunks_in_file_order(array, array_copy):
        output_chunk[...] = input_chunk
    return array_copy.reshape(shape)


def get_memory_axis_order(array: Array) -> Array:
    """Return the axes of `array` by decreasing stride, the order for sequential reads."""
    return np.argsort([-stride for stride in array.strides])


def _is_mapped_with_multiple_chunks(array: Array) -> bool:
    return array.size > _CHUNK_ELEMENT_COUNT and get_mmap(array) is not None


def _iterate_chunks_in_file_order(
    mapped_array: Array, *other_arrays: Array
) -> Iterator[tuple[Array, ...]]:
    """Yield matching chunks of equally shaped arrays, releasing each chunk of `mapped_array`."""
    file_axis_order = get_memory_axis_order(mapped_array)
    for chunks in zip(
        *(
            _split_into_chunks(array.transpose(file_axis_order))
            for array in (mapped_array, *other_arrays)
        )
    ):
        yield chunks
        release_pages(chunks[0])
