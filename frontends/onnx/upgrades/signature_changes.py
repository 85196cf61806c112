"""Upgrades of operators whose inputs or attributes changed, but not their semantics."""

import numpy as np

from opt_tool.dialects.core.constants.attribute import get_array
from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.tensors import get_shape
from opt_tool.dialects.onnx.ops import ConstantOp
from opt_tool.dialects.onnx.protos import pb
from opt_tool.frontends.onnx.node_builder import NodeBuilder, append_constant
from opt_tool.frontends.onnx.upgrades.registry import UpgradeResults, register_upgrade

_REDUCTION_SUFFIXES = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")


@register_upgrade("Constant")
def upgrade_constant(node: NodeBuilder) -> UpgradeResults:
    if node.inputs or len(node.outputs) != 1:
        raise InputError(
            f"requires no inputs and one output, got {len(node.inputs)} and {len(node.outputs)}"
        )
    if node.properties.keys() == {"sparse_value"}:
        node.properties = {"value": node.properties["sparse_value"]}
    elif "value" not in node.properties:
        node.properties = ConstantOp.create(properties=node.properties).properties
    array = get_array(node.pop_attribute("value", "tensor", is_required=True))
    node.require_no_attributes()
    return [append_constant(array, node.name, node.outputs[0], node.scope)]


@register_upgrade("ReduceSum", "Squeeze", "Unsqueeze", before_opset=13)
@register_upgrade(*(f"Reduce{name}" for name in _REDUCTION_SUFFIXES), before_opset=18)
def upgrade_axes_attribute(node: NodeBuilder) -> None:
    node.require_inputs(1)
    axes = node.pop_attribute("axes", "ints", is_required=node.op_type == "Unsqueeze")
    if axes or node.op_type == "Unsqueeze":
        node.set_input(1, node.emit_constant(axes))


@register_upgrade("Clip", before_opset=11)
def upgrade_clip(node: NodeBuilder) -> None:
    [data] = node.require_inputs(1)
    for index, name in enumerate(("min", "max"), 1):
        if (bound := node.pop_attribute(name, "float")) is not None:
            node.set_input(index, node.emit_constant_like(bound, data))


@register_upgrade("DFT", before_opset=20)
def upgrade_dft(node: NodeBuilder) -> None:
    node.set_input(2, node.emit_constant(node.pop_attribute("axis", "int", 1)))


@register_upgrade("GridSample", before_opset=20)
def upgrade_grid_sample(node: NodeBuilder) -> None:
    mode = node.pop_attribute("mode", "string")
    node.set_attributes(mode={"bilinear": "linear", "bicubic": "cubic"}.get(mode, mode))


@register_upgrade("HammingWindow", before_opset=29)
def upgrade_hamming_window(node: NodeBuilder) -> None:
    node.set_attributes(alpha=25 / 46, beta=21 / 46)


@register_upgrade("Pad", before_opset=11)
def upgrade_pad(node: NodeBuilder) -> None:
    [data] = node.require_inputs(1)
    node.set_input(1, node.emit_constant(node.pop_attribute("pads", "ints", is_required=True)))
    fill_value = node.pop_attribute("value", "float", 0.0)
    if fill_value or np.signbit(fill_value):
        node.set_input(2, node.emit_constant_like(fill_value, data))


@register_upgrade("Pad")
def cast_pad_axes_to_int64(node: NodeBuilder) -> None:
    """Cast int32 `axes` to int64: ONNX's shape inference rejects constant int32 `axes`."""
    if (axes := node.get_input(3)) is not None and node.require_dtype(axes) == np.int32:
        node.set_input(3, node.emit("Cast", axes, to=pb.TensorProto.INT64))


@register_upgrade("RoiAlign", before_opset=16)
def upgrade_roi_align(node: NodeBuilder) -> None:
    node.set_attributes(coordinate_transformation_mode="output_half_pixel")


@register_upgrade("Slice", before_opset=10)
def upgrade_slice(node: NodeBuilder) -> None:
    node.require_inputs(1)
    for index, name in enumerate(("starts", "ends", "axes"), 1):
        if (
            attribute_values := node.pop_attribute(name, "ints", is_required=name != "axes")
        ) is not None:
            node.set_input(index, node.emit_constant(attribute_values))


@register_upgrade("Split", before_opset=18)
def upgrade_split(node: NodeBuilder) -> None:
    if node.opset < 13 and (split_sizes := node.pop_attribute("split", "ints")):
        node.set_input(1, node.emit_constant(split_sizes))
    if (split_input := node.get_input(1)) is None or get_shape(split_input) == (0,):
        del node.inputs[1:2]
        node.set_attributes(num_outputs=len(node.outputs))


@register_upgrade("TopK", before_opset=10)
def upgrade_top_k(node: NodeBuilder) -> None:
    node.require_inputs(1)
    node.set_input(1, node.emit_constant([node.pop_attribute("k", "int", is_required=True)]))
