"""Replaces the kernels that are incorrect for infinities, NaN or numbers of large magnitude."""

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from opt_tool.dialects.barracuda.elementwise import (
    BinaryLayer,
    CastLayer,
    ClipLayer,
    ElementwiseLayer,
    UnaryLayer,
)
from opt_tool.dialects.barracuda.layer import ActivatedLayer, Layer
from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.dialects.barracuda.reduction import ReduceLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_dtype, is_float
from opt_tool.dialects.core.traits import DataMovement, has_trait
from opt_tool.targets.nn.kernel_support import has_score_threshold
from opt_tool.transforms.analysis.value_range import RangeAnalysis
from opt_tool.transforms.decomposition.elementwise import split_activation
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.driver import EVERY_OP, Replacement, Rules
from opt_tool.transforms.rewriting.expressions import Expression

_MIN_LEAKY_SLOPE = 1e-3
_NAN_CLAMPING_LAYER_KINDS = (
    *("relu", "relu6", "leaky_relu", "prelu", "hard_sigmoid"),
    *("clip", "min", "max", "sign"),
)


def create_rules(range_analysis: RangeAnalysis) -> Rules:
    rules, halved_values = Rules("barracuda"), set[SSAValue]()

    @rules("relu")
    def replace_relu(layer: UnaryLayer, rewriter: LayerRewriter) -> Replacement:
        """Emit max(x, 0). The CPU kernel (x + |x|) / 2 is NaN at -inf and can overflow."""
        x = Expression(rewriter, layer.input)
        return x.max(0).value if range_analysis.get_range(x.value).has_extreme else None

    @rules(EVERY_OP)
    def unfuse_relu(op: Operation, rewriter: LayerRewriter) -> Replacement:
        if not isinstance(op, ActivatedLayer) or op.activation != "relu":
            return None
        has_extreme = range_analysis.get_preactivation_range(op).has_extreme
        return split_activation(op, rewriter) if has_extreme else None

    @rules("relu6")
    def replace_relu6(layer: UnaryLayer, rewriter: LayerRewriter) -> Replacement:
        """Emit a clip. The CPU kernel (|x| - |x - 6| + 6) / 2 is inexact below 0, and 3 at ±1e9."""
        x = Expression(rewriter, layer.input)
        return (x.clip(min=0.0, max=6.0) if is_float(x.dtype) else x.max(0).min(6)).value

    @rules("leaky_relu")
    def replace_leaky_relu(layer: UnaryLayer, rewriter: LayerRewriter) -> Replacement:
        """Emit max(x, 0) + alpha * min(x, 0).

        The CPU kernel, a weighted sum of x and |x|, is NaN at -inf, and inexact if `alpha` is below
        `_MIN_LEAKY_SLOPE`.
        """
        x, alpha = Expression(rewriter, layer.input), layer.get_parameter("alpha", float)
        if not (0 < alpha < _MIN_LEAKY_SLOPE or range_analysis.get_range(x.value).has_extreme):
            return None
        return (x.max(0) + x.min(0) * alpha).value

    @rules("reduce_max", "reduce_min")
    def rescale_reduction(layer: ReduceLayer, rewriter: LayerRewriter) -> Replacement:
        """Reduce x / 2 and double the result.

        The kernel's initial value is finite, so it returns ±FLT_MAX for an infinite result.
        Doubling restores the infinity.
        """
        x = Expression(rewriter, layer.input)
        input_range = range_analysis.get_range(x.value)
        is_max = layer.kind == "reduce_max"
        has_infinity = (
            input_range.has_extreme_negative if is_max else input_range.has_extreme_positive
        )
        if not has_infinity or x.value in halved_values:
            return None
        halved_input = x * 0.5
        halved_values.add(halved_input.value)
        return (halved_input.emit_op(layer.kind, **layer.parameter_values) * 2).value

    @rules("non_max_suppression")
    def clamp_scores(layer: OperatorLayer, rewriter: LayerRewriter) -> Replacement:
        """Clamp the scores of `layer`: Barracuda's default threshold excludes a score of -inf."""
        boxes, scores, *threshold_operands = layer.operands
        if has_score_threshold(layer) or scores in halved_values:
            return None
        if not range_analysis.get_range(scores).has_extreme_negative:
            return None
        finite_scores = (
            (Expression(rewriter, scores) * 0.5).max(float(np.finfo(np.float32).min)).value
        )
        halved_values.add(finite_scores)
        return rewriter.emit_copy(layer, boxes, finite_scores, *threshold_operands).result

    @rules("pow")
    def invert_negative_power(layer: BinaryLayer, rewriter: LayerRewriter) -> Replacement:
        """Rewrite x ** y as 1 / x ** |y|: the GPU kernel has a sign error for odd, negative y."""
        base_value, exponent = (Expression(rewriter, operand) for operand in layer.operands)
        if not is_float(base_value.dtype) or any(
            range_analysis.get_range(x).low >= 0 for x in layer.operands
        ):
            return None
        if (exponent_array := get_constant(exponent.value)) is not None:
            if not np.any(np.fmod(exponent_array, 2) == -1):
                return None
            if exponent_array.max() < 0:
                return (1 / base_value.pow(exponent.wrap_operand(-exponent_array))).value
        power = base_value.pow(exponent.abs())
        return (1 / power).select_elements(exponent < 0, power).value

    return rules


def _find_nan_tested_layers(function: FuncOp) -> set[Layer]:
    """Return the layers of `function` whose result a NaN test reads, directly or indirectly.

    An indirect path consists of elementwise and data-movement ops.
    """
    tested_layers: set[Layer] = set()
    tested_values: set[SSAValue] = set()
    for op in reversed(function.body.block.ops):
        if not isinstance(op, Layer):
            continue
        if op.kind == "is_nan" or (op.kind == "equal" and len(set(op.operands)) == 1):
            tested_values.update(op.operands)
        elif op.result in tested_values and is_float(get_dtype(op.result)):
            tested_layers.add(op)
            if isinstance(op, ElementwiseLayer | ClipLayer | CastLayer) or has_trait(
                op, DataMovement
            ):
                tested_values.update(op.operands)
    return tested_layers


def propagate_nans(function: FuncOp) -> None:
    """Preserve NaN in each NaN-clamping layer of `function` whose result a NaN test reads."""
    tested_layers, rules = _find_nan_tested_layers(function), Rules("barracuda")

    @rules(*_NAN_CLAMPING_LAYER_KINDS)
    def restore_nan(layer: Layer, rewriter: LayerRewriter) -> Replacement:
        if layer not in tested_layers:
            return None
        result = Expression(rewriter, rewriter.emit_copy(layer, *layer.operands).result)
        for x in map(result.wrap_operand, layer.operands):
            if get_constant(x.value) is None:
                result = result.select_elements(x.equal(x), x)
        return result.value

    if tested_layers:
        LayerRewriter(function).run([rules])
