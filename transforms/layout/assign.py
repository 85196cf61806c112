"""The assign-layout pass."""

from dataclasses import dataclass, replace
from typing import Literal

from xdsl.context import Context
from xdsl.dialects.builtin import BoolAttr, ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from opt_tool.dialects import signature
from opt_tool.dialects.barracuda.slots import RANK
from opt_tool.dialects.core.attributes import make_string_attr
from opt_tool.dialects.core.permutations import is_identity, make_channels_last_perm
from opt_tool.dialects.core.traits import ReadsShapeOnly, has_trait
from opt_tool.dialects.onnx.axis_rules import ANY_ORDER, AxisRule, make_axis_labels
from opt_tool.dialects.onnx.ops import ConstantOp
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.dialects.signature import Port
from opt_tool.transforms.layout import solver
from opt_tool.transforms.layout.axis_order import (
    LAYOUT_ATTR,
    format_order,
    get_axis_rule,
    has_layout,
)
from opt_tool.transforms.layout.boundary import (
    BoundaryOptions,
    find_channels_last_ports,
    report_permutation,
)
from opt_tool.transforms.layout.candidates import (
    Candidate,
    CandidateGraph,
    CandidateSet,
    LayoutNode,
    estimate_byte_size,
)
from opt_tool.transforms.layout.layouts import needs_two_transposes
from opt_tool.transforms.target_profile import get_profile


@dataclass(frozen=True)
class AssignLayout(BoundaryOptions, ModulePass):
    """Select the memory order of every op's tensors that minimizes the transposed bytes."""

    name = "assign-layout"

    target: Literal["nhwc", "onnx"] = "nhwc"
    """The layout constraints to satisfy: "nhwc" for layers, "onnx" for standard ONNX operators."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        self.validate_port_names(signature.get_functions(op))
        for function in signature.get_functions(op):
            if not signature.is_lowered(function):
                self._assign_layouts(function)

    def _assign_layouts(self, function: FuncOp) -> None:
        facts = ShapeAnalysis(function)
        inputs, outputs = signature.get_inputs(function), signature.get_outputs(function)
        is_channels_last_by_name = find_channels_last_ports(function, facts, self)
        shared_port_names = {port.name for port in inputs} & {port.name for port in outputs}
        graph = CandidateGraph(facts, get_profile(function), for_onnx=self.target == "onnx")

        def add_port(port: Port, is_input: bool) -> LayoutNode:
            is_fixed = (
                is_channels_last_by_name[port.name]
                or port.name in self.keep
                or port.name in shared_port_names
            )
            return _add_port(
                port,
                is_input,
                is_channels_last_by_name[port.name],
                self.io == "any" and not is_fixed,
                graph,
            )

        input_nodes = [add_port(port, True) for port in inputs]
        _add_ops(function.body.block, graph)
        output_nodes = [add_port(port, False) for port in outputs]
        graph.propagate_layouts()
        selected_candidates, is_optimal = _select_candidates(graph.nodes, facts)
        for node, candidate in selected_candidates.items():
            if node.op is not None and node.candidate_set is not None:
                node.op.attributes[LAYOUT_ATTR] = make_string_attr(
                    format_order(candidate.axis_order, node.candidate_set.label_sizes)
                )
        function.attributes[signature.OPTIMAL_LAYOUT_ATTRIBUTE] = BoolAttr.from_bool(is_optimal)
        signature.set_signature(
            function,
            [
                _record_port_order(port, selected_candidates[node], "input")
                for port, node in zip(inputs, input_nodes)
            ],
            [
                _record_port_order(port, selected_candidates[node], "output")
                for port, node in zip(outputs, output_nodes)
            ],
        )


def _add_port(
    port: Port, is_input: bool, is_channels_last: bool, is_reorderable: bool, graph: CandidateGraph
) -> LayoutNode:
    """Add a node with the axis order of `port`, which is fixed unless `is_reorderable`."""
    shape = graph.facts.get_shape(port.value) or ()
    layout_values = [port.value] if has_layout(port.value) else []
    node = LayoutNode(None, [], layout_values) if is_input else LayoutNode(None, layout_values, [])
    labels = tuple(
        map(str, make_channels_last_perm(len(shape)) if is_channels_last else range(len(shape)))
    )
    axes = tuple(zip(make_axis_labels(len(shape)), shape))
    axis_rule = AxisRule(
        (axes,), labels, tuple((label, 1) for label in labels), ANY_ORDER, ANY_ORDER
    )
    candidate_set = CandidateSet(axis_rule, (0,) * len(layout_values), ANY_ORDER, 0, graph.profile)
    node.candidates[candidate_set.default_candidate.layouts] = candidate_set.default_candidate
    if is_reorderable and len(shape) <= RANK:
        node.candidate_set = candidate_set
    graph.add_node(node)
    return node


def _add_ops(block: Block, graph: CandidateGraph) -> None:
    for op in block.ops:
        op.attributes.pop(LAYOUT_ATTR, None)
        for region in op.regions:
            arguments = [argument for argument in region.block.args if has_layout(argument)]
            graph.add_node(LayoutNode(None, [], arguments).fix_onnx_order())
            _add_ops(region.block, graph)
        if has_trait(op, ReadsShapeOnly):  # the layout of the input of `op` is unconstrained
            graph.add_node(
                LayoutNode(
                    op, [], [result for result in op.results if has_layout(result)]
                ).fix_onnx_order()
            )
        elif not isinstance(op, ConstantOp) and (
            op.results or not isinstance(op.parent_op(), FuncOp)
        ):
            graph.add_op(op, get_axis_rule(op, graph.facts))


def _select_candidates(
    nodes: list[LayoutNode], facts: ShapeAnalysis
) -> tuple[dict[LayoutNode, Candidate], bool]:
    id_by_value: dict[SSAValue, int] = {}
    solver_nodes, candidate_lists = [], []
    for node in nodes:
        node_value_ids = [id_by_value.setdefault(value, len(id_by_value)) for value in node.values]
        candidates = list(node.candidates.values())
        costs = [candidate.cost for candidate in candidates]
        candidate_layouts = [candidate.layouts for candidate in candidates]
        solver_nodes.append(
            solver.SolverNode(
                node_value_ids[: node.read_count],
                node_value_ids[node.read_count :],
                costs,
                candidate_layouts,
            )
        )
        candidate_lists.append(candidates)
    byte_sizes = [estimate_byte_size(value, facts) for value in id_by_value]
    candidate_indices, is_optimal = solver.solve_selection(
        solver_nodes, byte_sizes, needs_two_transposes
    )
    return {
        node: candidates[candidate_index]
        for node, candidates, candidate_index in zip(nodes, candidate_lists, candidate_indices)
    }, is_optimal


def _record_port_order(port: Port, candidate: Candidate, port_direction: str) -> Port:
    attributes = {key: value for key, value in port.extra_attributes.items() if key != LAYOUT_ATTR}
    perm = tuple(int(factor.label) for factor in candidate.axis_order)
    if not is_identity(perm):
        attributes[LAYOUT_ATTR] = make_string_attr(" ".join(map(str, perm)))
        report_permutation(port_direction, port.name, perm)
    return replace(port, extra_attributes=attributes)
