"""NodeProto utilities: names, subgraphs, error locations and topological sorting."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from opt_tool.dialects.core.diagnostics import InputError, OptToolError
from opt_tool.dialects.onnx.ops import OPS
from opt_tool.dialects.onnx.protos import MAX_NESTING_DEPTH, pb


class Node(NamedTuple):
    """A NodeProto with frequently used fields cached: protobuf converts a field on each access."""

    op_type: str
    domain: str
    inputs: list[str]
    outputs: list[str]
    proto: pb.NodeProto

    def __str__(self) -> str:
        name = decode_name(self.proto.name or next(filter(None, self.outputs), ""))
        return f"node '{name}' ({decode_name(self.op_type)})"


def read_nodes(protos: Iterable[pb.NodeProto]) -> list[Node]:
    return [
        Node(proto.op_type, normalize_domain(proto.domain), proto.input[:], proto.output[:], proto)
        for proto in protos
    ]


def normalize_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def decode_name(name: str | bytes) -> str:
    """Return `name` as a string. Protobuf returns bytes for a name that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def make_located_error(error: OptToolError, location: str) -> OptToolError:
    return type(error)(f"{location}: {error.message}")


@contextmanager
def add_error_location(location: str) -> Iterator[None]:
    """Prefix `location` to the message of any OptToolError raised in the context."""
    try:
        yield
    except OptToolError as error:
        raise make_located_error(error, location) from None


@lru_cache(maxsize=1 << 10)
def _can_have_subgraphs(domain: str, op_type: str) -> bool:
    return bool(domain or op_type not in OPS or OPS[op_type].region_names)


def get_subgraphs(node: pb.NodeProto) -> list[pb.GraphProto]:
    if not _can_have_subgraphs(node.domain, node.op_type):
        return []
    return [
        graph
        for attribute in node.attribute
        for graph in ([attribute.g] if attribute.HasField("g") else attribute.graphs)
    ]


def get_initializer_names(graph: pb.GraphProto) -> set[str]:
    return {tensor.name for tensor in graph.initializer} | {
        tensor.values.name for tensor in graph.sparse_initializer
    }


def check_nesting_depth(depth: int) -> None:
    if depth > MAX_NESTING_DEPTH:
        raise InputError(f"the nesting depth of subgraphs exceeds {MAX_NESTING_DEPTH}")


def get_used_names(node: Node, depth: int = 0) -> list[str]:
    """Return the input names of `node`, then the outer names that its subgraphs capture."""
    if not _can_have_subgraphs(node.domain, node.op_type):
        return node.inputs
    check_nesting_depth(depth)
    used_names = list(node.inputs)
    for graph in get_subgraphs(node.proto):
        subgraph_nodes = read_nodes(graph.node)
        local_names = get_initializer_names(graph) | {value_info.name for value_info in graph.input}
        local_names.update(
            name for subgraph_node in subgraph_nodes for name in subgraph_node.outputs
        )
        subgraph_used_names = [
            name
            for subgraph_node in subgraph_nodes
            for name in get_used_names(subgraph_node, depth + 1)
        ]
        subgraph_used_names += (value_info.name for value_info in graph.output)
        used_names += (
            name for name in dict.fromkeys(subgraph_used_names) if name not in local_names
        )
    return used_names


def sort_nodes_topologically(
    nodes: Sequence[Node], is_defined: Callable[[str], bool]
) -> list[Node]:
    """Sort `nodes` topologically and stably.

    `is_defined(name)` returns whether `name` is defined outside `nodes`.
    """
    producer_index_by_name: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in producer_index_by_name or is_defined(name):
                raise InputError(f"{node}: the name '{decode_name(name)}' is defined twice")
            producer_index_by_name[name] = index

    sorted_nodes: list[Node] = []
    is_sorted_by_index: dict[int, bool] = {}  # False while a node is on the stack
    for root_index, node in enumerate(nodes):
        if root_index in is_sorted_by_index:
            continue
        is_sorted_by_index[root_index] = False
        stack = [(root_index, iter(get_used_names(node)))]
        while stack:
            for name in stack[-1][1]:
                producer_index = producer_index_by_name.get(name)
                if producer_index is None or is_sorted_by_index.get(producer_index):
                    continue
                if producer_index in is_sorted_by_index:
                    message = f"the graph has a cycle: '{decode_name(name)}' depends on itself"
                    raise InputError(f"{nodes[producer_index]}: {message}")
                is_sorted_by_index[producer_index] = False
                stack.append((producer_index, iter(get_used_names(nodes[producer_index]))))
                break
            else:
                index = stack.pop()[0]
                is_sorted_by_index[index] = True
                sorted_nodes.append(nodes[index])
    return sorted_nodes
