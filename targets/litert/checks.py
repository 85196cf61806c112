"""The checks of the legality table. Each returns why LiteRT cannot encode an op, or None."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from math import prod
from typing import Any

from xdsl.ir import Operation, SSAValue

from opt_tool.dialects.barracuda.elementwise import BinaryLayer, ClipLayer, DequantizeLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.linear import DenseLayer
from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.dialects.barracuda.reduction import AxisLayer
from opt_tool.dialects.barracuda.slicing import PadLayer
from opt_tool.dialects.barracuda.slots import (
    SLOT_NAMES,
    C,
    N,
    Slots,
    format_slots,
    get_non_unit_slots,
    get_slot_sizes,
)
from opt_tool.dialects.barracuda.spatial import (
    AvgPoolLayer,
    ConvLayer,
    ConvTransposeLayer,
    PoolLayer,
    ResizeLayer,
    SpatialLayer,
    WindowLayer,
)
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import (
    TypeShape,
    format_shape,
    get_dtype,
    get_ranked_shape,
    get_shape,
    get_tensor_spec,
)
from opt_tool.dialects.onnx.types import is_omitted
from opt_tool.targets.check_failure import CheckFailure, CheckResult
from opt_tool.targets.legality import LegalityCheck
from opt_tool.targets.litert.activations import CLIP_OPCODES_BY_BOUNDS
from opt_tool.targets.litert.int8_selection import INT8_ATTRIBUTE
from opt_tool.targets.litert.limits import MAX_COPIED_PADDING, MAX_INT32
from opt_tool.targets.litert.quantization import QuantizationLayer, get_quantization
from opt_tool.targets.litert.window_support import (
    get_effective_pads,
    get_resize_options,
    get_transposed_crops,
    has_same_padding,
    is_legal_average_padding,
)
from opt_tool.transforms.rewriting.builders import replace_dims
from opt_tool.transforms.target_profile import TargetProfile


def _make_dynamic_shape_failure(subject: str, shape: TypeShape) -> CheckFailure:
    reason = f"LiteRT requires {subject} to be static, not {format_shape(shape)}"
    return CheckFailure(reason).add_shape_hint()


def _add_shape_hint_if_dynamic(reason: str, values: Iterable[SSAValue]) -> CheckResult:
    is_dynamic = any(None in (get_shape(value) or ()) for value in values)
    return CheckFailure(reason).add_shape_hint() if is_dynamic else reason


# Types and sizes


@lru_cache(maxsize=4096)
def check_element_count(shape: TypeShape) -> str | None:
    """Check that the product of the static, nonzero sizes in `shape` is at most `MAX_INT32`."""
    element_count = prod(size for size in shape if size)
    if element_count > MAX_INT32:
        return f"a tensor has {element_count:,} elements, and LiteRT's limit is {MAX_INT32:,}"
    return None


def check_tensor_type(value: SSAValue, profile: TargetProfile) -> CheckResult:
    spec = get_tensor_spec(value.type)
    if spec is None or (profile.dtypes is not None and spec.dtype.name not in profile.dtypes):
        return f"LiteRT does not support the type {value.type}"
    if spec.shape is None:
        return CheckFailure(f"LiteRT requires ranked tensors, not {value.type}").add_shape_hint()
    return check_element_count(spec.shape)


def check_tensor_types(op: Operation, profile: TargetProfile) -> CheckResult:
    """Check the types of the results, region arguments and constant operands of `op`.

    A computed operand is checked at its producer, so that it is reported once.
    """
    # The input of a `dequantize` may be int4.
    operands = [op.scale] if isinstance(op, DequantizeLayer) else op.operands
    constant_operands = [value for value in operands if get_constant(value) is not None]
    region_arguments = [argument for region in op.regions for argument in region.block.args[2:]]
    for value in (*constant_operands, *region_arguments, *op.results):
        if not is_omitted(value) and (failure := check_tensor_type(value, profile)):
            return failure
    return None


def make_dtype_check(*dtypes: str, operand: str = "input") -> LegalityCheck:
    """Return a check that the operand or result named `operand` has one of `dtypes`."""

    def check_dtype(layer: Layer) -> str | None:
        dtype = get_dtype(getattr(layer, operand)).name
        if dtype in dtypes:
            return None
        return f"LiteRT requires the {operand} type to be {' or '.join(dtypes)}, not {dtype}"

    return check_dtype


def make_rank_check(max_rank: int, get_required_slots: Callable[[Any], Slots]) -> LegalityCheck:
    """Return a check that the count of non-unit and required slots is at most `max_rank`."""

    def check_rank(layer: Layer) -> CheckResult:
        shapes = map(get_ranked_shape, layer.operands)
        rank = len(set(get_required_slots(layer)).union(*map(get_non_unit_slots, shapes)))
        if rank <= max_rank:
            return None
        reason = f"the layer requires rank {rank}, and the limit of LiteRT's kernel is {max_rank}"
        return _add_shape_hint_if_dynamic(reason, layer.operands)

    return check_rank


def make_parameter_check(parameter_name: str, *supported_values: object) -> LegalityCheck:
    """Return a check that the layer parameter `parameter_name` is one of `supported_values`."""

    def check_parameter(layer: Layer) -> CheckResult:
        if (parameter_value := getattr(layer, parameter_name)) in supported_values:
            return None
        return _add_shape_hint_if_dynamic(
            f"LiteRT does not support {parameter_name}={parameter_value}", layer.operands
        )

    return check_parameter


def check_static_operands(op: Operation) -> CheckResult:
    """Report dynamic operand shapes, which can prevent the decomposition or lowering of `op`."""
    for value in op.operands:
        if None in (shape := get_shape(value) or ()):
            return _make_dynamic_shape_failure("the operand shapes", shape)
    return None


# Elementwise layers


def check_same_dtypes(layer: BinaryLayer) -> str | None:
    lhs_dtype, rhs_dtype = get_dtype(layer.lhs), get_dtype(layer.rhs)
    if lhs_dtype == rhs_dtype:
        return None
    return f"LiteRT requires equal operand types, not {lhs_dtype} and {rhs_dtype}"


def check_clip_bounds(layer: ClipLayer) -> str | None:
    if (layer.min, layer.max) in CLIP_OPCODES_BY_BOUNDS:
        return None
    return f"LiteRT does not support clip with min={layer.min}, max={layer.max}"


def check_quantization(layer: QuantizationLayer) -> str | None:
    quantization = get_quantization(layer)
    if quantization is None:
        return "LiteRT requires a constant zero_point and a constant, positive float32 scale"
    is_bias = get_dtype(layer.input) == "int32"
    if not quantization.is_per_tensor and quantization.axis != (C if is_bias else N):
        slot_name = SLOT_NAMES[quantization.axis]
        return f"LiteRT requires scale to vary by output channel only, not along slot {slot_name}"
    return None


# Feature maps


def check_feature_map(layer: SpatialLayer) -> str | None:
    if layer.get_spatial_rank() > 2:
        return f"LiteRT supports 1 or 2 spatial dimensions, not {layer.get_spatial_rank()}"
    return None


def check_window_options(layer: WindowLayer) -> str | None:
    for option_name in ("kernel", "strides", "dilations"):
        if max(option_values := getattr(layer.window, option_name)) > MAX_INT32:
            return f"{option_name}={list(option_values)} exceeds LiteRT's limit of {MAX_INT32:,}"
    return None


def _check_padded_element_count(
    layer: SpatialLayer, value: SSAValue, pads: Iterable[tuple[int, int]]
) -> str | None:
    """Check the element count of `value` with `pads` added. A dynamic size counts as 1."""
    shape = get_ranked_shape(value)
    padded_sizes_by_slot = {
        slot: (1 if (size := shape[slot]) is None else size) + sum(axis_pads)
        for slot, axis_pads in zip(layer.spatial_slots, pads)
    }
    return check_element_count(replace_dims(shape, padded_sizes_by_slot))


def check_window_padding(layer: WindowLayer) -> CheckResult:
    """Check the padding of `layer`. For padding other than SAME, also check the padded size."""
    pads = get_effective_pads(layer)
    if min(map(min, pads)) < 0:
        return f"LiteRT does not support negative padding: pads={list(layer.pads)}"
    if layer.auto_pad == "SAME_LOWER":
        return _make_dynamic_shape_failure(
            "the input with auto_pad=SAME_LOWER", get_ranked_shape(layer.input)
        )
    reason = _check_padded_element_count(layer, layer.input, pads)
    allows_implicit_padding = not getattr(layer, "count_include_pad", False)
    return None if reason and allows_implicit_padding and has_same_padding(layer) else reason


def check_no_dilation(layer: WindowLayer) -> str | None:
    if layer.is_dilated:
        return f"LiteRT does not support {layer.kind} with dilations={list(layer.dilations)}"
    return None


def check_pool_padding(layer: PoolLayer) -> str | None:
    if isinstance(layer, AvgPoolLayer):
        is_legal = is_legal_average_padding(layer)
    else:
        is_legal = not any(map(any, get_effective_pads(layer))) or has_same_padding(layer)
    if is_legal:
        return None
    return (
        f"LiteRT does not support {layer.kind} with pads={list(layer.window.pads)},"
        f" ceil_mode={layer.ceil_mode}"
    )


def check_grouped_channels(layer: ConvLayer) -> CheckResult:
    channel_counts = get_slot_sizes(layer.input, (C,)) + get_slot_sizes(layer.result, (C,))
    if None in channel_counts and (layer.groups > 1 or INT8_ATTRIBUTE in layer.attributes):
        return _make_dynamic_shape_failure("the input and output channel counts", channel_counts)
    return None


def check_output_features(layer: DenseLayer) -> CheckResult:
    """Require a static feature count for an int8 `layer`, which may need a bias of zeros."""
    feature_counts = get_slot_sizes(layer.weights, (N,))
    if None in feature_counts and INT8_ATTRIBUTE in layer.attributes:
        return _make_dynamic_shape_failure("the output feature count", feature_counts)
    return None


def check_conv_transpose(layer: ConvTransposeLayer) -> str | None:
    """Check that `layer` equals a crop of the unpadded result that TRANSPOSE_CONV computes."""
    if layer.groups != 1 or layer.is_dilated:
        return (
            f"LiteRT requires constant weights for groups={layer.groups},"
            f" dilations={list(layer.window.dilations)}"
        )
    crops = get_transposed_crops(layer)
    if any(start < 0 or -end >= stride for (start, end), stride in zip(crops, layer.strides)):
        return (
            f"LiteRT cannot extend the result as pads={list(layer.window.pads)},"
            f" output_padding={list(layer.output_padding)} require"
        )
    return _check_padded_element_count(
        layer, layer.result, [(start, max(end, 0)) for start, end in crops]
    )


def check_resize_mode(layer: ResizeLayer) -> str | None:
    if get_resize_options(layer) is not None:
        return None
    return (
        f"LiteRT does not support resize with mode={layer.mode},"
        f" coordinates={layer.coordinates}, antialias={layer.antialias}"
    )


# Data movement and reductions


def check_pad_amounts(layer: PadLayer) -> str | None:
    max_padding = MAX_INT32 if layer.mode == "constant" else MAX_COPIED_PADDING
    if max((pad_size for pad_size in layer.pads if pad_size is not None), default=0) > max_padding:
        return f"pads={list(layer.pads)} exceeds the limit of {max_padding:,} for mode={layer.mode}"
    if layer.mode != "constant":
        return f"LiteRT cannot pad an empty axis with mode={layer.mode}"
    return None


def is_innermost_axis(layer: AxisLayer) -> bool:
    """Return whether every slot after `layer.axis` has size 1."""
    return max(get_non_unit_slots(get_ranked_shape(layer.input)), default=0) <= layer.axis


def check_innermost_axis(layer: AxisLayer) -> str | None:
    if is_innermost_axis(layer):
        return None
    return f"LiteRT requires the innermost axis, not axis={SLOT_NAMES[layer.axis]}"


# Layers with ONNX semantics, and control flow


def check_onnx_order(layer: OperatorLayer) -> str | None:
    for value, slots in zip((*layer.operands, *layer.results), layer.slots):
        non_unit_slots = [slot for slot in slots if get_ranked_shape(value)[slot] != 1]
        if non_unit_slots != sorted(non_unit_slots):
            return f"LiteRT requires tensors in ONNX order, not slots={format_slots(slots)}"
    return None


def check_index_depth(layer: OperatorLayer) -> CheckResult:
    (_, indices), (_, index_slots, _) = layer.inputs, layer.slots
    if None in (index_depth_shape := get_slot_sizes(indices, index_slots[-1:])):
        return _make_dynamic_shape_failure("the last dimension of indices", index_depth_shape)
    return None


def check_non_scalar_input(layer: OperatorLayer) -> str | None:
    return None if layer.slots[0] else "LiteRT does not support an input of rank 0"
