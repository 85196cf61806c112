"""Decompositions: rules that rewrite a layer that a runtime does not support into simpler layers.

Each module registers its rules with `@register_decomposition(name, *layer_kinds)`. A target selects
rules by name in its legality table, or with `select_decompositions`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pkgutil import iter_modules

from opt_tool.dialects.core.diagnostics import UsageError, format_unknown_name
from opt_tool.transforms.decomposition.registry import (
    DECOMPOSITIONS,
    Condition,
    is_always_applicable,
    select_decompositions,
)
from opt_tool.transforms.rewriting.barracuda import LayerRulePass
from opt_tool.transforms.rewriting.driver import Rules

__all__ = [
    "DECOMPOSITIONS",
    "Condition",
    "Decompose",
    "is_always_applicable",
    "select_decompositions",
]

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")


@dataclass(frozen=True)
class Decompose(LayerRulePass):
    """Rewrite layers into simpler layers. `layers` names the decompositions to apply."""

    name = "decompose"

    layers: tuple[str, ...]

    def rules(self) -> Sequence[Rules]:
        for name in self.layers:
            if name not in DECOMPOSITIONS:
                raise UsageError(format_unknown_name("decomposition", name, DECOMPOSITIONS))
        return [select_decompositions(dict.fromkeys(self.layers, is_always_applicable))]
