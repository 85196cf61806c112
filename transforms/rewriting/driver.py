"""The rewrite driver: one forward sweep over a function, with rules indexed by op name.

A rule has the signature `rule(op, rewriter)`. It matches the producers of `op` and returns the
values that replace its results. It returns None if the pattern is absent, and raises
`NotApplicable` with a reason if a precondition fails; the rule's inserted ops are then erased. Any
other exception propagates.

Inserted ops are visited next. A producer that loses its last use is erased immediately, so
`has_one_use` is always current.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp, TensorType, UnrankedTensorType
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Block, Operation, OpResult, SSAValue

from opt_tool.dialects.core.constants.attribute import WeightsAttr
from opt_tool.dialects.core.constants.mmap import release_pages
from opt_tool.dialects.core.locations import derive_location, merge_locations
from opt_tool.dialects.core.xdsl_compat import UseReplacer, get_operands, set_type
from opt_tool.dialects.onnx.interfaces import NotApplicable
from opt_tool.dialects.signature import get_functions, update_function_type
from opt_tool.transforms.rewriting.tracing import report_match_failure

type Replacement = SSAValue | Sequence[SSAValue | None] | None
"""One value per result. A None in the sequence corresponds to a result without uses."""

type Rule = Callable[[Any, Any], Replacement]

EVERY_OP = "*"


class Rules:
    """A rule set. `@rules(*op_names)` registers a rule; rules are tried in registration order."""

    def __init__(self, dialect: str):
        self._prefix = f"{dialect}."
        self.registered_rules: list[tuple[str, Rule]] = []

    def __call__(self, *op_names: str) -> Callable[[Rule], Rule]:
        def register_rule(rule: Rule) -> Rule:
            self.registered_rules += [
                (op_name if op_name == EVERY_OP else self._prefix + op_name, rule)
                for op_name in op_names
            ]
            return rule

        return register_rule


class Rewriter:
    def __init__(self, function: FuncOp):
        self.function = function
        self.op: Operation = function
        """The op being rewritten. New ops are inserted immediately before it."""
        self._inserted_ops: list[Operation] = []
        self.skipped_ops: set[Operation] = set()
        """Ops that `visit_op` excludes from rewriting."""
        self._use_replacer = UseReplacer()
        self._rules_by_op_name: dict[str, list[Rule]] = {}

    @classmethod
    def rewrite_module(cls, module: ModuleOp, *rule_sets: Rules) -> None:
        for function in get_functions(module):
            cls(function).run(rule_sets)

    def run(self, rule_sets: Iterable[Rules]) -> None:
        registered_rules = [
            registered_rule for rules in rule_sets for registered_rule in rules.registered_rules
        ]
        for op_name in dict.fromkeys([EVERY_OP, *(op_name for op_name, _ in registered_rules)]):
            self._rules_by_op_name[op_name] = [
                rule
                for rule_op_name, rule in registered_rules
                if rule_op_name in (op_name, EVERY_OP)
            ]
        try:
            self._sweep_block(self.function.body.block)
        finally:
            self._use_replacer.commit_operands()
        remove_dead_code(self.function.body.block)
        update_function_type(self.function)

    def visit_op(self, op: Operation) -> None:
        """Process `op` before the rules are tried on it. Subclasses override this hook."""

    def sweep_regions(self, op: Operation) -> None:
        for region in op.regions:
            self._sweep_block(region.block)

    def _sweep_block(self, block: Block) -> None:
        op, rules_by_op_name, generic_rules = (
            block.first_op,
            self._rules_by_op_name,
            self._rules_by_op_name[EVERY_OP],
        )
        while op is not None:
            self.visit_op(op)
            if op.regions:
                self.sweep_regions(op)
            self.op, next_op = op, op.next_op
            is_skipped = self.skipped_ops and op in self.skipped_ops
            for rule in () if is_skipped else rules_by_op_name.get(op.name, generic_rules):
                self._inserted_ops = []
                try:
                    replacement = rule(op, self)
                except NotApplicable as error:
                    report_match_failure(rule, op, error)
                    replacement = None
                if replacement is not None:
                    self._replace_op(op, replacement)
                    next_op = next(
                        (new_op for new_op in self._inserted_ops if new_op.parent), next_op
                    )
                    break
                for unused_op in reversed(self._inserted_ops):
                    erase_op_if_dead(unused_op)
            op = next_op

    def insert_op[OpT: Operation](self, op: OpT) -> OpT:
        assert self.op.parent is not None
        self.op.parent.insert_op_before(op, self.op)
        self._inserted_ops.append(op)
        return op

    def insert_derived_op[OpT: Operation](self, op: OpT) -> OpT:
        """Insert `op` with a location derived from the location of `self.op`."""
        op.location = derive_location(self.op)
        return self.insert_op(op)

    def _replace_op(self, op: Operation, replacement: SSAValue | Sequence[SSAValue | None]) -> None:
        new_values = [replacement] if isinstance(replacement, SSAValue) else replacement
        for new_op in self._inserted_ops:
            if new_op.results == tuple(new_values):
                new_op.location = merge_locations(new_op, op)
        for result, new_value in zip(op.results, new_values):
            if new_value is not None:
                _propagate_rank(result, new_value)
                self.replace_uses(result, new_value)
        erase_op_if_dead(op)

    def replace_uses(self, old_value: SSAValue, new_value: SSAValue) -> None:
        self._use_replacer.replace_uses(old_value, new_value)


def _propagate_rank(original_result: OpResult, replacement: SSAValue) -> None:
    """Copy the type of `original_result` to `replacement` if `replacement` is unranked."""
    is_unranked = isinstance(replacement.type, UnrankedTensorType) and isinstance(
        original_result.type, TensorType
    )
    if (
        is_unranked
        and isinstance(replacement, OpResult)
        and replacement.op.parent is original_result.op.parent
    ):
        set_type(replacement, original_result.type)


def _is_dead(op: Operation) -> bool:
    for result in op.results:
        if result.first_use is not None:
            return False
    # Weaker than `Pure`: an unused random or custom operator has no observable effect either.
    return bool(op.results) and not isinstance(op, CallOp)


def _erase_op(op: Operation, block: Block) -> None:
    block.detach_op(op)
    op.drop_all_references()
    for attribute in op.properties.values():
        if isinstance(attribute, WeightsAttr):
            release_pages(attribute.data.array)


def erase_op_if_dead(op: Operation) -> None:
    """Erase `op` if it is dead, and transitively the producers that become dead."""
    worklist = [op]
    while worklist:
        op = worklist.pop()
        if op.parent is not None and _is_dead(op):
            worklist += [value.op for value in get_operands(op) if isinstance(value, OpResult)]
            _erase_op(op, op.parent)


def remove_dead_code(block: Block) -> None:
    op = block.last_op
    while op is not None:
        previous_op = op.prev_op
        if _is_dead(op):
            _erase_op(op, block)
        else:
            for region in op.regions:
                remove_dead_code(region.block)
        op = previous_op
