"""Tracking channels through ops that only rearrange a tensor.

Each `constant` parameter broadcasts against the tensor and has the same rank.
"""

from collections.abc import Sequence
from math import prod

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.core.dims import Dim, Shape, divide_dims_exactly, multiply_dims
from opt_tool.dialects.core.permutations import invert_permutation
from opt_tool.dialects.core.tensors import Array
from opt_tool.dialects.onnx.interfaces import NotApplicable
from opt_tool.dialects.onnx.operators.reshaping import get_permutation
from opt_tool.dialects.onnx.operators.slicing import get_slice_bounds
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.transforms.rewriting.matchers import (
    clone_op_with,
    get_single_use_producer,
    require_match,
)
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

RECTIFIERS = ("Relu", "LeakyRelu")
"""Ops that commute with a positive scale, as views do."""
_MAX_VIEW_CHAIN_LENGTH = 8
_MAX_CONSTANT_ELEMENT_COUNT = 1 << 20


def match_view_chain(value: SSAValue, *op_types: str) -> tuple[SSAValue, list[OnnxOp]]:
    """Return the input and the ops of the single-use `op_types` chain that ends in `value`."""
    views: list[OnnxOp] = []
    while len(views) < _MAX_VIEW_CHAIN_LENGTH and (
        view := get_single_use_producer(value, *op_types)
    ):
        views.insert(0, view)
        value = view.input
    return value, views


def emit_view_chain(rewriter: OnnxRewriter, value: SSAValue, views: Sequence[OnnxOp]) -> SSAValue:
    for view in views:
        value = clone_op_with(rewriter, view, value)
    return value


def get_varying_axes(constant: Array) -> list[int]:
    return [axis for axis, size in enumerate(constant.shape) if size != 1]


def propagate_constant(
    constant: Array, views: Sequence[OnnxOp], facts: ShapeAnalysis, *, is_toward_input: bool
) -> Array:
    """Map `constant` to the input of `views` if `is_toward_input`, or else to their result."""
    for view in views[::-1] if is_toward_input else views:
        target_shape, source_shape = (
            facts.require_shape(view.input),
            facts.require_shape(view.result),
        )
        if not is_toward_input:
            source_shape, target_shape = target_shape, source_shape
        if view.op_type == "Transpose":
            perm = get_permutation(view, len(source_shape))
            constant = constant.transpose(invert_permutation(perm) if is_toward_input else perm)
        elif view.op_type == "Slice":
            require_match(
                constant.size == 1
                or get_slice_bounds(view, facts).keys().isdisjoint(get_varying_axes(constant)),
                f"the constant of shape {constant.shape} varies along a sliced axis",
            )
        elif view.op_type not in RECTIFIERS:
            constant = _reshape_constant(constant, source_shape, target_shape)
    return constant


def locate_reshaped_axis(axis_size: int, stride: Dim, shape: Shape) -> tuple[int, int, int]:
    """Locate an axis with `axis_size` and `stride` in a tensor that is reshaped to `shape`.

    Returns the start and end of the range of axes of `shape` that contains the axis, and the stride
    of the axis within that range.
    """
    end_axis, remaining_stride = len(shape), stride
    while (
        end_axis
        and remaining_stride != 1
        and (quotient := divide_dims_exactly(remaining_stride, shape[end_axis - 1])) is not None
    ):
        end_axis, remaining_stride = end_axis - 1, quotient
    while end_axis and shape[end_axis - 1] == 1:
        end_axis -= 1
    if isinstance(remaining_stride, int) and axis_size * remaining_stride:
        for start_axis in reversed(range(end_axis)):
            element_count = multiply_dims(shape[start_axis:end_axis])
            if (
                isinstance(element_count, int)
                and element_count
                and element_count % (axis_size * remaining_stride) == 0
            ):
                return start_axis, end_axis, remaining_stride
    raise NotApplicable(
        f"the reshape to {shape} merges the axis of size {axis_size} "
        "with a dynamic or indivisible axis"
    )


def _reshape_constant(constant: Array, source_shape: Shape, target_shape: Shape) -> Array:
    varying_axes = get_varying_axes(constant)
    if not varying_axes:
        return constant.reshape((1,) * len(target_shape))
    source_sizes = _require_static_dims(source_shape[varying_axes[0] : varying_axes[-1] + 1])
    start_axis, end_axis, axis_stride = locate_reshaped_axis(
        prod(source_sizes), multiply_dims(source_shape[varying_axes[-1] + 1 :]), target_shape
    )
    target_sizes = _require_static_dims(target_shape[start_axis:end_axis])
    require_match(
        prod(target_sizes) <= _MAX_CONSTANT_ELEMENT_COUNT,
        f"the reshaped constant has {prod(target_sizes)} elements; "
        f"the limit is {_MAX_CONSTANT_ELEMENT_COUNT}",
    )
    repeating_block = np.broadcast_to(
        constant.reshape(constant.shape[varying_axes[0] : varying_axes[-1] + 1]), source_sizes
    )
    flat_constant = np.tile(
        np.repeat(repeating_block, axis_stride),
        prod(target_sizes) // (repeating_block.size * axis_stride),
    )
    return collapse_uniform_axes(
        flat_constant.reshape(
            (1,) * start_axis + target_sizes + (1,) * (len(target_shape) - end_axis)
        )
    )


def _require_static_dims(shape: Shape) -> tuple[int, ...]:
    sizes = tuple(size for size in shape if isinstance(size, int))
    require_match(len(sizes) == len(shape), f"the constant varies along the dynamic sizes {shape}")
    return sizes


def collapse_uniform_axes(constant: Array) -> Array:
    """Reduce an axis of `constant` to size 1 if all slices along that axis are equal."""
    for axis in get_varying_axes(constant):
        leading_slice = constant.take([0], axis)
        if (constant == leading_slice).all():
            constant = leading_slice
    return constant


def flatten_constant(
    constant: Array, channel_axes: Sequence[int], channel_sizes: Sequence[int]
) -> Array:
    """Flatten `constant`, which must vary only along the adjacent `channel_axes`, to a vector."""
    if constant.size == 1:
        return np.full(prod(channel_sizes), constant.flat[0])
    if not set(get_varying_axes(constant)) <= set(channel_axes):
        constant = collapse_uniform_axes(constant)
        require_match(
            set(get_varying_axes(constant)) <= set(channel_axes),
            f"the constant of shape {constant.shape} varies outside the channel axes"
            f" {list(channel_axes)}",
        )
    channel_values = constant.reshape([constant.shape[axis] for axis in channel_axes])
    return (
        channel_values
        if channel_values.size == prod(channel_sizes)
        else np.broadcast_to(channel_values, channel_sizes)
    ).ravel()
