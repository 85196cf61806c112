"""Passes that merge adjacent ops, so that fewer layers compute the same result."""

from dataclasses import dataclass

from opt_tool.transforms.fusion import (
    cropping,
    epilogues,
    hoist_selection,
    linear,
    linear_chains,
    padding,
    splitting,
)
from opt_tool.transforms.rewriting.barracuda import LayerRulePass
from opt_tool.transforms.rewriting.driver import Rules
from opt_tool.transforms.rewriting.onnx import OnnxRulePass


@dataclass(frozen=True)
class FuseLinear(OnnxRulePass):
    """Merge scales, shifts, batch norms, dense layers and convolutions, where that is exact.

    Includes split-dense, because a scale after a slice folds only after the slice is removed.
    """

    name = "fuse-linear"

    def rules(self) -> list[Rules]:
        return [linear.RULES, linear_chains.RULES, splitting.RULES]


@dataclass(frozen=True)
class FoldPadding(OnnxRulePass):
    """Fold a Pad into the next convolution or pool, and a crop into the previous convolution."""

    name = "fold-padding"

    def rules(self) -> list[Rules]:
        return [padding.RULES, cropping.RULES]


@dataclass(frozen=True)
class SplitDense(OnnxRulePass):
    """Split a dense layer whose users all slice its features into one layer per slice."""

    name = "split-dense"

    def rules(self) -> list[Rules]:
        return [splitting.RULES]


@dataclass(frozen=True)
class SelectRowsEarly(OnnxRulePass):
    """Hoist a Gather or Slice of a few rows above the dense layers and norms that produce them."""

    name = "select-rows-early"

    def rules(self) -> list[Rules]:
        return [hoist_selection.RULES]


@dataclass(frozen=True)
class FuseDenseBias(LayerRulePass):
    """Fuse an added constant into the preceding dense layer, convolution or mul as its bias."""

    name = "fuse-dense-bias"

    def rules(self) -> list[Rules]:
        return [epilogues.BIAS_RULES]


@dataclass(frozen=True)
class FuseActivations(LayerRulePass):
    """Fuse an activation into the preceding convolution, dense layer or norm."""

    name = "fuse-activations"

    def rules(self) -> list[Rules]:
        return [epilogues.ACTIVATION_RULES]
