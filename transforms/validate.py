"""Diagnostics before and after lowering. Malformed IR is an error; other findings are warnings."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from opt_tool.dialects import signature
from opt_tool.dialects.core.diagnostics import (
    InputError,
    LoweringWarning,
    UnsupportedError,
    emit_diagnostic,
    emit_warning,
)
from opt_tool.dialects.core.tensors import get_tensor_spec
from opt_tool.dialects.onnx.ops import CustomOp, OnnxOp, get_operator_name
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.dialects.verifier import verify_module

_OPS_WITHOUT_LOWERING = ("onnx.Constant", "onnx.If", "onnx.Loop", "onnx.Scan")


@dataclass(frozen=True)
class _ValidationPass(ModulePass):
    verify: bool = True
    """Whether to check types, and that each value is defined before it is used."""
    signature: bool = True
    """Whether to check for unused inputs, and for duplicate or missing outputs."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.verify:
            verify_module(op)
        for function in signature.get_functions(op):
            if self.signature:
                _check_signature(function)
            self.check_function(function)

    def check_function(self, function: FuncOp) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class ValidateNchw(_ValidationPass):
    """Warn about unknown ranks, ops that have no layer, unused inputs and invalid outputs."""

    name = "validate-nchw"

    layers: bool = True
    """Whether to warn about ops that have no layer."""

    def check_function(self, function: FuncOp) -> None:
        facts = ShapeAnalysis(function) if self.layers else None
        for port in signature.get_inputs(function):
            if _is_unranked(port.value):
                message = f"the rank of input '{port.name}' is unknown; set it with --input-shape"
                emit_diagnostic(LoweringWarning("warning", message))
        # Report only the first unranked op of a chain, not its users.
        _emit_grouped_warnings(
            (op, "the rank of its result is unknown")
            for op in _walk_onnx_ops(function, include_control_flow=True)
            if any(map(_is_unranked, op.results)) and not any(map(_is_unranked, op.operands))
        )
        if facts is not None:
            from opt_tool.transforms.lowering import has_layer

            _emit_grouped_warnings(
                (op, f"{_format_missing_layer(op)}, so it will stay an onnx op")
                for op in _walk_onnx_ops(function)
                if not has_layer(op, facts)
            )


@dataclass(frozen=True)
class ValidateNhwc(_ValidationPass):
    """Warn about ops that were not lowered, unused inputs and invalid outputs."""

    name = "validate-nhwc"

    strict: bool = False
    """Whether an op that was not lowered is an error."""

    def check_function(self, function: FuncOp) -> None:
        unlowered_ops = list(_walk_onnx_ops(function))
        if self.strict and unlowered_ops:
            raise UnsupportedError(
                f"{_format_missing_layer(unlowered_ops[0])}, which is an error with strict=true",
                unlowered_ops[0],
            )
        _emit_grouped_warnings(
            (op, f"{_format_missing_layer(op)}, so it stays an onnx op") for op in unlowered_ops
        )


def _emit_grouped_warnings(op_messages: Iterable[tuple[Operation, str]]) -> None:
    """Emit one warning per distinct operator and message in `op_messages`, at the first op."""
    ops_by_message: dict[tuple[str, str], list[Operation]] = {}
    for op, message in op_messages:
        ops_by_message.setdefault((get_operator_name(op), message), []).append(op)
    for (_, message), ops in ops_by_message.items():
        suffix = f" (the first of {len(ops):,} such nodes)" if len(ops) > 1 else ""
        emit_diagnostic(LoweringWarning("warning", message + suffix, ops[0]))


def _walk_onnx_ops(function: FuncOp, *, include_control_flow: bool = False) -> Iterator[Operation]:
    for op in function.body.walk():
        if isinstance(op, OnnxOp | CustomOp) and (
            include_control_flow or op.name not in _OPS_WITHOUT_LOWERING
        ):
            yield op


def _format_missing_layer(op: Operation) -> str:
    if isinstance(op, CustomOp):
        details = f" ({op.unsupported_reason})" if op.unsupported_reason else ""
        return f"the custom operator '{op.function_name}' has no layer{details}"
    return "has no layer"


def _is_unranked(value: SSAValue) -> bool:
    spec = get_tensor_spec(value.type)
    return spec is not None and spec.shape is None


def _check_signature(function: FuncOp) -> None:
    outputs, terminator = signature.get_outputs(function), signature.get_terminator(function)
    if not outputs:
        emit_warning(f"function '{function.sym_name.data}' has no outputs")
    values_by_name: dict[str, SSAValue] = {}
    for port in outputs:
        if port.name in values_by_name:
            if values_by_name[port.name] is not port.value:
                raise InputError(f"two different outputs are named '{port.name}'", terminator)
            emit_warning(f"output '{port.name}' is listed twice")
        values_by_name[port.name] = port.value
    for port in signature.get_inputs(function):
        if port.value.first_use is None:
            emit_warning(f"input '{port.name}' is not used")
