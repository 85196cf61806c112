"""The registries of per-operator rules, which `operators/` populates, and `ShapeContext`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from xdsl.ir import Attribute, Block, SSAValue

from opt_tool.dialects.core.dims import Atom, Dim, Shape
from opt_tool.dialects.core.tensors import Array, DType
from opt_tool.dialects.onnx.ops import OPS, OnnxOp

type InferredShape = Sequence[Dim | None] | None
"""A result shape. None as an element is an unknown dimension; None as the shape, an unknown rank.
"""


class NotApplicable(Exception):
    """Raised by a rule whose preconditions do not hold. The optional argument is the reason."""


class DynamicSizeNotApplicable(NotApplicable):
    """Raised by a rule that requires a static size, if the size is dynamic."""


class SymbolSource(NamedTuple):
    """The run-time source of a symbol: a dimension of `value`, or one of its elements."""

    value: SSAValue
    source_index: int
    is_element: bool


class ShapeContext(Protocol):
    """The part of `ShapeAnalysis` that rules use. `require_*` methods raise NotApplicable."""

    symbol_sources: dict[Atom, SymbolSource]
    region_depth: int

    def get_shape(self, value: SSAValue) -> Shape | None: ...
    def get_rank(self, value: SSAValue) -> int | None: ...
    def get_constant(self, value: SSAValue | None) -> Array | None: ...
    def require_shape(self, value: SSAValue | None) -> Shape: ...
    def require_dtype(self, value: SSAValue) -> DType: ...
    def require_ints(self, value: SSAValue | None) -> tuple[int, ...]: ...
    def require_dims(self, value: SSAValue | None) -> Shape: ...
    def is_non_negative(self, size: Dim) -> bool: ...
    def introduces_symbol(self, value: SSAValue, size: Dim) -> bool: ...
    def refine_tensor_type(self, value: SSAValue, dtype: DType, shape: InferredShape) -> None: ...
    def refine_type(self, value: SSAValue, type: Attribute, shape: InferredShape) -> None: ...
    def invalidate_value(self, value: SSAValue) -> None: ...
    def enter_region(self) -> AbstractContextManager[None]: ...
    def infer_block(self, block: Block) -> None: ...


class RuleRegistry[RuleT: Callable[..., Any]](dict[str, RuleT]):
    """Rules by operator name. `registry(*op_types)` is a decorator that registers a rule."""

    def __call__(self, *op_types: str) -> Callable[[RuleT], RuleT]:
        def register_rule(rule: RuleT) -> RuleT:
            for op_type in op_types:
                assert op_type in OPS and op_type not in self, (
                    f"op_type '{op_type}' is unknown or already has a rule"
                )
                self[op_type] = rule
            return rule

        return register_rule


SHAPE_RULES: RuleRegistry[Callable[[OnnxOp, ShapeContext], Sequence[InferredShape]]] = (
    RuleRegistry()
)
"""Infers the shape of each result. Operators without a rule use `fallback_inference`."""

DTYPE_RULES: RuleRegistry[Callable[[OnnxOp, ShapeContext], DType]] = RuleRegistry()
"""Infers the element type of the first result, where the schema does not determine it."""

FOLD_RULES: RuleRegistry[Callable[..., Any]] = RuleRegistry()
"""`rule(op, facts, *arrays)` computes the result or result list from constant operands."""

SIZE_RULES: RuleRegistry[Callable[..., Any]] = RuleRegistry()
"""Like `FOLD_RULES`, for object arrays of symbolic dimensions. None is an unknown element."""
