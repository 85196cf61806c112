"""Recognition of weights in either dialect."""

from xdsl.dialects.builtin import NoneType, UnitAttr
from xdsl.ir import OpResult, SSAValue

from opt_tool.dialects.core.constants.attribute import CONSTANT_OP_NAMES
from opt_tool.dialects.core.xdsl_compat import get_operands

_CONVERSION_OP_NAMES = (
    "onnx.Cast",
    "onnx.DequantizeLinear",
    "barracuda.cast",
    "barracuda.dequantize",
)
_QUANTIZE_INPUT_ATTRIBUTE = "opt_tool.quantize_input"


def is_weight(value: SSAValue) -> bool:
    """Whether `value` is a constant, or a cast or dequantization of constants.

    A weight can be permuted at compile time.
    """
    if not isinstance(value, OpResult):
        return False
    op = value.op
    if op.name not in _CONVERSION_OP_NAMES:
        return op.name in CONSTANT_OP_NAMES
    return all(
        isinstance(operand.type, NoneType)
        or (isinstance(operand, OpResult) and operand.op.name in CONSTANT_OP_NAMES)
        for operand in get_operands(op)
    )


def permit_input_quantization(weights: SSAValue) -> None:
    """In the `onnx` dialect, mark `weights` as those of layers with `quantize_input`."""
    if isinstance(weights, OpResult) and weights.op.name == "onnx.DequantizeLinear":
        weights.op.attributes[_QUANTIZE_INPUT_ATTRIBUTE] = UnitAttr()


def permits_input_quantization(weights: SSAValue) -> bool:
    return isinstance(weights, OpResult) and _QUANTIZE_INPUT_ATTRIBUTE in weights.op.attributes
