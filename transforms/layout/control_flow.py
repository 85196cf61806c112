"""The carry-channels-last pass.

The results of If, and the carried values of Loop and Scan, are in ONNX order, so the solver cannot
assign their layouts. This pass transposes a feature map at each source of such a value, and inverts
the transpose at each target. Layout assignment then eliminates both transposes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Block, Operation, SSAValue, Use
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from opt_tool.dialects import signature
from opt_tool.dialects.core.locations import derive_location
from opt_tool.dialects.core.permutations import Perm, invert_permutation, make_channels_last_perm
from opt_tool.dialects.core.tensors import get_dtype, get_ranked_shape, make_tensor_type
from opt_tool.dialects.core.xdsl_compat import set_type
from opt_tool.dialects.onnx.operators.control import CONTROL_FLOW_OPS
from opt_tool.dialects.onnx.ops import OnnxOp, create_op
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.transforms.analysis.feature_maps import find_feature_maps
from opt_tool.transforms.analysis.loop_state import get_carried_range
from opt_tool.transforms.layout.axis_order import is_slottable


@dataclass(frozen=True)
class CarryChannelsLast(ModulePass):
    """Make the feature maps that branches yield and loops carry channels-last."""

    name = "carry-channels-last"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in signature.get_functions(op):
            ops = [nested_op for nested_op in function.walk() if isinstance(nested_op, OnnxOp)]
            control_ops = [nested_op for nested_op in ops if nested_op.op_type in CONTROL_FLOW_OPS]
            if not control_ops or signature.is_lowered(function):
                continue
            facts = ShapeAnalysis(function)
            produced_feature_maps = find_feature_maps(ops, facts, is_forward=True)
            consumed_feature_maps = find_feature_maps(ops, facts, is_forward=False)
            for control_op in control_ops:
                for carried_value in _get_carried_values(control_op):
                    if _is_feature_map(carried_value, produced_feature_maps, consumed_feature_maps):
                        _make_channels_last(carried_value, control_op)


class _CarriedValue(NamedTuple):
    """The operands that define one carried value, and the arguments and result bound to them."""

    source_uses: list[Use[SSAValue]]
    target_values: list[SSAValue]

    @property
    def source_values(self) -> list[SSAValue]:
        return [use.operation.operands[use.index] for use in self.source_uses]


def _get_carried_values(op: OnnxOp) -> Iterator[_CarriedValue]:
    terminators = [terminator for region in op.regions if (terminator := region.block.last_op)]
    if op.op_type == "If":
        for index, result in enumerate(op.results):
            yield _CarriedValue(
                [terminator.operand_uses[index] for terminator in terminators], [result]
            )
        return
    operand_offset, yield_offset, carried_count = get_carried_range(op)
    for index in range(carried_count):
        source_uses = [
            op.operand_uses[operand_offset + index],
            terminators[0].operand_uses[yield_offset + index],
        ]
        yield _CarriedValue(
            source_uses, [op.regions[0].block.args[operand_offset + index], op.results[index]]
        )


def _is_feature_map(
    carried_value: _CarriedValue,
    produced_feature_maps: set[SSAValue],
    consumed_feature_maps: set[SSAValue],
) -> bool:
    """Return whether `carried_value` has a constant rank and is connected to a spatial op.

    For a loop, the spatial op must be in the body.
    """
    connected_values = [*carried_value.source_values, *carried_value.target_values]
    if (
        not all(map(is_slottable, connected_values))
        or len({len(get_ranked_shape(value)) for value in connected_values}) > 1
    ):
        return False
    if len(carried_value.target_values) == 1:
        return produced_feature_maps.issuperset(carried_value.source_values) or (
            carried_value.target_values[0] in consumed_feature_maps
            and bool(produced_feature_maps & {*connected_values})
        )
    return (
        carried_value.source_values[1] in produced_feature_maps
        or carried_value.target_values[0] in consumed_feature_maps
    )


def _make_channels_last(carried_value: _CarriedValue, control_op: Operation) -> None:
    perm = make_channels_last_perm(len(get_ranked_shape(carried_value.target_values[0])))
    for use in carried_value.source_uses:
        user = use.operation
        transpose = _create_transpose(user.operands[use.index], perm, control_op)
        Rewriter.insert_op(transpose, InsertPoint.before(user))
        user.operands[use.index] = transpose.result
    for value in carried_value.target_values:
        uses, owner = list(value.uses), value.owner
        set_type(value, _get_transposed_type(value, perm))
        inverse_transpose = _create_transpose(value, invert_permutation(perm), control_op)
        insert_point = (
            InsertPoint.at_start(owner) if isinstance(owner, Block) else InsertPoint.after(owner)
        )
        Rewriter.insert_op(inverse_transpose, insert_point)
        for use in uses:
            use.operation.operands[use.index] = inverse_transpose.result


def _get_transposed_type(value: SSAValue, perm: Perm) -> Attribute:
    return make_tensor_type(get_dtype(value), tuple(get_ranked_shape(value)[axis] for axis in perm))


def _create_transpose(value: SSAValue, perm: Perm, control_op: Operation) -> OnnxOp:
    result_types = [_get_transposed_type(value, perm)]
    return create_op(
        "Transpose", [value], result_types, {"perm": perm}, derive_location(control_op)
    )
