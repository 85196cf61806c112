"""Diagnostics on the sizes and input types that prevent delegation to the GPU accelerator."""

from collections.abc import Iterable, Iterator

from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue

from opt_tool.dialects.barracuda.layer import Layer
from opt_tool.dialects.core.constants.attribute import get_constant
from opt_tool.dialects.core.diagnostics import Diagnostic
from opt_tool.dialects.core.locations import get_tensor_name
from opt_tool.targets.litert.gpu.delegation import INT64_WORKAROUND
from opt_tool.targets.litert.gpu.dynamic_tensors import find_dynamic_operator
from opt_tool.targets.litert.graph import Subgraph
from opt_tool.transforms.analysis.size_dependence import SizeDependence

_STATIC_SIZE_WORKAROUND = "set the input sizes with --dim or --input-shape"
_MAX_CUT_TENSOR_COUNT = 6


def find_gpu_diagnostics(
    functions: Iterable[FuncOp], subgraphs: list[Subgraph]
) -> Iterator[Diagnostic]:
    """Yield the diagnostics for `functions`, which are encoded as `subgraphs`."""
    if size_warnings := list(filter(None, map(_create_data_dependence_warning, functions))):
        yield from size_warnings
    elif size_warning := _create_dynamic_size_warning(subgraphs):
        yield size_warning
    int64_input_names = {
        f"'{tensor.name}'": None
        for graph in subgraphs
        for tensor in graph.inputs
        if graph.signature_key is not None and tensor.dtype == "int64"
    }
    if int64_input_names:
        yield Diagnostic(
            "note",
            f"the operators that read the int64 inputs {', '.join(int64_input_names)} "
            f"run on the CPU; {INT64_WORKAROUND}",
        )


def _create_dynamic_size_warning(subgraphs: list[Subgraph]) -> Diagnostic | None:
    has_dynamic_input = any(
        None in tensor.shape
        for graph in subgraphs
        for tensor in graph.inputs
        if graph.signature_key is not None
    )
    for graph in subgraphs:
        if operator := find_dynamic_operator(graph):
            message = (
                f"LiteRT allocates the result of {operator.opcode} at run time, "
                "so the GPU accelerator cannot load the model"
            )
            workaround_suffix = f"; {_STATIC_SIZE_WORKAROUND}" if has_dynamic_input else ""
            return Diagnostic(
                "warning", message + workaround_suffix, graph.source_ops.get(operator.outputs[0])
            )
    if has_dynamic_input and any(
        op.opcode == "SHAPE" for graph in subgraphs for op in graph.operators
    ):
        return Diagnostic(
            "warning",
            "the model computes sizes at run time, so the GPU accelerator runs only part of it, "
            f"and may fail to run it; {_STATIC_SIZE_WORKAROUND}",
        )
    return None


def _create_data_dependence_warning(function: FuncOp) -> Diagnostic | None:
    """Return a warning on the first layer whose result size depends on its operands' values."""
    ops = list(function.body.block.ops)
    dynamic_values = SizeDependence(function).data_dependent_shapes
    dynamic_ops = [op for op in ops if not dynamic_values.isdisjoint(op.results)]
    if not dynamic_ops or dynamic_ops[0].regions:  # control flow may only forward input sizes
        return None
    message = (
        "the size of its result depends on the data, so the GPU accelerator cannot load the model"
    )
    if tensor_names := _find_cut_tensor_names(ops, set(dynamic_ops)):
        outputs_option = ",".join(f'"{name}"' for name in tensor_names)
        message += f"; end the model before it with --pass 'cut{{outputs={outputs_option}}}'"
    return Diagnostic("warning", message, dynamic_ops[0])


def _get_computed_operands(op: Operation) -> list[SSAValue]:
    """Return the operands of `op` and its nested ops that a layer in the block of `op` computes."""
    return [
        value
        for nested_op in op.walk()
        for value in nested_op.operands
        if isinstance(value.owner, Layer)
        and value.owner.parent is op.parent
        and get_constant(value) is None
    ]


def _find_cut_tensor_names(ops: list[Operation], dynamic_ops: set[Operation]) -> list[str]:
    """Return the names of the tensors at which to cut `ops` so that `dynamic_ops` are excluded.

    A tensor is replaced with its producer's operands if it is unnamed, or if the tensor count
    exceeds the model's output count by more than `_MAX_CUT_TENSOR_COUNT`.
    """
    dependent_ops, cut_values = set(dynamic_ops), set[SSAValue]()
    for op in ops:
        operands = _get_computed_operands(op)
        if any(value.owner in dependent_ops for value in op.operands):
            dependent_ops.add(op)
        if op in dependent_ops or isinstance(op, ReturnOp):
            cut_values.update(value for value in operands if value.owner not in dependent_ops)
    max_tensor_count = _MAX_CUT_TENSOR_COUNT + len(ops[-1].operands)
    for op in reversed(ops):
        cut_results = cut_values.intersection(op.results)
        has_unnamed_result = not all(map(get_tensor_name, cut_results))
        if cut_results and (has_unnamed_result or len(cut_values) > max_tensor_count):
            cut_values -= cut_results
            cut_values.update(_get_computed_operands(op))
    names = (get_tensor_name(value) for op in ops for value in op.results if value in cut_values)
    return list(dict.fromkeys(names))
