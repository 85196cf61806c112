"""Compares error-compensating rounding with nearest rounding on the same inputs."""

import numpy as np
import pytest

from opt_tool.transforms.quantization.parameters import WeightFormat
from opt_tool.transforms.quantization.rounding import InputMoments, round_weights


def make_weights_and_inputs(group_count, partition_count, feature_count):
    """Return weights, correlated inputs as [group, row, feature], and the input moments."""
    rng, column_count = np.random.default_rng(0), partition_count * feature_count
    low_rank_inputs = rng.normal(size=(group_count, 2000, 4)) @ rng.normal(
        size=(group_count, 4, column_count)
    )
    inputs = (low_rank_inputs + rng.normal(3, 0.1, low_rank_inputs.shape)).astype(np.float32)
    partitions = inputs.reshape(group_count, -1, partition_count, feature_count).swapaxes(1, 2)
    centered_inputs = partitions - partitions.mean(2, keepdims=True)
    moments = InputMoments(
        partitions.mean(2), centered_inputs.swapaxes(2, 3) @ centered_inputs / 2000, 2000
    )
    return rng.normal(size=(group_count * 6, column_count)).astype(np.float32), inputs, moments


def compute_result_errors(matrix, weights, inputs):
    weight_errors = (weights.dequantize_matrix() - matrix).reshape(len(inputs), -1, matrix.shape[1])
    bias_correction = 0 if weights.bias_correction is None else weights.bias_correction[:, None]
    return (weight_errors @ inputs.swapaxes(1, 2)).reshape(len(matrix), -1) + bias_correction


@pytest.mark.parametrize(
    "weight_format", [WeightFormat.INT8, WeightFormat.INT4_BLOCKWISE, WeightFormat.INT4_PER_ROW]
)
@pytest.mark.parametrize("moment_shape", [(1, 1, 160), (3, 1, 32), (2, 2, 48)])
def test_compensation_reduces_the_error_and_cancels_its_mean(weight_format, moment_shape):
    matrix, inputs, moments = make_weights_and_inputs(*moment_shape)
    nearest_errors = compute_result_errors(matrix, round_weights(matrix, weight_format), inputs)
    compensated_errors = compute_result_errors(
        matrix, round_weights(matrix, weight_format, moments), inputs
    )
    assert compensated_errors.var(1).mean() < nearest_errors.var(1).mean() / 4
    assert np.abs(compensated_errors.mean(1)).max() < 1e-4


def test_constant_inputs_and_zero_rows_round_to_nearest():
    matrix = np.array([[0, 0, 0], [127, -0.4, 63.6]], np.float32)
    moments = InputMoments(np.ones((1, 1, 3), "f4"), np.zeros((1, 1, 3, 3), "f4"), 10)
    weights = round_weights(matrix, WeightFormat.INT8, moments)
    assert weights.integers.tolist() == [[0, 0, 0], [127, 0, 64]]
    np.testing.assert_allclose(weights.bias_correction, [0, -0.8], atol=1e-5)


def test_block_scales_are_positive_float16_values():
    matrix = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)
    scales = round_weights(
        matrix * np.array([[1], [1e-9], [0]], np.float32), WeightFormat.INT4_BLOCKWISE
    ).scales
    assert (scales > 0).all() and np.array_equal(scales.astype(np.float16), scales)


@pytest.mark.parametrize("weight_format", [WeightFormat.INT4_BLOCKWISE, WeightFormat.INT4_PER_ROW])
def test_int4_outlier_is_clipped_only_if_its_input_variance_is_low(weight_format):
    matrix = np.tile(np.random.default_rng(0).uniform(-1, 1, 64).astype(np.float32), (2, 1))
    matrix[:, 0] = 3.5
    covariance = np.tile(np.eye(64, dtype=np.float32), (2, 1, 1, 1))
    covariance[:, 0, 0, 0] = [0, 30]  # each row is one convolution group
    moments = InputMoments(np.zeros((2, 1, 64), np.float32), covariance, 2000)
    rounded_outliers = round_weights(matrix, weight_format, moments).dequantize_matrix()[:, 0]
    assert rounded_outliers[0] < 3
    assert rounded_outliers[1] == 3.5


def test_int4_compensation_limits_the_error_outside_the_sampled_subspace():
    rng = np.random.default_rng(0)
    matrix, subspace_basis = rng.normal(size=(2, 80, 160)).astype(np.float32)
    covariance = subspace_basis.T @ subspace_basis
    moments = InputMoments(np.zeros((1, 1, 160), np.float32), covariance[None, None], 2000)
    nearest_errors, compensated_errors = (
        round_weights(matrix, WeightFormat.INT4_PER_ROW, input_moments).dequantize_matrix() - matrix
        for input_moments in (None, moments)
    )
    # For uncorrelated inputs, the error energy of the result is that of the weights.
    assert np.square(compensated_errors).sum() < 2 * np.square(nearest_errors).sum()
