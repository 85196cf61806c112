"""Decompositions of `scatter_nd` and `scatter_elements`.

Each decomposition first reshapes the layer to a row scatter: a `scatter_nd` on matrix rows.
Without a reduction, the last of several updates with the same index determines the result.
"""

from collections.abc import Callable

import numpy as np

from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.dialects.barracuda.reduction import TopKLayer
from opt_tool.dialects.barracuda.slots import C, H, W, get_slot_sizes
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.transforms.decomposition.indexing import MAX_COMPARISON_COUNT
from opt_tool.transforms.decomposition.limits import MAX_TABLE_SIZE
from opt_tool.transforms.decomposition.operator_view import (
    OperatorView,
    cast_size,
    reshape_to_slots,
    reshape_to_trailing_slots,
)
from opt_tool.transforms.decomposition.registry import register_decomposition
from opt_tool.transforms.decomposition.row_indices import (
    RowIndexing,
    clamp_negative_indices,
    emit_element_indexing,
    emit_non_negative_gather,
    emit_tuple_indexing,
)
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import emit_cast, make_slot_vector
from opt_tool.transforms.rewriting.driver import Replacement
from opt_tool.transforms.rewriting.expressions import Expression
from opt_tool.transforms.rewriting.sizes import Size, emit_range, split_sizes

type RowScatterBuilder = Callable[[RowIndexing, Expression, str], Expression | None]
"""Maps the indexing, the matrix of updates and the reduction to the updated matrix."""

_MAX_SORTED_UPDATE_COUNT = 1 << 15
"""The maximum update count for the decomposition into a sort and a scatter with reduction=add.

reduction=max needs no sort, but its result has a dynamic shape on LiteRT, and the model does not
load on the GPU.
"""
_MATRIX_SLOTS = ((W, C),) * 4
SCATTER_REDUCTIONS = ("none", "add", "mul", "max", "min")
_LAYER_KINDS_BY_REDUCTION = {
    "add": "reduce_sum",
    "mul": "reduce_prod",
    "max": "reduce_max",
    "min": "reduce_min",
}
_REDUCTION_IDENTITIES = {"add": 0, "mul": 1}
_BOOL_REDUCTIONS = {"add": "max", "mul": "min"}


def is_row_scatter(layer: OperatorLayer) -> bool:
    return (
        layer.kind == "scatter_nd"
        and layer.slots == _MATRIX_SLOTS
        and get_slot_sizes(layer.get_operand("indices"), (C,)) == (1,)
    )


def emit_row_scatter(
    data: Expression, indices: Expression, updates: Expression, reduction: str
) -> Expression:
    """Emit a row scatter. `data` and `updates` are matrices in W and C; `indices` is in W."""
    index_column = indices.wrap_operand(emit_cast(data.rewriter, indices.value, np.dtype(np.int64)))
    return data.scatter_nd(
        clamp_negative_indices(index_column),
        updates,
        slots=_MATRIX_SLOTS,
        reduction=reduction,
        types=[data.value.type],
    )


def _register_scatter(
    name: str, *layer_kinds: str
) -> Callable[[RowScatterBuilder], RowScatterBuilder]:
    """Register the decomposition `name`, which applies `build_rows` to the scatter's matrices."""

    def register_builder(build_rows: RowScatterBuilder) -> RowScatterBuilder:
        def decompose_scatter(layer: OperatorLayer, rewriter: LayerRewriter) -> Replacement:
            view, (data_slots, _, update_slots, result_slots) = (
                OperatorView(layer, rewriter),
                layer.slots,
            )
            if layer.get_parameter("reduction", str) not in SCATTER_REDUCTIONS:
                return None
            if 0 in get_slot_sizes(layer.get_operand("updates"), update_slots):
                return Expression(rewriter, layer.input).move_slots(data_slots, result_slots).value
            is_elementwise = layer.kind == "scatter_elements"
            indexing = (
                emit_element_indexing(view, layer.get_parameter("axis", int))
                if is_elementwise
                else emit_tuple_indexing(view, batch_dims=0)
            )
            if indexing is None:
                return None
            if is_elementwise:
                updates = Expression(rewriter, layer.get_operand("updates")).move_slots(
                    update_slots, data_slots
                )
                updates = reshape_to_trailing_slots(
                    updates, indexing.index_count, indexing.column_count
                )
            else:
                updates = view.emit_operand(2, indexing.index_count, indexing.column_count)
            indices = reshape_to_slots(indexing.indices, {W: indexing.index_count})
            updated_matrix = _build_rows_in_wide_type(
                build_rows,
                indexing._replace(indices=indices),
                updates,
                layer.get_parameter("reduction", str),
            )
            if updated_matrix is None:
                return None
            if not is_elementwise:
                return view.emit_result(updated_matrix, view.emit_sizes(0))
            result = reshape_to_slots(updated_matrix, dict(zip(data_slots, view.emit_sizes(0))))
            return result.move_slots(data_slots, result_slots).value

        register_decomposition(name, *layer_kinds)(decompose_scatter)
        return build_rows

    return register_builder


def _build_rows_in_wide_type(
    build_rows: RowScatterBuilder, indexing: RowIndexing, updates: Expression, reduction: str
) -> Expression | None:
    """Call `build_rows`, reducing booleans and integers of fewer than 32 bits as int32.

    The cast back to the type of `updates` wraps on overflow.
    """
    dtype = updates.dtype
    if reduction == "none" or dtype.kind == "f" or dtype.itemsize >= 4:
        return build_rows(indexing, updates, reduction)
    if dtype == "bool":
        reduction = _BOOL_REDUCTIONS.get(reduction, reduction)
    int32_indexing = indexing._replace(data=indexing.data.cast("int32"))
    updated_matrix = build_rows(int32_indexing, updates.cast("int32"), reduction)
    return None if updated_matrix is None else updated_matrix.cast(dtype)


def _gather_source_rows(
    data: Expression, updates: Expression, source_indices: Expression
) -> Expression:
    """Gather the rows `source_indices` from the concatenation of `data` and `updates`."""
    return emit_non_negative_gather(data.concat(updates, axis=W), W, source_indices)


@_register_scatter("scatter_nd")
@_register_scatter("scatter_elements")
def gather_rows(indexing: RowIndexing, updates: Expression, reduction: str) -> Expression | None:
    """Emit a scatter as gathers or comparisons.

    Requires constant indices, or at most `MAX_COMPARISON_COUNT` comparisons.
    """
    return _gather_rows_by_table(indexing, updates, reduction) or _scatter_by_index_comparison(
        indexing, updates, reduction
    )


def _gather_rows_by_table(
    indexing: RowIndexing, updates: Expression, reduction: str
) -> Expression | None:
    """Gather with an index table. Requires constant, valid indices and a static row count."""
    data, indices, row_count, column_count, _ = indexing
    index_array = get_constant(indices.value)
    if index_array is None or not isinstance(row_count, int) or row_count > MAX_TABLE_SIZE:
        return None
    if index_array.min() < 0 or index_array.max() >= row_count:
        return None
    if reduction == "none":
        source_indices = np.arange(row_count)
        source_indices[index_array.ravel()] = row_count + np.arange(index_array.size)
        return _gather_source_rows(data, updates, indices.wrap_operand(source_indices))
    # Each iteration reduces groups of rows that have the same target row. `group_size` is the mean
    # of `counts_by_row`, so the size of `gather_indices` is linear in the size of `target_rows` for
    # any distribution of the indices.
    rows, target_rows = data.concat(updates, axis=W), np.r_[:row_count, index_array.ravel()]
    while len(target_rows) > row_count:
        group_size, counts_by_row = -(-len(target_rows) // row_count), np.bincount(target_rows)
        group_counts = -(-counts_by_row // group_size)
        sort_permutation = np.argsort(target_rows, kind="stable")
        padding_counts = group_counts * group_size - counts_by_row
        unpadded_indices = np.arange(len(sort_permutation)) + np.repeat(
            padding_counts.cumsum() - padding_counts, counts_by_row
        )
        if reduction in _REDUCTION_IDENTITIES:
            rows = rows.pad(_REDUCTION_IDENTITIES[reduction], axes=(W,), pads=(0, 1))
            gather_indices = np.full(group_counts.sum() * group_size, len(sort_permutation))
        else:  # a repeated row does not change an extremum
            gather_indices = np.repeat(
                sort_permutation[counts_by_row.cumsum() - 1], group_counts * group_size
            )
        gather_indices[unpadded_indices] = sort_permutation
        target_rows = np.repeat(np.arange(row_count), group_counts)
        row_groups = emit_non_negative_gather(rows, W, indices.wrap_operand(gather_indices))
        row_groups = reshape_to_trailing_slots(
            row_groups, len(target_rows), group_size, column_count
        )
        reduced_groups = row_groups.emit_op(_LAYER_KINDS_BY_REDUCTION[reduction], axes=(W,))
        rows = reshape_to_trailing_slots(reduced_groups, len(target_rows), column_count)
    return rows


def _scatter_by_index_comparison(
    indexing: RowIndexing, updates: Expression, reduction: str
) -> Expression | None:
    """Compare each update index with each row index.

    Requires static sizes, and at most `MAX_COMPARISON_COUNT` comparisons.
    """
    data, indices, row_count, column_count, update_count = indexing
    compared_column_count = 1 if reduction == "none" else column_count
    if not (
        isinstance(row_count, int)
        and isinstance(update_count, int)
        and isinstance(compared_column_count, int)
        and (row_count + 1) * (update_count + 1) * compared_column_count <= MAX_COMPARISON_COUNT
    ):
        return None
    row_indices = make_slot_vector(W, np.arange(row_count))
    is_target_row = reshape_to_slots(indices, {H: update_count}).cast("float32").equal(row_indices)
    if reduction == "none":
        update_indices = make_slot_vector(H, row_count + np.arange(update_count))
        source_indices = (
            (is_target_row.cast("float32") * update_indices).reduce_max(axes=(H,)).max(row_indices)
        )
        return _gather_source_rows(data, updates, source_indices.cast("int32"))
    terms = reshape_to_slots(updates, {H: update_count, C: column_count}).select_elements(
        is_target_row, _REDUCTION_IDENTITIES.get(reduction, data)
    )
    return data.emit_op(reduction, terms.emit_op(_LAYER_KINDS_BY_REDUCTION[reduction], axes=(H,)))


@_register_scatter("scatter_rows", "scatter_nd", "scatter_elements")
def reduce_rows(indexing: RowIndexing, updates: Expression, reduction: str) -> Expression | None:
    """Emit a row scatter with a reduction, for a runtime that has segment reductions."""
    data, indices, row_count, _, update_count = indexing
    if reduction != "none":
        return emit_row_scatter(data, indices, updates, reduction)
    row_indices = emit_range(data.rewriter, row_count, W)
    if (
        not (isinstance(row_count, int) and isinstance(update_count, int))
        or update_count > _MAX_SORTED_UPDATE_COUNT
    ):
        source_indices = emit_range(data.rewriter, update_count, W) + cast_size(row_count, "int32")
        return _gather_source_rows(
            data, updates, emit_row_scatter(row_indices, indices, source_indices, "max")
        )
    # After a stable sort, the last update in each run of equal indices determines the result.
    target_rows, sort_permutation = emit_stable_sort(indices, update_count, is_ascending=True)
    next_target_rows = target_rows.pad(-1, axes=(W,), pads=(-1, 1))
    source_offsets = target_rows.wrap_operand(0).select_elements(
        target_rows.equal(next_target_rows),
        sort_permutation.cast(target_rows.dtype) + row_count - target_rows,
    )
    source_indices = emit_row_scatter(row_indices, target_rows, source_offsets.cast("int32"), "add")
    return _gather_source_rows(data, updates, source_indices)


def emit_stable_sort(
    x: Expression, element_count: Size, *, is_ascending: bool
) -> tuple[Expression, Expression]:
    """Sort the `element_count` elements of `x` along W. Return the elements and their indices."""
    k, dynamic_k = split_sizes([element_count])
    sorted_values = x.top_k(*dynamic_k, axis=W, k=k, largest=not is_ascending)
    layer = sorted_values.value.owner
    assert isinstance(layer, TopKLayer)
    return sorted_values, x.wrap_operand(layer.indices)
