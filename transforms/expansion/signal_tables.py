"""Expansion of window functions and mel filter banks."""

import math
from functools import reduce
from operator import add

import numpy as np

from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.expansion.preconditions import (
    require_table_size,
)
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import (
    get_scalar,
    require_match,
    require_value,
)
from opt_tool.transforms.rewriting.onnx import OnnxRewriter
from opt_tool.transforms.rewriting.onnx_expressions import (
    OnnxExpression,
)

RULES = Rules("onnx")


def _get_cosine_coefficients(op: OnnxOp) -> tuple[float, ...]:
    if op.op_type == "HammingWindow":
        return op.get_attribute("alpha"), -op.get_attribute("beta")
    return (0.5, -0.5) if op.op_type == "HannWindow" else (0.42, -0.5, 0.08)


@RULES("BlackmanWindow", "HammingWindow", "HannWindow")
def expand_window(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Fold `op` in float64 if its `size` operand is constant.

    A non-constant `size` requires a float32 or float16 result.
    """
    size_operand, dtype = (
        OnnxExpression(rewriter, op.input),
        rewriter.facts.require_dtype(op.result),
    )
    (window_size,), (constant_term, *coefficients) = (
        size_operand.get_elements(),
        _get_cosine_coefficients(op),
    )
    period = window_size if op.get_attribute("periodic") else window_size - 1
    if isinstance(window_size, int) and isinstance(period, int):
        require_match(period > 0, f"the period must be positive, got {period}")
        require_table_size(window_size)
        angles = (
            np.outer(np.arange(window_size), np.arange(1, len(coefficients) + 1))
            * math.tau
            / period
        )
        return rewriter.emit_constant((np.cos(angles) @ coefficients + constant_term).astype(dtype))
    require_match(
        dtype.name in ("float32", "float16"),
        f"size must be constant for the result type {dtype.name}",
    )
    phases = size_operand.emit_range(window_size).cast("float32") / size_operand.wrap_operand(
        period, "float32"
    )
    cosine_terms = (
        (phases * (math.tau * harmonic)).emit_op("Cos") * coefficient
        for harmonic, coefficient in enumerate(coefficients, 1)
    )
    return (reduce(add, cosine_terms) + constant_term).cast(dtype).value


@RULES("MelWeightMatrix")
def fold_mel_weight_matrix(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Fold the filter bank.

    Requires constant operands, and edge frequencies from 0 to the Nyquist frequency.
    """
    filter_count, dft_length, sample_rate, *edge_frequencies = (
        require_value(get_scalar(operand), f"input {index} must be a constant scalar")
        for index, operand in enumerate(op.operands)
    )
    require_match(
        min(filter_count, dft_length, sample_rate) > 0
        and 0 <= edge_frequencies[0] <= edge_frequencies[1],
        f"num_mel_bins={filter_count}, dft_length={dft_length} and sample_rate={sample_rate} must"
        f" be positive, and the edge frequencies {edge_frequencies} non-negative and ascending",
    )
    bin_count = int(dft_length) // 2 + 1
    require_table_size(bin_count * int(filter_count))
    lower_mel, upper_mel = 2595 * np.log10(1 + np.array(edge_frequencies) / 700)
    corner_mels = lower_mel + np.arange(filter_count + 2) * (
        (upper_mel - lower_mel) / (filter_count + 2)
    )
    corner_bins = np.floor(
        (dft_length + 1) * (700 * (10 ** (corner_mels / 2595) - 1)) / sample_rate
    )
    require_match(
        corner_bins[-1] <= bin_count,
        f"upper_edge_hertz={edge_frequencies[1]} exceeds the Nyquist frequency",
    )
    left_bins, center_bins, right_bins = corner_bins[:-2], corner_bins[1:-1], corner_bins[2:]
    center_offsets = np.arange(bin_count)[:, None] - center_bins
    slope_widths = np.maximum(
        np.where(center_offsets < 0, center_bins - left_bins, right_bins - center_bins), 1
    )
    filter_weights = np.maximum(slope_widths - np.abs(center_offsets), 0) / slope_widths
    return rewriter.emit_constant(filter_weights.astype(rewriter.facts.require_dtype(op.result)))
