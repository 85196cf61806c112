"""Conversion of a rank-8 tensor to another layout or shape, with a minimal number of layers."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.slots import (
    DEFAULT_SLOTS,
    complete_permutation,
    get_non_unit_slots,
    make_slot_shape,
)
from opt_tool.dialects.core.dims import Dim, Shape, divide_dims_exactly, multiply_dims
from opt_tool.dialects.core.tensors import get_dtype
from opt_tool.transforms.layout.layouts import Layout, TransposeStep, get_transpose_steps
from opt_tool.transforms.lowering.builder import LayerBuilder, make_slotted_type


class LoweredValue(NamedTuple):
    """A rank-8 tensor that stores the elements of an ONNX value in `layout`."""

    value: SSAValue
    shape: Shape
    layout: Layout


def emit_reshape(builder: LayerBuilder, lowered_value: LoweredValue, shape: Shape) -> LoweredValue:
    if shape == lowered_value.shape:
        return lowered_value
    cache_key = ("reshape", lowered_value.value, shape)
    if cache_key not in builder.cache:
        dynamic_dims = [size for size in shape if not isinstance(size, int)]
        size_operands = map(builder.emit_dim, dynamic_dims if len(dynamic_dims) > 1 else ())
        result_types = [make_slotted_type(get_dtype(lowered_value.value), shape)]
        builder.cache[cache_key] = builder.emit(
            "reshape", lowered_value.value, *size_operands, types=result_types
        )
    return LoweredValue(builder.cache[cache_key], shape, lowered_value.layout)


def convert_layout(
    builder: LayerBuilder, lowered_value: LoweredValue, layout: Layout, shape: Shape
) -> LoweredValue:
    """Convert `lowered_value` to `layout`.

    The result has `shape` if the transposes can produce `shape` without an additional reshape.
    """
    transpose_steps = [
        step
        for transpose in get_transpose_steps(lowered_value.layout, layout)
        for step in _split_transpose(transpose, builder.profile.max_rank)
    ]
    for step in transpose_steps:
        lowered_value = _emit_transpose(builder, lowered_value, step, shape)
    return lowered_value._replace(layout=layout)


def _split_transpose(transpose: TransposeStep, max_rank: int) -> list[TransposeStep]:
    """Split a `transpose` of rank above `max_rank` into rank-4 transposes of one axis each."""
    if len(transpose.sizes) <= max_rank:
        return [transpose]
    transpose_steps, current_perm = [], list(range(len(transpose.sizes)))
    for target_index, axis in enumerate(transpose.perm):
        current_index = current_perm.index(axis)
        if current_index != target_index:
            axis_groups = (
                current_perm[:target_index],
                current_perm[target_index:current_index],
                [axis],
                current_perm[current_index + 1 :],
            )
            group_sizes = tuple(
                multiply_dims(transpose.sizes[group_axis] for group_axis in axis_group)
                for axis_group in axis_groups
            )
            transpose_steps.append(TransposeStep(group_sizes, (0, 2, 1, 3)))
            current_perm.insert(target_index, current_perm.pop(current_index))
    return transpose_steps


def _emit_transpose(
    builder: LayerBuilder,
    lowered_value: LoweredValue,
    transpose: TransposeStep,
    target_shape: Shape,
) -> LoweredValue:
    slot_runs = _find_slot_runs(transpose.sizes, lowered_value.shape)
    max_rank = builder.profile.max_rank
    if slot_runs is None or sum(map(len, slot_runs)) > max_rank:
        # Reshape first. Splitting as in `target_shape` avoids a second reshape afterwards.
        target_runs = _find_slot_runs(
            [transpose.sizes[axis] for axis in transpose.perm], target_shape
        )
        reshaped_sizes = list(transpose.sizes)
        if target_runs is not None and sum(map(len, target_runs)) <= max_rank:
            source_runs = (
                target_runs[transpose.perm.index(axis)] for axis in range(len(reshaped_sizes))
            )
            reshaped_sizes = [target_shape[slot] for run in source_runs for slot in run]
        lowered_value = emit_reshape(
            builder,
            lowered_value,
            make_slot_shape(reshaped_sizes, DEFAULT_SLOTS[len(reshaped_sizes)]),
        )
        slot_runs = _find_slot_runs(transpose.sizes, lowered_value.shape) or []
    source_slots = [slot for axis in transpose.perm for slot in slot_runs[axis]]
    target_slots = get_non_unit_slots(target_shape)
    if [target_shape[slot] for slot in target_slots] != [
        lowered_value.shape[slot] for slot in source_slots
    ]:
        target_slots = DEFAULT_SLOTS[len(source_slots)]
    perm = complete_permutation(source_slots, target_slots)
    result_shape = tuple(lowered_value.shape[slot] for slot in perm)
    return LoweredValue(
        builder.emit("transpose", lowered_value.value, perm=perm),
        result_shape,
        lowered_value.layout,
    )


def _find_slot_runs(sizes: Sequence[Dim], shape: Shape) -> list[list[int]] | None:
    """For each size in `sizes`, find consecutive slots of `shape` whose product is that size.

    Return None if the slots cannot be partitioned into such runs.
    """
    remaining_slots, slot_runs = list(get_non_unit_slots(shape)), list[list[int]]()
    for size in sizes:
        remaining_size: Dim | None = size
        slot_runs.append([])
        while remaining_size != 1:
            if remaining_size is None or not remaining_slots:
                return None
            slot_runs[-1].append(remaining_slots.pop(0))
            remaining_size = divide_dims_exactly(remaining_size, shape[slot_runs[-1][-1]])
    return slot_runs
