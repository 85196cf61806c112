"""The parameters for which all of Barracuda's CPU backends compute a layer correctly.

A `check_*` function returns the reason why a layer's parameters are unsupported, or None.
"""

from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.elementwise import ScaleBiasLayer
from opt_tool.dialects.barracuda.indexing import GatherLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.linear import DenseLayer, MatMulLayer
from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.dialects.barracuda.reduction import ArgLayer
from opt_tool.dialects.barracuda.reshaping import SizeLayer
from opt_tool.dialects.barracuda.slicing import PadLayer, SliceLayer
from opt_tool.dialects.barracuda.slots import C, H, N, S, W, format_slots, get_non_unit_slots
from opt_tool.dialects.barracuda.spatial import (
    AvgPoolLayer,
    ConvLayer,
    ConvolutionLayer,
    ConvTransposeLayer,
    InstanceNormLayer,
    PoolLayer,
    ResizeLayer,
    SpaceToDepthLayer,
    WindowLayer,
)
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import format_shape, get_dtype, get_ranked_shape, is_float
from opt_tool.targets.check_failure import CheckFailure, CheckResult
from opt_tool.targets.nn.profile import INT32_MAX
from opt_tool.transforms.analysis.integer_bounds import is_non_negative
from opt_tool.transforms.decomposition.resampling import (
    AxisResize,
    get_axis_resizes,
    is_uniform_repeat,
)
from opt_tool.transforms.rewriting.builders import is_reshapable

NHWC_SLOTS = (N, H, W, C)

FUSABLE_ACTIVATIONS = {
    *("none", "relu", "tanh", "sigmoid", "swish", "neg", "sqrt", "exp", "log", "erf"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
}
"""The activations that a layer can fuse.

Activations with inaccurate kernels, such as relu6, are excluded.
"""

_SUPPRESSION_DEFAULT_BY_OPERAND = {
    "max_output_boxes_per_class": 0,
    "iou_threshold": 0,
    "score_threshold": -np.inf,
}


def is_4d(value: SSAValue) -> bool:
    """Return whether all slots of `value` other than N, H, W and C have size 1."""
    return set(get_non_unit_slots(get_ranked_shape(value))) <= set(NHWC_SLOTS)


def are_constants(*values: SSAValue) -> bool:
    return all(get_constant(value) is not None for value in values)


def _format_value_shape(value: SSAValue) -> str:
    return format_shape(get_ranked_shape(value))


def _format_list(values: tuple[float | None, ...]) -> str:
    return f"[{', '.join('?' if value is None else str(value) for value in values)}]"


def _format_parameters(layer: Layer) -> str:
    """Format the non-default parameters of `layer` as `name=value` pairs."""
    assignments = []
    for name, value in layer.parameter_values.items():
        value_text = _format_list(value) if isinstance(value, tuple) else value
        assignments.append(f"{name}={format_slots(value) if name == 'axes' else value_text}")
    return ", ".join(assignments)


def _make_dynamic_size_failure(reason: str) -> CheckFailure:
    return CheckFailure(reason, requires_static_sizes=True)


def check_static_parameters(layer: Layer) -> CheckResult:
    if not layer.get_dynamic_operand_count():
        return None
    parameters_text = _format_parameters(layer) or f"shape={_format_value_shape(layer.result)}"
    return _make_dynamic_size_failure(
        f"{layer.kind} with {parameters_text} has values (?) that are known only at run time"
    )


def _check_4d_shape(value: SSAValue) -> str | None:
    if is_4d(value):
        return None
    return f"the input shape is {_format_value_shape(value)}, but only N, H, W and C may exceed 1"


def check_channel_constants(layer: ScaleBiasLayer | InstanceNormLayer) -> CheckResult:
    """Require a 4D input, and a constant scale and bias that vary only along C."""
    channel_count = get_ranked_shape(layer.input)[C]
    if channel_count is None:
        return _make_dynamic_size_failure(
            f"the channel count is dynamic in the input shape {_format_value_shape(layer.input)}"
        )
    for name, value in (("scale", layer.scale), ("bias", layer.bias)):
        *outer_sizes, channel_size = get_ranked_shape(value)
        if set(outer_sizes) != {1} or channel_size not in (1, channel_count):
            return f"{name} has shape {_format_value_shape(value)}, but must vary only along C"
        if not are_constants(value):
            return f"{name} is not constant"
    return _check_4d_shape(layer.input)


# Convolutions and pooling


def _check_window(layer: WindowLayer) -> str | None:
    if layer.auto_pad != "NOTSET":
        return f"auto_pad={layer.auto_pad} is not supported"
    if layer.is_dilated:
        return f"dilations={list(layer.dilations)} is not supported"
    return f"pads={list(layer.pads)} must not be negative" if min(layer.window.pads) < 0 else None


def _check_spatial_rank(layer: WindowLayer, *supported_ranks: int) -> str | None:
    rank = layer.get_spatial_rank()
    return None if rank in supported_ranks else f"a spatial rank of {rank} is not supported"


def _check_leading_pads(layer: WindowLayer) -> str | None:
    """Require equal top and left pads.

    Burst's pool and depthwise kernels use the top pad as the left pad too.
    """
    top_pad, left_pad, *_ = layer.window.pads
    return (
        None
        if top_pad == left_pad
        else f"pads={list(layer.pads)} must be equal at the top and left"
    )


def _check_convolution(layer: ConvolutionLayer) -> str | None:
    for name, value in (("weights", layer.weights), ("bias", layer.bias)):
        if value is not None and not are_constants(value):
            return f"the {name} operand is not constant"
    return _check_window(layer)


def _has_padding_only_column(layer: ConvLayer) -> bool:
    """Return whether a kernel column of `layer` can cover only padding.

    Such a column fails an assertion in Conv2D.
    """
    (left_pad, right_pad), stride = layer.window.get_padding(1), layer.strides[1]
    input_width, output_width = get_ranked_shape(layer.input)[W], get_ranked_shape(layer.result)[W]
    if input_width is None or output_width is None:
        return bool(left_pad or right_pad)
    if left_pad > (output_width - 1) * stride:
        return True
    column_offsets = range(-left_pad, layer.window.kernel[1] - left_pad)
    return any(max(offset, offset % stride) >= input_width for offset in column_offsets)


def check_conv(layer: ConvLayer) -> str | None:
    if reason := _check_spatial_rank(layer, 2, 3) or _check_convolution(layer):
        return reason
    if layer.groups > 1:
        if not layer.is_depthwise:
            return f"groups={layer.groups} must be 1 or equal both channel counts"
        return _check_spatial_rank(layer, 2) or _check_leading_pads(layer)
    if layer.get_spatial_rank() == 2 and _has_padding_only_column(layer):
        return f"with pads={list(layer.pads)}, a kernel column can cover only padding"
    return None


def check_conv_transpose(layer: ConvTransposeLayer) -> str | None:
    """Require equal strides unless H is 1: Barracuda's kernel applies the stride of W to H."""
    if reason := _check_spatial_rank(layer, 2) or _check_convolution(layer):
        return reason
    if layer.groups > 1:
        return f"groups={layer.groups} must be 1"
    is_single_row = layer.window.is_identity(0) and get_ranked_shape(layer.result)[H] == 1
    if is_single_row or layer.strides[0] == layer.strides[1]:
        return None
    return f"strides={list(layer.strides)} must be equal"


def has_symmetric_pads(layer: WindowLayer) -> bool:
    return layer.pads[: layer.get_spatial_rank()] == layer.pads[layer.get_spatial_rank() :]


def is_padding_averaged(layer: PoolLayer) -> bool:
    is_padded = any(layer.pads) or layer.ceil_mode
    return isinstance(layer, AvgPoolLayer) and layer.count_include_pad and is_padded


def check_pool(layer: PoolLayer) -> str | None:
    if layer.ceil_mode:
        return "ceil_mode=true is not supported"
    if is_padding_averaged(layer):
        return f"count_include_pad=true is not supported with pads={list(layer.pads)}"
    return _check_spatial_rank(layer, 2) or _check_window(layer) or _check_leading_pads(layer)


# Matrix products


def _check_reshapable_tensors(layer: Layer) -> CheckResult:
    for value in (*layer.operands, layer.result):
        if not is_reshapable(value):
            return _make_dynamic_size_failure(
                f"the shape {_format_value_shape(value)} has more than one dynamic dimension"
            )
    return None


def check_dense(layer: DenseLayer) -> CheckResult:
    return None if is_4d(layer.input) else _check_reshapable_tensors(layer)


def has_uniform_batch(layer: MatMulLayer) -> bool:
    """Return whether each operand of `layer` has either all of the batch dimensions or none."""
    lhs_batch_slots, rhs_batch_slots = (
        get_non_unit_slots(get_ranked_shape(value)[:W]) for value in layer.operands
    )
    return lhs_batch_slots == rhs_batch_slots or not lhs_batch_slots or not rhs_batch_slots


def check_matmul(layer: MatMulLayer) -> CheckResult:
    if has_uniform_batch(layer):
        return _check_reshapable_tensors(layer)
    lhs_shape, rhs_shape = map(_format_value_shape, layer.operands)
    return f"the shapes {lhs_shape} and {rhs_shape} broadcast only some of the batch dimensions"


# Data movement


def has_computed_fill_value(layer: PadLayer) -> bool:
    return not are_constants(*layer.fill_and_dynamic_values)


def check_pad(layer: PadLayer) -> CheckResult:
    pads_by_slot, shape = layer.get_padding_by_slot(), get_ranked_shape(layer.input)
    if pads_by_slot is None:
        return check_static_parameters(layer)
    if layer.mode == "wrap":
        return "mode=wrap is not supported"
    if has_computed_fill_value(layer):
        return "the fill value is not constant"
    if not pads_by_slot.keys() <= {H, W, C}:
        return f"axes={format_slots(pads_by_slot)} must be among H, W and C"
    for slot, slot_pads in pads_by_slot.items():
        if min(slot_pads) < 0:
            return f"pads={list(layer.pads)} must not be negative"
        if layer.mode == "reflect" and max(slot_pads) >= (shape[slot] or INT32_MAX):
            return f"with mode=reflect, pads={list(layer.pads)} must be less than the input sizes"
    return _check_4d_shape(layer.input)


def get_slice_bounds(layer: SliceLayer) -> dict[int, tuple[int, int, int]] | None:
    """Return each slot's (start, end, step) for an equivalent StridedSlice, or None.

    StridedSlice wraps bounds instead of clamping them, and rounds lengths to nearest instead of up.
    """
    if layer.get_dynamic_operand_count():
        return None
    shape, range_by_slot, bounds_by_slot = get_ranked_shape(layer.input), layer.get_ranges(), {}
    for slot, start, end, step in zip(layer.axes, layer.starts, layer.ends, layer.effective_steps):
        index_range, size = range_by_slot[slot], shape[slot]
        if index_range and size and step > 0:
            end = min(index_range[0] + len(index_range) * step, size)
            if 2 * (end - index_range[-1]) < step:
                return None
            bounds_by_slot[slot] = index_range[0], end, step
        elif size is None and step in (1, 2) and start is not None and start >= 0 and end:
            bounds_by_slot[slot] = min(start, INT32_MAX), min(max(end, -INT32_MAX), INT32_MAX), step
        else:
            return None
    return bounds_by_slot


def _format_unsupported_reason(layer: SliceLayer | ResizeLayer) -> str:
    shape = _format_value_shape(layer.input)
    return f"{layer.kind} with {_format_parameters(layer)} is not supported on shape {shape}"


def check_slice(layer: SliceLayer) -> str | None:
    return _format_unsupported_reason(layer) if get_slice_bounds(layer) is None else None


def check_gather(layer: GatherLayer) -> CheckResult:
    if is_non_negative(layer.indices):
        return None
    return _make_dynamic_size_failure(
        f"indices can be negative, and axis={format_slots([layer.axis])} has a dynamic size"
    )


def check_dcr_mode(layer: SpaceToDepthLayer) -> str | None:
    return None if layer.mode == "DCR" else f"mode={layer.mode} is not supported"


def check_size(layer: SizeLayer) -> str | None:
    return "axis=S is not supported" if layer.axis == S else None


def check_first_index(layer: ArgLayer) -> str | None:
    return "select_last_index=true is not supported" if layer.select_last_index else None


# Detection and sampling


def check_multinomial(layer: OperatorLayer) -> str | None:
    if set(layer.slots) == {(N, C)}:
        return None
    return f"slots=[{', '.join(map(format_slots, layer.slots))}] must all be NC"


def check_suppression_limits(layer: OperatorLayer) -> CheckResult:
    for name in _SUPPRESSION_DEFAULT_BY_OPERAND:
        if (value := layer.get_optional_operand(name)) is not None and not are_constants(value):
            return _make_dynamic_size_failure(f"{name} is known only at run time")
    return None


def get_suppression_limits(layer: OperatorLayer) -> list[float]:
    """Return the box count limit and the IoU and score thresholds of `layer`, or their defaults."""
    limit_values = []
    for name, default_value in _SUPPRESSION_DEFAULT_BY_OPERAND.items():
        value = layer.get_optional_operand(name)
        array = None if value is None else get_constant(value)
        limit_values.append(default_value if array is None else array.item())
    return limit_values


def has_score_threshold(layer: OperatorLayer) -> bool:
    return layer.get_optional_operand("score_threshold") is not None


# Resizing


class Resampling(NamedTuple):
    is_upsample: bool
    """Whether the layer is Upsample2D, which has factors, instead of Resample2D, with sizes."""
    factors_or_sizes: tuple[int, ...]
    """One entry each for H and W."""


def get_resampling(layer: ResizeLayer) -> Resampling | None:
    """Express `layer` as element repetition or half-pixel linear interpolation, or return None."""
    spatial_rank, is_linear = layer.get_spatial_rank(), layer.mode == "linear"
    if spatial_rank > 2 or layer.mode == "cubic" or None in layer.sizes:
        return None
    if is_linear and not is_float(get_dtype(layer.result)):
        return None
    axis_resizes, unit_dims = get_axis_resizes(layer), (1,) * (2 - spatial_rank)
    scales = (
        [float(resize.scale) for resize in axis_resizes.values()] if axis_resizes else layer.scales
    )
    is_half_pixel = "half_pixel" in layer.coordinates
    if scales and all(scale.is_integer() for scale in scales):
        factors = tuple(map(int, scales))
        if is_half_pixel if is_linear else all(_is_repetition(layer, factor) for factor in factors):
            return Resampling(True, unit_dims + factors)
    output_sizes = tuple(
        size for size in get_ranked_shape(layer.result)[C - spatial_rank : C] if size and size > 1
    )
    has_exact_scales = layer.sizes or (
        axis_resizes and all(resize.has_exact_scale for resize in axis_resizes.values())
    )
    if (
        is_linear
        and is_half_pixel
        and has_exact_scales
        and not layer.antialias
        and len(output_sizes) == spatial_rank
    ):
        return Resampling(False, unit_dims + output_sizes)
    return None


def _is_repetition(layer: ResizeLayer, factor: int) -> bool:
    """Return whether `layer` repeats each element `factor` times.

    An input of size 3 is tested: except with align_corners, the result is independent of the size.
    """
    if layer.coordinates == "align_corners":
        return factor == 1
    return is_uniform_repeat(layer, AxisResize(3, 3 * factor, np.float32(factor)))


def check_resize(layer: ResizeLayer) -> str | None:
    return _format_unsupported_reason(layer) if get_resampling(layer) is None else None
