"""Ordering the operators of a subgraph."""

from collections.abc import Iterable

from opt_tool.targets.litert.graph import Operator, Subgraph, Tensor


def schedule_shape_operators(graph: Subgraph) -> None:
    """Remove unused operators, and move the arithmetic on input shapes to the start.

    The delegated operators are then contiguous, with no shape operator between them.
    """
    graph_inputs, shape_tensors = set(graph.inputs), set[Tensor]()
    shape_operators, other_operators = list[Operator](), list[Operator]()
    for op in find_live_operators(graph, graph.outputs):
        computed_inputs = {tensor for tensor in op.inputs if tensor and tensor.data is None}
        allowed_inputs = graph_inputs if op.opcode == "SHAPE" else shape_tensors
        has_static_outputs = all(None not in tensor.shape for tensor in op.outputs)
        if computed_inputs and computed_inputs <= allowed_inputs and has_static_outputs:
            shape_tensors.update(op.outputs)
            shape_operators.append(op)
        else:
            other_operators.append(op)
    graph.operators = shape_operators + other_operators


def find_live_operators(graph: Subgraph, outputs: Iterable[Tensor]) -> list[Operator]:
    live_tensors: set[Tensor | None] = set(outputs)
    live_operators = []
    for op in reversed(graph.operators):
        if not live_tensors.isdisjoint(op.outputs):
            live_tensors.update(op.inputs)
            live_operators.append(op)
    return live_operators[::-1]
