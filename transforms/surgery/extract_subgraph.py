"""Promotion of intermediate tensors to inputs and outputs of a model."""

from collections.abc import Sequence
from dataclasses import replace

from xdsl.dialects.func import FuncOp
from xdsl.ir import OpResult

from opt_tool.dialects import signature
from opt_tool.dialects.core.diagnostics import InputError, emit_warning
from opt_tool.dialects.core.tensors import get_tensor_spec
from opt_tool.transforms.surgery.tensors import (
    prune_to_outputs,
    require_not_lowered,
    resolve_ports,
    retain_inputs,
)


def preserve_tensors(function: FuncOp, names: Sequence[str]) -> None:
    output_ports = signature.get_outputs(function)
    output_names = {port.name for port in output_ports}
    if missing_names := [name for name in names if name not in output_names]:
        require_not_lowered(function, "preserve")
        added_ports = resolve_ports(function, missing_names)
        signature.set_signature(
            function, signature.get_inputs(function), output_ports + added_ports
        )


def extract_subgraph(
    function: FuncOp, input_names: Sequence[str], output_names: Sequence[str]
) -> None:
    require_not_lowered(function, "cut")
    block, input_ports = function.body.block, signature.get_inputs(function)
    new_input_ports = resolve_ports(function, input_names)
    output_ports = (
        resolve_ports(function, output_names) if output_names else signature.get_outputs(function)
    )
    signature.set_signature(function, input_ports, output_ports)
    names_by_value: dict[object, str] = {}
    for port in new_input_ports:
        if (first_name := names_by_value.setdefault(port.value, port.name)) != port.name:
            raise InputError(f"'{first_name}' and '{port.name}' name the same input tensor")
        if isinstance(port.value, OpResult):
            if get_tensor_spec(port.value.type) is None:
                raise InputError(
                    f"'{port.name}' cannot be an input: it is not known to be a tensor"
                )
            argument = block.insert_arg(port.value.type, len(block.args))
            argument.name_hint = port.value.name_hint
            port.value.replace_all_uses_with(argument)
            input_ports.append(replace(port, value=argument))
    output_ports = signature.get_outputs(function)
    prune_to_outputs(function, output_ports)
    for port in input_ports:
        if port.name in input_names and port.value.first_use is None:
            emit_warning(f"the outputs do not depend on '{port.name}', so it is not an input")
    retain_inputs(
        function, [port for port in input_ports if port.value.first_use is not None], output_ports
    )
