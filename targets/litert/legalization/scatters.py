"""Rewriting the row scatters for which LiteRT's segment kernel is missing or incorrect."""

import numpy as np

from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.dialects.barracuda.slots import C, W
from opt_tool.dialects.core.tensors import get_dtype
from opt_tool.targets.litert.legalization.guards import GUARDED_ATTRIBUTE, mark_layer_guarded
from opt_tool.transforms.analysis.magnitude import Magnitude, estimate_magnitude
from opt_tool.transforms.decomposition.operator_view import emit_iota, reshape_to_slots
from opt_tool.transforms.decomposition.row_indices import (
    emit_non_negative_gather,
    normalize_indices,
)
from opt_tool.transforms.decomposition.scatters import (
    emit_row_scatter,
    emit_stable_sort,
    is_row_scatter,
)
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.expressions import Expression
from opt_tool.transforms.rewriting.sizes import emit_size, multiply_sizes

RULES = Rules("barracuda")


def _is_row_extremum(layer: OperatorLayer, dtype: str) -> bool:
    return (
        layer.get_parameter("reduction", str) in ("max", "min")
        and is_row_scatter(layer)
        and get_dtype(layer.input) == dtype
    )


@RULES("scatter_nd")
def restore_non_finite_extrema(layer: OperatorLayer, rewriter: LayerRewriter) -> Replacement:
    """Restore infinities and NaN: the kernels have a finite initial value and ignore NaN.

    A second scatter finds the elements whose result is the infinite identity or NaN.
    """
    if not _is_row_extremum(layer, "float32") or GUARDED_ATTRIBUTE in layer.attributes:
        return None
    data, indices, updates = (Expression(rewriter, value) for value in layer.inputs)
    if all(estimate_magnitude(x.value, rewriter) == Magnitude.BOUNDED for x in (data, updates)):
        return None
    identity = -np.inf if layer.get_parameter("reduction", str) == "max" else np.inf

    def classify_elements(x: Expression) -> Expression:
        """Map each element of `x` to 2 for NaN, 0 for `identity`, and 1 for any other value."""
        return 2 - x.equal(x).cast("int32") - x.equal(identity).cast("int32")

    indices = normalize_indices(indices, emit_size(rewriter, data.value, W))
    element_classes = emit_row_scatter(
        classify_elements(data), indices, classify_elements(updates), "max"
    )
    extrema = data.wrap_operand(rewriter.emit_copy(layer, *layer.inputs).result)
    non_finite_values = data.wrap_operand(identity).select_elements(element_classes < 1, np.nan)
    return (
        mark_layer_guarded(extrema)
        .select_elements(element_classes.equal(1), non_finite_values)
        .value
    )


@RULES("scatter_nd")
def sort_int64_extrema(layer: OperatorLayer, rewriter: LayerRewriter) -> Replacement:
    """Sort int64 updates, which no segment kernel supports, so the extremum is written last."""
    reduction = layer.get_parameter("reduction", str)
    if not _is_row_extremum(layer, "int64"):
        return None
    data, indices, updates = (Expression(rewriter, value) for value in layer.inputs)
    row_count, column_count = (emit_size(rewriter, data.value, slot) for slot in (W, C))
    update_count = multiply_sizes([emit_size(rewriter, updates.value, W), column_count])
    flat_indices = normalize_indices(indices, row_count) * column_count + emit_iota(
        rewriter, column_count, C, "int64"
    )
    sorted_updates, sort_permutation = emit_stable_sort(
        reshape_to_slots(updates, {W: update_count}),
        update_count,
        is_ascending=reduction == "max",
    )
    extrema = emit_row_scatter(
        reshape_to_slots(data, {W: multiply_sizes([row_count, column_count])}),
        emit_non_negative_gather(
            reshape_to_slots(flat_indices, {W: update_count}), W, sort_permutation
        ),
        sorted_updates,
        "none",
    )
    return data.emit_op(reduction, reshape_to_slots(extrema, {W: row_count, C: column_count})).value
