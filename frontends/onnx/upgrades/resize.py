"""Upgrades of Upsample, and of the Resize variants that later opsets removed."""

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.core.attributes import decode_attribute
from opt_tool.dialects.core.diagnostics import InputError, UnsupportedError
from opt_tool.dialects.core.tensors import get_shape
from opt_tool.frontends.onnx.node_builder import NodeBuilder
from opt_tool.frontends.onnx.upgrades.registry import UpgradeResults, register_upgrade

# tf_half_pixel_for_nn is half_pixel plus 0.5. A different nearest_mode compensates for the offset.
_COMPENSATED_MODE_BY_NEAREST_MODE = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}
_ASYMMETRIC_ATTRIBUTES = {"coordinate_transformation_mode": "asymmetric"}


def _replace_with_resize(
    node: NodeBuilder, data: SSAValue, scales: SSAValue, nearest_mode: str | None
) -> UpgradeResults:
    """Build an asymmetric Resize, which is linear if `nearest_mode` is None."""
    mode = None if nearest_mode else "linear"
    return node.replace_with_op(
        "Resize", data, None, scales, mode=mode, nearest_mode=nearest_mode, **_ASYMMETRIC_ATTRIBUTES
    )


def _pop_interpolation_mode(node: NodeBuilder) -> str:
    """Remove attribute `mode`, and return "nearest" or "linear"."""
    mode = node.pop_attribute("mode", "string", "nearest")
    if mode not in ("nearest", "linear", "bilinear"):
        raise InputError(f"attribute 'mode' has the unknown value '{mode}'")
    return "nearest" if mode == "nearest" else "linear"


@register_upgrade("Upsample")
def upgrade_upsample(node: NodeBuilder) -> UpgradeResults:
    if node.opset < 9:
        node.set_input(
            1,
            node.emit_constant(
                node.pop_attribute("scales", "floats", is_required=True), np.float32
            ),
        )
    data, scales = node.require_inputs(2)
    nearest_mode = "floor" if _pop_interpolation_mode(node) == "nearest" else None
    return _replace_with_resize(node, data, scales, nearest_mode)


@register_upgrade("Resize", before_opset=11)
def upgrade_resize_10(node: NodeBuilder) -> UpgradeResults:
    """Upgrade Resize-10, whose "nearest" is floor on upsampled axes and ceil on the others."""
    data, scales = node.require_inputs(2)
    if _pop_interpolation_mode(node) == "linear":
        return _replace_with_resize(node, data, scales, None)
    constant_scales = (
        node.facts.get_constant(scales) if node.require_dtype(scales) == np.float32 else None
    )
    if constant_scales is not None and (
        (constant_scales >= 1).all() or (constant_scales <= 1).all()
    ):
        return _replace_with_resize(
            node, data, scales, "floor" if (constant_scales >= 1).all() else "ceil"
        )

    def emit_nearest_resize(value: SSAValue, axis_scales: SSAValue, nearest_mode: str) -> SSAValue:
        return node.emit(
            "Resize", value, None, axis_scales, nearest_mode=nearest_mode, **_ASYMMETRIC_ATTRIBUTES
        )

    constant_one, constant_two, constant_half = (
        node.emit_constant(scale, np.float32) for scale in (1, 2, 0.5)
    )
    downsampled_data = emit_nearest_resize(data, node.emit("Min", scales, constant_one), "ceil")
    if constant_scales is not None and (constant_scales >= 2).any():
        return _replace_with_resize(
            node, downsampled_data, node.emit("Max", scales, constant_one), "floor"
        )
    # ONNX Runtime skips a Resize that preserves the shape, even if its scale would shift pixels.
    # Temporarily doubling the downsampled axes guarantees that the shape changes.
    is_downsampled = node.emit("Less", scales, constant_one)
    upsampled_data = emit_nearest_resize(
        downsampled_data, node.emit("Where", is_downsampled, constant_two, scales), "floor"
    )
    return _replace_with_resize(
        node,
        upsampled_data,
        node.emit("Where", is_downsampled, constant_half, constant_one),
        "floor",
    )


@register_upgrade("Resize")
def upgrade_resize(node: NodeBuilder) -> None:
    """Remove empty operands, which mean "omitted" before opset 13. Convert tf_half_pixel_for_nn."""
    for index in (1, 2, 3):
        if (value := node.get_input(index)) is not None and get_shape(value) == (0,):
            node.set_input(index, None)
    coordinate_mode = node.properties.get("coordinate_transformation_mode")
    if coordinate_mode is None or decode_attribute(coordinate_mode) != "tf_half_pixel_for_nn":
        return
    mode = node.pop_attribute("mode", "string", "nearest")
    nearest_mode = node.pop_attribute("nearest_mode", "string", "round_prefer_floor")
    if mode != "nearest" or nearest_mode not in _COMPENSATED_MODE_BY_NEAREST_MODE:
        attribute_text = f"nearest_mode '{nearest_mode}'" if mode == "nearest" else f"mode '{mode}'"
        raise UnsupportedError(
            f"tf_half_pixel_for_nn with {attribute_text} has no equivalent since opset 13"
        )
    node.set_attributes(
        coordinate_transformation_mode="half_pixel",
        nearest_mode=_COMPENSATED_MODE_BY_NEAREST_MODE[nearest_mode],
    )
