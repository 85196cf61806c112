"""Replacement of inputs with constants, and folding of the ops that become constant."""

from collections.abc import Iterable, Sequence
from io import BytesIO
from pathlib import Path

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.traits import Pure

from opt_tool.dialects import signature
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.diagnostics import (
    InputError,
    UnsupportedError,
    UsageError,
    emit_warning,
    format_unknown_name,
)
from opt_tool.dialects.core.input_files import read_file
from opt_tool.dialects.core.locations import make_location
from opt_tool.dialects.core.tensors import Array, get_byte_size, get_static_shape, get_tensor_spec
from opt_tool.dialects.core.traits import has_trait
from opt_tool.dialects.onnx.interfaces import FOLD_RULES
from opt_tool.dialects.onnx.ops import ConstantOp, OnnxOp
from opt_tool.dialects.onnx.runtime import evaluate_op
from opt_tool.dialects.onnx.types import is_omitted
from opt_tool.dialects.signature import Port
from opt_tool.transforms.canonicalization import folding
from opt_tool.transforms.input_shapes import convert_to_input_dtype, refine_input_shapes
from opt_tool.transforms.rewriting.driver import EVERY_OP, Replacement, Rules
from opt_tool.transforms.rewriting.onnx import OnnxPassRewriter
from opt_tool.transforms.surgery.tensors import require_not_lowered, retain_inputs

_REPLICATING_OPS = ("Expand", "Tile", "ConstantOfShape")


def bind_inputs(module: ModuleOp, bindings: Iterable[str]) -> None:
    function = signature.get_main_function(module)
    require_not_lowered(function, "bind")
    ports_by_name, arrays_by_name = (
        {port.name: port for port in signature.get_inputs(function)},
        dict[str, Array](),
    )
    for binding_text in bindings:
        name, value_text = _parse_binding(binding_text, ports_by_name)
        if name in arrays_by_name:
            raise UsageError(f"bind: input '{name}' is given twice")
        arrays_by_name[name] = _load_bound_array(value_text, ports_by_name[name])
    refine_input_shapes(module, {name: array.shape for name, array in arrays_by_name.items()})
    constant_folder, block = _BoundValueFolder(), function.body.block
    for name, array in arrays_by_name.items():
        constant = ConstantOp.create_from_array(array)
        constant.location = make_location("", name)
        block.insert_op_before(constant, next(iter(block.ops)))
        ports_by_name[name].value.replace_all_uses_with(constant.result)
        constant_folder.bound_values.add(constant.result)
    unbound_ports = [port for name, port in ports_by_name.items() if name not in arrays_by_name]
    retain_inputs(function, unbound_ports, signature.get_outputs(function))
    rules = Rules("onnx")
    rules(EVERY_OP)(constant_folder)
    OnnxPassRewriter(function).run(
        [rules, folding.create_folding_rules(folding.DEFAULT_BUDGET_BYTES)]
    )


def _parse_binding(binding_text: str, input_names: Iterable[str]) -> tuple[str, str]:
    """Split `binding_text` into an input name and a value, either of which may contain `=`."""
    if matching_names := [name for name in input_names if binding_text.startswith(f"{name}=")]:
        name = max(matching_names, key=len)
        return name, binding_text[len(name) + 1 :]
    if "=" not in binding_text:
        raise UsageError(f"bind: expected NAME=FILE.npy or NAME=NUMBER, not '{binding_text}'")
    raise InputError(format_unknown_name("input", binding_text.partition("=")[0], input_names))


def _parse_scalar(value_text: str) -> bool | int | float | None:
    for parse_number in (int, float):
        try:
            return parse_number(value_text)
        except ValueError:
            continue
    return {"true": True, "false": False}.get(value_text)


def _load_bound_array(value_text: str, port: Port) -> Array:
    spec = get_tensor_spec(port.value.type)
    if spec is None:
        raise InputError(f"input '{port.name}' is not a tensor, so it cannot be bound")
    if (scalar := _parse_scalar(value_text)) is not None:
        shape = () if spec.shape is None else get_static_shape(port.value)
        if shape is None:
            raise InputError(
                f"input '{port.name}' has dynamic dimensions; set its shape or bind a .npy file"
            )
        return np.broadcast_to(
            convert_to_input_dtype(np.array(scalar), spec.dtype, port.name), shape
        )
    try:
        array = np.lib.format.read_array(BytesIO(read_file(Path(value_text))), allow_pickle=False)
    except OSError as error:
        raise InputError(f"cannot read '{value_text}': {error.strerror or error}") from None
    except (ValueError, MemoryError) as error:
        raise InputError(f"'{value_text}' is not a valid .npy file: {error}") from None
    converted_array: Array = convert_to_input_dtype(array, spec.dtype, port.name)
    return converted_array


class _BoundValueFolder:
    """Folds each op that depends on a bound input and otherwise only on constants."""

    def __init__(self) -> None:
        self.bound_values: set[SSAValue] = set()
        self._deferred_arrays_by_value: dict[SSAValue, Array | None] = {}
        """Constant values that are not folded, such as dequantized weights. Evaluated lazily."""

    def __call__(self, op: Operation, rewriter: OnnxPassRewriter) -> Replacement:
        if not isinstance(op, OnnxOp) or isinstance(op, ConstantOp) or op.regions:
            return None
        operands = [value for value in op.operands if not is_omitted(value)]
        if not all(
            value in self._deferred_arrays_by_value or get_constant(value) is not None
            for value in operands
        ):
            return None
        results = [result for result in op.results if not is_omitted(result)]
        if not has_trait(op, Pure) or not all(get_tensor_spec(result.type) for result in results):
            return None
        self._deferred_arrays_by_value.update(dict.fromkeys(results))
        if self.bound_values.isdisjoint(operands):
            return None
        self.bound_values.update(results)
        if op.op_type in _REPLICATING_OPS and (
            get_static_shape(results[0]) is None
            or get_byte_size(results[0]) > folding.DEFAULT_BUDGET_BYTES
        ):
            return None
        try:
            result_arrays = self._evaluate_op_and_operands(op, rewriter)
        except UnsupportedError as error:
            emit_warning(f"is not folded: {error.message}", op)
            for result in results:
                del self._deferred_arrays_by_value[result]
            return None
        constants = [
            None if array is None else rewriter.emit_constant(array) for array in result_arrays
        ]
        self.bound_values.update(filter(None, constants))
        return constants

    def _get_array(self, value: SSAValue) -> Array | None:
        return (
            self._deferred_arrays_by_value[value]
            if value in self._deferred_arrays_by_value
            else get_constant(value)
        )

    def _evaluate_op_and_operands(
        self, root_op: OnnxOp, rewriter: OnnxPassRewriter
    ) -> Sequence[Array | None]:
        worklist = [root_op]
        while True:
            op = worklist[-1]
            unevaluated_operands = [
                value
                for value in op.operands
                if value in self._deferred_arrays_by_value and self._get_array(value) is None
            ]
            if unevaluated_operands:
                assert isinstance(unevaluated_operands[0], OpResult) and isinstance(
                    unevaluated_operands[0].op, OnnxOp
                )
                worklist.append(unevaluated_operands[0].op)
                continue
            has_fold_rule = (
                op.op_type in FOLD_RULES
                and self._deferred_arrays_by_value.keys().isdisjoint(op.operands)
            )
            folded_arrays = rewriter.facts.fold_op(op) if has_fold_rule else None
            result_arrays = folded_arrays or evaluate_op(
                op, [self._get_array(value) for value in op.operands]
            )
            worklist.pop()
            if not worklist:
                return result_arrays
            self._deferred_arrays_by_value.update(
                (result, array)
                for result, array in zip(op.results, result_arrays)
                if array is not None
            )
