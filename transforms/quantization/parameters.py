"""Computes the scales and zero points of quantized tensors."""

from enum import Enum
from typing import NamedTuple

import ml_dtypes
import numpy as np

from opt_tool.dialects.core.tensors import Array

type Interval = tuple[float, float]

INT4_BLOCK_SIZE = 32
MIN_SCALE = 2.0**-40
"""The product of two scales, which is the scale of a bias, must be a normal float32."""

_INT4_CLIP_RATIOS = (1.0, 0.94, 0.88, 0.82, 0.76, 0.68, 0.6)
_WEIGHTED_INT4_CLIP_RATIOS = (*_INT4_CLIP_RATIOS, 0.5, 0.4, 0.3)
"""An outlier in a column of low importance can be clipped further."""
_FLOAT16_SCALE_RANGE = (2.0**-24, 2.0**15)


class WeightFormat(Enum):
    """The element type of stored weights, and the granularity of their scales."""

    FLOAT32 = "float32"
    INT8 = "int8 per row"
    INT4_BLOCKWISE = "int4 per block"
    INT4_PER_ROW = "int4 per row"

    @property
    def bit_width(self) -> int:
        return {WeightFormat.FLOAT32: 32, WeightFormat.INT8: 8}.get(self, 4)


class ActivationParameters(NamedTuple):
    """The per-tensor parameters of an int8 tensor."""

    scale: float
    zero_point: int

    @classmethod
    def create_for_interval(cls, min_value: float, max_value: float) -> ActivationParameters:
        """Return parameters for [`min_value`, `max_value`] with an exact 0, for padding."""
        min_value, max_value = min(min_value, 0.0), max(max_value, 0.0)
        scale = float(
            np.float32(
                max((max_value - min_value) / 255, MIN_SCALE) if max_value > min_value else 1 / 255
            )
        )
        return cls(scale, min(round(-min_value / scale), 255) - 128)

    def quantize_array(self, array: Array) -> Array:
        with np.errstate(all="ignore"):
            integers = np.rint(array / np.float32(self.scale)) + self.zero_point
            return np.asarray(np.clip(integers, -128, 127), np.int8)

    def dequantize_array(self, integers: Array) -> Array:
        return np.asarray((integers.astype(np.float32) - self.zero_point) * np.float32(self.scale))

    def round_array(self, array: Array) -> Array:
        return self.dequantize_array(self.quantize_array(array))


def compute_int8_scales(matrix: Array) -> Array:
    """Return one symmetric scale for each row of `matrix`, with shape [row_count, 1]."""
    max_magnitudes = np.maximum(matrix.max(1, keepdims=True), -matrix.min(1, keepdims=True))
    # Any scale represents a row of zeros. The largest scale keeps its int32 bias in range.
    max_magnitudes = np.where(max_magnitudes > 0, max_magnitudes, max_magnitudes.max() or 1)
    return np.asarray(np.maximum(max_magnitudes / 127, MIN_SCALE), np.float32)


def compute_int4_scales(
    matrix: Array, block_size: int, column_importances: Array | None = None
) -> Array:
    """Return the least-squares scale of each block of `matrix`, as [row_count, block_count].

    `column_importances` has shape [group_count, column_count], for equal groups of consecutive
    rows. It multiplies the squared error of each weight.
    """
    clip_ratios = _INT4_CLIP_RATIOS if column_importances is None else _WEIGHTED_INT4_CLIP_RATIOS
    weight_blocks = matrix.reshape(-1, block_size)
    full_range_scales = np.maximum(weight_blocks.max(1) / 7, weight_blocks.min(1) / -8)
    best_scales, min_squared_errors = full_range_scales, np.full(len(weight_blocks), np.inf)
    for clip_ratio in clip_ratios:
        scales = _round_block_scales(full_range_scales * clip_ratio)
        rounding_residuals = weight_blocks / scales[:, None]
        rounding_residuals -= np.clip(np.rint(rounding_residuals), -8, 7)
        if column_importances is not None:
            grouped_rows = rounding_residuals.reshape(len(column_importances), -1, matrix.shape[1])
            weighted_rows = grouped_rows * np.sqrt(column_importances[:, None])
            rounding_residuals = weighted_rows.reshape(weight_blocks.shape)
        squared_errors = np.einsum("ij,ij->i", rounding_residuals, rounding_residuals) * np.square(
            scales, dtype=np.float64
        )
        best_scales = np.where(squared_errors < min_squared_errors, scales, best_scales)
        min_squared_errors = np.minimum(squared_errors, min_squared_errors)
    return np.asarray(best_scales.reshape(len(matrix), -1), np.float32)


def is_in_int4_range(matrix: Array) -> bool:
    """Whether the largest int4 scale of `matrix` is within `_FLOAT16_SCALE_RANGE`, or is 0."""
    max_scale = max(matrix.max() / 7, matrix.min() / -8)
    return bool(max_scale == 0 or _FLOAT16_SCALE_RANGE[0] <= max_scale <= _FLOAT16_SCALE_RANGE[1])


def _round_block_scales(scales: Array) -> Array:
    """Round `scales` to both float16, which LiteRT stores, and bfloat16, which XNNPACK uses."""
    clipped_scales = np.clip(scales, *_FLOAT16_SCALE_RANGE)
    return np.asarray(clipped_scales.astype(ml_dtypes.bfloat16).astype(np.float16), np.float32)
