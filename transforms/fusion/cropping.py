"""Folding a Slice that crops the border of a convolution's result into its padding."""

from opt_tool.dialects.onnx.interfaces import NotApplicable
from opt_tool.dialects.onnx.operators.slicing import get_slice_bounds
from opt_tool.dialects.onnx.operators.spatial import CONVOLUTIONS, get_window
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import (
    clone_op_with,
    get_single_use_producer,
    require_match,
)
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

RULES = Rules("onnx")


@RULES("Slice")
def fold_crop_into_conv(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Subtract the crop of `op` from the pads of its producer.

    Requires static crop widths on spatial axes, and Conv pads of at least crop width * stride.
    """
    conv, facts = get_single_use_producer(op.input, *CONVOLUTIONS), rewriter.facts
    if conv is None:
        return None
    window = get_window(conv, facts)
    input_shape, result_shape = facts.require_shape(op.input), facts.require_shape(op.result)
    require_match(
        window.auto_pad == "NOTSET" and 0 not in result_shape,
        f"auto_pad={window.auto_pad} is not resolved, or the result shape {result_shape} is empty",
    )
    pads = list(window.pads)
    for axis, bounds in get_slice_bounds(op, facts).items():
        crop_widths = bounds.start, input_shape[axis] - result_shape[axis] - bounds.start
        require_match(
            axis >= 2 and bounds.step == 1,
            f"the Slice has step {bounds.step} on axis {axis}; expected step 1 on a spatial axis",
        )
        for pad_index, crop_width in zip(
            range(axis - 2, len(pads), len(window.kernel)), crop_widths
        ):
            if not isinstance(crop_width, int) or crop_width < 0:
                raise NotApplicable(
                    f"the crop width {crop_width} on axis {axis} is dynamic or negative"
                )
            pads[pad_index] += (
                -crop_width * window.strides[axis - 2] if conv.op_type == "Conv" else crop_width
            )
            require_match(
                0 <= pads[pad_index] < window.get_effective_size(axis - 2),
                f"the folded padding {pads[pad_index]} on axis {axis} is negative or not less than"
                f" the effective kernel size {window.get_effective_size(axis - 2)}",
            )
    attribute_overrides = {} if conv.op_type == "Conv" else {"output_shape": None}
    return clone_op_with(rewriter, conv, pads=pads, auto_pad=None, **attribute_overrides)
