"""Decompositions of reductions and single-axis layers, without transposes."""

from collections.abc import Callable
from math import prod

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.reduction import (
    ArgLayer,
    AxisLayer,
    CumSumLayer,
    GlobalPoolLayer,
    ReduceLayer,
    TopKLayer,
)
from opt_tool.dialects.barracuda.slots import H, Slots, W
from opt_tool.dialects.core.tensors import get_static_shape, is_float
from opt_tool.transforms.decomposition.indexing import MAX_COMPARISON_COUNT
from opt_tool.transforms.decomposition.limits import require_table_size
from opt_tool.transforms.decomposition.registry import register_decomposition
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import (
    SLICE_END,
    collapse_shape_to_3d,
    make_slot_vector,
    replace_dims,
)
from opt_tool.transforms.rewriting.driver import Replacement
from opt_tool.transforms.rewriting.expressions import Expression
from opt_tool.transforms.rewriting.sizes import emit_index_vector, emit_size


def _expand_log_sum_exp(x: Expression, axes: Slots) -> Expression:
    max_finite = float(np.finfo(x.dtype).max)
    maximum = x.reduce_max(axes=axes).clip(min=-max_finite, max=max_finite)  # inf - inf is NaN
    return (x - maximum).exp().reduce_log_sum(axes=axes) + maximum


_REDUCTION_FORMULAS: dict[str, Callable[[Expression, Slots], Expression]] = {
    "reduce_l1": lambda x, axes: x.abs().reduce_sum(axes=axes),
    "reduce_sum_square": lambda x, axes: (x * x).reduce_sum(axes=axes),
}
_FLOAT_REDUCTION_FORMULAS: dict[str, Callable[[Expression, Slots], Expression]] = {
    "reduce_l2": lambda x, axes: x.reduce_sum_square(axes=axes).sqrt(),
    "reduce_log_sum": lambda x, axes: x.reduce_sum(axes=axes).log(),
    "reduce_log_sum_exp": _expand_log_sum_exp,
}


def decompose_reduction(layer: ReduceLayer, rewriter: LayerRewriter) -> SSAValue | None:
    x = Expression(rewriter, layer.input)
    formula = (
        _REDUCTION_FORMULAS | _FLOAT_REDUCTION_FORMULAS
        if is_float(x.dtype)
        else _REDUCTION_FORMULAS
    ).get(layer.kind)
    return None if formula is None else formula(x, layer.axes).value


for _layer_kind in (*_REDUCTION_FORMULAS, *_FLOAT_REDUCTION_FORMULAS):
    register_decomposition(_layer_kind)(decompose_reduction)


@register_decomposition("global_pool", "global_avg_pool", "global_max_pool")
def decompose_global_pool(layer: GlobalPoolLayer, rewriter: LayerRewriter) -> SSAValue:
    reduction_kind = "reduce_mean" if layer.OP_TYPE == "ReduceMean" else "reduce_max"
    return rewriter.emit(reduction_kind, layer.input, axes=layer.reduced_slots)


@register_decomposition("log_softmax")
@register_decomposition("softmax")
def decompose_softmax(layer: AxisLayer, rewriter: LayerRewriter) -> SSAValue:
    x, axes = Expression(rewriter, layer.input), (layer.axis,)
    x -= x.reduce_max(axes=axes)
    exponentials = x.exp()
    exponential_sum = exponentials.reduce_sum(axes=axes)
    return (
        exponentials / exponential_sum if layer.kind == "softmax" else x - exponential_sum.log()
    ).value


@register_decomposition("hardmax")
def decompose_hardmax(layer: AxisLayer, rewriter: LayerRewriter) -> SSAValue | None:
    x = Expression(rewriter, layer.input)
    if isinstance(axis_size := emit_size(rewriter, x.value, layer.axis), int):
        require_table_size(layer, axis_size)
    axis_indices = emit_index_vector(rewriter, axis_size, layer.axis, "int64")
    return x.arg_max(axis=layer.axis).equal(axis_indices).cast(x.dtype).value


@register_decomposition("last_index", "arg_max", "arg_min")
def decompose_last_index(layer: ArgLayer, rewriter: LayerRewriter) -> SSAValue | None:
    """Implement `select_last_index` by reversing the input."""
    if not layer.select_last_index:
        return None
    axis_size = emit_size(rewriter, layer.input, layer.axis)
    slice_end = -axis_size - 1 if isinstance(axis_size, int) else -SLICE_END
    reversed_input = Expression(rewriter, layer.input).slice(
        axes=(layer.axis,), starts=(-1,), ends=(slice_end,), steps=(-1,)
    )
    return (axis_size - 1 - reversed_input.emit_op(layer.kind, axis=layer.axis)).value


@register_decomposition("cumsum")
def decompose_cumsum(layer: CumSumLayer, rewriter: LayerRewriter) -> Replacement:
    """Emit a Hillis-Steele scan of log2(axis size) shifted additions. Requires a static size."""
    x = Expression(rewriter, layer.input)
    axis_size = x.shape[layer.axis]
    if axis_size is None:
        return None

    def emit_shift(value: Expression, offset: int) -> Expression:
        return value.pad(
            axes=(layer.axis,), pads=(-offset, offset) if layer.reverse else (offset, -offset)
        )

    if layer.exclusive:
        x = emit_shift(x, 1)
    for shift_exponent in range(max(axis_size - 1, 0).bit_length()):
        x += emit_shift(x, 1 << shift_exponent)
    return x.value


@register_decomposition("top_k")
def decompose_top_k(layer: TopKLayer, rewriter: LayerRewriter) -> Replacement:
    """Rank each element by counting the elements that precede it in sorted order.

    Requires a static shape and `k`, and at most `MAX_COMPARISON_COUNT` comparisons.
    """
    shape, (k,) = get_static_shape(layer.input), layer.k
    if shape is None or not k or prod(shape) * shape[layer.axis] > MAX_COMPARISON_COUNT:
        return None
    x, axis_size = Expression(rewriter, layer.input), shape[layer.axis]
    element, other_element = (
        x.reshape(collapse_shape_to_3d(shape, layer.axis, slot)) for slot in (H, W)
    )
    axis_indices, index_dtype = np.arange(axis_size), np.dtype(np.int64)
    element_index, other_index = (
        x.wrap_operand(rewriter.emit_constant(make_slot_vector(slot, axis_indices)))
        for slot in (H, W)
    )
    is_strictly_preceded = other_element > element if layer.largest else other_element < element
    is_preceded = is_strictly_preceded | (
        other_element.equal(element) & (other_index < element_index)
    )
    is_selected = (
        is_preceded.cast(index_dtype)
        .reduce_sum(axes=(W,))
        .equal(make_slot_vector(W, axis_indices[:k]))
    )
    result_shape = replace_dims(shape, {layer.axis: k})
    results = (
        value.select_elements(is_selected, 0).reduce_sum(axes=(H,))
        for value in (element, element_index)
    )
    return [result.reshape(result_shape).value for result in results]
