"""The candidate axis orders of each op.

Layouts propagate from constrained ops through the axis rules, in alternating forward and backward
sweeps. Each sweep adds a bounded number of candidates to an op, so the run time is linear in
the op count.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from opt_tool.dialects.core.dims import estimate_size, multiply_dims
from opt_tool.dialects.core.xdsl_compat import get_operands
from opt_tool.dialects.onnx.axis_rules import ANY_ORDER, Axes, AxisRule, LayoutConstraint
from opt_tool.dialects.onnx.shape_inference import ShapeAnalysis
from opt_tool.transforms.layout.axis_order import (
    Order,
    apply_constraint,
    complete_order,
    get_axis_factors,
    get_label_sizes,
    get_layout,
    get_onnx_order,
    has_layout,
)
from opt_tool.transforms.layout.layouts import ONNX_ORDER, Layout
from opt_tool.transforms.target_profile import TargetProfile

_SWEEP_COUNT = 5
_MAX_CANDIDATES_PER_SWEEP = 6
_MAX_LAYOUTS_PER_VALUE = 24
_LOW_COST_THRESHOLD = 0.1
"""A constraint with at least this cost is used only if it preserves the propagated layout."""


class Candidate(NamedTuple):
    cost: float
    layouts: tuple[Layout, ...]
    axis_order: Order = ()


class CandidateSet:
    """The candidates that one axis rule allows. Ops with equal rules share the set's caches."""

    def __init__(
        self,
        rule: AxisRule,
        tensor_indices: tuple[int, ...],
        constraints: tuple[LayoutConstraint, ...],
        result_bytes: int,
        profile: TargetProfile,
    ):
        self.rule, self.result_bytes, self.profile = rule, result_bytes, profile
        self.constraint_costs = profile.get_constraint_costs(constraints)
        self.constraints = tuple(self.constraint_costs)
        self.axes = [rule.tensors[tensor_index] for tensor_index in tensor_indices]
        self.label_sizes = get_label_sizes(rule)
        label_count = sum(size != 1 for size in self.label_sizes.values())
        self.order_determining_indices = {
            index
            for index, axes in enumerate(self.axes)
            if sum(size != 1 for _, size in axes or ()) == label_count
        }
        """The indices of the tensors with every non-unit label. Each determines the axis order."""
        self.size_sorted_indices = sorted(
            (index for index, axes in enumerate(self.axes) if axes is not None),
            key=lambda index: (
                -estimate_size(multiply_dims(size for _, size in self.axes[index] or ()))
            ),
        )
        self._candidate_cache: dict[tuple[Order, LayoutConstraint], Candidate] = {}
        self._derived_candidate_cache: dict[tuple[Axes, Layout], dict[Order, list[Candidate]]] = {}
        self.default_candidate = self.get_candidate(get_onnx_order(rule), self.constraints[0])

    def get_candidate(self, axis_order: Order, constraint: LayoutConstraint) -> Candidate:
        candidate = self._candidate_cache.get((axis_order, constraint))
        if candidate is None:
            constrained_order = apply_constraint(
                axis_order, self.rule, constraint, self.label_sizes, self.profile.tile_width
            )
            layouts = tuple(
                ONNX_ORDER if axes is None else get_layout(axes, constrained_order)
                for axes in self.axes
            )
            candidate = self._candidate_cache[axis_order, constraint] = Candidate(
                self.constraint_costs[constraint] * self.result_bytes, layouts, constrained_order
            )
        return candidate

    def derive_candidates(
        self, tensor_index: int, layout: Layout, base_orders: Sequence[Order]
    ) -> Iterator[Candidate]:
        """Yield the candidates in which tensor `tensor_index` is closest to `layout`.

        Each of `base_orders` supplies one order for the labels that the tensor does not have.
        """
        axes = self.axes[tensor_index] or ()
        factors = get_axis_factors(axes, layout)
        if factors is None:  # `layout` is converted through ONNX order
            yield self.default_candidate
            return
        candidates_by_base_order = self._derived_candidate_cache.setdefault((axes, layout), {})
        for base_order in base_orders:
            if (candidates := candidates_by_base_order.get(base_order)) is None:
                axis_order = complete_order(factors, base_order)
                candidates = candidates_by_base_order[base_order] = list(
                    self._constrain_order(axis_order, tensor_index, layout)
                )
            yield from candidates

    def _constrain_order(
        self, axis_order: Order, tensor_index: int, layout: Layout
    ) -> Iterator[Candidate]:
        for constraint, cost in self.constraint_costs.items():
            candidate = self.get_candidate(axis_order, constraint)
            is_eligible = (
                cost < _LOW_COST_THRESHOLD
                or constraint.hoisted_label
                or candidate.layouts[tensor_index] == layout
            )
            if is_eligible and max(map(len, candidate.layouts)) <= self.profile.max_layout_factors:
                yield candidate


class LayoutNode:
    """An op, or a function or region boundary.

    `values` lists the node's operands and results that are assigned a layout.
    """

    def __init__(
        self,
        op: Operation | None,
        read_values: Sequence[SSAValue],
        written_values: Sequence[SSAValue],
    ):
        self.op, self.read_count = op, len(read_values)
        self.values = [*read_values, *written_values]
        self.candidate_set: CandidateSet | None = None
        self.candidates: dict[tuple[Layout, ...], Candidate] = {}
        self.visited_candidate_ids: set[int] = set()
        self.visited_layout_counts = [0] * len(self.values)

    def fix_onnx_order(self) -> LayoutNode:
        layouts = (ONNX_ORDER,) * len(self.values)
        self.candidates[layouts] = Candidate(0, layouts)
        return self


def estimate_byte_size(value: SSAValue, facts: ShapeAnalysis) -> int:
    return (
        abs(estimate_size(multiply_dims(facts.require_shape(value))))
        * facts.require_dtype(value).itemsize
    )


class CandidateGraph:
    """The layout nodes of a function.

    `for_onnx` selects the constraints of standard ONNX operators instead of the layer constraints.
    """

    def __init__(self, facts: ShapeAnalysis, profile: TargetProfile, for_onnx: bool):
        self.facts, self.profile, self.for_onnx = facts, profile, for_onnx
        self.nodes: list[LayoutNode] = []
        self._candidate_set_cache: dict[tuple[AxisRule, tuple[int, ...], int], CandidateSet] = {}
        self._layouts_by_value: dict[SSAValue, list[Layout]] = {}

    def add_op(self, op: Operation, rule: AxisRule | None) -> None:
        operands_and_results, operand_count = (
            (*get_operands(op), *op.results),
            len(get_operands(op)),
        )
        tensor_indices = tuple(
            tensor_index
            for tensor_index, value in enumerate(operands_and_results)
            if has_layout(value)
        )
        if not tensor_indices:
            return
        read_values = [
            operands_and_results[index] for index in tensor_indices if index < operand_count
        ]
        written_values = [
            operands_and_results[index] for index in tensor_indices if index >= operand_count
        ]
        node = LayoutNode(op, read_values, written_values)
        if rule is None or not written_values:
            self.add_node(node.fix_onnx_order())
            return
        result_bytes = estimate_byte_size(written_values[0], self.facts)
        cache_key = (rule, tensor_indices, result_bytes)
        node.candidate_set = self._candidate_set_cache.get(cache_key)
        if node.candidate_set is None:
            constraints = rule.onnx_constraints if self.for_onnx else rule.constraints
            node.candidate_set = self._candidate_set_cache[cache_key] = CandidateSet(
                rule, tensor_indices, constraints, result_bytes, self.profile
            )
        self.add_node(node)

    def add_node(self, node: LayoutNode) -> None:
        self.nodes.append(node)
        for value in node.values:
            self._layouts_by_value.setdefault(value, [])
        for candidate in node.candidates.values():
            self._record_layouts(node, candidate)

    def propagate_layouts(self) -> None:
        unfixed_nodes = [
            (node, node.candidate_set) for node in self.nodes if node.candidate_set is not None
        ]
        for sweep_index in range(_SWEEP_COUNT):
            has_changed = False
            for node, candidate_set in (
                reversed(unfixed_nodes) if sweep_index % 2 else unfixed_nodes
            ):
                candidate_count = len(node.candidates)
                self._visit_node(node, candidate_set, candidate_count + _MAX_CANDIDATES_PER_SWEEP)
                # With `for_onnx`, the original order must be a candidate, so that the total cost
                # cannot increase.
                if not sweep_index and (
                    not node.candidates or self.for_onnx or candidate_set.constraints != ANY_ORDER
                ):
                    self._add_candidate(node, candidate_set.default_candidate)
                has_changed = has_changed or len(node.candidates) > candidate_count
            if not has_changed:
                break

    def _visit_node(
        self, node: LayoutNode, candidate_set: CandidateSet, max_candidate_count: int
    ) -> None:
        for tensor_index in candidate_set.size_sorted_indices:
            layouts = self._layouts_by_value[node.values[tensor_index]]
            while (
                node.visited_layout_counts[tensor_index] < len(layouts)
                and len(node.candidates) < max_candidate_count
            ):
                layout = layouts[node.visited_layout_counts[tensor_index]]
                node.visited_layout_counts[tensor_index] += 1
                base_orders = [candidate_set.default_candidate.axis_order]
                if node.candidates and tensor_index not in candidate_set.order_determining_indices:
                    base_orders = [candidate.axis_order for candidate in node.candidates.values()]
                for candidate in candidate_set.derive_candidates(tensor_index, layout, base_orders):
                    if len(node.candidates) >= max_candidate_count + _MAX_CANDIDATES_PER_SWEEP:
                        break
                    self._add_candidate(node, candidate)

    def _add_candidate(self, node: LayoutNode, candidate: Candidate) -> None:
        # Compare by identity first: hashing layouts takes quadratic time for a many-input Concat.
        if id(candidate) in node.visited_candidate_ids:
            return
        node.visited_candidate_ids.add(id(candidate))
        existing_candidate = node.candidates.get(candidate.layouts)
        if existing_candidate is None:
            self._record_layouts(node, candidate)
        if existing_candidate is None or candidate.cost < existing_candidate.cost:
            node.candidates[candidate.layouts] = candidate

    def _record_layouts(self, node: LayoutNode, candidate: Candidate) -> None:
        for value, layout in zip(node.values, candidate.layouts):
            layouts = self._layouts_by_value[value]
            if layout not in layouts and len(layouts) < _MAX_LAYOUTS_PER_VALUE:
                layouts.append(layout)
