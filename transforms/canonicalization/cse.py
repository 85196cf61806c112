"""Common subexpression elimination for both dialects."""

from collections.abc import Hashable

from xdsl.ir import Operation
from xdsl.traits import Pure

from opt_tool.dialects.core.constants.attribute import CONSTANT_OP_NAMES, get_array, get_fingerprint
from opt_tool.dialects.core.traits import has_trait
from opt_tool.dialects.core.xdsl_compat import get_operands
from opt_tool.transforms.rewriting.driver import EVERY_OP, Replacement, Rewriter, Rules

_MAX_CANDIDATE_COUNT = 8
"""The maximum number of preceding ops with equal operands to compare with each op."""


def create_cse_rules() -> Rules:
    rules, ops_by_key = Rules(""), dict[Hashable, list[Operation]]()

    @rules(EVERY_OP)
    def eliminate_common_subexpression(op: Operation, rewriter: Rewriter) -> Replacement:
        """Replace the pure `op` with a dominating op that has equal operands and attributes."""
        if op.regions or not op.results:
            return None
        is_constant = op.name in CONSTANT_OP_NAMES
        operand_key = (
            get_fingerprint(get_array(op.properties["value"]))
            if is_constant
            else tuple(get_operands(op))
        )
        candidates = ops_by_key.setdefault((op.name, operand_key), [])
        for candidate in candidates:
            if _is_in_scope(candidate, op) and (is_constant or _are_ops_equivalent(candidate, op)):
                return candidate.results
        candidates.append(op)
        del candidates[:-_MAX_CANDIDATE_COUNT]
        return None

    return rules


def _is_in_scope(candidate: Operation, op: Operation) -> bool:
    if candidate.parent is None or candidate is op:
        return False
    ancestor: Operation | None = op
    while ancestor is not None and ancestor.parent is not candidate.parent:
        ancestor = ancestor.parent_op()
    return ancestor is not None


def _are_ops_equivalent(lhs_op: Operation, rhs_op: Operation) -> bool:
    return (
        lhs_op.properties == rhs_op.properties
        and lhs_op.attributes == rhs_op.attributes
        and lhs_op.result_types == rhs_op.result_types
        and tuple(get_operands(lhs_op)) == tuple(get_operands(rhs_op))
        and has_trait(lhs_op, Pure)
    )
