"""Fusing biases and activations into the preceding `barracuda` layer."""

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.layer import ActivatedLayer, Layer
from opt_tool.dialects.barracuda.linear import DenseLayer
from opt_tool.dialects.barracuda.slots import C, get_non_unit_slots
from opt_tool.dialects.barracuda.spatial import ConvolutionLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.op_table import ACTIVATIONS
from opt_tool.dialects.core.tensors import NUMPY_FLOAT_DTYPES, Array, get_dtype, get_ranked_shape
from opt_tool.transforms.rewriting.affine import get_max_stable_shift
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, get_defining_layer
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import get_single_user, require_match, require_value

BIAS_RULES, ACTIVATION_RULES = Rules("barracuda"), Rules("barracuda")

_MAX_VIEW_CHAIN_LENGTH = 3


def _match_layer_without_activation(
    value: SSAValue, *view_kinds: str
) -> tuple[ActivatedLayer | None, list[Layer]]:
    """Match a single-use layer without an activation, followed by layers of `view_kinds`."""
    views: list[Layer] = []
    while (
        len(views) <= _MAX_VIEW_CHAIN_LENGTH
        and get_single_user(value)
        and (layer := get_defining_layer(value, Layer))
    ):
        if layer.kind not in view_kinds:
            if isinstance(layer, ActivatedLayer) and layer.activation == "none":
                return layer, views
            break
        views.insert(0, layer)
        value = layer.operands[0]
    return None, views


def _emit_views(rewriter: LayerRewriter, value: SSAValue, views: list[Layer]) -> SSAValue:
    for view in views:
        value = rewriter.emit_copy(view, value, *view.operands[1:]).result
    return value


def _match_channel_constant(op: Layer) -> tuple[SSAValue, Array] | None:
    """Match a non-constant operand of `op`, and a float constant that varies only along C."""
    lhs, rhs = op.operands
    for x, constant_operand in [(lhs, rhs)] if op.kind == "sub" else [(lhs, rhs), (rhs, lhs)]:
        constant_array = get_constant(constant_operand)
        if constant_array is None or constant_array.dtype not in NUMPY_FLOAT_DTYPES:
            continue
        if set(get_non_unit_slots(constant_array.shape)) <= {C} and constant_array.size in (
            1,
            get_ranked_shape(x)[C],
        ):
            return x, -constant_array if op.kind == "sub" else constant_array
    return None


@BIAS_RULES("add", "sub")
def fuse_bias(op: Layer, rewriter: LayerRewriter) -> Replacement:
    """Add the constant operand of `op` to the bias of its producer.

    Requires a per-channel constant after a dense layer or convolution with a constant bias.
    """
    if (match := _match_channel_constant(op)) is None:
        return None
    x, added_constant = match
    layer, views = _match_layer_without_activation(x, "reshape")
    if not isinstance(layer, DenseLayer | ConvolutionLayer):
        return None
    channel_count = get_ranked_shape(layer.result)[C]
    bias = np.zeros(1, added_constant.dtype) if layer.bias is None else get_constant(layer.bias)
    bias = require_value(bias, "the layer's bias is not constant")
    channel_count = require_value(channel_count, "the channel count is dynamic")
    require_match(
        added_constant.size <= 1 or get_ranked_shape(x)[C] == channel_count,
        f"a reshape changes the channel count from {channel_count} to {get_ranked_shape(x)[C]}",
    )
    with np.errstate(all="ignore"):
        fused_bias = np.broadcast_to((bias + added_constant).ravel(), channel_count)
    require_match(np.isfinite(fused_bias).all(), "the fused bias is not finite")
    # If the weighted sum cancels a large `bias`, the rounding error of `fused_bias` dominates.
    require_match(
        not bias.any()
        or np.abs(fused_bias).max(initial=0) <= get_max_stable_shift(fused_bias.dtype),
        "the fused bias exceeds the maximum stable shift, and could cause cancellation",
    )
    fused_result = rewriter.emit_copy(
        layer, layer.input, layer.weights, rewriter.emit_constant(fused_bias.copy())
    ).result
    return _emit_views(rewriter, fused_result, views)


@BIAS_RULES("add", "sub")
def fuse_scale_bias(op: Layer, rewriter: LayerRewriter) -> Replacement:
    """Merge `op` and the preceding mul into a `scale_bias` layer.

    Requires a single-use mul, and per-channel constants.
    """
    if (bias_match := _match_channel_constant(op)) is None or not get_single_user(bias_match[0]):
        return None
    mul_layer = get_defining_layer(bias_match[0], Layer)
    if (
        mul_layer is None
        or mul_layer.kind != "mul"
        or (scale_match := _match_channel_constant(mul_layer)) is None
    ):
        return None
    constants = [
        rewriter.emit_constant(array, get_dtype(op.result))
        for _, array in (scale_match, bias_match)
    ]
    return rewriter.emit("scale_bias", scale_match[0], *constants)


def _has_default_parameters(op: Layer) -> bool:
    return all(
        isinstance(value, float)
        and np.float32(value) == np.float32(op.get_parameters()[name].default)
        for name, value in op.parameter_values.items()
    )


@ACTIVATION_RULES(*(activation.name for activation in ACTIVATIONS))
def fuse_activation(op: Layer, rewriter: LayerRewriter) -> Replacement:
    """Make `op` the activation of its producer.

    Requires default parameters, and a single-use layer without an activation.
    """
    layer, views = _match_layer_without_activation(op.operands[0], "reshape", "transpose")
    if layer is None:
        return None
    require_match(
        _has_default_parameters(op),
        f"{op.kind} has the non-default parameters {op.parameter_values}",
    )
    fused_result = rewriter.emit_copy(layer, *layer.operands, activation=op.kind).result
    return _emit_views(rewriter, fused_result, views)
