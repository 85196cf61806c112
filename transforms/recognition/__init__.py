"""Passes that replace a decomposed pattern by one op, or decompose an op that has no layer."""

from dataclasses import dataclass

from opt_tool.transforms.fusion.linear import NORM_AFFINE_RULES
from opt_tool.transforms.recognition import (
    activations,
    attention,
    broadcasts,
    dropout,
    einsum,
    expansions,
    indexing,
    norms,
    spatial,
)
from opt_tool.transforms.rewriting.driver import Rules
from opt_tool.transforms.rewriting.onnx import OnnxRulePass


@dataclass(frozen=True)
class ExpandOperators(OnnxRulePass):
    """Decompose Einsum, Attention and other ops that have no layer into ops with layers."""

    name = "expand-operators"

    def rules(self) -> list[Rules]:
        return [einsum.RULES, attention.RULES, dropout.RULES, expansions.RULES, indexing.RULES]


@dataclass(frozen=True)
class RecognizeSpatial(ExpandOperators):
    """Recognize group norms and pixel shuffles, and run expand-operators. Precedes layout."""

    name = "recognize-spatial"

    def rules(self) -> list[Rules]:
        return [spatial.RULES, NORM_AFFINE_RULES, *super().rules()]


@dataclass(frozen=True)
class RecognizeComposites(OnnxRulePass):
    """Recognize decomposed activations and norms, and explicit broadcasts."""

    name = "recognize-composites"

    def rules(self) -> list[Rules]:
        return [broadcasts.RULES, activations.RULES, norms.RULES, NORM_AFFINE_RULES]
