"""Upgrades of removed and nonstandard operators that ONNX Runtime runs in the default domain."""

import numpy as np

from opt_tool.dialects.core.diagnostics import InputError, UnsupportedError
from opt_tool.frontends.onnx.node_builder import NodeBuilder
from opt_tool.frontends.onnx.upgrades.registry import UpgradeResults, register_upgrade

_SLICE_TO_END = np.iinfo(np.int64).max


@register_upgrade("Scatter")
def upgrade_scatter(node: NodeBuilder) -> None:
    node.op_type = "ScatterElements"


@register_upgrade("DynamicSlice")
def upgrade_dynamic_slice(node: NodeBuilder) -> None:
    node.op_type = "Slice"


@register_upgrade("SimplifiedLayerNormalization")
def upgrade_simplified_layer_normalization(node: NodeBuilder) -> None:
    if any(map(node.scope.is_used, node.outputs[1:])):
        raise UnsupportedError("output 'inv_std_var' has no equivalent in standard ONNX")
    node.op_type, node.outputs = "RMSNormalization", node.outputs[:1]


@register_upgrade("Scale")
def upgrade_scale(node: NodeBuilder) -> UpgradeResults:
    [data] = node.require_inputs(1)
    return node.replace_with_op(
        "Mul", data, node.emit_constant_like(node.pop_attribute("scale", "float", 1.0), data)
    )


@register_upgrade("Affine")
def upgrade_affine(node: NodeBuilder) -> UpgradeResults:
    [data] = node.require_inputs(1)
    scaled_data = node.emit(
        "Mul", data, node.emit_constant_like(node.pop_attribute("alpha", "float", 1.0), data)
    )
    return node.replace_with_op(
        "Add", scaled_data, node.emit_constant_like(node.pop_attribute("beta", "float", 0.0), data)
    )


@register_upgrade("ImageScaler")
def upgrade_image_scaler(node: NodeBuilder) -> UpgradeResults:
    [data] = node.require_inputs(1)
    scaled_data = node.emit(
        "Mul", data, node.emit_constant_like(node.pop_attribute("scale", "float", 1.0), data)
    )
    bias = np.reshape(node.pop_attribute("bias", "floats") or 0.0, (-1, 1, 1))
    return node.replace_with_op("Add", scaled_data, node.emit_constant_like(bias, data))


@register_upgrade("ScaledTanh", "ParametricSoftplus")
def upgrade_scaled_activation(node: NodeBuilder) -> UpgradeResults:
    [data] = node.require_inputs(1)
    alpha, beta = (
        node.emit_constant_like(node.pop_attribute(name, "float", is_required=True), data)
        for name in ("alpha", "beta")
    )
    activation_op_type = "Tanh" if node.op_type == "ScaledTanh" else "Softplus"
    return node.replace_with_op(
        "Mul", node.emit(activation_op_type, node.emit("Mul", data, beta)), alpha
    )


@register_upgrade("Crop")
def upgrade_crop(node: NodeBuilder) -> UpgradeResults:
    [data] = node.require_inputs(1)
    border, crop_size = (
        node.pop_attribute("border", "ints", is_required=True),
        node.pop_attribute("scale", "ints", ()),
    )
    if (
        len(border) != 4
        or len(crop_size) not in (0, 2)
        or not all(0 <= extent < 1 << 62 for extent in border + crop_size)
    ):
        raise InputError(
            f"border {border} must have 4 values and scale {crop_size} must have 0 or 2,"
            " all in [0, 2**62)"
        )
    left_border, top_border, right_border, bottom_border = border
    ends = (
        (top_border + crop_size[0], left_border + crop_size[1])
        if crop_size
        else (-bottom_border or _SLICE_TO_END, -right_border or _SLICE_TO_END)
    )
    return node.replace_with_op(
        "Slice", data, *map(node.emit_constant, ((top_border, left_border), ends, (2, 3)))
    )


@register_upgrade("MeanVarianceNormalization", before_opset=9)
def upgrade_mean_variance_normalization(node: NodeBuilder) -> UpgradeResults:
    [data] = node.require_inputs(1)
    axes = (0, 1, 2, 3) if node.pop_attribute("across_channels", "int", 0) else (0, 2, 3)
    if node.pop_attribute("normalize_variance", "int", 1):
        return node.replace_with_op("MeanVarianceNormalization", data, axes=axes)
    return node.replace_with_op(
        "Sub", data, node.emit("ReduceMean", data, node.emit_constant(axes))
    )
