"""Rewrites that change a model's results, for runtimes where the exact op is slow."""

from opt_tool.dialects.core.tensors import NUMPY_FLOAT_DTYPES
from opt_tool.dialects.onnx.operators.spatial import get_resize_parameters
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.fusion.padding import try_fold_pad
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import clone_op_with, require_match
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

REFLECT_PADDING_RULES, NEAREST_RESIZE_RULES = Rules("onnx"), Rules("onnx")


@REFLECT_PADDING_RULES("Conv")
def approximate_reflect_padding(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Fold a reflect Pad into the Conv `op` as zero padding. Only border elements change."""
    return try_fold_pad(
        op, rewriter, lambda op, pad, window_pads: pad.get_attribute("mode") == "reflect"
    )


@NEAREST_RESIZE_RULES("Resize")
def approximate_nearest_resize(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Set mode=linear on `op`. Requires a float input and at most three resized non-batch axes."""
    resized_axes = get_resize_parameters(op, rewriter.facts).axes
    require_match(
        op.get_attribute("mode") == "nearest"
        and rewriter.facts.require_dtype(op.input) in NUMPY_FLOAT_DTYPES,
        f"mode={op.get_attribute('mode')} is not nearest, or the input is not a float",
    )
    require_match(
        0 < len(resized_axes) <= 3 and resized_axes[0] > 0,
        f"the resized axes {list(resized_axes)} are not 1 to 3 non-batch axes",
    )
    coordinate_mode = op.get_attribute("coordinate_transformation_mode")
    if (coordinate_mode, op.get_attribute("nearest_mode")) == ("asymmetric", "floor"):
        coordinate_mode = "half_pixel"  # preserves pixel centers, as pixel repetition does
    attribute_overrides = {"mode": "linear", "coordinate_transformation_mode": coordinate_mode}
    return clone_op_with(rewriter, op, nearest_mode=None, **attribute_overrides)
