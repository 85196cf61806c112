"""Detection of tensors that are empty if a filter, such as NonZero, selects no element."""

from collections.abc import Callable

from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, Operation, SSAValue

from opt_tool.dialects.core.tensors import get_shape, get_tensor_spec
from opt_tool.transforms.analysis.traversal import evaluate_value_memoized

FILTERED_INPUT_ATTRIBUTE = "opt_tool.filtered"
"""Marks a function input that replaces the result of a filter."""

_FILTER_OP_NAMES = ("barracuda.non_zero", "barracuda.non_max_suppression")
_SCATTER_OP_NAMES = ("barracuda.scatter_nd", "barracuda.scatter_elements")


class FilteredSizeAnalysis:
    """Emptiness queries. `is_non_empty(op)` is true if the results of `op` are never empty."""

    def __init__(self, is_non_empty: Callable[[Operation], bool]):
        self._is_non_empty = is_non_empty
        self._may_be_empty_by_value: dict[SSAValue, bool] = {}

    def may_be_empty(self, value: SSAValue) -> bool:
        """Whether a dynamic dimension of `value` can depend on the result count of a filter."""
        return _has_dynamic_dim(value) and evaluate_value_memoized(
            value, self._may_be_empty_by_value, self._get_size_sources, _has_filtered_size
        )

    def _get_size_sources(self, value: SSAValue) -> list[SSAValue]:
        """Return the values that can determine the shape of `value` or its integer elements."""
        op, spec = value.owner, get_tensor_spec(value.type)
        if not isinstance(op, Operation):  # an argument of the function or of a loop body
            parent_op = op.parent_op()
            return list(parent_op.operands) if parent_op and _has_dynamic_dim(value) else []
        if spec is None or self._is_non_empty(op):
            return []
        if not _has_dynamic_dim(value) and spec.dtype.kind != "i":
            return []
        if op.name in _SCATTER_OP_NAMES:
            return [op.operands[0]]
        terminators = filter(None, (region.block.last_op for region in op.regions))
        return [operand for source_op in (op, *terminators) for operand in source_op.operands]


def _has_dynamic_dim(value: SSAValue) -> bool:
    return None in (get_shape(value) or ())


def _has_filtered_size(value: SSAValue, is_source_filtered: list[bool]) -> bool:
    if isinstance(value, BlockArgument) and isinstance(function := value.block.parent_op(), FuncOp):
        input_attributes = function.arg_attrs.data[value.index].data if function.arg_attrs else {}
        return FILTERED_INPUT_ATTRIBUTE in input_attributes
    return any(is_source_filtered) or (
        isinstance(value.owner, Operation) and value.owner.name in _FILTER_OP_NAMES
    )
