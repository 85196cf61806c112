"""Rank recovery for a scan output that has shape [0] after zero iterations.

If a Loop's body declares no ranks, the importer reproduces ONNX Runtime's shape [0] with a Reshape
of unknown rank. These rules remove that Reshape, or move it toward the model's outputs.
"""

from xdsl.dialects.builtin import UnrankedTensorType
from xdsl.ir import Block, Operation, SSAValue

from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.dims import Shape
from opt_tool.dialects.core.tensors import get_dtype, make_tensor_type
from opt_tool.dialects.core.xdsl_compat import get_operands
from opt_tool.dialects.onnx.ops import OnnxOp, create_op, producer
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.dialects.onnx.types import UNKNOWN_TYPE
from opt_tool.transforms.rewriting.driver import EVERY_OP, Replacement, Rules
from opt_tool.transforms.rewriting.matchers import get_attributes, get_scalar, require_match
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

RULES = Rules("onnx")


def _match_flattening_reshape(value: SSAValue, facts: ShapeAnalysis) -> OnnxOp | None:
    """Match `value` as `Reshape(x, Shape(x)[0 : Min(len(x), 1) * k + 1])` with k >= rank(x).

    `x` is a scan output and `k` is a constant. Return the Slice op, or None on a mismatch.
    """
    reshape = producer(value, "Reshape")
    if reshape is None or (shape_slice := producer(reshape.rhs, "Slice")) is None:
        return None
    stacked_shape, shape_op = facts.get_shape(reshape.input), producer(shape_slice.input, "Shape")
    add_op = producer(shape_slice.get_operand("ends"), "Add")
    mul_op = add_op and producer(add_op.lhs, "Mul")
    min_op = mul_op and producer(mul_op.lhs, "Min")
    if not (
        stacked_shape and shape_op and add_op and mul_op and min_op and len(min_op.operands) == 2
    ):
        return None
    trip_count = facts.get_symbolic_value(min_op.lhs)
    is_match = (
        reshape.get_attribute("allowzero")
        and shape_op.input is reshape.input
        and not shape_op.properties
        and len(shape_slice.operands) == 3
        and [*map(get_scalar, (shape_slice.get_operand("starts"), add_op.rhs, min_op.rhs))]
        == [0, 1, 1]
        and (get_scalar(mul_op.rhs) or 0) >= len(stacked_shape)
        and trip_count is not None
        and trip_count.tolist() == [stacked_shape[0]]
    )
    return shape_slice if is_match else None


def _get_stacked_value(flattened_value: SSAValue) -> SSAValue:
    assert isinstance(flattened_value.owner, OnnxOp)
    return flattened_value.owner.input


def _infer_shape_if_empty(op: OnnxOp, flattened_value: SSAValue) -> Shape | None:
    """Infer the result shape of `op` if `flattened_value` has shape [0].

    Raise InputError if `op` fails for that shape.
    """
    (empty_value,) = Block(arg_types=[make_tensor_type(get_dtype(flattened_value), (0,))]).args
    operands = [empty_value if value is flattened_value else value for value in op.operands]
    probe_op, facts = (
        create_op(op.op_type, operands, [UNKNOWN_TYPE], get_attributes(op)),
        ShapeAnalysis(),
    )
    try:
        facts.infer_op(probe_op)
        return facts.get_shape(probe_op.result)
    finally:
        probe_op.drop_all_references()


def _bypass_flattening_reshape(
    op: OnnxOp, rewriter: OnnxRewriter, flattened_value: SSAValue, shape_slice: OnnxOp
) -> SSAValue:
    facts, emit, stacked_value = rewriter.facts, rewriter.emit, _get_stacked_value(flattened_value)
    if op.op_type == "Shape" and not op.properties:
        return shape_slice.result
    operands = [stacked_value if value is flattened_value else value for value in op.operands]
    try:
        shape_if_empty = _infer_shape_if_empty(op, flattened_value)
    except InputError:  # the original op also fails after zero iterations
        return emit(op.op_type, *operands, **get_attributes(op))
    result = emit(op.op_type, *operands, **get_attributes(op))
    result_shape = facts.require_shape(result)
    if (
        op.op_type == "Reshape"
        and op.rhs is not flattened_value
        and all(facts.require_ints(op.rhs))
    ):
        return result
    if op.op_type.startswith(("Reduce", "Size")) and result_shape == shape_if_empty:
        return result
    require_match(
        shape_if_empty == (0,) and result_shape[:1] == facts.require_shape(stacked_value)[:1],
        "after zero iterations, the result depends on the rank of the scan output",
    )
    target_shape = emit("Slice", emit("Shape", result), *shape_slice.operands[1:])
    return emit("Reshape", result, target_shape, allowzero=1)


@RULES(EVERY_OP)
def bypass_flattened_scan_output(op: Operation, rewriter: OnnxRewriter) -> Replacement:
    """Make `op` read a scan output directly instead of its flattening Reshape.

    Requires that `op` fails on shape [0], is independent of the rank, or preserves the first axis.
    """
    if isinstance(op, OnnxOp) and len(op.results) == 1 and not op.regions:
        for value in get_operands(op):
            if shape_slice := _match_flattening_reshape(value, rewriter.facts):
                return _bypass_flattening_reshape(op, rewriter, value, shape_slice)
    return None


@RULES("Return")
def declare_output_rank(op: Operation, rewriter: OnnxRewriter) -> Replacement:
    """Give each flattened model output its rank after one or more iterations."""
    for value in op.operands:
        is_output_only = all(use.operation is op for use in value.uses)
        is_unranked = isinstance(value.type, UnrankedTensorType)
        if is_unranked and is_output_only and _match_flattening_reshape(value, rewriter.facts):
            rank = len(rewriter.facts.require_shape(_get_stacked_value(value)))
            rewriter.facts.refine_tensor_type(value, get_dtype(value), [None] * rank)
    return None
