"""Hoisting a row selection above row-wise ops, so that discarded rows are not computed."""

from xdsl.ir import SSAValue

from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.dims import estimate_size
from opt_tool.dialects.core.op_table import ACTIVATIONS
from opt_tool.dialects.onnx.operators.reduction import LAYER_NORMS
from opt_tool.dialects.onnx.operators.slicing import get_slice_bounds
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import (
    clone_op_with,
    emit_onnx_reshape,
    get_single_use_producer,
    require_match,
)
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

RULES = Rules("onnx")

_COMPUTE_BOUND_OPS = ("MatMul", *LAYER_NORMS)
_ELEMENTWISE_OPS = (
    "Add",
    "Sub",
    "Mul",
    "Div",
    *(activation.op_type for activation in ACTIVATIONS if activation.op_type),
)
_MAX_SEARCH_DEPTH = 3


def _get_row_operands(op: OnnxOp, axis: int, facts: ShapeAnalysis) -> list[SSAValue]:
    """Return the operands that share `axis` with the result, if `op` is row-wise along it."""
    result_shape = facts.require_shape(op.result)
    if op.op_type == "MatMul":
        is_dense = facts.get_rank(op.rhs) == 2 and axis < len(result_shape) - 1
        return [op.lhs] if is_dense and op.lhs is not op.rhs else []
    if op.op_type in LAYER_NORMS and (
        len(op.results) > 1 or axis >= op.get_attribute("axis") % len(result_shape)
    ):
        return []
    row_operands = []
    for operand in filter(None, map(op.get_optional_operand, range(len(op.operands)))):
        operand_shape = facts.require_shape(operand)
        if (
            len(operand_shape) == len(result_shape)
            and operand_shape[axis] == result_shape[axis]
            and get_constant(operand) is None
        ):
            row_operands.append(operand)
        elif (
            len(result_shape) - axis <= len(operand_shape)
            and operand_shape[axis - len(result_shape)] != 1
        ):
            return []
    return row_operands


def _is_hoisting_profitable(
    value: SSAValue, axis: int, facts: ShapeAnalysis, remaining_depth: int = _MAX_SEARCH_DEPTH
) -> bool:
    """Return whether a MatMul or norm produces the rows of `value`, within `remaining_depth` ops.

    Hoisting above only elementwise ops would prevent elementwise fusion.
    """
    op = get_single_use_producer(value, *_COMPUTE_BOUND_OPS, *_ELEMENTWISE_OPS)
    if op is None or not (row_operands := _get_row_operands(op, axis, facts)):
        return False
    return op.op_type in _COMPUTE_BOUND_OPS or (
        remaining_depth > 0
        and any(
            _is_hoisting_profitable(operand, axis, facts, remaining_depth - 1)
            for operand in row_operands
        )
    )


@RULES("Gather", "Slice")
def hoist_row_selection(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Apply the selection `op` to the operands of its producer.

    Requires a static selection of at most half the rows of a single-use, row-wise op.
    """
    facts, source = rewriter.facts, op.input
    row_wise_op = get_single_use_producer(source, *_COMPUTE_BOUND_OPS, *_ELEMENTWISE_OPS)
    if row_wise_op is None:
        return None
    source_shape = facts.require_shape(source)
    indices = get_constant(op.get_operand("indices")) if op.op_type == "Gather" else None
    if op.op_type == "Slice":
        axes = list(get_slice_bounds(op, facts))
        require_match(len(axes) == 1, f"the Slice selects along axes {axes}; expected one axis")
        axis, selected_row_count = axes[0], facts.require_shape(op.result)[axes[0]]
    elif indices is not None and indices.ndim <= 1:
        axis, selected_row_count = op.get_attribute("axis") % len(source_shape), indices.size
    else:
        return None
    require_match(
        isinstance(selected_row_count, int)
        and 0 < 2 * selected_row_count <= estimate_size(source_shape[axis]),
        f"the row count {selected_row_count} is dynamic, zero or more than half of the axis size"
        f" {source_shape[axis]}",
    )
    require_match(
        _is_hoisting_profitable(source, axis, facts), "no row-wise MatMul or norm produces the rows"
    )
    is_axis_dropped = indices is not None and indices.ndim == 0
    vector_indices = (
        [rewriter.emit_ints(*facts.require_ints(op.get_operand("indices")))]
        if is_axis_dropped
        else []
    )
    selection_by_operand = {
        x: clone_op_with(rewriter, op, x, *vector_indices)
        for x in _get_row_operands(row_wise_op, axis, facts)
    }
    result = clone_op_with(
        rewriter,
        row_wise_op,
        *(selection_by_operand.get(operand, operand) for operand in row_wise_op.operands),
    )
    remaining_dims = [
        [(result, other_axis)] for other_axis in range(len(source_shape)) if other_axis != axis
    ]
    return emit_onnx_reshape(rewriter, result, remaining_dims) if is_axis_dropped else result
