"""Finds the tensors that can be empty at run time, for which Barracuda returns extra elements."""

from collections.abc import Iterator

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from opt_tool.dialects.barracuda.indexing import GatherLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.linear import MatMulLayer
from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.dialects.barracuda.reshaping import ReshapeLayer, TransposeLayer
from opt_tool.dialects.barracuda.slicing import ConcatLayer, PadLayer, SliceLayer
from opt_tool.dialects.barracuda.slots import ALL_SLOTS, C, N, W
from opt_tool.dialects.barracuda.spatial import WindowLayer
from opt_tool.dialects.core.tensors import get_ranked_shape
from opt_tool.targets.nn.kernel_support import get_suppression_limits, has_score_threshold


def can_select_no_box(layer: OperatorLayer) -> bool:
    """Return whether the NonMaxSuppression `layer` can have an empty result."""
    max_box_count, *_ = get_suppression_limits(layer)
    return max_box_count <= 0 or has_score_threshold(layer)


def get_minimum_sizes(layer: SliceLayer) -> dict[int, int]:
    """Map each dynamic slot of `layer` to the minimum size for a non-empty slice, if above 1."""
    input_shape, minimum_size_by_slot = get_ranked_shape(layer.input), {}
    for slot, start, end, step in zip(layer.axes, layer.starts, layer.ends, layer.effective_steps):
        if input_shape[slot] is None and start is not None and end is not None and step > 0:
            minimum_size_by_slot[slot] = max(start, 0) + max(-end, 0) + 1
    return {slot: size for slot, size in minimum_size_by_slot.items() if size > 1}


def _get_empty_slots(layer: Layer, operand: SSAValue, operand_slots: set[int]) -> set[int] | None:
    """Return the result slots of `layer` that can be 0 if `operand_slots` of `operand` are 0.

    Returns None if the result is non-empty even though `operand` is empty.
    """
    result_shape = get_ranked_shape(layer.result)
    dynamic_slots = {slot for slot in ALL_SLOTS if result_shape[slot] is None}
    if isinstance(layer, WindowLayer):  # an empty spatial dimension is invalid in ONNX too
        return operand_slots & {N}
    if isinstance(layer, TransposeLayer):
        return {slot for slot in ALL_SLOTS if layer.perm[slot] in operand_slots}
    if isinstance(layer, ReshapeLayer):
        return dynamic_slots or None
    if isinstance(layer, ConcatLayer) and layer.axis in operand_slots:
        return None
    if isinstance(layer, PadLayer) and operand_slots & set(layer.axes):
        return None
    if isinstance(layer, GatherLayer) and operand is layer.indices:
        return {layer.axis}
    if isinstance(layer, MatMulLayer):
        contracted_slots = zip(layer.operands, (C, C if layer.transpose_right else W))
        if any(value is operand and slot in operand_slots for value, slot in contracted_slots):
            return None
        return dynamic_slots
    return operand_slots if operand_slots <= dynamic_slots else None


def find_unsafe_empty_slices(function: FuncOp) -> Iterator[tuple[SliceLayer, Operation]]:
    """Yield each slice of `function` that can be empty, with a user whose result is non-empty.

    Such a user, for example a concat or a reduction, would compute an incorrect result.
    """
    slice_and_slots_by_value: dict[SSAValue, tuple[SliceLayer, set[int]]] = {}
    for op in function.body.block.ops:
        if not isinstance(op, Layer):
            continue
        empty_operands = [
            (value, *slice_and_slots_by_value[value])
            for value in op.operands
            if value in slice_and_slots_by_value
        ]
        if isinstance(op, SliceLayer) and (minimum_sizes := get_minimum_sizes(op)):
            empty_operands.append((op.input, op, set(minimum_sizes)))
        for operand, slice_layer, operand_slots in empty_operands:
            result_slots = _get_empty_slots(op, operand, operand_slots)
            if result_slots is None:
                yield slice_layer, op
            elif result_slots:
                slice_and_slots_by_value.setdefault(op.result, (slice_layer, set()))[1].update(
                    result_slots
                )
