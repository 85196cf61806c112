"""The error allowed in each output, derived from the ops that compute it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue

from opt_tool.dialects import signature
from opt_tool.dialects.core.tensors import get_tensor_spec, is_float
from opt_tool.dialects.core.traits import DataMovement, HasWeights, ReadsShapeOnly, has_trait
from opt_tool.dialects.core.weights import permits_input_quantization
from opt_tool.dialects.onnx.ops import CustomOp, OnnxOp

FLOAT32_RELATIVE_ERROR = 1e-3
_RELATIVE_ERRORS_BY_DTYPE = {
    "float64": 1e-9,
    "complex128": 1e-9,
    "float32": FLOAT32_RELATIVE_ERROR,
    "complex64": FLOAT32_RELATIVE_ERROR,
    "float16": 2e-2,
}
_NARROW_FLOAT_RELATIVE_ERROR = 5e-2  # bfloat16 and float8
# Sigmoid is computed as 0.5 plus a signed term, so its resolution near 0 is 2**-24.
_SIGMOID_ABSOLUTE_ERROR = 2**-21

QUANTIZED_OPERAND_INDICES = {
    "onnx.QuantizeLinear": 0,
    "onnx.DynamicQuantizeLinear": 0,
    "onnx.QLinearConv": 6,
    "onnx.QLinearMatMul": 6,
    "barracuda.quantize": 0,
    "barracuda.dynamic_quantize": 0,
}
"""For each op that quantizes, the index of a float operand that scales the value to be rounded."""


def _normalize_op_name(op: Operation) -> str:
    """Return the lowercase name of `op` without dialect or underscores, such as `depthtospace`."""
    return op.name.partition(".")[2].replace("_", "").lower()


_COPY_OPS = frozenset(("pad", "where", "maxpool", "constantofshape"))
"""Ops without the `DataMovement` trait that also only select or copy values."""
_CONVERSION_OPS = frozenset(("cast", "castlike", "dequantize", "dequantizelinear"))


def _is_copy_op(op: Operation) -> bool:
    return has_trait(op, DataMovement) or _normalize_op_name(op) in _COPY_OPS


class Tolerance(NamedTuple):
    relative_error: float = 0.0
    """A fraction of the output's largest magnitude."""
    absolute_error: float = 0.0
    is_quantized: bool = False
    """Whether the output depends on a quantized activation, and therefore on rounding ties."""
    is_explicit: bool = False
    """Whether the user specified `relative_error`, which is then the only bound on any channel."""


type Tolerances = dict[str, Tolerance]
"""Maps each output name to its tolerance."""


def derive_tolerances(module: ModuleOp) -> Tolerances:
    """Derive each output tolerance of `module` from the least precise op that it depends on."""
    function = signature.get_main_function(module)
    dependents_by_value = _get_dataflow_edges(function)
    input_dependent_values = _find_reachable_values(dependents_by_value, function.body.block.args)
    tolerances_by_value: dict[SSAValue, Tolerance] = {
        result: _get_op_tolerance(op, result, input_dependent_values)
        for op in function.walk()
        for result in op.results
    }
    worklist = list(reversed(tolerances_by_value))
    while worklist:
        value = worklist.pop()
        for dependent_value in dependents_by_value[value]:
            current_tolerance = tolerances_by_value.get(dependent_value, Tolerance())
            if (
                merged_tolerance := _propagate_tolerance(
                    tolerances_by_value[value],
                    current_tolerance,
                    dependent_value,
                    input_dependent_values,
                )
            ) != current_tolerance:
                tolerances_by_value[dependent_value] = merged_tolerance
                worklist.append(dependent_value)
    tolerances_by_output = {}
    for port in signature.get_outputs(function):
        tolerance = tolerances_by_value.get(port.value, Tolerance())
        min_relative_error = min(
            _get_rounding_error(port.value) or FLOAT32_RELATIVE_ERROR, FLOAT32_RELATIVE_ERROR
        )
        tolerances_by_output[port.name] = tolerance._replace(
            relative_error=max(tolerance.relative_error, min_relative_error)
        )
    return tolerances_by_output


def find_input_dependent_values(function: FuncOp) -> set[SSAValue]:
    """Return the values of `function` that depend on the elements of an input."""
    return find_data_dependent_values(function, function.body.block.args)


def find_data_dependent_values(function: FuncOp, values: Iterable[SSAValue]) -> set[SSAValue]:
    """Return `values` and the values of `function` that depend on their elements."""
    return _find_reachable_values(_get_dataflow_edges(function), values)


type _DataflowEdges = defaultdict[SSAValue, list[SSAValue]]


def _find_reachable_values(
    dependents_by_value: _DataflowEdges, root_values: Iterable[SSAValue]
) -> set[SSAValue]:
    worklist = list(root_values)
    visited_values = set(worklist)
    while worklist:
        unvisited_values = set(dependents_by_value[worklist.pop()]) - visited_values
        visited_values |= unvisited_values
        worklist += unvisited_values
    return visited_values


def _get_dataflow_edges(function: FuncOp) -> _DataflowEdges:
    """Map each value of `function` to the values computed directly from its elements."""
    dependents_by_value: _DataflowEdges = defaultdict(list)
    for op in function.body.walk():
        for region in op.regions:
            for source_value, dependent_value in _get_region_edges(op, region.block):
                dependents_by_value[source_value].append(dependent_value)
        if not op.regions and not has_trait(op, ReadsShapeOnly):
            for operand in op.operands[: 1 if op.name == "onnx.CastLike" else None]:
                dependents_by_value[operand] += op.results
    return dependents_by_value


def _get_region_edges(op: Operation, body: Block) -> Iterator[tuple[SSAValue, SSAValue]]:
    yielded_values = body.last_op.operands[:] if body.last_op else ()
    yield from zip(op.operands, body.args)
    conditions = tuple(op.operands[:1]) if op.name == "onnx.If" else ()
    if op.name == "onnx.Loop":
        yield from zip(yielded_values, body.args[1:])
        yield from zip(op.operands[2:], op.results)  # if the trip count is 0
        conditions, yielded_values = (*op.operands[:2], *yielded_values[:1]), yielded_values[1:]
    elif isinstance(op, OnnxOp) and op.op_type == "Scan":
        yield from zip(yielded_values, body.args[: -op.get_attribute("num_scan_inputs")])
    yield from zip(yielded_values, op.results)
    yield from ((condition, result) for condition in conditions for result in op.results)


def _get_rounding_error(value: SSAValue) -> float | None:
    """Return the relative error of the type of `value`: 0 if integer, None if unknown."""
    spec = get_tensor_spec(value.type)
    if spec is None:
        return None
    return _RELATIVE_ERRORS_BY_DTYPE.get(
        spec.dtype.name, _NARROW_FLOAT_RELATIVE_ERROR * is_float(spec.dtype)
    )


def _is_quantizing_contrib_op(op: Operation) -> bool:
    name_prefixes = ("QLinear", "QGemm", "QuantizeLinear", "DynamicQuantize", "MatMulNBits")
    return isinstance(op, CustomOp) and op.function_name.startswith(name_prefixes)


def may_quantize_input(op: Operation) -> bool:
    """Whether a runtime may round the first operand of `op` to 8 bits."""
    return "quantize_input" in op.properties or (
        has_trait(op, HasWeights) and permits_input_quantization(op.operands[1])
    )


def _get_op_tolerance(
    op: Operation, result: SSAValue, input_dependent_values: set[SSAValue]
) -> Tolerance:
    """Return the error that `op` adds to `result`, beyond the error of its operands."""
    op_name, is_input_dependent = _normalize_op_name(op), result in input_dependent_values
    if op.name in QUANTIZED_OPERAND_INDICES or _is_quantizing_contrib_op(op):
        return Tolerance(is_quantized=is_input_dependent)
    if may_quantize_input(op):
        return Tolerance(_get_rounding_error(result) or 0.0, is_quantized=is_input_dependent)
    is_constant_conversion = op_name in _CONVERSION_OPS and not is_input_dependent
    if is_constant_conversion or _is_copy_op(op) or op.regions or not op.operands:
        return Tolerance()
    return Tolerance(
        _get_rounding_error(result) or 0.0, _SIGMOID_ABSOLUTE_ERROR * (op_name == "sigmoid")
    )


def _propagate_tolerance(
    operand_tolerance: Tolerance,
    result_tolerance: Tolerance,
    value: SSAValue,
    input_dependent_values: set[SSAValue],
) -> Tolerance:
    """Merge `operand_tolerance` into `result_tolerance`, the current tolerance of `value`."""
    is_quantized = operand_tolerance.is_quantized or result_tolerance.is_quantized
    if _get_rounding_error(value) == 0:  # integers and booleans have no rounding error
        return result_tolerance._replace(is_quantized=is_quantized)
    absolute_error = (
        operand_tolerance.absolute_error
        if operand_tolerance.absolute_error and not _is_rescaled(value, input_dependent_values)
        else 0.0
    )
    return Tolerance(
        max(operand_tolerance.relative_error, result_tolerance.relative_error),
        max(absolute_error, result_tolerance.absolute_error),
        is_quantized,
    )


def _is_rescaled(value: SSAValue, input_dependent_values: set[SSAValue]) -> bool:
    """Whether `value` results from arithmetic with a constant, which scales absolute errors."""
    op = value.owner
    if not isinstance(op, Operation) or op.regions or _is_copy_op(op):
        return False
    return any(
        operand not in input_dependent_values and _get_rounding_error(operand)
        for operand in op.operands
    )
