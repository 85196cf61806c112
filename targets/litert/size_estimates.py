"""Sizes for cost heuristics, in which a dynamic dimension counts as 1."""

from math import prod

from xdsl.ir import SSAValue

from opt_tool.dialects.core.tensors import TypeShape, get_ranked_shape


def estimate_shape(value: SSAValue) -> list[int]:
    """Return the shape of `value`, with 1 for each dynamic or empty dimension."""
    return [size or 1 for size in get_ranked_shape(value)]


def estimate_element_count(shape: TypeShape) -> int:
    return prod(size for size in shape if size)
