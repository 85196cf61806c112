"""Builders for common `barracuda` layers, most of which fold constant operands."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.layer import ActivatedLayer, Layer, get_element_count
from opt_tool.dialects.barracuda.slicing import ConcatLayer
from opt_tool.dialects.barracuda.slots import (
    ALL_SLOTS,
    RANK,
    C,
    N,
    Slots,
    W,
    is_data_reordered,
    make_slot_shape,
)
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import (
    TypeShape,
    get_dtype,
    get_ranked_shape,
    get_static_shape,
    make_tensor_type,
)
from opt_tool.transforms.rewriting.barracuda import LayerRewriter

SLICE_END = 2**63 - 1
"""The slice bound that selects up to the end of a slot."""


def clone_layer_with(
    rewriter: LayerRewriter, layer: Layer, *operands: SSAValue, **parameter_overrides: Any
) -> SSAValue:
    """Emit a copy of `layer` on `operands`. Unlike `rewriter.emit_copy`, infer the result type."""
    return rewriter.emit(layer.kind, *operands, **(layer.parameter_values | parameter_overrides))


def emit_activation(rewriter: LayerRewriter, layer: ActivatedLayer, value: SSAValue) -> SSAValue:
    return value if layer.activation == "none" else rewriter.emit(layer.activation, value)


def emit_chain(rewriter: LayerRewriter, layer_kind: str, values: Iterable[SSAValue]) -> SSAValue:
    """Left-fold `values` with the binary layer `layer_kind`."""
    return reduce(lambda accumulator, value: rewriter.emit(layer_kind, accumulator, value), values)


def emit_slice(rewriter: LayerRewriter, value: SSAValue, slices: Mapping[int, slice]) -> SSAValue:
    """Slice `value`. `slices` maps a slot to the Python slice that applies to it."""
    shape = get_ranked_shape(value)
    slices = {
        slot: slot_slice
        for slot, slot_slice in slices.items()
        if not _is_full_slice(slot_slice, shape[slot])
    }
    if not slices:
        return value
    if (array := get_constant(value)) is not None:
        return rewriter.emit_constant(
            array[tuple(slices.get(slot, slice(None)) for slot in range(RANK))]
        )
    starts, ends, steps = zip(*map(_get_slice_bounds, slices.values()))
    steps = () if set(steps) == {1} else steps
    return rewriter.emit("slice", value, axes=tuple(slices), starts=starts, ends=ends, steps=steps)


def _get_slice_bounds(slot_slice: slice) -> tuple[int, int, int]:
    step = slot_slice.step or 1
    default_start, default_stop = (0, SLICE_END) if step > 0 else (-1, -SLICE_END)
    return (
        default_start if slot_slice.start is None else slot_slice.start,
        default_stop if slot_slice.stop is None else slot_slice.stop,
        step,
    )


def _is_full_slice(slot_slice: slice, size: int | None) -> bool:
    return (
        _get_slice_bounds(slot_slice) == (0, SLICE_END, 1)
        if size is None
        else range(size)[slot_slice] == range(size)
    )


def emit_pad(
    rewriter: LayerRewriter,
    value: SSAValue,
    slots: Slots,
    pads: Sequence[int],
    *fill_value: SSAValue,
) -> SSAValue:
    """Pad `slots` with zeros, or with the scalar `fill_value`. Negative `pads` crop."""
    padded_indices = [
        index for index in range(len(slots)) if pads[index] or pads[index + len(slots)]
    ]
    if not padded_indices:
        return value
    selected_pads = tuple(
        pads[index + edge_offset] for edge_offset in (0, len(slots)) for index in padded_indices
    )
    return rewriter.emit(
        "pad",
        value,
        *fill_value,
        axes=tuple(slots[index] for index in padded_indices),
        pads=selected_pads,
    )


def emit_reshape(rewriter: LayerRewriter, value: SSAValue, shape: TypeShape) -> SSAValue:
    """Reshape `value` to `shape`, which must have at most one dynamic dimension."""
    array = get_constant(value)
    if array is None or array.shape == shape:
        return rewriter.emit_reshape(value, shape)
    return rewriter.emit_constant(array.reshape([-1 if size is None else size for size in shape]))


def emit_transpose(
    rewriter: LayerRewriter, value: SSAValue, source_slots: Mapping[int, int]
) -> SSAValue:
    """Move each slot `source_slots[slot]` to `slot`. The remaining slots keep their order."""
    remaining_slots = iter(slot for slot in range(RANK) if slot not in source_slots.values())
    perm = tuple(
        source_slots[slot] if slot in source_slots else next(remaining_slots)
        for slot in range(RANK)
    )
    if (array := get_constant(value)) is not None:
        return rewriter.emit_constant(array.transpose(perm))
    shape = get_ranked_shape(value)
    if not is_data_reordered(shape, ALL_SLOTS, perm) and is_reshapable(value):
        return rewriter.emit_reshape(value, tuple(shape[slot] for slot in perm))
    return rewriter.emit("transpose", value, perm=perm)


def emit_expand(rewriter: LayerRewriter, value: SSAValue, shape: TypeShape) -> SSAValue:
    """Broadcast `value` to the static `shape`."""
    if get_static_shape(value) == shape:
        return value
    return rewriter.emit("expand", value, types=[make_tensor_type(get_dtype(value), shape)])


def emit_cast(rewriter: LayerRewriter, value: SSAValue, dtype: np.dtype[Any]) -> SSAValue:
    if get_dtype(value) == dtype:
        return value
    if (array := get_constant(value)) is not None:
        return rewriter.emit_constant(array.astype(dtype))
    return rewriter.emit("cast", value, types=[make_tensor_type(dtype, get_ranked_shape(value))])


def emit_gather(
    rewriter: LayerRewriter, value: SSAValue, slot: int, indices: ArrayLike
) -> SSAValue:
    return rewriter.emit("gather", value, rewriter.emit_constant(indices, np.int32), axis=slot)


def make_slot_vector(slot: int, vector: ArrayLike) -> np.ndarray[Any, Any]:
    """Reshape `vector` to a rank-8 array whose only non-unit dimension is `slot`."""
    return np.reshape(vector, make_slot_shape([-1], (slot,)))


def is_reshapable(value: SSAValue) -> bool:
    """Whether `value` has at most one dynamic dimension, which a reshape can infer."""
    return get_ranked_shape(value).count(None) <= 1


def collapse_shape_to_3d(shape: TypeShape, slot: int, middle_slot: int = W) -> TypeShape:
    """Collapse `shape` to N (slots before `slot`), `middle_slot` (`slot`) and C (the rest)."""
    collapsed_sizes = (
        get_element_count(shape[:slot]),
        shape[slot],
        get_element_count(shape[slot + 1 :]),
    )
    return make_slot_shape(collapsed_sizes, (N, middle_slot, C))


def replace_dims[T](shape: Sequence[T], sizes_by_slot: Mapping[int, T]) -> tuple[T, ...]:
    return tuple(sizes_by_slot.get(slot, size) for slot, size in enumerate(shape))


def group_slots_by_broadcast(slots: Slots, shapes: Sequence[TypeShape]) -> list[Slots]:
    """Group adjacent `slots` in which the same subset of `shapes` has size 1.

    The slots of a group can be merged into one slot.
    """
    slot_groups = groupby(slots, lambda slot: [shape[slot] == 1 for shape in shapes])
    return [tuple(slot_group) for _, slot_group in slot_groups]


def drop_empty_inputs(layer: ConcatLayer, rewriter: LayerRewriter) -> SSAValue | None:
    """Remove the empty inputs of a concat, for runtimes that do not support empty tensors."""
    inputs = [value for value in layer.operands if get_ranked_shape(value)[layer.axis] != 0]
    if len(inputs) == 1:
        return inputs[0]
    return (
        clone_layer_with(rewriter, layer, *inputs)
        if 0 < len(inputs) < len(layer.operands)
        else None
    )
