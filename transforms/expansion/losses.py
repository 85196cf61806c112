"""Expansion of classification losses."""

from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import require_match
from opt_tool.transforms.rewriting.onnx import OnnxRewriter
from opt_tool.transforms.rewriting.onnx_expressions import OnnxExpression, wrap_operands

RULES = Rules("onnx")


def _emit_loss(
    op: OnnxOp,
    log_probabilities: OnnxExpression,
    labels: OnnxExpression,
    class_weights: OnnxExpression | None,
) -> OnnxExpression:
    """Emit the negative log likelihood of `labels`, given `log_probabilities`."""
    reduction, ignored_label = op.get_attribute("reduction"), op.get_attribute("ignore_index")
    require_match(reduction in ("none", "sum", "mean"), f"reduction={reduction} is unknown")
    (batch_size, *spatial_sizes), labels = labels.get_sizes(), labels.cast("int64")
    is_ignored = None if ignored_label is None else labels.emit_op("Equal", ignored_label)

    def mask_ignored_labels(x: OnnxExpression) -> OnnxExpression:
        return x if is_ignored is None else x.wrap_operand(0).select_elements(is_ignored, x)

    labels = mask_ignored_labels(labels)
    label_log_probabilities = log_probabilities.emit_op(
        "GatherElements", labels.reshape(batch_size, 1, *spatial_sizes), axis=1
    )
    label_weights = (
        log_probabilities.emit_zeros(batch_size, *spatial_sizes) + 1
        if class_weights is None
        else class_weights.emit_op("Gather", labels)
    )
    losses = mask_ignored_labels(
        label_log_probabilities.reshape(batch_size, *spatial_sizes).emit_op("Neg") * label_weights
    )
    if reduction == "none":
        return losses
    loss_sum = losses.emit_op("ReduceSum", keepdims=0)
    return (
        loss_sum
        if reduction == "sum"
        else loss_sum / mask_ignored_labels(label_weights).emit_op("ReduceSum", keepdims=0)
    )


@RULES("NegativeLogLikelihoodLoss")
def expand_negative_log_likelihood(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    operands = wrap_operands(op, rewriter)
    return _emit_loss(op, operands["input"], operands["target"], operands.get("weight")).value


@RULES("SoftmaxCrossEntropyLoss")
def expand_softmax_cross_entropy(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    operands = wrap_operands(op, rewriter)
    log_probabilities = operands["scores"].emit_op("LogSoftmax", axis=1)
    return [
        _emit_loss(op, log_probabilities, operands["labels"], operands.get("weights")).value,
        log_probabilities.value,
    ]
