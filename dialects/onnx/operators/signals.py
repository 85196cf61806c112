"""Signal processing operators."""

from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.tensors import format_shape
from opt_tool.dialects.onnx.interfaces import SHAPE_RULES, InferredShape, ShapeContext
from opt_tool.dialects.onnx.ops import OnnxOp


@SHAPE_RULES("STFT")
def _infer_stft_shape(op: OnnxOp, facts: ShapeContext) -> list[InferredShape]:
    """Infer the STFT shape. A real signal may omit its last axis, as runtimes allow."""
    signal_shape = facts.require_shape(op.input)
    frame_step, *_ = facts.require_dims(op.get_operand("frame_step")) or (0,)
    if frame_length_operand := op.get_optional_operand("frame_length"):
        frame_lengths = facts.require_dims(frame_length_operand)
    else:
        frame_lengths = facts.require_shape(op.get_optional_operand("window"))
    if (
        len(signal_shape) not in (2, 3)
        or len(frame_lengths) != 1
        or (isinstance(frame_step, int) and frame_step < 1)
    ):
        raise InputError(
            f"cannot split a signal of shape {format_shape(signal_shape)} into frames with"
            f" frame_length={format_shape(frame_lengths)} and frame_step={frame_step}",
            op,
        )
    frame_count = (signal_shape[1] - frame_lengths[0]) // frame_step + 1
    bin_count = frame_lengths[0] // 2 + 1 if op.get_attribute("onesided") else frame_lengths[0]
    return [(signal_shape[0], frame_count, bin_count, 2)]
