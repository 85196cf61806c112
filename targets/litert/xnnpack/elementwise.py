"""Rewriting elementwise layers into forms that XNNPACK supports or runs with longer inner loops."""

import math
from itertools import batched

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import BinaryLayer, DequantizeLayer, WhereLayer
from opt_tool.dialects.barracuda.layer import Layer, get_element_count
from opt_tool.dialects.barracuda.reduction import SoftmaxLayer
from opt_tool.dialects.barracuda.reshaping import ExpandLayer
from opt_tool.dialects.barracuda.slicing import ConcatLayer
from opt_tool.dialects.barracuda.slots import C, W, get_non_unit_slots
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_dtype, get_ranked_shape, get_static_shape
from opt_tool.targets.litert.size_estimates import estimate_shape
from opt_tool.targets.litert.xnnpack.conv2d import emit_concat
from opt_tool.transforms.decomposition.reductions import decompose_softmax
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, get_defining_layer
from opt_tool.transforms.rewriting.builders import clone_layer_with
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.expressions import Expression

RULES = Rules("barracuda")
LEGALIZED_RULES = Rules("barracuda")
"""Rules that also apply to the layers that legalization emits."""

_MAX_SHORT_ROW_SIZE = 15
_MAX_SHORT_SOFTMAX_SIZE = 24
_MIN_ROW_COUNT = 1024
_MAX_CONSTANT_ELEMENT_COUNT = 8192
_MAX_CONCAT_INPUT_COUNT = 5
_MAX_CONCAT_ROW_SIZE = 4


def _has_many_short_rows(value: SSAValue, max_row_size: int) -> bool:
    shape = estimate_shape(value)
    is_short = 1 < shape[C] <= max_row_size
    return get_dtype(value) == "float32" and is_short and math.prod(shape[:C]) >= _MIN_ROW_COUNT


@RULES("add", "sub", "mul", "div", "scale_bias")
def broadcast_constant_over_row(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    """Broadcast a constant that varies along W or C to both slots.

    XNNPACK calls its kernel once per contiguous range, so longer ranges are faster.
    """
    if not _has_many_short_rows(layer.result, _MAX_SHORT_ROW_SIZE):
        return None
    result_shape = get_ranked_shape(layer.result)
    width, channel_count = estimate_shape(layer.result)[W:]
    if (
        width == 1
        or width * channel_count > _MAX_CONSTANT_ELEMENT_COUNT
        or get_element_count(result_shape[:W]) == 1
    ):
        return None
    operands = list(layer.operands)
    for index, array in enumerate(map(get_constant, operands)):
        if array is not None and get_non_unit_slots(array.shape) in ((W,), (C,)):
            operands[index] = rewriter.emit_constant(
                np.broadcast_to(array, (*[1] * W, width, channel_count))
            )
    return (
        None if operands == list(layer.operands) else clone_layer_with(rewriter, layer, *operands)
    )


@RULES("softmax")
def decompose_short_softmax(layer: SoftmaxLayer, rewriter: LayerRewriter) -> Replacement:
    """Decompose a softmax over at most `_MAX_SHORT_SOFTMAX_SIZE` channels.

    SOFTMAX's overhead per row then exceeds the cost of five other operators.
    """
    is_short = layer.axis == C and _has_many_short_rows(layer.result, _MAX_SHORT_SOFTMAX_SIZE)
    return decompose_softmax(layer, rewriter) if is_short else None


@RULES("where")
def swap_where_branches(layer: WhereLayer, rewriter: LayerRewriter) -> Replacement:
    predicate = get_defining_layer(layer.condition, Layer)
    if predicate is None or predicate.kind not in ("not", "is_nan"):
        return None
    x = Expression(rewriter, predicate.input)
    return (
        (x if predicate.kind == "not" else x.equal(x))
        .where(layer.false_value, layer.true_value)
        .value
    )


@RULES("prelu")
def convert_prelu_to_leaky_relu(layer: BinaryLayer, rewriter: LayerRewriter) -> Replacement:
    x, slope = layer.lhs, get_constant(layer.rhs)
    if slope is None or slope.size != 1 or slope.dtype != "float32":
        return None
    return rewriter.emit("leaky_relu", x, alpha=slope.item())


def _get_repeat_counts(layer: ExpandLayer) -> list[int] | None:
    """Return the repeat count in each slot. Requires different, static, non-empty shapes."""
    input_shape, result_shape = map(get_static_shape, (layer.input, layer.result))
    if (
        input_shape is None
        or result_shape is None
        or input_shape == result_shape
        or 0 in result_shape
    ):
        return None
    return [size // input_size for input_size, size in zip(input_shape, result_shape)]


@RULES("expand")
def convert_expand_to_mul(layer: ExpandLayer, rewriter: LayerRewriter) -> Replacement:
    """Multiply by a constant of ones, because XNNPACK runs MUL but not TILE."""
    x, repeat_counts = layer.input, _get_repeat_counts(layer)
    if (
        repeat_counts is None
        or get_dtype(x) != "float32"
        or math.prod(repeat_counts) > _MAX_CONSTANT_ELEMENT_COUNT
    ):
        return None
    return (Expression(rewriter, x) * np.ones(repeat_counts)).value


@RULES("concat")
def split_short_concat(layer: ConcatLayer, rewriter: LayerRewriter) -> Replacement:
    """Split `layer` into concats of at most `_MAX_CONCAT_INPUT_COUNT` inputs, which XNNPACK runs.

    The split is faster than the built-in kernel if each input has at most
    `_MAX_CONCAT_ROW_SIZE` channels.
    """
    if (
        layer.axis != C
        or not _MAX_CONCAT_INPUT_COUNT < len(layer.inputs) <= _MAX_CONCAT_INPUT_COUNT**2
    ):
        return None
    input_shapes = [get_ranked_shape(value) for value in layer.inputs]
    if not all(0 < (shape[C] or 0) <= _MAX_CONCAT_ROW_SIZE for shape in input_shapes):
        return None
    if not _has_many_short_rows(layer.result, len(input_shapes) * _MAX_CONCAT_ROW_SIZE):
        return None
    if any(get_defining_layer(value, DequantizeLayer) for value in layer.inputs):
        return None  # an int8 concat requires quantization parameters for its result
    input_groups = batched(layer.inputs, _MAX_CONCAT_INPUT_COUNT, strict=False)
    return emit_concat(
        rewriter, [emit_concat(rewriter, list(inputs), C) for inputs in input_groups], C
    )


@LEGALIZED_RULES("min", "max")
def expand_integer_zero(layer: BinaryLayer, rewriter: LayerRewriter) -> Replacement:
    """Replace an int32 scalar 0 in `layer.rhs` with `lhs - lhs`, which has the shape of `lhs`.

    XNNPACK does not run `layer`, and the built-in kernel is 50 times slower if it broadcasts.
    """
    x, clamp_bound = layer.lhs, get_constant(layer.rhs)
    if (
        clamp_bound is None
        or clamp_bound.dtype != "int32"
        or clamp_bound.size != 1
        or clamp_bound.item() != 0
    ):
        return None
    if math.prod(estimate_shape(x)) < _MIN_ROW_COUNT:
        return None
    return clone_layer_with(rewriter, layer, x, rewriter.emit("sub", x, x))
