"""The rewriter for the `onnx` dialect, which infers shapes and constants as it sweeps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.passes import ModulePass

from opt_tool.dialects import signature
from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.dims import Shape, SymbolicDim, divide_dims_exactly, multiply_dims
from opt_tool.dialects.onnx.interfaces import SHAPE_RULES, NotApplicable
from opt_tool.dialects.onnx.ops import ConstantOp, NoValueOp, OnnxOp, create_op
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis, is_conditional_op
from opt_tool.dialects.onnx.types import UNKNOWN_TYPE
from opt_tool.transforms.rewriting.driver import Rewriter, Rules


class OnnxRewriter(Rewriter):
    """A rewriter whose `facts` cover every op up to and including the op being rewritten."""

    def __init__(self, function: FuncOp):
        super().__init__(function)
        self.facts = ShapeAnalysis()
        self.facts.declare_inputs(function)

    def visit_op(self, op: Operation) -> None:
        self.facts.infer_op(op, trust_static_types=True)

    def sweep_regions(self, op: Operation) -> None:
        with self.facts.enter_region():
            super().sweep_regions(op)
        self.visit_op(op)

    def emit(self, op_type: str, *operands: SSAValue | None, **attributes: Any) -> OpResult:
        """Insert a single-result op and infer its type. A None in `operands` is omitted."""
        trimmed_operands = list(operands)
        while trimmed_operands and trimmed_operands[-1] is None:
            trimmed_operands.pop()
        operand_values = [
            self.insert_op(NoValueOp.create_placeholder()).results[0] if value is None else value
            for value in trimmed_operands
        ]
        op = self.insert_derived_op(create_op(op_type, operand_values, [UNKNOWN_TYPE], attributes))
        self.facts.infer_op(op)
        return op.result

    def emit_constant(self, array: ArrayLike, dtype: DTypeLike | None = None) -> OpResult:
        return self.insert_op(ConstantOp.create_from_array(np.asarray(array, dtype))).result

    def emit_ints(self, *values: int) -> OpResult:
        return self.emit_constant(values, np.int64)

    def try_emit_reshape(self, value: SSAValue, shape: Shape) -> SSAValue | None:
        """Reshape `value` with a constant shape operand.

        Return None if no constant encodes `shape`.
        """
        input_shape = self.facts.get_shape(value)
        if input_shape == shape:
            return value
        encoded_shape = get_constant_reshape_target(input_shape, shape)
        if encoded_shape is None:
            return None
        return self.emit(
            "Reshape", value, self.emit_ints(*encoded_shape), allowzero=1 if 0 in shape else None
        )


def get_constant_reshape_target(input_shape: Shape | None, shape: Shape) -> list[int] | None:
    """Encode `shape` as the `shape` operand of a Reshape of `input_shape`, or return None.

    A dynamic dimension becomes 0 if it equals the same axis of `input_shape`, and otherwise -1.
    """
    dynamic_axes = [axis for axis, size in enumerate(shape) if isinstance(size, SymbolicDim)]
    encoded_shape = [size if isinstance(size, int) else -1 for size in shape]
    if not dynamic_axes:
        return encoded_shape
    if input_shape is None or 0 in shape:
        return None
    for axis in dynamic_axes:
        if input_shape[axis : axis + 1] == shape[axis : axis + 1]:
            encoded_shape[axis] = 0
    is_inferable = divide_dims_exactly(multiply_dims(input_shape), multiply_dims(shape)) == 1
    return encoded_shape if encoded_shape.count(-1) <= int(is_inferable) else None


def has_consistent_shapes(op: Operation, facts: ShapeAnalysis) -> bool:
    """Whether the operand shapes of `op` satisfy its shape rule.

    A valid model may have invalid shapes in a branch that never runs. Outside a branch, shape
    inference raises InputError instead.
    """
    if not (facts.region_depth and isinstance(op, OnnxOp) and is_conditional_op(op)):
        return True
    try:
        if op.op_type in SHAPE_RULES and not op.regions:
            SHAPE_RULES[op.op_type](op, facts)
    except NotApplicable:
        return True
    except InputError:
        return False
    return True


class OnnxPassRewriter(OnnxRewriter):
    """Skips inconsistent ops and their transitive users, so rules match only consistent ops."""

    def visit_op(self, op: Operation) -> None:
        self.facts.infer_op(op, trust_static_types=True)
        if self.facts.region_depth or self.skipped_ops:
            self.skipped_ops.discard(op)  # inlining a branch visits its ops again
            has_skipped_producer = any(value.owner in self.skipped_ops for value in op.operands)
            if has_skipped_producer or not has_consistent_shapes(op, self.facts):
                self.skipped_ops.add(op)


@dataclass(frozen=True)
class OnnxRulePass(ModulePass):
    """A pass that applies its rule sets in one sweep over each function."""

    def rules(self) -> Sequence[Rules]:
        raise NotImplementedError

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in signature.get_functions(op):
            OnnxPassRewriter(function).run(self.rules())
