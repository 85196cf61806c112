"""Merging constant scales and shifts with each other and into adjacent linear ops."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from xdsl.ir import SSAValue

from opt_tool.dialects.core.tensors import Array
from opt_tool.dialects.onnx.interfaces import NotApplicable
from opt_tool.dialects.onnx.operators.linear import MATMUL_OPS
from opt_tool.dialects.onnx.operators.reduction import NORMS
from opt_tool.dialects.onnx.operators.spatial import CONVOLUTIONS, get_window
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.transforms.analysis.rounding_sensitivity import is_rounding_sensitive
from opt_tool.transforms.fusion.linear_op import LinearOp, match_linear_op
from opt_tool.transforms.fusion.views import (
    RECTIFIERS,
    emit_view_chain,
    flatten_constant,
    get_varying_axes,
    match_view_chain,
    propagate_constant,
)
from opt_tool.transforms.rewriting.affine import (
    AFFINE_OPS,
    Affine,
    cast_array_checked,
    match_affine,
    require_no_overflow,
)
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import (
    VIEW_OPS,
    clone_op_with,
    get_operands_constant_last,
    get_single_use_producer,
    get_single_user,
    require_match,
    require_value,
)
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

RULES = Rules("onnx")
NORM_AFFINE_RULES = Rules("onnx")
"""Folds only the first scale and bias after a norm, as part of recognizing the norm."""

_MAX_AFFINE_CHAIN_LENGTH = 8
"""Bounds the matching cost per op. A longer chain merges in several steps."""


def _match_affine_chain(op: OnnxOp, facts: ShapeAnalysis) -> tuple[Affine, list[str]]:
    """Compose the single-use affine ops that end in `op`, while the constants do not grow."""
    composed_affine = require_value(
        match_affine(op, facts), f"{op.op_type} is not affine in a float operand"
    )
    op_types = [op.op_type]
    while (producer_op := get_single_use_producer(composed_affine.x, *AFFINE_OPS)) and (
        producer_affine := match_affine(producer_op, facts)
    ):
        scale_shapes = producer_affine.scale.shape, composed_affine.scale.shape
        is_growing = np.broadcast_shapes(*scale_shapes) not in scale_shapes
        if (
            is_growing
            or len(op_types) == _MAX_AFFINE_CHAIN_LENGTH
            or match_linear_op(composed_affine.x, facts)
        ):
            break
        composed_affine = composed_affine.compose_affine(producer_affine)
        op_types.append(producer_op.op_type)
    return composed_affine, op_types[::-1]


def _is_chain_end(op: OnnxOp, facts: ShapeAnalysis) -> bool:
    """Return whether no same-shape affine op follows `op`.

    Folding only at the last op of a chain avoids matching the chain repeatedly.
    """
    user_affine = match_affine(get_single_user(op.result), facts)
    affine = user_affine and match_affine(op, facts)
    return not (user_affine and affine and affine.scale.shape == user_affine.scale.shape)


def _match_linear_producer(value: SSAValue, facts: ShapeAnalysis) -> tuple[LinearOp, list[OnnxOp]]:
    source, views = match_view_chain(value, *VIEW_OPS, *RECTIFIERS, "Slice")
    linear_op = match_linear_op(source, facts) if get_single_user(source) else None
    return require_value(linear_op, "the producer is not a single-use linear op"), views


def _propagate_affine(
    affine: Affine, views: list[OnnxOp], facts: ShapeAnalysis, *, is_toward_input: bool
) -> list[Array]:
    """Map `affine` to the input of `views` if `is_toward_input`, or else to their result."""
    if any(view.op_type in RECTIFIERS for view in views):
        require_match(
            not affine.shift.any()
            and (affine.scale > 0).all()
            and _is_scale_overflow_safe(affine, facts),
            "only a positive scale that cannot overflow commutes with a rectifier",
        )
    return [
        propagate_constant(constant, views, facts, is_toward_input=is_toward_input)
        for constant in (affine.scale, affine.shift)
    ]


def _is_scale_overflow_safe(affine: Affine, facts: ShapeAnalysis) -> bool:
    """Return whether `affine.scale` can apply to intermediate values larger than `affine.x`."""
    return facts.require_dtype(affine.x).itemsize > 2 or bool(np.abs(affine.scale).max() <= 1)


def _emit_folded_producer(
    rewriter: OnnxRewriter, affine: Affine, linear_op: LinearOp, views: list[OnnxOp]
) -> SSAValue:
    constants = _propagate_affine(affine, views, rewriter.facts, is_toward_input=True)
    scale, shift = (
        flatten_constant(constant, linear_op.axes, linear_op.sizes) for constant in constants
    )
    require_match(
        linear_op.op.op_type != "RMSNormalization" or not shift.any(),
        "RMSNormalization has no bias for the shift",
    )
    return emit_view_chain(
        rewriter, linear_op.fold_output_affine(scale, shift).emit(rewriter), views
    )


def _is_rounding_change_allowed(rewriter: OnnxRewriter, op_types: list[str]) -> bool:
    """Return whether folding a chain of `op_types` may change the rounding.

    The rounding of a batch norm is implementation-defined.
    """
    return "BatchNormalization" in op_types or not is_rounding_sensitive(rewriter)


@RULES(*AFFINE_OPS)
def fold_affine_into_producer(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Fold the affine chain that ends in `op` into the weights and bias of its producer.

    Requires constants that vary only along the output channels of a single-use linear op.
    """
    facts = rewriter.facts
    if match_linear_op(op.result, facts) or not _is_chain_end(op, facts):
        return None
    affine, op_types = _match_affine_chain(op, facts)
    linear_op, views = _match_linear_producer(affine.x, facts)
    require_match(
        _is_rounding_change_allowed(rewriter, op_types), "the result is rounding-sensitive"
    )
    return _emit_folded_producer(rewriter, affine, linear_op, views)


@RULES("Mul", "Div")
def fold_scale_through_matmul(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Fold the scale of `op` into the weights that produce an operand of the preceding MatMul.

    Requires a scaled MatMul, as in attention, with a linear op that produces an operand.
    """
    facts = rewriter.facts
    x, _ = get_operands_constant_last(op)
    source, views = match_view_chain(x, *VIEW_OPS)
    matmul = get_single_use_producer(source, "MatMul")
    if matmul is None or (affine := match_affine(op, facts)) is None:
        return None
    require_match(
        _is_scale_overflow_safe(affine, facts) and not is_rounding_sensitive(rewriter),
        "the scale may overflow, or the result is rounding-sensitive",
    )
    scale, shift = _propagate_affine(affine, views, facts, is_toward_input=True)
    operands = list(matmul.operands)
    require_match(
        all(len(facts.require_shape(operand)) == scale.ndim > 1 for operand in operands),
        "the MatMul has a vector operand or broadcasts its rank",
    )
    for operand_index, contracted_axis in enumerate((scale.ndim - 1, scale.ndim - 2)):
        operand_shape = facts.require_shape(operands[operand_index])
        if all(
            axis != contracted_axis and operand_shape[axis] == scale.shape[axis]
            for axis in get_varying_axes(scale)
        ):
            with suppress(NotApplicable):
                operand_affine = Affine(operands[operand_index], scale, shift)
                operands[operand_index] = _emit_folded_producer(
                    rewriter, operand_affine, *_match_linear_producer(operand_affine.x, facts)
                )
                return emit_view_chain(rewriter, clone_op_with(rewriter, matmul, *operands), views)
    return None


@NORM_AFFINE_RULES("Mul", "Add")
def fold_affine_into_norm(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Fold the constant operand of `op` into the scale or bias of the preceding norm.

    Requires a norm without a bias and, for a Mul, without a scale.
    """
    source, _ = get_operands_constant_last(op)
    if not get_single_use_producer(match_view_chain(source, *VIEW_OPS)[0], *NORMS):
        return None
    linear_op, views = _match_linear_producer(source, rewriter.facts)
    require_match(linear_op.bias is None or not linear_op.bias.any(), "the norm already has a bias")
    require_match(
        op.op_type == "Add" or (linear_op.weights == 1).all(), "the norm already has a scale"
    )
    affine = match_affine(op, rewriter.facts)
    return affine and _emit_folded_producer(rewriter, affine, linear_op, views)


@RULES(*AFFINE_OPS)
def merge_affine_chain(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Merge the affine chain that ends in `op`, unless the chain is already Mul followed by Add.

    Skips 16-bit floats, whose op order prevents overflow.
    """
    facts = rewriter.facts
    has_affine_producer = any(get_single_use_producer(value, *AFFINE_OPS) for value in op.operands)
    if not has_affine_producer or not _is_chain_end(op, facts):
        return None
    affine, op_types = _match_affine_chain(op, facts)
    x, dtype = affine.x, facts.require_dtype(affine.x)
    require_match(
        len(op_types) > 1 and op_types != ["Mul", "Add"] and dtype.itemsize > 2,
        f"the chain {op_types} is already minimal, or its type {dtype} has fewer than 32 bits",
    )
    require_match(
        affine.is_numerically_stable(dtype) and _is_rounding_change_allowed(rewriter, op_types),
        "the merged shift causes cancellation, or the result is rounding-sensitive",
    )
    scale, shift = cast_array_checked(affine.scale, dtype), cast_array_checked(affine.shift, dtype)
    if "BatchNormalization" in op_types and get_varying_axes(scale) == [1]:
        batch_norm_parameters = [scale, shift, np.zeros_like(scale), np.ones_like(scale)]
        parameter_operands = [
            rewriter.emit_constant(parameter.ravel()) for parameter in batch_norm_parameters
        ]
        return rewriter.emit("BatchNormalization", x, *parameter_operands, epsilon=0.0)
    if (scale != 1).any():
        x = rewriter.emit("Mul", x, rewriter.emit_constant(scale))
    return rewriter.emit("Add", x, rewriter.emit_constant(shift)) if shift.any() else x


def has_implicit_padding(op: OnnxOp, facts: ShapeAnalysis) -> bool:
    """Return whether some output elements of `op` read fewer input elements than others."""
    if op.op_type != "Conv":
        return op.op_type == "ConvTranspose"
    window = get_window(op, facts)
    return any(window.pads) or window.auto_pad != "NOTSET"


@RULES(*MATMUL_OPS, *CONVOLUTIONS)
def fold_affine_into_consumer(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Fold the affine chain before `op` into its weights and bias.

    Requires constants that vary only along the input channels.

    If `op` pads its input, only the scale folds: a folded shift would apply to the padding too.
    """
    facts = rewriter.facts
    source, views = match_view_chain(op.input, *VIEW_OPS, *RECTIFIERS)
    chain_end = get_single_use_producer(source, *AFFINE_OPS)
    if chain_end is None or match_linear_op(source, facts):
        return None
    affine, op_types = _match_affine_chain(chain_end, facts)
    linear_op = match_linear_op(op.result, facts)
    if linear_op is None:
        return None
    require_match(
        _is_rounding_change_allowed(rewriter, op_types), "the result is rounding-sensitive"
    )
    x, dtype = affine.x, facts.require_dtype(affine.x)
    if affine.shift.any() and has_implicit_padding(op, facts):
        require_match(
            (affine.scale != 1).any() and affine.scale.all(),
            f"the {op.op_type} pads its input, and the scale is 1 or contains 0",
        )
        with require_no_overflow("shift / scale overflows"):
            remaining_shift = Affine(x, np.ones_like(affine.scale), affine.shift / affine.scale)
        require_match(
            remaining_shift.is_numerically_stable(dtype) and affine.is_numerically_stable(dtype),
            f"the shift can cause cancellation in {dtype}",
        )
        x = rewriter.emit(
            "Add", x, rewriter.emit_constant(cast_array_checked(remaining_shift.shift, dtype))
        )
        affine = Affine(x, affine.scale, np.zeros_like(affine.shift))
    require_match(
        affine.is_numerically_stable(dtype), f"the shift can cause cancellation in {dtype}"
    )
    input_channel_axis = (
        0 if op.op_type == "Gemm" and op.get_attribute("transA") else linear_op.axes[0]
    )
    constants = _propagate_affine(affine, views, facts, is_toward_input=False)
    scale, shift = (
        flatten_constant(constant, [input_channel_axis], [linear_op.input_channel_count])
        for constant in constants
    )
    return replace(
        linear_op.fold_input_affine(scale, shift), x=emit_view_chain(rewriter, x, views)
    ).emit(rewriter)
