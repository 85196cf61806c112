"""Exact substitutes for the layers that the accelerator rejects or computes incorrectly."""

import math

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import DequantizeLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.reduction import ArgLayer
from opt_tool.dialects.barracuda.reshaping import ExpandLayer, FillLikeLayer, TileLayer
from opt_tool.dialects.barracuda.slicing import PadLayer, SliceLayer
from opt_tool.dialects.barracuda.slots import get_non_unit_slots
from opt_tool.dialects.barracuda.spatial import MaxPoolLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_dtype, get_ranked_shape, get_static_shape
from opt_tool.targets.litert.gpu.value_ranges import get_value_range
from opt_tool.targets.litert.gpu_ranks import MIN_MAX_POOL_RESULT
from opt_tool.targets.litert.legalization.guards import mark_layer_guarded
from opt_tool.targets.litert.window_support import get_effective_pads
from opt_tool.transforms.decomposition import is_always_applicable, select_decompositions
from opt_tool.transforms.decomposition.limits import MAX_UNROLL_COUNT, SMALL_TABLE_SIZE
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, get_defining_layer
from opt_tool.transforms.rewriting.builders import (
    emit_expand,
    emit_gather,
    emit_slice,
    make_slot_vector,
)
from opt_tool.transforms.rewriting.driver import Replacement
from opt_tool.transforms.rewriting.expressions import Expression
from opt_tool.transforms.rewriting.matchers import require_match

_MAX_FOLDED_ELEMENT_COUNT = 1 << 14


def _is_unsupported_pad(layer: PadLayer) -> bool:
    """Return whether `layer` would run on the CPU because of its type or its fill value.

    See also `gpu_ranks.get_pad_rank`.
    """
    x, *fill_operands = layer.tensor_operands
    if get_dtype(x).name in ("int32", "bool"):
        return True
    if (
        not fill_operands
        or get_dtype(x) != "float32"
        or not (pads_by_slot := layer.get_padding_by_slot())
    ):
        return False
    if (fill_value := get_constant(fill_operands[0])) is None or not np.isfinite(fill_value).all():
        return True
    padded_slots = [slot for slot, slot_pads in pads_by_slot.items() if any(slot_pads)]
    return (
        bool(fill_value.any()) and len(padded_slots) == 1 and not pads_by_slot[padded_slots[0]][0]
    )


RULES = select_decompositions(
    {
        "gather_nd": is_always_applicable,
        "pad_concat": _is_unsupported_pad,
        "recurrent": is_always_applicable,  # a WHILE with tensor lists prevents loading the model
    }
)


@RULES("arg_max", "arg_min")
def reduce_matching_indices(layer: ArgLayer, rewriter: LayerRewriter) -> Replacement:
    """Compute the index of an extremum with `reduce_max`.

    Requires a static axis size. The accelerator's ARG_MAX has no int64 result, and its int32 form
    returns any of several equal maxima. Each extremum is therefore weighted by its distance from
    the end of the axis.
    """
    x = Expression(rewriter, layer.input)
    axis_size, axes = x.shape[layer.axis], (layer.axis,)
    if x.dtype.name not in ("float32", "int32") or not axis_size or axis_size > SMALL_TABLE_SIZE:
        return None
    if axis_size == 1:
        return None if None in x.shape else rewriter.emit_constant(np.zeros(x.shape, np.int64))
    extremum = x.emit_op(layer.kind.replace("arg", "reduce"), axes=axes)
    if x.dtype == "float32":  # flush subnormal elements to 0 where the reduction does
        x = mark_layer_guarded(x.min(extremum) if layer.kind == "arg_max" else x.max(extremum))
    is_extremum = x.equal(extremum).cast("int32")
    indices = make_slot_vector(layer.axis, np.arange(axis_size))
    if layer.select_last_index:
        return (is_extremum * indices).reduce_max(axes=axes).cast("int64").value
    distance_from_end = (is_extremum * (axis_size - 1 - indices)).reduce_max(axes=axes)
    return (axis_size - 1 - distance_from_end).cast("int64").value


@RULES("slice")
def gather_reversed_slice(layer: SliceLayer, rewriter: LayerRewriter) -> Replacement:
    """Replace a negative step, which the accelerator's STRIDED_SLICE rejects, with a gather.

    Requires static bounds and static sizes on the sliced axes.
    """
    if min(layer.effective_steps, default=1) > 0:
        return None
    x = layer.input
    for slot, index_range in layer.get_ranges().items():
        if not index_range or len(index_range) > SMALL_TABLE_SIZE:
            return None
        if index_range.step > 0:
            x = emit_slice(
                rewriter, x, {slot: slice(index_range.start, index_range.stop, index_range.step)}
            )
        else:
            x = emit_gather(rewriter, x, slot, index_range)
    return x


@RULES("expand")
def fold_small_expand(layer: ExpandLayer, rewriter: LayerRewriter) -> Replacement:
    """Fold the `expand` of a constant, since the accelerator's TILE rejects a constant input."""
    array, shape = get_constant(layer.input), get_static_shape(layer.result)
    if array is None or shape is None or math.prod(shape) > _MAX_FOLDED_ELEMENT_COUNT:
        return None
    return rewriter.emit_constant(np.broadcast_to(array, shape).copy())


@RULES("expand", "tile")
def repeat_bool_as_int32(layer: ExpandLayer | TileLayer, rewriter: LayerRewriter) -> Replacement:
    """Repeat bool as int32, since the accelerator's TILE rejects bool. Requires a static shape."""
    shape = get_static_shape(layer.result)
    if get_dtype(layer.input) != "bool" or get_constant(layer.input) is not None or shape is None:
        return None
    x = Expression(rewriter, layer.input).cast("int32")
    if isinstance(layer, ExpandLayer):
        return x.wrap_operand(emit_expand(rewriter, x.value, shape)).cast("bool").value
    return x.tile(*layer.dynamic_values, **layer.parameter_values).cast("bool").value


@RULES("where")
def expand_where_branches(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    """Broadcast the non-scalar value operands of `layer`.

    Requires a static shape. The accelerator's SELECT_V2 broadcasts only its condition and scalars.
    """
    condition, *branch_values = layer.operands
    if (shape := get_static_shape(layer.result)) is None:
        return None
    expanded_values = [
        emit_expand(rewriter, x, shape) if get_non_unit_slots(get_ranked_shape(x)) else x
        for x in branch_values
    ]
    if expanded_values == branch_values:
        return None
    return rewriter.emit("where", condition, *expanded_values)


@RULES("fill_like")
def select_fill_value(layer: FillLikeLayer, rewriter: LayerRewriter) -> Replacement:
    """Replace FILL, which the accelerator lacks, with a `where` between two equal values.

    The `where` broadcasts the fill value to the shape of its condition.
    """
    x = Expression(rewriter, layer.input)
    if x.dtype.name not in ("float32", "int32", "bool") or get_dtype(layer.result) != "float32":
        return None
    condition = x if x.dtype == "bool" else x < 0
    return condition.where(layer.fill_value, layer.fill_value).value


def _get_lower_bound(x: SSAValue, rewriter: LayerRewriter) -> float:
    """Return a lower bound on `x`. A dequantized 8-bit tensor is at least -255 * scale."""
    dequantize_layer = get_defining_layer(x, DequantizeLayer)
    if dequantize_layer and get_dtype(dequantize_layer.input).itemsize == 1:
        return -255 * get_value_range(dequantize_layer.operands[1], rewriter).magnitude
    return get_value_range(x, rewriter).low


@RULES("max_pool")
def compute_max_pool_from_slices(layer: MaxPoolLayer, rewriter: LayerRewriter) -> Replacement:
    """Compute `layer` as a maximum of slices if its input may be below `MIN_MAX_POOL_RESULT`.

    The accelerator's MAX_POOL_2D clamps its result to that lower bound. Requires static spatial
    sizes, and an input element in every window.
    """
    x, window = layer.input, layer.window
    if get_dtype(x) != "float32" or layer.is_dilated or layer.auto_pad != "NOTSET":
        return None
    user_op_names = {use.operation.name for use in layer.result.uses}
    is_rectified = user_op_names <= {"barracuda.relu", "barracuda.relu6"}
    if is_rectified or _get_lower_bound(x, rewriter) >= MIN_MAX_POOL_RESULT:
        return None
    for slot, kernel_size, stride, pads in zip(
        layer.spatial_slots, window.kernel, window.strides, get_effective_pads(layer)
    ):
        result_size = get_ranked_shape(layer.result)[slot]
        if not result_size or not get_ranked_shape(x)[slot]:
            return None
        require_match(
            min(pads) >= 0 and max(pads) < kernel_size <= MAX_UNROLL_COUNT,
            f"the kernel size {kernel_size} exceeds {MAX_UNROLL_COUNT}, "
            f"or a pad in {pads} is outside [0, {kernel_size})",
        )
        if any(pads):  # a window that reads the padding also contains the edge element
            x = rewriter.emit("pad", x, axes=(slot,), pads=pads, mode="edge")
        last_start = (result_size - 1) * stride
        tap_slices = [
            emit_slice(rewriter, x, {slot: slice(tap_index, tap_index + last_start + 1, stride)})
            for tap_index in range(kernel_size)
        ]
        x = tap_slices[0]
        for tap_slice in tap_slices[1:]:  # guarded, because a pool need not propagate NaN
            x = mark_layer_guarded(Expression(rewriter, x).max(tap_slice)).value
    return x
