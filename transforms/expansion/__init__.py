"""Expansions of the standard operators, and operator variants, that have no layer.

ONNX runtimes have faster kernels for these operators, so `optimize-onnx` does not run this pass.
"""

from dataclasses import dataclass
from importlib import import_module

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from opt_tool.dialects.onnx.ops import OnnxOp, producer
from opt_tool.transforms.canonicalization import Simplify
from opt_tool.transforms.rewriting.driver import Rules
from opt_tool.transforms.rewriting.onnx import OnnxPassRewriter, OnnxRulePass

OP_TYPES_BY_FAMILY = {
    "fourier": ("DFT", "STFT"),
    "signal_tables": ("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"),
    "sampling": ("AffineGrid", "DeformConv"),
    "convolution": ("CausalConvWithState", "Col2Im", "ConvTranspose"),
    "pooling": ("AveragePool", "LpPool", "MaxPool", "MaxUnpool"),
    "norms": ("BatchNormalization", "LayerNormalization", "RMSNormalization"),
    "indexing": ("CenterCropPad", "EyeLike", "ReverseSequence", "TensorScatter", "Unsqueeze"),
    "arithmetic": ("CumProd", "CumSum", "Expm1", "GeGLU", "Log1p", "LogCumSumExp", "SwiGLU"),
    "determinant": ("Det",),
    "losses": ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"),
}
"""The op types that each module expands.

A module is imported only if the model uses one of its op types.
"""

_FAMILY_BY_OP_NAME = {
    f"onnx.{op_type}": family
    for family, op_types in OP_TYPES_BY_FAMILY.items()
    for op_type in op_types
}


def _may_lack_layer(op: OnnxOp) -> bool:
    """Return whether `op` may have no layer.

    Returns False for a common variant of an operator that has a layer.
    """
    match op.op_type:
        case "ConvTranspose":
            has_same_padding = op.get_attribute("auto_pad").startswith("SAME")
            return has_same_padding or bool(op.get_attribute("output_shape"))
        case "AveragePool" | "LpPool" | "MaxPool":
            has_same_padding = op.get_attribute("auto_pad").startswith("SAME")
            return len(op.results) > 1 or (has_same_padding and bool(op.get_attribute("ceil_mode")))
        case "BatchNormalization":
            return bool(op.get_attribute("training_mode"))
        case "LayerNormalization" | "RMSNormalization":
            dtypes = {getattr(value.type, "element_type", None) for value in op.operands[:2]}
            return len(op.results) > 1 or len(dtypes) > 1
        case "CumSum":
            return producer(op.get_operand("axis"), "Constant") is None
        case "Unsqueeze":
            return producer(op.get_operand("axes"), "Constant") is None
    return True


def _find_families(root: Operation) -> set[str]:
    return {
        family
        for op in root.walk()
        if (family := _FAMILY_BY_OP_NAME.get(op.name))
        and isinstance(op, OnnxOp)
        and _may_lack_layer(op)
    }


@dataclass(frozen=True)
class ExpandFormulas(OnnxRulePass):
    """Expand STFT, DeformConv and other operators that only ONNX runtimes have a kernel for."""

    name = "expand-formulas"

    def rules(self) -> list[Rules]:
        return _import_rules(*OP_TYPES_BY_FAMILY)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if families := _find_families(op):
            OnnxPassRewriter.rewrite_module(
                op, *Simplify().rules(), *_import_rules(*sorted(families))
            )


def _import_rules(*families: str) -> list[Rules]:
    return [import_module(f"{__name__}.{family}").RULES for family in families]
