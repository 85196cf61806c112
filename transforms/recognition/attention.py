"""Decomposition of Attention and RotaryEmbedding, so the layout solver can order their axes."""

from functools import partial, reduce
from math import inf

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.dims import Dim
from opt_tool.dialects.core.tensors import NUMPY_FLOAT_DTYPES, DType, get_element_type
from opt_tool.dialects.onnx.interfaces import DynamicSizeNotApplicable, NotApplicable
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.index_builders import (
    emit_axis_indices,
    emit_cast,
    emit_unsqueeze,
)
from opt_tool.transforms.rewriting.matchers import (
    DimSource,
    emit_dim,
    emit_onnx_reshape,
    emit_onnx_transpose,
    require_match,
)
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

RULES = Rules("onnx")

HEAD_PERMUTATION = (0, 2, 1, 3)
_MAX_CONSTANT_MASK_ELEMENTS = 1 << 16
_MAX_WINDOW_SIZE = 1 << 30
"""An upper bound on window sizes that keeps token indices within int32."""


def require_positive_dim(size: Dim | None) -> int:
    if not isinstance(size, int) or size < 1:
        error_type = NotApplicable if isinstance(size, int) else DynamicSizeNotApplicable
        raise error_type(f"a head count or dimension is dynamic or not positive: {size}")
    return size


def get_dim_sources(value: SSAValue, *axes: int) -> list[DimSource]:
    return [[(value, axis)] for axis in axes]


def emit_split_heads(rewriter: OnnxRewriter, x: SSAValue, head_count: int | None) -> SSAValue:
    """Reshape `x` from [batch, position, hidden] to [batch, position, head, feature]."""
    shape, head_count = rewriter.facts.require_shape(x), require_positive_dim(head_count)
    require_match(
        len(shape) == 3 and require_positive_dim(shape[2]) % head_count == 0,
        f"the input of shape [{', '.join(map(str, shape))}] must have rank 3"
        f" and a hidden size divisible by {head_count} heads",
    )
    return emit_onnx_reshape(
        rewriter,
        x,
        [*get_dim_sources(x, 0, 1), head_count, require_positive_dim(shape[2]) // head_count],
    )


def emit_merge_heads(rewriter: OnnxRewriter, x: SSAValue) -> SSAValue:
    return emit_onnx_reshape(rewriter, x, [*get_dim_sources(x, 0, 1), [(x, 2), (x, 3)]])


def _emit_position_mask(op: OnnxOp, rewriter: OnnxRewriter, scores: SSAValue) -> SSAValue | None:
    """Emit the mask of the keys that `is_causal`, the window and `nonpad_kv_seqlen` allow."""
    emit, require_shape = rewriter.emit, rewriter.facts.require_shape
    past_key, key_lengths = map(op.get_optional_operand, ("past_key", "nonpad_kv_seqlen"))
    left_window_size = op.get_attribute("left_window_size")
    right_window_size = (
        0 if op.get_attribute("is_causal") else op.get_attribute("right_window_size")
    )
    if left_window_size < 0 and right_window_size < 0 and key_lengths is None:
        return None
    query_count, key_count = require_shape(scores)[2:]
    mask_element_count, past_length = (
        query_count * key_count,
        require_shape(past_key)[2] if past_key else 0,
    )
    is_mask_within_limit = (
        isinstance(mask_element_count, int) and mask_element_count <= _MAX_CONSTANT_MASK_ELEMENTS
    )
    if is_mask_within_limit and isinstance(past_length, int) and key_lengths is None:
        query_indices, key_indices = np.indices(
            tuple(map(require_positive_dim, (query_count, key_count)))
        )
        key_offsets = key_indices - query_indices - past_length
        is_unmasked = ((left_window_size < 0) | (key_offsets >= -left_window_size)) & (
            (right_window_size < 0) | (key_offsets <= right_window_size)
        )
        return rewriter.emit_constant(is_unmasked)

    query_positions = emit_unsqueeze(rewriter, emit_axis_indices(rewriter, scores, 2), 1)
    key_positions, conditions = emit_axis_indices(rewriter, scores, 3), list[SSAValue]()
    if past_key is not None:
        query_positions = emit("Add", query_positions, emit_dim(rewriter, [(past_key, 2)]))
    if key_lengths is not None:
        key_lengths = emit_unsqueeze(rewriter, key_lengths, 1, 2, 3)
        query_positions = emit(
            "Add", query_positions, emit("Sub", key_lengths, emit_dim(rewriter, [(scores, 2)]))
        )
        conditions.append(emit("Less", key_positions, key_lengths))
    if left_window_size >= 0:
        window_starts = emit(
            "Sub", query_positions, rewriter.emit_ints(min(left_window_size, _MAX_WINDOW_SIZE))
        )
        conditions.append(emit("GreaterOrEqual", key_positions, window_starts))
    if right_window_size >= 0:
        right_offset = rewriter.emit_ints(min(right_window_size, _MAX_WINDOW_SIZE))
        conditions.append(
            emit(
                "LessOrEqual",
                key_positions,
                emit("Add", query_positions, right_offset)
                if right_window_size
                else query_positions,
            )
        )
    return reduce(partial(emit, "And"), conditions)


def _emit_mask_bias(rewriter: OnnxRewriter, mask: SSAValue, dtype: DType) -> SSAValue:
    if rewriter.facts.require_dtype(mask).kind != "b":
        return emit_cast(rewriter, mask, dtype)
    if (mask_array := get_constant(mask)) is not None:
        return rewriter.emit_constant(np.where(mask_array, 0, -inf), dtype)
    return rewriter.emit(
        "Where", mask, rewriter.emit_constant(0, dtype), rewriter.emit_constant(-inf, dtype)
    )


def emit_padded_bias(rewriter: OnnxRewriter, bias: SSAValue, scores: SSAValue) -> SSAValue:
    """Pad `bias` with -inf to the key count of `scores`.

    ONNX pads the key axis of a mask instead of broadcasting it.
    """
    emit, emit_ints, facts = rewriter.emit, rewriter.emit_ints, rewriter.facts
    if facts.require_shape(bias)[-1:] == facts.require_shape(scores)[-1:]:
        return bias
    require_match(facts.require_shape(bias), "attn_mask is a scalar")
    pad_size = emit("Sub", emit_dim(rewriter, [(scores, 3)]), emit("Shape", bias, start=-1))
    fill_value = rewriter.emit_constant(-inf, facts.require_dtype(bias))
    return emit(
        "Pad", bias, emit("Concat", emit_ints(0), pad_size, axis=0), fill_value, emit_ints(-1)
    )


def _emit_score_stages(op: OnnxOp, rewriter: OnnxRewriter, scores: SSAValue) -> list[SSAValue]:
    """Emit the scores for each `qk_matmul_output_mode`. The last entry is the probabilities."""
    emit, facts, mask = rewriter.emit, rewriter.facts, op.get_optional_operand("attn_mask")
    dtype, capped_scores = facts.require_dtype(scores), scores
    if op.get_attribute("softcap") > 0:
        softcap = rewriter.emit_constant(op.get_attribute("softcap"), dtype)
        capped_scores = emit("Mul", emit("Tanh", emit("Div", scores, softcap)), softcap)
    biases = []
    if (position_mask := _emit_position_mask(op, rewriter, scores)) is not None:
        biases.append(_emit_mask_bias(rewriter, position_mask, dtype))
    if mask is not None:
        biases.append(emit_padded_bias(rewriter, _emit_mask_bias(rewriter, mask, dtype), scores))
    bias = reduce(partial(emit, "Add"), biases) if biases else None
    biased_scores = capped_scores if bias is None else emit("Add", capped_scores, bias)
    logits = biased_scores
    if (precision := op.get_attribute("softmax_precision")) not in (
        None,
        get_element_type(dtype).onnx_code,
    ):
        logits = emit("Cast", biased_scores, to=precision)
    probabilities = emit_cast(rewriter, emit("Softmax", logits), dtype)
    if bias is not None and _can_mask_all_keys(op, bias):
        # Attention returns zeros for a fully masked query, whereas Softmax returns NaN.
        row_maximum = emit("ReduceMax", bias, rewriter.emit_ints(-1))
        is_fully_masked = emit("Equal", row_maximum, rewriter.emit_constant(-inf, dtype))
        probabilities = emit(
            "Where", is_fully_masked, rewriter.emit_constant(0, dtype), probabilities
        )
    if op.get_optional_result(3):
        # ONNX Runtime outputs the minimum finite value for a score that a boolean mask excludes.
        min_value = rewriter.emit_constant(np.finfo(dtype).min, dtype)
        if mask is not None and facts.require_dtype(mask).kind == "b":
            biased_scores = emit("Max", biased_scores, min_value)
        elif position_mask is not None:
            biased_scores = emit("Where", position_mask, biased_scores, min_value)
    return [scores, capped_scores, biased_scores, probabilities]


def _can_mask_all_keys(op: OnnxOp, bias: SSAValue) -> bool:
    if (bias_array := get_constant(bias)) is not None:
        return not (bias_array > -inf).any(-1).all()
    has_mask = any(map(op.get_optional_operand, ("attn_mask", "nonpad_kv_seqlen")))
    return has_mask or op.get_attribute("left_window_size") >= 0


def emit_grouped_matmul(rewriter: OnnxRewriter, lhs: SSAValue, rhs: SSAValue) -> SSAValue:
    """Multiply `lhs` by `rhs` per head.

    Heads that share a matrix of `rhs` are stacked as rows, so `rhs` is not repeated.
    """
    head_count, kv_head_count = (
        require_positive_dim(rewriter.facts.require_shape(value)[1]) for value in (lhs, rhs)
    )
    if head_count == kv_head_count:
        return rewriter.emit("MatMul", lhs, rhs)
    require_match(
        head_count % kv_head_count == 0,
        f"q_num_heads={head_count} is not divisible by kv_num_heads={kv_head_count}",
    )
    grouped_lhs = emit_onnx_reshape(
        rewriter,
        lhs,
        [
            *get_dim_sources(lhs, 0),
            kv_head_count,
            head_count // kv_head_count,
            *get_dim_sources(lhs, 2, 3),
        ],
    )
    stacked_dims = [
        *get_dim_sources(grouped_lhs, 0, 1),
        [(grouped_lhs, 2), (grouped_lhs, 3)],
        *get_dim_sources(grouped_lhs, 4),
    ]
    matmul_result = rewriter.emit(
        "MatMul", emit_onnx_reshape(rewriter, grouped_lhs, stacked_dims), rhs
    )
    return emit_onnx_reshape(
        rewriter, matmul_result, [*get_dim_sources(lhs, 0, 1, 2), *get_dim_sources(rhs, 3)]
    )


@RULES("Attention")
def expand_attention(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Decompose `op` into MatMuls and a Softmax. Requires static head counts and one float type."""
    facts, (query, key, value) = rewriter.facts, op.operands[:3]
    dtype, has_merged_heads = facts.require_dtype(query), facts.get_rank(query) == 3
    require_match(
        dtype in NUMPY_FLOAT_DTYPES and facts.require_dtype(value) == dtype,
        f"Q ({dtype.name}) and V do not have the same float type",
    )
    output_mode = op.get_attribute("qk_matmul_output_mode")
    require_match(0 <= output_mode <= 3, f"qk_matmul_output_mode={output_mode} is not from 0 to 3")
    past_key = op.get_optional_operand("past_key")
    past_value = op.get_optional_operand("past_value")
    require_match(
        not (past_key and op.get_optional_operand("nonpad_kv_seqlen")),
        "both past_key and nonpad_kv_seqlen are present",
    )
    require_match(
        bool(past_key) == bool(past_value), "only one of past_key and past_value is present"
    )
    if has_merged_heads:
        head_counts = (
            op.get_attribute("q_num_heads"),
            op.get_attribute("kv_num_heads"),
            op.get_attribute("kv_num_heads"),
        )
        query, key, value = (
            emit_onnx_transpose(
                rewriter, emit_split_heads(rewriter, x, tensor_head_count), HEAD_PERMUTATION
            )
            for x, tensor_head_count in zip((query, key, value), head_counts)
        )
    require_match(
        facts.get_rank(query) == facts.get_rank(key) == facts.get_rank(value) == 4,
        "Q, K and V do not all have rank 3 or rank 4",
    )
    if past_key is not None:
        key = rewriter.emit("Concat", past_key, key, axis=2)
        value = rewriter.emit("Concat", past_value, value, axis=2)
    scale = op.get_attribute("scale")
    scale = require_positive_dim(facts.require_shape(query)[3]) ** -0.5 if scale is None else scale
    require_match(scale > 0, f"scale is not positive: {scale}")
    query = rewriter.emit("Mul", query, rewriter.emit_constant(scale, dtype))
    scores = emit_grouped_matmul(rewriter, query, emit_onnx_transpose(rewriter, key, (0, 1, 3, 2)))
    score_stages = _emit_score_stages(op, rewriter, scores)
    result = emit_grouped_matmul(rewriter, score_stages[-1], value)
    if has_merged_heads:
        result = emit_merge_heads(rewriter, emit_onnx_transpose(rewriter, result, HEAD_PERMUTATION))
    return [result, key, value, score_stages[output_mode] if op.get_optional_result(3) else None][
        : len(op.results)
    ]


@RULES("RotaryEmbedding")
def expand_rotary_embedding(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Decompose `op` into slices and arithmetic.

    Requires a static head size, and caches whose width is half of `rotary_embedding_dim`.
    """
    emit, emit_ints, facts, x = rewriter.emit, rewriter.emit_ints, rewriter.facts, op.input
    has_merged_heads = facts.get_rank(x) == 3
    x = emit_split_heads(rewriter, x, op.get_attribute("num_heads")) if has_merged_heads else x
    require_match(
        facts.get_rank(x) == 4, f"the input has rank {facts.get_rank(x)}, expected 3 or 4"
    )
    head_size = require_positive_dim(facts.require_shape(x)[3])
    rotary_dim = op.get_attribute("rotary_embedding_dim") or head_size
    half_dim, is_interleaved = rotary_dim // 2, op.get_attribute("interleaved")
    require_match(
        0 < rotary_dim <= head_size and rotary_dim % 2 == 0,
        f"rotary_embedding_dim={rotary_dim} must be even and from 2 to {head_size}",
    )

    def emit_cache_rows(cache: SSAValue) -> SSAValue:
        position_ids = op.get_optional_operand("position_ids")
        cache_rows = cache if position_ids is None else emit("Gather", cache, position_ids)
        require_match(
            facts.require_shape(cache_rows)[2:] == (half_dim,),
            f"the last dimension of a cache must be rotary_embedding_dim / 2 = {half_dim}",
        )
        batch_dim, sequence_dim = get_dim_sources(cache_rows, 0, 1)
        return emit_onnx_reshape(
            rewriter,
            cache_rows,
            [batch_dim, *([sequence_dim, 1] if has_merged_heads else [1, sequence_dim]), half_dim],
        )

    def emit_feature_slice(start: int, end: int, step: int = 1) -> SSAValue:
        return emit("Slice", x, emit_ints(start), emit_ints(end), emit_ints(3), emit_ints(step))

    cos, sin = map(emit_cache_rows, (op.get_operand("cos_cache"), op.get_operand("sin_cache")))
    real_part = (
        emit_feature_slice(0, rotary_dim, 2) if is_interleaved else emit_feature_slice(0, half_dim)
    )
    imaginary_part = (
        emit_feature_slice(1, rotary_dim, 2)
        if is_interleaved
        else emit_feature_slice(half_dim, rotary_dim)
    )
    segments: list[SSAValue] = [
        emit("Sub", emit("Mul", real_part, cos), emit("Mul", imaginary_part, sin)),
        emit("Add", emit("Mul", real_part, sin), emit("Mul", imaginary_part, cos)),
    ]
    if is_interleaved:
        feature_pairs = emit(
            "Concat", *(emit("Unsqueeze", segment, emit_ints(4)) for segment in segments), axis=4
        )
        segments = [
            emit_onnx_reshape(
                rewriter, feature_pairs, [*get_dim_sources(feature_pairs, 0, 1, 2), rotary_dim]
            )
        ]
    segments += [emit_feature_slice(rotary_dim, head_size)] if rotary_dim < head_size else []
    result = emit("Concat", *segments, axis=3) if len(segments) > 1 else segments[0]
    return emit_merge_heads(rewriter, result) if has_merged_heads else result
