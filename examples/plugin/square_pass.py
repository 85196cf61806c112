"""An out-of-tree pass on opt-tool's `onnx` dialect."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.universe import Universe

from opt_tool.dialects.onnx.ops import OPS, ConstantOp, producer


@dataclass(frozen=True)
class SquareByMultiplying(ModulePass):
    """Replace Pow(x, 2) with Mul(x, x)."""

    name = "square-by-multiplying"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for power in [node for node in op.walk() if isinstance(node, OPS["Pow"])]:
            base, exponent = power.operands
            constant = producer(exponent, "Constant")
            # An exponent of higher rank could broadcast the result to another shape.
            if isinstance(constant, ConstantOp) and constant.array.tolist() == 2:
                square = OPS["Mul"].create(
                    operands=[base, base],
                    result_types=power.result_types,
                    location=power.location,  # keeps the names of the node and its result
                )
                Rewriter.replace_op(power, square)


UNIVERSE = Universe(all_passes={SquareByMultiplying.name: lambda: SquareByMultiplying})
