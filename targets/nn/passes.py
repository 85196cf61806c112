"""The pass that legalizes layers for Barracuda, so that the .nn writer only encodes them."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from opt_tool.dialects.signature import get_main_function
from opt_tool.targets.nn.legality import LEGALITY
from opt_tool.targets.nn.legalization import (
    extreme_values,
    float_emulation,
    if_conversion,
    rewrites,
)
from opt_tool.targets.nn.legalization.recurrent_state import annotate_recurrent_states
from opt_tool.transforms.analysis.value_range import RangeAnalysis
from opt_tool.transforms.canonicalization.cse import create_cse_rules
from opt_tool.transforms.decomposition import integer_matmul, loops
from opt_tool.transforms.rewriting.barracuda import LayerRewriter


@dataclass(frozen=True)
class PrepareNn(ModulePass):
    """Replace layers that Barracuda lacks or computes incorrectly. Writing a .nn file runs it."""

    name = "prepare-nn"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        function = get_main_function(op)
        LayerRewriter(function).run(
            [
                integer_matmul.RULES,
                integer_matmul.DYNAMIC_QUANTIZE_RULES,
                loops.SCAN_RULES,
                loops.UNROLLING_RULES,
                if_conversion.ONNX_RULES,
                if_conversion.RULES,
            ]
        )
        annotate_recurrent_states(function)
        extreme_values.propagate_nans(function)
        LayerRewriter(function).run([LEGALITY.create_decomposition_rules(), float_emulation.RULES])
        LayerRewriter(function).run([extreme_values.create_rules(RangeAnalysis())])
        # `rewrites.RULES` run after float emulation, which cannot prove that a value is an integer
        # through the reshapes that they insert.
        LayerRewriter(function).run([rewrites.RULES])
        LayerRewriter(function).run([create_cse_rules()])
        LayerRewriter(function).run(
            [rewrites.create_weight_sharing_rules(function), create_cse_rules()]
        )
