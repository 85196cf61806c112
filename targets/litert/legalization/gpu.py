"""Replacements for the layers that LiteRT's GPU accelerator accepts and computes incorrectly.

Each replacement is also exact on the CPU. Workarounds that change only ranks are in `gpu_ranks.py`.
"""

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.linear import DenseLayer
from opt_tool.dialects.barracuda.reduction import CumSumLayer
from opt_tool.dialects.barracuda.spatial import ConvLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_dtype
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, get_defining_layer
from opt_tool.transforms.rewriting.builders import (
    clone_layer_with,
    emit_activation,
    emit_pad,
    emit_slice,
)
from opt_tool.transforms.rewriting.driver import Replacement, Rules

RULES = Rules("barracuda")


def is_gpu_constant(value: SSAValue) -> bool:
    """Return whether `value` is a constant, float16 weights or a dequantized int32 bias."""
    while (layer := get_defining_layer(value, Layer)) and layer.operands:
        producer_signature = layer.kind, get_dtype(layer.input).name
        if layer.kind != "reshape" and producer_signature not in (
            ("cast", "float16"),
            ("dequantize", "int32"),
        ):
            return False
        value = layer.input
    return get_constant(value) is not None


@RULES("conv", "dense")
def separate_bias(layer: ConvLayer | DenseLayer, rewriter: LayerRewriter) -> Replacement:
    """Move a computed `layer.bias`, on which the accelerator aborts, to an `add`."""
    if layer.bias is None or is_gpu_constant(layer.bias):
        return None
    unbiased_result = clone_layer_with(
        rewriter, layer, layer.input, layer.weights, activation="none"
    )
    return emit_activation(rewriter, layer, rewriter.emit("add", unbiased_result, layer.bias))


@RULES("cumsum")
def convert_to_forward_inclusive_cumsum(layer: CumSumLayer, rewriter: LayerRewriter) -> Replacement:
    """Reverse or shift `layer.input`, because the accelerator ignores `reverse` and `exclusive`."""
    x, axis = layer.input, layer.axis
    if layer.reverse:
        reversed_slice = {axis: slice(None, None, -1)}
        reversed_sums = clone_layer_with(
            rewriter, layer, emit_slice(rewriter, x, reversed_slice), reverse=False
        )
        return emit_slice(rewriter, reversed_sums, reversed_slice)
    if layer.exclusive:
        shifted_input = emit_slice(
            rewriter, emit_pad(rewriter, x, (axis,), (1, 0)), {axis: slice(-1)}
        )
        return clone_layer_with(rewriter, layer, shifted_input, exclusive=False)
    return None
