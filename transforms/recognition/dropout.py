"""Expansion of the Dropout ops that are not the identity."""

import numpy as np

from opt_tool.dialects.core.tensors import get_element_type
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

RULES = Rules("onnx")

_DEFAULT_RATIO = 0.5


@RULES("Dropout")
def expand_dropout(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Decompose `op` into a random mask and a scale. In inference mode, the mask is all true."""
    x, emit, facts = op.input, rewriter.emit, rewriter.facts
    input_dtype_code = get_element_type(facts.require_dtype(x)).onnx_code
    float32_dtype_code = get_element_type(np.dtype(np.float32)).onnx_code
    training_mode, ratio = (
        op.get_optional_operand("training_mode"),
        op.get_optional_operand("ratio"),
    )
    if training_mode is None or (
        (training_mode_array := facts.get_constant(training_mode)) is not None
        and not training_mode_array.any()
    ):
        return [x, emit("Expand", rewriter.emit_constant(np.True_), emit("Shape", x))]
    if ratio is None:
        ratio = rewriter.emit_constant(_DEFAULT_RATIO, np.float32)
    ratio = emit("Cast", ratio, to=float32_dtype_code)
    if training_mode_array is None:
        ratio = emit("Where", training_mode, ratio, rewriter.emit_constant(0, np.float32))
    uniform_samples = emit(
        "RandomUniformLike", x, dtype=float32_dtype_code, seed=op.get_attribute("seed")
    )
    mask, float_one = (
        emit("GreaterOrEqual", uniform_samples, ratio),
        rewriter.emit_constant(1, np.float32),
    )
    scaled_mask = emit(
        "Div", emit("Cast", mask, to=float32_dtype_code), emit("Sub", float_one, ratio)
    )
    return [emit("Mul", x, emit("Cast", scaled_mask, to=input_dtype_code)), mask]
