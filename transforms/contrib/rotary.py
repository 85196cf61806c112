"""Expansion of rotary position embeddings."""

from xdsl.ir import SSAValue

from opt_tool.transforms.contrib.registry import ContribOp, register_expansion
from opt_tool.transforms.recognition.attention import require_positive_dim
from opt_tool.transforms.rewriting.driver import Replacement
from opt_tool.transforms.rewriting.index_builders import emit_axis_indices
from opt_tool.transforms.rewriting.matchers import emit_dim, require_match
from opt_tool.transforms.rewriting.onnx import OnnxRewriter


def get_rotary_dim(op: ContribOp, rewriter: OnnxRewriter) -> int:
    cache_shape = rewriter.facts.require_shape(op.get_operand("cos_cache"))
    require_match(len(cache_shape) == 2, f"cos_cache has rank {len(cache_shape)}, expected 2")
    return 2 * require_positive_dim(cache_shape[1])


def emit_rotary_embedding(
    op: ContribOp, rewriter: OnnxRewriter, x: SSAValue, positions: SSAValue, **attributes: int
) -> SSAValue:
    """Emit the standard RotaryEmbedding. `positions` broadcasts to [batch, position]."""
    position_axis = len(rewriter.facts.require_shape(x)) - 2
    position_ids_dims = [emit_dim(rewriter, [(x, axis)]) for axis in (0, position_axis)]
    return rewriter.emit(
        "RotaryEmbedding",
        x,
        op.get_operand("cos_cache"),
        op.get_operand("sin_cache"),
        rewriter.emit("Expand", positions, rewriter.emit("Concat", *position_ids_dims, axis=0)),
        rotary_embedding_dim=get_rotary_dim(op, rewriter),
        **attributes,
    )


@register_expansion(
    "RotaryEmbedding",
    inputs="input position_ids cos_cache sin_cache",
    attributes={
        "interleaved": 0,
        "is_packed_batching": 0,
        "num_heads": 0,
        "rotary_embedding_dim": 0,
        "scale": 1.0,
    },
)
def expand_contrib_rotary_embedding(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    """Expand `op` to the standard RotaryEmbedding.

    A `position_ids` input of rank 0 or 1 holds the start position. `scale` is ignored, as in ONNX
    Runtime.
    """
    require_match(
        not op.get_attribute("is_packed_batching"), "is_packed_batching=1 is not supported"
    )
    x, positions = op.get_operand("input"), op.get_operand("position_ids")
    input_shape, rotary_dim = rewriter.facts.require_shape(x), get_rotary_dim(op, rewriter)
    require_match(
        len(input_shape) in (3, 4), f"the input has rank {len(input_shape)}, expected 3 or 4"
    )
    hidden_size = require_positive_dim(input_shape[-1])
    head_count = (
        (op.get_attribute("num_heads") or hidden_size // rotary_dim) if len(input_shape) == 3 else 1
    )
    require_match(
        head_count > 0 and hidden_size % head_count == 0,
        f"num_heads ({head_count}) must divide the last input dimension ({hidden_size})",
    )
    require_match(
        rotary_dim == (op.get_attribute("rotary_embedding_dim") or hidden_size // head_count),
        f"the last dimension of cos_cache ({rotary_dim // 2}) must be half of"
        " rotary_embedding_dim, or of the head size",
    )
    if len(rewriter.facts.require_shape(positions)) < 2:
        positions = rewriter.emit(
            "Add", emit_axis_indices(rewriter, x, len(input_shape) - 2), positions
        )
    attributes = {"num_heads": head_count} if len(input_shape) == 3 else {}
    interleaved = int(op.get_attribute("interleaved") == 1)
    return emit_rotary_embedding(op, rewriter, x, positions, interleaved=interleaved, **attributes)
