"""Folding the scale and bias of a layer norm or an RMS norm into the weights of its users."""

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from opt_tool.dialects.barracuda.linear import DenseLayer
from opt_tool.dialects.barracuda.reduction import LayerNormLayer, RmsNormLayer
from opt_tool.dialects.barracuda.slots import C, N, get_non_unit_slots
from opt_tool.dialects.barracuda.spatial import ConvLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import Array
from opt_tool.targets.litert.size_estimates import estimate_shape
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.driver import Replacement, Rules

_MAX_OUTPUT_CHANNEL_COUNT = 1024
"""The maximum sum of the output channel counts of a norm's users.

Above this limit, folding saves under 2% of the users' latency, and still copies their weights.
"""


def _get_unshared_array(value: SSAValue) -> Array | None:
    """Return the array of `value` if it is a float32 constant with one use."""
    array = get_constant(value)
    return array if array is not None and array.dtype == "float32" and value.has_one_use() else None


def _is_unpadded_linear_layer(op: Operation) -> bool:
    if isinstance(op, ConvLayer):
        return op.groups == 1 and not any(op.pads) and op.auto_pad == "NOTSET"
    return isinstance(op, DenseLayer)


def _compute_folded_operands(user: Operation, scale: Array, shift: Array) -> list[Array] | None:
    """Return the weights and the bias of `user` for an input without `scale` and `shift`.

    Return None if a folded array is not finite, or if the file would need an additional array.
    """
    operand_arrays = [_get_unshared_array(value) for value in user.operands[1:]]
    weights, bias = operand_arrays[0], operand_arrays[-1]
    if weights is None or bias is None or (len(operand_arrays) == 1 and shift.any()):
        return None
    with np.errstate(all="ignore"):
        folded_arrays = [weights * scale]
        if len(operand_arrays) > 1:
            shift_products = (weights * shift).reshape(weights.shape[N], -1)
            folded_arrays.append(bias + shift_products.sum(axis=1))
    return folded_arrays if all(np.isfinite(array).all() for array in folded_arrays) else None


def fold_norms_into_users(function: FuncOp) -> int:
    """Fold the norms in `function` whose users are all linear layers without padding.

    Return the size of the removed constants in bytes.
    """
    rules, operands_by_user = Rules("barracuda"), dict[Operation, list[Array]]()
    freed_bytes = 0

    @rules("layer_norm", "rms_norm")
    def remove_scale_and_bias(
        layer: LayerNormLayer | RmsNormLayer, rewriter: LayerRewriter
    ) -> Replacement:
        nonlocal freed_bytes
        uses = list(layer.result.uses)
        users = [use.operation for use in uses]
        if layer.activation != "none" or any(use.index for use in uses):
            return None
        if not all(map(_is_unpadded_linear_layer, users)):
            return None
        if sum(estimate_shape(user.results[0])[C] for user in users) > _MAX_OUTPUT_CHANNEL_COUNT:
            return None
        channel_vectors = [
            array
            for array in map(get_constant, layer.operands[1:])
            if array is not None and get_non_unit_slots(array.shape) == (C,)
        ]
        if len(channel_vectors) != len(layer.operands) - 1:
            return None
        scale, shift, *_ = *channel_vectors, np.zeros(1, np.float32)
        folded_operands_by_user = {
            user: folded_arrays
            for user in users
            if (folded_arrays := _compute_folded_operands(user, scale, shift)) is not None
        }
        if len(folded_operands_by_user) != len(users):
            return None
        operands_by_user.update(folded_operands_by_user)
        freed_bytes += sum(
            vector.nbytes
            for vector, value in zip(channel_vectors, layer.operands[1:])
            if value.has_one_use()
        )
        return rewriter.emit_copy(layer, layer.input, rewriter.emit_constant(1, np.float32)).result

    @rules("conv", "dense")
    def replace_weights(layer: ConvLayer | DenseLayer, rewriter: LayerRewriter) -> Replacement:
        if (folded_arrays := operands_by_user.pop(layer, None)) is None:
            return None
        return rewriter.emit_copy(
            layer, layer.input, *map(rewriter.emit_constant, folded_arrays)
        ).result

    if any(isinstance(op, LayerNormLayer | RmsNormLayer) for op in function.walk()):
        LayerRewriter(function).run([rules])
    return freed_bytes
