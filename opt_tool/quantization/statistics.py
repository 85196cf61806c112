"""Statistics of activations, in memory that does not grow with the number of samples."""

import math

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.linear import DenseLayer
from opt_tool.dialects.barracuda.slots import C
from opt_tool.dialects.barracuda.spatial import ConvLayer
from opt_tool.dialects.core.tensors import Array
from opt_tool.transforms.quantization.parameters import Interval
from opt_tool.transforms.quantization.qdq import MASK_MARGIN, replace_masks
from opt_tool.transforms.quantization.rounding import InputMoments

_DISCARDED_BIT_COUNT = 18
"""A bin is the sign, the exponent and 5 mantissa bits of a float32, so it is at most 3% wide."""
_CLIP_RATIOS = 0.96 ** np.arange(48)
_CLIPPING_ERROR_WEIGHT = 4
"""Clipping errors are biased, and are more frequent on inputs outside the calibration set."""
_SATURATION_INTERVALS = {
    "relu": (0.0, math.inf),
    "relu6": (0.0, 6.0),
    "hard_swish": (-3.0, math.inf),
    "gelu": (-4.0, math.inf),
    "sigmoid": (-8.0, 8.0),
    "tanh": (-4.0, 4.0),
}
"""Outside these input intervals, the result of the layer is constant to within an int8 step."""
_SOFTMAX_MASK_MARGIN = 12.0
"""exp(-12) is far below the step of 1/256 of an int8 softmax."""
_MAX_PARTITION_SIZE = 2304
"""The maximum feature count of one covariance matrix. Its factorization takes cubic time."""
_MAX_ROWS_PER_SAMPLE = 1024
_MAX_RETAINED_ROW_COUNT = 512


class Histogram:
    """The distribution of the finite values of a float32 tensor."""

    def __init__(self, mask_margin: float = MASK_MARGIN):
        self._mask_margin = mask_margin
        self._bin_counts = np.zeros(1 << (32 - _DISCARDED_BIT_COUNT), np.int64)
        self._min_value = self._max_value = 0.0

    def add_array(self, array: Array) -> None:
        elements = replace_masks(np.ascontiguousarray(array).ravel(), self._mask_margin)
        if not np.isfinite(elements).all():
            elements = elements[np.isfinite(elements)]
        self._min_value = min(self._min_value, float(elements.min(initial=0)))
        self._max_value = max(self._max_value, float(elements.max(initial=0)))
        bin_indices = elements.view(np.uint32) >> _DISCARDED_BIT_COUNT
        self._bin_counts += np.bincount(bin_indices, minlength=len(self._bin_counts))

    def select_range(self, bounds: Interval = (-math.inf, math.inf)) -> Interval:
        """Return the range within `bounds` with the least squared rounding and clipping error."""
        min_value, max_value = max(self._min_value, bounds[0]), min(self._max_value, bounds[1])
        bin_indices = np.flatnonzero(self._bin_counts).astype(np.uint32)
        bin_centers = (bin_indices << _DISCARDED_BIT_COUNT | 1 << _DISCARDED_BIT_COUNT - 1).view(
            np.float32
        )
        clipped_centers, bin_counts = (
            bin_centers.astype(np.float64).clip(min_value, max_value),
            self._bin_counts[bin_indices],
        )
        lower_bounds, upper_bounds = (
            min_value * _CLIP_RATIOS[:, None],
            max_value * _CLIP_RATIOS[:, None],
        )
        lower_clipping_errors = (
            np.square(np.minimum(clipped_centers - lower_bounds, 0)) @ bin_counts
        )
        upper_clipping_errors = (
            np.square(np.maximum(clipped_centers - upper_bounds, 0)) @ bin_counts
        )
        nonzero_count = bin_counts[np.abs(clipped_centers) > 1e-30].sum()  # zero is exact
        squared_errors = nonzero_count * np.square((upper_bounds.T - lower_bounds) / 255) / 12
        squared_errors += _CLIPPING_ERROR_WEIGHT * (
            lower_clipping_errors[:, None] + upper_clipping_errors
        )
        lower_index, upper_index = np.unravel_index(squared_errors.argmin(), squared_errors.shape)
        return float(lower_bounds[lower_index, 0]), float(upper_bounds[upper_index, 0])


def select_mask_margin(value: SSAValue) -> float:
    """Return the mask margin for `value`, which is smaller if only a softmax reads `value`."""
    user = value.get_user_of_unique_use()
    while isinstance(user, Layer) and user.kind in ("reshape", "transpose"):
        user = user.result.get_user_of_unique_use()
    is_softmax_input = isinstance(user, Layer) and user.kind == "softmax"
    return _SOFTMAX_MASK_MARGIN if is_softmax_input else MASK_MARGIN


def get_observable_interval(value: SSAValue) -> Interval:
    """Return the interval to which `value` can be clipped without affecting its users."""
    intervals = []
    for user in (use.operation for use in value.uses):
        interval = _SATURATION_INTERVALS.get(user.kind) if isinstance(user, Layer) else None
        intervals.append(interval or (-math.inf, math.inf))
    lower_bounds, upper_bounds = zip(*intervals or [(0.0, 0.0)])
    return min(lower_bounds), max(upper_bounds)


class MomentAccumulator:
    """Accumulates the mean and covariance of the vectors that `layer` multiplies by its weights."""

    def __init__(self, layer: Layer):
        self.layer = layer
        self._rng = np.random.default_rng(0)
        self._input_vector_count = 0
        self._mean_estimate: Array | None = None
        """An estimate of the mean. Centering the inputs avoids cancellation in float32."""
        self.retained_rows: Array | None = None
        """The first input vectors of `layer`, if it is a dense layer."""
        self._centered_sums: Array = np.zeros(())
        self._outer_product_sums: Array = np.zeros(())

    def add_array(self, array: Array) -> None:
        """Accumulate `array`, which is a rank-8 value of the layer's input."""
        if not array.size:
            return
        input_rows = self._extract_rows(array)
        if not np.isfinite(input_rows).all():
            return
        row_count, group_count, feature_count = input_rows.shape
        if (
            isinstance(self.layer, DenseLayer)
            and self._input_vector_count < _MAX_RETAINED_ROW_COUNT
        ):
            previous_rows = [] if self.retained_rows is None else [self.retained_rows]
            self.retained_rows = np.concatenate([*previous_rows, input_rows[:, 0]])
        partition_count = next(
            divisor
            for divisor in range(math.ceil(feature_count / _MAX_PARTITION_SIZE), feature_count + 1)
            if feature_count % divisor == 0
        )
        input_rows = input_rows.reshape(row_count, group_count, partition_count, -1).transpose(
            1, 2, 0, 3
        )
        if self._mean_estimate is None:
            self._mean_estimate = input_rows.mean(2, keepdims=True)
        centered_rows = np.subtract(input_rows, self._mean_estimate, order="C")
        with np.errstate(all="ignore"):
            outer_products = centered_rows.swapaxes(2, 3) @ centered_rows
            self._outer_product_sums = np.add(
                outer_products, self._outer_product_sums, outer_products, casting="same_kind"
            )
        self._centered_sums = self._centered_sums + centered_rows.sum(2, np.float64)
        self._input_vector_count += row_count

    def compute_moments(self) -> InputMoments | None:
        """Return the moments of the added inputs, or None if no input was finite."""
        if self._mean_estimate is None or not np.isfinite(self._outer_product_sums).all():
            return None
        mean_offset = (self._centered_sums / self._input_vector_count).astype(np.float32)
        covariance = (
            self._outer_product_sums / self._input_vector_count
            - mean_offset[..., None] * mean_offset[..., None, :]
        )
        return InputMoments(
            self._mean_estimate[:, :, 0] + mean_offset, covariance, self._input_vector_count
        )

    def _sample_row_indices(self, row_count: int) -> Array:
        if row_count <= _MAX_ROWS_PER_SAMPLE:
            return np.arange(row_count)
        return self._rng.choice(row_count, _MAX_ROWS_PER_SAMPLE, replace=False)

    def _extract_rows(self, array: Array) -> Array:
        """Return a random subset of the input vectors in `array`, as [row, group, feature]."""
        layer = self.layer
        if not isinstance(layer, ConvLayer):
            input_rows = array.reshape(-1, 1, array.shape[C])
            return np.asarray(input_rows[self._sample_row_indices(len(input_rows))])
        spatial_sizes = [array.shape[slot] for slot in layer.spatial_slots]
        window, axes = layer.window, range(len(spatial_sizes))
        if window.auto_pad != "NOTSET":
            window = window.resolve_auto_pad(spatial_sizes) or window
        pads = [window.get_padding(axis) for axis in axes]
        padded_input = np.pad(
            array.reshape(-1, *spatial_sizes, array.shape[C]), [(0, 0), *pads, (0, 0)]
        )
        patches = np.lib.stride_tricks.sliding_window_view(
            padded_input,
            [window.get_effective_size(axis) for axis in axes],
            tuple(axis + 1 for axis in axes),
        )
        patch_strides = (1, *window.strides, 1, *window.dilations)
        patches = patches[tuple(slice(None, None, step) for step in patch_strides)]
        patch_grid_shape = patches.shape[: len(spatial_sizes) + 1]
        input_rows = patches[
            np.unravel_index(
                self._sample_row_indices(math.prod(patch_grid_shape)), patch_grid_shape
            )
        ]
        grouped_rows = input_rows.reshape(
            len(input_rows), layer.groups, array.shape[C] // layer.groups, -1
        )
        return np.asarray(grouped_rows.swapaxes(2, 3).reshape(len(input_rows), layer.groups, -1))
