"""Fourier transforms as matrix products of bounded size, in O(n log n) time for n samples.

Inside this module a signal has the shape [component, sample, batch]. A real signal has one
component, and a complex signal has two.
"""

import numpy as np

from opt_tool.dialects.core.tensors import Array
from opt_tool.dialects.onnx.axis_rules import normalize_axis
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.expansion.preconditions import (
    promote_to_float32,
    require_static_size,
    require_table_size,
)
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import require_match
from opt_tool.transforms.rewriting.onnx import OnnxRewriter
from opt_tool.transforms.rewriting.onnx_expressions import (
    OnnxExpression,
    emit_max_size,
    wrap_operands,
)

RULES = Rules("onnx")

_MAX_RADIX = 64
_MAX_DENSE_LENGTH = 128
"""The maximum transform length that is computed as a single matrix product."""


def _compute_roots_of_unity(exponents: Array, length: int) -> Array:
    return np.exp(2j * np.pi / length * (exponents % length))


def _make_real_matrices(factors: Array) -> Array:
    """Return the real 2x2 matrix of each factor, as [result component, input component, ...]."""
    return np.array([[factors.real, -factors.imag], [factors.imag, factors.real]])


def _multiply_complex(x: OnnxExpression, factors: Array) -> OnnxExpression:
    """Multiply `x` by complex `factors`, shaped like `x` without its first and last axes."""
    matrices = _make_real_matrices(factors)[..., None]
    real_part_product = x.slice(0, 0, 1) * matrices[:, 0]
    return (
        real_part_product
        if x.get_size(0) == 1
        else real_part_product + x.slice(0, 1, 2) * matrices[:, 1]
    )


def _emit_dense_dft(x: OnnxExpression, length: int, bin_count: int, sign: int) -> OnnxExpression:
    component_count = require_static_size(x.get_size(0), "the size of the last input axis")
    roots = _compute_roots_of_unity(
        sign * np.outer(np.arange(bin_count), np.arange(length)), length
    )
    dft_matrix = _make_real_matrices(roots)[:, :component_count].transpose(1, 3, 0, 2)
    signal_rows = x.reshape(component_count * length, -1).transpose(1, 0)
    return (
        (signal_rows @ dft_matrix.reshape(-1, 2 * bin_count))
        .transpose(1, 0)
        .reshape(2, bin_count, -1)
    )


def _emit_bluestein_fft(
    x: OnnxExpression, length: int, bin_count: int, sign: int
) -> OnnxExpression:
    """Emit the DFT of `x` as a circular convolution whose length is a power of two."""
    padded_length = 1 << (2 * length - 2).bit_length()
    require_table_size(4 * padded_length)
    chirp = _compute_roots_of_unity(sign * np.arange(length) ** 2, 2 * length)
    chirp_filter = np.concatenate(
        [chirp, np.zeros(padded_length - 2 * length + 1), chirp[:0:-1]]
    ).conj()
    spectrum = _emit_fft(
        _multiply_complex(x, chirp).resize_axis(1, padded_length), padded_length, padded_length, -1
    )
    filtered_spectrum = _multiply_complex(spectrum, np.fft.fft(chirp_filter) / padded_length)
    return _multiply_complex(
        _emit_fft(filtered_spectrum, padded_length, bin_count, 1), chirp[:bin_count]
    )


def _emit_fft(x: OnnxExpression, length: int, bin_count: int, sign: int) -> OnnxExpression:
    """Emit the first `bin_count` unnormalized bins of `x`, by recursive Cooley-Tukey steps."""
    if length <= _MAX_DENSE_LENGTH:
        return _emit_dense_dft(x, length, bin_count, sign)
    radices = [radix for radix in range(2, _MAX_RADIX + 1) if length % radix == 0]
    if not radices:
        return _emit_bluestein_fft(x, length, bin_count, sign)
    radix = min(radices, key=lambda radix: radix + length // radix)
    sub_length = length // radix
    partial_bins = _emit_dense_dft(x.reshape(x.get_size(0), radix, -1), radix, radix, sign)
    twiddle_factors = _compute_roots_of_unity(
        sign * np.outer(np.arange(radix), np.arange(sub_length)), length
    )
    twiddled_bins = _multiply_complex(
        partial_bins.reshape(2, radix, sub_length, -1), twiddle_factors
    )
    sub_bin_count = -(-bin_count // radix)
    bins = _emit_fft(
        twiddled_bins.transpose(0, 2, 1, 3).reshape(2, sub_length, -1),
        sub_length,
        sub_bin_count,
        sign,
    )
    return bins.reshape(2, sub_bin_count * radix, -1).slice(1, 0, bin_count)


def _emit_axis_fft(
    x: OnnxExpression, axis: int, length: int, bin_count: int, sign: int
) -> OnnxExpression:
    """Transform `x` along `axis`. `x` and the result have their components last, as in ONNX."""
    require_table_size(4 * length)
    require_match(
        x.get_size(-1) in (1, 2), "the last axis of the input must have the static size 1 or 2"
    )
    perm = [
        x.rank - 1,
        axis,
        *(batch_axis for batch_axis in range(x.rank - 1) if batch_axis != axis),
    ]
    signal = x.transpose(*perm)
    component_count, _, *batch_sizes = signal.get_sizes()
    bins = _emit_fft(signal.reshape(component_count, length, -1), length, bin_count, sign)
    return bins.reshape(2, bin_count, *batch_sizes).transpose(*np.argsort(perm).tolist())


@RULES("DFT")
def expand_dft(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Expand DFT to matrix products. Requires a constant `axis` and `dft_length`."""
    operands = wrap_operands(op, rewriter)
    x = promote_to_float32(operands["input"])
    axis = rewriter.facts.require_ints(operands["axis"].value)[0] if "axis" in operands else -2
    axis = normalize_axis(op, axis, x.rank)
    require_match(axis < x.rank - 1, f"axis={axis} must not be the last axis")
    is_inverse, is_onesided = op.get_attribute("inverse"), op.get_attribute("onesided")
    dft_length = 2 * (x.get_size(axis) - 1) if is_inverse and is_onesided else x.get_size(axis)
    dft_length = (
        operands["dft_length"].get_elements()[0] if "dft_length" in operands else dft_length
    )
    length = require_static_size(dft_length, "dft_length, or the input size along axis,")
    require_table_size(4 * length)
    bin_count = length // 2 + 1 if is_onesided else length
    if not is_inverse:
        result = _emit_axis_fft(x.resize_axis(axis, length), axis, length, bin_count, -1)
    elif not is_onesided:
        result = _emit_axis_fft(x.resize_axis(axis, length), axis, length, length, 1) / length
    else:  # Each bin also represents its conjugate bin, unless both have the same index.
        bin_weights = np.where(2 * np.arange(bin_count) % length, 2, 1) / length
        x = x.resize_axis(axis, bin_count) * bin_weights.reshape(-1, *[1] * (x.rank - axis - 1))
        result = _emit_axis_fft(x.resize_axis(axis, length), axis, length, length, 1)
        result = result.slice(-1, 0, 1)
    return result.cast(operands["input"].dtype).value


def _split_frames(signal: OnnxExpression, frame_length: int, frame_step: int) -> OnnxExpression:
    """Split `signal` [batch, sample, component] into [batch, frame, `frame_length`, component]."""
    batch_size, sample_count, component_count = signal.get_sizes()
    frame_count = emit_max_size(sample_count + (frame_step - frame_length), 0) // frame_step
    blocks_per_frame = -(-frame_length // frame_step)
    require_match(
        not isinstance(frame_count, int) or frame_count > 0,
        f"the signal length {sample_count} is less than frame_length={frame_length}",
    )
    block_count = frame_count + (blocks_per_frame - 1)
    padded_signal = signal.pad(1, 0, -frame_length % frame_step).slice(
        1, 0, block_count * frame_step
    )
    blocks = padded_signal.reshape(batch_size, block_count, frame_step * component_count)
    if blocks_per_frame > 1:
        block_indices = signal.emit_range(frame_count, 1) + signal.emit_range(blocks_per_frame)
        blocks = blocks.emit_op("Gather", block_indices, axis=1)
    frames = blocks.reshape(batch_size, frame_count, blocks_per_frame * frame_step, component_count)
    return frames.slice(2, 0, frame_length)


@RULES("STFT")
def expand_stft(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Transform each windowed frame. Requires a constant `frame_step` and `frame_length`."""
    operands = wrap_operands(op, rewriter)
    signal, window = promote_to_float32(operands["signal"]), operands.get("window")
    signal = signal if signal.rank == 3 else signal.reshape(*signal.get_sizes(), 1)
    length_expression = signal.get_size(1) if window is None else window.get_size(0)
    length_expression = (
        operands["frame_length"].get_elements()[0]
        if "frame_length" in operands
        else length_expression
    )
    frame_length = require_static_size(length_expression, "frame_length")
    frame_step = require_static_size(operands["frame_step"].get_elements()[0], "frame_step")
    frames = _split_frames(signal, frame_length, frame_step)
    if window is not None:
        frames *= window.cast("float32").reshape(frame_length, 1)
    bin_count = frame_length // 2 + 1 if op.get_attribute("onesided") else frame_length
    return (
        _emit_axis_fft(frames, 2, frame_length, bin_count, -1).cast(operands["signal"].dtype).value
    )
