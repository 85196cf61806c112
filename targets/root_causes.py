"""Selection of the violations and hints to report: the root causes, and the hints that apply."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.reshaping import FromOnnxLayer, ToOnnxLayer
from opt_tool.dialects.core.diagnostics import OptToolError, collect_diagnostics
from opt_tool.dialects.core.locations import get_node_name
from opt_tool.dialects.core.tensors import get_shape
from opt_tool.dialects.onnx.interfaces import DynamicSizeNotApplicable, NotApplicable
from opt_tool.dialects.onnx.ops import ConstantOp, CustomOp, OnnxOp
from opt_tool.dialects.onnx.types import is_omitted
from opt_tool.targets.check_failure import DIM_OR_INPUT_SHAPE_HINT, CheckFailure
from opt_tool.targets.violations import Violation
from opt_tool.transforms.analysis.size_dependence import SizeDependence, has_dynamic_shape
from opt_tool.transforms.rewriting.tracing import MatchFailure, trace_match_failures


def is_unranked(value: SSAValue) -> bool:
    return not is_omitted(value) and get_shape(value) is None


def find_root_causes(
    function: FuncOp, failure_by_op: Mapping[Operation, CheckFailure]
) -> list[Operation]:
    """Return the ops in `failure_by_op` that do not fail due to another op's unknown shape."""
    unresolved_values = set[SSAValue](filter(is_unranked, function.body.block.args))
    data_dependent_shapes = SizeDependence(function).data_dependent_shapes
    root_causes = []
    for op in function.body.walk():
        unresolved_operands = unresolved_values.intersection(op.operands)
        if failure := failure_by_op.get(op):
            is_unknown_operator = isinstance(op, CustomOp) and not op.unsupported_reason
            requires_static_shape = isinstance(op, Layer) and failure.requires_static_sizes
            is_secondary_failure = any(map(is_unranked, unresolved_operands)) or (
                unresolved_operands and requires_static_shape
            )
            if is_unknown_operator or not is_secondary_failure:
                root_causes.append(op)
        if failure or unresolved_operands:
            unresolved_values.update(
                value
                for value in op.results
                if is_unranked(value) or value in data_dependent_shapes
            )
    # These ops only wrap an ONNX op that was not lowered. That op is reported instead.
    auxiliary_types = ConstantOp | ToOnnxLayer | FromOnnxLayer
    primary_causes = [op for op in root_causes if not isinstance(op, auxiliary_types)]
    has_unranked_input = any(map(is_unranked, function.body.block.args))
    return primary_causes if primary_causes or has_unranked_input else root_causes


def find_expansion_errors(function: FuncOp) -> dict[tuple[str, str], NotApplicable]:
    """Map (node name, op name) of each unexpanded op in `function` to its rule's error."""
    from opt_tool.transforms.contrib import ExpandContrib
    from opt_tool.transforms.expansion import ExpandFormulas
    from opt_tool.transforms.recognition import ExpandOperators
    from opt_tool.transforms.rewriting.onnx import OnnxRewriter

    error_by_op_key: dict[tuple[str, str], NotApplicable] = {}

    def record_failure(failure: MatchFailure) -> None:
        if isinstance(failure.op, OnnxOp | CustomOp) and failure.error.args:
            error_by_op_key[get_node_name(failure.op), failure.op.name] = failure.error

    rules = [*ExpandContrib().rules(), *ExpandFormulas().rules(), *ExpandOperators().rules()]
    with trace_match_failures(record_failure), collect_diagnostics(), suppress(OptToolError):
        OnnxRewriter(function.clone()).run(rules)
    return error_by_op_key


def add_expansion_error(
    op: Operation, failure: CheckFailure, error: NotApplicable | None
) -> CheckFailure:
    """Prefix `failure` with the reason that `op` was not expanded, which `error` describes."""
    if isinstance(op, CustomOp):
        # Static shapes help only if they enable an expansion.
        failure, expansion_reason = failure._replace(shape_hint=""), op.unsupported_reason
    else:
        expansion_reason = None if error is None else str(error)
    if not expansion_reason:
        return failure
    failure = failure._replace(reason=f"{expansion_reason}; {failure.reason}")
    return failure.add_shape_hint() if isinstance(error, DynamicSizeNotApplicable) else failure


def filter_shape_hints(function: FuncOp, violations: Iterable[Violation]) -> Iterator[Violation]:
    """Keep the shape hint only in the `violations` that static input shapes would resolve."""
    inputs = signature.get_inputs(function)
    has_dynamic_input = any(has_dynamic_shape(port.value) for port in inputs)
    has_named_dim = any(port.dynamic_dim_names for port in inputs)
    get_size_dependence = cache(SizeDependence)

    def has_data_dependent_shape(op: Operation) -> bool:
        """Return whether the shape of `op` depends on input values.

        `op` is analyzed in its own function, which may be the function before legalization.
        """
        parent_op = op.parent_op()
        while parent_op is not None and not isinstance(parent_op, FuncOp):
            parent_op = parent_op.parent_op()
        size_dependence = get_size_dependence(parent_op or function)
        if isinstance(op, CustomOp):  # its result shapes are unknown only until it is expanded
            return not size_dependence.data_dependent_shapes.isdisjoint(op.operands)
        return size_dependence.has_data_dependent_shape(op)

    for subject, failure in violations:
        if failure.shape_hint:
            if not isinstance(subject, str) and has_data_dependent_shape(subject):
                reason = f"a size depends on input values; {failure.reason}"
                failure = failure._replace(reason=reason, shape_hint="")
            elif not has_dynamic_input:
                failure = failure._replace(shape_hint="")
            elif has_named_dim:
                failure = failure._replace(shape_hint=DIM_OR_INPUT_SHAPE_HINT)
        yield Violation(subject, failure)
