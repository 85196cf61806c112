"""Evaluating operators on constant integers and booleans: index arithmetic and masks."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from opt_tool.dialects.core.tensors import Array
from opt_tool.targets.litert.graph import Tensor

_MAX_GROWTH_BYTES = 1 << 16

_ELEMENTWISE_UFUNCS_BY_OPCODE: dict[str, np.ufunc] = {
    **{name.upper(): getattr(np, name) for name in ("abs", "sign", "add", "minimum", "maximum")},
    **{name.upper(): getattr(np, name) for name in ("logical_and", "logical_or", "logical_not")},
    **{name.upper(): getattr(np, name) for name in ("equal", "less", "greater", "bitwise_xor")},
    "LESS_EQUAL": np.less_equal,
    "GREATER_EQUAL": np.greater_equal,
    "NEG": np.negative,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "FLOOR_MOD": np.mod,
}
_REDUCTION_UFUNCS_BY_OPCODE: dict[str, np.ufunc] = {
    "SUM": np.add,
    "REDUCE_PROD": np.multiply,
    "REDUCE_MAX": np.maximum,
    "REDUCE_MIN": np.minimum,
    "REDUCE_ANY": np.logical_or,
    "REDUCE_ALL": np.logical_and,
}


def _evaluate_slice(x: Array, starts: Array, sizes: Array) -> Array:
    return x[tuple(slice(start, start + size) for start, size in zip(starts, sizes))]


def _require_non_negative(indices: Array) -> Array:
    if (indices < 0).any():
        raise IndexError(f"indices must be non-negative, got {indices.min()}")
    return indices


_EVALUATORS_BY_OPCODE: dict[str, Callable[..., Any]] = {
    "CAST": lambda x: x,
    "RESHAPE": np.reshape,
    "TRANSPOSE": np.transpose,
    "BROADCAST_TO": np.broadcast_to,
    "TILE": np.tile,
    "FILL": np.full,
    "RANGE": np.arange,
    "SELECT_V2": np.where,
    "DIV": lambda x, y: (x - np.fmod(x, y)) // y,
    "SLICE": _evaluate_slice,
    "STRIDED_SLICE": lambda x, *bounds, **_: x[tuple(map(slice, *bounds))],
    "PAD": np.pad,
    "PADV2": lambda x, pads, fill_value: np.pad(x, pads, constant_values=fill_value.item()),
    "CONCATENATION": lambda *arrays, axis: np.concatenate(arrays, axis),
    "GATHER": lambda x, indices, axis: x.take(_require_non_negative(indices), axis),
    "GATHER_ND": lambda x, indices: x[tuple(np.moveaxis(_require_non_negative(indices), -1, 0))],
}


def _get_integer_array(tensor: Tensor | None) -> Array | None:
    if tensor is None or tensor.data is None or tensor.quantization or tensor.dtype.kind == "f":
        return None
    return tensor.data.reshape(tensor.static_shape)


def fold_operator(
    opcode: str, inputs: Sequence[Tensor | None], result: Tensor, options: dict[str, Any]
) -> Array | None:
    """Return the value of `result` if all `inputs` are integer or boolean constants, else None.

    Also returns None if `result` exceeds the size of `inputs` by more than `_MAX_GROWTH_BYTES`, or
    if the operator would fail (division by zero), so that the runtime reports the error.
    """
    input_arrays = []
    for tensor in inputs:
        if (array := _get_integer_array(tensor)) is None:
            return None
        input_arrays.append(array)
    static_dims = [size for size in result.shape if size is not None]
    growth_bytes = prod(static_dims) * result.dtype.itemsize - sum(
        array.nbytes for array in input_arrays
    )
    if len(static_dims) < len(result.shape) or growth_bytes > _MAX_GROWTH_BYTES:
        return None
    try:
        with np.errstate(divide="raise", over="ignore"):
            if opcode in _ELEMENTWISE_UFUNCS_BY_OPCODE:
                result_array = _ELEMENTWISE_UFUNCS_BY_OPCODE[opcode](*input_arrays)
            elif opcode in _REDUCTION_UFUNCS_BY_OPCODE:
                result_array = _REDUCTION_UFUNCS_BY_OPCODE[opcode].reduce(
                    input_arrays[0], tuple(input_arrays[1])
                )
            elif opcode in _EVALUATORS_BY_OPCODE:
                result_array = _EVALUATORS_BY_OPCODE[opcode](*input_arrays, **options)
            else:
                return None
    except FloatingPointError, IndexError:
        return None
    return np.asarray(result_array).astype(result.dtype).reshape(static_dims)
