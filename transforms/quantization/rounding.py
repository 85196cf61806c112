"""Rounds weights to integers, minimizing the error of the layer's result."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from opt_tool.dialects.core.tensors import Array
from opt_tool.transforms.quantization.parameters import (
    INT4_BLOCK_SIZE,
    WeightFormat,
    compute_int4_scales,
    compute_int8_scales,
)

_MIN_DAMPING_BY_BIT_WIDTH = {8: 0.01, 4: 0.25}
"""The damping is added to each input variance, in units of the mean variance.

Compensation moves the error to directions of low variance in the samples. With int4, that error
dominates the result for inputs that differ from the samples, unless the damping is high.
"""
_UNDERSAMPLED_DAMPING = 0.1
"""The damping added per unit of feature_count / input_vector_count, to limit overfitting."""
_COLUMN_BATCH_SIZE = 64
"""The number of columns whose errors are propagated in one matrix product."""


class InputMoments(NamedTuple):
    """The mean and covariance of the input vectors that a layer multiplies by its weights.

    The features of each convolution group are split into partitions that are assumed uncorrelated.
    """

    mean: Array
    """Shape: [group_count, partition_count, feature_count]."""
    covariance: Array
    """Shape: [group_count, partition_count, feature_count, feature_count]."""
    input_vector_count: int

    def scale_features(self, input_factors: Array) -> InputMoments:
        """Return the moments of the input vectors multiplied by `input_factors`."""
        partitioned_factors = input_factors.reshape(self.mean.shape)
        covariance = (
            self.covariance * partitioned_factors[..., None] * partitioned_factors[..., None, :]
        )
        return InputMoments(self.mean * partitioned_factors, covariance, self.input_vector_count)

    def compute_damped_variances(self, bit_width: int) -> Array:
        """Return the positive, float64 variances for rounding weights to `bit_width` bits.

        The result has the shape of `mean`.
        """
        variances = np.einsum("gpii->gpi", self.covariance).astype(np.float64).clip(min=0)
        damping_ratio = (
            _MIN_DAMPING_BY_BIT_WIDTH[bit_width]
            + _UNDERSAMPLED_DAMPING * variances.shape[-1] / self.input_vector_count
        )
        mean_variance = variances.mean(-1, keepdims=True)
        return np.asarray(variances + damping_ratio * np.where(mean_variance > 0, mean_variance, 1))


class QuantizedWeights(NamedTuple):
    integers: Array
    """Shape: [row_count, column_count]. The dtype is int8 or int4."""
    scales: Array
    """Shape: [row_count, block_count]."""
    bias_correction: Array | None = None
    """Shape: [row_count]. Adding it to the bias cancels the mean error of the layer's result."""
    input_factors: Array | None = None
    """Shape: [column_count]. The layer must multiply its input by these factors."""

    def dequantize_matrix(self) -> Array:
        """Return the equivalent float weights for an input without `input_factors`."""
        integer_blocks = self.integers.astype(np.float32).reshape(*self.scales.shape, -1)
        matrix = np.asarray(integer_blocks * self.scales[..., None]).reshape(self.integers.shape)
        return matrix if self.input_factors is None else matrix * self.input_factors


def round_weights(
    matrix: Array,
    weight_format: WeightFormat,
    input_moments: InputMoments | None = None,
    input_factors: Array | None = None,
) -> QuantizedWeights:
    """Quantize `matrix` to `weight_format`, for an input that is multiplied by `input_factors`.

    Without `input_moments`, each weight is rounded to the nearest integer.
    """
    if input_factors is not None:
        scaled_moments = input_moments.scale_features(input_factors) if input_moments else None
        weights = round_weights(matrix / input_factors, weight_format, scaled_moments)
        return weights._replace(input_factors=input_factors)
    dtype: type[np.generic]
    if weight_format == WeightFormat.INT8:
        scales, integer_range, dtype = compute_int8_scales(matrix), (-127, 127), np.int8
    else:
        is_blockwise = weight_format == WeightFormat.INT4_BLOCKWISE
        block_size = INT4_BLOCK_SIZE if is_blockwise else matrix.shape[1]
        importances = _compute_column_importances(input_moments) if input_moments else None
        scales = compute_int4_scales(matrix, block_size, importances)
        integer_range, dtype = (-8, 7), ml_dtypes.int4
    if input_moments is None:
        scaled_weights = matrix.reshape(*scales.shape, -1) / scales[..., None]
        np.clip(np.rint(scaled_weights, out=scaled_weights), *integer_range, out=scaled_weights)
        integers = scaled_weights.reshape(matrix.shape)
    else:
        integers = _round_with_compensation(
            matrix, scales, integer_range, input_moments, weight_format.bit_width
        )
    weights = QuantizedWeights(integers.astype(np.int8).astype(dtype, copy=False), scales)
    if input_moments is None:
        return weights
    group_count = len(input_moments.mean)
    rounding_errors = (matrix - weights.dequantize_matrix()).reshape(
        group_count, -1, matrix.shape[1]
    )
    bias_correction = rounding_errors @ input_moments.mean.reshape(group_count, -1, 1)
    return weights._replace(bias_correction=bias_correction.ravel().astype(np.float32))


def _compute_column_importances(input_moments: InputMoments) -> Array:
    """Return the relative variance of each column's input, as [group_count, column_count]."""
    variances = input_moments.compute_damped_variances(bit_width=4)
    variances = variances.reshape(len(variances), -1)
    return np.asarray(variances / variances.max(1, keepdims=True), np.float32)


def _round_with_compensation(
    matrix: Array,
    scales: Array,
    integer_range: tuple[int, int],
    input_moments: InputMoments,
    bit_width: int,
) -> Array:
    """Round one column of `matrix` at a time, compensating its error in the others (GPTQ).

    With the covariance factored as L L^T, the error of the result is |E L|^2 for the weight error
    E. Column j of E L depends on the columns from j on, so they are rounded from last to first.
    """
    group_count, partition_count, feature_count = input_moments.mean.shape
    covariance = input_moments.covariance.reshape(-1, feature_count, feature_count)
    # The features of highest variance are rounded first, when most columns can compensate.
    feature_order = np.argsort(np.einsum("bii->bi", covariance), axis=1, kind="stable")
    batch_indices = np.arange(len(feature_order))[:, None]
    damped_variances = input_moments.compute_damped_variances(bit_width).reshape(-1, feature_count)
    feedback_matrix = _compute_feedback_matrix(
        covariance[batch_indices[..., None], feature_order[..., None], feature_order[:, None]],
        damped_variances[batch_indices, feature_order],
    )

    def permute_columns(array: Array) -> Array:
        """Return `array` as [batch, feature, row], with the features in `feature_order`."""
        partitioned_array = array.reshape(group_count, -1, partition_count, feature_count)
        batched_columns = partitioned_array.transpose(0, 2, 3, 1).reshape(
            len(feature_order), feature_count, -1
        )
        return batched_columns[batch_indices, feature_order]

    weights = permute_columns(matrix)
    step_sizes = permute_columns(np.repeat(scales, matrix.shape[1] // scales.shape[1], axis=1))
    rounding_errors, integers = np.zeros_like(weights), np.empty_like(weights)
    for end_column in range(feature_count, 0, -_COLUMN_BATCH_SIZE):
        start_column = max(end_column - _COLUMN_BATCH_SIZE, 0)
        batch_weights = weights[:, start_column:end_column] + (
            feedback_matrix[:, start_column:end_column, end_column:]
            @ rounding_errors[:, end_column:]
        )
        for column in reversed(range(start_column, end_column)):
            error_compensation = (
                feedback_matrix[:, column, None, column:end_column]
                @ rounding_errors[:, column:end_column]
            )
            scaled_weights = (
                batch_weights[:, column - start_column] + error_compensation[:, 0]
            ) / step_sizes[:, column]
            integers[:, column] = np.rint(scaled_weights).clip(*integer_range)
            rounding_errors[:, column] = (
                weights[:, column] - integers[:, column] * step_sizes[:, column]
            )
    unpermuted_integers = integers[batch_indices, np.argsort(feature_order, axis=1)]
    partitioned_array = unpermuted_integers.reshape(group_count, partition_count, feature_count, -1)
    return partitioned_array.transpose(0, 3, 1, 2).reshape(matrix.shape)


def _compute_feedback_matrix(covariance: Array, damped_variances: Array) -> Array:
    """Return the upper Cholesky factor of `covariance`, scaled to a unit diagonal.

    `damped_variances` replaces the diagonal of `covariance` before the factorization.
    """
    feature_count = covariance.shape[-1]
    damped_covariance = covariance.astype(np.float64)
    np.einsum("bii->bi", damped_covariance)[:] = damped_variances
    try:
        upper_factor = np.linalg.cholesky(damped_covariance, upper=True)
    except np.linalg.LinAlgError:  # the covariance of a constant input is only rounding error
        return np.broadcast_to(np.eye(feature_count, dtype=np.float32), covariance.shape)
    diagonal = np.einsum("bii->bi", upper_factor)
    return np.ascontiguousarray(upper_factor / diagonal[..., None], np.float32)
