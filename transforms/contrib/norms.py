"""Expansion of layer normalizations with a fused residual or embedding lookup."""

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.transforms.contrib.registry import ContribOp, register_expansion
from opt_tool.transforms.rewriting.driver import Replacement
from opt_tool.transforms.rewriting.index_builders import (
    emit_axis_indices,
    emit_cast,
    emit_reshape_like,
)
from opt_tool.transforms.rewriting.matchers import require_match
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

_SKIP_NORM_OUTPUTS = "output mean inv_std_var input_skip_bias_sum"


@register_expansion(
    "SkipLayerNormalization",
    inputs="input skip gamma beta bias",
    outputs=_SKIP_NORM_OUTPUTS,
    attributes={"epsilon": 1e-12},
)
@register_expansion(
    "SkipSimplifiedLayerNormalization",
    inputs="input skip gamma bias",
    outputs=_SKIP_NORM_OUTPUTS,
    attributes={"epsilon": 1e-12},
)
def expand_skip_layer_norm(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    """Add `skip` and normalize. Requires that the outputs `mean` and `inv_std_var` are unused."""
    x, bias, emit = op.get_operand("input"), op.get_optional_operand("bias"), rewriter.emit
    # The bias is added first, so that it fuses into a preceding MatMul.
    residual_sum = emit("Add", x if bias is None else emit("Add", x, bias), op.get_operand("skip"))
    result = emit(
        "LayerNormalization" if op.op_type == "SkipLayerNormalization" else "RMSNormalization",
        residual_sum,
        op.get_operand("gamma"),
        op.get_optional_operand("beta"),
        epsilon=op.get_attribute("epsilon"),
    )
    return [result, None, None, residual_sum]


@register_expansion(
    "EmbedLayerNormalization",
    inputs="input_ids segment_ids word_embedding position_embedding segment_embedding gamma beta"
    " mask position_ids",
    outputs="output mask_index embedding_sum",
    attributes={"epsilon": 1e-12, "mask_index_type": 1},
)
def expand_embed_layer_norm(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    """Sum the embeddings and normalize. `mask_index_type` does not affect the result values."""
    input_ids, emit = op.get_operand("input_ids"), rewriter.emit
    rank = len(rewriter.facts.require_shape(input_ids))
    require_match(rank == 2, f"input_ids has rank {rank}, expected 2")
    if (position_ids := op.get_optional_operand("position_ids")) is None:
        position_ids = emit_axis_indices(rewriter, input_ids, 1)
    embedding_sum = emit(
        "Add",
        emit("Gather", op.get_operand("word_embedding"), input_ids),
        emit("Gather", op.get_operand("position_embedding"), position_ids),
    )
    if (segment_ids := op.get_optional_operand("segment_ids")) is not None:
        segment_ids = emit_reshape_like(rewriter, segment_ids, input_ids, 0, 1)
        embedding_sum = emit(
            "Add", embedding_sum, emit("Gather", op.get_operand("segment_embedding"), segment_ids)
        )
    result = emit(
        "LayerNormalization",
        embedding_sum,
        op.get_operand("gamma"),
        op.get_operand("beta"),
        epsilon=op.get_attribute("epsilon"),
    )
    return [result, _emit_mask_index(op, rewriter), embedding_sum]


def _emit_mask_index(op: ContribOp, rewriter: OnnxRewriter) -> SSAValue:
    """Emit the count of elements equal to 1 in each row of `mask`, or zeros without a `mask`."""
    input_ids, mask, emit = (
        op.get_operand("input_ids"),
        op.get_optional_operand("mask"),
        rewriter.emit,
    )
    if mask is None:
        return emit("Expand", rewriter.emit_constant(0, np.int32), emit("Shape", input_ids, end=1))
    is_one = emit("Equal", mask, rewriter.emit_constant(1, np.int32))
    integer_mask = emit_cast(rewriter, is_one, np.dtype(np.int32))
    token_counts = emit("ReduceSum", integer_mask, rewriter.emit_ints(1), keepdims=0)
    return emit_reshape_like(rewriter, token_counts, input_ids, 0)
