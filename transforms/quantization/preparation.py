"""Exact rewrites of layers into forms that have integer kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.layer import ActivatedLayer, Layer
from opt_tool.dialects.barracuda.linear import MatMulLayer
from opt_tool.dialects.barracuda.slots import C, H, N, W, get_non_unit_slots, make_slot_shape
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import Array, get_ranked_shape
from opt_tool.transforms.analysis.quantization import INTEGER_ONLY_ATTRIBUTE
from opt_tool.transforms.decomposition.registry import is_always_applicable, select_decompositions
from opt_tool.transforms.quantization.layers import FUSED_ACTIVATIONS, is_float32
from opt_tool.transforms.rewriting.barracuda import (
    LayerRewriter,
    LayerRulePass,
    get_defining_layer,
)
from opt_tool.transforms.rewriting.builders import emit_activation, emit_transpose
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.expressions import Expression

_DENSE_RULES, _STATIC_RULES, _INTEGER_RULES = (Rules("barracuda") for _ in range(3))
_NORM_RULES = select_decompositions(
    dict.fromkeys(("layer_norm", "instance_norm", "group_norm"), is_always_applicable)
)


@dataclass(frozen=True)
class PrepareQuantization(LayerRulePass):
    """Rewrite layers into equivalent layers that can be quantized."""

    name = "prepare-quantization"

    static: bool = False
    """Separate the activations that integer kernels cannot fuse."""
    integer_only: bool = False
    """Also decompose the layers without an integer kernel, and disable float operators."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        super().apply(ctx, op)
        if self.integer_only:
            op.attributes[INTEGER_ONLY_ATTRIBUTE] = UnitAttr()

    def rules(self) -> Sequence[Rules]:
        if self.integer_only:
            return [_DENSE_RULES, _STATIC_RULES, _INTEGER_RULES, _NORM_RULES]
        return [_DENSE_RULES, _STATIC_RULES] if self.static else [_DENSE_RULES]


def _match_projection(layer: MatMulLayer) -> Array | None:
    """Return the weights of `layer` as [head, column, feature], if all heads share the input."""
    rhs_array = get_constant(layer.rhs)
    if rhs_array is None or rhs_array.dtype != "float32" or not rhs_array.size:
        return None
    if not set(get_non_unit_slots(rhs_array.shape)) <= {H, W, C}:
        return None
    if rhs_array.shape[H] > 1 and get_ranked_shape(layer.lhs)[H] != 1:
        return None
    if not all(isinstance(use.operation, MatMulLayer) for use in layer.rhs.uses):
        return None  # a transposed copy would duplicate the shared weights
    weights = rhs_array.reshape(rhs_array.shape[H:])
    if layer.transpose_right:
        return weights
    return weights.swapaxes(1, 2) if layer.rhs.has_one_use() else None


def _match_projection_bias(layer: MatMulLayer) -> Array | None:
    """Return the constant that the only user of `layer` adds, if it is equal for all rows."""
    user = layer.result.get_user_of_unique_use()
    if not isinstance(user, Layer) or user.kind != "add" or user.result.type != layer.result.type:
        return None
    bias = get_constant(next(value for value in user.operands if value is not layer.result))
    weight_shape = get_ranked_shape(layer.rhs)
    if bias is None or not set(get_non_unit_slots(bias.shape)) <= {H, C}:
        return None
    return bias if bias.shape[H] in (1, weight_shape[H]) else None


def _emit_projection(
    layer: MatMulLayer, weights: Array, bias: Array | None, rewriter: LayerRewriter
) -> SSAValue:
    head_count, column_count, feature_count = weights.shape
    constant_arrays = [weights.reshape(make_slot_shape([-1, feature_count], (N, C)))]
    if bias is not None:
        head_biases = bias.reshape(bias.shape[H], -1)
        constant_arrays.append(np.broadcast_to(head_biases, (head_count, column_count)).flatten())
    dense_result = rewriter.emit("dense", layer.lhs, *map(rewriter.emit_constant, constant_arrays))
    if head_count == 1:
        return dense_result
    result_shape = get_ranked_shape(dense_result)
    dynamic_slots = [slot for slot, size in enumerate(result_shape) if size is None]
    dynamic_sizes = [rewriter.emit("size", dense_result, axis=slot) for slot in dynamic_slots]
    per_head_result = rewriter.emit_reshape(
        dense_result,
        (*result_shape[:H], result_shape[W], head_count, column_count),
        *(dynamic_sizes if dynamic_sizes[1:] else ()),
    )
    return emit_transpose(rewriter, per_head_result, {H: W, W: H})


@_DENSE_RULES("matmul")
def convert_projection_to_dense(layer: MatMulLayer, rewriter: LayerRewriter) -> Replacement:
    """Convert `layer`, if its weights are constant, to `dense`, which has a scale per column."""
    if (weights := _match_projection(layer)) is None or _match_projection_bias(layer) is not None:
        return None
    return _emit_projection(layer, weights, None, rewriter)


@_DENSE_RULES("add")
def convert_biased_projection_to_dense(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    for operand in layer.operands:
        if matmul := get_defining_layer(operand, MatMulLayer):
            weights, bias = _match_projection(matmul), _match_projection_bias(matmul)
            if weights is not None and bias is not None:
                return _emit_projection(matmul, weights, bias, rewriter)
    return None


@_STATIC_RULES("conv", "conv_transpose", "dense")
def separate_activation(layer: ActivatedLayer, rewriter: LayerRewriter) -> Replacement:
    if layer.activation in ("none", *FUSED_ACTIVATIONS) or not is_float32(layer.result):
        return None
    linear_layer = rewriter.emit_copy(layer, *layer.operands, activation="none")
    return emit_activation(rewriter, layer, linear_layer.result)


@_STATIC_RULES("swish")
def expand_swish(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    if layer.parameter_values or not is_float32(layer.result):
        return None
    x = Expression(rewriter, layer.input)
    return (x * x.sigmoid()).value


@_STATIC_RULES("scale_bias")
def expand_scale_bias(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    x, scale, bias = layer.operands
    return (Expression(rewriter, x) * scale + bias).value if is_float32(x) else None


@_INTEGER_RULES("hard_sigmoid")
def expand_hard_sigmoid(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    alpha, beta = (float(getattr(layer, name)) for name in ("alpha", "beta"))
    x = Expression(rewriter, layer.input)
    return ((x * (6 * alpha) + 6 * beta).emit_op("relu6") * (1 / 6)).value


@_INTEGER_RULES("div")
def convert_division_to_product(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    x, divisor = (Expression(rewriter, operand) for operand in layer.operands)
    if not is_float32(layer.result):
        return None
    divisor_array = get_constant(divisor.value)
    return (
        x
        * (
            1 / divisor_array
            if divisor_array is not None and divisor_array.all()
            else divisor.emit_op("reciprocal")
        )
    ).value


@_INTEGER_RULES("prelu")
def expand_prelu(layer: Layer, rewriter: LayerRewriter) -> Replacement:
    x, slope = Expression(rewriter, layer.input), layer.operands[1]
    positive_part = x.emit_op("relu")
    return (positive_part + (x - positive_part) * slope).value
