"""Expansion of Gelu, BiasGelu, FastGelu and QuickGelu."""

from opt_tool.transforms.contrib.registry import ContribOp, register_expansion
from opt_tool.transforms.rewriting.driver import Replacement
from opt_tool.transforms.rewriting.onnx import OnnxRewriter


@register_expansion("Gelu", inputs="X")
@register_expansion("BiasGelu", "FastGelu", inputs="X bias")
def expand_gelu(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    x, bias = op.get_operand("X"), op.get_optional_operand("bias")
    x = x if bias is None else rewriter.emit("Add", x, bias)
    return rewriter.emit("Gelu", x, approximate="tanh" if op.op_type == "FastGelu" else None)


@register_expansion("QuickGelu", inputs="X", attributes={"alpha": 1.702})
def expand_quick_gelu(op: ContribOp, rewriter: OnnxRewriter) -> Replacement:
    x, emit = op.get_operand("X"), rewriter.emit
    alpha = rewriter.emit_constant(op.get_attribute("alpha"), rewriter.facts.require_dtype(x))
    return emit("Mul", x, emit("Sigmoid", emit("Mul", x, alpha)))
