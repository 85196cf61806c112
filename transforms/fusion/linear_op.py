"""A common representation of ops that end in a product with constant weights, plus a bias."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self, SupportsIndex

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.constants.mmap import multiply_in_chunks
from opt_tool.dialects.core.locations import derive_location
from opt_tool.dialects.core.tensors import NUMPY_FLOAT_DTYPES, Array, get_dtype
from opt_tool.dialects.onnx.operators.linear import MATMUL_OPS
from opt_tool.dialects.onnx.operators.reduction import LAYER_NORMS, NORMS
from opt_tool.dialects.onnx.operators.spatial import CONVOLUTIONS
from opt_tool.dialects.onnx.ops import OnnxOp, producer
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.transforms.rewriting.affine import (
    cast_array_checked,
    get_max_stable_shift,
    require_no_overflow,
)
from opt_tool.transforms.rewriting.matchers import (
    get_attributes,
    get_commuted_operands,
    get_single_use_producer,
    require_match,
)
from opt_tool.transforms.rewriting.onnx import OnnxRewriter


@dataclass(frozen=True)
class LinearOp:
    op: OnnxOp
    x: SSAValue
    weights: Array
    """Indexed by [group, output_channel, input_channel, *kernel].

    A norm has a group per channel.
    """
    bias: Array | None
    axes: tuple[int, ...]
    """The channel axes of the result. `sizes` holds their sizes."""
    sizes: tuple[int, ...]
    has_new_weights: bool = False

    @property
    def output_channel_count(self) -> int:
        return int(self.weights.shape[0] * self.weights.shape[1])

    @property
    def input_channel_count(self) -> int:
        return int(self.weights.shape[0] * self.weights.shape[2])

    def replace_weights(self, weights: Array) -> Self:
        """Return a copy with `weights`.

        Rejects shared weights, because a second weight tensor would enlarge the model.
        """
        require_match(
            self.op.op_type in NORMS or self.op.weights.has_one_use(),
            f"the weights of the {self.op.op_type} are shared",
        )
        return replace(self, weights=weights, has_new_weights=True)

    def replace_bias(self, bias: Array | None) -> Self:
        """Return a copy with `bias`, if cancellation preserves over half the significant digits.

        A fold rounds the weights or the bias again, and cancellation amplifies that error. The
        limit is relative to each channel's gain, the sum of the magnitudes of its weights.
        """
        is_rounded = self.has_new_weights or (self.bias is not None and self.bias.any())
        if bias is not None and is_rounded and self.op.op_type not in NORMS:
            required_gains = np.abs(bias) / get_max_stable_shift(get_dtype(self.op.weights))
            critical_channel_index = int(required_gains.argmax())
            # A required gain below 1 applies per layer, since a pruned channel has gain 0.
            channel_gains = map(
                self._compute_gain,
                chain([critical_channel_index], range(self.output_channel_count)),
            )
            require_match(
                any(gain >= required_gains[critical_channel_index] for gain in channel_gains),
                "the largest bias exceeds the cancellation limit of every output channel",
            )
            require_match(
                all(
                    self._compute_gain(channel_index) >= required_gains[channel_index]
                    for channel_index in np.flatnonzero(required_gains > 1)
                ),
                "the bias of an output channel exceeds the cancellation limit of that channel",
            )
        return replace(self, bias=bias)

    def _compute_gain(self, channel_index: SupportsIndex) -> float:
        channel_weights = self.weights[divmod(int(channel_index), self.weights.shape[1])]
        return float(np.abs(channel_weights).sum(dtype=float))

    def _scale_weights(self, scale: Array, axis: int) -> Self:
        if (scale == 1).all():
            return self
        scale_shape = [
            size if weight_axis in (0, axis) else 1
            for weight_axis, size in enumerate(self.weights.shape)
        ]
        factors = cast_array_checked(
            scale.reshape(scale_shape), np.result_type(self.weights, np.float32)
        )
        with require_no_overflow("the scaled weights are not finite"):
            scaled_weights = multiply_in_chunks(self.weights, factors)
        if self.weights.dtype.itemsize == 2:  # subnormal weights lose precision on large inputs
            channel_maxima = np.abs(scaled_weights).max(
                tuple(
                    weight_axis
                    for weight_axis in range(1, scaled_weights.ndim)
                    if weight_axis != axis
                )
            )
            require_match(
                (
                    (channel_maxima == 0)
                    | (channel_maxima >= np.finfo(self.weights.dtype).smallest_normal)
                ).all(),
                "the scaled float16 weights of a channel are subnormal",
            )
        return self.replace_weights(scaled_weights)

    def fold_output_affine(self, scale: Array, shift: Array) -> Self:
        """Fold `result * scale + shift`, with one element of each per output channel."""
        bias = shift if self.bias is None else self.bias * scale + shift
        return self._scale_weights(scale, 1).replace_bias(bias)

    def fold_input_affine(self, scale: Array, shift: Array) -> Self:
        """Fold `x * scale + shift`, per input channel. The shift applies to padding too."""
        return self._scale_weights(scale, 2).replace_bias(self.compute_constant_response(shift))

    def compute_constant_response(self, channel_values: Array | None) -> Array | None:
        """Return the result per output channel for the constant input `channel_values`."""
        if channel_values is None or not channel_values.any():
            return self.bias
        group_count, outputs_per_group, inputs_per_group = self.weights.shape[:3]
        kernels = self.weights.reshape(group_count, outputs_per_group, inputs_per_group, -1)
        weighted_sums: Array = np.einsum(
            "goit,gi->go",
            kernels,
            channel_values.reshape(group_count, inputs_per_group),
            dtype=float,
        )
        return weighted_sums.ravel() if self.bias is None else weighted_sums.ravel() + self.bias

    def emit(self, rewriter: OnnxRewriter, **attribute_overrides: Any) -> SSAValue:
        op, dtype = self.op, get_dtype(self.op.weights)
        attributes, weights, bias = get_attributes(op) | attribute_overrides, op.weights, None
        if self.has_new_weights:
            weights = rewriter.emit_constant(cast_array_checked(self._get_onnx_weights(), dtype))
            attributes.pop("alpha", None)
        attributes.pop("beta", None)
        if self.bias is not None and (self.bias.any() or op.schema.min_input_count > 2):
            bias_shape = self.sizes if op.op_type in NORMS else -1
            bias = rewriter.emit_constant(cast_array_checked(self.bias, dtype).reshape(bias_shape))
        has_separate_bias = op.op_type in ("MatMul", "RMSNormalization")
        operands = [self.x, weights, None if has_separate_bias else bias]
        result = rewriter.emit(op.op_type, *operands, **attributes)
        result.op.location = derive_location(op)
        return rewriter.emit("Add", result, bias) if bias and has_separate_bias else result

    def _get_onnx_weights(self) -> Array:
        if self.op.op_type in NORMS:
            return self.weights.reshape(self.sizes)
        if self.op.op_type in MATMUL_OPS:
            matrix: Array = self.weights[0]
            return (
                matrix
                if self.op.op_type == "Gemm" and self.op.get_attribute("transB")
                else matrix.T
            )
        weights = self.weights if self.op.op_type == "Conv" else self.weights.swapaxes(1, 2)
        return weights.reshape(-1, *weights.shape[2:])


def match_linear_op(value: SSAValue, facts: ShapeAnalysis) -> LinearOp | None:
    """Match the linear op that produces `value`. An Add after a MatMul is its bias."""
    if add_op := producer(value, "Add"):
        for matmul_result, bias in get_commuted_operands(add_op):
            if (bias_vector := get_constant(bias)) is not None and get_single_use_producer(
                matmul_result, "MatMul"
            ):
                linear_op = match_linear_op(matmul_result, facts)
                if (
                    linear_op
                    and _has_bias_shape(bias_vector, linear_op.output_channel_count)
                    and bias_vector.ndim <= linear_op.axes[0] + 1
                ):
                    return replace(
                        linear_op, bias=np.resize(bias_vector, linear_op.output_channel_count)
                    )
        return None
    op = producer(value, *MATMUL_OPS, *CONVOLUTIONS, *NORMS)
    if op is None or any(result.first_use for result in op.results[1:]):
        return None
    weights, bias_vector, rank = (
        get_constant(op.weights),
        get_constant(op.bias),
        facts.get_rank(value),
    )
    if weights is None or not rank or (bias_vector is None and op.bias):
        return None
    if weights.dtype not in NUMPY_FLOAT_DTYPES or not weights.size:
        return None
    if op.op_type in MATMUL_OPS:
        return _match_dense_layer(op, weights, bias_vector, rank)
    if op.op_type in CONVOLUTIONS:
        weights = weights.reshape(op.get_attribute("group"), -1, *weights.shape[1:])
        weights = weights if op.op_type == "Conv" else weights.swapaxes(1, 2)
        output_channel_count = weights.shape[0] * weights.shape[1]
        return LinearOp(op, op.input, weights, bias_vector, (1,), (output_channel_count,))
    channel_axes, channel_sizes = (1,), weights.shape
    if op.op_type in LAYER_NORMS:
        channel_axes = tuple(range(rank)[op.get_attribute("axis") :])  # type: ignore[assignment]
        if channel_sizes != facts.require_shape(value)[channel_axes[0] :] or (
            bias_vector is not None and bias_vector.shape != channel_sizes
        ):
            return None
    bias_vector = None if bias_vector is None else bias_vector.ravel()
    return LinearOp(
        op, op.input, weights.reshape(-1, 1, 1), bias_vector, channel_axes, channel_sizes
    )


def _has_bias_shape(array: Array, feature_count: int) -> bool:
    return array.size == 1 or (array.size == feature_count and array.shape[-1] == feature_count)


def _match_dense_layer(
    op: OnnxOp, weights: Array, bias: Array | None, rank: int
) -> LinearOp | None:
    if weights.ndim != 2:
        return None
    is_gemm = op.op_type == "Gemm"
    matrix = weights if is_gemm and op.get_attribute("transB") else weights.T
    if is_gemm and op.get_attribute("alpha") != 1:
        matrix = matrix * np.float32(op.get_attribute("alpha"))
    if bias is not None:
        if not _has_bias_shape(bias, len(matrix)):
            return None
        bias = np.resize(bias, len(matrix)).astype(float) * op.get_attribute("beta")
    return LinearOp(op, op.input, matrix[None], bias, (rank - 1,), (len(matrix),))
