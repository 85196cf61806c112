"""The checks on a whole function or network that precede writing a .nn file."""

from collections.abc import Iterator

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from opt_tool.dialects import signature
from opt_tool.dialects.core.diagnostics import UnsupportedError
from opt_tool.dialects.core.locations import describe_op
from opt_tool.dialects.core.tensors import get_tensor_spec
from opt_tool.targets.check_failure import CheckFailure
from opt_tool.targets.nn.empty_tensors import find_unsafe_empty_slices
from opt_tool.targets.nn.legality import (
    LEGALITY,
    check_element_count,
    check_tensor_type,
)
from opt_tool.targets.nn.profile import INT32_MAX
from opt_tool.targets.nn.serialization import MAX_WEIGHT_BYTES, NON_BMP_PATTERN, Network
from opt_tool.targets.violations import Violation


def require_lowered_function(function: FuncOp) -> None:
    """Require a lowered `function`, unless `require_legal_function` rejects one of its ports."""
    ports = (*signature.get_inputs(function), *signature.get_outputs(function))
    has_illegal_port = any(check_tensor_type(port.value) for port in ports)
    if not signature.is_lowered(function) and not has_illegal_port:
        raise UnsupportedError("a .nn file requires the barracuda dialect; add --pass layout-nhwc")


def require_representable_tensors(function: FuncOp) -> None:
    """Reject tensors above the element count limit, before `prepare-nn` allocates their data."""
    LEGALITY.require_no_violations(function, _find_size_violations(function))


def require_legal_function(function: FuncOp, original_function: FuncOp) -> None:
    """Raise one error that lists each illegal port and each illegal node of `function` once.

    `original_function` is `function` before `prepare-nn`. It is searched for empty slices,
    because `prepare-nn` decomposes them.
    """
    violations = [
        *_find_name_violations(function),
        *_find_empty_slice_violations(original_function),
        *LEGALITY.find_violations(function, _check_port),
    ]
    LEGALITY.require_no_violations(function, violations)


def require_serializable_network(network: Network) -> None:
    if network.weight_bytes > MAX_WEIGHT_BYTES:
        raise UnsupportedError(
            f"the weights have {network.weight_bytes:,} bytes, but a .nn file stores less than"
            " 2 GiB; split the model with --pass cut"
        )
    for layer in network.layers:
        for field_name, field_values in (
            ("pad", layer.pad),
            ("stride", layer.stride),
            ("pool", layer.pool),
        ):
            if any(abs(value) > INT32_MAX for value in field_values):
                raise UnsupportedError(
                    f"layer '{layer.name}' has {field_name}={list(field_values)},"
                    f" but a .nn file stores integers of at most {INT32_MAX}"
                )


def _check_port(port: signature.Port, direction: str) -> CheckFailure | None:
    if not (reason := check_tensor_type(port.value)):
        return None
    if direction == "output":
        return CheckFailure(reason, "remove it with --pass cut")
    if port.shape is None and get_tensor_spec(port.value.type):
        return CheckFailure(reason, "set its shape with --input-shape")
    return CheckFailure(reason, "remove it with --pass bind")


def _find_name_violations(function: FuncOp) -> Iterator[Violation]:
    values_by_name: dict[str, SSAValue] = {}
    for direction, ports in (
        ("input", signature.get_inputs(function)),
        ("output", signature.get_outputs(function)),
    ):
        for port in ports:
            if NON_BMP_PATTERN.search(port.name):
                yield Violation(
                    f"{direction} {port.name!a}",
                    CheckFailure("Unity does not support characters above U+FFFF; rename it"),
                )
            if values_by_name.setdefault(port.name, port.value) is not port.value:
                yield Violation(
                    f"{direction} '{port.name}'",
                    CheckFailure("another input or output has this name; rename one"),
                )


def _find_size_violations(function: FuncOp) -> Iterator[Violation]:
    for port in signature.get_inputs(function):
        if reason := check_element_count(port.value):
            yield Violation(f"input '{port.name}'", CheckFailure(reason))
    for op in function.walk():
        for reason in filter(None, map(check_element_count, op.results)):
            yield Violation(op, CheckFailure(reason))


def _find_empty_slice_violations(function: FuncOp) -> Iterator[Violation]:
    for layer, consumer in find_unsafe_empty_slices(function):
        reason = (
            "the slice is empty for small inputs, and Barracuda, which has no empty tensors,"
            f" would pass extra elements to {describe_op(consumer)}"
        )
        yield Violation(layer, CheckFailure(reason).add_shape_hint())
