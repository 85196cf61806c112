"""Compile-time permutation of constants. Results are NumPy views of the input if possible."""

from collections.abc import Sequence

import numpy as np

from opt_tool.dialects.barracuda.slots import RANK, C
from opt_tool.dialects.core.constants.mmap import reshape_in_chunks
from opt_tool.dialects.core.tensors import Array
from opt_tool.transforms.layout.layouts import ONNX_ORDER, Layout, get_transpose_steps


def permute_constant(array: Array, layout: Layout, shape: tuple[int, ...]) -> Array:
    for step_shape, perm in get_transpose_steps(ONNX_ORDER, layout):
        array = reshape_in_chunks(array, step_shape).transpose(perm)  # type: ignore[arg-type]
    return reshape_in_chunks(array, shape)


def permute_block_parameters(
    parameters: Sequence[Array],
    axis: int,
    block_size: int,
    weight_array: Array,
    layout: Layout,
    shape: tuple[int, ...],
) -> tuple[list[Array], int]:
    """Permute the blockwise scales and zero points `parameters` like `weight_array`.

    The blocks are along `axis`. Return the permuted parameters and the block size in slot C, which
    is 0 if the permuted parameters broadcast.
    """
    indices_by_axis = [
        permute_axis_parameter(
            np.arange(size) // (block_size if weight_axis == axis % weight_array.ndim else 1),
            weight_axis,
            weight_array,
            layout,
            shape,
        )
        for weight_axis, size in enumerate(weight_array.shape)
    ]
    block_boundaries = [
        np.nonzero(np.diff(axis_indices, axis=C))[C] + 1 for axis_indices in indices_by_axis
    ]
    permuted_block_size = int(np.gcd.reduce(np.concatenate([[shape[C]], *block_boundaries])))
    block_indices = tuple(
        axis_indices[..., ::permuted_block_size] for axis_indices in indices_by_axis
    )
    permuted_parameters = [parameter[block_indices] for parameter in parameters]
    return permuted_parameters, permuted_block_size if 1 < permuted_block_size < shape[C] else 0


def permute_axis_parameter(
    vector: Array, axis: int, weight_array: Array, layout: Layout, shape: tuple[int, ...]
) -> Array:
    """Permute `vector`, indexed by `axis`, to broadcast against the permuted `weight_array`."""
    if vector.size == 1:
        return vector.reshape((1,) * RANK)
    broadcast_shape = [
        -1 if weight_axis == axis % weight_array.ndim else 1
        for weight_axis in range(weight_array.ndim)
    ]
    vector_indices = np.arange(vector.size, dtype=np.int32).reshape(broadcast_shape)
    vector_indices = permute_constant(
        np.broadcast_to(vector_indices, weight_array.shape), layout, shape
    )
    for slot in range(RANK):
        first_slice = vector_indices[(*[slice(None)] * slot, slice(1))]
        if (
            shape[slot] == 1
            or vector_indices.strides[slot] == 0
            or (vector_indices == first_slice).all()
        ):
            vector_indices = first_slice
    permuted_vector: Array = vector.ravel()[vector_indices]
    return permuted_vector
