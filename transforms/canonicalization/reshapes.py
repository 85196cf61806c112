"""Canonicalization of reshape-like ops, and chains of them, to a single Reshape."""

from opt_tool.dialects.onnx.ops import OnnxOp, producer
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import RESHAPE_OPS, require_match
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

RULES = Rules("onnx")


@RULES(*RESHAPE_OPS)
def merge_reshapes(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Rewrite `op` and a preceding reshape as one Reshape with a constant shape operand.

    Shape tensors are skipped.
    """
    result_shape, inner_reshape = (
        rewriter.facts.get_shape(op.result),
        producer(op.input, *RESHAPE_OPS),
    )
    if result_shape is None or rewriter.facts.get_symbolic_value(op.result) is not None:
        return None
    if inner_reshape is not None and (
        merged_reshape := rewriter.try_emit_reshape(inner_reshape.input, result_shape)
    ):
        return merged_reshape
    return None if op.op_type == "Reshape" else rewriter.try_emit_reshape(op.input, result_shape)


@RULES("Reshape")
def mark_sizes_nonzero(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Set `allowzero` on the first Reshape of a Reshape, Transpose, Reshape chain ending at `op`.

    A shape entry of 0 at an index >= the input rank is an error. If each computed entry of the
    first shape operand is at such an index in the shape operand of `op`, those entries are nonzero
    in every successful run. PyTorch exports the transpose of attention keys in this form.
    """
    transpose = producer(op.input, "Transpose")
    inner_reshape = None if transpose is None else producer(transpose.input, "Reshape")
    if transpose is None or inner_reshape is None:
        return None
    if op.get_attribute("allowzero") or inner_reshape.get_attribute("allowzero"):
        return None
    inner_sizes, outer_sizes = (
        rewriter.facts.require_dims(reshape.get_operand("shape")) for reshape in (inner_reshape, op)
    )
    computed_sizes = {size for size in inner_sizes if not isinstance(size, int)}
    if not computed_sizes:
        return None
    require_match(0 not in inner_sizes, "the shape operand of the first Reshape has a constant 0")
    require_match(
        computed_sizes <= set(outer_sizes[len(inner_sizes) :]),
        "a computed entry in the shape operand of the first Reshape may be 0",
    )
    require_match(
        inner_reshape.result.has_one_use() and transpose.result.has_one_use(),
        "the first Reshape or the Transpose has other users",
    )
    x = rewriter.emit("Reshape", *inner_reshape.operands, allowzero=1)
    x = rewriter.emit("Transpose", x, perm=transpose.get_attribute("perm"))
    return rewriter.emit("Reshape", x, op.get_operand("shape"))
