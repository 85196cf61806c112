"""A representation of a transpose that can be mapped to tensors of other shapes.

A transpose splits memory at some strides and permutes the factors between them. 1x3x4x5 to 1x4x5x3
has the split points (1, 20, 60). The order below the first and above the last split point is
unchanged, so an op that constrains only those ranges commutes with the transpose.
"""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from opt_tool.dialects.core.tensors import TypeShape

type SplitPoints = tuple[int, ...]
"""Strides in ascending order: three or more, or none if the transpose moves no data."""

DYNAMIC_SIZE = (1 << 61) - 1
"""The placeholder for a dynamic dimension: a prime larger than any tensor's element count."""

_INEXACT_MARKER_PRIME = (1 << 31) - 1
"""A prime factor that marks a split point as inexact after a dynamic reshape."""


def get_strides(shape: TypeShape) -> list[int]:
    """Return a list whose element k is the product of the k innermost sizes of `shape`."""
    return list(
        accumulate(
            (DYNAMIC_SIZE if size is None else size for size in reversed(shape)), mul, initial=1
        )
    )


def get_split_points(shape: TypeShape, perm: Sequence[int]) -> SplitPoints:
    """Return the split points of transposing a tensor of `shape` by `perm`."""
    non_unit_axes = [axis for axis, size in enumerate(shape) if size != 1]
    compact_index_by_axis = {axis: index for index, axis in enumerate(non_unit_axes)}
    compact_perm = [compact_index_by_axis[axis] for axis in perm if axis in compact_index_by_axis]
    axis_strides = get_strides(tuple(shape[axis] for axis in non_unit_axes))[::-1]
    contiguous_indices = {
        next_index
        for previous_index, next_index in zip(
            [-1, *compact_perm], [*compact_perm, len(non_unit_axes)]
        )
        if next_index - previous_index == 1
    }
    return _normalize_splits(
        [stride for index, stride in enumerate(axis_strides) if index not in contiguous_indices]
    )


def _normalize_splits(strides: Sequence[int]) -> SplitPoints:
    splits = tuple(sorted(set(strides)))
    return splits if len(splits) > 2 and splits[0] else ()


def map_splits_through_reshape(
    splits: SplitPoints, source_shape: TypeShape, target_shape: TypeShape
) -> SplitPoints:
    source_element_count, target_strides = get_strides(source_shape)[-1], get_strides(target_shape)
    if source_element_count == target_strides[-1] or not source_element_count:
        return splits
    max_static_stride = max(stride for stride in target_strides if stride < DYNAMIC_SIZE)

    def map_split(index: int, split: int) -> int:
        if split < DYNAMIC_SIZE and (
            max_static_stride % split == 0 or split % max_static_stride == 0
        ):
            return split
        if (
            source_element_count // split < DYNAMIC_SIZE
            and target_strides[-1] % (source_element_count // split or 1) == 0
        ):
            return target_strides[-1] // (source_element_count // split or 1)
        return max_static_stride * _INEXACT_MARKER_PRIME * (index + 1)

    return _normalize_splits([map_split(index, split) for index, split in enumerate(splits)])


def are_splits_exact(splits: SplitPoints) -> bool:
    return all(split % _INEXACT_MARKER_PRIME for split in splits)


def map_splits_through_op(
    splits: SplitPoints, source_shape: TypeShape, target_shape: TypeShape
) -> SplitPoints:
    """Map `splits` from `source_shape` to `target_shape`, aligning the innermost axes."""
    if source_shape == target_shape:
        return splits
    source_strides = get_strides(source_shape)
    target_strides = get_strides((1,) * (len(source_shape) - len(target_shape)) + target_shape)
    mapped_splits = []
    for split in splits:
        inner_indices = [
            inner_index for inner_index, stride in enumerate(source_strides) if stride <= split
        ]
        split_axis = (
            source_strides.index(split)
            if split == splits[-1] and split in source_strides
            else inner_indices[-1]
        )
        inner_size = split // source_strides[split_axis] if source_strides[split_axis] else 1
        if inner_size > 1 and (
            split_axis == len(source_shape)
            or target_strides[split_axis + 1] == target_strides[split_axis]
        ):
            inner_size = 1  # the axis is broadcast or reduced
        elif (
            inner_size > 1
            and target_strides[split_axis + 1] * source_strides[split_axis]
            != source_strides[split_axis + 1] * target_strides[split_axis]
        ):
            return ()
        mapped_splits.append(target_strides[split_axis] * inner_size)
    return _normalize_splits(mapped_splits)


def crosses_stride(splits: SplitPoints, stride: int) -> bool:
    """Whether the transpose with `splits` moves a factor from below `stride` to above it."""
    return splits[0] < stride < splits[-1]
