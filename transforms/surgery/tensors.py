"""Resolution of tensor names, and editing of a function's signature."""

from collections.abc import Iterable, Sequence

from xdsl.dialects.func import FuncOp
from xdsl.ir import OpResult

from opt_tool.dialects import signature
from opt_tool.dialects.core.diagnostics import InputError, format_unknown_name
from opt_tool.dialects.core.locations import get_result_names
from opt_tool.dialects.core.xdsl_compat import get_value_name
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.dialects.onnx.types import is_omitted
from opt_tool.dialects.signature import Port
from opt_tool.transforms.rewriting.driver import remove_dead_code


def require_not_lowered(function: FuncOp, pass_name: str) -> None:
    if signature.is_lowered(function):
        raise InputError(f"the model is already lowered; run '{pass_name}' before lowering")


def _get_values_by_name(function: FuncOp) -> dict[str, OpResult]:
    """Map tensor names to results. A result without an ONNX name uses its SSA name."""
    results_by_name_hint, results_by_onnx_name = dict[str, OpResult](), dict[str, OpResult]()
    for op in function.body.block.ops:
        for result, name in zip(op.results, get_result_names(op)):
            if not is_omitted(result):
                (results_by_onnx_name if name else results_by_name_hint)[
                    name or get_value_name(result)
                ] = result
    results_by_name_hint.pop("", None)
    return results_by_name_hint | results_by_onnx_name


def get_tensor_names(function: FuncOp) -> list[str]:
    """Return the names that `resolve_ports` accepts: inputs, results in op order, outputs."""
    input_names = [port.name for port in signature.get_inputs(function)]
    output_names = [port.name for port in signature.get_outputs(function)]
    indices_by_op = {op: index for index, op in enumerate(function.body.block.ops)}
    values_by_name = _get_values_by_name(function)
    result_names = sorted(
        values_by_name.keys() - output_names,
        key=lambda name: (indices_by_op[values_by_name[name].op], values_by_name[name].index),
    )
    return list(dict.fromkeys([*input_names, *result_names, *output_names]))


def resolve_ports(function: FuncOp, names: Iterable[str]) -> list[Port]:
    """Return one port per distinct name in `names`, with its inferred type and dimension names."""
    facts, input_ports = ShapeAnalysis(function), signature.get_inputs(function)
    ports_by_name = {port.name: port for port in (*input_ports, *signature.get_outputs(function))}
    names_by_symbol = {
        facts.require_shape(port.value)[axis]: name
        for port in input_ports
        for axis, name in port.dynamic_dim_names.items()
    }
    values_by_name, resolved_ports = _get_values_by_name(function), []
    for name in dict.fromkeys(names):
        if name in ports_by_name:
            resolved_ports.append(ports_by_name[name])
        elif name in values_by_name:
            axis_size_pairs = enumerate(facts.get_shape(values_by_name[name]) or ())
            dim_names = {
                axis: names_by_symbol[size]
                for axis, size in axis_size_pairs
                if size in names_by_symbol
            }
            resolved_ports.append(Port(name, values_by_name[name], dim_names))
        else:
            nested_ops = (op for op in function.body.walk() if name in get_result_names(op))
            if name and (op := next(nested_ops, None)):
                raise InputError(f"tensor '{name}' exists only inside a branch or loop", op)
            raise InputError(format_unknown_name("tensor", name, [*ports_by_name, *values_by_name]))
    return resolved_ports


def retain_inputs(
    function: FuncOp, input_ports: Sequence[Port], output_ports: Sequence[Port]
) -> None:
    """Erase the arguments not in `input_ports`, which must be in argument order."""
    block, retained_values = function.body.block, {port.value for port in input_ports}
    for argument in reversed(block.args):
        if argument not in retained_values:
            block.erase_arg(argument)
    signature.set_signature(function, input_ports, output_ports)


def prune_to_outputs(function: FuncOp, output_ports: Sequence[Port]) -> None:
    """Make `function` return `output_ports`, and remove the ops that become dead."""
    signature.get_terminator(function).set_operands([port.value for port in output_ports])
    remove_dead_code(function.body.block)
