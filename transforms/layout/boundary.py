"""Selection of the inputs and outputs that become channels-last."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.slots import RANK
from opt_tool.dialects.core.diagnostics import (
    Diagnostic,
    InputError,
    UsageError,
    emit_diagnostic,
    format_unknown_name,
)
from opt_tool.dialects.core.permutations import Perm, make_channels_last_perm
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.dialects.signature import Port
from opt_tool.transforms.analysis.feature_maps import MIN_FEATURE_MAP_RANK, find_feature_maps
from opt_tool.transforms.layout.axis_order import is_slottable


@dataclass(frozen=True)
class BoundaryOptions:
    io: Literal["nhwc", "keep", "any"] = "nhwc"
    """`nhwc` makes feature maps channels-last, and `keep` changes no input or output. `any` extends
    `nhwc`: it also reorders each tensor that would otherwise be transposed at the boundary."""
    keep: tuple[str, ...] = ()
    """Inputs and outputs that remain in ONNX order, regardless of `io`."""
    nhwc: tuple[str, ...] = ()
    """Inputs and outputs that become channels-last, regardless of `io`."""

    def validate_port_names(self, functions: Iterable[FuncOp]) -> None:
        ports = [
            port
            for function in functions
            for port in (*signature.get_inputs(function), *signature.get_outputs(function))
        ]
        port_names = {port.name for port in ports}
        for name in (*self.keep, *self.nhwc):
            if name not in port_names:
                raise InputError(format_unknown_name("input or output", name, port_names))
            if name in self.keep and name in self.nhwc:
                raise UsageError(f"'{name}' is listed in both the keep and the nhwc option")


def report_permutation(port_direction: str, port_name: str, perm: Perm) -> None:
    order_description = (
        "channels-last" if perm == make_channels_last_perm(len(perm)) else "reordered"
    )
    emit_diagnostic(
        Diagnostic(
            "note", f"{port_direction} '{port_name}' is now {order_description}: perm {list(perm)}"
        )
    )


def find_channels_last_ports(
    function: FuncOp, facts: ShapeAnalysis, options: BoundaryOptions
) -> dict[str, bool]:
    """Map each port name of `function` to whether it becomes channels-last under `options`."""
    ops = [op for op in function.walk() if isinstance(op, OnnxOp)] if options.io != "keep" else []

    def is_channels_last(port: Port, feature_maps: set[SSAValue]) -> bool:
        is_eligible = (
            is_slottable(port.value)
            and MIN_FEATURE_MAP_RANK <= len(facts.require_shape(port.value)) <= RANK
        )
        if port.name in options.nhwc:
            if not is_eligible:
                raise InputError(
                    f"'{port.name}' of type {port.value.type} cannot be channels-last:"
                    f" expected a non-empty numeric tensor of rank {MIN_FEATURE_MAP_RANK} to {RANK}"
                )
            return True
        return is_eligible and port.value in feature_maps and port.name not in options.keep

    consumed_feature_maps = find_feature_maps(ops, facts, is_forward=False)
    produced_feature_maps = find_feature_maps(ops, facts, is_forward=True)
    is_channels_last_by_input = {
        port.name: is_channels_last(port, consumed_feature_maps)
        for port in signature.get_inputs(function)
    }
    # An input that is also an output is one tensor with one name, so it has one axis order.
    return {
        port.name: is_channels_last(port, produced_feature_maps)
        for port in signature.get_outputs(function)
    } | is_channels_last_by_input
