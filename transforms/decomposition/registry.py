"""The registry of decompositions: named rules that rewrite one layer into simpler layers."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.driver import Replacement, Rule, Rules

type Condition = Callable[[Any], object]
"""A predicate that selects the layers to decompose."""


class Decomposition(NamedTuple):
    layer_kinds: tuple[str, ...]
    rule: Rule


DECOMPOSITIONS: dict[str, Decomposition] = {}


def register_decomposition[RuleT: Rule](name: str, *layer_kinds: str) -> Callable[[RuleT], RuleT]:
    """Register a rule for `layer_kinds`, which defaults to `(name,)`.

    The rule must be exact, and must return None if it does not apply.
    """

    def register_rule(rule: RuleT) -> RuleT:
        assert name not in DECOMPOSITIONS, f"decomposition {name!r} is already registered"
        DECOMPOSITIONS[name] = Decomposition(layer_kinds or (name,), rule)
        return rule

    return register_rule


def is_always_applicable(layer: object) -> bool:
    return True


def select_decompositions(conditions: Mapping[str, Condition]) -> Rules:
    """Return rules that try each decomposition in `conditions`, in order, if its condition holds.

    The rules also apply to the layers that they emit.
    """
    rules = Rules("barracuda")
    for name, condition in conditions.items():
        layer_kinds, rule = DECOMPOSITIONS[name]
        rules(*layer_kinds)(guard_rule(rule, condition))
    return rules


def guard_rule(rule: Rule, condition: Condition) -> Rule:
    """Restrict `rule` to the layers for which `condition` holds."""

    def apply_guarded_rule(layer: Layer, rewriter: LayerRewriter) -> Replacement:
        return rule(layer, rewriter) if condition(layer) else None

    return rule if condition is is_always_applicable else apply_guarded_rule
