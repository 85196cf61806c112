"""Decompositions of pools into unpadded, undilated 2D pools without `ceil_mode`."""

from functools import reduce
from math import prod

import numpy as np

from opt_tool.dialects.barracuda.slots import D, H, N
from opt_tool.dialects.barracuda.spatial import AvgPoolLayer, LpPoolLayer, MaxPoolLayer, PoolLayer
from opt_tool.dialects.core.tensors import Array, get_dtype, get_ranked_shape, is_float
from opt_tool.dialects.core.windows import Window
from opt_tool.transforms.decomposition.convolution import (
    emit_tap_slices,
    merge_depth_into_batch,
    merge_height_into_width,
)
from opt_tool.transforms.decomposition.limits import SMALL_TABLE_SIZE, require_table_size
from opt_tool.transforms.decomposition.registry import register_decomposition
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import (
    clone_layer_with,
    emit_chain,
    emit_pad,
    make_slot_vector,
    replace_dims,
)
from opt_tool.transforms.rewriting.driver import Replacement
from opt_tool.transforms.rewriting.sizes import (
    emit_dynamic_reshape,
    emit_size,
    emit_sizes,
)


def compute_floor_pads(window: Window) -> tuple[int, ...]:
    """Return the pads with which `ceil_mode=False` yields the same windows as `window`."""
    if not window.ceil_mode:
        return window.pads
    spatial_rank = len(window.kernel)
    trailing_pads = (
        min(trailing_pad + window.strides[axis], window.get_effective_size(axis)) - 1
        for axis, trailing_pad in enumerate(window.pads[spatial_rank:])
    )
    return (*window.pads[:spatial_rank], *trailing_pads)


def compute_required_pads(layer: PoolLayer) -> tuple[int, ...]:
    """Return `compute_floor_pads` without the `ceil_mode` padding that no window reads."""
    window, input_shape, spatial_rank = (
        layer.window,
        get_ranked_shape(layer.input),
        layer.get_spatial_rank(),
    )
    pads = list(compute_floor_pads(window))
    for axis, slot in enumerate(layer.spatial_slots):
        if (input_size := input_shape[slot]) is not None:
            max_window_start = (
                input_size
                + pads[axis]
                + pads[axis + spatial_rank]
                - window.get_effective_size(axis)
            )
            unused_pad_size = max_window_start % window.strides[axis]
            min_pad = min(window.pads[axis + spatial_rank], pads[axis + spatial_rank])
            pads[axis + spatial_rank] = max(pads[axis + spatial_rank] - unused_pad_size, min_pad)
    return tuple(pads)


def _is_padding_counted(layer: PoolLayer) -> bool:
    return isinstance(layer, AvgPoolLayer) and layer.count_include_pad


@register_decomposition("count_include_pad", "avg_pool")
def decompose_count_include_pad(layer: AvgPoolLayer, rewriter: LayerRewriter) -> Replacement:
    """Move explicit pads into a `pad` layer. `count_include_pad` excludes `ceil_mode` padding."""
    if not layer.count_include_pad or layer.auto_pad != "NOTSET":
        return None
    required_pads = compute_required_pads(layer)
    zero_pads = tuple(map(min, required_pads, layer.window.pads))
    remaining_pads = tuple(
        required_pad - zero_pad for required_pad, zero_pad in zip(required_pads, zero_pads)
    )
    x = emit_pad(rewriter, layer.input, layer.spatial_slots, zero_pads)
    pads = remaining_pads if any(remaining_pads) else ()
    return clone_layer_with(rewriter, layer, x, pads=pads, ceil_mode=False, count_include_pad=False)


@register_decomposition("ceil_mode", "max_pool", "avg_pool", "lp_pool")
def decompose_ceil_mode(layer: PoolLayer, rewriter: LayerRewriter) -> Replacement:
    """Replace `ceil_mode` with end padding. Requires `count_include_pad=False`."""
    if not layer.ceil_mode or layer.auto_pad != "NOTSET" or _is_padding_counted(layer):
        return None
    return clone_layer_with(
        rewriter, layer, *layer.operands, pads=compute_required_pads(layer), ceil_mode=False
    )


@register_decomposition("pool_pads", "max_pool", "avg_pool")
def decompose_pool_pads(layer: PoolLayer, rewriter: LayerRewriter) -> Replacement:
    """Move padding into a `pad` layer. Rescaling an average requires static spatial sizes."""
    if not any(layer.pads) or layer.ceil_mode or layer.auto_pad != "NOTSET":
        return None
    x, dtype = layer.input, get_dtype(layer.result)
    if isinstance(layer, MaxPoolLayer):
        min_value = rewriter.emit_constant(
            (np.finfo if is_float(dtype) else np.iinfo)(dtype).min, dtype
        )
        padded_input = emit_pad(rewriter, x, layer.spatial_slots, layer.pads, min_value)
        return clone_layer_with(rewriter, layer, padded_input, pads=())
    y = clone_layer_with(
        rewriter, layer, emit_pad(rewriter, x, layer.spatial_slots, layer.pads), pads=()
    )
    if _is_padding_counted(layer):
        return y
    if (tap_counts := count_averaged_taps(layer)) is None:
        return None
    rescale_factors = [
        kernel_size / tap_count for kernel_size, tap_count in zip(layer.kernel, tap_counts)
    ]
    if prod(factor.size for factor in rescale_factors) <= SMALL_TABLE_SIZE:
        rescale_factors = [reduce(np.multiply, rescale_factors)]
    return emit_chain(
        rewriter, "mul", [y, *(rewriter.emit_constant(factor, dtype) for factor in rescale_factors)]
    )


def count_averaged_taps(layer: PoolLayer) -> list[Array] | None:
    """Count the taps that each window averages, per axis.

    Return None if a count depends on a dynamic size.
    """
    window, tap_counts, required_pads = layer.window, [], compute_required_pads(layer)
    for axis, slot in enumerate(layer.spatial_slots):
        input_size = get_ranked_shape(layer.input)[slot]
        window_count = layer.infer_result_types()[0].shape[slot]
        kernel_size, dilation = window.kernel[axis], window.dilations[axis]
        leading_pad, trailing_pad = (
            window.get_padding(axis) if _is_padding_counted(layer) else (0, 0)
        )
        if (
            required_pads[axis] <= leading_pad
            and required_pads[axis + len(layer.spatial_slots)] <= trailing_pad
        ):
            tap_counts.append(np.array(kernel_size))
            continue
        if input_size is None or window_count is None:
            return None
        require_table_size(layer, window_count)
        window_starts = np.arange(window_count) * window.strides[axis] - window.pads[axis]
        first_tap_indices = np.maximum(-((window_starts + leading_pad) // dilation), 0)
        last_tap_indices = np.minimum(
            (input_size + trailing_pad - 1 - window_starts) // dilation, kernel_size - 1
        )
        tap_counts.append(
            make_slot_vector(slot, np.maximum(last_tap_indices - first_tap_indices + 1, 1))
        )
    return tap_counts


@register_decomposition("pool_taps", "max_pool", "avg_pool")
def decompose_pool_taps(layer: PoolLayer, rewriter: LayerRewriter) -> Replacement:
    """Rewrite a pool as the maximum or mean of one slice per tap. Requires no padding."""
    if any(layer.pads) or layer.ceil_mode or layer.auto_pad != "NOTSET":
        return None
    tap_slices = emit_tap_slices(rewriter, layer, layer.input)
    if isinstance(layer, MaxPoolLayer):
        return emit_chain(rewriter, "max", tap_slices)
    tap_sum = emit_chain(rewriter, "add", tap_slices)
    return rewriter.emit(
        "div", tap_sum, rewriter.emit_constant(prod(layer.kernel), get_dtype(tap_sum))
    )


@register_decomposition("pool_3d", "max_pool", "avg_pool")
def decompose_pool_3d(layer: PoolLayer, rewriter: LayerRewriter) -> Replacement:
    """Emit a 2D pool over H and W, followed by a pool over D."""
    if layer.get_spatial_rank() != 3 or layer.auto_pad != "NOTSET":
        return None
    y, window, sizes = layer.input, layer.window, emit_sizes(rewriter, layer.input)
    if not (window.is_identity(1) and window.is_identity(2)):
        parameter_overrides = window.select_axes(1, 2).get_parameters() | {
            "kernel": layer.kernel[1:]
        }
        y = clone_layer_with(
            rewriter, layer, merge_depth_into_batch(rewriter, y), **parameter_overrides
        )
        sizes = emit_sizes(rewriter, y, {N: sizes[N], D: sizes[D]})
    if not window.is_identity(0):
        parameter_overrides = window.select_axes(0, None).get_parameters() | {
            "kernel": (layer.kernel[0], 1)
        }
        y = clone_layer_with(
            rewriter, layer, merge_height_into_width(rewriter, y, sizes), **parameter_overrides
        )
        sizes = replace_dims(sizes, {D: emit_size(rewriter, y, H)})
    return emit_dynamic_reshape(rewriter, y, sizes)


@register_decomposition("lp_pool")
def decompose_lp_pool(layer: LpPoolLayer, rewriter: LayerRewriter) -> Replacement:
    """Emit (avg_pool(|x|^p) * tap count)^(1/p). Requires explicit pads."""
    if layer.auto_pad != "NOTSET":
        return None
    x, dtype = layer.input, get_dtype(layer.result)
    powers = rewriter.emit("pow", rewriter.emit("abs", x), rewriter.emit_constant(layer.p, dtype))
    padded_input = emit_pad(rewriter, powers, layer.spatial_slots, compute_required_pads(layer))
    window_parameters = {name: getattr(layer, name) for name in ("kernel", "strides", "dilations")}
    mean = rewriter.emit("avg_pool", padded_input, **window_parameters)
    tap_sum = rewriter.emit("mul", mean, rewriter.emit_constant(prod(layer.kernel), dtype))
    return rewriter.emit("pow", tap_sum, rewriter.emit_constant(1 / layer.p, dtype))
