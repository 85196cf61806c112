"""Simplification and removal of shape computations."""

from opt_tool.dialects.onnx.ops import OnnxOp, producer
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

RULES = Rules("onnx")


@RULES("Reshape")
def fold_reshape_target(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Replace a computed shape operand with a constant, or remove a shape-preserving `op`."""
    shape = rewriter.facts.get_shape(op.result)
    if shape is None or producer(op.get_operand("shape"), "Constant"):
        return None
    return rewriter.try_emit_reshape(op.input, shape)


@RULES("Gather")
def fold_gather_into_shape(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Rewrite Shape(x)[i] as the Shape of one axis. Requires one constant index in range."""
    shape_op = producer(op.input, "Shape")
    index = rewriter.facts.get_constant(op.get_operand("indices"))
    if (
        shape_op is None
        or shape_op.properties.keys() - {"start"}
        or shape_op.get_attribute("start") != 0
    ):
        return None
    rank = rewriter.facts.get_rank(shape_op.input)
    if rank is None or index is None or index.size != 1 or not -rank <= index.item() < rank:
        return None
    axis = index.item() % rank
    axis_size = rewriter.emit("Shape", shape_op.input, start=axis, end=axis + 1)
    return rewriter.try_emit_reshape(axis_size, index.shape)
