"""Canonicalization of the `onnx` dialect. `simplify` runs all of these passes in one sweep."""

from dataclasses import dataclass

from opt_tool.transforms.canonicalization import (
    folding,
    no_ops,
    reshapes,
    sequence_control_flow,
    sequences,
    shape_arithmetic,
    strength_reduction,
    zero_trip_outputs,
)
from opt_tool.transforms.canonicalization.cse import create_cse_rules
from opt_tool.transforms.rewriting.driver import Rules
from opt_tool.transforms.rewriting.onnx import OnnxRulePass


@dataclass(frozen=True)
class FoldConstants(OnnxRulePass):
    """Fold ops on constants and static shapes, and inline an If with a constant condition."""

    name = "fold-constants"

    budget: int = folding.DEFAULT_BUDGET_BYTES
    """The number of bytes by which the model may grow, in addition to 1/8 of its weight bytes."""

    def rules(self) -> list[Rules]:
        return [folding.create_folding_rules(self.budget)]


@dataclass(frozen=True)
class RemoveNoOps(OnnxRulePass):
    """Remove ops that return their input unchanged, and dead ops."""

    name = "remove-no-ops"

    def rules(self) -> list[Rules]:
        return [no_ops.RULES]


@dataclass(frozen=True)
class ContractLayers(OnnxRulePass):
    """Replace ops by simpler equivalents, and eliminate common subexpressions."""

    name = "contract-layers"

    def rules(self) -> list[Rules]:
        return [
            strength_reduction.RULES,
            sequences.RULES,
            sequence_control_flow.RULES,
            create_cse_rules(),
        ]


@dataclass(frozen=True)
class ContractShapes(OnnxRulePass):
    """Simplify shape computations, and replace computed Reshape shapes with constants."""

    name = "contract-shapes"

    def rules(self) -> list[Rules]:
        return [zero_trip_outputs.RULES, shape_arithmetic.RULES]


@dataclass(frozen=True)
class SqueezeToReshape(OnnxRulePass):
    """Rewrite Squeeze, Unsqueeze and Flatten of a known shape as Reshape, and merge chains."""

    name = "squeeze-to-reshape"

    def rules(self) -> list[Rules]:
        return [reshapes.RULES]


@dataclass(frozen=True)
class Simplify(FoldConstants):
    """Run fold-constants, remove-no-ops, contract-layers, contract-shapes, squeeze-to-reshape."""

    name = "simplify"

    def rules(self) -> list[Rules]:
        local_rules = [
            zero_trip_outputs.RULES,
            no_ops.RULES,
            shape_arithmetic.RULES,
            reshapes.RULES,
            strength_reduction.RULES,
            sequences.RULES,
            sequence_control_flow.RULES,
        ]
        return [*super().rules(), *local_rules, create_cse_rules()]
