"""Lowering of the operators on feature maps."""

from opt_tool.dialects.barracuda import get_kinds_by_operator
from opt_tool.dialects.barracuda.slots import C, N, get_spatial_slots
from opt_tool.dialects.barracuda.spatial import PoolLayer
from opt_tool.dialects.onnx.axis_rules import Label
from opt_tool.dialects.onnx.operators.spatial import (
    CONVOLUTIONS,
    POOLS,
    SPATIAL_NORMS,
    get_output_padding,
    get_resize_parameters,
    get_spatial_labels,
    get_window,
)
from opt_tool.transforms.lowering.context import LoweringContext, register_lowering
from opt_tool.transforms.lowering.slot_assignment import SlotAssignment

_POOL_KIND_BY_OP_TYPE = get_kinds_by_operator(PoolLayer)


def _assign_spatial_slots(
    context: LoweringContext, channel_labels: tuple[Label, ...] = ("c",), label_prefix: str = ""
) -> SlotAssignment:
    spatial_labels = get_spatial_labels(context.op, context.facts)
    slot_label_pairs = zip(get_spatial_slots(len(spatial_labels)), spatial_labels)
    assignment = {
        slot: context.get_factors(label_prefix + label) for slot, label in slot_label_pairs
    }
    return assignment | {N: context.get_factors("n"), C: context.get_factors(*channel_labels)}


@register_lowering(*CONVOLUTIONS)
def lower_conv(context: LoweringContext) -> None:
    if context.constraint.name == "dense":
        return _lower_pointwise_conv(context)
    op, window = context.op, get_window(context.op, context.facts)
    result_slots = _assign_spatial_slots(context, ("c", "out"))
    weight_slots = _assign_spatial_slots(context, ("in",), "k") | {
        N: context.get_factors("group", "c", "out")
    }
    operands = [
        context.get_input(_assign_spatial_slots(context, ("c", "in"))),
        context.get_operand("W", weight_slots),
    ]
    operands += context.get_operands(result_slots, 2)
    parameters = window.get_parameters() | {
        "auto_pad": window.auto_pad,
        "groups": op.get_attribute("group"),
    }
    if op.op_type == "Conv":
        return context.emit_result_layer("conv", operands, result_slots, **parameters)
    output_padding = get_output_padding(op, window)
    context.emit_result_layer(
        "conv_transpose",
        operands,
        result_slots,
        output_padding=output_padding if any(output_padding) else (),
        **parameters,
    )


def _lower_pointwise_conv(context: LoweringContext) -> None:
    kernel_labels = [f"k{label}" for label in get_spatial_labels(context.op, context.facts)]
    batch_slots = context.assign_slots(
        excluded_labels=("in", "out", *kernel_labels), reserved_slot_count=1
    )
    input_factors, output_factors = context.get_factors("in"), context.get_factors("out")
    operands = [
        context.get_input(batch_slots | {C: input_factors}),
        context.get_operand("W", {N: output_factors, C: input_factors}),
    ]
    context.emit_result_layer(
        "dense",
        [*operands, *context.get_operands({C: output_factors}, 2)],
        batch_slots | {C: output_factors},
    )


@register_lowering(*POOLS)
def lower_pool(context: LoweringContext) -> None:
    op = context.op
    assignment = _assign_spatial_slots(context)
    window = get_window(context.op, context.facts)
    pool_parameters = {
        name: op.get_attribute(name)
        for name in ("count_include_pad", "p")
        if name in op.schema.attributes
    }
    parameters = window.get_parameters() | {"auto_pad": window.auto_pad} | pool_parameters
    context.emit_result_layer(
        _POOL_KIND_BY_OP_TYPE[op.op_type],
        context.get_operands(assignment),
        assignment,
        kernel=window.kernel,
        ceil_mode=window.ceil_mode,
        **parameters,
    )


@register_lowering(*SPATIAL_NORMS)
def lower_spatial_norm(context: LoweringContext) -> None:
    op, assignment = context.op, _assign_spatial_slots(context)
    operands, epsilon = context.get_operands(assignment), op.get_attribute("epsilon")
    if op.op_type == "InstanceNormalization":
        return context.emit_result_layer("instance_norm", operands, assignment, epsilon=epsilon)
    context.emit_result_layer(
        "group_norm", operands, assignment, epsilon=epsilon, groups=op.get_attribute("num_groups")
    )


@register_lowering("LRN")
def lower_lrn(context: LoweringContext) -> None:
    assignment = _assign_spatial_slots(context)
    parameters = {
        name: context.op.get_attribute(name) for name in ("size", "alpha", "beta", "bias")
    }
    context.emit_result_layer("lrn", context.get_operands(assignment), assignment, **parameters)


@register_lowering("DepthToSpace", "SpaceToDepth")
def lower_block_op(context: LoweringContext) -> None:
    assignment = _assign_spatial_slots(context, ("block", "c"))
    layer_kind = "depth_to_space" if context.op.op_type == "DepthToSpace" else "space_to_depth"
    context.emit_result_layer(
        layer_kind,
        context.get_operands(assignment),
        assignment,
        block=context.op.get_attribute("blocksize"),
        mode=context.constraint.name,
    )


@register_lowering("Resize")
def lower_resize(context: LoweringContext) -> None:
    op = context.op
    assignment = _assign_spatial_slots(context)
    resize_parameters = get_resize_parameters(context.op, context.facts)
    x = context.get_input(assignment)
    if not resize_parameters.axes:
        return context.bind_result(x, assignment)
    spatial_axes = [
        (axis, size)
        for axis, (label, size) in enumerate(context.get_axes(0))
        if label not in ("n", "c")
    ]
    parameters = {
        "mode": op.get_attribute("mode"),
        "coordinates": op.get_attribute("coordinate_transformation_mode"),
        "rounding": op.get_attribute("nearest_mode")
        if op.get_attribute("mode") == "nearest"
        else None,
        **{
            name: op.get_attribute(name)
            for name in ("cubic_coeff_a", "exclude_outside", "antialias")
        },
    }
    if resize_parameters.scales:
        scales = tuple(resize_parameters.scales.get(axis, 1.0) for axis, _ in spatial_axes)
        return context.emit_result_layer("resize", [x], assignment, scales=scales, **parameters)
    sizes, dynamic_values = context.builder.emit_dynamic_values(
        resize_parameters.sizes.get(axis, size) for axis, size in spatial_axes
    )
    context.emit_result_layer("resize", [x, *dynamic_values], assignment, sizes=sizes, **parameters)
