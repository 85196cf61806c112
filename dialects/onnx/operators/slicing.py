"""Operators that slice, concatenate or pad tensors."""

from math import gcd
from typing import Any, NamedTuple

import numpy as np

from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.dims import (
    Dim,
    Shape,
    add_dims,
    are_dims_known_unequal,
    make_max_dim,
    make_min_dim,
)
from opt_tool.dialects.core.tensors import Array, format_shape
from opt_tool.dialects.onnx.axis_rules import (
    AXIS_RULES,
    AxisRule,
    make_axis_labels,
    make_axis_rule,
    normalize_axes,
    normalize_axis,
)
from opt_tool.dialects.onnx.interfaces import (
    FOLD_RULES,
    SHAPE_RULES,
    SIZE_RULES,
    InferredShape,
    NotApplicable,
    ShapeContext,
)
from opt_tool.dialects.onnx.operators.reshaping import get_optional_ints
from opt_tool.dialects.onnx.ops import OnnxOp

_INT32_MAX = 2**31 - 1
"""Exporters write a bound of at least this magnitude for an unbounded slice."""

_INT64_MAX = 2**63 - 1


def _get_granularity(*sizes: Dim) -> int:
    """Return the largest block size that divides all `sizes`."""
    return gcd(*(size if isinstance(size, int) else 1 for size in sizes))


def _make_dynamic_shapes(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    return [[None] * len(facts.require_shape(op.input))] * len(op.results)


# Concat and Split


@SHAPE_RULES("Concat")
def _infer_concat_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    operand_shapes = [facts.get_shape(operand) for operand in op.operands]
    ranked_shapes = [shape for shape in operand_shapes if shape is not None]
    if not ranked_shapes:
        raise NotApplicable
    axis = normalize_axis(op, op.get_attribute("axis"), len(ranked_shapes[0]))
    result_shape: list[Dim | None] = list(ranked_shapes[0])
    for shape in dict.fromkeys(ranked_shapes[1:]):
        dim_pairs = [
            (reference_size, operand_size)
            for index, (reference_size, operand_size) in enumerate(zip(ranked_shapes[0], shape))
            if index != axis
        ]
        if len(shape) != len(result_shape) or any(
            are_dims_known_unequal(reference_size, operand_size)
            for reference_size, operand_size in dim_pairs
        ):
            raise InputError(
                f"cannot concatenate {format_shape(ranked_shapes[0])} and {format_shape(shape)}"
                f" along axis {axis}",
                op,
            )
        result_shape = [
            operand_size if isinstance(operand_size, int) else merged_size
            for merged_size, operand_size in zip(result_shape, shape)
        ]
    result_shape[axis] = (
        None if None in operand_shapes else add_dims(shape[axis] for shape in ranked_shapes)
    )
    return [result_shape]


@FOLD_RULES("Concat")
@SIZE_RULES("Concat")
def _fold_concat(op: OnnxOp, facts: ShapeContext, *operand_arrays: Array) -> Any:
    return np.concatenate(operand_arrays, op.get_attribute("axis"))


def _make_segment_rule(op: OnnxOp, facts: ShapeContext, segment_shapes: list[Shape]) -> AxisRule:
    labels = make_axis_labels(len(segment_shapes[0]))
    axis = op.get_attribute("axis") % len(labels)
    granularity_by_label = {
        labels[axis]: _get_granularity(*(shape[axis] for shape in segment_shapes))
    }
    operand_labels = [labels] * (len(op.operands) if op.op_type == "Concat" else 1)
    return make_axis_rule(
        op,
        facts,
        operand_labels,
        [labels] * len(op.results),
        labels,
        granularities=granularity_by_label,
    )


@AXIS_RULES("Concat")
def _make_concat_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule:
    return _make_segment_rule(op, facts, [facts.require_shape(operand) for operand in op.operands])


def get_split_sizes(op: OnnxOp, facts: ShapeContext) -> Shape:
    shape, result_count = facts.require_shape(op.input), len(op.results)
    axis_size = shape[normalize_axis(op, op.get_attribute("axis"), len(shape))]
    if op.get_optional_operand("split") is None:
        segment_size = (axis_size + result_count - 1) // result_count
        return (*[segment_size] * (result_count - 1), axis_size - segment_size * (result_count - 1))
    split_sizes = facts.require_dims(op.get_operand("split"))
    if len(split_sizes) != result_count or are_dims_known_unequal(add_dims(split_sizes), axis_size):
        raise InputError(
            f"cannot split an axis of size {axis_size} into {result_count} results"
            f" with split={format_shape(split_sizes)}",
            op,
        )
    return split_sizes


@SHAPE_RULES("Split")
def _infer_split_shapes(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    shape = facts.require_shape(op.input)
    axis = normalize_axis(op, op.get_attribute("axis"), len(shape))
    try:
        return [
            (*shape[:axis], segment_size, *shape[axis + 1 :])
            for segment_size in get_split_sizes(op, facts)
        ]
    except NotApplicable:
        return _make_dynamic_shapes(op, facts)


@FOLD_RULES("Split")
@SIZE_RULES("Split")
def _fold_split(op: OnnxOp, facts: ShapeContext, data: Array, *_: Array) -> Any:
    return np.split(
        data, np.cumsum(np.array(get_split_sizes(op, facts)[:-1], int)), op.get_attribute("axis")
    )


@AXIS_RULES("Split")
def _make_split_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule:
    get_split_sizes(op, facts)  # raises NotApplicable if the split sizes are unknown
    return _make_segment_rule(op, facts, [facts.require_shape(result) for result in op.results])


# Slice


class SliceBounds(NamedTuple):
    """ONNX slice bounds: negative values count from the end, and all values are clamped."""

    start: Dim
    end: Dim
    step: int

    def get_indices(self, axis_size: Dim) -> range | None:
        """Return the selected indices, or None if a bound or `axis_size` is symbolic."""
        start, end = self.start, self.end
        if not (isinstance(axis_size, int) and isinstance(start, int) and isinstance(end, int)):
            return None
        if self.step < 0:
            # ONNX clamps `start` to index 0; Python would select nothing.
            start = max(start, -axis_size)
        return range(axis_size)[start : end : self.step]

    def get_length(self, axis_size: Dim, facts: ShapeContext) -> Dim | None:
        if (indices := self.get_indices(axis_size)) is not None:
            return len(indices)
        if self.step < 0:
            is_full_range = (
                self.start == -1 and isinstance(self.end, int) and self.end <= -_INT32_MAX
            )
            return axis_size if is_full_range and self.step == -1 else None
        start, end = (_normalize_bound(bound, axis_size, facts) for bound in (self.start, self.end))
        if start is None or end is None:
            return None
        extent = end - start if facts.is_non_negative(end - start) else make_max_dim(end - start, 0)
        return (extent + self.step - 1) // self.step


def _normalize_bound(bound: Dim, axis_size: Dim, facts: ShapeContext) -> Dim | None:
    if isinstance(bound, int) and bound < 0:
        return 0 if bound <= -_INT32_MAX else make_max_dim(axis_size + bound, 0)
    if bound == 0:
        return 0
    if isinstance(bound, int) and bound >= _INT32_MAX:
        return axis_size
    return make_min_dim(bound, axis_size) if facts.is_non_negative(bound) else None


def get_slice_bounds(op: OnnxOp, facts: ShapeContext) -> dict[int, SliceBounds]:
    """Return the bounds of each axis that the Slice `op` changes."""
    shape = facts.require_shape(op.input)
    starts, ends = (facts.require_dims(op.get_operand(name)) for name in ("starts", "ends"))
    if (axes := get_optional_ints(op, facts, "axes")) is None:
        axes = tuple(range(len(starts)))
    if (steps := get_optional_ints(op, facts, "steps")) is None:
        steps = (1,) * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        operand_lengths = [len(starts), len(ends), len(axes), len(steps)]
        raise InputError(
            f"starts, ends, axes and steps must have equal lengths, got {operand_lengths}", op
        )
    if 0 in steps:
        raise InputError(f"operand 'steps' must not contain 0, got {list(steps)}", op)
    # ONNX Runtime treats an end of INT32_MAX or INT64_MAX as unbounded for negative steps too.
    ends = tuple(
        -_INT64_MAX if step < 0 and end in (_INT32_MAX, _INT64_MAX) else end
        for end, step in zip(ends, steps)
    )
    axis_bounds_pairs = zip(
        normalize_axes(op, axes, len(shape)), map(SliceBounds, starts, ends, steps)
    )
    return {
        axis: bounds
        for axis, bounds in axis_bounds_pairs
        if bounds.step != 1 or bounds.get_length(shape[axis], facts) != shape[axis]
    }


@SHAPE_RULES("Slice")
def _infer_slice_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    try:
        bounds_by_axis = get_slice_bounds(op, facts)
    except NotApplicable:
        return _make_dynamic_shapes(op, facts)
    shape = facts.require_shape(op.input)
    return [
        [
            bounds_by_axis[axis].get_length(size, facts) if axis in bounds_by_axis else size
            for axis, size in enumerate(shape)
        ]
    ]


@FOLD_RULES("Slice")
@SIZE_RULES("Slice")
def _fold_slice(op: OnnxOp, facts: ShapeContext, data: Array, *_: Array) -> Any:
    axis_slices = [slice(None)] * data.ndim
    for axis, bounds in get_slice_bounds(op, facts).items():
        indices = bounds.get_indices(data.shape[axis])
        if indices is None:
            raise NotApplicable
        stop_index = None if indices.stop < 0 else indices.stop
        axis_slices[axis] = slice(indices.start, stop_index, indices.step) if indices else slice(0)
    return data[tuple(axis_slices)]


@AXIS_RULES("Slice")
def _make_slice_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule:
    shape = facts.require_shape(op.input)
    labels, granularity_by_label = make_axis_labels(len(shape)), {}
    for axis, bounds in get_slice_bounds(op, facts).items():
        indices = bounds.get_indices(shape[axis])
        is_contiguous = indices is not None and bounds.step == 1
        granularity_by_label[labels[axis]] = (
            _get_granularity(indices.start, indices.stop, shape[axis])
            if indices and is_contiguous
            else 1
        )
    return make_axis_rule(op, facts, [labels], [labels], labels, granularities=granularity_by_label)


# Pad


def get_padding_by_axis(op: OnnxOp, facts: ShapeContext) -> dict[int, tuple[Dim, Dim]]:
    """Return the leading and trailing padding of each axis that `op` pads."""
    rank, pads = len(facts.require_shape(op.input)), facts.require_dims(op.get_operand("pads"))
    explicit_axes = get_optional_ints(op, facts, "axes")
    axes = range(rank) if explicit_axes is None else normalize_axes(op, explicit_axes, rank)
    if len(pads) != 2 * len(axes):
        raise InputError(f"operand 'pads' has {len(pads)} elements, expected {2 * len(axes)}", op)
    return {
        axis: padding
        for axis, padding in zip(axes, zip(pads, pads[len(axes) :]))
        if padding != (0, 0)
    }


@SHAPE_RULES("Pad")
def _infer_pad_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    try:
        padding_by_axis = get_padding_by_axis(op, facts)
    except NotApplicable:
        return _make_dynamic_shapes(op, facts)
    shape = facts.require_shape(op.input)
    return [
        [
            add_dims((size, *padding_by_axis[axis])) if axis in padding_by_axis else size
            for axis, size in enumerate(shape)
        ]
    ]


@FOLD_RULES("Pad")
def _fold_pad(
    op: OnnxOp, facts: ShapeContext, data: Array, pads: Array, *optional_operands: Array | None
) -> Any:
    if (
        op.get_attribute("mode") != "constant"
        or (pads < 0).any()
        or data.dtype.kind not in "biuf"
        or not data.ndim
    ):
        raise NotApplicable
    padding_by_axis, fill_value = (
        get_padding_by_axis(op, facts),
        optional_operands[0] if optional_operands else None,
    )
    pad_widths = np.array([padding_by_axis.get(axis, (0, 0)) for axis in range(data.ndim)])
    return np.pad(
        data, pad_widths, constant_values=0 if fill_value is None else fill_value.reshape(())
    )


@AXIS_RULES("Pad")
def _make_pad_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule | None:
    if op.get_attribute("mode") not in ("constant", "reflect", "edge", "wrap"):
        return None
    labels = make_axis_labels(len(facts.require_shape(op.input)))
    padded_labels = [labels[axis] for axis in get_padding_by_axis(op, facts)]
    return make_axis_rule(
        op, facts, [labels, None, []], [labels], labels, unsplittable=padded_labels
    )
