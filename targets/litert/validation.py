"""Rejecting the models that LiteRT cannot run, before any operator is encoded."""

from xdsl.dialects.func import FuncOp

from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.slots import RANK
from opt_tool.dialects.core.diagnostics import UnsupportedError
from opt_tool.dialects.core.tensors import get_shape
from opt_tool.targets.check_failure import CheckFailure, CheckResult
from opt_tool.targets.litert.checks import check_element_count, check_tensor_type
from opt_tool.targets.litert.legality.table import LEGALITY
from opt_tool.targets.litert.profiles import XNNPACK_PROFILE
from opt_tool.targets.violations import Violation

_ERROR_HINT = (
    "replace these ops in the model, remove them with the cut pass, or write .onnx instead"
)


def validate_signature(function: FuncOp) -> None:
    """Require that `function` is lowered, unless a port is illegal (see `validate_ops`)."""
    ports = (*signature.get_inputs(function), *signature.get_outputs(function))
    # Empty tensors are not lowered.
    is_lowered = all(port.slots is not None or 0 in (port.shape or ()) for port in ports)
    if not is_lowered and not any(_check_port(port, "input") for port in ports):
        raise UnsupportedError(
            "a .tflite file is written from the barracuda dialect; add --pass layout-nhwc"
        )


def _check_port(port: signature.Port, direction: str) -> CheckResult:
    if failure := check_tensor_type(port.value, XNNPACK_PROFILE):
        return failure
    if "\0" in port.name:
        return f"the name of a LiteRT input or output cannot contain a NUL character: {port.name!r}"
    if (rank := len(port.shape or ())) > RANK:
        return f"a LiteRT {direction} cannot have a rank above {RANK}, got rank {rank}"
    return None


def validate_element_counts(function: FuncOp) -> None:
    """Reject tensors above the element count limit, before a rewrite allocates their data."""
    violations = (
        Violation(op, CheckFailure(reason))
        for op in function.walk()
        for result in op.results
        if (reason := check_element_count(get_shape(result) or ()))
    )
    LEGALITY.require_no_violations(function, violations, _ERROR_HINT)


def validate_ops(function: FuncOp) -> None:
    """Check the ports and ops. Requires that `prepare-litert` has run on `function`."""
    violations = LEGALITY.find_violations(function, _check_port)
    LEGALITY.require_no_violations(function, violations, _ERROR_HINT)
