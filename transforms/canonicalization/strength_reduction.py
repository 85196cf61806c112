"""Replacement of ops with simpler equivalents."""

from opt_tool.dialects.core.permutations import is_identity
from opt_tool.dialects.core.tensors import get_element_type, get_tensor_spec
from opt_tool.dialects.onnx.operators.reshaping import get_permutation
from opt_tool.dialects.onnx.ops import OnnxOp, producer
from opt_tool.dialects.onnx.types import is_omitted
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import VIEW_OPS, get_attributes
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

RULES = Rules("onnx")


@RULES("Concat")
def drop_empty_concat_inputs(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Remove the inputs that are empty along `axis`, unless all inputs are empty."""
    axis = op.get_attribute("axis")
    nonempty_inputs = [
        value
        for value in op.operands
        if (shape := rewriter.facts.get_shape(value)) is None or shape[axis] != 0
    ]
    if 0 < len(nonempty_inputs) < len(op.operands):
        return rewriter.emit("Concat", *nonempty_inputs, axis=axis)
    return None


@RULES("Concat")
def replace_concat_with_tile(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Rewrite a Concat of one repeated value of known rank as Tile. Shape tensors are skipped."""
    repeated_value, repeat_count = op.input, len(op.operands)
    rank = rewriter.facts.get_rank(repeated_value)
    if (
        rank is None
        or repeat_count < 2
        or any(operand is not repeated_value for operand in op.operands)
    ):
        return None
    if (
        rewriter.facts.get_symbolic_value(repeated_value) is not None
        or rewriter.facts.require_dtype(repeated_value).kind not in "biuf"
    ):
        return None
    repeats = [
        repeat_count if axis == op.get_attribute("axis") % rank else 1 for axis in range(rank)
    ]
    return rewriter.emit("Tile", repeated_value, rewriter.emit_ints(*repeats))


@RULES("Transpose")
def compose_transposes(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Compose `op` with a preceding Transpose, which remains if it has other users.

    Requires a known rank.
    """
    inner_transpose, rank = producer(op.input, "Transpose"), rewriter.facts.get_rank(op.input)
    if inner_transpose is None or rank is None:
        return None
    perm = [get_permutation(inner_transpose, rank)[axis] for axis in get_permutation(op, rank)]
    if is_identity(perm):
        return inner_transpose.input
    return rewriter.emit("Transpose", inner_transpose.input, perm=perm)


@RULES("MaxPool")
def drop_unused_indices(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Remove the `Indices` result of `op` if it is unused."""
    if len(op.results) == 1 or op.results[1].first_use is not None:
        return None
    return [rewriter.emit("MaxPool", op.input, **get_attributes(op)), None]


@RULES("CastLike")
def replace_cast_like_with_cast(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Rewrite `op` as Cast. Requires the element type of `target_type` to be known."""
    target_spec = get_tensor_spec(op.get_operand("target_type").type)
    if target_spec is None:
        return None
    attributes = get_attributes(op)
    return rewriter.emit(
        "Cast", op.input, to=get_element_type(target_spec.dtype).onnx_code, **attributes
    )


@RULES(*VIEW_OPS)
def fold_view_into_quantized_weights(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Apply `op` to the constant input of a DequantizeLinear.

    For a reshape, the DequantizeLinear must be per-tensor and have a single use.
    """
    dequantize = producer(op.input, "DequantizeLinear")
    if dequantize is None or not (op.input.has_one_use() or op.op_type == "Transpose"):
        return None
    quantized_array, scale = (
        rewriter.facts.get_constant(operand) for operand in dequantize.operands[:2]
    )
    result_shape = rewriter.facts.get_shape(op.result)
    if quantized_array is None or scale is None or result_shape is None:
        return None
    attributes, quantization_operands = get_attributes(dequantize), list(dequantize.operands[1:])
    is_blocked = dequantize.get_attribute("block_size")
    if op.op_type == "Transpose":
        perm = get_permutation(op, quantized_array.ndim)
        quantized_array = quantized_array.transpose(perm)
        if is_blocked:
            quantization_operands = [
                rewriter.emit("Transpose", value, perm=perm)
                for value in quantization_operands
                if not is_omitted(value)
            ]
        if scale.size > 1 or is_blocked:
            attributes["axis"] = perm.index(dequantize.get_attribute("axis") % quantized_array.ndim)
    elif scale.size == 1 and not is_blocked and all(isinstance(size, int) for size in result_shape):
        quantized_array = quantized_array.reshape(result_shape)  # type: ignore[arg-type]
    else:
        return None
    operands = [rewriter.emit_constant(quantized_array), *quantization_operands]
    return rewriter.emit("DequantizeLinear", *operands, **attributes)
