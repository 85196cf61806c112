"""Folding a Pad into the `pads` attribute of the convolution or pool that reads it."""

from collections.abc import Callable

from opt_tool.dialects.onnx.operators.reshaping import get_permutation
from opt_tool.dialects.onnx.operators.slicing import get_padding_by_axis
from opt_tool.dialects.onnx.operators.spatial import get_window
from opt_tool.dialects.onnx.ops import OnnxOp, producer
from opt_tool.transforms.analysis.onnx_bounds import get_onnx_lower_bound
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import (
    clone_op_with,
    get_scalar,
    get_single_use_producer,
    require_match,
)
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

RULES = Rules("onnx")


def _get_fill_value(pad_op: OnnxOp) -> float | None:
    if pad_op.get_attribute("mode") != "constant":
        return None
    fill_value = pad_op.get_optional_operand("constant_value")
    return 0 if fill_value is None else get_scalar(fill_value)


def _is_padding_equivalent(op: OnnxOp, pad_op: OnnxOp, window_pads: tuple[int, ...]) -> bool:
    """Return whether the implicit padding of `op` is equivalent to the elements of `pad_op`."""
    fill_value = _get_fill_value(pad_op)
    if op.op_type == "MaxPool":
        is_fill_lower_bound = fill_value is not None and fill_value <= get_onnx_lower_bound(
            pad_op.input
        )
        return not op.get_optional_result(1) and (
            is_fill_lower_bound or pad_op.get_attribute("mode") == "edge"
        )
    return fill_value == 0 and (
        op.op_type == "Conv" or op.get_attribute("count_include_pad") or not any(window_pads)
    )


@RULES("Conv", "AveragePool", "MaxPool")
def fold_pad_into_window(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Add the widths of the preceding Pad to the pads of `op`.

    Requires static pad widths on spatial axes, and a fill value equivalent to the padding of `op`.
    """
    return try_fold_pad(op, rewriter, _is_padding_equivalent)


def try_fold_pad(
    op: OnnxOp,
    rewriter: OnnxRewriter,
    is_padding_equivalent: Callable[[OnnxOp, OnnxOp, tuple[int, ...]], bool],
) -> Replacement:
    """Emit `op` with the pad widths of the preceding Pad, which may precede a Transpose."""
    transpose = get_single_use_producer(op.input, "Transpose")
    pad_op = producer((transpose or op).input, "Pad")
    if pad_op is None:
        return None
    window, padding_by_axis = (
        get_window(op, rewriter.facts),
        get_padding_by_axis(pad_op, rewriter.facts),
    )
    require_match(
        is_padding_equivalent(op, pad_op, window.pads)
        and window.auto_pad == "NOTSET"
        and not window.ceil_mode,
        f"the Pad's fill value differs from the {op.op_type}'s, "
        f"auto_pad={window.auto_pad} is not resolved, or ceil_mode={window.ceil_mode} is set",
    )
    rank = len(window.kernel) + 2
    spatial_axes = (get_permutation(transpose, rank) if transpose else range(rank))[2:]
    added_pads = [
        padding_by_axis.get(axis, (0, 0))[side_index]
        for side_index in (0, 1)
        for axis in spatial_axes
    ]
    require_match(
        padding_by_axis.keys() <= set(spatial_axes)
        and all(isinstance(pad_width, int) and pad_width >= 0 for pad_width in added_pads),
        f"the Pad's pads {padding_by_axis} are dynamic, negative or not spatial",
    )
    pads = [
        window_pad + added_pad
        for window_pad, added_pad in zip(window.pads, added_pads)
        if isinstance(added_pad, int)
    ]
    if op.op_type != "Conv":  # every pooling window must contain an input element
        require_match(set(window.dilations) == {1}, f"the pool has dilations={window.dilations}")
        require_match(
            all(pad_width < kernel_size for pad_width, kernel_size in zip(pads, window.kernel * 2)),
            f"with pads={pads}, a pooling window would contain only padding",
        )
    x = clone_op_with(rewriter, transpose, pad_op.input) if transpose else pad_op.input
    attribute_overrides = {"count_include_pad": 1} if op.op_type == "AveragePool" else {}
    return clone_op_with(rewriter, op, x, pads=pads, auto_pad=None, **attribute_overrides)
