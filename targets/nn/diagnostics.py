"""Warnings about the cases in which Barracuda's results can differ from those of the model."""

from collections.abc import Iterator

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.elementwise import DequantizeLayer
from opt_tool.dialects.barracuda.indexing import GatherLayer
from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.barracuda.operators import OperatorLayer
from opt_tool.dialects.barracuda.slicing import SliceLayer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.diagnostics import Diagnostic
from opt_tool.dialects.core.tensors import MAX_EXACT_FLOAT32_INTEGER, get_tensor_spec, is_float
from opt_tool.targets.nn.empty_tensors import can_select_no_box, get_minimum_sizes
from opt_tool.targets.nn.legalization.float_emulation import find_consumers, is_integer
from opt_tool.transforms.analysis.value_range import RangeAnalysis

_MAGNITUDE_INCREASING_KINDS = (
    *("add", "sub", "mul", "matmul", "dense", "cast"),
    *("cumsum", "reduce_sum", "reduce_prod"),
)
_INTEGER_WARNING = (
    f"integers are stored as float32, which is exact up to {MAX_EXACT_FLOAT32_INTEGER}"
)


def _can_round_integers(value: SSAValue, ranges: RangeAnalysis) -> bool:
    """Whether `value` can contain an integer that float32 cannot represent."""
    spec = get_tensor_spec(value.type)
    if spec is None or not is_integer(spec.dtype):
        return False
    return ranges.get_range(value).magnitude > MAX_EXACT_FLOAT32_INTEGER


def _is_index_only(value: SSAValue) -> bool:
    """Whether `value` only indexes constants, which are rejected above 2^24 rows."""
    return all(
        isinstance(op, GatherLayer) and get_constant(op.input) is not None
        for op in find_consumers(value)
    )


def _get_warning_messages(op: Operation, ranges: RangeAnalysis) -> Iterator[str]:
    if op.name == "onnx.If":
        yield "Barracuda has no control flow, so both branches run; --pass bind can remove one"
    if isinstance(op, DequantizeLayer) or op.name == "onnx.MatMulInteger":
        yield "Barracuda has no integer kernels: quantized tensors and weights are stored as floats"
    if op.name == "onnx.MatMulInteger":
        yield _INTEGER_WARNING
    if not isinstance(op, Layer):
        return
    if isinstance(op, OperatorLayer) and op.kind == "non_max_suppression" and can_select_no_box(op):
        yield "when no box is selected, the result is one row of -1 instead of no rows"
    if op.kind.startswith(("random", "multinomial", "bernoulli")):
        yield "random numbers come from Unity's generator, so a seed gives a different sequence"
    if isinstance(op, SliceLayer) and (sizes := get_minimum_sizes(op)):
        yield (
            "Barracuda has no empty tensors, so the sliced dimension must have a size of at least"
            f" {max(sizes.values())}; otherwise the result has extra elements"
        )
    if (spec := get_tensor_spec(op.result.type)) is None or op.kind == "constant":
        return
    if is_float(spec.dtype) and spec.dtype.itemsize != 4:
        yield f"{spec.dtype} is computed in float32"
    if op.kind in _MAGNITUDE_INCREASING_KINDS and _can_round_integers(op.result, ranges):
        yield _INTEGER_WARNING


def collect_warnings(function: FuncOp) -> list[Diagnostic]:
    """Return one warning per message, attached to the first op that causes it."""
    warnings: dict[str, Diagnostic] = {}
    inputs = [port for port in signature.get_inputs(function) if not _is_index_only(port.value)]
    ports, ranges = (*inputs, *signature.get_outputs(function)), RangeAnalysis()
    if names := [f"'{port.name}'" for port in ports if _can_round_integers(port.value, ranges)]:
        message = f"{', '.join(names)}: {_INTEGER_WARNING}"
        warnings[_INTEGER_WARNING] = Diagnostic("warning", message)
    for op in function.walk():
        for message in _get_warning_messages(op, ranges):
            warnings.setdefault(message, Diagnostic("warning", message, op))
    return list(warnings.values())
