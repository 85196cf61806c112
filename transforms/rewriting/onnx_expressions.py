"""Construction of `onnx` ops with Python operators, at static or symbolic sizes."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import mul
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from xdsl.ir import SSAValue

from opt_tool.dialects.core.tensors import Array, DType, get_element_type
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.rewriting.matchers import emit_onnx_transpose
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

type Operand = OnnxExpression | Array | float
"""A number or array becomes a constant with the element type of the other operand."""

type Size = int | OnnxExpression
"""A static size, or an int64 tensor of shape [1]. Python's arithmetic operators accept both."""


def _make_binary_operator(
    op_type: str, is_reflected: bool = False
) -> Callable[[OnnxExpression, Operand], OnnxExpression]:
    def emit_binary_op(expression: OnnxExpression, operand: Operand) -> OnnxExpression:
        if is_reflected:
            return expression.wrap_operand(operand).emit_op(op_type, expression)
        return expression.emit_op(op_type, operand)

    return emit_binary_op


class OnnxExpression:
    """Wraps an SSA value. A query of an unknown rank or element type fails the current rule."""

    def __init__(self, rewriter: OnnxRewriter, value: SSAValue):
        self.rewriter, self.value = rewriter, value

    __add__ = __radd__ = _make_binary_operator("Add")
    __mul__ = __rmul__ = _make_binary_operator("Mul")
    __sub__, __rsub__ = (
        _make_binary_operator("Sub"),
        _make_binary_operator("Sub", is_reflected=True),
    )
    __truediv__ = __floordiv__ = _make_binary_operator("Div")  # `//` requires operands >= 0
    __rtruediv__ = __rfloordiv__ = _make_binary_operator("Div", is_reflected=True)
    __mod__, __matmul__ = _make_binary_operator("Mod"), _make_binary_operator("MatMul")
    __lt__, __gt__ = _make_binary_operator("Less"), _make_binary_operator("Greater")
    __and__ = _make_binary_operator("And")

    @property
    def dtype(self) -> DType:
        return self.rewriter.facts.require_dtype(self.value)

    @property
    def rank(self) -> int:
        return len(self.rewriter.facts.require_shape(self.value))

    def get_size(self, axis: int) -> Size:
        size, axis = self.rewriter.facts.require_shape(self.value)[axis], axis % self.rank
        return size if isinstance(size, int) else self.emit_op("Shape", start=axis, end=axis + 1)

    def get_sizes(self) -> list[Size]:
        return [self.get_size(axis) for axis in range(self.rank)]

    def get_elements(self) -> list[Size]:
        """Return the elements of this integer scalar or vector. Requires a static length."""
        return [
            size
            if isinstance(size, int)
            else self.reshape(-1).slice(0, index, index + 1).cast("int64")
            for index, size in enumerate(self.rewriter.facts.require_dims(self.value))
        ]

    def wrap_operand(self, operand: Operand, dtype: DTypeLike | None = None) -> OnnxExpression:
        """Convert `operand` to an expression of `dtype`.

        If `dtype` is None, a constant has the element type of `self`, and an expression is
        unchanged.
        """
        if isinstance(operand, OnnxExpression):
            return operand if dtype is None else operand.cast(dtype)
        constant = self.rewriter.emit_constant(operand, self.dtype if dtype is None else dtype)
        return OnnxExpression(self.rewriter, constant)

    def emit_op(
        self, op_type: str, *other_operands: Operand | None, **attributes: Any
    ) -> OnnxExpression:
        operands = [
            None if operand is None else self.wrap_operand(operand).value
            for operand in other_operands
        ]
        result = self.rewriter.emit(op_type, self.value, *operands, **attributes)
        return OnnxExpression(self.rewriter, result)

    def emit_size_vector(self, *sizes: Size) -> OnnxExpression:
        if all(isinstance(size, int) for size in sizes):
            return self.wrap_operand(np.array(sizes), np.int64)
        size_vectors = [
            self.emit_size_vector(size) if isinstance(size, int) else size for size in sizes
        ]
        return (
            size_vectors[0].emit_op("Concat", *size_vectors[1:], axis=0)
            if size_vectors[1:]
            else size_vectors[0]
        )

    def emit_range(self, size: Size, trailing_rank: int = 0) -> OnnxExpression:
        """Emit the int64 values from 0 to `size` - 1, followed by `trailing_rank` unit axes."""
        start, step = (self.wrap_operand(constant, np.int64) for constant in (0, 1))
        stop = size if isinstance(size, int) else size.reshape()
        return start.emit_op("Range", stop, step).reshape(-1, *[1] * trailing_rank)

    def emit_zeros(self, *sizes: Size) -> OnnxExpression:
        return self.wrap_operand(0).emit_op("Expand", self.emit_size_vector(*sizes))

    def cast(self, dtype: DTypeLike) -> OnnxExpression:
        if self.dtype == dtype:
            return self
        return self.emit_op("Cast", to=get_element_type(np.dtype(dtype)).onnx_code)

    def select_elements(self, condition: OnnxExpression, false_value: Operand) -> OnnxExpression:
        """Select the elements of `self` where `condition` holds, and `false_value` elsewhere."""
        return condition.emit_op("Where", self, self.wrap_operand(false_value))

    def reshape(self, *sizes: Size) -> OnnxExpression:
        has_inferred_size = any(size == -1 for size in sizes)
        shape_operand = self.emit_size_vector(*map(_ensure_non_negative, sizes))
        may_have_zero_size = any(not isinstance(size, int) or size == 0 for size in sizes)
        return self.emit_op(
            "Reshape", shape_operand, allowzero=int(may_have_zero_size and not has_inferred_size)
        )

    def transpose(self, *perm: int) -> OnnxExpression:
        return OnnxExpression(self.rewriter, emit_onnx_transpose(self.rewriter, self.value, perm))

    def move_axis(self, source_axis: int, target_axis: int) -> OnnxExpression:
        perm = list(range(self.rank))
        perm.insert(target_axis % self.rank, perm.pop(source_axis))
        return self.transpose(*perm)

    def slice(self, axis: int, start: Size, end: Size = 2**63 - 1) -> OnnxExpression:
        return self.emit_op("Slice", *map(self.emit_size_vector, (start, end, axis)))

    def pad(
        self, axis: int, leading_pad: Size, trailing_pad: Size, fill_value: float = 0
    ) -> OnnxExpression:
        if leading_pad == trailing_pad == 0:
            return self
        pads: list[Size] = [0] * (2 * self.rank)
        pads[axis % self.rank :: self.rank] = leading_pad, trailing_pad
        return self.emit_op("Pad", self.emit_size_vector(*pads), fill_value or None)

    def resize_axis(self, axis: int, size: Size) -> OnnxExpression:
        """Truncate `axis`, or pad it with trailing zeros, to `size` elements."""
        return self.pad(axis, 0, emit_max_size(size - self.get_size(axis), 0)).slice(axis, 0, size)

    def reduce(self, op_type: str, axes: Sequence[int], keepdims: bool = True) -> OnnxExpression:
        return self.emit_op(op_type, self.emit_size_vector(*axes), keepdims=int(keepdims))


def emit_max_size(size: Size, lower_bound: int) -> Size:
    return max(size, lower_bound) if isinstance(size, int) else size.emit_op("Max", lower_bound)


def _ensure_non_negative(size: Size) -> Size:
    """Clamp `size` at 0.

    Shape inference propagates a size through a Reshape only if the size cannot be -1.
    """
    if isinstance(size, int):
        return size
    facts = size.rewriter.facts
    return (
        size if facts.is_non_negative(*facts.require_dims(size.value)) else emit_max_size(size, 0)
    )


def multiply_sizes(sizes: Sequence[Size]) -> Size:
    return reduce(mul, sizes) if sizes else 1


def wrap_operands(op: OnnxOp, rewriter: OnnxRewriter) -> Mapping[str, OnnxExpression]:
    """Return the non-omitted operands of `op` as expressions, by their names in its schema."""
    operands_by_name = {name: op.get_optional_operand(name) for name in op.schema.input_indices}
    return {
        name: OnnxExpression(rewriter, value) for name, value in operands_by_name.items() if value
    }
