"""Builders for the index tensors and masks of the transformer operators."""

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.core.tensors import DType, get_element_type
from opt_tool.transforms.rewriting.matchers import emit_dim, emit_onnx_reshape
from opt_tool.transforms.rewriting.onnx import OnnxRewriter


def emit_range(rewriter: OnnxRewriter, element_count: SSAValue) -> SSAValue:
    """Emit the int64 vector [0, `element_count`). `element_count` has one element."""
    start, step = (rewriter.emit_constant(value, np.int64) for value in (0, 1))
    return rewriter.emit("Range", start, emit_onnx_reshape(rewriter, element_count, []), step)


def emit_axis_indices(rewriter: OnnxRewriter, value: SSAValue, axis: int) -> SSAValue:
    """Emit the int64 indices along `axis` of `value`."""
    return emit_range(rewriter, emit_dim(rewriter, [(value, axis)]))


def emit_unsqueeze(rewriter: OnnxRewriter, value: SSAValue, *axes: int) -> SSAValue:
    return rewriter.emit("Unsqueeze", value, rewriter.emit_ints(*axes))


def emit_int64_cast(rewriter: OnnxRewriter, value: SSAValue) -> SSAValue:
    return emit_cast(rewriter, value, np.dtype(np.int64))


def emit_cast(rewriter: OnnxRewriter, value: SSAValue, dtype: DType) -> SSAValue:
    if rewriter.facts.require_dtype(value) == dtype:
        return value
    return rewriter.emit("Cast", value, to=get_element_type(dtype).onnx_code)


def emit_reshape_like(
    rewriter: OnnxRewriter, value: SSAValue, reference: SSAValue, *axes: int
) -> SSAValue:
    """Reshape `value` to the dimensions `axes` of `reference`, so both share their symbols."""
    return emit_onnx_reshape(rewriter, value, [[(reference, axis)] for axis in axes])
