"""The registry of opset upgrades, by op type."""

from bisect import insort
from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from opt_tool.dialects.onnx.schemas import NEWEST_OPSET
from opt_tool.frontends.onnx.node_builder import NodeBuilder

type UpgradeResults = Sequence[SSAValue] | None
type Upgrade = Callable[[NodeBuilder], UpgradeResults]
"""Either edits the NodeBuilder and returns None, or builds ops and returns the node's results."""

UPGRADES: dict[str, list[tuple[int, Upgrade]]] = {}


def register_upgrade(
    *op_types: str, before_opset: int = NEWEST_OPSET + 1
) -> Callable[[Upgrade], Upgrade]:
    def register_function(function: Upgrade) -> Upgrade:
        for op_type in op_types:
            insort(
                UPGRADES.setdefault(op_type, []),
                (before_opset, function),
                key=lambda upgrade_entry: upgrade_entry[0],
            )
        return function

    return register_function


def upgrade_and_build_node(node: NodeBuilder) -> Sequence[SSAValue]:
    for before_opset, upgrade_function in UPGRADES.get(node.op_type, ()):
        if node.opset < before_opset and (results := upgrade_function(node)) is not None:
            return results
    return node.build_op()
