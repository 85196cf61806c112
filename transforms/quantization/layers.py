"""Queries for the supported precisions and the weight operands of layers."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from opt_tool.dialects.barracuda.indexing import GatherLayer
from opt_tool.dialects.barracuda.layer import ActivatedLayer, Layer
from opt_tool.dialects.barracuda.linear import DenseLayer, MatMulLayer
from opt_tool.dialects.barracuda.reshaping import ReshapeLayer
from opt_tool.dialects.barracuda.slicing import PadLayer
from opt_tool.dialects.barracuda.slots import C, N, get_non_unit_slots
from opt_tool.dialects.barracuda.spatial import ConvLayer, ConvolutionLayer
from opt_tool.dialects.core.constants.attribute import get_constant, get_fingerprint
from opt_tool.dialects.core.op_table import ACTIVATIONS
from opt_tool.dialects.core.tensors import (
    Array,
    get_ranked_shape,
    get_tensor_spec,
    require_static_shape,
)
from opt_tool.dialects.core.traits import HasWeights, has_trait
from opt_tool.transforms.quantization.parameters import (
    INT4_BLOCK_SIZE,
    ActivationParameters,
    WeightFormat,
    is_in_int4_range,
)
from opt_tool.transforms.rewriting.barracuda import get_defining_layer


class Precision(StrEnum):
    FLOAT = "float"
    WEIGHT_ONLY = "weight-only"
    """int8 weights, and float arithmetic."""
    DYNAMIC = "dynamic"
    """int8 weights. The runtime quantizes the input, with a range computed at run time."""
    STATIC = "static"
    """int8 weights, operands and result, with calibrated ranges."""
    INT4 = "int4"
    """Like `DYNAMIC`, with int4 weights that have a scale for each block of columns."""
    INT4_PER_ROW = "int4-per-row"
    """Like `INT4`, with one scale for each row: smaller and faster, but less accurate."""

    @property
    def weight_format(self) -> WeightFormat:
        return _WEIGHT_FORMATS_BY_PRECISION.get(self, WeightFormat.INT8)


_WEIGHT_FORMATS_BY_PRECISION = {
    Precision.FLOAT: WeightFormat.FLOAT32,
    Precision.INT4: WeightFormat.INT4_BLOCKWISE,
    Precision.INT4_PER_ROW: WeightFormat.INT4_PER_ROW,
}

DYNAMIC_RANGE_PRECISIONS = (Precision.DYNAMIC, Precision.INT4, Precision.INT4_PER_ROW)
"""The precisions whose kernels quantize the input at run time."""

FUSED_ACTIVATIONS = ("relu", "relu6")
"""The activations that an integer kernel applies by clamping its result."""

SCALE_PRESERVING_KINDS = frozenset(
    (
        *("reshape", "transpose", "slice", "gather", "pad", "depth_to_space", "space_to_depth"),
        *("max_pool", "avg_pool", "resize", "tile", "expand"),
        *("global_max_pool", "reduce_max", "reduce_min"),
    )
)
"""The layer kinds whose result has the scale and zero point of the input."""

SHARED_SCALE_KINDS = ("concat", "max", "min")
"""The layer kinds whose operands are rounded with the scale and zero point of the result."""

FIXED_RESULT_PARAMETERS = {
    "sigmoid": ActivationParameters(1 / 256, -128),
    "softmax": ActivationParameters(1 / 256, -128),
    "tanh": ActivationParameters(1 / 128, 0),
}
"""The parameters that integer kernels require for their result."""

_STATIC_KINDS = {
    *SCALE_PRESERVING_KINDS,
    *SHARED_SCALE_KINDS,
    *(definition.name for definition in ACTIVATIONS),
    *("conv", "conv_transpose", "dense", "matmul", "add", "sub", "mul"),
    *("global_avg_pool", "reduce_mean", "reduce_sum", "softmax", "clip", "reciprocal"),
}
"""The layer kinds that can be static. An activation without an int8 kernel is a table lookup."""
_MIN_TABLE_ROW_SIZE = 16
"""A `gather` table with fewer elements per row usually contains coordinates, not embeddings."""


def is_float32(value: SSAValue) -> bool:
    spec = get_tensor_spec(value.type)
    return spec is not None and spec.dtype == "float32"


def get_weight_index(layer: Layer) -> int:
    """Return the index of the weights among the operands of `layer`."""
    return 0 if isinstance(layer, GatherLayer) else 1


def get_weight_constant(op: Operation) -> SSAValue | None:
    """Return the float32 weights or embedding table of `op`, if that operand is a constant."""
    if not isinstance(op, Layer) or not (has_trait(op, HasWeights) or _is_embedding_lookup(op)):
        return None
    value = op.operands[get_weight_index(op)]
    if isinstance(op, MatMulLayer) and (reshape := get_defining_layer(value, ReshapeLayer)):
        value = reshape.input
    array = get_constant(value)
    return value if array is not None and array.size and array.dtype == "float32" else None


def _is_embedding_lookup(layer: Layer) -> bool:
    if not isinstance(layer, GatherLayer) or (embedding_table := get_constant(layer.input)) is None:
        return False
    is_axis_outermost = get_non_unit_slots(embedding_table.shape)[:1] == (layer.axis,)
    return (
        is_axis_outermost
        and embedding_table.size >= embedding_table.shape[layer.axis] * _MIN_TABLE_ROW_SIZE
    )


def get_bias(layer: Layer) -> SSAValue | None:
    return layer.bias if isinstance(layer, DenseLayer | ConvolutionLayer) else None


def get_row_slot(layer: Layer) -> int | None:
    """Return the slot along which the weight scale of `layer` varies, or None for one scale."""
    if isinstance(layer, GatherLayer):
        return layer.axis
    return None if isinstance(layer, MatMulLayer) else N


def get_weight_row_count(layer: Layer) -> int:
    """Return the number of int8 weight scales that `layer` supports."""
    row_slot, weights = get_row_slot(layer), layer.operands[get_weight_index(layer)]
    return 1 if row_slot is None else require_static_shape(weights)[row_slot]


@dataclass(frozen=True, eq=False)
class WeightGroup:
    """The layers that share one tensor of weights, which is quantized once."""

    layers: tuple[Layer, ...]
    matrix: Array
    """The weights, with one row for each scale."""


def find_weight_groups(function: FuncOp) -> dict[Layer, WeightGroup]:
    """Return the group of each layer in `function` that has finite float32 weights."""
    users_by_fingerprint: dict[Hashable, list[tuple[Layer, Array]]] = defaultdict(list)
    for op in function.walk():
        if isinstance(op, Layer) and (array := get_constant(get_weight_constant(op))) is not None:
            users_by_fingerprint[get_fingerprint(array.squeeze())].append((op, array))
    weight_groups_by_layer = {}
    for tied_users in users_by_fingerprint.values():
        row_counts = {get_weight_row_count(layer) for layer, _ in tied_users}
        matrix = tied_users[0][1].reshape(row_counts.pop() if len(row_counts) == 1 else 1, -1)
        if np.isfinite(matrix).all():
            weight_group = WeightGroup(tuple(layer for layer, _ in tied_users), matrix)
            weight_groups_by_layer.update(dict.fromkeys(weight_group.layers, weight_group))
    return weight_groups_by_layer


def is_pointwise_conv(layer: Layer) -> bool:
    """Return whether `layer` is a convolution that equals a dense layer."""
    if not isinstance(layer, ConvLayer) or layer.groups != 1:
        return False
    return all(map(layer.window.is_identity, range(layer.get_spatial_rank())))


def supports_dynamic_range(layer: Layer) -> bool:
    if isinstance(layer, ConvLayer):
        return layer.groups == 1 and layer.get_spatial_rank() <= 2
    return isinstance(layer, DenseLayer | MatMulLayer)


def supports_int4(weight_group: WeightGroup) -> bool:
    """Return whether slot C has all columns of `weight_group.matrix`, in whole int4 blocks.

    The scales must also be within the range of float16.
    """
    column_count = weight_group.matrix.shape[1]
    if column_count % INT4_BLOCK_SIZE or not is_in_int4_range(weight_group.matrix):
        return False
    return all(
        (isinstance(layer, DenseLayer | GatherLayer) or is_pointwise_conv(layer))
        and get_ranked_shape(layer.operands[get_weight_index(layer)])[C] == column_count
        for layer in weight_group.layers
    )


def supports_static_int8(op: Operation) -> bool:
    if not isinstance(op, Layer) or op.kind not in _STATIC_KINDS or not is_float32(op.result):
        return False
    if isinstance(op, ActivatedLayer) and op.activation not in ("none", *FUSED_ACTIVATIONS):
        return False
    if isinstance(op, DenseLayer | ConvolutionLayer):
        bias = np.zeros(1) if op.bias is None else get_constant(op.bias)
        has_finite_bias = bias is not None and bool(np.isfinite(bias).all())
        return has_finite_bias and get_weight_constant(op) is not None
    return not isinstance(op, PadLayer) or len(op.tensor_operands) == 1


def get_activation_operands(layer: Layer) -> list[SSAValue]:
    """Return the float32 operands of `layer` that are computed at run time."""
    operands = layer.operands[:1] if get_weight_constant(layer) else layer.operands
    return [value for value in operands if is_float32(value) and get_constant(value) is None]


def get_clamping_user(layer: Layer) -> Layer | None:
    """Return the relu or relu6 user that an integer kernel of `layer` fuses, if any."""
    user = layer.result.get_user_of_unique_use()
    if layer.kind not in ("add", "sub", "mul") or not isinstance(user, Layer):
        return None
    return user if user.kind in FUSED_ACTIVATIONS and user.parent is layer.parent else None
