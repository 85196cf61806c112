"""Operators on feature maps. Their layers require a channels-last layout."""

from collections.abc import Sequence
from math import log2
from typing import NamedTuple

import numpy as np

from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.dims import (
    Dim,
    Shape,
    are_dims_known_unequal,
    divide_dims_exactly,
    make_max_dim,
    make_min_dim,
)
from opt_tool.dialects.core.tensors import format_shape
from opt_tool.dialects.core.windows import (
    COORDINATE_MODES,
    Window,
    scale_size_in_float32,
    split_padding,
)
from opt_tool.dialects.onnx.axis_rules import (
    AXIS_RULES,
    Axes,
    AxisRule,
    Label,
    Penalty,
    make_axis_rule,
    normalize_axes,
    require_innermost_labels,
)
from opt_tool.dialects.onnx.interfaces import (
    SHAPE_RULES,
    InferredShape,
    NotApplicable,
    ShapeContext,
)
from opt_tool.dialects.onnx.operators.elementwise import check_per_channel_operands
from opt_tool.dialects.onnx.ops import OnnxOp

CONVOLUTIONS = ("Conv", "ConvTranspose")
POOLS = ("MaxPool", "AveragePool", "LpPool")
SPATIAL_NORMS = ("InstanceNormalization", "GroupNormalization")


def _require_feature_map_shape(op: OnnxOp, facts: ShapeContext) -> Shape:
    shape = facts.require_shape(op.input)
    if len(shape) < 3:
        raise InputError(f"input must have rank 3 or more, got shape {format_shape(shape)}", op)
    return shape


def get_spatial_labels(op: OnnxOp, facts: ShapeContext) -> list[Label]:
    spatial_rank = len(facts.require_shape(op.input)) - 2
    if not 1 <= spatial_rank <= 3:
        raise NotApplicable
    return ["d", "h", "w"][3 - spatial_rank :]


def _make_channels_last_rule(
    op: OnnxOp,
    facts: ShapeContext,
    operand_labels: Sequence[Sequence[Label] | Axes | None],
    result_labels: Sequence[Label] | Axes,
    unsplittable: Sequence[Label] = (),
) -> AxisRule:
    spatial_labels = get_spatial_labels(op, facts)
    label_order = ["n", "c", *spatial_labels]
    return make_axis_rule(
        op,
        facts,
        operand_labels,
        [result_labels],
        label_order,
        unsplittable=[*spatial_labels, *unsplittable],
        constraints=(require_innermost_labels("n", *spatial_labels, "c"),),
        onnx_constraints=(require_innermost_labels(*label_order),),
    )


# Convolutions and pools


def get_window(op: OnnxOp, facts: ShapeContext) -> Window:
    """Return the window of `op`, with `auto_pad` resolved to explicit pads where possible."""
    spatial_sizes = _require_feature_map_shape(op, facts)[2:]
    kernel_dims = (
        op.get_attribute("kernel_shape")
        if op.op_type in POOLS
        else facts.require_shape(op.weights)[2:]
    )
    if len(kernel_dims) != len(spatial_sizes):
        raise InputError(
            f"kernel shape {format_shape(kernel_dims)} must have {len(spatial_sizes)} elements", op
        )
    kernel_shape = tuple(size for size in kernel_dims if isinstance(size, int))
    if len(kernel_shape) < len(kernel_dims):
        raise NotApplicable
    if (op.get_attribute("kernel_shape") or kernel_shape) != kernel_shape:
        raise InputError(
            f"attribute 'kernel_shape' is {format_shape(op.get_attribute('kernel_shape'))},"
            f" but the weights have kernel shape {format_shape(kernel_shape)}",
            op,
        )
    unit_steps, auto_pad = (1,) * len(spatial_sizes), op.get_attribute("auto_pad") or "NOTSET"
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise InputError(f"attribute 'auto_pad' has the invalid value '{auto_pad}'", op)
    pads = (auto_pad == "NOTSET" and op.get_attribute("pads")) or (0, 0) * len(spatial_sizes)
    ceil_mode = op.op_type in POOLS and bool(op.get_attribute("ceil_mode"))
    strides, dilations = (
        op.get_attribute("strides") or unit_steps,
        op.get_attribute("dilations") or unit_steps,
    )
    window = Window(kernel_shape, strides, dilations, pads, "NOTSET", ceil_mode)
    if error_message := window.find_error():
        raise InputError(error_message, op)
    if op.op_type == "ConvTranspose":
        return _resolve_transposed_padding(op, window, spatial_sizes, auto_pad)
    if not auto_pad.startswith("SAME"):
        return window
    window = window._replace(auto_pad=auto_pad)
    # Runtimes differ for pools that are dilated or use ceil_mode, and for a total pad below -1.
    if op.op_type in POOLS and (dilations != unit_steps or ceil_mode):
        return window
    total_pads = map(window.get_same_padding, range(len(spatial_sizes)), spatial_sizes)
    if any(isinstance(total_pad, int) and total_pad < -1 for total_pad in total_pads):
        return window
    return window.resolve_auto_pad(spatial_sizes) or window


def get_output_padding(op: OnnxOp, window: Window) -> tuple[int, ...]:
    output_padding: tuple[int, ...] = op.get_attribute("output_padding") or (0,) * len(
        window.kernel
    )
    if len(output_padding) != len(window.kernel):
        raise InputError(
            f"attribute 'output_padding' must have {len(window.kernel)} elements,"
            f" got {list(output_padding)}",
            op,
        )
    return output_padding


def compute_conv_transpose_excess_sizes(
    op: OnnxOp, window: Window, spatial_sizes: Shape
) -> list[int]:
    """Return, per axis, the unpadded result size of the ConvTranspose `op` minus its target size.

    The target size is given by `output_shape`, or else by SAME padding.
    """
    output_shape = op.get_attribute("output_shape")
    if output_shape and len(output_shape) not in (len(spatial_sizes), len(spatial_sizes) + 2):
        raise InputError(
            f"attribute 'output_shape' must have {len(spatial_sizes)} elements,"
            f" got {list(output_shape)}",
            op,
        )
    unpadded_window = window._replace(pads=(0, 0) * len(spatial_sizes))
    excess_sizes = []
    for axis, (input_size, output_padding) in enumerate(
        zip(spatial_sizes, get_output_padding(op, window))
    ):
        target_size = (
            output_shape[axis - len(spatial_sizes)]
            if output_shape
            else input_size * window.strides[axis]
        )
        excess_size = (
            unpadded_window.infer_transposed_size(axis, input_size, output_padding) - target_size
        )
        if not isinstance(excess_size, int):
            raise NotApplicable("attribute 'output_shape' requires static spatial dimensions")
        excess_sizes.append(excess_size)
    return excess_sizes


def _resolve_transposed_padding(
    op: OnnxOp, window: Window, spatial_sizes: Shape, auto_pad: str
) -> Window:
    if not op.get_attribute("output_shape") and not auto_pad.startswith("SAME"):
        return window
    total_pads = compute_conv_transpose_excess_sizes(op, window, spatial_sizes)
    if min(total_pads) < 0:
        raise NotApplicable
    return window._replace(pads=split_padding(total_pads, auto_pad))


@SHAPE_RULES(*CONVOLUTIONS)
def _infer_conv_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    input_shape, weights_shape, group_count = (
        facts.get_shape(op.input),
        facts.require_shape(op.weights),
        op.get_attribute("group"),
    )
    if (
        len(weights_shape) < 3
        or group_count < 1
        or are_dims_known_unequal(weights_shape[0] // group_count * group_count, weights_shape[0])
    ):
        raise InputError(
            f"weight shape {format_shape(weights_shape)} is invalid for group={group_count}", op
        )
    is_transposed = op.op_type == "ConvTranspose"
    input_channel_count, output_channel_count = weights_shape[1] * group_count, weights_shape[0]
    if is_transposed:
        input_channel_count, output_channel_count = output_channel_count, input_channel_count
    check_per_channel_operands(op, facts, output_channel_count, [2])
    dynamic_dims = [None] * (len(weights_shape) - 2)
    if input_shape is None:
        return [(None, output_channel_count, *dynamic_dims)]
    if are_dims_known_unequal(_require_feature_map_shape(op, facts)[1], input_channel_count):
        raise InputError(
            f"input has {input_shape[1]} channels, but the weights require {input_channel_count}",
            op,
        )
    try:
        window = get_window(op, facts)
    except NotApplicable:
        return [(input_shape[0], output_channel_count, *dynamic_dims)]
    if is_transposed:
        output_sizes = map(
            window.infer_transposed_size,
            range(len(input_shape)),
            input_shape[2:],
            get_output_padding(op, window),
        )
    else:
        output_sizes = map(window.infer_output_size, range(len(input_shape)), input_shape[2:])
    return [(input_shape[0], output_channel_count, *output_sizes)]


def is_depthwise(op: OnnxOp, facts: ShapeContext) -> bool:
    """Whether each output channel of `op` depends only on the input channel at its index."""
    group_count = op.get_attribute("group")
    return group_count > 1 and facts.require_shape(op.weights)[:2] == (group_count, 1)


@AXIS_RULES(*CONVOLUTIONS)
def _make_conv_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule | None:
    """Build a convolution's axis rule. Any channel order is valid, unless `op` is grouped."""
    spatial_labels, group_count = get_spatial_labels(op, facts), op.get_attribute("group")
    weights_shape = facts.require_shape(op.weights)
    window = get_window(op, facts)
    if min(window.pads) < 0 or not all(isinstance(size, int) for size in weights_shape):
        return None
    kernel_labels = [f"k{label}" for label in spatial_labels]
    input_label, output_label = ("c", "c") if is_depthwise(op, facts) else ("in", "out")
    weight_axes = tuple(zip([output_label, "in", *kernel_labels], weights_shape))
    if op.op_type == "ConvTranspose" and input_label != output_label:
        weight_axes = (
            ("group", group_count),
            ("in", weights_shape[0] // group_count),
            ("out", weights_shape[1]),
            *weight_axes[2:],
        )
    channel_labels = list(dict.fromkeys([output_label, "in"]))
    group_labels = ["group"] if len(weight_axes) > len(weights_shape) else []
    onnx_channel_labels = channel_labels[::-1] if group_labels else channel_labels
    label_order = ["n", *group_labels, *onnx_channel_labels, *spatial_labels, *kernel_labels]
    constraints = [
        require_innermost_labels(
            "n", *spatial_labels, *group_labels, output_label, *kernel_labels, "in"
        )
    ]
    unsplittable = [
        *kernel_labels,
        *group_labels,
        *(channel_labels if group_count > 1 and input_label != output_label else []),
    ]
    is_pointwise = group_count == 1 and all(map(window.is_identity, range(len(spatial_labels))))
    if is_pointwise and op.op_type == "Conv":  # the spatial axes may be in any order
        constraints.append(
            require_innermost_labels(
                output_label, "in", penalty=Penalty.CONV_AS_DENSE, name="dense"
            )
        )
    else:
        unsplittable += spatial_labels
    return make_axis_rule(
        op,
        facts,
        [["n", input_label, *spatial_labels], weight_axes, [output_label]],
        [["n", output_label, *spatial_labels]],
        label_order,
        unsplittable=unsplittable,
        constraints=tuple(constraints),
        onnx_constraints=(require_innermost_labels(*label_order),),
    )


def _infer_pool_sizes(op: OnnxOp, facts: ShapeContext) -> list[Dim | None]:
    """Infer the output sizes of the pool `op`.

    A size is None if the window exceeds the input, or is dilated and uses `auto_pad`.
    """
    input_shape, window = _require_feature_map_shape(op, facts), get_window(op, facts)
    if window.auto_pad != "NOTSET" and max(window.dilations) > 1:
        return [None] * len(window.kernel)
    output_sizes = [_count_windows(window, axis, size) for axis, size in enumerate(input_shape[2:])]
    return [None if isinstance(size, int) and size <= 0 else size for size in output_sizes]


def _count_windows(window: Window, axis: int, input_size: Dim) -> Dim:
    """Count the windows along `axis`, whose size is `input_size`.

    As in ONNX Runtime, a dynamic input that is smaller than the window may still yield one window.
    """
    window_count, stride = window.infer_output_size(axis, input_size), window.strides[axis]
    # The amount by which the window exceeds a padded input of size 1.
    excess_size = window.get_effective_size(axis) - sum(window.get_padding(axis)) - 1
    is_floored = window.auto_pad == "NOTSET" and not window.ceil_mode
    if isinstance(input_size, int) or not is_floored or stride == 1 or excess_size <= 0:
        return window_count
    if excess_size < stride:
        return make_max_dim(window_count, 1)
    return make_max_dim(
        window_count, make_min_dim(window.infer_output_size(axis, input_size + stride - 1), 1)
    )


@SHAPE_RULES(*POOLS)
def _infer_pool_shapes(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    return [(*_require_feature_map_shape(op, facts)[:2], *_infer_pool_sizes(op, facts))] * 2


@AXIS_RULES(*POOLS, "LRN", *SPATIAL_NORMS)
def _make_per_channel_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule | None:
    if op.get_optional_result(1) or (
        op.op_type == "GroupNormalization" and op.get_attribute("stash_type") != 1
    ):
        return None
    labels = ["n", "c", *get_spatial_labels(op, facts)]
    if op.op_type in POOLS and None in _infer_pool_sizes(op, facts):
        return None
    unsplittable = ["c"] if op.op_type in ("LRN", "GroupNormalization") else []
    return _make_channels_last_rule(
        op, facts, [labels, ["c"], ["c"]], labels, unsplittable=unsplittable
    )


@SHAPE_RULES("LRN", *SPATIAL_NORMS)
def _infer_norm_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    shape = facts.require_shape(op.input)
    if len(shape) > 1:
        check_per_channel_operands(op, facts, shape[1], [1, 2])
    return [shape]


# DepthToSpace and SpaceToDepth


@SHAPE_RULES("DepthToSpace", "SpaceToDepth")
def _infer_block_shuffle_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    input_shape, block_size = facts.require_shape(op.input), op.get_attribute("blocksize")
    shape_error = InputError(
        f"blocksize={block_size} with mode={op.get_attribute('mode')} is invalid for input shape"
        f" {format_shape(input_shape)}",
        op,
    )
    if len(input_shape) != 4 or block_size < 1 or op.get_attribute("mode") not in ("DCR", "CRD"):
        raise shape_error
    batch_size, channel_count, height, width = input_shape
    if op.op_type == "DepthToSpace":
        result_shape = (
            batch_size,
            channel_count // (block_size * block_size),
            height * block_size,
            width * block_size,
        )
    else:
        result_shape = (
            batch_size,
            channel_count * block_size * block_size,
            height // block_size,
            width // block_size,
        )
    if are_dims_known_unequal(
        channel_count * height * width, result_shape[1] * result_shape[2] * result_shape[3]
    ):
        raise shape_error
    return [result_shape]


@AXIS_RULES("DepthToSpace", "SpaceToDepth")
def _make_block_shuffle_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule | None:
    """Build the axis rule of `op`. Modes DCR and CRD are two orders of the channel factors."""
    is_depth_to_space = op.op_type == "DepthToSpace"
    batch_size, depth_channel_count, height, width = facts.require_shape(
        op.input if is_depth_to_space else op.result
    )
    block_area = op.get_attribute("blocksize") ** 2
    channel_count = divide_dims_exactly(depth_channel_count, block_area)
    if channel_count is None:
        return None
    block_factor, channel_factor = ("block", block_area), ("c", channel_count)
    channel_factors = (
        (block_factor, channel_factor)
        if op.get_attribute("mode") == "DCR"
        else (channel_factor, block_factor)
    )
    depth_axes: Axes = (("n", batch_size), *channel_factors, ("h", height), ("w", width))
    space_labels = ["n", "c", "h", "w"]
    input_axes, result_axes = (
        (depth_axes, space_labels) if is_depth_to_space else (space_labels, depth_axes)
    )
    dcr_labels, crd_labels = ("block", "c"), ("c", "block")
    constraints = (
        require_innermost_labels("n", "h", "w", *dcr_labels, name="DCR"),
        require_innermost_labels("n", "h", "w", *crd_labels, penalty=Penalty.CRD_MODE, name="CRD"),
    )
    onnx_constraints = (
        require_innermost_labels("n", *dcr_labels, "h", "w"),
        require_innermost_labels(
            "n",
            *crd_labels,
            "h",
            "w",
            penalty=Penalty.NONE if is_depth_to_space else Penalty.HIDDEN_TRANSPOSE,
        ),
    )
    label_order, unsplittable = [label for label, _ in depth_axes], ["h", "w", "block"]
    return make_axis_rule(
        op,
        facts,
        [input_axes],
        [result_axes],
        label_order,
        unsplittable=unsplittable,
        constraints=constraints,
        onnx_constraints=onnx_constraints,
    )


# Resampling


class ResizeParameters(NamedTuple):
    """The scale or the output size of each resized axis."""

    scales: dict[int, float]
    sizes: dict[int, Dim]

    @property
    def axes(self) -> list[int]:
        return sorted(self.scales or self.sizes)


def get_resize_parameters(op: OnnxOp, facts: ShapeContext) -> ResizeParameters:
    shape = facts.require_shape(op.input)
    if op.get_attribute("coordinate_transformation_mode") not in COORDINATE_MODES:
        raise NotApplicable
    axes = normalize_axes(op, op.get_attribute("axes") or range(len(shape)), len(shape))
    sizes_operand = op.get_optional_operand("sizes")
    if sizes_operand is not None and facts.get_shape(sizes_operand) != (0,):
        if op.get_attribute("keep_aspect_ratio_policy") != "stretch":
            raise NotApplicable
        target_sizes = facts.require_dims(sizes_operand)
        if len(target_sizes) != len(axes):
            raise InputError(
                f"operand 'sizes' has {len(target_sizes)} elements, expected {len(axes)}", op
            )
        return ResizeParameters(
            {}, {axis: size for axis, size in zip(axes, target_sizes) if size != shape[axis]}
        )
    scales = facts.get_constant(op.get_optional_operand("scales"))
    if scales is None:
        raise NotApplicable
    if scales.shape != (len(axes),) or not np.all((scales > 0) & (scales < 2.0**63)):
        raise InputError(
            f"operand 'scales' must have {len(axes)} positive elements,"
            f" got {scales.flat[:8].tolist()}",
            op,
        )
    return ResizeParameters(
        {axis: scale for axis, scale in zip(axes, scales.tolist()) if scale != 1}, {}
    )


def _scale_dim(size: Dim, scale: float) -> Dim | None:
    if isinstance(size, int):
        return scale_size_in_float32(size, scale)
    if scale.is_integer():
        return size * int(scale)
    return size // int(1 / scale) if log2(scale).is_integer() else None


@SHAPE_RULES("Resize")
def _infer_resize_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    shape = facts.require_shape(op.input)
    try:
        scale_by_axis, size_by_axis = get_resize_parameters(op, facts)
    except NotApplicable:
        return [[None] * len(shape)]
    return [
        [
            _scale_dim(size, scale_by_axis[axis])
            if axis in scale_by_axis
            else size_by_axis.get(axis, size)
            for axis, size in enumerate(shape)
        ]
    ]


@AXIS_RULES("Resize")
def _make_resize_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule | None:
    spatial_labels, resized_axes = (
        get_spatial_labels(op, facts),
        get_resize_parameters(op, facts).axes,
    )
    if min(resized_axes, default=2) >= 2:
        return _make_channels_last_rule(
            op, facts, [["n", "c", *spatial_labels]], ["n", "c", *spatial_labels]
        )
    if resized_axes[0] == 0 or resized_axes[-1] > len(spatial_labels):
        return None
    labels = ["n", *spatial_labels, "c"]  # the input is already channels-last
    channels_last_constraint, channels_first_constraint = (
        require_innermost_labels(*labels),
        require_innermost_labels("n", "c", *spatial_labels),
    )
    return make_axis_rule(
        op,
        facts,
        [labels],
        [labels],
        labels,
        unsplittable=spatial_labels,
        constraints=(channels_last_constraint,),
        onnx_constraints=(channels_last_constraint, channels_first_constraint),
    )


@SHAPE_RULES("GridSample")
def _infer_grid_sample_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    return [
        (
            *_require_feature_map_shape(op, facts)[:2],
            *facts.require_shape(op.get_operand("grid"))[1:-1],
        )
    ]


@AXIS_RULES("GridSample", "RoiAlign")
def _make_sampling_rule(op: OnnxOp, facts: ShapeContext) -> AxisRule:
    labels = ["n", "c", *get_spatial_labels(op, facts)]
    return _make_channels_last_rule(op, facts, [labels], labels, unsplittable=labels)
