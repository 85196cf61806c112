"""Replacement of an explicit Expand with the implicit broadcasting of its elementwise user."""

from opt_tool.dialects.core.op_table import ELEMENTWISE_OPS
from opt_tool.dialects.onnx.ops import OnnxOp, producer
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import clone_op_with
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

RULES = Rules("onnx")


@RULES(
    *sorted(
        {
            definition.op_type
            for definition in ELEMENTWISE_OPS
            if definition.op_type and definition.arity > 1
        }
        - {"PRelu"}
    )
)
def fold_expand_into_broadcast(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Remove an Expand operand of `op` if another operand has the full shape of the result."""
    operands, require_shape = list(op.operands), rewriter.facts.require_shape
    for index, operand in enumerate(operands if len(operands) <= 3 else ()):
        if expand := producer(operand, "Expand"):
            shape, expand_input = require_shape(op.result), expand.input
            is_broadcastable = all(
                input_dim in (1, result_dim)
                for input_dim, result_dim in zip(require_shape(expand_input)[::-1], shape[::-1])
            )
            other_operands = operands[:index] + operands[index + 1 :]
            if is_broadcastable and any(
                require_shape(other_operand) == shape for other_operand in other_operands
            ):
                operands[index] = expand_input
                return clone_op_with(rewriter, op, *operands)
    return None
