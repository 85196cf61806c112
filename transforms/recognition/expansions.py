"""Decomposition of operators that have no layer into operators with layers."""

from xdsl.ir import SSAValue

from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.tensors import NUMPY_FLOAT_DTYPES
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.rewriting.driver import Replacement, Rules
from opt_tool.transforms.rewriting.matchers import emit_onnx_reshape, require_match
from opt_tool.transforms.rewriting.onnx import OnnxRewriter

RULES = Rules("onnx")


@RULES("BatchNormalization")
def expand_batch_norm(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Decompose `op`. Requires inference mode, one element type and a non-constant parameter."""
    require_match(
        any(get_constant(operand) is None for operand in op.operands[1:]),
        "all parameters are constant, so the op lowers to a scale_bias layer",
    )
    require_match(
        not op.get_attribute("training_mode")
        and not op.get_optional_result(1)
        and not op.get_optional_result(2),
        "the op is in training mode",
    )
    x, gamma, bias, mean, variance = op.operands
    emit, facts = rewriter.emit, rewriter.facts
    dtype, rank = facts.require_dtype(x), len(facts.require_shape(x))
    require_match(
        dtype in NUMPY_FLOAT_DTYPES
        and all(facts.require_dtype(operand) == dtype for operand in op.operands),
        f"the input ({dtype.name}) and the parameters do not have the same float type",
    )

    def emit_channel_vector(vector: SSAValue) -> SSAValue:
        return emit_onnx_reshape(rewriter, vector, [[(vector, 0)], *[1] * (rank - 2)])

    stddev = emit(
        "Sqrt", emit("Add", variance, rewriter.emit_constant(op.get_attribute("epsilon"), dtype))
    )
    scale = emit("Div", gamma, stddev)
    shift = emit("Sub", bias, emit("Mul", mean, scale))
    return emit("Add", emit("Mul", x, emit_channel_vector(scale)), emit_channel_vector(shift))


@RULES("MeanVarianceNormalization")
def expand_mean_variance_norm(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Decompose `op`. Requires a type that can represent epsilon, which excludes float16."""
    x, emit = op.input, rewriter.emit
    dtype, axes = rewriter.facts.require_dtype(x), rewriter.emit_ints(*op.get_attribute("axes"))
    require_match(
        dtype in NUMPY_FLOAT_DTYPES and dtype.itemsize > 2,
        f"the element type {dtype.name} is not float32 or float64",
    )
    deviation = emit("Sub", x, emit("ReduceMean", x, axes))
    stddev = emit("Sqrt", emit("ReduceMean", emit("Mul", deviation, deviation), axes))
    return emit(
        "Div",
        deviation,
        emit("Add", stddev, rewriter.emit_constant(op.get_attribute("epsilon"), dtype)),
    )


@RULES("GlobalLpPool")
def expand_global_lp_pool(op: OnnxOp, rewriter: OnnxRewriter) -> Replacement:
    """Decompose `op`. Requires a known rank, and `p` <= 2 for float16, to avoid overflow."""
    x, p, emit = op.input, op.get_attribute("p"), rewriter.emit
    dtype, rank = rewriter.facts.require_dtype(x), len(rewriter.facts.require_shape(x))
    require_match(
        rank > 2 and p > 0 and dtype in NUMPY_FLOAT_DTYPES and (p <= 2 or dtype.itemsize > 2),
        f"rank {rank} with p={p} and element type {dtype.name} is not supported",
    )
    axes = rewriter.emit_ints(*range(2, rank))
    if p <= 2:
        return emit(f"ReduceL{p}", x, axes)
    powers = emit("Pow", emit("Abs", x), rewriter.emit_constant(p, dtype))
    return emit("Pow", emit("ReduceSum", powers, axes), rewriter.emit_constant(1 / p, dtype))
