"""Raising of the layers on feature maps to channels-first operators."""

from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.reshaping import TransposeLayer
from opt_tool.dialects.barracuda.slots import C, H, N, Slots, W, get_slot_sizes
from opt_tool.dialects.barracuda.spatial import (
    BlockLayer,
    ConvolutionLayer,
    ConvTransposeLayer,
    GroupNormLayer,
    LrnLayer,
    PoolLayer,
    ResizeLayer,
    SpaceToDepthLayer,
    SpatialLayer,
    SpatialNormLayer,
)
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import get_dtype, require_static_dim, require_static_shape
from opt_tool.transforms.raising.context import RaisingContext, make_array_view, register_raising
from opt_tool.transforms.raising.layers.quantization import emit_weights_view


def _get_channels_first_slots(layer: SpatialLayer) -> Slots:
    return (N, C, *layer.spatial_slots)


def _get_onnx_attributes(layer: SpatialLayer, **onnx_name_by_parameter: str) -> dict[str, Any]:
    parameters = {
        name: value for name, value in layer.parameter_values.items() if name != "activation"
    }
    return {onnx_name_by_parameter.get(name, name): value for name, value in parameters.items()}


def _emit_spatial_op(
    layer: SpatialLayer,
    op_type: str,
    extra_operands: list[SSAValue | None],
    context: RaisingContext,
    **attributes: Any,
) -> None:
    x = context.get_view(layer.input, _get_channels_first_slots(layer))
    context.emit_result_op(
        layer, op_type, [x, *extra_operands], _get_channels_first_slots(layer), **attributes
    )


@register_raising(ConvolutionLayer)
def raise_conv(layer: ConvolutionLayer, context: RaisingContext) -> None:
    if isinstance(layer, ConvTransposeLayer):
        op_type, weights = "ConvTranspose", _emit_conv_transpose_weights(layer, context)
    else:
        op_type, weights = (
            "Conv",
            emit_weights_view(layer, _get_channels_first_slots(layer), context),
        )
    bias_operands = [] if layer.bias is None else [context.get_view(layer.bias, (C,))]
    attributes = _get_onnx_attributes(layer, groups="group")
    attributes.pop("quantize_input", None)
    _emit_spatial_op(
        layer,
        op_type,
        [weights, *bias_operands],
        context,
        kernel_shape=layer.get_kernel_shape(),
        **attributes,
    )


def _emit_conv_transpose_weights(layer: ConvTransposeLayer, context: RaisingContext) -> SSAValue:
    """Emit the weights of `layer` in ONNX order: input channels, then output channels per group."""
    weights, group_count, kernel_shape = layer.weights, layer.groups, layer.get_kernel_shape()
    weight_shape = require_static_shape(weights)
    if group_count == 1:
        return context.get_view(weights, (C, N, *layer.spatial_slots))
    output_channel_count, input_channel_count = weight_shape[N] // group_count, weight_shape[C]
    if output_channel_count == input_channel_count == 1:
        return context.get_view(weights, _get_channels_first_slots(layer))
    grouped_shape = (group_count, output_channel_count, input_channel_count, -1)
    onnx_shape = (group_count * input_channel_count, output_channel_count, *kernel_shape)
    if (weight_array := get_constant(weights)) is not None:
        return context.emit_constant(
            make_array_view(weight_array, _get_channels_first_slots(layer))
            .reshape(grouped_shape)
            .swapaxes(1, 2)
            .reshape(onnx_shape)
        )
    kernel_element_count = int(np.prod(kernel_shape))
    grouped_weights = context.emit_reshape(
        context.get_view(weights, _get_channels_first_slots(layer)),
        (*grouped_shape[:3], kernel_element_count),
    )
    transposed_weights = context.emit(
        "Transpose",
        [grouped_weights],
        (group_count, input_channel_count, output_channel_count, kernel_element_count),
        perm=[0, 2, 1, 3],
    )
    return context.emit_reshape(transposed_weights, onnx_shape)


@register_raising(PoolLayer)
def raise_pool(layer: PoolLayer, context: RaisingContext) -> None:
    _emit_spatial_op(
        layer, layer.OP_TYPE, [], context, **_get_onnx_attributes(layer, kernel="kernel_shape")
    )


@register_raising(SpatialNormLayer)
def raise_spatial_norm(layer: SpatialNormLayer, context: RaisingContext) -> None:
    op_type = "GroupNormalization" if isinstance(layer, GroupNormLayer) else "InstanceNormalization"
    affine_operands: list[SSAValue | None] = [
        context.get_view(parameter, (C,)) for parameter in (layer.scale, layer.bias)
    ]
    _emit_spatial_op(
        layer, op_type, affine_operands, context, **_get_onnx_attributes(layer, groups="num_groups")
    )


@register_raising(LrnLayer)
def raise_lrn(layer: LrnLayer, context: RaisingContext) -> None:
    _emit_spatial_op(layer, "LRN", [], context, **layer.parameter_values)


@register_raising(BlockLayer)
def raise_block_layer(layer: BlockLayer, context: RaisingContext) -> None:
    op_type = "SpaceToDepth" if isinstance(layer, SpaceToDepthLayer) else "DepthToSpace"
    _emit_spatial_op(layer, op_type, [], context, **_get_onnx_attributes(layer, block="blocksize"))


def _select_resize_slots(layer: ResizeLayer, context: RaisingContext) -> Slots:
    """Return the NHWC slots if an NHWC Resize kernel exists and adjacent ops are channels-last.

    Otherwise return the NCHW slots.
    """
    x = layer.input
    has_nhwc_kernel = get_dtype(x) == np.float32 and layer.mode != "cubic" and not layer.antialias
    has_transpose_user = any(isinstance(use.operation, TransposeLayer) for use in layer.result.uses)
    if (
        has_nhwc_kernel
        and layer.spatial_slots == (H, W)
        and not (
            has_transpose_user or context.is_transpose_free(x, _get_channels_first_slots(layer))
        )
    ):
        return (N, H, W, C)
    return _get_channels_first_slots(layer)


@register_raising(ResizeLayer)
def raise_resize(layer: ResizeLayer, context: RaisingContext) -> None:
    x, slots = layer.input, _select_resize_slots(layer, context)
    attributes = _get_onnx_attributes(
        layer, coordinates="coordinate_transformation_mode", rounding="nearest_mode"
    )
    if attributes.pop("scales", None):
        scale_by_slot = dict(zip(layer.spatial_slots, layer.scales))
        operands = [
            None,
            context.emit_constant([scale_by_slot.get(slot, 1) for slot in slots], np.float32),
        ]
    else:
        size_by_slot = dict(
            zip(layer.spatial_slots, layer.resolve_dynamic_values(attributes.pop("sizes")))
        )
        if None in (batch_and_channel_sizes := get_slot_sizes(x, (N, C))):
            attributes["axes"] = [slots.index(slot) for slot in layer.spatial_slots]
        else:
            size_by_slot |= {
                slot: require_static_dim(size)
                for slot, size in zip((N, C), batch_and_channel_sizes)
            }
        operands = [
            None,
            None,
            context.emit_vector(size_by_slot[slot] for slot in slots if slot in size_by_slot),
        ]
    context.emit_result_op(
        layer, "Resize", [context.get_view(x, slots), *operands], slots, **attributes
    )
