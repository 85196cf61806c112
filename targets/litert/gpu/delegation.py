"""Predicting which operators of a model the GPU accelerator runs."""

from collections import Counter
from typing import NamedTuple

from xdsl.ir import Operation

from opt_tool.targets.litert.gpu.dynamic_tensors import find_dynamic_operator
from opt_tool.targets.litert.gpu.support import get_rejection_reason
from opt_tool.targets.litert.graph import Operator, Subgraph, Tensor

INT64_WORKAROUND = "export the model with int32 inputs and outputs to avoid that"
OUTSIDE_PARTITION_REASON = "it is outside the largest supported partition"


class CpuOperator(NamedTuple):
    opcode: str
    reason: str
    source_op: Operation | None

    def __str__(self) -> str:
        return f"{self.opcode} is not delegated to the GPU: {self.reason}"


class Delegation(NamedTuple):
    operator_count: int
    cpu_operators: list[CpuOperator]


def predict_delegation(subgraphs: list[Subgraph]) -> Delegation:
    """Partition each of `subgraphs` separately. If any has a dynamic tensor, none is delegated."""
    dynamic_operator = next(filter(None, map(find_dynamic_operator, subgraphs)), None)
    load_failure_reason = dynamic_operator and (
        "the accelerator cannot load the model, "
        f"because the result of {dynamic_operator.opcode} is allocated at run time"
    )
    cpu_operators = [
        CpuOperator(operator.opcode, reason, graph.source_ops.get(operator.outputs[0]))
        for graph in subgraphs
        for operator, operator_reason in zip(graph.operators, _get_fallback_reasons(graph))
        if (reason := load_failure_reason or operator_reason)
    ]
    return Delegation(sum(len(graph.operators) for graph in subgraphs), cpu_operators)


def schedule_cpu_operators(graph: Subgraph) -> None:
    """Move the rejected operators that depend on no supported operator to the start of `graph`.

    They then form the first partition, and do not split the supported operators' partition.
    """
    cpu_tensors = set(graph.inputs)
    leading_operators, remaining_operators = list[Operator](), list[Operator]()
    for operator in graph.operators:
        inputs = [tensor for tensor in operator.inputs if tensor]
        has_cpu_inputs = all(tensor.data is not None or tensor in cpu_tensors for tensor in inputs)
        if has_cpu_inputs and get_rejection_reason(operator, inputs):
            cpu_tensors.update(operator.outputs)
            leading_operators.append(operator)
        else:
            remaining_operators.append(operator)
    graph.operators = leading_operators + remaining_operators


def _get_fallback_reasons(graph: Subgraph) -> list[str | None]:
    """For each operator of `graph`, return why it runs on the CPU, or None."""
    float16_weights_by_result: dict[Tensor, Tensor] = {}
    ports = () if graph.signature_key is None else (*graph.inputs, *graph.outputs)
    int64_ports = {tensor for tensor in ports if tensor.dtype == "int64"}
    reasons: list[str | None] = []
    for operator in graph.operators:
        inputs = [
            float16_weights_by_result.get(tensor, tensor) for tensor in operator.inputs if tensor
        ]
        if (
            operator.opcode == "DEQUANTIZE"
            and inputs[0].data is not None
            and inputs[0].dtype == "f2"
        ):
            float16_weights_by_result[operator.outputs[0]] = inputs[0]
            reasons.append(
                "float16 weights are converted on the CPU if any other operator runs there"
            )
        elif port := next((x for x in (*inputs, *operator.outputs) if x in int64_ports), None):
            reasons.append(f"the element type of '{port.name}' is int64; {INT64_WORKAROUND}")
        else:
            reasons.append(get_rejection_reason(operator, inputs))
    if sum(map(bool, reasons)) == len(float16_weights_by_result):
        return [None] * len(reasons)
    partition_indices = _assign_partitions(graph.operators, [reason is None for reason in reasons])
    partition_sizes = Counter(i for i, reason in zip(partition_indices, reasons) if reason is None)
    delegated_partition_index = max(
        sorted(partition_sizes), key=partition_sizes.__getitem__, default=None
    )
    return [
        reason
        or (None if partition_index == delegated_partition_index else OUTSIDE_PARTITION_REASON)
        for partition_index, reason in zip(partition_indices, reasons)
    ]


def _assign_partitions(operators: list[Operator], is_supported: list[bool]) -> list[int]:
    """Return the lowest valid partition index of each of `operators`.

    Partitions alternate between the GPU and the CPU, starting with the device of `operators[0]`.
    """
    partition_indices_by_tensor: dict[Tensor | None, int] = {}
    partition_indices = []
    for operator, is_operator_supported in zip(operators, is_supported):
        partition_index = max(
            (partition_indices_by_tensor.get(x, 0) for x in operator.inputs), default=0
        )
        partition_index += (partition_index + (is_operator_supported != is_supported[0])) % 2
        partition_indices_by_tensor.update(dict.fromkeys(operator.outputs, partition_index))
        partition_indices.append(partition_index)
    return partition_indices
