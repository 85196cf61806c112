"""The operand and result indices of the loop-carried values of a Loop or a Scan."""

from typing import NamedTuple

from opt_tool.dialects.onnx.ops import OnnxOp

LOOP_OP_TYPES = ("Loop", "Scan")


class CarriedRange(NamedTuple):
    """The start indices of the carried values. Carried value i is result i."""

    operand_offset: int
    """The start index in the op's operands and in the body's arguments."""
    yield_offset: int
    value_count: int


def get_carried_range(op: OnnxOp) -> CarriedRange:
    if op.op_type == "Loop":  # the first operands are the trip count and the condition
        return CarriedRange(2, 1, len(op.operands) - 2)
    return CarriedRange(0, 0, len(op.operands) - op.get_attribute("num_scan_inputs"))
