"""The fold-transposes pass: local simplification of `barracuda` transposes and reshapes.

The layout solver determines where transposes are inserted. This pass merges adjacent transposes and
reshapes, and hoists them out of loops if they are loop-invariant.
"""

from dataclasses import dataclass

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.reshaping import ReshapeLayer, TransposeLayer
from opt_tool.dialects.barracuda.slots import (
    ALL_SLOTS,
    DEFAULT_SLOTS,
    complete_permutation,
    is_data_reordered,
    make_slot_shape,
)
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.dims import convert_to_type_shape
from opt_tool.dialects.core.permutations import invert_permutation
from opt_tool.dialects.core.tensors import get_ranked_shape, get_static_shape
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.analysis.loop_state import LOOP_OP_TYPES
from opt_tool.transforms.canonicalization.cse import create_cse_rules
from opt_tool.transforms.layout.layouts import get_permuted_layout, get_transpose_steps
from opt_tool.transforms.rewriting.barracuda import LayerRewriter, LayerRulePass, get_defining_layer
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.target_profile import get_profile

rules = Rules("barracuda")


@rules("transpose")
def fold_constant_transpose(op: TransposeLayer, rewriter: LayerRewriter) -> Replacement:
    array = get_constant(op.input)
    return None if array is None else rewriter.emit_constant(array.transpose(op.perm))


@rules("transpose")
def compose_transposes(op: TransposeLayer, rewriter: LayerRewriter) -> Replacement:
    """Compose `op` with a preceding transpose, which remains if it has other users."""
    inner_transpose = get_defining_layer(op.input, TransposeLayer)
    if inner_transpose is None:
        return None
    return rewriter.emit(
        "transpose",
        inner_transpose.input,
        perm=tuple(inner_transpose.perm[slot] for slot in op.perm),
    )


@rules("transpose")
def convert_transpose_to_reshape(op: TransposeLayer, rewriter: LayerRewriter) -> Replacement:
    """Replace `op` with a reshape. Requires the non-unit slots to keep their relative order."""
    x, result_shape = op.input, get_ranked_shape(op.result)
    if is_data_reordered(get_ranked_shape(x), ALL_SLOTS, op.perm):
        return None
    if result_shape == get_ranked_shape(x):
        return x
    dynamic_slots = [op.perm[slot] for slot, size in enumerate(result_shape) if size is None]
    dynamic_sizes = [
        rewriter.emit("size", x, axis=slot) for slot in dynamic_slots if len(dynamic_slots) > 1
    ]
    return rewriter.emit_reshape(x, result_shape, *dynamic_sizes)


@rules("transpose")
def compose_transposes_across_reshape(op: TransposeLayer, rewriter: LayerRewriter) -> Replacement:
    """Compose transpose(reshape(transpose(x))) into one transpose.

    Requires static shapes, and a composition within `TargetProfile.max_rank`.
    """
    reshape = get_defining_layer(op.input, ReshapeLayer)
    inner_transpose = None if reshape is None else get_defining_layer(reshape.input, TransposeLayer)
    if reshape is None or inner_transpose is None:
        return None
    reshape_input_shape = get_static_shape(inner_transpose.result)
    reshape_result_shape = get_static_shape(reshape.result)
    if reshape_input_shape is None or reshape_result_shape is None or 0 in reshape_input_shape:
        return None
    source_layout = get_permuted_layout(
        reshape_input_shape, invert_permutation(inner_transpose.perm)
    )
    transpose_steps = get_transpose_steps(
        source_layout, get_permuted_layout(reshape_result_shape, op.perm)
    )
    if len(transpose_steps) > 1 or any(
        len(step.sizes) > get_profile(op).max_rank for step in transpose_steps
    ):
        return None
    x: SSAValue = inner_transpose.input
    for sizes, perm in transpose_steps:
        slots = DEFAULT_SLOTS[len(sizes)]
        x = rewriter.emit_reshape(x, convert_to_type_shape(make_slot_shape(sizes, slots)))
        x = rewriter.emit(
            "transpose", x, perm=complete_permutation([slots[axis] for axis in perm], slots)
        )
    return rewriter.emit_reshape(x, get_ranked_shape(op.result))


@rules("reshape")
def merge_reshapes(op: ReshapeLayer, rewriter: LayerRewriter) -> Replacement:
    x, result_shape = op.input, get_ranked_shape(op.result)
    if result_shape == get_ranked_shape(x) and not op.dynamic_values:
        return x
    if (array := get_constant(x)) is not None and (static_shape := get_static_shape(op.result)):
        return rewriter.emit_constant(array.reshape(static_shape))
    inner_reshape = get_defining_layer(x, ReshapeLayer)
    return (
        None
        if inner_reshape is None
        else rewriter.emit_reshape(inner_reshape.input, result_shape, *op.dynamic_values)
    )


@rules("transpose", "reshape")
def hoist_out_of_loops(op: Layer, rewriter: LayerRewriter) -> Replacement:
    """Move `op` out of the enclosing loops in which its input is invariant.

    A reshape must have static shapes, so that it cannot fail if the trip count is 0.
    """
    x, outermost_loop, loop = op.input, None, op.parent_op()
    if isinstance(op, ReshapeLayer) and None in (
        *get_ranked_shape(x),
        *get_ranked_shape(op.result),
    ):
        return None
    while (
        isinstance(loop, OnnxOp) and loop.op_type in LOOP_OP_TYPES and not loop.is_ancestor(x.owner)
    ):
        outermost_loop, loop = loop, loop.parent_op()
    if outermost_loop is None or outermost_loop.parent is None:
        return None
    outermost_loop.parent.insert_op_before(hoisted_op := op.clone(), outermost_loop)
    return hoisted_op.result


@dataclass(frozen=True)
class FoldTransposes(LayerRulePass):
    """Compose chains of transposes and of reshapes, and remove those that move no data."""

    name = "fold-transposes"

    def rules(self) -> list[Rules]:
        return [rules, create_cse_rules()]
