"""The legality table: the ops that a target can encode, and the decompositions of the others.

Legalization, error messages and the generator of docs/operators.md use the table.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.constant import ConstantLayer
from opt_tool.dialects.barracuda.reshaping import ToOnnxLayer
from opt_tool.dialects.core.locations import get_node_name
from opt_tool.dialects.onnx.ops import NoValueOp
from opt_tool.dialects.signature import Port
from opt_tool.targets.check_failure import CheckFailure, CheckResult, convert_to_check_failure
from opt_tool.targets.root_causes import (
    add_expansion_error,
    filter_shape_hints,
    find_expansion_errors,
    find_root_causes,
    is_unranked,
)
from opt_tool.targets.violations import IllegalModelError, Violation
from opt_tool.transforms.decomposition.registry import DECOMPOSITIONS, Condition, guard_rule
from opt_tool.transforms.rewriting.driver import Rules

type LegalityCheck = Callable[[Any], CheckResult]
"""Returns the reason that the target cannot encode an op, or None if the op is legal."""

type PortCheck = Callable[[Port, str], CheckResult]
"""Like `LegalityCheck`, for a port and its direction, which is `input` or `output`."""


@dataclass(frozen=True)
class OpLegality:
    """One row of a legality table."""

    is_native: bool = True
    """Whether the target has an emitter for the op. If false, the op must be decomposed."""
    checks: tuple[LegalityCheck, ...] = ()
    """The preconditions of the op's emitter."""
    decompositions: Mapping[str, Condition] = field(default_factory=dict)
    """Maps each decomposition name to its condition, in order of priority."""
    requirements: str = ""
    """The conditions under which the op compiles, as text for errors and for the manual."""
    requires_static_sizes: bool = False
    """Whether `requirements` include a static size. Used only if the op is not native."""


_UNSUPPORTED_ROW = OpLegality(is_native=False)


class LegalityTable:
    """A target's `OpLegality` rows, keyed by full op name.

    `common_checks` run on every op, before the checks of its row.
    """

    def __init__(
        self,
        runtime_name: str,
        rows: Mapping[str, OpLegality],
        common_checks: Iterable[LegalityCheck] = (),
    ):
        self.runtime_name = runtime_name
        self.rows = rows
        self.common_checks = tuple(common_checks)

    def create_decomposition_rules(self) -> Rules:
        rules = Rules("barracuda")
        for op_name, row in self.rows.items():
            for decomposition_name, condition in row.decompositions.items():
                rule = guard_rule(DECOMPOSITIONS[decomposition_name].rule, condition)
                rules(op_name.removeprefix("barracuda."))(rule)
        return rules

    def check_op(self, op: Operation) -> CheckFailure | None:
        """Return why the legalized `op` cannot be encoded, or None if `op` is legal."""
        row = self.rows.get(op.name, _UNSUPPORTED_ROW)
        for check in (*self.common_checks, *row.checks):
            if failure := check(op):
                return convert_to_check_failure(failure)
        return None if row.is_native else self.describe_missing_emitter(op, row)

    def describe_missing_emitter(self, op: Operation, row: OpLegality) -> CheckFailure:
        """Return the failure of `op`, whose `row` is not native and which was not decomposed."""
        reason = row.requirements or f"{self.runtime_name} has no operator for it"
        return CheckFailure(reason, requires_static_sizes=row.requires_static_sizes)

    def find_violations(self, function: FuncOp, check_port: PortCheck) -> list[Violation]:
        """Return the violations of the inputs, nodes and outputs of the legalized `function`."""

        def find_port_violations(port_direction: str, ports: Iterable[Port]) -> list[Violation]:
            return [
                Violation(f"{port_direction} '{port.name}'", convert_to_check_failure(failure))
                for port in ports
                if (failure := check_port(port, port_direction))
            ]

        violations = find_port_violations("input", signature.get_inputs(function))
        violations += self._find_op_violations(function)
        outputs = signature.get_outputs(function)
        if violations:  # an unranked output is caused by one of `violations`
            outputs = [port for port in outputs if not is_unranked(port.value)]
        return violations + find_port_violations("output", outputs)

    def _find_op_violations(self, function: FuncOp) -> list[Violation]:
        """Return a violation for each illegal node of `function` that is a root cause."""
        failures_by_op = {
            op: failure
            for op in function.body.walk()
            if op.results and not isinstance(op, NoValueOp) and (failure := self.check_op(op))
        }
        if not failures_by_op:
            return []
        expansion_errors = find_expansion_errors(function)
        violations_by_node: dict[object, Violation] = {}
        for op in find_root_causes(function, failures_by_op):
            failure = failures_by_op[op]
            if op.name not in self.rows:
                expansion_error = expansion_errors.get((get_node_name(op), op.name))
                failure = add_expansion_error(op, failure, expansion_error)
            # A constant has no node name, so it is reported as its first user.
            while isinstance(op, ConstantLayer | ToOnnxLayer) and op.result.first_use:
                if not (user := op.result.first_use.operation).results:
                    break
                op = user
            violations_by_node.setdefault(get_node_name(op) or op, Violation(op, failure))
        return list(violations_by_node.values())

    def require_no_violations(
        self, function: FuncOp, violations: Iterable[Violation], hint: str = ""
    ) -> None:
        """Raise one error for `violations`, ending in `hint` unless each has a shape hint."""
        if violations := list(violations):
            violations = list(filter_shape_hints(function, violations))
            are_all_shape_related = all(failure.shape_hint for _, failure in violations)
            raise IllegalModelError(
                self.runtime_name, violations, "" if are_all_shape_related else hint
            )
