"""Constant folding, with a budget for the growth of the model."""

import numpy as np
from xdsl.ir import Operation

from opt_tool.dialects.core.tensors import get_byte_size, get_static_shape, is_float
from opt_tool.dialects.core.traits import ViewLike, has_trait
from opt_tool.dialects.onnx.interfaces import FOLD_RULES
from opt_tool.dialects.onnx.ops import ConstantOp, OnnxOp, producer
from opt_tool.dialects.onnx.types import is_omitted
from opt_tool.transforms.rewriting.driver import EVERY_OP, Replacement, Rules
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

DEFAULT_BUDGET_BYTES = 128 << 10
_ALWAYS_FOLD_BYTES = 1 << 10
"""Results up to this size bypass the budget: they are no larger than the serialized op."""


def create_folding_rules(budget_bytes: int) -> Rules:
    rules = Rules("onnx")
    rules(EVERY_OP)(_ConstantFolder(budget_bytes))
    rules("If")(inline_constant_if)
    return rules


class _ConstantFolder:
    def __init__(self, budget_bytes: int):
        self.budget_bytes = budget_bytes
        self.remaining_bytes: int | None = None

    def __call__(self, op: Operation, rewriter: OnnxRewriter) -> Replacement:
        if isinstance(op, ConstantOp) or not isinstance(op, OnnxOp) or op.regions:
            return None
        facts = rewriter.facts
        result_shapes = [get_static_shape(result) for result in op.results]
        if None in result_shapes:
            return None
        result_arrays = [facts.get_constant(result) for result in op.results]
        if result_arrays[0] is None:
            if all(0 in (shape or ()) for shape in result_shapes):
                result_arrays = [
                    np.zeros(shape or (), facts.require_dtype(result))
                    for shape, result in zip(result_shapes, op.results)
                ]
            elif self._reserve_folding_budget(op, rewriter):
                result_arrays = list(facts.fold_op(op) or result_arrays)
        if any(array is None for array in result_arrays):
            return None
        return [rewriter.emit_constant(array) for array in result_arrays if array is not None]

    def _reserve_folding_budget(self, op: OnnxOp, rewriter: OnnxRewriter) -> bool:
        """Return whether `op` may fold, and if so deduct the model growth from `remaining_bytes`.

        Requires constant operands. A Cast that widens weights to a float type does not fold.
        """
        if op.op_type not in FOLD_RULES:
            return False
        operands = [operand for operand in op.operands if not is_omitted(operand)]
        if not all(producer(operand, "Constant") for operand in operands):
            return False
        result_bytes = sum(map(get_byte_size, op.results))
        if result_bytes <= _ALWAYS_FOLD_BYTES or has_trait(op, ViewLike):
            return True
        growth_bytes = result_bytes - sum(
            get_byte_size(operand) for operand in operands if operand.has_one_use()
        )
        if growth_bytes <= 0:
            return True
        is_float_cast = op.op_type == "Cast" and is_float(rewriter.facts.require_dtype(op.result))
        if is_float_cast and rewriter.facts.require_dtype(operands[0]).kind != "b":
            return False
        if self.remaining_bytes is None:
            constant_ops = (
                constant_op
                for constant_op in rewriter.function.walk()
                if isinstance(constant_op, ConstantOp)
            )
            weight_bytes = sum(
                constant_op.array.nbytes
                for constant_op in constant_ops
                if 0 not in constant_op.array.strides
            )
            self.remaining_bytes = self.budget_bytes + weight_bytes // 8
        if growth_bytes > self.remaining_bytes:
            return False
        self.remaining_bytes -= growth_bytes
        return True


def inline_constant_if(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Inline the selected branch of `op`. Requires a constant condition."""
    condition = rewriter.facts.get_constant(op.input)
    if condition is None or condition.size != 1:
        return None
    branch = op.regions[0 if condition.item() else 1].block
    *body_ops, terminator = branch.ops
    for body_op in body_ops:
        rewriter.insert_op(branch.detach_op(body_op))
    return list(terminator.operands)
