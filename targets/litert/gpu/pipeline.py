"""The order of the rewrites for the GPU accelerator."""

from collections.abc import Sequence

from xdsl.dialects.func import FuncOp

from opt_tool.dialects.barracuda.elementwise import QuantizeLayer
from opt_tool.targets.litert.gpu import (
    float16_constants,
    integers,
    masks,
    matmul,
    ranks,
    squares,
    substitutes,
)
from opt_tool.transforms.analysis.quantization import is_integer_only
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.driver import Rules


def rewrite_function_for_gpu(function: FuncOp, legalization_rules: Sequence[Rules]) -> None:
    """Rewrite `function` and the layers that `legalization_rules` decompose it into.

    The float16 rules match patterns of several layers, so they run before legalization.
    """
    is_quantized = any(isinstance(layer, QuantizeLayer) for layer in function.walk())
    if is_quantized and is_integer_only(function):  # the other rules add float layers
        LayerRewriter(function).run([*legalization_rules, matmul.RULES])
        return
    for rules in (masks.RULES, squares.RULES, squares.MEAN_RULES, float16_constants.RULES):
        LayerRewriter(function).run([rules])
    LayerRewriter(function).run(
        [integers.RULES, substitutes.RULES, *legalization_rules, matmul.RULES, ranks.RULES]
    )
