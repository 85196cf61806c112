"""Detection of values that a discontinuous op depends on, which must not be reassociated.

`floor((x - 1) / 3)` is exact for integers, but `floor(x * (1 / 3) - 1 / 3)` can be off by one.
"""

from weakref import WeakKeyDictionary

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue, Use

from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.core.tensors import NUMPY_FLOAT_DTYPES, get_tensor_spec
from opt_tool.dialects.onnx.operators.linear import MATMUL_OPS
from opt_tool.dialects.onnx.operators.reduction import NORMS
from opt_tool.dialects.onnx.operators.spatial import CONVOLUTIONS
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.analysis.magnitude import NORM_KINDS, WEIGHTED_KINDS
from opt_tool.transforms.analysis.traversal import evaluate_value_memoized
from opt_tool.transforms.rewriting.driver import Rewriter

_DISCONTINUOUS_OPS = frozenset(
    (
        *("Floor", "Ceil", "Round", "Sign", "Mod", "Range", "OneHot", "NonZero"),
        *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
        *("QuantizeLinear", "DynamicQuantizeLinear"),
        *("floor", "ceil", "round", "sign", "mod", "range", "one_hot", "non_zero", "is_inf"),
        *("equal", "less", "less_equal", "greater", "greater_equal", "thresholded_relu", "shrink"),
    )
)
"""The ONNX op types and layer kinds whose result is a discontinuous function of an operand."""
_CAST_OPS = ("Cast", "CastLike", "cast")
_INEXACT_OPS = frozenset(
    (
        *(*MATMUL_OPS, *CONVOLUTIONS, *NORMS, "Softmax", "Sigmoid", "Tanh", "Exp", "Shape"),
        *(*WEIGHTED_KINDS, *NORM_KINDS, "softmax", "sigmoid", "tanh", "exp", "size", "quantize"),
    )
)
"""Ops whose results are inexact, so that no model can depend on the last bit of an operand.

The `quantize` layer is included because a runtime may round a tie in either direction.
"""

_SENSITIVITY_CACHE_BY_REWRITER = WeakKeyDictionary[Rewriter, dict[SSAValue, bool]]()


def is_rounding_sensitive(rewriter: Rewriter) -> bool:
    """Whether a discontinuous op depends on the result of `rewriter.op`."""
    return is_value_rounding_sensitive(rewriter.op.results[0], rewriter)


def is_value_rounding_sensitive(value: SSAValue, rewriter: Rewriter) -> bool:
    """Whether a discontinuous op depends on `value`. Memoized per `rewriter`."""
    return has_discontinuous_dependent(
        value, _SENSITIVITY_CACHE_BY_REWRITER.setdefault(rewriter, {})
    )


def has_discontinuous_dependent(value: SSAValue, cache: dict[SSAValue, bool]) -> bool:
    """Whether a discontinuous op depends on `value`. `cache` is shared between queries."""
    dialect_class = _get_dialect_class(value)

    def get_dependent_results(current_value: SSAValue) -> list[SSAValue]:
        if has_discontinuous_use(current_value):
            return []
        users = (use.operation for use in current_value.uses)
        return [result for op in users for result in _get_exact_results(op)]

    def has_discontinuous_use(current_value: SSAValue) -> bool:
        return any(_is_discontinuous_use(use, dialect_class) for use in current_value.uses)

    return evaluate_value_memoized(
        value,
        cache,
        get_dependent_results,
        lambda current_value, dependent_flags: (
            any(dependent_flags) or has_discontinuous_use(current_value)
        ),
    )


def _get_dialect_class(value: SSAValue) -> type[Operation]:
    return OnnxOp if isinstance(value.owner, OnnxOp) else Layer


def _get_op_key(op: Operation) -> str:
    return op.kind if isinstance(op, Layer) else op.op_type if isinstance(op, OnnxOp) else op.name


def _is_discontinuous_use(use: Use[SSAValue], dialect_class: type[Operation]) -> bool:
    """Whether `use.operation` is a discontinuous function of its operand at `use.index`.

    Ops with regions and ops outside `dialect_class` are assumed to be discontinuous.
    """
    op = use.operation
    if not isinstance(op, dialect_class) or op.regions:
        return bool(op.results) or not isinstance(op.parent_op(), FuncOp)
    op_key = _get_op_key(op)
    if op_key in _CAST_OPS:
        return not _is_float_tensor(op.results[0])
    return op_key in _DISCONTINUOUS_OPS or (op_key == "Resize" and use.index > 0)


def _get_exact_results(op: Operation) -> list[SSAValue]:
    """Return the results of `op` whose last bit can depend on the last bit of an operand."""
    if _get_op_key(op) in _INEXACT_OPS:
        return []
    return [result for result in op.results if isinstance(op, OnnxOp) or _is_float_tensor(result)]


def _is_float_tensor(value: SSAValue) -> bool:
    spec = get_tensor_spec(value.type)
    return spec is not None and spec.dtype in NUMPY_FLOAT_DTYPES
