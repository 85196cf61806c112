"""The eliminate-boundary-permutations pass."""

from dataclasses import dataclass, replace
from typing import Literal

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.reshaping import TransposeLayer
from opt_tool.dialects.core.diagnostics import UsageError
from opt_tool.dialects.core.permutations import make_channels_last_perm
from opt_tool.dialects.core.xdsl_compat import set_type
from opt_tool.dialects.signature import Port
from opt_tool.transforms.layout.boundary import BoundaryOptions, report_permutation
from opt_tool.transforms.layout.transpose_folding import FoldTransposes
from opt_tool.transforms.rewriting.barracuda import get_defining_layer


@dataclass(frozen=True)
class EliminateBoundaryPermutations(BoundaryOptions, ModulePass):
    """Remove the transposes at a lowered model's inputs and outputs by changing its signature."""

    name = "eliminate-boundary-permutations"

    io: Literal["nhwc", "keep", "any"] = "any"
    """The new axis orders that are allowed: `any` allows all, `nhwc` channels-last, `keep` none."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        self.validate_port_names(signature.get_functions(op))
        for function in signature.get_functions(op):
            if not signature.is_lowered(function):
                raise UsageError(f"{self.name} requires lowered IR; use layout-nhwc{{io=any}}")
            self._eliminate_transposes(function)
        FoldTransposes().apply(ctx, op)

    def _eliminate_transposes(self, function: FuncOp) -> None:
        outputs = [self._permute_output(port) for port in signature.get_outputs(function)]
        inputs = signature.get_inputs(function)
        signature.set_signature(function, inputs, outputs)
        signature.set_signature(function, list(map(self._permute_input, inputs)), outputs)

    def _is_order_allowed(self, port: Port) -> bool:
        if port.name in self.keep:
            return False
        if port.name in self.nhwc or self.io == "nhwc":
            return port.perm == make_channels_last_perm(len(port.perm))
        return self.io == "any"

    def _permute_output(self, port: Port) -> Port:
        """Fold the transpose that produces `port` into its slots, if `io` allows the new order."""
        transpose = get_defining_layer(port.value, TransposeLayer)
        if transpose is None or port.slots is None:
            return port
        slots = tuple(transpose.perm[slot] for slot in port.slots)
        permuted_port = replace(port, value=transpose.input, slots=slots)
        if not self._is_order_allowed(permuted_port):
            return port
        report_permutation("output", port.name, permuted_port.perm)
        return permuted_port

    def _permute_input(self, port: Port) -> Port:
        """Fold a transpose into the input `port`. Requires all users of `port` to be transposes."""
        users = [use.operation for use in port.value.uses][::-1]
        transposes = [user for user in users if isinstance(user, TransposeLayer)]
        if port.slots is None or len(transposes) < len(users):
            return port
        for candidate_transpose in transposes:
            perm = candidate_transpose.perm
            permuted_port = replace(port, slots=tuple(map(perm.index, port.slots)))
            if self._is_order_allowed(permuted_port):
                set_type(port.value, candidate_transpose.result.type)
                for transpose in transposes:
                    transpose.perm = tuple(map(perm.index, transpose.perm))
                report_permutation("input", port.name, permuted_port.perm)
                return permuted_port
        return port
