"""The model's local functions, and the limits on function inlining."""

from collections.abc import Iterable

from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.onnx.protos import pb
from opt_tool.frontends.onnx.nodes import decode_name, get_subgraphs, normalize_domain

MAX_INLINING_DEPTH = 64
MAX_INLINED_NODE_COUNT = 1_000_000


class FunctionTable:
    def __init__(self, model: pb.ModelProto):
        self._function_by_key = {
            (normalize_domain(function.domain), function.name, function.overload): function
            for function in model.functions
        }
        self._node_count_by_function_id: dict[int, int | None] = {}
        self._inlined_node_count = 0
        if self._function_by_key:
            self._check_limits(self._count_inlined_nodes(model.graph.node, 0))

    def __bool__(self) -> bool:
        return bool(self._function_by_key)

    def get_callee(self, node: pb.NodeProto) -> pb.FunctionProto | None:
        return self._function_by_key.get(
            (normalize_domain(node.domain), node.op_type, node.overload)
        )

    def record_inlining(self, node_count: int, depth: int) -> None:
        """Add `node_count` to the inlined node count, and check the limits.

        The limits are `MAX_INLINED_NODE_COUNT` and, for `depth`, `MAX_INLINING_DEPTH`. The count in
        `__init__` is not sufficient, because it omits graphs passed as attributes.
        """
        self._inlined_node_count += node_count
        self._check_limits(self._inlined_node_count, depth)

    def _check_limits(self, node_count: int, depth: int = 0) -> None:
        if depth > MAX_INLINING_DEPTH:
            raise InputError(
                f"the nesting depth of functions and subgraphs exceeds {MAX_INLINING_DEPTH}"
            )
        if node_count > MAX_INLINED_NODE_COUNT:
            raise InputError(
                f"function inlining produces more than {MAX_INLINED_NODE_COUNT:,} nodes"
            )

    def _count_inlined_nodes(self, nodes: Iterable[pb.NodeProto], depth: int) -> int:
        self._check_limits(0, depth)
        node_count = 0
        for node in nodes:
            node_count += sum(
                self._count_inlined_nodes(graph.node, depth + 1) for graph in get_subgraphs(node)
            )
            if (function := self.get_callee(node)) is not None:
                node_count += self._count_function_nodes(function, depth + 1)
        return node_count

    def _count_function_nodes(self, function: pb.FunctionProto, depth: int) -> int:
        if id(function) not in self._node_count_by_function_id:
            self._node_count_by_function_id[id(function)] = None  # in progress
            inlined_count = self._count_inlined_nodes(function.node, depth)
            self._node_count_by_function_id[id(function)] = len(function.node) + inlined_count
        node_count = self._node_count_by_function_id[id(function)]
        if node_count is None:
            raise InputError(f"the function '{decode_name(function.name)}' is recursive")
        return node_count
