"""Expansion of normalizations that return their statistics or mix element types."""

from opt_tool.dialects.onnx.axis_rules import normalize_axis
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.expansion.preconditions import promote_to_float32
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import clone_op_with, get_attributes, require_match
from opt_tool.transforms.rewriting.onnx import OnnxRewriter
from opt_tool.transforms.rewriting.onnx_expressions import OnnxExpression

RULES = Rules("onnx")


def _emit_moments(x: OnnxExpression, axes: list[int]) -> tuple[OnnxExpression, OnnxExpression]:
    """Emit the mean and the population variance of `x` over `axes`."""
    mean = x.reduce("ReduceMean", axes)
    deviation = x - mean
    return mean, (deviation * deviation).reduce("ReduceMean", axes)


@RULES("LayerNormalization")
def split_layer_norm_statistics(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Compute the Mean and InvStdDev results with separate ops, if used. Requires stash_type=1."""
    if not any(result.first_use for result in op.results[1:]):
        return None
    stash_type = op.get_attribute("stash_type")
    require_match(stash_type == 1, f"stash_type must be float32 (1), got {stash_type}")
    x = promote_to_float32(OnnxExpression(rewriter, op.input))
    first_axis = normalize_axis(op, op.get_attribute("axis"), x.rank)
    mean, variance = _emit_moments(x, list(range(first_axis, x.rank)))
    inverse_stddev = 1 / (variance + op.get_attribute("epsilon")).emit_op("Sqrt")
    return [clone_op_with(rewriter, op), mean.value, inverse_stddev.value]


@RULES("RMSNormalization")
def unify_rms_norm_types(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Normalize in float32 if the input and scale types differ, and cast to the scale's type."""
    x, scale = (OnnxExpression(rewriter, operand) for operand in op.operands)
    if x.dtype == scale.dtype:
        return None
    result = promote_to_float32(x).emit_op(
        op.op_type, promote_to_float32(scale), **get_attributes(op)
    )
    return result.cast(scale.dtype).value


@RULES("BatchNormalization")
def expand_training_batch_norm(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """For training_mode=1, normalize with the statistics of the batch."""
    if not op.get_attribute("training_mode"):
        return None
    operands = [OnnxExpression(rewriter, operand) for operand in op.operands]
    input_dtype, _, _, moment_dtype, _ = (operand.dtype for operand in operands)
    x, scale, bias, *running_moments = map(promote_to_float32, operands)
    moments = [moment.reshape(-1) for moment in _emit_moments(x, [0, *range(2, x.rank)])]
    y = x.emit_op(op.op_type, scale, bias, *moments, epsilon=op.get_attribute("epsilon"))
    momentum = op.get_attribute("momentum")
    updated_moments = (
        (running_moment * momentum + moment * (1 - momentum)).cast(moment_dtype).value
        for running_moment, moment in zip(running_moments, moments)
    )
    return [y.cast(input_dtype).value, *updated_moments]
