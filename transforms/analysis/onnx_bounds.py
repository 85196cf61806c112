"""Bounds on the elements of a tensor in the `onnx` dialect."""

import math

from xdsl.ir import SSAValue

from opt_tool.dialects.onnx.ops import producer
from opt_tool.transforms.rewriting.matchers import get_scalar


def get_onnx_lower_bound(value: SSAValue) -> float:
    """Return the lower bound that the ONNX activation producing `value` implies, or -inf."""
    if transpose := producer(value, "Transpose"):
        value = transpose.input
    if clip := producer(value, "Clip"):
        max_operand = clip.get_optional_operand("max")
        min_value = get_scalar(clip.get_optional_operand("min"))
        max_value = get_scalar(max_operand) if max_operand else math.inf
        return -math.inf if min_value is None or max_value is None else min(min_value, max_value)
    return 0 if producer(value, "Relu", "Sigmoid", "HardSigmoid", "Abs") else -math.inf
