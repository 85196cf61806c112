"""Expansion of GroupQueryAttention, whose cache has a valid row count per batch index."""

from xdsl.ir import SSAValue

from opt_tool.transforms.contrib.attention import (
    MASKED_SCORE,
    SCORE_DTYPE,
    emit_attention_context,
    emit_attention_scores,
    emit_heads,
    emit_last_axis_parts,
)
from opt_tool.transforms.contrib.registry import ContribOp, register_expansion
from opt_tool.transforms.contrib.rotary import emit_rotary_embedding
from opt_tool.transforms.recognition.attention import (
    emit_padded_bias,
    get_dim_sources,
    require_positive_dim,
)
from opt_tool.transforms.rewriting.driver import Replacement
from opt_tool.transforms.rewriting.index_builders import (
    emit_axis_indices,
    emit_cast,
    emit_int64_cast,
    emit_range,
    emit_unsqueeze,
)
from opt_tool.transforms.rewriting.matchers import emit_dim, emit_onnx_reshape, require_match
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

_FIXED_ATTRIBUTES = {"sliding_window_cache": 0, "k_quant_type": "NONE", "v_quant_type": "NONE"}
"""Attributes for which only the default is supported."""


def _emit_query_key_value(op: ContribOp, rewriter: OnnxRewriter) -> list[SSAValue]:
    query, require_shape = op.get_operand("query"), rewriter.facts.require_shape
    head_counts = [op.get_attribute(name) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    require_match(
        min(head_counts) > 0,
        f"num_heads={head_counts[0]} and kv_num_heads={head_counts[1]} must be positive",
    )
    query_rank = len(require_shape(query))
    require_match(query_rank == 3, f"query has rank {query_rank}, expected 3")
    hidden_size = require_positive_dim(require_shape(query)[2])
    if op.get_optional_operand("key") is None:
        require_match(
            hidden_size % sum(head_counts) == 0,
            f"the total head count ({sum(head_counts)}) must divide the last dimension of the"
            f" packed query ({hidden_size})",
        )
        projections = emit_last_axis_parts(
            rewriter,
            query,
            [hidden_size // sum(head_counts) * head_count for head_count in head_counts],
        )
    else:
        projections = [query]
        for x in (op.get_operand("key"), op.get_operand("value")):
            require_match(0 not in require_shape(x), "key or value has a dimension of size 0")
            target_dims = [
                *get_dim_sources(query, 0, 1),
                hidden_size // head_counts[0] * head_counts[1],
            ]
            projections.append(emit_onnx_reshape(rewriter, x, target_dims))
    return [
        emit_heads(rewriter, x, projection_head_count)
        for x, projection_head_count in zip(projections, head_counts)
    ]


def _emit_present_cache(
    rewriter: OnnxRewriter,
    past_cache: SSAValue,
    new_rows: SSAValue,
    past_lengths: SSAValue,
    row_indices: SSAValue,
) -> SSAValue:
    """Emit the rows `row_indices` of the present cache.

    The present cache is the first `past_lengths` rows of `past_cache`, followed by `new_rows` and
    then by zeros.
    """
    emit, facts = rewriter.emit, rewriter.facts
    past_rank = facts.get_rank(past_cache)
    require_match(past_rank == 4, f"past_key or past_value has rank {past_rank}, expected 4")
    padded_new_rows = emit("Pad", new_rows, rewriter.emit_ints(0, 0, 0, 0, 0, 0, 1, 0))
    concatenated_rows = emit("Concat", past_cache, padded_new_rows, axis=2)
    new_row_indices = emit(
        "Min", emit("Sub", row_indices, past_lengths), emit_dim(rewriter, [(new_rows, 2)])
    )
    source_row_indices = emit(
        "Where",
        emit("Less", row_indices, past_lengths),
        row_indices,
        emit("Add", new_row_indices, emit_dim(rewriter, [(past_cache, 2)])),
    )
    if facts.require_shape(new_rows)[0] == 1:
        return emit(
            "Gather",
            concatenated_rows,
            emit("Squeeze", source_row_indices, rewriter.emit_ints(0)),
            axis=2,
        )
    # Gather on a flattened matrix copies entire rows, unlike GatherElements.
    matrix_indices = emit_range(rewriter, emit_dim(rewriter, [(new_rows, 0), (new_rows, 1)]))
    matrix_indices = emit_onnx_reshape(
        rewriter, matrix_indices, [*get_dim_sources(new_rows, 0, 1), 1]
    )
    matrix_offsets = emit("Mul", matrix_indices, emit_dim(rewriter, [(concatenated_rows, 2)]))
    head_size = require_positive_dim(facts.require_shape(new_rows)[3])
    flat_rows = emit("Reshape", concatenated_rows, rewriter.emit_ints(-1, head_size))
    return emit(
        "Gather",
        flat_rows,
        emit("Add", matrix_offsets, emit_unsqueeze(rewriter, source_row_indices, 1)),
    )


def _emit_visible_range(
    op: ContribOp, rewriter: OnnxRewriter, query_positions: SSAValue, key_lengths: SSAValue
) -> tuple[SSAValue | None, SSAValue]:
    """Emit the start and end of the cache rows that the queries at `query_positions` attend to."""
    emit, window_size = rewriter.emit, op.get_attribute("local_window_size")
    require_match(
        window_size == -1 or (window_size > 0 and op.get_attribute("causal")),
        f"local_window_size={window_size} must be positive, and requires causal=1",
    )
    if not op.get_attribute("causal"):
        return None, key_lengths
    ends = emit("Add", query_positions, rewriter.emit_ints(1))
    starts = emit("Sub", ends, rewriter.emit_ints(window_size)) if window_size > 0 else None
    return starts, emit("Min", ends, key_lengths)


def _emit_mask_bias(
    rewriter: OnnxRewriter, row_indices: SSAValue, starts: SSAValue | None, ends: SSAValue
) -> SSAValue:
    emit = rewriter.emit
    is_visible = emit("Less", row_indices, emit_unsqueeze(rewriter, ends, 1, 3))
    if starts is not None:
        is_in_window = emit("GreaterOrEqual", row_indices, emit_unsqueeze(rewriter, starts, 1, 3))
        is_visible = emit("And", is_visible, is_in_window)
    zero, masked_score = (rewriter.emit_constant(x, SCORE_DTYPE) for x in (0, MASKED_SCORE))
    return emit("Where", is_visible, zero, masked_score)


def _emit_probabilities(
    op: ContribOp, rewriter: OnnxRewriter, scores: SSAValue, mask_bias: SSAValue
) -> SSAValue:
    emit = rewriter.emit
    if op.get_attribute("softcap") > 0:
        softcap = rewriter.emit_constant(op.get_attribute("softcap"), SCORE_DTYPE)
        scores = emit("Mul", emit("Tanh", emit("Div", scores, softcap)), softcap)
    if (attention_bias := op.get_optional_operand("attention_bias")) is not None:
        attention_bias = emit_padded_bias(
            rewriter, emit_cast(rewriter, attention_bias, SCORE_DTYPE), scores
        )
        mask_bias = emit("Add", mask_bias, attention_bias)
    scores = emit("Add", scores, mask_bias)
    if (sink_logit := op.get_optional_operand("head_sink")) is not None:
        sink_logit = emit_unsqueeze(rewriter, emit_cast(rewriter, sink_logit, SCORE_DTYPE), 1, 2)
    elif op.get_attribute("smooth_softmax") == 1:
        sink_logit = rewriter.emit_constant(0, SCORE_DTYPE)
    else:
        return emit("Softmax", scores)
    # `sink_logit` is an additional score, which contributes only to the denominator.
    max_score = emit("Max", emit("ReduceMax", scores, rewriter.emit_ints(-1)), sink_logit)
    exponentials = emit("Exp", emit("Sub", scores, max_score))
    exponential_sum = emit("ReduceSum", exponentials, rewriter.emit_ints(-1))
    return emit(
        "Div",
        exponentials,
        emit("Add", exponential_sum, emit("Exp", emit("Sub", sink_logit, max_score))),
    )


@register_expansion(
    "GroupQueryAttention",
    inputs="query key value past_key past_value seqlens_k total_sequence_length cos_cache"
    " sin_cache position_ids attention_bias head_sink k_scale v_scale q_norm_weight k_norm_weight"
    " query_seqlens",
    outputs="output present_key present_value output_qk",
    attributes={
        **_FIXED_ATTRIBUTES,
        **dict.fromkeys(("num_heads", "kv_num_heads", "do_rotary", "rotary_interleaved"), 0),
        "scale": 0.0,
        "softcap": 0.0,
        "causal": 1,
        "local_window_size": -1,
        "smooth_softmax": 0,
        # These attributes apply only to unsupported inputs and outputs.
        **dict.fromkeys(("qk_output", "kv_cache_bit_width")),
        **dict.fromkeys(("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")),
    },
)
def expand_group_query_attention(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    """Expand GroupQueryAttention. Requires a float cache.

    The present cache has max(rows of `past_key`, `total_sequence_length`) rows.
    """
    op.require_absent_operands(
        "k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"
    )
    for name, default in _FIXED_ATTRIBUTES.items():
        attribute_value = op.get_attribute(name)
        require_match(attribute_value == default, f"{name}={attribute_value} is not supported")
    emit, (query, key, value) = rewriter.emit, _emit_query_key_value(op, rewriter)
    query_count, query_offsets = (
        emit_dim(rewriter, [(query, 2)]),
        emit_axis_indices(rewriter, query, 2),
    )
    total_length = emit_int64_cast(rewriter, op.get_operand("total_sequence_length"))
    total_length = emit_onnx_reshape(rewriter, total_length, [1])
    last_row_indices = emit_int64_cast(rewriter, op.get_operand("seqlens_k"))
    last_row_indices = emit_onnx_reshape(rewriter, last_row_indices, [[(query, 0)], 1])
    key_lengths = emit("Add", last_row_indices, rewriter.emit_ints(1))
    # The initial prompt is right-padded, and its past length is 0 regardless of `seqlens_k`.
    is_prompt = emit("Equal", total_length, query_count)
    past_lengths = emit(
        "Where", is_prompt, rewriter.emit_ints(0), emit("Sub", key_lengths, query_count)
    )
    query_positions = emit("Add", past_lengths, query_offsets)
    if op.get_attribute("do_rotary") == 1:
        rotary_positions: SSAValue = query_positions
        if (position_ids := op.get_optional_operand("position_ids")) is not None:
            first_position_id = emit(
                "Slice", position_ids, rewriter.emit_ints(0, 0), rewriter.emit_ints(1, 1)
            )
            rotary_positions = emit(
                "Where", is_prompt, emit("Add", first_position_id, query_offsets), position_ids
            )
        interleaved = int(op.get_attribute("rotary_interleaved") == 1)
        query, key = (
            emit_rotary_embedding(op, rewriter, x, rotary_positions, interleaved=interleaved)
            for x in (query, key)
        )
    row_indices = query_offsets
    if (past_key := op.get_optional_operand("past_key")) is not None:
        row_indices = emit_range(
            rewriter, emit("Max", total_length, emit_dim(rewriter, [(past_key, 2)]))
        )
        key = _emit_present_cache(rewriter, past_key, key, past_lengths, row_indices)
        value = _emit_present_cache(
            rewriter, op.get_operand("past_value"), value, past_lengths, row_indices
        )
    visible_starts, visible_ends = _emit_visible_range(op, rewriter, query_positions, key_lengths)
    mask_bias = _emit_mask_bias(rewriter, row_indices, visible_starts, visible_ends)
    scores = emit_attention_scores(op, rewriter, query, key)
    probabilities = _emit_probabilities(op, rewriter, scores, mask_bias)
    result = emit_attention_context(rewriter, probabilities, value)
    if visible_starts is not None:  # the window of a padding query may contain no key
        has_keys = emit_unsqueeze(rewriter, emit("Less", visible_starts, visible_ends), 2)
        zero = rewriter.emit_constant(0, rewriter.facts.require_dtype(result))
        result = emit("Where", has_keys, result, zero)
    return [result, key, value]
