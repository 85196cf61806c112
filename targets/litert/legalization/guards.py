"""Marking the layers that a kernel workaround has produced."""

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Operation

from opt_tool.transforms.rewriting.expressions import Expression

GUARDED_ATTRIBUTE = "litert.guarded"
"""Marks a layer that a workaround produced, so that no rule rewrites it again."""


def mark_layer_guarded(expression: Expression) -> Expression:
    assert isinstance(expression.value.owner, Operation)
    expression.value.owner.attributes[GUARDED_ATTRIBUTE] = UnitAttr()
    return expression
