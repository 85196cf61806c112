"""Preconditions, matchers and builders for rules on the `onnx` dialect."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from xdsl.ir import Operation, OpResult, SSAValue

from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.dims import multiply_dims
from opt_tool.dialects.core.locations import derive_location
from opt_tool.dialects.core.permutations import is_identity
from opt_tool.dialects.core.traits import ReshapeLike, ViewLike
from opt_tool.dialects.onnx.interfaces import NotApplicable
from opt_tool.dialects.onnx.op_traits import get_op_types
from opt_tool.dialects.onnx.ops import OnnxOp, producer
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

DimSource = int | Sequence[tuple[SSAValue, int]]
"""A static dimension, or the product of the dimensions given as (value, axis) pairs."""

# Identity is both ReshapeLike and ViewLike, but is excluded because `remove-no-ops` removes it.
RESHAPE_OPS = tuple(name for name in get_op_types(ReshapeLike) if name != "Identity")
VIEW_OPS = tuple(name for name in get_op_types(ViewLike) if name != "Identity")


def require_match(condition: object, reason: str) -> None:
    """Fail the current rule unless `condition` holds. `reason` describes the failure."""
    if not condition:
        raise NotApplicable(reason)


def require_value[T](value: T | None, reason: str) -> T:
    """Return `value`, or fail the current rule with `reason` if `value` is None."""
    if value is None:
        raise NotApplicable(reason)
    return value


def get_single_user(value: SSAValue) -> Operation | None:
    """Return the user of `value` if `value` has one use, in its own block. Otherwise return None.

    The block condition prevents a rewrite from moving an op into a loop.
    """
    if not isinstance(value, OpResult) or not value.has_one_use():
        return None
    user = next(iter(value.uses)).operation
    return user if user.parent is value.op.parent else None


def get_single_use_producer(value: SSAValue, *op_types: str) -> OnnxOp | None:
    """Return `producer(value, *op_types)` if `value` has a single user, in the same block."""
    op = producer(value, *op_types)
    return op if op is not None and get_single_user(value) else None


def get_scalar(value: SSAValue | None) -> float | None:
    array = get_constant(value)
    return None if array is None or array.size != 1 else float(array.flat[0])


def get_commuted_operands(op: OnnxOp) -> list[tuple[SSAValue, SSAValue]]:
    lhs, rhs = op.operands
    return [(lhs, rhs), (rhs, lhs)]


def get_operands_constant_last(op: OnnxOp) -> tuple[SSAValue, SSAValue]:
    """Return the two operands of `op`, swapped unless the second is a constant."""
    lhs, rhs = op.operands
    return (rhs, lhs) if get_constant(rhs) is None else (lhs, rhs)


def get_attributes(op: OnnxOp) -> dict[str, Any]:
    return {name: op.get_attribute(name) for name in op.properties}


def clone_op_with(
    rewriter: OnnxRewriter, op: OnnxOp, *operands: SSAValue, **attribute_overrides: Any
) -> OpResult:
    """Emit a copy of `op` whose leading operands are replaced by `operands`."""
    trailing_operands = op.operands[len(operands) :]
    result = rewriter.emit(
        op.op_type, *operands, *trailing_operands, **get_attributes(op) | attribute_overrides
    )
    result.op.location = derive_location(op)
    return result


def emit_onnx_transpose(rewriter: OnnxRewriter, value: SSAValue, perm: Sequence[int]) -> SSAValue:
    if is_identity(perm):
        return value
    if (array := get_constant(value)) is not None:
        return rewriter.emit_constant(array.transpose(perm))
    return rewriter.emit("Transpose", value, perm=list(perm))


def emit_onnx_reshape(
    rewriter: OnnxRewriter, value: SSAValue, dim_sources: Sequence[DimSource]
) -> SSAValue:
    """Reshape `value` to `dim_sources`, using a constant shape operand if possible."""
    require_shape = rewriter.facts.require_shape
    shape = tuple(
        dim_source
        if isinstance(dim_source, int)
        else multiply_dims(require_shape(tensor)[axis] for tensor, axis in dim_source)
        for dim_source in dim_sources
    )
    if (array := get_constant(value)) is not None and all(isinstance(size, int) for size in shape):
        return rewriter.emit_constant(array.reshape(shape))
    if (reshaped_value := rewriter.try_emit_reshape(value, shape)) is not None:
        return reshaped_value
    size_operands = [
        rewriter.emit_ints(size) if isinstance(size, int) else emit_dim(rewriter, dim_source)
        for size, dim_source in zip(shape, dim_sources)
    ]
    return rewriter.emit(
        "Reshape", value, rewriter.emit("Concat", *size_operands, axis=0), allowzero=1
    )


def emit_dim(rewriter: OnnxRewriter, dim_source: DimSource) -> SSAValue:
    """Emit the run-time value of `dim_source` as an int64 tensor of shape [1]."""
    if isinstance(dim_source, int):
        return rewriter.emit_ints(dim_source)
    sizes = [rewriter.emit("Shape", value, start=axis, end=axis + 1) for value, axis in dim_source]
    return reduce(lambda lhs, rhs: rewriter.emit("Mul", lhs, rhs), sizes)
