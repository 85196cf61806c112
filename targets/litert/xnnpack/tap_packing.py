"""Exact rewrites of convolutions whose channel counts are below XNNPACK's matrix product tile.

With few output channels, the taps become the outputs of one matrix product, and shifted slices of
its result are summed. With few input channels, the pixels within a stride become channels.
"""

from collections.abc import Iterator
from math import ceil, gcd, prod
from typing import NamedTuple

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.slots import C, D, H, N, W
from opt_tool.dialects.barracuda.spatial import ConvLayer
from opt_tool.dialects.core.tensors import get_ranked_shape
from opt_tool.targets.litert.size_estimates import estimate_shape
from opt_tool.targets.litert.xnnpack.conv2d import (
    StaticConv2D,
    emit_conv2d,
    emit_interleave,
    emit_weights,
    get_static_size,
    is_finite_array,
    is_ungrouped_spatial_conv,
    match_static_conv,
)
from opt_tool.targets.litert.xnnpack.cost_model import (
    MIN_SPEEDUP,
    OPERATOR_COST,
    TILE_WIDTH,
    get_conv_cost,
    get_elementwise_cost,
    get_operator_cost,
)
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import (
    emit_activation,
    emit_chain,
    emit_pad,
    emit_slice,
    replace_dims,
)
from opt_tool.transforms.rewriting.driver import Replacement, Rules

RULES = Rules("barracuda")

_MAX_PHASE_COUNT = 16
_MAX_PRODUCT_CHANNEL_COUNT = 256
_MAX_SLICE_COUNT = 32
_MAX_FOLDED_CHANNEL_COUNT = 4
_CHUNK_COPY_COST = 300  # a slice or concatenation of channels calls a kernel for each pixel
# The matrix product kernel computes 5 to 7 rows at once, and each tap is a row.
_MEAN_UNUSED_TAP_COUNT = 3


class _Packing(NamedTuple):
    """A partition of each kernel row of `conv` into blocks of `block_width` adjacent taps.

    The matrix product reads the pixels of one block, and has outputs for each block of the kernel.
    """

    conv: StaticConv2D
    block_width: int

    @property
    def block_count(self) -> int:
        """The number of blocks in a kernel row."""
        return self.conv.window.kernel[1] // self.block_width

    @property
    def phase_count(self) -> int:
        """The number of strides per block. The blocks of one phase do not overlap in the input."""
        return self.block_width // self.conv.window.strides[1]

    @property
    def product_sizes(self) -> tuple[int, int]:
        """The height and width of the matrix product's result."""
        height, width = self.conv.result_sizes
        phase_width = ceil(width / self.phase_count) + self.block_count - 1
        return height + self.conv.window.kernel[0] - 1, phase_width * self.phase_count

    @property
    def is_planar(self) -> bool:
        """Whether the blocks are in slot D instead of C.

        With one output channel, slot D avoids a transpose.
        """
        return len(self.conv.weights) == 1


def _get_prime_factors(positive_integer: int) -> list[int]:
    factor = next(
        (divisor for divisor in range(2, positive_integer + 1) if positive_integer % divisor == 0),
        None,
    )
    return [] if factor is None else [factor, *_get_prime_factors(positive_integer // factor)]


def _is_packing_bounded(packing: _Packing) -> bool:
    """Return whether `packing` is within `_MAX_PRODUCT_CHANNEL_COUNT` and `_MAX_SLICE_COUNT`."""
    output_channel_count, kernel_height, *_ = packing.conv.weights.shape
    block_count = kernel_height * packing.block_count
    return (
        block_count * output_channel_count <= _MAX_PRODUCT_CHANNEL_COUNT
        and sum(_get_prime_factors(block_count)) <= _MAX_SLICE_COUNT
    )


def _estimate_packed_cost(packing: _Packing, batch_size: int) -> int:
    output_channel_count, kernel_height, _, input_channel_count = packing.conv.weights.shape
    pixel_count = batch_size * prod(packing.product_sizes)
    block_size = packing.block_width * input_channel_count
    product_channel_count = kernel_height * packing.block_count * output_channel_count
    copy_cost = pixel_count * _CHUNK_COPY_COST
    if packing.is_planar:  # XNNPACK also transposes the input into its packed format
        packed_cost = pixel_count * block_size * (product_channel_count + _MEAN_UNUSED_TAP_COUNT)
        packed_cost += 2 * get_elementwise_cost(pixel_count * block_size)
    else:
        packed_cost = get_conv_cost(pixel_count, 1, block_size, product_channel_count)
    packed_cost += 2 * get_operator_cost(pixel_count * product_channel_count)
    if packing.block_width > 1:
        input_element_count = pixel_count * block_size // packing.phase_count
        packed_cost += copy_cost + (packing.phase_count + 1) * (
            get_operator_cost(input_element_count) + 2 * OPERATOR_COST
        )
    for factor in _get_prime_factors(kernel_height) + _get_prime_factors(packing.block_count):
        product_channel_count //= factor
        packed_cost += factor * (
            2 * get_operator_cost(pixel_count * product_channel_count)
            + (0 if packing.is_planar else copy_cost)
        )
    return int(packed_cost)


def _estimate_direct_cost(conv: StaticConv2D, batch_size: int) -> int:
    output_channel_count, *kernel_shape, input_channel_count = conv.weights.shape
    pixel_count = batch_size * prod(conv.result_sizes)
    return get_conv_cost(pixel_count, prod(kernel_shape), input_channel_count, output_channel_count)


def match_narrow_conv(layer: ConvLayer) -> StaticConv2D | None:
    """Match an ungrouped, non-empty `layer` with at most `TILE_WIDTH // 2` output channels."""
    if estimate_shape(layer.result)[C] > TILE_WIDTH // 2 or not is_ungrouped_spatial_conv(layer):
        return None
    conv = match_static_conv(layer)
    return conv if conv and conv.weights.size and min(conv.result_sizes) > 0 else None


def _select_packing(conv: StaticConv2D, batch_size: int) -> _Packing | None:
    """Return the packing of minimal cost, if it is faster than `conv`.

    Requires a stride of 1 along H.
    """
    (kernel_height, kernel_width), (stride_h, stride_w) = conv.window.kernel, conv.window.strides
    packings = [
        _Packing(conv, block_width)
        for block_width in range(stride_w, _MAX_PHASE_COUNT * stride_w + 1, stride_w)
        if kernel_width % block_width == 0 and kernel_height * kernel_width > block_width
    ]
    packings = list(filter(_is_packing_bounded, packings))
    if stride_h > 1 or not packings or min(conv.window.pads) < 0:
        return None
    packing = min(packings, key=lambda candidate: _estimate_packed_cost(candidate, batch_size))
    packed_cost = _estimate_packed_cost(packing, batch_size)
    return packing if _estimate_direct_cost(conv, batch_size) > MIN_SPEEDUP * packed_cost else None


def estimate_exact_cost(conv: StaticConv2D, batch_size: int) -> int:
    """Estimate the cost of `conv` after `pack_taps`."""
    if (packing := _select_packing(conv, batch_size)) is None:
        return _estimate_direct_cost(conv, batch_size)
    return _estimate_packed_cost(packing, batch_size)


def _emit_pixel_blocks(rewriter: LayerRewriter, x: SSAValue, block_width: int) -> SSAValue:
    """Reshape each `block_width` adjacent pixels of a row of `x` to the channels of one pixel."""
    width, channel_count = (get_static_size(x, slot) for slot in (W, C))
    block_sizes = {W: width // block_width, C: channel_count * block_width}
    return rewriter.emit_reshape(x, replace_dims(get_ranked_shape(x), block_sizes))


def _emit_phases(packing: _Packing, rewriter: LayerRewriter) -> Iterator[SSAValue]:
    """Yield the padded input of each phase, with one block of pixels per column.

    Each phase is emitted directly before its user, so that all phases reuse one cached buffer.
    """
    conv, stride = packing.conv, packing.conv.window.strides[1]
    phase_width = packing.product_sizes[1] * stride
    padded_width = phase_width + packing.block_width - stride
    top_pad, left_pad, bottom_pad, _ = conv.window.pads
    right_pad = max(padded_width - left_pad - conv.input_sizes[1], 0)
    padded_input = emit_pad(
        rewriter, conv.input, (H, W), (top_pad, left_pad, bottom_pad, right_pad)
    )
    for start_column in range(0, packing.block_width, stride):
        x = emit_slice(rewriter, padded_input, {W: slice(start_column, start_column + phase_width)})
        yield _emit_pixel_blocks(rewriter, x, packing.block_width)


def _emit_products(packing: _Packing, rewriter: LayerRewriter) -> SSAValue:
    """Multiply every block of the padded input with every block of the kernel."""
    conv = packing.conv
    output_channel_count, *_, input_channel_count = conv.weights.shape
    block_weights = conv.weights.reshape(
        output_channel_count, -1, packing.block_width * input_channel_count
    )
    weight_matrix = block_weights.swapaxes(0, 1).reshape(-1, block_weights.shape[2])
    is_product_padded = packing.block_width == 1 and len(weight_matrix) < input_channel_count
    phase_inputs = [conv.input] if is_product_padded else _emit_phases(packing, rewriter)
    if packing.is_planar:
        x = emit_interleave(rewriter, list(phase_inputs), W)
        input_shape, pixel_count = (
            get_ranked_shape(x),
            get_static_size(x, H) * get_static_size(x, W),
        )
        block_products: SSAValue = rewriter.emit(
            "matmul",
            emit_weights(rewriter, weight_matrix, (W, C)),
            rewriter.emit_reshape(x, replace_dims(input_shape, {H: 1, W: pixel_count})),
            transpose_right=True,
        )
        block_products = rewriter.emit_reshape(
            block_products, replace_dims(input_shape, {D: len(weight_matrix), C: 1})
        )
    else:
        weights_value = emit_weights(rewriter, weight_matrix, (N, C))
        block_products = emit_interleave(
            rewriter, [rewriter.emit("dense", x, weights_value) for x in phase_inputs], W
        )
    return (
        emit_pad(rewriter, block_products, (H, W), conv.window.pads)
        if is_product_padded
        else block_products
    )


def _sum_shifted_blocks(
    rewriter: LayerRewriter,
    x: SSAValue,
    block_slot: int,
    spatial_slot: int,
    block_count: int,
    block_shift: int,
) -> SSAValue:
    """Split `block_slot` of `x` into `block_count` equal ranges, and sum them.

    Range k is shifted by k * `block_shift` in `spatial_slot`. The sum has one stage per prime
    factor of `block_count`, which minimizes the number of slices.
    """
    for prime_factor in _get_prime_factors(block_count):
        block_count //= prime_factor
        stage_shift, range_size = (
            block_shift * block_count,
            get_static_size(x, block_slot) // prime_factor,
        )
        slice_length = get_static_size(x, spatial_slot) - (prime_factor - 1) * stage_shift
        range_slices = [
            {
                spatial_slot: slice(k * stage_shift, k * stage_shift + slice_length),
                block_slot: slice(k * range_size, (k + 1) * range_size),
            }
            for k in range(prime_factor)
        ]
        x = emit_chain(
            rewriter, "add", (emit_slice(rewriter, x, slices) for slices in range_slices)
        )
    return x


@RULES("conv")
def pack_taps(layer: ConvLayer, rewriter: LayerRewriter) -> Replacement:
    """Emit a matrix product with outputs for every block of taps, and sums of its shifted slices.

    Requires finite weights, because the padding is not multiplied.
    """
    if (conv := match_narrow_conv(layer)) is None:
        return None
    packing = _select_packing(conv, estimate_shape(layer.result)[N])
    if packing is None or not is_finite_array(conv.weights):
        return None
    block_products, block_slot = _emit_products(packing, rewriter), D if packing.is_planar else C
    row_sum = _sum_shifted_blocks(rewriter, block_products, block_slot, H, conv.window.kernel[0], 1)
    block_sum = _sum_shifted_blocks(
        rewriter, row_sum, block_slot, W, packing.block_count, packing.phase_count
    )
    result = emit_slice(rewriter, block_sum, {W: slice(conv.result_sizes[1])})
    return emit_activation(rewriter, layer, emit_chain(rewriter, "add", [result, *conv.bias]))


@RULES("conv")
def fold_stride_into_channels(layer: ConvLayer, rewriter: LayerRewriter) -> Replacement:
    """Fold pixels into channels, which divides the kernel width and stride by their GCD."""
    if layer.groups > 1 or estimate_shape(layer.input)[C] > _MAX_FOLDED_CHANNEL_COUNT:
        return None
    if (conv := match_static_conv(layer)) is None or not conv.weights.size:
        return None
    output_channel_count, kernel_height, kernel_width, input_channel_count = conv.weights.shape
    (stride_h, stride_w), (top_pad, left_pad, bottom_pad, _) = conv.window.strides, conv.window.pads
    block_width, batch_size = gcd(kernel_width, stride_w), estimate_shape(layer.result)[N]
    folded_weights = conv.weights.reshape(
        output_channel_count, kernel_height, -1, block_width * input_channel_count
    )
    folded_cost = get_conv_cost(
        batch_size * prod(conv.result_sizes),
        prod(folded_weights.shape[1:3]),
        folded_weights.shape[3],
        output_channel_count,
    ) + 2 * get_operator_cost(batch_size * prod(conv.input_sizes) * input_channel_count)
    if block_width == 1 or _estimate_direct_cost(conv, batch_size) <= MIN_SPEEDUP * folded_cost:
        return None
    padded_width = (conv.result_sizes[1] - 1) * stride_w + kernel_width
    right_pad = max(padded_width - left_pad - conv.input_sizes[1], 0)
    padded_input = emit_pad(rewriter, conv.input, (W,), (left_pad, right_pad))
    x = emit_slice(rewriter, padded_input, {W: slice(padded_width)})
    return emit_conv2d(
        rewriter,
        _emit_pixel_blocks(rewriter, x, block_width),
        folded_weights,
        *conv.bias,
        strides=(stride_h, stride_w // block_width),
        pads=(top_pad, 0, bottom_pad, 0),
        activation=layer.activation,
    )
