"""Construction of layers whose sizes may be known only at run time.

A `Size` supports `+`, `-` and `*`. Static sizes remain Python integers, so they add no layers.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from math import prod
from operator import mul

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.slots import ALL_SLOTS, C, N, Slots, W, make_slot_shape
from opt_tool.dialects.core.tensors import (
    TypeShape,
    get_dtype,
    get_ranked_shape,
    make_tensor_type,
    require_static_dim,
)
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import emit_pad, emit_reshape, make_slot_vector
from opt_tool.transforms.rewriting.expressions import Expression

type Size = int | Expression
"""A static size, or an int64 scalar."""


def emit_size(rewriter: LayerRewriter, value: SSAValue, slot: int) -> Size:
    size = get_ranked_shape(value)[slot]
    return Expression(rewriter, rewriter.emit("size", value, axis=slot)) if size is None else size


def emit_sizes(
    rewriter: LayerRewriter, value: SSAValue, overrides: Mapping[int, Size] | None = None
) -> tuple[Size, ...]:
    """Emit the size of each slot of `value`, or use its entry in `overrides`."""
    return tuple(
        overrides[slot] if overrides and slot in overrides else emit_size(rewriter, value, slot)
        for slot in ALL_SLOTS
    )


def multiply_sizes(sizes: Sequence[Size]) -> Size:
    static_product = prod(size for size in sizes if isinstance(size, int))
    factors: list[Size] = [size for size in sizes if not isinstance(size, int)]
    if not factors or not static_product:
        return static_product
    return reduce(mul, factors if static_product == 1 else [*factors, static_product])


def divide_size(size: Size, divisor: int) -> Size:
    """Floor-divide the non-negative `size` by `divisor`."""
    if divisor == 1:
        return size
    return size // divisor if isinstance(size, int) else size / divisor


def split_sizes(sizes: Iterable[Size]) -> tuple[TypeShape, list[SSAValue]]:
    """Split `sizes` into a layer parameter and one scalar operand per dynamic (`?`) entry."""
    sizes = list(sizes)
    parameter = tuple(size if isinstance(size, int) else None for size in sizes)
    return parameter, [size.value for size in sizes if not isinstance(size, int)]


def emit_dynamic_reshape(
    rewriter: LayerRewriter, value: SSAValue, sizes: Sequence[Size]
) -> SSAValue:
    """Reshape `value` to `sizes`, of which any number may be dynamic."""
    shape, dynamic_sizes = split_sizes(sizes)
    if len(dynamic_sizes) > 1:
        return rewriter.emit_reshape(value, shape, *dynamic_sizes)
    return emit_reshape(rewriter, value, shape)


def emit_dynamic_expand(
    rewriter: LayerRewriter, value: SSAValue, sizes: Sequence[Size]
) -> SSAValue:
    """Broadcast `value` to `sizes`, of which any number may be dynamic."""
    shape, dynamic_sizes = split_sizes(sizes)
    if not dynamic_sizes and get_ranked_shape(value) == shape:
        return value
    result_types = [make_tensor_type(get_dtype(value), shape)]
    return rewriter.emit("expand", value, *dynamic_sizes, types=result_types)


def collapse_sizes_to_3d(
    sizes: Sequence[Size], slot: int, middle_slot: int = W
) -> tuple[Size, ...]:
    """Collapse `sizes` to N (slots before `slot`), `middle_slot` (`slot`) and C (the rest)."""
    collapsed_sizes = multiply_sizes(sizes[:slot]), sizes[slot], multiply_sizes(sizes[slot + 1 :])
    return make_slot_shape(collapsed_sizes, (N, middle_slot, C))


def emit_scalar_size(rewriter: LayerRewriter, size: Size) -> Expression:
    if isinstance(size, int):
        return Expression(rewriter, rewriter.emit_constant(size, "int64"))
    return size


def get_parameter_sizes(
    rewriter: LayerRewriter, layer: Layer, parameter: Iterable[int | None]
) -> list[Size]:
    """Return `parameter` of `layer`, with each `?` replaced by its scalar operand."""
    sizes = layer.resolve_dynamic_values(parameter)
    return [size if isinstance(size, int) else Expression(rewriter, size) for size in sizes]


def emit_index_vector(rewriter: LayerRewriter, size: Size, slot: int, dtype: str) -> Expression:
    """Emit the values from 0 to `size - 1` along `slot`."""
    if isinstance(size, int):
        indices = make_slot_vector(slot, np.arange(size))
        return Expression(rewriter, rewriter.emit_constant(indices, dtype))
    return emit_range(rewriter, size, slot).cast(dtype)


def emit_range(rewriter: LayerRewriter, size: Size, slot: int) -> Expression:
    """Emit the int32 values from 0 to `size - 1` with a layer, even if `size` is static."""
    start, step = (
        Expression(rewriter, rewriter.emit_constant(constant, "int32")) for constant in (0, 1)
    )
    stop = size if isinstance(size, int) else size.cast("int32")
    result_types = [make_tensor_type("int32", make_slot_shape(split_sizes([size])[0], (slot,)))]
    return start.range(stop, step, slots=((), (), (), (slot,)), types=result_types)


def emit_dynamic_pad(
    rewriter: LayerRewriter,
    value: SSAValue,
    slots: Slots,
    pads: Sequence[Size],
    *fill_value: SSAValue,
) -> SSAValue:
    """Pad `slots` with zeros, or with the scalar `fill_value`."""
    pads_parameter, dynamic_pads = split_sizes(pads)
    if not dynamic_pads:
        return emit_pad(
            rewriter, value, slots, list(map(require_static_dim, pads_parameter)), *fill_value
        )
    return rewriter.emit("pad", value, *fill_value, *dynamic_pads, axes=slots, pads=pads_parameter)


def emit_dynamic_slice(
    rewriter: LayerRewriter, value: SSAValue, bounds: Mapping[int, tuple[Size, Size]]
) -> SSAValue:
    """Slice `value`. `bounds` maps a slot to its start and end."""
    slots = tuple(sorted(bounds))
    starts, start_scalars = split_sizes(bounds[slot][0] for slot in slots)
    ends, end_scalars = split_sizes(bounds[slot][1] for slot in slots)
    return rewriter.emit(
        "slice", value, *start_scalars, *end_scalars, axes=slots, starts=starts, ends=ends
    )
