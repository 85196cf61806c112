"""The costs of XNNPACK's kernels, in units of one multiply-add of a large matrix product.

The costs select among equivalent rewrites. Each is the mean of measurements on x86 with AVX2 and
AVX-512, so that the output file does not depend on the host or on one vector width.
"""

from bisect import bisect
from functools import cache
from math import ceil

from opt_tool.targets.litert.profiles import XNNPACK_PROFILE

TILE_WIDTH = XNNPACK_PROFILE.tile_width
"""The number of output channels that the widest matrix product kernel computes per iteration."""
MIN_SPEEDUP = 1.15
"""The minimum estimated speedup of a rewrite. A lower speedup is within the cost model's error."""
OPERATOR_COST = 20_000
"""The fixed cost of invoking an operator."""

_TILE_WIDTHS = (TILE_WIDTH // 2, TILE_WIDTH)  # AVX2 and AVX-512
_HALF_TILE_SLOWDOWN = 1.33  # fewer outputs than one tile use a kernel of half the width
_DENSE_HALF_TILE_SLOWDOWN = 1.2  # the same kernel on many output channels, measured with AVX2 only
_INDIRECT_INPUT_COST = 3  # the cost of an indirect pixel load, in input channels
_MIN_FULL_WIDTH_SPEEDUP = 1.03
_WEIGHT_LOAD_COST = 20
_MEAN_UNUSED_TILE_ROW_COUNT = 2  # a kernel computes 5 to 7 rows per iteration
_CACHE_SIZES = (300_000, 4_000_000)  # in elements
_ELEMENT_COSTS = (8, 12, 22)  # per element: within each of `_CACHE_SIZES`, and above both


def _get_tiled_cost(output_channel_count: int, tile_width: int, has_taps: bool) -> float:
    half_width = tile_width // 2
    if output_channel_count <= half_width or (has_taps and output_channel_count < tile_width):
        return ceil(output_channel_count / half_width) * half_width * _HALF_TILE_SLOWDOWN
    return ceil(output_channel_count / tile_width) * tile_width


@cache
def get_gemm_cost(output_channel_count: int, *, has_taps: bool = False) -> int:
    """Return the cost of multiplying one input element into `output_channel_count` output channels.

    With `has_taps`, return the cost of the kernel for convolutions larger than 1x1.
    """
    tiled_costs = [_get_tiled_cost(output_channel_count, width, has_taps) for width in _TILE_WIDTHS]
    return round(sum(tiled_costs) / len(tiled_costs))


def _get_dense_tiled_cost(output_channel_count: int, tile_width: int) -> float:
    """Return the cost per input element of XNNPACK's fully connected operator.

    The operator selects the kernel of half `tile_width` if that kernel computes fewer unused output
    channels, and the full width would leave more than 1% unused.
    """
    full_width_channel_count, half_width_channel_count = (
        ceil(output_channel_count / width) * width for width in (tile_width, tile_width // 2)
    )
    is_half_width = (
        half_width_channel_count < full_width_channel_count > 1.01 * output_channel_count
    )
    return (
        half_width_channel_count * _DENSE_HALF_TILE_SLOWDOWN
        if is_half_width
        else full_width_channel_count
    )


def get_full_width_saving(input_channel_count: int, output_channel_count: int) -> float:
    """Return the cost per pixel that XNNPACK's convolution saves over its fully connected operator.

    The result is 0 unless the speedup is at least `_MIN_FULL_WIDTH_SPEEDUP` both with AVX2 and on
    average. From `TILE_WIDTH` output channels, the convolution selects the full-width kernel.
    """
    if output_channel_count < TILE_WIDTH:
        return 0
    dense_costs = [
        input_channel_count * _get_dense_tiled_cost(output_channel_count, width)
        for width in _TILE_WIDTHS
    ]
    conv_costs = [
        (input_channel_count + _INDIRECT_INPUT_COST) * ceil(output_channel_count / width) * width
        for width in _TILE_WIDTHS
    ]
    min_speedup = min(dense_costs[0] / conv_costs[0], sum(dense_costs) / sum(conv_costs))
    mean_saving = (sum(dense_costs) - sum(conv_costs)) / len(_TILE_WIDTHS)
    return mean_saving if min_speedup >= _MIN_FULL_WIDTH_SPEEDUP else 0


def get_conv_cost(
    pixel_count: int, tap_count: int, input_channel_count: int, output_channel_count: int
) -> int:
    """Return the cost of `pixel_count` result pixels of an ungrouped convolution.

    Loading the input pointer of a tap costs as much as one more input channel.
    """
    has_taps = tap_count > 1
    pixel_cost = (input_channel_count + has_taps) * get_gemm_cost(
        output_channel_count, has_taps=has_taps
    )
    weight_load_cost = input_channel_count * output_channel_count * _WEIGHT_LOAD_COST
    return tap_count * ((pixel_count + _MEAN_UNUSED_TILE_ROW_COUNT) * pixel_cost + weight_load_cost)


def get_elementwise_cost(element_count: int) -> int:
    """Return the cost of one pass over `element_count` elements."""
    return element_count * _ELEMENT_COSTS[bisect(_CACHE_SIZES, element_count)]


def get_operator_cost(element_count: int) -> int:
    """Return the cost of an elementwise operator or a copy with `element_count` results."""
    return OPERATOR_COST + get_elementwise_cost(element_count)
