"""Decompositions of the activations for which ONNX Runtime has no float64 kernel."""

from xdsl.ir import SSAValue

from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.rewriting.onnx import OnnxRewriter


def decompose_activation(op: OnnxOp, rewriter: OnnxRewriter) -> SSAValue:
    x = op.input

    def emit_op(op_type: str, *operands: SSAValue | float) -> SSAValue:
        dtype = rewriter.facts.require_dtype(x)
        operand_values = (
            operand if isinstance(operand, SSAValue) else rewriter.emit_constant(operand, dtype)
            for operand in operands
        )
        return rewriter.emit(op_type, *operand_values)

    def emit_hard_sigmoid(alpha: float, beta: float) -> SSAValue:
        return emit_op("Max", emit_op("Min", emit_op("Add", emit_op("Mul", x, alpha), beta), 1), 0)

    def emit_softplus() -> SSAValue:
        """Emit `max(x, 0) + log1p(exp(-|x|))`. `residual` corrects rounding in `one_plus_exp`."""
        exponential = emit_op("Exp", emit_op("Neg", emit_op("Abs", x)))
        one_plus_exp = emit_op("Add", exponential, 1)
        residual = emit_op(
            "Div", emit_op("Sub", exponential, emit_op("Sub", one_plus_exp, 1)), one_plus_exp
        )
        return emit_op(
            "Add", emit_op("Max", x, 0), emit_op("Add", emit_op("Log", one_plus_exp), residual)
        )

    match op.op_type:
        case "Elu" | "Selu":
            negative_branch = emit_op(
                "Mul", emit_op("Sub", emit_op("Exp", x), 1), op.get_attribute("alpha")
            )
            elu = emit_op("Where", emit_op("Less", x, 0), negative_branch, x)
            return elu if op.op_type == "Elu" else emit_op("Mul", elu, op.get_attribute("gamma"))
        case "LeakyRelu":
            return emit_op(
                "Where", emit_op("Less", x, 0), emit_op("Mul", x, op.get_attribute("alpha")), x
            )
        case "ThresholdedRelu":
            return emit_op("Where", emit_op("Greater", x, op.get_attribute("alpha")), x, 0)
        case "Softplus":
            return emit_softplus()
        case "Mish":
            return emit_op("Mul", x, emit_op("Tanh", emit_softplus()))
        case "Softsign":
            return emit_op("Div", x, emit_op("Add", emit_op("Abs", x), 1))
        case "HardSigmoid":
            return emit_hard_sigmoid(op.get_attribute("alpha"), op.get_attribute("beta"))
    return emit_op("Mul", x, emit_hard_sigmoid(1 / 6, 0.5))
