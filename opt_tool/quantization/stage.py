"""The stage that applies the result of the precision search."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from opt_tool.checking.runners import NamedValues
from opt_tool.dialects.signature import get_main_function
from opt_tool.model import QUANTIZATION_ATTRIBUTE
from opt_tool.quantization.summary import Summary, encode_summary
from opt_tool.transforms.quantization.float16 import QuantizeFloat16
from opt_tool.transforms.quantization.plan import QuantizationPlan, apply_plan


@dataclass(frozen=True, eq=False)
class QuantizationStage(ModulePass):
    """Applies a precomputed `plan`, so that the stage can be rerun without calibration samples."""

    name = "quantize"
    changes_model = True

    plan: QuantizationPlan | None
    """The integer quantization plan, or None for float16 weights."""
    summary: Summary = field(default_factory=dict)
    held_out_inputs: Sequence[NamedValues] = ()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.plan is None:
            QuantizeFloat16().apply(ctx, op)
        else:
            apply_plan(get_main_function(op), self.plan)
        op.attributes[QUANTIZATION_ATTRIBUTE] = encode_summary(self.summary)
