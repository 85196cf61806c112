"""Detection of channels-first feature maps.

A feature map has rank 3 or more and is connected to a `FeatureMapOp` or a spatial Resize
with its axes in the same order. The path may cross rank-preserving `_PROPAGATING_OP_TYPES`, with
permutations composed. A value is excluded if two paths give different axis orders.
"""

from collections import defaultdict

from xdsl.ir import SSAValue

from opt_tool.dialects.core.permutations import Perm, invert_permutation, make_channels_last_perm
from opt_tool.dialects.core.traits import FeatureMapOp, has_trait
from opt_tool.dialects.onnx.interfaces import NotApplicable
from opt_tool.dialects.onnx.operators.elementwise import ELEMENTWISE_OP_TYPES
from opt_tool.dialects.onnx.operators.reduction import LAYER_NORMS, REDUCTION_OPS, SOFTMAXES
from opt_tool.dialects.onnx.operators.reshaping import get_permutation
from opt_tool.dialects.onnx.operators.spatial import get_resize_parameters
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis

MIN_FEATURE_MAP_RANK = 3

_PROPAGATING_OP_TYPES = frozenset(
    (
        *(*ELEMENTWISE_OP_TYPES, *REDUCTION_OPS, *SOFTMAXES, *LAYER_NORMS),
        *("Slice", "Split", "Concat", "Tile", "Pad", "Transpose", "DynamicQuantizeLinear"),
    )
)


def find_feature_maps(
    ops: list[OnnxOp], facts: ShapeAnalysis, *, is_forward: bool
) -> set[SSAValue]:
    """Find the feature maps downstream of a spatial op if `is_forward`, else upstream."""
    # For each value and path: the axis of the spatial op that each of the value's axes maps to.
    perms_by_value: dict[SSAValue, set[Perm]] = defaultdict(set)
    for op in ops if is_forward else reversed(ops):
        if spatial_perm := _get_spatial_perm(op, facts):
            perms_by_value[op.result if is_forward else op.input].add(spatial_perm)
        elif op.op_type in _PROPAGATING_OP_TYPES:
            source_values, target_values = (
                (op.operands, op.results) if is_forward else (op.results, op.operands)
            )
            rank = facts.get_rank(op.result)
            perms = {
                perm
                for value in source_values
                for perm in perms_by_value.get(value, ())
                if len(perm) == rank
            }
            if rank is None or not perms:
                continue
            if op.op_type == "Transpose":
                op_perm = get_permutation(op, rank)
                axes = op_perm if is_forward else invert_permutation(op_perm)
                perms = {tuple(perm[axis] for axis in axes) for perm in perms}
            for value in target_values:
                if facts.get_rank(value) == rank:  # two permutations suffice to record a conflict
                    perms_by_value[value] = set(sorted(perms_by_value[value] | perms)[:2])
    return {
        value
        for value, perms in perms_by_value.items()
        if (rank := facts.get_rank(value)) is not None and perms == {tuple(range(rank))}
    }


def _get_spatial_perm(op: OnnxOp, facts: ShapeAnalysis) -> Perm | None:
    """Return the input axis order of a spatial `op` relative to channels-first, else None."""
    if not has_trait(op, FeatureMapOp) and op.op_type != "Resize":
        return None
    rank = facts.get_rank(op.input)
    if rank is None or rank < MIN_FEATURE_MAP_RANK:
        return None
    if op.op_type == "Resize":
        try:
            if min(get_resize_parameters(op, facts).axes, default=2) < 2:
                return make_channels_last_perm(rank)
        except NotApplicable:
            return None
    return tuple(range(rank))
