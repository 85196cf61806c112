"""Conversion of the indices of N-dimensional gathers and scatters to matrix row indices."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from opt_tool.dialects.barracuda.reshaping import ExpandLayer, TileLayer
from opt_tool.dialects.barracuda.slots import C, H
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_ranked_shape
from opt_tool.transforms.analysis.integer_bounds import is_non_negative
from opt_tool.transforms.decomposition.operator_view import (
    OperatorView,
    cast_size,
    emit_iota,
    reshape_to_trailing_slots,
)
from opt_tool.transforms.rewriting.builders import emit_slice
from opt_tool.transforms.rewriting.expressions import Expression
from opt_tool.transforms.rewriting.sizes import (
    Size,
    emit_dynamic_expand,
    emit_sizes,
    multiply_sizes,
)

_MAX_OFFSET_TABLE_SIZE = 4096
"""The element count above which the offsets along each axis are added separately at run time."""


class RowIndexing(NamedTuple):
    data: Expression
    """A matrix of `row_count` rows in W and `column_count` columns in C."""
    indices: Expression
    """`index_count` row indices, in any shape."""
    row_count: Size
    column_count: Size
    index_count: Size


def normalize_indices(indices: Expression, axis_size: Size) -> Expression:
    """Add `axis_size` to the negative elements of `indices`."""
    if is_non_negative(indices.value):
        return indices
    if isinstance(axis_size, int) and (array := get_constant(indices.value)) is not None:
        return indices.wrap_operand(np.where(array < 0, array + axis_size, array))
    return indices + (indices < 0).cast(indices.dtype) * cast_size(axis_size, indices.dtype)


def clamp_negative_indices(indices: Expression) -> Expression:
    """Clamp `indices` at 0 so that `is_non_negative` holds. Valid indices are unchanged."""
    return indices if is_non_negative(indices.value) else indices.max(0)


def emit_non_negative_gather(x: Expression, slot: int, indices: Expression) -> Expression:
    return x.gather(clamp_negative_indices(indices), axis=slot)


def _emit_flat_indices(coordinates: Sequence[Expression], sizes: Sequence[Size]) -> Expression:
    """Emit the row-major index of the broadcast `coordinates` in a tensor with `sizes`."""
    first_coordinate = coordinates[0]
    constant_offsets, terms = [], []
    for axis, coordinate in enumerate(coordinates):
        stride, array = multiply_sizes(sizes[axis + 1 :]), get_constant(coordinate.value)
        if array is not None and (isinstance(stride, int) or not array.any()):
            constant_offsets.append(array * stride if isinstance(stride, int) else array)
        else:
            terms.append(
                coordinate
                if stride == 1
                else coordinate * cast_size(stride, first_coordinate.dtype)
            )
    table_size = prod(np.broadcast_shapes(*(array.shape for array in constant_offsets)))
    if constant_offsets and table_size <= max(
        _MAX_OFFSET_TABLE_SIZE, *(array.size for array in constant_offsets)
    ):
        constant_offsets = [sum(constant_offsets[1:], constant_offsets[0])]
    terms += [
        first_coordinate.wrap_operand(array)
        for array in constant_offsets
        if not terms or array.size != 1 or array.any()
    ]
    return sum(terms[1:], terms[0])


def _get_broadcast_source(indices: Expression) -> Expression:
    """Return the tensor that is broadcast to `indices`, or else `indices` itself."""
    layer = indices.value.owner
    if isinstance(layer, ExpandLayer) or (
        isinstance(layer, TileLayer)
        and all(get_ranked_shape(layer.input)[slot] == 1 for slot in layer.axes)
    ):
        return indices.wrap_operand(layer.input)
    return indices


def emit_element_indexing(view: OperatorView, axis: int) -> RowIndexing:
    """Emit the row indexing of GatherElements or ScatterElements, without transposing the data.

    A row consists of the innermost axes, if any, along which the indices are broadcast.
    """
    rewriter, (data_slots, index_slots, *_) = view.rewriter, view.layer.slots
    data, indices = (Expression(rewriter, value) for value in view.layer.inputs[:2])
    indices, axis_slot = indices.move_slots(index_slots, data_slots), data_slots[axis]
    broadcast_source, indexed_slots = _get_broadcast_source(indices), sorted(data_slots)
    row_slots = []
    while (
        (slot := indexed_slots[-1]) != axis_slot
        and broadcast_source.shape[slot] == 1
        and data.shape[slot] == indices.shape[slot] is not None
    ):
        row_slots.append(indexed_slots.pop())
    data_sizes = emit_sizes(rewriter, data.value)
    index_sizes = emit_sizes(rewriter, indices.value, dict.fromkeys(row_slots, 1))
    if any(indices.shape[slot] != 1 for slot in row_slots):
        indices = data.wrap_operand(
            emit_dynamic_expand(rewriter, broadcast_source.value, index_sizes)
        )
    coordinates = [
        normalize_indices(indices, data_sizes[slot])
        if slot == axis_slot
        else emit_iota(rewriter, index_sizes[slot], slot, indices.dtype)
        for slot in indexed_slots
    ]
    indexed_sizes = [data_sizes[slot] for slot in indexed_slots]
    row_count = multiply_sizes(indexed_sizes)
    column_count = multiply_sizes([data_sizes[slot] for slot in row_slots])
    return RowIndexing(
        reshape_to_trailing_slots(data, row_count, column_count),
        _emit_flat_indices(coordinates, indexed_sizes),
        row_count,
        column_count,
        multiply_sizes(index_sizes),
    )


def emit_tuple_indexing(view: OperatorView, batch_dims: int) -> RowIndexing | None:
    """Emit the row indexing of GatherND or ScatterND. Requires a static, non-zero tuple length."""
    data_sizes, (*outer_sizes, tuple_length) = view.emit_sizes(0), view.emit_sizes(1)
    if not isinstance(tuple_length, int) or not tuple_length:
        return None
    batch_size = multiply_sizes(data_sizes[:batch_dims])
    indexed_sizes = data_sizes[batch_dims : batch_dims + tuple_length]
    index_tuples = view.emit_operand(
        1, batch_size, multiply_sizes(outer_sizes[batch_dims:]), tuple_length
    )
    coordinates = [emit_iota(view.rewriter, batch_size, H, index_tuples.dtype)]
    for axis, axis_size in enumerate(indexed_sizes):
        axis_indices = emit_slice(view.rewriter, index_tuples.value, {C: slice(axis, axis + 1)})
        coordinates.append(normalize_indices(index_tuples.wrap_operand(axis_indices), axis_size))
    row_count = multiply_sizes([batch_size, *indexed_sizes])
    column_count = multiply_sizes(data_sizes[batch_dims + tuple_length :])
    return RowIndexing(
        view.emit_operand(0, row_count, column_count),
        _emit_flat_indices(coordinates, [batch_size, *indexed_sizes]),
        row_count,
        column_count,
        multiply_sizes(outer_sizes),
    )
