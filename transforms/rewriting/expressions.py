"""Construction of layers with Python operators: `(x * 0.5).tanh() + 1` emits three layers."""

from collections.abc import Callable
from typing import Any

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.slots import Slots
from opt_tool.dialects.core.tensors import (
    Array,
    DType,
    TypeShape,
    get_dtype,
    get_ranked_shape,
    make_tensor_type,
)
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import emit_transpose

type Operand = Expression | SSAValue | Array | float
"""A number or array becomes a constant with the element type of the other operand."""


def _make_binary_operator(
    layer_kind: str, is_reflected: bool = False
) -> Callable[[Expression, Operand], Expression]:
    def emit_binary_op(expression: Expression, operand: Operand) -> Expression:
        return (
            expression.wrap_operand(operand).emit_op(layer_kind, expression)
            if is_reflected
            else expression.emit_op(layer_kind, operand)
        )

    return emit_binary_op


class Expression:
    """Wraps an SSA value. Each layer kind is a method that takes the remaining operands."""

    def __init__(self, rewriter: LayerRewriter, value: SSAValue):
        self.rewriter, self.value = rewriter, value

    __add__, __radd__ = _make_binary_operator("add"), _make_binary_operator("add")
    __sub__, __rsub__ = (
        _make_binary_operator("sub"),
        _make_binary_operator("sub", is_reflected=True),
    )
    __mul__, __rmul__ = _make_binary_operator("mul"), _make_binary_operator("mul")
    __truediv__, __rtruediv__ = (
        _make_binary_operator("div"),
        _make_binary_operator("div", is_reflected=True),
    )
    __lt__, __gt__ = _make_binary_operator("less"), _make_binary_operator("greater")
    __and__, __or__ = _make_binary_operator("and"), _make_binary_operator("or")

    def __neg__(self) -> Expression:
        return self.emit_op("neg")

    def __invert__(self) -> Expression:
        return self.emit_op("not")

    def __getattr__(self, layer_kind: str) -> Callable[..., Expression]:
        return lambda *other_operands, **parameters: self.emit_op(
            layer_kind, *other_operands, **parameters
        )

    @property
    def shape(self) -> TypeShape:
        return get_ranked_shape(self.value)

    @property
    def dtype(self) -> DType:
        return get_dtype(self.value)

    def wrap_operand(self, operand: Operand) -> Expression:
        if isinstance(operand, Expression):
            return operand
        if isinstance(operand, SSAValue):
            return Expression(self.rewriter, operand)
        return Expression(self.rewriter, self.rewriter.emit_constant(operand, self.dtype))

    def emit_op(self, layer_kind: str, *other_operands: Operand, **parameters: Any) -> Expression:
        operands = [self.wrap_operand(operand).value for operand in other_operands]
        return self.wrap_operand(
            self.rewriter.emit(layer_kind, self.value, *operands, **parameters)
        )

    def select_elements(self, condition: Expression, false_value: Operand) -> Expression:
        """Select the elements of `self` where `condition` holds, and `false_value` elsewhere."""
        return condition.emit_op("where", self, self.wrap_operand(false_value))

    def cast(self, dtype: DType | str) -> Expression:
        """Cast to `dtype`. Unlike `builders.emit_cast`, this emits a layer even for a constant."""
        if self.dtype == dtype:
            return self
        return self.emit_op("cast", types=[make_tensor_type(dtype, self.shape)])

    def reshape(self, shape: TypeShape) -> Expression:
        """Reshape to `shape`, which must have at most one dynamic dimension."""
        return self.wrap_operand(self.rewriter.emit_reshape(self.value, shape))

    def slice_slot(self, slot: int, start: int, end: int) -> Expression:
        if (start, end) == (0, self.shape[slot]):
            return self
        return self.emit_op("slice", axes=(slot,), starts=(start,), ends=(end,))

    def move_slots(self, source_slots: Slots, target_slots: Slots) -> Expression:
        """Move each of `source_slots` to the corresponding entry of `target_slots`.

        Emits a reshape if no data is reordered.
        """
        if source_slots == target_slots:
            return self
        return self.wrap_operand(
            emit_transpose(self.rewriter, self.value, dict(zip(target_slots, source_slots)))
        )


def concatenate_expressions(expressions: list[Expression], slot: int) -> Expression:
    return (
        expressions[0].emit_op("concat", *expressions[1:], axis=slot)
        if len(expressions) > 1
        else expressions[0]
    )
