"""Expansion of Attention and MultiHeadAttention, which add `mask_filter_value` to masked scores."""

from itertools import accumulate, pairwise

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.transforms.contrib.registry import ContribOp, register_expansion
from opt_tool.transforms.recognition.attention import (
    HEAD_PERMUTATION,
    emit_grouped_matmul,
    emit_merge_heads,
    emit_split_heads,
    require_positive_dim,
)
from opt_tool.transforms.rewriting.driver import Replacement
from opt_tool.transforms.rewriting.index_builders import (
    emit_axis_indices,
    emit_cast,
    emit_int64_cast,
    emit_unsqueeze,
)
from opt_tool.transforms.rewriting.matchers import emit_dim, emit_onnx_transpose, require_match
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

SCORE_DTYPE = np.dtype(np.float32)
"""The element type in which ONNX Runtime computes attention scores, also for float16 inputs."""
MASKED_SCORE = np.finfo(SCORE_DTYPE).min

_ATTENTION_ATTRIBUTES = {
    "num_heads": 0,
    "scale": 0.0,
    "mask_filter_value": -10000.0,
    "unidirectional": 0,
}


def emit_heads(rewriter: OnnxRewriter, x: SSAValue, head_count: int) -> SSAValue:
    """Convert `x` from [batch, position, hidden] to [batch, head, position, feature]."""
    split_heads = emit_split_heads(rewriter, x, head_count)
    return emit_onnx_transpose(rewriter, split_heads, HEAD_PERMUTATION)


def emit_last_axis_parts(
    rewriter: OnnxRewriter, x: SSAValue, part_sizes: list[int]
) -> list[SSAValue]:
    return [
        rewriter.emit("Slice", x, *map(rewriter.emit_ints, (start, end, -1)))
        for start, end in pairwise(accumulate(part_sizes, initial=0))
    ]


def emit_attention_scores(
    op: ContribOp, rewriter: OnnxRewriter, query: SSAValue, key: SSAValue
) -> SSAValue:
    head_size = require_positive_dim(rewriter.facts.require_shape(query)[3])
    scale = rewriter.emit_constant(op.get_attribute("scale") or head_size**-0.5, SCORE_DTYPE)
    query, key = (emit_cast(rewriter, x, SCORE_DTYPE) for x in (query, key))
    return emit_grouped_matmul(
        rewriter,
        rewriter.emit("Mul", query, scale),
        emit_onnx_transpose(rewriter, key, (0, 1, 3, 2)),
    )


def emit_attention_context(
    rewriter: OnnxRewriter, probabilities: SSAValue, value: SSAValue
) -> SSAValue:
    """Emit the sum of `value` weighted by `probabilities`, as [batch, position, hidden]."""
    context_heads = emit_grouped_matmul(
        rewriter, probabilities, emit_cast(rewriter, value, SCORE_DTYPE)
    )
    merged_heads = emit_merge_heads(
        rewriter, emit_onnx_transpose(rewriter, context_heads, HEAD_PERMUTATION)
    )
    return emit_cast(rewriter, merged_heads, rewriter.facts.require_dtype(value))


def _emit_length_mask(
    rewriter: OnnxRewriter, key_bounds: SSAValue, query: SSAValue, key: SSAValue
) -> SSAValue:
    """Emit a key mask from `key_bounds`: the end positions, then any start positions.

    Each batch index has one end position, and optionally one start position.
    """
    emit, facts = rewriter.emit, rewriter.facts
    key_positions, key_bounds = (
        emit_axis_indices(rewriter, key, 2),
        emit_int64_cast(rewriter, key_bounds),
    )
    if facts.require_shape(key_bounds)[0] == facts.require_shape(query)[0]:
        return emit("Less", key_positions, emit_unsqueeze(rewriter, key_bounds, 1))
    batch_indices, batch_size = (
        emit_axis_indices(rewriter, query, 0),
        emit_dim(rewriter, [(query, 0)]),
    )
    has_starts = emit("Equal", emit("Shape", key_bounds), emit("Add", batch_size, batch_size))
    start_multiplier = emit_int64_cast(rewriter, has_starts)
    start_indices = emit("Mul", emit("Add", batch_indices, batch_size), start_multiplier)
    starts = emit("Mul", emit("Gather", key_bounds, start_indices), start_multiplier)
    return emit(
        "And",
        emit("GreaterOrEqual", key_positions, emit_unsqueeze(rewriter, starts, 1)),
        emit(
            "Less",
            key_positions,
            emit_unsqueeze(rewriter, emit("Gather", key_bounds, batch_indices), 1),
        ),
    )


def _emit_padding_bias(
    op: ContribOp, rewriter: OnnxRewriter, mask: SSAValue, query: SSAValue, key: SSAValue
) -> SSAValue:
    mask_rank = len(rewriter.facts.require_shape(mask))
    require_match(1 <= mask_rank <= 3, f"the mask has rank {mask_rank}, expected 1, 2 or 3")
    if mask_rank == 1:
        is_visible = _emit_length_mask(rewriter, mask, query, key)
    else:
        is_visible = rewriter.emit("Greater", mask, rewriter.emit_constant(0, np.int32))
    return rewriter.emit(
        "Where",
        emit_unsqueeze(rewriter, is_visible, *((1,) if mask_rank == 3 else (1, 2))),
        rewriter.emit_constant(0, SCORE_DTYPE),
        rewriter.emit_constant(op.get_attribute("mask_filter_value"), SCORE_DTYPE),
    )


def _emit_causal_mask(
    rewriter: OnnxRewriter, query: SSAValue, key: SSAValue, past_key: SSAValue | None
) -> SSAValue:
    """Emit a mask that is true for the visible keys. The last query attends to all keys."""
    emit, require_shape = rewriter.emit, rewriter.facts.require_shape
    query_positions = emit_unsqueeze(rewriter, emit_axis_indices(rewriter, query, 2), 1)
    past_length = emit_dim(rewriter, 0 if past_key is None else [(past_key, 2)])
    is_visible = emit(
        "LessOrEqual",
        emit_axis_indices(rewriter, key, 2),
        emit("Add", query_positions, past_length),
    )
    past_length_dim = 0 if past_key is None else require_shape(past_key)[2]
    if require_shape(key)[2] == past_length_dim + require_shape(query)[2]:
        return is_visible
    last_query_position = emit("Sub", emit_dim(rewriter, [(query, 2)]), rewriter.emit_ints(1))
    return emit("Or", is_visible, emit("Equal", query_positions, last_query_position))


def _emit_attention(
    op: ContribOp,
    rewriter: OnnxRewriter,
    qkv_heads: list[SSAValue],
    past_key_value: list[SSAValue],
    mask: SSAValue | None,
) -> list[SSAValue]:
    """Emit the output, the present key and the present value. `qkv_heads` holds Q, K and V."""
    emit, (query, key, value) = rewriter.emit, qkv_heads
    if past_key_value:
        key, value = (
            emit("Concat", past_rows, new_rows, axis=2)
            for past_rows, new_rows in zip(past_key_value, (key, value))
        )
    bias = None if mask is None else _emit_padding_bias(op, rewriter, mask, query, key)
    if op.get_attribute("unidirectional") == 1:
        bias = emit(
            "Where",
            _emit_causal_mask(rewriter, query, key, past_key_value[0] if past_key_value else None),
            bias or rewriter.emit_constant(0, SCORE_DTYPE),
            rewriter.emit_constant(MASKED_SCORE),
        )
    if (attention_bias := op.get_optional_operand("attention_bias")) is not None:
        attention_bias = emit_cast(rewriter, attention_bias, SCORE_DTYPE)
        bias = attention_bias if bias is None else emit("Add", attention_bias, bias)
    scores = emit_attention_scores(op, rewriter, query, key)
    probabilities = emit("Softmax", scores if bias is None else emit("Add", scores, bias))
    return [emit_attention_context(rewriter, probabilities, value), key, value]


@register_expansion(
    "Attention",
    inputs="input weights bias mask_index past attention_bias past_sequence_length",
    outputs="output present",
    attributes={
        **_ATTENTION_ATTRIBUTES,
        "qkv_hidden_sizes": (),
        "do_rotary": 0,
        "rotary_embedding_dim": 0,
        "past_present_share_buffer": 0,
    },
)
def expand_packed_attention(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    """Expand Attention. Requires a static `weights` shape, and no GPU-only attribute."""
    for attribute_name in ("do_rotary", "past_present_share_buffer"):
        require_match(not op.get_attribute(attribute_name), f"{attribute_name}=1 is not supported")
    emit, facts = rewriter.emit, rewriter.facts
    weights, bias = op.get_operand("weights"), op.get_optional_operand("bias")
    weights_rank = facts.get_rank(weights)
    require_match(weights_rank == 2, f"weights has rank {weights_rank}, expected 2")
    projection_size = require_positive_dim(facts.require_shape(weights)[1])
    hidden_sizes = list(op.get_attribute("qkv_hidden_sizes")) or [projection_size // 3] * 3
    require_match(
        len(hidden_sizes) == 3 and sum(hidden_sizes) == projection_size,
        f"qkv_hidden_sizes={hidden_sizes} must be 3 sizes that sum to {projection_size}",
    )
    projections: list[SSAValue] = [
        emit("MatMul", op.get_operand("input"), weights_part)
        for weights_part in emit_last_axis_parts(rewriter, weights, hidden_sizes)
    ]
    if bias is not None:
        bias_parts = emit_last_axis_parts(rewriter, bias, hidden_sizes)
        projections = [emit("Add", *addends) for addends in zip(projections, bias_parts)]
    qkv_heads = [emit_heads(rewriter, x, op.get_attribute("num_heads")) for x in projections]
    past_key_value: list[SSAValue] = []
    if (packed_past := op.get_optional_operand("past")) is not None:
        past_key_value = [
            emit("Gather", packed_past, rewriter.emit_constant(i, np.int64)) for i in (0, 1)
        ]
    mask = op.get_optional_operand("mask_index")
    if mask is not None and facts.require_shape(mask)[1:] == (1,):
        mask = None  # ONNX Runtime ignores a mask that is equal for all keys
    result, *present_key_value = _emit_attention(op, rewriter, qkv_heads, past_key_value, mask)
    if not op.is_result_used("present"):
        return result
    return [
        result,
        emit("Concat", *(emit_unsqueeze(rewriter, x, 0) for x in present_key_value), axis=0),
    ]


@register_expansion(
    "MultiHeadAttention",
    inputs="query key value bias key_padding_mask attention_bias past_key past_value"
    " past_sequence_length cache_indirection",
    outputs="output present_key present_value qk",
    attributes=_ATTENTION_ATTRIBUTES,
)
def expand_multi_head_attention(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    """Expand MultiHeadAttention with unpacked Q, K and V. `bias` applies to rank-3 inputs."""
    op.require_absent_operands("past_sequence_length", "cache_indirection")
    require_match(op.get_optional_operand("value"), "packed QKV and KV inputs are not supported")
    qkv_inputs = [op.get_operand(name) for name in ("query", "key", "value")]
    qkv_shapes = [rewriter.facts.require_shape(x) for x in qkv_inputs]
    ranks = list(map(len, qkv_shapes))
    require_match(
        ranks in ([3, 3, 3], [3, 4, 4]),
        f"query, key and value have the ranks {ranks}, expected [3, 3, 3] or [3, 4, 4]",
    )
    rank_3_input_count = ranks.count(3)
    if (bias := op.get_optional_operand("bias")) is not None:
        hidden_sizes = [require_positive_dim(shape[2]) for shape in qkv_shapes[:rank_3_input_count]]
        for index, bias_part in enumerate(emit_last_axis_parts(rewriter, bias, hidden_sizes)):
            qkv_inputs[index] = rewriter.emit("Add", qkv_inputs[index], bias_part)
    for index in range(rank_3_input_count):
        qkv_inputs[index] = emit_heads(rewriter, qkv_inputs[index], op.get_attribute("num_heads"))
    past_key_value = []
    if op.get_optional_operand("past_key") or op.get_optional_operand("past_value"):
        past_key_value = [op.get_operand("past_key"), op.get_operand("past_value")]
        require_match(
            rank_3_input_count == 3
            and op.has_result("present_key")
            and op.has_result("present_value"),
            "past_key requires a key of rank 3, and the outputs present_key and present_value",
        )
    results = _emit_attention(
        op, rewriter, qkv_inputs, past_key_value, op.get_optional_operand("key_padding_mask")
    )
    return results if rank_3_input_count == 3 else results[0]
