"""Winograd's minimal filtering: 6 products give 4 results of a 3-tap kernel, instead of 12.

The input tile and the kernel are polynomials that are evaluated at a prefix of `_FINITE_POINTS` and
at infinity, multiplied pointwise, and interpolated. Fewer points give a lower speedup, but smaller
weights. The products along one axis are convolutions along the other, so the algorithm can recurse.

Requires fast math: every result of a tile has the rounding errors and NaNs of the whole tile.
"""

from collections.abc import Iterator
from copy import copy
from functools import cache, partial, reduce
from itertools import product
from math import ceil, prod
from operator import add
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.slots import H, N
from opt_tool.dialects.barracuda.spatial import ConvLayer
from opt_tool.dialects.core.tensors import Array
from opt_tool.targets.litert.size_estimates import estimate_shape
from opt_tool.targets.litert.xnnpack.conv2d import (
    StaticConv2D,
    emit_conv2d,
    emit_interleave,
    get_stored_array,
    is_finite_array,
    is_ungrouped_spatial_conv,
    match_general_static_conv,
)
from opt_tool.targets.litert.xnnpack.cost_model import (
    MIN_SPEEDUP,
    OPERATOR_COST,
    get_conv_cost,
    get_elementwise_cost,
)
from opt_tool.targets.litert.xnnpack.size_budget import (
    OPERATOR_BYTES,
    RewriteVariant,
    count_freed_bytes,
)
from opt_tool.transforms.rewriting.barracuda import LayerRewriter
from opt_tool.transforms.rewriting.builders import emit_activation, emit_slice
from opt_tool.transforms.rewriting.expressions import Expression

_FINITE_POINTS = (0, 1, -1, 2, -2)
_POINT_COUNTS = (4, 5, 6)  # including infinity
_INPUT_TRANSFORM_PASS_COUNT = 2.2  # the cost of a depthwise convolution, in elementwise passes
_LAYERS_PER_PRODUCT = 8  # an upper bound on the layers and constants of the transforms
_FLOAT32_BYTES = 4


class _Transform(NamedTuple):
    """The algorithm along `axis` (0 for H, 1 for W), with `point_count` products per tile."""

    axis: int
    point_count: int

    def get_tile_size(self, conv: StaticConv2D) -> int:
        """Return the number of results per tile."""
        return self.point_count + 1 - conv.window.kernel[self.axis]

    def count_tiles(self, conv: StaticConv2D) -> int:
        return ceil(conv.result_sizes[self.axis] / self.get_tile_size(conv))


class _InputFilter(NamedTuple):
    """A dilated kernel that evaluates an input tile at one point, from `start_index`."""

    start_index: int
    dilation: int
    coefficients: Array


@cache
def _get_input_filters(point_count: int) -> list[_InputFilter]:
    """Return a filter per point: the monic polynomial whose roots are the other points."""
    finite_points, input_filters = _FINITE_POINTS[: point_count - 1], []
    for point in (*finite_points, np.inf):
        coefficients = np.poly([root for root in finite_points if root != point])[::-1]
        start_index = int(np.flatnonzero(coefficients)[0])
        dilation = 1 if coefficients[start_index + 1 :: 2].any() else 2
        input_filters.append(
            _InputFilter(
                start_index, dilation, coefficients[start_index::dilation].astype(np.float32)
            )
        )
    return input_filters


def _has_bfloat16_precision(weights: Array) -> bool:
    """Return whether the low 16 bits of all weights are 0.

    Such weights give exact sums with a direct convolution, which Winograd's algorithm would round.
    """
    return not any(np.any(row.astype(np.float32).view(np.uint32) & 0xFFFF) for row in weights)


def _estimate_winograd_cost(
    conv: StaticConv2D, transforms: list[_Transform], batch_size: int
) -> int:
    output_channel_count, *kernel_shape, input_channel_count = conv.weights.shape
    input_sizes, result_sizes = list(conv.input_sizes), list(conv.result_sizes)
    conv_count, transform_cost = 1, 0.0
    for transform in transforms:
        axis, point_count = transform
        tile_size = transform.get_tile_size(conv)
        input_sizes[axis] = result_sizes[axis] = transform.count_tiles(conv)
        input_pass_cost, result_pass_cost = (
            get_elementwise_cost(batch_size * prod(sizes) * channel_count)
            for sizes, channel_count in (
                (input_sizes, input_channel_count),
                (result_sizes, output_channel_count),
            )
        )
        # Per result: the sums of the interpolation, the interleaving, and a slice or activation.
        result_pass_count = tile_size * point_count / 2 + 1 + 2 * tile_size
        transform_cost += conv_count * (
            point_count * (_INPUT_TRANSFORM_PASS_COUNT * input_pass_cost + 2 * OPERATOR_COST)
            + result_pass_count * (result_pass_cost + OPERATOR_COST / 2)
        )
        conv_count, kernel_shape[axis] = conv_count * point_count, 1
    pixel_count = batch_size * prod(result_sizes)
    conv_cost = get_conv_cost(
        pixel_count, prod(kernel_shape), input_channel_count, output_channel_count
    )
    return int(conv_count * conv_cost + transform_cost)


def _estimate_winograd_bytes(conv: StaticConv2D, transforms: list[_Transform]) -> int:
    """Return an upper bound on the bytes of the constants and operators that replace `conv`."""
    weight_count, conv_count, transform_bytes = conv.weights.size, 1, 0
    for axis, point_count in transforms:
        weight_count = weight_count // conv.window.kernel[axis] * point_count
        tap_count = sum(len(coefficients) for *_, coefficients in _get_input_filters(point_count))
        transform_bytes += conv_count * (
            tap_count * conv.weights.shape[3] * _FLOAT32_BYTES
            + point_count * _LAYERS_PER_PRODUCT * OPERATOR_BYTES
        )
        conv_count *= point_count
    return weight_count * _FLOAT32_BYTES + transform_bytes


def _find_transforms(conv: StaticConv2D, axis: int) -> list[_Transform]:
    """Return the transforms along `axis`. Requires 2 to 5 taps, stride 1, input size >= 2."""
    if conv.window.strides[axis] > 1 or conv.input_sizes[axis] < 2:
        return []
    tap_count = conv.window.kernel[axis]
    return [
        _Transform(axis, point_count)
        for point_count in _POINT_COUNTS
        if 1 < tap_count < point_count
    ]


def find_variants(layer: ConvLayer) -> list[RewriteVariant]:
    """Return a variant per combination of axes and point counts that is faster than `layer`."""
    if not is_ungrouped_spatial_conv(layer) or layer.is_dilated:
        return []
    conv = match_general_static_conv(layer)
    if conv is None or min(conv.window.pads) < 0 or 0 in (conv.weights.size, *conv.result_sizes):
        return []
    batch_size, variants = estimate_shape(layer.result)[N], []
    direct_cost = _estimate_winograd_cost(conv, [], batch_size)
    # At equal costs, the transform along H is selected: its results interleave contiguously.
    for axis_transforms in product(*([*_find_transforms(conv, axis), None] for axis in (0, 1))):
        transforms = [transform for transform in axis_transforms if transform]
        winograd_cost = _estimate_winograd_cost(conv, transforms, batch_size)
        if direct_cost > MIN_SPEEDUP * winograd_cost:
            added_bytes = _estimate_winograd_bytes(conv, transforms) - count_freed_bytes(layer)
            rule = partial(_apply_winograd, transforms=transforms)
            variants.append(RewriteVariant(direct_cost - winograd_cost, added_bytes, rule))
    if not variants or _has_bfloat16_precision(conv.weights) or not is_finite_array(conv.weights):
        return []
    return variants


def _make_axis_pair(axis: int, value: int, other_axis_value: int) -> tuple[int, int]:
    """Return an (H, W) pair with `value` on `axis`, and `other_axis_value` on the other axis."""
    return (other_axis_value, value) if axis else (value, other_axis_value)


def _transform_input(
    conv: StaticConv2D, transform: _Transform, rewriter: LayerRewriter
) -> Iterator[SSAValue]:
    """Yield the input tiles evaluated at each point, each emitted directly before its user."""
    axis, tile_size = transform.axis, transform.get_tile_size(conv)
    channel_count, leading_pad = conv.weights.shape[3], conv.window.pads[axis]
    last_tile_start = (transform.count_tiles(conv) - 1) * tile_size - leading_pad
    cropped_input = emit_slice(
        rewriter, conv.input, {H + axis: slice(0 if leading_pad else 1, None)}
    )
    for start_index, dilation, coefficients in _get_input_filters(transform.point_count):
        stop_index = last_tile_start + start_index + (len(coefficients) - 1) * dilation + 1
        kernel_shape = (channel_count, *_make_axis_pair(axis, len(coefficients), 1), 1)
        yield emit_conv2d(
            rewriter,
            cropped_input if start_index else conv.input,
            np.tile(coefficients, channel_count).reshape(kernel_shape),
            groups=channel_count,
            strides=_make_axis_pair(axis, tile_size, 1),
            dilations=_make_axis_pair(axis, dilation, 1),
            pads=(
                *_make_axis_pair(axis, max(leading_pad - start_index, 0), 0),
                *_make_axis_pair(axis, max(stop_index - conv.input_sizes[axis], 0), 0),
            ),
        )


def _transform_weights(weights: Array, transform: _Transform) -> list[Array]:
    """Evaluate the kernel at each point, divided by the denominator of its Lagrange polynomial."""
    finite_points = _FINITE_POINTS[: transform.point_count - 1]
    lagrange_denominators = [
        prod(point - root for root in finite_points if root != point) for point in finite_points
    ]
    tap_weights = np.moveaxis(weights.astype(np.float32, copy=False), 1 + transform.axis, 0)
    point_powers = (
        np.vander(finite_points, len(tap_weights), increasing=True) / np.c_[lagrange_denominators]
    )
    point_kernels = [
        *np.einsum("pt,t...->p...", point_powers.astype(np.float32), tap_weights),
        tap_weights[-1].copy(),
    ]
    return [np.expand_dims(kernel, 1 + transform.axis) for kernel in point_kernels]


def _transform_output(point_products: list[Expression], tile_size: int) -> list[Expression]:
    """Emit `tile_size` results. Result i is the sum of each product times its point**i."""
    product_by_point = dict(zip(_FINITE_POINTS, point_products[:-1]))

    @cache
    def emit_symmetric_term(point: int, is_odd_power: bool) -> Expression:
        if -point not in product_by_point:
            return product_by_point[point]
        lhs, rhs = product_by_point[point], product_by_point[-point]
        return lhs - rhs if is_odd_power else lhs + rhs

    def emit_term(point: int, power: int) -> Expression:
        symmetric_term = emit_symmetric_term(point, power % 2 == 1)
        return symmetric_term if point**power == 1 else symmetric_term * point**power

    tile_results = [
        reduce(add, (emit_term(point, power) for point in product_by_point if point > 0))
        for power in range(tile_size)
    ]
    return [
        tile_results[0] + product_by_point[0],
        *tile_results[1:-1],
        tile_results[-1] + point_products[-1],
    ]


def _make_product_conv(
    conv: StaticConv2D, transform: _Transform, x: SSAValue, weights: Array
) -> StaticConv2D:
    """Return the convolution of `x` with `weights`, along the axis other than `transform.axis`."""
    axis, product_conv = transform.axis, copy(conv)
    product_conv.input, product_conv.weights = x, weights
    product_conv.window = conv.window.select_axes(*((0, None) if axis else (None, 1)))
    product_conv.input_sizes, product_conv.result_sizes = (
        list(_make_axis_pair(axis, transform.count_tiles(conv), sizes[1 - axis]))
        for sizes in (conv.input_sizes, conv.result_sizes)
    )
    return product_conv


def _emit_transformed_conv(
    conv: StaticConv2D, transforms: list[_Transform], bias: list[SSAValue], rewriter: LayerRewriter
) -> SSAValue:
    if not transforms:
        parameters = {"strides": conv.window.strides, "pads": conv.window.pads}
        return emit_conv2d(rewriter, conv.input, conv.weights, *bias, **parameters)
    transform, *remaining_transforms = transforms
    point_operands = zip(
        _transform_input(conv, transform, rewriter), _transform_weights(conv.weights, transform)
    )
    point_products = []
    for point_index, (x, weights) in enumerate(point_operands):
        product_conv = _make_product_conv(conv, transform, x, weights)
        # Every result of a tile has the product at point 1 exactly once.
        product_bias = bias if point_index == _FINITE_POINTS.index(1) else []
        point_product = _emit_transformed_conv(
            product_conv, remaining_transforms, product_bias, rewriter
        )
        point_products.append(Expression(rewriter, point_product))
    tile_results = _transform_output(point_products, transform.get_tile_size(conv))
    slot = H + transform.axis
    tiled_result = emit_interleave(rewriter, [result.value for result in tile_results], slot)
    return emit_slice(rewriter, tiled_result, {slot: slice(conv.result_sizes[transform.axis])})


def _apply_winograd(
    layer: ConvLayer, rewriter: LayerRewriter, transforms: list[_Transform]
) -> SSAValue:
    conv = match_general_static_conv(layer)
    assert conv is not None
    # XNNPACK rejects float32 weights with a bias that is cast from float16.
    bias = [
        value
        if (array := get_stored_array(value)) is None
        else rewriter.emit_constant(array, np.float32)
        for value in conv.bias
    ]
    result = _emit_transformed_conv(conv, transforms, bias, rewriter)
    return emit_activation(rewriter, layer, result)
