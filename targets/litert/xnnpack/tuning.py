"""The order in which the tuning rules apply to a function."""

from xdsl.dialects.func import FuncOp

from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.targets.litert.xnnpack import (
    convolutions,
    depthwise,
    elementwise,
    kernel_selection,
    padding_taps,
    pixel_packing,
    pointwise,
    resampling,
    resizes,
    tap_packing,
    winograd,
)
from opt_tool.targets.litert.xnnpack.norm_folding import fold_norms_into_users
from opt_tool.targets.litert.xnnpack.size_budget import SizeBudget
from opt_tool.transforms.decomposition.registry import is_always_applicable, select_decompositions
from opt_tool.transforms.rewriting.barracuda import LayerRewriter

_CONV_2D_RULES = select_decompositions(
    {
        "auto_pad": is_always_applicable,
        "conv_3d": lambda layer: get_constant(layer.weights) is not None,
    }
)
"""Rules that run before tuning, so that the 2D convolutions they produce are tuned too."""


def apply_exact_tuning(function: FuncOp) -> None:
    """Apply the rewrites that preserve the weight size and the inputs of each output element."""
    # These rules are not subject to the size budget: legalization requires their equivalents.
    LayerRewriter(function).run([_CONV_2D_RULES, resizes.CUBIC_RULES])
    freed_bytes = fold_norms_into_users(function)
    SizeBudget(function, is_fast_math=False).apply_rules_within_budget(
        pointwise.RULES,
        resampling.RULES,
        convolutions.DEPTH_TO_SPACE_RULES,
        convolutions.RULES,
        depthwise.MULTIPLIER_RULES,
        padding_taps.TRIMMING_RULES,
        tap_packing.RULES,
        padding_taps.SPLITTING_RULES,
        kernel_selection.SPLITTING_RULES,
        elementwise.RULES,
    )
    if freed_bytes:  # `DILATED_TILE_RULES` adds one kernel tap, which `freed_bytes` must cover
        budget = SizeBudget(function, is_fast_math=False)
        budget.remaining_bytes += freed_bytes
        budget.apply_rules_within_budget(depthwise.DILATED_TILE_RULES)
    # Exact results require the depthwise rules, so the size budget does not apply to them.
    # The nearest resizes are rewritten last, because earlier rules match them as producers.
    LayerRewriter(function).run(
        [depthwise.EXACT_RULES, resizes.NEAREST_RULES, kernel_selection.RULES]
    )


def apply_fast_math_tuning(function: FuncOp) -> None:
    """Apply the rewrites that fit in the size budget, then exact rewrites to other layers."""
    fold_norms_into_users(function)
    budget = SizeBudget(function, is_fast_math=True)
    budget.apply_rules_within_budget(
        pointwise.RULES,
        resampling.FAST_MATH_RULES,
        resampling.RULES,
        _CONV_2D_RULES,
        resizes.CUBIC_RULES,
        convolutions.DEPTH_TO_SPACE_RULES,
        depthwise.MULTIPLIER_RULES,
        convolutions.FAST_MATH_RULES,
        convolutions.RULES,
        padding_taps.TRIMMING_RULES,
        depthwise.FAST_MATH_RULES,
        elementwise.RULES,
    )
    budget.apply_best_variants(pixel_packing.find_variants)
    budget.apply_best_variants(winograd.find_variants)
    exact_budget = SizeBudget(function, is_fast_math=False)
    exact_budget.apply_rules_within_budget(
        tap_packing.RULES,
        padding_taps.SPLITTING_RULES,
        kernel_selection.SPLITTING_RULES,
        resizes.NEAREST_RULES,
    )
    LayerRewriter(function).run([kernel_selection.RULES, kernel_selection.FAST_MATH_RULES])
