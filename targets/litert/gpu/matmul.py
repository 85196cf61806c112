"""Rewriting matrix products into the forms of BATCH_MATMUL that the accelerator supports."""

from math import prod

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.linear import MatMulLayer
from opt_tool.dialects.barracuda.slots import C, W
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import TypeShape, get_dtype, get_ranked_shape, get_static_shape
from opt_tool.transforms.decomposition.limits import SMALL_TABLE_SIZE
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import clone_layer_with, emit_expand, emit_transpose
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import require_match

RULES = Rules("barracuda")


def _emit_broadcast(rewriter: LayerRewriter, x: SSAValue, shape: TypeShape) -> SSAValue:
    """Broadcast the float32 `x` to the static `shape`.

    If `x` is a constant, `shape` must have at most `SMALL_TABLE_SIZE` elements.
    """
    if get_ranked_shape(x) == shape:
        return x
    require_match(
        get_dtype(x) == "float32", f"the operand's element type is {get_dtype(x)}, not float32"
    )
    static_shape = tuple(filter(None, shape))
    require_match(
        static_shape == shape, f"the broadcast shape {shape} has a dynamic or empty dimension"
    )
    if (array := get_constant(x)) is None:
        return emit_expand(rewriter, x, shape)
    require_match(
        prod(static_shape) <= SMALL_TABLE_SIZE,
        f"the broadcast constant would have {prod(static_shape)} elements, "
        f"more than {SMALL_TABLE_SIZE}",
    )
    return rewriter.emit_constant(np.broadcast_to(array, static_shape).copy())


@RULES("matmul")
def swap_constant_lhs(layer: MatMulLayer, rewriter: LayerRewriter) -> Replacement:
    """Compute the transposed product, because the accelerator rejects a constant `layer.lhs`."""
    if get_constant(layer.lhs) is None or get_constant(layer.rhs) is not None:
        return None
    x = layer.rhs if layer.transpose_right else emit_transpose(rewriter, layer.rhs, {W: C, C: W})
    transposed_product = clone_layer_with(rewriter, layer, x, layer.lhs, transpose_right=True)
    return emit_transpose(rewriter, transposed_product, {W: C, C: W})


@RULES("matmul")
def expand_batch_axes(layer: MatMulLayer, rewriter: LayerRewriter) -> Replacement:
    """Expand the operands of `layer`, because the accelerator does not broadcast batch axes."""
    shape = get_static_shape(layer.result)
    if shape is None or get_ranked_shape(layer.lhs)[:W] == get_ranked_shape(layer.rhs)[:W]:
        return None
    operands = [
        _emit_broadcast(rewriter, x, shape[:W] + get_ranked_shape(x)[W:]) for x in layer.operands
    ]
    return clone_layer_with(rewriter, layer, *operands)
