"""Merging two consecutive dense layers, or two consecutive convolutions."""

from math import prod
from typing import Any

import numpy as np

from opt_tool.dialects.core.tensors import Array
from opt_tool.dialects.onnx.operators.linear import MATMUL_OPS
from opt_tool.dialects.onnx.operators.spatial import get_window
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.transforms.fusion.linear import has_implicit_padding
from opt_tool.transforms.fusion.linear_op import LinearOp, match_linear_op
from opt_tool.transforms.rewriting.affine import require_no_overflow
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import (
    get_single_use_producer,
    require_match,
    require_value,
)
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

RULES = Rules("onnx")


def _match_linear_pair(
    op: OnnxOp, facts: ShapeAnalysis, *op_types: str
) -> tuple[LinearOp, LinearOp]:
    failure_reason = "the op and its producer are not both linear ops with constant weights"
    require_match(get_single_use_producer(op.input, *op_types), failure_reason)
    producer_layer = require_value(match_linear_op(op.input, facts), failure_reason)
    consumer_layer = require_value(match_linear_op(op.result, facts), failure_reason)
    require_match(op.weights.has_one_use(), f"the weights of the {op.op_type} are shared")
    return producer_layer, consumer_layer


def _require_no_weight_growth(
    producer_layer: LinearOp, consumer_layer: LinearOp, tap_count: int
) -> None:
    """Bound the merged weight count, and thus the FLOPs: `consumer_layer` adds no output pixels."""
    merged_weight_count = (
        consumer_layer.output_channel_count * producer_layer.weights.shape[2] * tap_count
    )
    require_match(
        merged_weight_count <= producer_layer.weights.size + consumer_layer.weights.size,
        f"the {merged_weight_count} merged weights exceed the original "
        f"{producer_layer.weights.size} + {consumer_layer.weights.size}",
    )


def _multiply_weights(consumer_weights: Array, producer_weights: Array) -> Array:
    with require_no_overflow("the merged weights are not finite"):
        merged_weights: Array = np.matmul(
            consumer_weights, producer_weights, dtype=np.result_type(producer_weights, np.float32)
        )
    return merged_weights


@RULES(*MATMUL_OPS)
def merge_dense_layers(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Merge `op` with the dense layer that produces its input.

    Requires merged weights no larger than the original weights, which excludes a low-rank pair.
    """
    producer_layer, consumer_layer = _match_linear_pair(op, rewriter.facts, *MATMUL_OPS, "Add")
    require_match(
        not (op.op_type == "Gemm" and op.get_attribute("transA")), "the consumer has transA=1"
    )
    _require_no_weight_growth(producer_layer, consumer_layer, 1)
    merged_layer = producer_layer.replace_weights(
        _multiply_weights(consumer_layer.weights, producer_layer.weights)
    )
    return merged_layer.replace_bias(
        consumer_layer.compute_constant_response(producer_layer.bias)
    ).emit(rewriter)


@RULES("Conv")
def merge_convolutions(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Merge `op` with the Conv that produces its input.

    Requires equal group counts and no growth of the weights.

    If `op` pads its input, the producer must be pointwise and have no bias, to preserve zeros.
    """
    facts = rewriter.facts
    producer_layer, consumer_layer = _match_linear_pair(op, facts, "Conv")
    producer_window, consumer_window = get_window(producer_layer.op, facts), get_window(op, facts)
    require_match(
        len(producer_layer.weights) == len(consumer_layer.weights)
        and producer_window.auto_pad == consumer_window.auto_pad == "NOTSET",
        f"the group counts {len(producer_layer.weights)} and {len(consumer_layer.weights)} differ, "
        "or auto_pad is not resolved",
    )
    spatial_axes, merged_pads = range(len(producer_window.kernel)), producer_window.pads
    if has_implicit_padding(op, facts):
        require_match(
            set(producer_window.kernel + producer_window.strides) == {1}
            and not any(producer_window.pads),
            f"the consumer has pads={consumer_window.pads}, and the producer is not pointwise",
        )
        require_match(
            producer_layer.bias is None or not producer_layer.bias.any(),
            f"the consumer has pads={consumer_window.pads}, and the producer has a bias",
        )
        require_match(
            all(
                sum(consumer_window.get_padding(axis)) < consumer_window.get_effective_size(axis)
                for axis in spatial_axes
            ),
            f"the consumer's pads={consumer_window.pads} enlarge its result",
        )
        merged_pads = consumer_window.pads
    merged_kernel_shape = [
        (consumer_window.get_effective_size(axis) - 1) * producer_window.strides[axis]
        + producer_window.get_effective_size(axis)
        for axis in spatial_axes
    ]
    _require_no_weight_growth(producer_layer, consumer_layer, prod(merged_kernel_shape))
    channel_counts = (*consumer_layer.weights.shape[:2], producer_layer.weights.shape[2])
    merged_weights = np.zeros(
        (*channel_counts, *merged_kernel_shape), np.result_type(producer_layer.weights, np.float32)
    )
    producer_matrix = producer_layer.weights.reshape(*producer_layer.weights.shape[:2], -1)
    for kernel_index in np.ndindex(*consumer_window.kernel):
        tap_starts = [
            kernel_index[axis] * consumer_window.dilations[axis] * producer_window.strides[axis]
            for axis in spatial_axes
        ]
        kernel_slices: list[Any] = [
            slice(
                tap_starts[axis],
                tap_starts[axis] + producer_window.get_effective_size(axis),
                producer_window.dilations[axis],
            )
            for axis in spatial_axes
        ]
        tap_product = _multiply_weights(consumer_layer.weights[..., *kernel_index], producer_matrix)
        merged_weights[..., *kernel_slices] += tap_product.reshape(
            *channel_counts, *producer_window.kernel
        )
    merged_layer = producer_layer.replace_weights(merged_weights).replace_bias(
        consumer_layer.compute_constant_response(producer_layer.bias)
    )
    merged_strides = [
        producer_window.strides[axis] * consumer_window.strides[axis] for axis in spatial_axes
    ]
    return merged_layer.emit(
        rewriter,
        kernel_shape=merged_kernel_shape,
        strides=merged_strides,
        pads=merged_pads,
        dilations=None,
        auto_pad=None,
    )
