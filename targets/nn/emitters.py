"""Encodes each legal layer as layer records. Barracuda lists spatial parameters width first."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda import reduction, spatial
from opt_tool.dialects.barracuda.constant import ConstantLayer
from opt_tool.dialects.barracuda.elementwise import CastLayer, ClipLayer, ScaleBiasLayer, UnaryLayer
from opt_tool.dialects.barracuda.indexing import GatherLayer
from opt_tool.dialects.barracuda.layer import ActivatedLayer, Layer, get_element_count
from opt_tool.dialects.barracuda.linear import DenseLayer, MatMulLayer
from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.dialects.barracuda.reshaping import (
    ExpandLayer,
    FillLikeLayer,
    ReshapeLayer,
    SizeLayer,
    TileLayer,
    TransposeLayer,
)
from opt_tool.dialects.barracuda.slicing import ConcatLayer, PadLayer, SliceLayer
from opt_tool.dialects.barracuda.slots import (
    ALL_SLOTS,
    C,
    D,
    H,
    N,
    R,
    S,
    T,
    W,
    get_non_unit_slots,
    make_slot_shape,
)
from opt_tool.dialects.core.tensors import Array, TypeShape, get_ranked_shape
from opt_tool.targets.nn import layer_types
from opt_tool.targets.nn.kernel_support import (
    get_resampling,
    get_slice_bounds,
    get_suppression_limits,
    is_4d,
)
from opt_tool.targets.nn.layer_types import LayerType
from opt_tool.targets.nn.network_builder import (
    NetworkBuilder,
    TensorBinding,
    encode_shape,
    require_constant,
)
from opt_tool.targets.nn.profile import INT32_MAX
from opt_tool.transforms.rewriting.builders import is_reshapable

type Emitter = Callable[[Any, NetworkBuilder], None]

EMITTERS: dict[str, Emitter] = {}


def _register_emitter(*layer_kinds: str) -> Callable[[Emitter], Emitter]:
    def add_emitter(emitter: Emitter) -> Emitter:
        EMITTERS.update(dict.fromkeys(layer_kinds, emitter))
        return emitter

    return add_emitter


def _emit_unary_record(
    layer: Layer, builder: NetworkBuilder, layer_type: int, **fields: Any
) -> None:
    """Emit a record that reads only the first operand, with the fused activation of `layer`."""
    if isinstance(layer, ActivatedLayer):
        fields["activation"] = layer_types.ACTIVATIONS[layer.activation]
    builder.define_value(
        layer.result, layer_type, builder.get_tensors(layer.operands[:1]), **fields
    )


def _get_elementwise_input(x: SSAValue, result: SSAValue, builder: NetworkBuilder) -> TensorBinding:
    """Bind `x` in its current shape if `result` is reshapable, else in the shape of `result`."""
    if is_reshapable(result):
        return builder.get_binding(x)
    return TensorBinding(builder.get_tensor(x), get_ranked_shape(result))


@_register_emitter("constant")
def _skip_constant(layer: ConstantLayer, builder: NetworkBuilder) -> None:
    """Emit nothing: each user stores the constant as a dataset, or loads it on first use."""


@_register_emitter("reshape", "cast")
def _emit_alias(layer: ReshapeLayer | CastLayer, builder: NetworkBuilder) -> None:
    builder.bindings[layer.result] = _get_elementwise_input(layer.input, layer.result, builder)


# Elementwise layers, reductions and normalization


@_register_emitter(*layer_types.PARAMETERLESS_TYPES)
def _emit_parameterless_layer(layer: Layer, builder: NetworkBuilder) -> None:
    layer_type = layer_types.PARAMETERLESS_TYPES[layer.kind]
    builder.define_value(layer.result, layer_type, builder.get_tensors(layer.operands))


@_register_emitter(*layer_types.ACTIVATIONS.keys() - {"none"})
def _emit_activation(layer: UnaryLayer | ClipLayer, builder: NetworkBuilder) -> None:
    alpha_and_beta = [layer.get_parameter(name, float) for name in layer.get_parameters()]
    if isinstance(layer, ClipLayer):  # in ONNX, default bounds are finite, and max overrides min
        float_max = float(np.finfo(np.float32).max)
        upper_bound = min(layer.max, float_max)
        alpha_and_beta = [min(max(layer.min, -float_max), upper_bound), upper_bound]
    tensor, shape = _get_elementwise_input(layer.input, layer.result, builder)
    fields = dict(
        zip(("alpha", "beta"), alpha_and_beta), activation=layer_types.ACTIVATIONS[layer.kind]
    )
    builder.define_value(layer.result, LayerType.ACTIVATION, [tensor], shape, **fields)


@_register_emitter(*layer_types.SOFTMAX_ACTIVATIONS)
def _emit_softmax(layer: reduction.UnaryAxisLayer, builder: NetworkBuilder) -> None:
    activation = layer_types.SOFTMAX_ACTIVATIONS[layer.kind]
    _emit_unary_record(layer, builder, LayerType.ACTIVATION, activation=activation, axis=layer.axis)


@_register_emitter(*layer_types.REDUCTION_TYPES)
def _emit_reduction(layer: reduction.ReduceLayer, builder: NetworkBuilder) -> None:
    _emit_unary_record(layer, builder, layer_types.REDUCTION_TYPES[layer.kind], axis=layer.axes[0])


@_register_emitter(*layer_types.AXIS_TYPES)
def _emit_axis_layer(layer: reduction.ArgLayer | ConcatLayer, builder: NetworkBuilder) -> None:
    inputs = builder.get_tensors(layer.operands)
    builder.define_value(layer.result, layer_types.AXIS_TYPES[layer.kind], inputs, axis=layer.axis)


def _get_channel_datasets(layer: ScaleBiasLayer | spatial.InstanceNormLayer) -> list[Array]:
    dataset_shape = encode_shape(make_slot_shape([get_ranked_shape(layer.input)[C]], (C,)))
    return [
        np.broadcast_to(require_constant(value), dataset_shape)
        for value in (layer.scale, layer.bias)
    ]


@_register_emitter("scale_bias")
def _emit_scale_bias(layer: ScaleBiasLayer, builder: NetworkBuilder) -> None:
    _emit_unary_record(layer, builder, LayerType.SCALE_BIAS, datasets=_get_channel_datasets(layer))


@_register_emitter("instance_norm")
def _emit_instance_norm(layer: spatial.InstanceNormLayer, builder: NetworkBuilder) -> None:
    datasets = _get_channel_datasets(layer)
    _emit_unary_record(
        layer, builder, LayerType.NORMALIZATION, datasets=datasets, beta=layer.epsilon
    )


@_register_emitter("lrn")
def _emit_lrn(layer: spatial.LrnLayer, builder: NetworkBuilder) -> None:
    fields = {"pool": [layer.size], "alpha": layer.alpha, "beta": layer.beta}
    bias = np.full(make_slot_shape([], ()), layer.bias, np.float32)
    _emit_unary_record(layer, builder, LayerType.LRN, datasets=[bias], **fields)


# Matrix products, convolutions, pooling and resizing

_KERNEL_PERMUTATION = (S, D, H, R, T, W, C, N)
_MATRIX_PERMUTATION = (S, R, C, T, D, H, W, N)


def _get_weight_datasets(
    layer: spatial.ConvolutionLayer | DenseLayer, permutation: Sequence[int] = _KERNEL_PERMUTATION
) -> list[Array]:
    """Return the weights of `layer` transposed by `permutation`, and its bias or zeros."""
    weights = require_constant(layer.weights)
    if layer.bias is None:
        bias = np.zeros(make_slot_shape([weights.shape[N]], (C,)), weights.dtype)
    else:
        bias = require_constant(layer.bias)
    return [weights.transpose(permutation), bias]


def _get_window_fields(layer: spatial.WindowLayer) -> dict[str, Sequence[int]]:
    pads, rank = layer.window.pads, layer.get_spatial_rank()
    return {"stride": layer.strides[::-1], "pad": pads[:rank][::-1] + pads[rank:][::-1]}


@_register_emitter("conv")
def _emit_conv(layer: spatial.ConvLayer, builder: NetworkBuilder) -> None:
    if layer.groups > 1:
        layer_type = LayerType.DEPTHWISE_CONV_2D
    else:
        layer_type = LayerType.CONV_3D if layer.get_spatial_rank() == 3 else LayerType.CONV_2D
    datasets = _get_weight_datasets(layer)
    _emit_unary_record(layer, builder, layer_type, datasets=datasets, **_get_window_fields(layer))


@_register_emitter("conv_transpose")
def _emit_conv_transpose(layer: spatial.ConvTransposeLayer, builder: NetworkBuilder) -> None:
    fields = _get_window_fields(layer) | {"pool": layer.output_padding[::-1] or (0, 0)}
    datasets = _get_weight_datasets(layer)
    _emit_unary_record(layer, builder, LayerType.CONV_2D_TRANS, datasets=datasets, **fields)


def _get_matrix_shape(value: SSAValue) -> TypeShape:
    shape = get_ranked_shape(value)
    return make_slot_shape([get_element_count(shape[:C]), shape[C]], (N, C))


def _get_batched_matrix_shape(value: SSAValue) -> TypeShape:
    shape = get_ranked_shape(value)
    return make_slot_shape([get_element_count(shape[:W]), *shape[W:]], (N, H, W))


@_register_emitter("dense")
def _emit_dense(layer: DenseLayer, builder: NetworkBuilder) -> None:
    """Emit Dense, or a 1x1 Conv2D if H or W exceeds 1, which avoids two Reshape layers."""
    if is_4d(layer.input) and get_ranked_shape(layer.input)[H:C] != (1, 1):
        fields = {"stride": (1, 1), "pad": (0, 0, 0, 0), "datasets": _get_weight_datasets(layer)}
        _emit_unary_record(layer, builder, LayerType.CONV_2D, **fields)
    else:
        builder.define_value(
            layer.result,
            LayerType.DENSE,
            [builder.get_tensor(layer.input, _get_matrix_shape(layer.input))],
            _get_matrix_shape(layer.result),
            activation=layer_types.ACTIVATIONS[layer.activation],
            datasets=_get_weight_datasets(layer, _MATRIX_PERMUTATION),
        )


@_register_emitter("matmul")
def _emit_matmul(layer: MatMulLayer, builder: NetworkBuilder) -> None:
    """Emit MatMul with the rows in N at rank 2, or in H at rank 4, which avoids transposes."""
    is_batched = get_non_unit_slots(get_ranked_shape(layer.rhs)[:W])
    get_view_shape, rank = (_get_batched_matrix_shape, 4) if is_batched else (_get_matrix_shape, 2)
    inputs = [builder.get_tensor(value, get_view_shape(value)) for value in layer.operands]
    result_shape = get_view_shape(layer.result)
    builder.define_value(layer.result, LayerType.MAT_MUL, inputs, result_shape, pool=(rank, rank))


@_register_emitter(*layer_types.POOL_TYPES)
def _emit_pool(layer: spatial.PoolLayer, builder: NetworkBuilder) -> None:
    layer_type = layer_types.POOL_TYPES[layer.kind]
    _emit_unary_record(
        layer, builder, layer_type, pool=layer.kernel[::-1], **_get_window_fields(layer)
    )


@_register_emitter("resize")
def _emit_resize(layer: spatial.ResizeLayer, builder: NetworkBuilder) -> None:
    resampling = get_resampling(layer)
    assert resampling is not None
    layer_type = LayerType.UPSAMPLE_2D if resampling.is_upsample else LayerType.RESAMPLE_2D
    mode_code = 1 if layer.mode == "linear" else -1
    _emit_unary_record(
        layer, builder, layer_type, pool=resampling.factors_or_sizes[::-1], axis=mode_code
    )


# Data movement


@_register_emitter("depth_to_space", "space_to_depth")
def _emit_block_layer(layer: spatial.BlockLayer, builder: NetworkBuilder) -> None:
    layer_type, block_shape = LayerType[layer.kind.upper()], (layer.block, layer.block)
    _emit_unary_record(layer, builder, layer_type, pool=block_shape, axis=int(layer.mode == "CRD"))


@_register_emitter("transpose")
def _emit_transpose(layer: TransposeLayer, builder: NetworkBuilder) -> None:
    _emit_unary_record(layer, builder, LayerType.TRANSPOSE, pool=layer.perm)


@_register_emitter("pad")
def _emit_pad(layer: PadLayer, builder: NetworkBuilder) -> None:
    """Emit a pad record that includes C, without which Barracuda allocates the wrong shape."""
    pads_by_slot = layer.get_padding_by_slot() or {}
    pad_field = [
        pads_by_slot.get(slot, (0, 0))[side_index] for side_index in (0, 1) for slot in (W, H, C)
    ]
    fill_value = 0 if layer.fill_value is None else float(require_constant(layer.fill_value).item())
    _emit_unary_record(
        layer, builder, layer_types.PAD_TYPES[layer.mode], pad=pad_field, beta=fill_value
    )


@_register_emitter("slice")
def _emit_slice(layer: SliceLayer, builder: NetworkBuilder) -> None:
    bounds_by_slot = get_slice_bounds(layer) or {}
    starts, ends, steps = zip(*(bounds_by_slot.get(slot, (0, INT32_MAX, 1)) for slot in ALL_SLOTS))
    _emit_unary_record(layer, builder, LayerType.STRIDED_SLICE, pad=starts, pool=ends, stride=steps)


@_register_emitter("tile")
def _emit_tile(layer: TileLayer, builder: NetworkBuilder) -> None:
    repeat_count_by_slot = dict(zip(layer.axes, layer.repeats))
    _emit_unary_record(
        layer,
        builder,
        LayerType.TILE,
        pool=[repeat_count_by_slot.get(slot, 1) for slot in ALL_SLOTS],
    )


@_register_emitter("expand")
def _emit_expand(layer: ExpandLayer, builder: NetworkBuilder) -> None:
    _emit_unary_record(layer, builder, LayerType.EXPAND, pool=get_ranked_shape(layer.result))


@_register_emitter("fill_like")
def _emit_fill_like(layer: FillLikeLayer, builder: NetworkBuilder) -> None:
    fill_value = float(require_constant(layer.fill_value).item())
    _emit_unary_record(layer, builder, LayerType.CONSTANT_OF_SHAPE, axis=1, alpha=fill_value)


@_register_emitter("size")
def _emit_size(layer: SizeLayer, builder: NetworkBuilder) -> None:
    _emit_unary_record(layer, builder, LayerType.SHAPE, axis=layer.axis)


@_register_emitter("gather")
def _emit_gather(layer: GatherLayer, builder: NetworkBuilder) -> None:
    inputs = [builder.get_tensor(layer.input), builder.get_binding(layer.indices).tensor]
    builder.define_value(layer.result, LayerType.GATHER, inputs, axis=layer.axis)


# Detection and sampling


@_register_emitter("non_max_suppression")
def _emit_non_max_suppression(layer: OperatorLayer, builder: NetworkBuilder) -> None:
    max_box_count, iou_threshold, score_threshold = get_suppression_limits(layer)
    builder.define_value(
        layer.result,
        LayerType.NON_MAX_SUPPRESSION,
        builder.get_tensors(map(layer.get_operand, ("boxes", "scores"))),
        pool=[min(max(max_box_count, 0), INT32_MAX)],
        axis=layer.get_parameter("center_point_box", int),
        alpha=iou_threshold,
        beta=score_threshold,
    )


def _encode_seed(layer: OperatorLayer) -> list[int]:
    return [int(layer.get_optional_parameter("seed", float) or 0) % INT32_MAX]


@_register_emitter("random_normal", "random_normal_like", "random_uniform", "random_uniform_like")
def _emit_random_layer(layer: OperatorLayer, builder: NetworkBuilder) -> None:
    """Emit a random layer. The axis order is ignored: the elements are identically distributed."""
    if "normal" in layer.kind:
        layer_type = LayerType.RANDOM_NORMAL
        scale, offset = layer.get_parameter("scale", float), layer.get_parameter("mean", float)
    else:
        layer_type, offset = LayerType.RANDOM_UNIFORM, layer.get_parameter("low", float)
        scale = layer.get_parameter("high", float) - offset
    fields: dict[str, Any] = {"alpha": scale, "beta": offset, "pad": _encode_seed(layer)}
    if layer.operands:
        tensor, shape = _get_elementwise_input(layer.get_operand("input"), layer.result, builder)
        builder.define_value(layer.result, layer_type, [tensor], shape, **fields)
    else:
        shape = get_ranked_shape(layer.result)
        builder.define_value(layer.result, layer_type, [], pool=shape, **fields)


@_register_emitter("multinomial")
def _emit_multinomial(layer: OperatorLayer, builder: NetworkBuilder) -> None:
    sample_size = layer.get_parameter("sample_size", int)
    _emit_unary_record(
        layer, builder, LayerType.MULTINOMIAL, pool=[sample_size], pad=_encode_seed(layer)
    )
