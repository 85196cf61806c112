"""The memory layout of a tensor, independent of its shape.

A layout lists factors of the flat ONNX index, outermost first. The factor (size, stride) is
`index // stride % size`. A 1x3x4x5 tensor stored channels-last is ((20, 1), (3, 20)).
A Reshape therefore preserves a layout, and axes of size 1 do not affect the layout.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

from opt_tool.dialects.core.dims import Dim, Shape, divide_dims_exactly, multiply_dims

type LayoutFactor = tuple[Dim, Dim]
type Layout = tuple[LayoutFactor, ...]

ONNX_ORDER: Layout = ()


def make_layout(factors: Iterable[LayoutFactor]) -> Layout:
    """Return the canonical layout: merge contiguous `factors`, and drop `factors` of size 1."""
    merged_factors: list[LayoutFactor] = []
    for size, stride in factors:
        if merged_factors and merged_factors[-1][1] == size * stride:
            merged_factors[-1] = (merged_factors[-1][0] * size, stride)
        elif size != 1:
            merged_factors.append((size, stride))
    return tuple(merged_factors) if len(merged_factors) > 1 else ONNX_ORDER


def get_strides(shape: Sequence[Dim]) -> list[Dim]:
    strides: list[Dim] = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return strides


def get_permuted_layout(shape: Shape, perm: Iterable[int]) -> Layout:
    """Return the layout of a tensor of `shape` stored as `numpy.transpose(tensor, perm)`."""
    strides = get_strides(shape)
    return make_layout((shape[axis], strides[axis]) for axis in perm)


def refine_layout(
    layout: Layout, element_count: Dim, required_strides: Iterable[Dim]
) -> list[LayoutFactor] | None:
    """Split `layout` so that it has all `required_strides`. Return None if a split is inexact."""
    factors = list(layout or [(element_count, 1)])
    for required_stride in required_strides:
        if required_stride == element_count or any(
            stride == required_stride for _, stride in factors
        ):
            continue
        for index, (size, stride) in enumerate(factors):
            inner_size = divide_dims_exactly(required_stride, stride)
            outer_size = None if inner_size is None else divide_dims_exactly(size, inner_size)
            if inner_size is not None and outer_size is not None:
                factors[index : index + 1] = [(outer_size, required_stride), (inner_size, stride)]
                break
        else:
            return None
    return factors


class TransposeStep(NamedTuple):
    """A reshape to `sizes`, followed by a transpose by `perm`."""

    sizes: Shape
    perm: tuple[int, ...]


@lru_cache(maxsize=4096)
def get_transpose_steps(source_layout: Layout, target_layout: Layout) -> tuple[TransposeStep, ...]:
    """Return the steps that convert `source_layout` to `target_layout`.

    Returns two steps if the layouts have no common refinement, and otherwise at most one step.
    """
    if source_layout == target_layout:
        return ()
    element_count = multiply_dims(size for size, _ in source_layout or target_layout)
    source_factors = refine_layout(
        source_layout, element_count, (stride for _, stride in target_layout)
    )
    target_factors = refine_layout(
        target_layout, element_count, (stride for _, stride in source_layout)
    )
    if source_factors is None or target_factors is None:
        return get_transpose_steps(source_layout, ONNX_ORDER) + get_transpose_steps(
            ONNX_ORDER, target_layout
        )
    target_runs: list[list[int]] = []  # factors that are adjacent in both layouts
    for factor_index in map(source_factors.index, target_factors):
        if target_runs and target_runs[-1][-1] + 1 == factor_index:
            target_runs[-1].append(factor_index)
        else:
            target_runs.append([factor_index])
    source_runs = sorted(target_runs)
    run_sizes = tuple(
        multiply_dims(source_factors[factor_index][0] for factor_index in run)
        for run in source_runs
    )
    return (TransposeStep(run_sizes, tuple(map(source_runs.index, target_runs))),)


@lru_cache(maxsize=1 << 14)
def needs_two_transposes(source_layout: Layout, target_layout: Layout) -> bool:
    """Return whether `source_layout` and `target_layout` have no common refinement.

    A common refinement exists unless the layouts have two strides of which neither divides the
    other.
    """
    return not _is_divisibility_chain(
        frozenset([stride for _, stride in (*source_layout, *target_layout)])
    )


@lru_cache(maxsize=4096)
def _is_divisibility_chain(strides: frozenset[Dim]) -> bool:
    return all(
        divide_dims_exactly(lhs, rhs) or divide_dims_exactly(rhs, lhs)
        for lhs, rhs in combinations(strides, 2)
    )
