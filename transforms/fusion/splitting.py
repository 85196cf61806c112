"""Splitting a dense layer whose users all slice it, such as a fused QKV projection."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, islice, pairwise

import numpy as np
from xdsl.ir import Operation, SSAValue

from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.dims import Shape, multiply_dims
from opt_tool.dialects.core.tensors import Array
from opt_tool.dialects.onnx.interfaces import NotApplicable
from opt_tool.dialects.onnx.operators.linear import MATMUL_OPS
from opt_tool.dialects.onnx.operators.reshaping import get_permutation
from opt_tool.dialects.onnx.operators.slicing import get_slice_bounds, get_split_sizes
from opt_tool.dialects.onnx.ops import OnnxOp, producer
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.transforms.fusion.linear_op import LinearOp, match_linear_op
from opt_tool.transforms.fusion.views import locate_reshaped_axis, match_view_chain
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import (
    VIEW_OPS,
    clone_op_with,
    emit_onnx_reshape,
    get_single_user,
    require_match,
)
from opt_tool.transforms.rewriting.onnx import OnnxRewriter, has_consistent_shapes

RULES = Rules("onnx")

_MAX_SELECTION_COUNT = 8
"""With more selections, the narrow matrix products are slower than the slices."""


def _get_selections(op: Operation, facts: ShapeAnalysis) -> tuple[int, list[Array]]:
    """Return the axis that `op` selects along, and the selected indices for each of its results."""
    if not isinstance(op, OnnxOp) or op.op_type not in ("Slice", "Split", "Gather"):
        raise NotApplicable(f"the user {op.name} is not a Slice, Split or Gather")
    input_shape = facts.require_shape(op.input)
    bounds_by_axis = get_slice_bounds(op, facts) if op.op_type == "Slice" else {}
    require_match(
        op.op_type != "Slice" or len(bounds_by_axis) == 1,
        f"the Slice selects along axes {list(bounds_by_axis)}; expected one axis",
    )
    axis = (
        next(iter(bounds_by_axis))
        if bounds_by_axis
        else op.get_attribute("axis") % len(input_shape)
    )
    axis_size = input_shape[axis]
    if not isinstance(axis_size, int):
        raise NotApplicable(f"the selected axis {axis} has the dynamic size {axis_size}")
    if bounds_by_axis:
        return axis, [np.array(bounds_by_axis[axis].get_indices(axis_size) or (), int)]
    if op.op_type == "Split":
        split_sizes = [dim for dim in get_split_sizes(op, facts) if isinstance(dim, int)]
        require_match(
            len(split_sizes) == len(op.results),
            "an element of the Split's split operand is dynamic",
        )
        return axis, [
            np.arange(*interval) for interval in pairwise(accumulate(split_sizes, initial=0))
        ]
    indices = get_constant(op.get_operand("indices"))
    if (
        indices is None
        or indices.ndim > 1
        or not ((-axis_size <= indices) & (indices < axis_size)).all()
    ):
        raise NotApplicable(
            "the Gather's indices are not a constant scalar or vector"
            f" in [{-axis_size}, {axis_size})"
        )
    return axis, [indices.ravel() % axis_size]


def _require_disjoint_users(op: OnnxOp, axis: int, facts: ShapeAnalysis) -> None:
    selections: list[Array] = []
    for use in islice(op.input.uses, _MAX_SELECTION_COUNT + 1):
        require_match(
            use.index == 0 and use.operation.parent is op.parent,
            f"a user reads the result as operand {use.index} instead of 0, or is in another block",
        )
        require_match(
            has_consistent_shapes(use.operation, facts),
            f"the user {use.operation.name} has inconsistent shapes",
        )
        user_axis, user_selections = _get_selections(use.operation, facts)
        require_match(
            user_axis == axis and all(selection.size for selection in user_selections),
            f"a selection is empty, or its axis {user_axis} differs from axis {axis}",
        )
        selections += user_selections
    selected_indices = np.concatenate(selections).tolist()
    require_match(
        len(selections) <= _MAX_SELECTION_COUNT
        and len(set(selected_indices)) == len(selected_indices),
        f"the {len(selections)} selections overlap, or exceed the limit of {_MAX_SELECTION_COUNT}",
    )


def _trace_selection(
    views: list[OnnxOp], axis: int, indices: Array, facts: ShapeAnalysis
) -> Iterator[tuple[int, Array]]:
    """Yield the equivalent (axis, indices) for each view, last to first, then for their input."""
    for view in reversed(views):
        yield axis, indices
        input_shape, result_shape = (
            facts.require_shape(view.input),
            facts.require_shape(view.result),
        )
        if view.op_type == "Transpose":
            axis = get_permutation(view, len(input_shape))[axis]
            continue
        axis_size = result_shape[axis]
        assert isinstance(axis_size, int)
        axis, end_axis, axis_stride = locate_reshaped_axis(
            axis_size, multiply_dims(result_shape[axis + 1 :]), input_shape
        )
        require_match(
            end_axis == axis + 1,
            f"the selected axis spans axes {axis} to {end_axis - 1} of the reshape's input",
        )
        input_size = input_shape[axis]
        assert isinstance(input_size, int)
        indices = np.arange(input_size).reshape(-1, axis_size, axis_stride)[:, indices].ravel()
    yield axis, indices


def _emit_sliced_view(
    rewriter: OnnxRewriter, view: OnnxOp, value: SSAValue, axis: int, axis_size: int
) -> SSAValue:
    if view.op_type == "Transpose":
        return clone_op_with(rewriter, view, value)
    original_shape = rewriter.facts.require_shape(view.result)
    sliced_shape: Shape = (*original_shape[:axis], axis_size, *original_shape[axis + 1 :])
    result = rewriter.try_emit_reshape(value, sliced_shape)
    if result is None and view.op_type == "Reshape":
        axis_mask = rewriter.emit_constant(np.arange(len(sliced_shape)) == axis)
        shape_operand = rewriter.emit(
            "Where", axis_mask, rewriter.emit_ints(axis_size), view.get_operand("shape")
        )
        result = clone_op_with(rewriter, view, value, shape_operand)
    result = result or clone_op_with(rewriter, view, value)
    require_match(
        rewriter.facts.get_shape(result) == sliced_shape,
        f"the sliced {view.op_type} does not have the shape {sliced_shape}",
    )
    return result


def _emit_sliced_layer(
    rewriter: OnnxRewriter, layer: LinearOp, views: list[OnnxOp], axis: int, indices: Array
) -> SSAValue:
    *selections, (axis, feature_indices) = _trace_selection(views, axis, indices, rewriter.facts)
    require_match(
        (axis,) == layer.axes, f"the selected axis {axis} is not the feature axis {layer.axes[0]}"
    )
    is_contiguous = (np.diff(feature_indices) == 1).all()
    feature_selection = (
        slice(feature_indices[0], feature_indices[-1] + 1) if is_contiguous else feature_indices
    )  # a slice avoids a copy
    bias = None if layer.bias is None else layer.bias[feature_selection]
    value = replace(layer.replace_weights(layer.weights[:, feature_selection]), bias=bias).emit(
        rewriter
    )
    for view, (axis, indices) in zip(views, reversed(selections)):
        value = _emit_sliced_view(rewriter, view, value, axis, len(indices))
    return value


@RULES("Slice", "Split", "Gather")
def split_dense(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Replace the selection `op` with a dense layer that computes only the selected features.

    Requires all users of the layer to be static, disjoint selections of its features.
    """
    facts, source = rewriter.facts, op.input
    views: list[OnnxOp] = []
    if last_view := producer(source, *VIEW_OPS):
        source, views = match_view_chain(last_view.input, *VIEW_OPS)
        require_match(
            get_single_user(source) and last_view.parent is op.parent,
            "the layer has other users, or is in another block",
        )
        views.append(last_view)
    layer = match_linear_op(source, facts)
    if layer is None or layer.op.op_type not in MATMUL_OPS or layer.op.parent is not op.parent:
        return None
    axis, selections = _get_selections(op, facts)
    _require_disjoint_users(op, axis, facts)
    sliced_results = [
        _emit_sliced_layer(rewriter, layer, views, axis, indices) for indices in selections
    ]
    if op.op_type == "Gather" and facts.get_rank(op.get_operand("indices")) == 0:
        remaining_dims = [
            [(sliced_results[0], other_axis)]
            for other_axis in range(len(facts.require_shape(sliced_results[0])))
            if other_axis != axis
        ]
        return emit_onnx_reshape(rewriter, sliced_results[0], remaining_dims)
    return sliced_results
