"""Depthwise convolutions as sums over rectangular tiles of their kernels.

XNNPACK has depthwise microkernels for 3, 4, 9 and 25 taps. With more taps, or with a depth
multiplier, XNNPACK uses a much slower code path. It pads other kernels with zero weights, which
multiply pixels outside the receptive field.
"""

from functools import cache
from itertools import product
from operator import sub
from typing import NamedTuple

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.layer import get_element_count
from opt_tool.dialects.barracuda.slots import C, H, N, W, get_slot_sizes, make_slot_shape
from opt_tool.dialects.barracuda.spatial import ConvLayer
from opt_tool.dialects.core.tensors import Array, get_ranked_shape
from opt_tool.targets.litert.xnnpack.conv2d import (
    Conv2D,
    emit_concat,
    emit_conv2d,
    emit_weights,
    get_static_size,
    get_stored_array,
    has_finite_constants,
    is_finite_array,
    match_conv,
    match_general_conv,
)
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import (
    emit_activation,
    emit_chain,
    emit_pad,
    emit_slice,
    emit_transpose,
    is_reshapable,
)
from opt_tool.transforms.rewriting.driver import Replacement, Rules

MULTIPLIER_RULES = Rules("barracuda")
DILATED_TILE_RULES = Rules("barracuda")
EXACT_RULES = Rules("barracuda")
FAST_MATH_RULES = Rules("barracuda")

MICROKERNEL_TAP_COUNTS = (3, 4, 9, 25)
_MAX_TAP_COUNT = max(MICROKERNEL_TAP_COUNTS)
_MAX_DEPTH_MULTIPLIER = 4  # more outputs per group fill the matrix product kernel sufficiently
_MIN_GROUP_COUNT = 8
_TILE_SIZES = (1, 2, 3, 4, 5, 9, 25)  # the heights and widths of tiles that fill a microkernel
_DILATED_TILES = (
    (range(1, 6), range(1, 6)),
    (range(0, 7, 3), range(0, 7, 3)),
    (range(0, 7, 6), range(1, 5, 3)),
    (range(0, 7, 6), range(2, 6, 3)),
    (range(1, 5, 3), range(0, 7, 6)),
    (range(2, 6, 3), range(0, 7, 6)),
)
"""The rows and columns of six tiles that cover a 7x7 kernel. The first two share the center tap."""


class _Rectangle(NamedTuple):
    row: int
    column: int
    height: int
    width: int


class _KernelTile(NamedTuple):
    """A rectangle of kernel taps, and its input padding. Negative pads crop."""

    weights: Array
    pads: tuple[int, ...]


def _extract_tiles(conv: Conv2D, rectangles: list[_Rectangle]) -> list[_KernelTile]:
    """Return the tile of `conv` in each of `rectangles`, except tiles that read only padding."""
    tiles = []
    for row, column, height, width in rectangles:
        tile_weights = conv.weights[:, row : row + height, column : column + width]
        end_indices = row + tile_weights.shape[1], column + tile_weights.shape[2]
        trailing_tap_counts = (
            axis_size - end_index for axis_size, end_index in zip(conv.window.kernel, end_indices)
        )
        pads = tuple(
            pad_width - tap_count * dilation
            for pad_width, tap_count, dilation in zip(
                conv.window.pads, (row, column, *trailing_tap_counts), conv.window.dilations * 2
            )
        )
        if all(
            axis_size is None or axis_size + min(leading_pad, 0) + min(trailing_pad, 0) > 0
            for axis_size, leading_pad, trailing_pad in zip(
                get_slot_sizes(conv.input, (H, W)), pads, pads[2:]
            )
        ):
            tiles.append(_KernelTile(tile_weights, pads))
    return tiles


def _emit_tile_conv(
    rewriter: LayerRewriter, conv: Conv2D, tile: _KernelTile, *bias: SSAValue
) -> SSAValue:
    return emit_conv2d(
        rewriter,
        conv.input,
        tile.weights,
        *bias,
        strides=conv.window.strides,
        dilations=conv.window.dilations,
        pads=tile.pads,
        groups=len(tile.weights),
    )


@MULTIPLIER_RULES("conv")
def split_depth_multiplier(layer: ConvLayer, rewriter: LayerRewriter) -> Replacement:
    """Emit a depthwise convolution for each output of a group, and interleave their channels.

    Requires one input channel per group, and at most `_MAX_DEPTH_MULTIPLIER` outputs.
    """
    group_count = layer.groups
    depth_multiplier = get_static_size(layer.weights, N) // group_count
    if group_count < _MIN_GROUP_COUNT or not 1 < depth_multiplier <= _MAX_DEPTH_MULTIPLIER:
        return None
    if get_static_size(layer.weights, C) != 1 or (conv := match_general_conv(layer)) is None:
        return None
    bias_arrays = [get_stored_array(value) for value in conv.bias]
    if not has_finite_constants(conv) or not is_reshapable(layer.result):
        return None
    multiplier_results = [
        _emit_tile_conv(
            rewriter,
            conv,
            _KernelTile(conv.weights[multiplier_index::depth_multiplier], conv.window.pads),
            *(
                emit_weights(rewriter, array.ravel()[multiplier_index::depth_multiplier], (C,))
                for array in bias_arrays
                if array is not None
            ),
        )
        for multiplier_index in range(depth_multiplier)
    ]
    result_shape = get_ranked_shape(layer.result)
    stacked_sizes = get_element_count(result_shape[:C]), depth_multiplier, group_count
    stacked_results = rewriter.emit_reshape(
        emit_concat(rewriter, multiplier_results, C), make_slot_shape(stacked_sizes, (H, W, C))
    )
    interleaved_results = emit_transpose(rewriter, stacked_results, {W: C, C: W})
    return emit_activation(
        rewriter, layer, rewriter.emit_reshape(interleaved_results, result_shape)
    )


@FAST_MATH_RULES("conv")
def split_large_kernel(layer: ConvLayer, rewriter: LayerRewriter) -> Replacement:
    """Split into tiles of at most `_MAX_TAP_COUNT` taps, which need not fill a microkernel."""
    kernel_height, kernel_width = (get_static_size(layer.weights, slot) for slot in (H, W))
    if (
        not layer.is_depthwise
        or kernel_height * kernel_width <= _MAX_TAP_COUNT
        or (conv := match_general_conv(layer)) is None
    ):
        return None
    tile_width = min(kernel_width, _MAX_TAP_COUNT)
    tile_height = _MAX_TAP_COUNT // tile_width
    tile_origins = product(range(0, kernel_height, tile_height), range(0, kernel_width, tile_width))
    tiles = _extract_tiles(
        conv, [_Rectangle(*tile_origin, tile_height, tile_width) for tile_origin in tile_origins]
    )
    tile_results = [
        _emit_tile_conv(rewriter, conv, tile, *([] if index else conv.bias))
        for index, tile in enumerate(tiles)
    ]
    return (
        emit_activation(rewriter, layer, emit_chain(rewriter, "add", tile_results))
        if tile_results
        else None
    )


@cache
def _tile_kernel(kernel_height: int, kernel_width: int) -> list[_Rectangle]:
    """Partition a kernel by guillotine cuts into full microkernels and single taps."""
    cost_by_shape: dict[tuple[int, int], int] = {}
    partition_by_shape: dict[tuple[int, int], tuple[_Rectangle, _Rectangle]] = {}
    for tile_shape in product(range(1, kernel_height + 1), range(1, kernel_width + 1)):
        height, width = tile_shape
        if height * width in (1, *MICROKERNEL_TAP_COUNTS):
            # A single tap costs twice as much, because it also copies its input.
            cost_by_shape[tile_shape] = 1 if height * width > 1 else 2
            continue
        candidate_partitions = [
            (
                _Rectangle(0, 0, tile_size, width),
                _Rectangle(tile_size, 0, height - tile_size, width),
            )
            for tile_size in _TILE_SIZES
            if tile_size < height
        ] + [
            (
                _Rectangle(0, 0, height, tile_size),
                _Rectangle(0, tile_size, height, width - tile_size),
            )
            for tile_size in _TILE_SIZES
            if tile_size < width
        ]
        cost_by_shape[tile_shape], partition_by_shape[tile_shape] = min(
            (
                sum(
                    cost_by_shape[child_rectangle.height, child_rectangle.width]
                    for child_rectangle in partition
                ),
                partition,
            )
            for partition in candidate_partitions
        )
    worklist, rectangles = [_Rectangle(0, 0, kernel_height, kernel_width)], []
    while worklist:
        rectangle = worklist.pop()
        if child_rectangles := partition_by_shape.get((rectangle.height, rectangle.width)):
            worklist += (
                child_rectangle._replace(
                    row=rectangle.row + child_rectangle.row,
                    column=rectangle.column + child_rectangle.column,
                )
                for child_rectangle in child_rectangles
            )
        else:
            rectangles.append(rectangle)
    return sorted(rectangles)


def _emit_single_tap(rewriter: LayerRewriter, conv: Conv2D, tile: _KernelTile) -> SSAValue:
    strided_slices = {
        slot: slice(None, None, step) for slot, step in zip((H, W), conv.window.strides)
    }
    tap_input = emit_slice(
        rewriter, emit_pad(rewriter, conv.input, (H, W), tile.pads), strided_slices
    )
    return rewriter.emit("mul", tap_input, emit_weights(rewriter, tile.weights.ravel(), (C,)))


def _is_tiling_required(layer: ConvLayer) -> bool:
    output_channel_count, kernel_height, kernel_width, input_channel_count = (
        get_static_size(layer.weights, slot) for slot in (N, H, W, C)
    )
    tap_count = kernel_height * kernel_width
    if (
        input_channel_count != 1
        or output_channel_count != layer.groups
        or tap_count in (0, *MICROKERNEL_TAP_COUNTS)
    ):
        return False
    return tap_count < _MAX_TAP_COUNT or layer.is_depthwise


@DILATED_TILE_RULES("conv")
def split_into_dilated_tiles(layer: ConvLayer, rewriter: LayerRewriter) -> Replacement:
    """Split a 7x7 kernel into `_DILATED_TILES`. Requires finite float32 constants.

    Every tile extends across the center, so with centered padding no tile needs a cropped copy of
    the input. Each tile adds `bias / len(_DILATED_TILES)`.
    """
    if not layer.is_depthwise or get_slot_sizes(layer.weights, (H, W)) != (7, 7):
        return None
    if (conv := match_conv(layer)) is None or len(conv.weights) != layer.groups:
        return None
    if min(conv.window.pads) < 2 or not has_finite_constants(conv):
        return None
    weights = conv.weights.copy()
    weights[:, 3, 3] /= 2
    tile_bias = [
        rewriter.emit_constant(array.astype("float32") / len(_DILATED_TILES))
        for array in map(get_stored_array, conv.bias)
        if array is not None
    ]
    tile_results = []
    for row_indices, column_indices in _DILATED_TILES:
        omitted_tap_counts = (
            row_indices[0],
            column_indices[0],
            6 - row_indices[-1],
            6 - column_indices[-1],
        )
        tile_results.append(
            emit_conv2d(
                rewriter,
                conv.input,
                weights.take(row_indices, axis=1).take(column_indices, axis=2),
                *tile_bias,
                strides=conv.window.strides,
                dilations=(row_indices.step, column_indices.step),
                pads=tuple(map(sub, conv.window.pads, omitted_tap_counts)),
                groups=layer.groups,
            )
        )
    return emit_activation(rewriter, layer, emit_chain(rewriter, "add", tile_results))


@EXACT_RULES("conv")
def tile_with_microkernels(layer: ConvLayer, rewriter: LayerRewriter) -> Replacement:
    """Split the kernel into tiles that fill a microkernel. Requires finite, constant weights.

    A convolution without a bias would store a zero bias in the file. So all tiles share the bias,
    and every second tile has negated weights and is subtracted, which cancels the duplicate bias.
    A computed or non-finite bias does not cancel, and is added to the sum of the tiles instead.
    """
    if not _is_tiling_required(layer) or (conv := match_general_conv(layer)) is None:
        return None
    if not is_finite_array(conv.weights):
        return None
    if not (tiles := _extract_tiles(conv, _tile_kernel(*conv.window.kernel))):
        return None
    shared_bias = conv.bias if has_finite_constants(conv) else []
    tile_sum: SSAValue | None = None
    is_bias_included = False
    for tile in tiles:
        layer_kind = "add"
        if tile.weights.shape[1:3] == (1, 1):
            tile_result = _emit_single_tap(rewriter, conv, tile)
        else:
            if is_bias_included:
                layer_kind, tile = "sub", tile._replace(weights=-tile.weights)
            tile_result = _emit_tile_conv(rewriter, conv, tile, *shared_bias)
            is_bias_included = bool(shared_bias) and not is_bias_included
        tile_sum = (
            tile_result if tile_sum is None else rewriter.emit(layer_kind, tile_sum, tile_result)
        )
    assert tile_sum is not None
    tile_sum = tile_sum if is_bias_included else emit_chain(rewriter, "add", [tile_sum, *conv.bias])
    return emit_activation(rewriter, layer, tile_sum)
