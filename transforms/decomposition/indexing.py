"""Decompositions of gathers, `one_hot` and `trilu` into single-slot gathers and comparisons."""

import numpy as np

from opt_tool.dialects.barracuda.indexing import GatherLayer
from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.dialects.barracuda.slots import C, W
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_ranked_shape
from opt_tool.transforms.analysis.integer_bounds import is_non_negative
from opt_tool.transforms.decomposition.limits import SMALL_TABLE_SIZE, require_table_size
from opt_tool.transforms.decomposition.operator_view import (
    OperatorView,
    emit_iota,
    reshape_to_slots,
)
from opt_tool.transforms.decomposition.registry import register_decomposition
from opt_tool.transforms.decomposition.row_indices import (
    emit_element_indexing,
    emit_non_negative_gather,
    emit_tuple_indexing,
    normalize_indices,
)
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import emit_slice, make_slot_vector
from opt_tool.transforms.rewriting.driver import Replacement
from opt_tool.transforms.rewriting.expressions import Expression
from opt_tool.transforms.rewriting.sizes import Size, emit_size, multiply_sizes

MAX_COMPARISON_COUNT = 1 << 24
"""The maximum number of element pairs that `top_k` or a scatter may compare."""


@register_decomposition("negative_indices", "gather")
def decompose_negative_indices(layer: GatherLayer, rewriter: LayerRewriter) -> Replacement:
    """Normalize negative gather indices. Requires a static size in the gathered slot."""
    x, indices = layer.input, layer.indices
    axis_size = get_ranked_shape(x)[layer.axis]
    if axis_size is None or is_non_negative(indices):
        return None
    return emit_non_negative_gather(
        Expression(rewriter, x),
        layer.axis,
        normalize_indices(Expression(rewriter, indices), axis_size),
    ).value


@register_decomposition("gather_elements")
def decompose_gather_elements(layer: OperatorLayer, rewriter: LayerRewriter) -> Replacement:
    """Emit one gather from `data` reshaped to a matrix."""
    view, (data_slots, _, result_slots) = OperatorView(layer, rewriter), layer.slots
    indexing = emit_element_indexing(view, layer.get_parameter("axis", int))
    gathered_rows = emit_non_negative_gather(indexing.data, W, indexing.indices)
    result = reshape_to_slots(gathered_rows, dict(zip(data_slots, view.emit_sizes(1))))
    return result.move_slots(data_slots, result_slots).value


@register_decomposition("gather_nd")
def decompose_gather_nd(layer: OperatorLayer, rewriter: LayerRewriter) -> Replacement:
    """Emit one gather from `data` reshaped to a matrix. Requires a static index tuple length."""
    batch_dims = layer.get_parameter("batch_dims", int)
    view = OperatorView(layer, rewriter)
    if (indexing := emit_tuple_indexing(view, batch_dims)) is None:
        return None
    *outer_sizes, tuple_length = view.emit_sizes(1)
    assert isinstance(tuple_length, int)
    return view.emit_result(
        emit_non_negative_gather(indexing.data, W, indexing.indices),
        [*outer_sizes, *view.emit_sizes(0)[batch_dims + tuple_length :]],
    )


@register_decomposition("one_hot")
def decompose_one_hot(layer: OperatorLayer, rewriter: LayerRewriter) -> Replacement:
    """Compare the indices with every class index."""
    view = OperatorView(layer, rewriter)
    index_sizes = view.emit_sizes(0)
    axis = layer.get_parameter("axis", int) % (len(index_sizes) + 1)
    depth: Size | None = get_ranked_shape(layer.result)[layer.slots[-1][axis]]
    if depth is None:
        depth = view.emit_operand(1).cast("int64")
    indices = view.emit_operand(
        0, multiply_sizes(index_sizes[:axis]), 1, multiply_sizes(index_sizes[axis:])
    )
    is_hot = normalize_indices(indices.cast("int64"), depth).equal(
        emit_iota(rewriter, depth, W, "int64")
    )
    off_value, on_value = (
        emit_slice(rewriter, view.emit_operand(2, 2).value, {C: slice(i, i + 1)}) for i in (0, 1)
    )
    return view.emit_result(
        is_hot.where(on_value, off_value), [*index_sizes[:axis], depth, *index_sizes[axis:]]
    )


@register_decomposition("trilu")
def decompose_trilu(layer: OperatorLayer, rewriter: LayerRewriter) -> Replacement:
    """Select the input elements with a triangular mask.

    The mask is a constant if it is static and has at most `SMALL_TABLE_SIZE` elements.
    """
    is_upper = layer.get_parameter("upper", int)
    x, (input_slots, *_, result_slots) = Expression(rewriter, layer.input), layer.slots
    row_slot, column_slot = input_slots[-2:]
    row_count, column_count = (emit_size(rewriter, x.value, slot) for slot in input_slots[-2:])
    offset_operand = layer.get_optional_operand("k")
    offset_array = np.zeros(1) if offset_operand is None else get_constant(offset_operand)
    column_indices = emit_iota(rewriter, column_count, column_slot, "int32")
    if isinstance(row_count, int) and isinstance(column_count, int) and offset_array is not None:
        require_table_size(layer, row_count)
        diagonal_offset = min(max(int(offset_array.item()), -row_count), column_count)
        diagonal_columns = column_indices.wrap_operand(
            make_slot_vector(row_slot, np.arange(row_count) + diagonal_offset)
        )
    else:
        diagonal_columns = emit_iota(rewriter, row_count, row_slot, "int32")
        if offset_operand is not None and (offset_array is None or offset_array.any()):
            clamped_offset = x.wrap_operand(offset_operand).max(-row_count).min(column_count)
            diagonal_columns += clamped_offset.cast("int32")
    lhs_indices, rhs_indices = (
        (diagonal_columns, column_indices) if is_upper else (column_indices, diagonal_columns)
    )
    lhs_array, rhs_array = get_constant(lhs_indices.value), get_constant(rhs_indices.value)
    if (
        lhs_array is not None
        and rhs_array is not None
        and lhs_array.size * rhs_array.size <= SMALL_TABLE_SIZE
    ):
        mask = x.wrap_operand(rewriter.emit_constant(lhs_array <= rhs_array))
    else:
        mask = lhs_indices.less_equal(rhs_indices)
    return x.select_elements(mask, 0).move_slots(input_slots, result_slots).value
