"""Decompositions of padding whose pads or input sizes are known only at run time."""

from math import prod

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.slicing import PadLayer
from opt_tool.dialects.barracuda.slots import C, get_slot_sizes, make_slot_shape
from opt_tool.dialects.barracuda.spatial import AvgPoolLayer, PoolLayer, WindowLayer
from opt_tool.dialects.core.tensors import get_dtype, is_float
from opt_tool.transforms.analysis.integer_bounds import is_non_negative
from opt_tool.transforms.decomposition.registry import register_decomposition
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import clone_layer_with
from opt_tool.transforms.rewriting.driver import Replacement
from opt_tool.transforms.rewriting.expressions import Expression
from opt_tool.transforms.rewriting.sizes import (
    Size,
    divide_size,
    emit_dynamic_expand,
    emit_dynamic_pad,
    emit_dynamic_slice,
    emit_index_vector,
    emit_scalar_size,
    emit_size,
    get_parameter_sizes,
    split_sizes,
)


def _clamp_negative_size(size: Size) -> Size:
    return max(size, 0) if isinstance(size, int) else size.max(0)


def _is_size_possibly_negative(size: Size) -> bool:
    return size < 0 if isinstance(size, int) else not is_non_negative(size.value)


@register_decomposition("dynamic_pad_crop", "pad")
def decompose_dynamic_pad_crop(layer: PadLayer, rewriter: LayerRewriter) -> Replacement:
    """Replace negative pads with a slice, as `pad_crop` does, for pads computed at run time."""
    pads = get_parameter_sizes(rewriter, layer, layer.pads)
    if not layer.get_dynamic_operand_count() or not any(map(_is_size_possibly_negative, pads)):
        return None
    x, *fill_value = layer.tensor_operands
    pads_parameter, dynamic_pads = split_sizes(map(_clamp_negative_size, pads))

    def emit_crop(value: SSAValue) -> SSAValue:
        bounds_by_slot = {
            slot: (
                _clamp_negative_size(-leading_pad),
                _clamp_negative_size(
                    emit_size(rewriter, value, slot) - _clamp_negative_size(-trailing_pad)
                ),
            )
            for slot, leading_pad, trailing_pad in zip(layer.axes, pads, pads[len(layer.axes) :])
            if _is_size_possibly_negative(leading_pad) or _is_size_possibly_negative(trailing_pad)
        }
        return emit_dynamic_slice(rewriter, value, bounds_by_slot)

    if layer.mode == "constant":
        return emit_crop(
            clone_layer_with(rewriter, layer, x, *fill_value, *dynamic_pads, pads=pads_parameter)
        )
    return clone_layer_with(rewriter, layer, emit_crop(x), *dynamic_pads, pads=pads_parameter)


def _emit_source_indices(coordinates: Expression, input_size: Expression, mode: str) -> Expression:
    """Emit the input index that padding with `mode` copies to each of `coordinates`."""
    last_index = input_size - 1
    if mode == "edge":
        return coordinates.min(last_index).max(0)
    if mode == "wrap":
        return coordinates.mod(input_size.max(1)).max(0)
    return (last_index - (coordinates.mod((last_index * 2).max(1)) - last_index).abs()).max(0)


@register_decomposition("dynamic_pad_gather", "pad")
def decompose_dynamic_pad_gather(layer: PadLayer, rewriter: LayerRewriter) -> Replacement:
    """Rewrite reflect, edge and wrap padding as gathers. Requires non-negative pads."""
    x: SSAValue = layer.input
    pads = get_parameter_sizes(rewriter, layer, layer.pads)
    is_dynamic = None in layer.pads + get_slot_sizes(x, layer.axes)
    if layer.mode == "constant" or not is_dynamic or any(map(_is_size_possibly_negative, pads)):
        return None
    for slot, leading_pad, trailing_pad in reversed(
        list(zip(layer.axes, pads, pads[len(layer.axes) :]))
    ):
        if (leading_pad, trailing_pad) == (0, 0):
            continue
        input_size = emit_size(rewriter, x, slot)
        if not any(
            isinstance(extent, Expression) for extent in (input_size, leading_pad, trailing_pad)
        ):
            x = clone_layer_with(rewriter, layer, x, axes=(slot,), pads=(leading_pad, trailing_pad))
            continue
        coordinates = emit_index_vector(
            rewriter, input_size + leading_pad + trailing_pad, C, "int32"
        )
        coordinates -= emit_scalar_size(rewriter, leading_pad).cast("int32")
        source_indices = _emit_source_indices(
            coordinates, emit_scalar_size(rewriter, input_size).cast("int32"), layer.mode
        )
        x = rewriter.emit("gather", x, source_indices.value, axis=slot)
    return x


def _emit_window_pads(layer: WindowLayer, rewriter: LayerRewriter) -> list[Size]:
    """Emit the pads that `layer.auto_pad` implies: all leading pads, then all trailing pads."""
    leading_pads, trailing_pads = [], []
    for axis, (slot, stride) in enumerate(zip(layer.spatial_slots, layer.strides)):
        input_size = 1 if stride == 1 else emit_size(rewriter, layer.input, slot)
        last_window_start = divide_size(input_size + (stride - 1), stride) * stride - stride
        total_padding = _clamp_negative_size(
            last_window_start + layer.window.get_effective_size(axis) - input_size
        )
        half_padding = divide_size(total_padding, 2)
        smaller_pad, larger_pad = (
            _clamp_negative_size(half_padding),
            _clamp_negative_size(total_padding - half_padding),
        )
        leading_pads.append(smaller_pad if layer.auto_pad == "SAME_UPPER" else larger_pad)
        trailing_pads.append(larger_pad if layer.auto_pad == "SAME_UPPER" else smaller_pad)
    return leading_pads + trailing_pads


def _is_output_size_ambiguous(layer: WindowLayer) -> bool:
    """Return whether `layer` is a dilated pool with `auto_pad`.

    ONNX Runtime and the ONNX specification disagree on the output size of such a pool.
    """
    return isinstance(layer, PoolLayer) and layer.is_dilated and layer.auto_pad != "NOTSET"


@register_decomposition("dynamic_auto_pad", "conv", "lp_pool")
def decompose_dynamic_auto_pad(layer: WindowLayer, rewriter: LayerRewriter) -> Replacement:
    """Move SAME padding into a `pad` layer whose pads are computed at run time."""
    if layer.auto_pad == "NOTSET" or _is_output_size_ambiguous(layer):
        return None
    x, *weights = layer.operands
    padded_input = emit_dynamic_pad(
        rewriter, x, layer.spatial_slots, _emit_window_pads(layer, rewriter)
    )
    parameter_overrides = {"ceil_mode": False} if isinstance(layer, PoolLayer) else {}
    return clone_layer_with(
        rewriter, layer, padded_input, *weights, auto_pad="NOTSET", **parameter_overrides
    )


@register_decomposition("dynamic_pool_pads", "max_pool", "avg_pool")
def decompose_dynamic_pool_pads(layer: PoolLayer, rewriter: LayerRewriter) -> Replacement:
    """Move padding into a `pad` layer.

    Without `count_include_pad`, the average is divided by the unpadded fraction of its window.
    """
    has_auto_pad = layer.auto_pad != "NOTSET"
    if (
        _is_output_size_ambiguous(layer)
        or not (has_auto_pad or any(layer.pads))
        or (layer.ceil_mode and not has_auto_pad)
    ):
        return None
    x, slots, dtype = layer.input, layer.spatial_slots, get_dtype(layer.result)
    pads = _emit_window_pads(layer, rewriter) if has_auto_pad else layer.pads

    def emit_pool(value: SSAValue, *fill_value: SSAValue) -> SSAValue:
        padded_input = emit_dynamic_pad(rewriter, value, slots, pads, *fill_value)
        return clone_layer_with(
            rewriter, layer, padded_input, pads=(), auto_pad="NOTSET", ceil_mode=False
        )

    if not isinstance(layer, AvgPoolLayer):
        min_value = -np.inf if is_float(dtype) else np.iinfo(dtype).min
        return emit_pool(x, rewriter.emit_constant(min_value, dtype))
    if layer.count_include_pad:
        return emit_pool(x)
    spatial_sizes = make_slot_shape([emit_size(rewriter, x, slot) for slot in slots], slots)
    all_ones_tensor = emit_dynamic_expand(rewriter, rewriter.emit_constant(1, dtype), spatial_sizes)
    # A window without any input element has the average 0.
    unpadded_fractions = Expression(rewriter, emit_pool(all_ones_tensor)).max(
        0.5 / prod(layer.kernel)
    )
    return rewriter.emit("div", emit_pool(x), unpadded_fractions.value)
