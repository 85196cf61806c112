"""Expansion of the operators on blockwise quantized weights to a blocked DequantizeLinear."""

import ml_dtypes
import numpy as np
from xdsl.ir import OpResult

from opt_tool.dialects.core.tensors import Array, get_element_type, is_float
from opt_tool.dialects.core.weights import permit_input_quantization
from opt_tool.transforms.contrib.registry import ContribOp, register_expansion
from opt_tool.transforms.rewriting.driver import Replacement
from opt_tool.transforms.rewriting.matchers import require_match, require_value
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

_INT8_ACCURACY_LEVELS = (0, 4)  # accuracy_level 0 is unset, and 4 is int8


def _get_constant_input(op: ContribOp, rewriter: OnnxRewriter, input_name: str) -> Array:
    array = rewriter.facts.get_constant(op.get_operand(input_name))
    return require_value(array, f"input '{input_name}' is not a constant")


def _get_constant_matrix(
    op: ContribOp, rewriter: OnnxRewriter, input_name: str, *shape: int
) -> Array:
    array = _get_constant_input(op, rewriter, input_name)
    require_match(
        array.size == np.prod(shape),
        f"input '{input_name}' has {array.size} elements, expected {np.prod(shape)}",
    )
    return array.reshape(shape)


def _unpack_signed_integers(packed_array: Array, bit_width: int) -> Array:
    """Unpack the last axis, low bits first, and subtract the zero point 2 ** (`bit_width` - 1)."""
    require_match(bit_width in (2, 4, 8), f"attribute 'bits' is {bit_width}, expected 2, 4 or 8")
    require_match(
        packed_array.dtype == np.uint8, f"packed data has type {packed_array.dtype}, expected uint8"
    )
    bit_fields = np.stack(
        [packed_array >> shift & (1 << bit_width) - 1 for shift in range(0, 8, bit_width)], axis=-1
    )
    signed_array = (
        (bit_fields - np.uint8(1 << bit_width - 1))
        .view(np.int8)
        .reshape(*packed_array.shape[:-1], -1)
    )
    return signed_array if bit_width == 8 else signed_array.astype(ml_dtypes.int4)


def _emit_dequantize(
    rewriter: OnnxRewriter, operand_arrays: list[Array], axis: int, block_size: int
) -> OpResult:
    operands = map(rewriter.emit_constant, operand_arrays)
    return rewriter.emit("DequantizeLinear", *operands, axis=axis, block_size=block_size)


@register_expansion(
    "MatMulNBits",
    inputs="A B scales zero_points g_idx bias",
    attributes={"K": 0, "N": 0, "bits": 4, "block_size": 0, "accuracy_level": 0},
)
def expand_matmul_nbits(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    input_feature_count, output_feature_count, bit_width, block_size = map(
        op.get_attribute, ("K", "N", "bits", "block_size")
    )
    require_match(
        min(input_feature_count, output_feature_count, bit_width, block_size) > 0
        and block_size % 8 == 0,
        f"attributes K={input_feature_count}, N={output_feature_count}, bits={bit_width} and"
        f" block_size={block_size} must be positive, and block_size a multiple of 8",
    )
    x, emit, block_count = op.get_operand("A"), rewriter.emit, -(-input_feature_count // block_size)
    packed_array = _get_constant_matrix(
        op, rewriter, "B", output_feature_count, block_count * block_size * bit_width // 8
    )
    weights = _unpack_signed_integers(packed_array, bit_width)
    scales = _get_constant_matrix(op, rewriter, "scales", output_feature_count, block_count)
    if op.get_optional_operand("g_idx"):  # sort the input features by block
        block_indices = _get_constant_input(op, rewriter, "g_idx").ravel()[:input_feature_count]
        feature_permutation = np.argsort(block_indices, kind="stable")
        require_match(
            np.array_equal(
                block_indices[feature_permutation], np.arange(input_feature_count) // block_size
            ),
            f"input 'g_idx' does not assign block_size={block_size} features to each block",
        )
        if (feature_permutation != np.arange(input_feature_count)).any():
            x = emit("Gather", x, rewriter.emit_constant(feature_permutation), axis=-1)
            weights[:, :input_feature_count] = weights[:, feature_permutation]
    if pad_size := block_count * block_size - input_feature_count:
        x = emit("Pad", x, rewriter.emit_ints(0, pad_size), None, rewriter.emit_ints(-1))
    dequantize_arrays, zero_point_offsets = [weights, scales], None
    if zero_points := op.get_optional_operand("zero_points"):
        if is_float(rewriter.facts.require_dtype(zero_points)):
            zero_point_array = _get_constant_matrix(
                op, rewriter, "zero_points", output_feature_count, block_count
            )
            zero_point_offsets = ((1 << bit_width - 1) - zero_point_array) * scales
        else:
            packed_array = _get_constant_matrix(
                op, rewriter, "zero_points", output_feature_count, -(-block_count * bit_width // 8)
            )
            dequantize_arrays.append(
                _unpack_signed_integers(packed_array, bit_width)[:, :block_count]
            )
    dequantized_weights = _emit_dequantize(
        rewriter, [array.T for array in dequantize_arrays], 0, block_size
    )
    if op.get_attribute("accuracy_level") in _INT8_ACCURACY_LEVELS and bit_width < 8:
        permit_input_quantization(dequantized_weights)
    y = emit("MatMul", x, dequantized_weights)
    if zero_point_offsets is not None:  # a float zero point multiplies the sum of each input block
        rank = len(rewriter.facts.require_shape(x))
        input_blocks = emit(
            "Reshape", x, rewriter.emit_ints(*[0] * (rank - 1), block_count, block_size)
        )
        block_sums = emit("ReduceSum", input_blocks, rewriter.emit_ints(-1), keepdims=0)
        y = emit("Add", y, emit("MatMul", block_sums, rewriter.emit_constant(zero_point_offsets.T)))
    bias = op.get_optional_operand("bias")
    return y if bias is None else emit("Add", y, bias)


@register_expansion(
    "GatherBlockQuantized",
    inputs="data indices scales zero_points",
    attributes={"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1},
)
def expand_gather_block_quantized(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    """Gather from the dequantized `data`. An index that is out of range selects zeros."""
    data, scales = (
        _get_constant_input(op, rewriter, "data"),
        _get_constant_input(op, rewriter, "scales"),
    )
    require_match(not is_float(data.dtype), f"input 'data' of type {data.dtype} is not supported")
    axes = [op.get_attribute(name) for name in ("gather_axis", "quantize_axis")]
    require_match(
        all(-data.ndim <= axis < data.ndim for axis in axes),
        f"gather_axis={axes[0]} or quantize_axis={axes[1]} is out of range for rank {data.ndim}",
    )
    gather_axis, quantize_axis = (axis % data.ndim for axis in axes)
    zero_point_arrays = (
        [_get_constant_input(op, rewriter, "zero_points")]
        if op.get_optional_operand("zero_points")
        else []
    )
    if data.dtype == np.uint8:
        data, *zero_point_arrays = (
            _unpack_signed_integers(array, op.get_attribute("bits"))
            for array in (data, *zero_point_arrays)
        )
        zero_point_arrays = [array[..., : scales.shape[-1]] for array in zero_point_arrays]
    dequantized_data = _emit_dequantize(
        rewriter, [data, scales, *zero_point_arrays], quantize_axis, op.get_attribute("block_size")
    )
    indices, emit = op.get_operand("indices"), rewriter.emit
    axis_size, index_dtype = data.shape[gather_axis], rewriter.facts.require_dtype(indices)
    clamped_indices = emit(
        "Clip",
        indices,
        *(rewriter.emit_constant(bound, index_dtype) for bound in (-axis_size, axis_size - 1)),
    )
    in_range_mask = emit(
        "Cast", emit("Equal", clamped_indices, indices), to=get_element_type(scales.dtype).onnx_code
    )
    if trailing_axes := range(gather_axis + 1 - data.ndim, 0):
        in_range_mask = emit("Unsqueeze", in_range_mask, rewriter.emit_ints(*trailing_axes))
    return emit(
        "Mul", emit("Gather", dequantized_data, clamped_indices, axis=gather_axis), in_range_mask
    )
