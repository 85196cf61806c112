"""The state for lowering one op: its axis order, its slot assignment, its operands and results."""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from itertools import combinations, groupby
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from opt_tool.dialects.barracuda import LAYERS
from opt_tool.dialects.barracuda.slots import DEFAULT_SLOTS, RANK, Slots
from opt_tool.dialects.core.attributes import decode_attribute
from opt_tool.dialects.core.diagnostics import InputError
from opt_tool.dialects.core.dims import Shape, estimate_size, multiply_dims
from opt_tool.dialects.core.weights import is_weight
from opt_tool.dialects.onnx.axis_rules import Axes, AxisRule, Label, LayoutConstraint
from opt_tool.dialects.onnx.interfaces import RuleRegistry
from opt_tool.dialects.onnx.ops import OnnxOp
from opt_tool.transforms.layout.axis_order import (
    LAYOUT_ATTR,
    AxisFactor,
    Order,
    apply_constraint,
    get_label_sizes,
    get_layout,
    get_onnx_order,
    parse_order,
)
from opt_tool.transforms.layout.layouts import Layout
from opt_tool.transforms.lowering.builder import make_slotted_type
from opt_tool.transforms.lowering.conversions import LoweredValue, convert_layout, emit_reshape
from opt_tool.transforms.lowering.slot_assignment import (
    SlotAllocator,
    SlotAssignment,
    get_layout_and_shape,
)
from opt_tool.transforms.lowering.value_map import ValueMap
from opt_tool.transforms.target_profile import TargetProfile

register_lowering: RuleRegistry[Callable[[LoweringContext], None]] = RuleRegistry()
"""The lowering function of each operator that has an axis rule."""


_MAX_COMPARED_OPERANDS = 4
"""The maximum number of operands that are searched for reusable slots."""


class _OrderPlan(NamedTuple):
    assigned_order: Order
    axis_order: Order
    """The supported order with the fewest inversions relative to `assigned_order`."""
    constraint: LayoutConstraint
    uses_assigned_order: bool


@lru_cache(maxsize=1 << 12)
def _plan_order(
    rule: AxisRule, order_text: str | None, weight_indices: tuple[int, ...], profile: TargetProfile
) -> _OrderPlan:
    label_sizes = get_label_sizes(rule)
    assigned_order = get_onnx_order(rule) if order_text is None else parse_order(order_text, rule)
    assigned_order = apply_constraint(
        assigned_order, rule, LayoutConstraint(), label_sizes, profile.tile_width
    )
    constraint_costs = profile.get_constraint_costs(rule.constraints)
    non_weight_axes = {
        axes
        for tensor_index, axes in enumerate(rule.tensors)
        if axes is not None and tensor_index not in weight_indices
    }

    def get_order_distance(constraint: LayoutConstraint) -> tuple[int, float]:
        constrained_order = apply_constraint(
            assigned_order, rule, constraint, label_sizes, profile.tile_width
        )
        if all(
            get_layout(axes, constrained_order) == get_layout(axes, assigned_order)
            for axes in non_weight_axes
        ):
            return 0, constraint_costs[constraint]
        factor_indices = [
            assigned_order.index(factor) for factor in constrained_order if factor in assigned_order
        ]
        inversion_count = sum(
            first_index > second_index
            for first_index, second_index in combinations(factor_indices, 2)
        )
        return 1 + inversion_count, constraint_costs[constraint]

    constraint = min(constraint_costs, key=get_order_distance)
    return _OrderPlan(
        assigned_order,
        apply_constraint(assigned_order, rule, constraint, label_sizes, profile.tile_width),
        constraint,
        get_order_distance(constraint)[0] == 0,
    )


class LoweringContext:
    """The state for lowering `op`.

    If no layer supports the assigned order of `op`, its operands and results are transposed.
    """

    def __init__(self, op: OnnxOp, rule: AxisRule, value_map: ValueMap):
        self.op, self.rule, self.value_map = op, rule, value_map
        self.facts, self.builder = value_map.facts, value_map.builder
        self.weight_indices = tuple(
            operand_index for operand_index, operand in enumerate(op.operands) if is_weight(operand)
        )
        layout_attribute = op.attributes.get(LAYOUT_ATTR)
        try:
            self.order_plan = _plan_order(
                rule,
                None if layout_attribute is None else str(decode_attribute(layout_attribute)),
                self.weight_indices,
                self.builder.profile,
            )
        except ValueError as error:
            raise InputError(f"invalid {LAYOUT_ATTR}: {error}", op) from None
        self.axis_order, self.constraint = self.order_plan.axis_order, self.order_plan.constraint

    def get_factors(self, *labels: Label) -> list[AxisFactor]:
        return [factor for factor in self.axis_order if factor.label in labels]

    def get_axes(self, tensor_index: int) -> Axes:
        """Return the axes of tensor `tensor_index` in the rule (operands, then results)."""
        axes = self.rule.tensors[tensor_index]
        assert axes is not None
        return axes

    def get_result_axes(self, result_index: int = 0) -> Axes:
        return self.get_axes(len(self.op.operands) + result_index)

    # Slot assignment

    def create_allocator(self, required_labels: Collection[Label] = ()) -> SlotAllocator:
        return SlotAllocator(self.rule, self.builder.profile.max_rank, required_labels)

    def assign_slots(
        self,
        required_labels: Collection[Label] = (),
        excluded_labels: Collection[Label] = (),
        reserved_slot_count: int = 0,
    ) -> SlotAssignment:
        """Assign slots to `axis_order`, reusing the slots of the largest operand if possible.

        `excluded_labels` are omitted: the caller assigns them to the last `reserved_slot_count`
        slots.
        """
        allocator = self.create_allocator(required_labels)
        factors = [factor for factor in self.axis_order if factor.label not in excluded_labels]
        for operand_index in self._find_largest_operand_indices():
            axes = self.get_axes(operand_index)
            lowered_value = self.value_map.find_value_in_layout(
                self.op.operands[operand_index], get_layout(axes, self.axis_order)
            )
            if lowered_value is not None and (
                reserved_slot_count or not any(label in excluded_labels for label, _ in axes)
            ):
                assignment = allocator.match_shape(
                    factors, axes, lowered_value.shape[: RANK - reserved_slot_count]
                )
                if assignment is not None:
                    return assignment
        return allocator.allocate_slots(factors, reserved_slot_count)

    def _find_largest_operand_indices(self) -> list[int]:
        element_count_by_index = {
            operand_index: estimate_size(multiply_dims(size for _, size in axes))
            for operand_index, axes in enumerate(
                self.rule.tensors[: min(len(self.op.operands), _MAX_COMPARED_OPERANDS)]
            )
            if axes is not None and operand_index not in self.weight_indices
        }
        max_element_count = max(element_count_by_index.values(), default=0)
        return [
            operand_index
            for operand_index, element_count in element_count_by_index.items()
            if element_count == max_element_count
        ]

    @staticmethod
    def get_slot(assignment: SlotAssignment, label: Label) -> int:
        """Return the slot of the most significant factor of `label` in `assignment`."""
        return next(
            slot
            for slot, factors in assignment.items()
            for factor in factors
            if factor.label == label and factor.size is None
        )

    @staticmethod
    def get_slots(assignment: SlotAssignment, labels: Collection[Label]) -> Slots:
        return tuple(slot for slot in sorted(assignment) if assignment[slot][0].label in labels)

    def _get_assigned_layout(self, axes: Axes, assignment: SlotAssignment) -> tuple[Layout, Shape]:
        """Return the layout of `axes` in the assigned order, and a shape for that layout.

        A single transpose converts between this shape and the shape under `assignment`.
        """
        sizes_by_label = dict(axes)
        factors = [
            factor for factor in self.order_plan.assigned_order if factor.label in sizes_by_label
        ]
        slot_by_factor = {factor: slot for slot in assignment for factor in assignment[slot]}
        factor_groups = [
            list(factor_group)
            for _, factor_group in groupby(
                factors, lambda factor: slot_by_factor.get(factor, factor)
            )
        ]
        if len(factor_groups) > RANK:
            return get_layout_and_shape(axes, self.create_allocator().allocate_slots(factors))
        return get_layout_and_shape(
            axes, dict(zip(DEFAULT_SLOTS[len(factor_groups)], factor_groups))
        )

    # Operands and results

    def get_input(self, assignment: SlotAssignment) -> SSAValue:
        return self.get_operand(0, assignment)

    def get_operand(self, name_or_index: str | int, assignment: SlotAssignment) -> SSAValue:
        """Return the operand `name_or_index`, lowered to `assignment`."""
        operand_index = (
            name_or_index
            if isinstance(name_or_index, int)
            else self.op.schema.input_indices[name_or_index]
        )
        value, axes = self.op.operands[operand_index], self.get_axes(operand_index)
        layout, shape = get_layout_and_shape(axes, assignment)
        if self.order_plan.uses_assigned_order or operand_index in self.weight_indices:
            return self.value_map.get_value_in_shape(value, layout, shape).value
        lowered_value = self.value_map.get_value_in_shape(
            value, *self._get_assigned_layout(axes, assignment)
        )
        cache_key = ("converted", lowered_value.value, lowered_value.layout, layout, shape)
        if cache_key not in self.builder.cache:
            self.builder.cache[cache_key] = self._convert_value(lowered_value, layout, shape).value
        converted_value: SSAValue = self.builder.cache[cache_key]
        return converted_value

    def get_operands(self, assignment: SlotAssignment, start_index: int = 0) -> list[SSAValue]:
        """Return the lowered operands from `start_index` that have axes in the rule."""
        operand_indices = range(start_index, len(self.op.operands))
        return [
            self.get_operand(operand_index, assignment)
            for operand_index in operand_indices
            if self.rule.tensors[operand_index] is not None
        ]

    def _convert_value(
        self, lowered_value: LoweredValue, layout: Layout, shape: Shape
    ) -> LoweredValue:
        return emit_reshape(
            self.builder, convert_layout(self.builder, lowered_value, layout, shape), shape
        )

    def get_result_shape(self, assignment: SlotAssignment, result_index: int = 0) -> Shape:
        return get_layout_and_shape(self.get_result_axes(result_index), assignment)[1]

    def emit_result_layer(
        self,
        layer_kind: str,
        operands: Sequence[SSAValue],
        assignment: SlotAssignment,
        **parameters: Any,
    ) -> None:
        """Emit a layer of `layer_kind`, and bind its results to the results of `op`."""
        layer_class = LAYERS[layer_kind]
        result_indices = range(layer_class.get_result_count())
        dtypes = [
            self.facts.require_dtype(self.op.results[result_index])
            for result_index in result_indices
        ]
        result_types = [
            make_slotted_type(dtypes[result_index], self.get_result_shape(assignment, result_index))
            for result_index in result_indices
        ]
        layer = layer_class.create_from_operands(
            *operands, types=result_types, location=self.op.location, **parameters
        )
        for result_index, result in enumerate(self.builder.append_op(layer).results):
            self.bind_result(result, assignment, result_index)

    def bind_result(
        self, value: SSAValue, assignment: SlotAssignment, result_index: int = 0
    ) -> None:
        axes = self.get_result_axes(result_index)
        layout, shape = get_layout_and_shape(axes, assignment)
        lowered_value = LoweredValue(value, shape, layout)
        if not self.order_plan.uses_assigned_order:
            self.builder.register_dims(value, shape)
            lowered_value = self._convert_value(
                lowered_value, *self._get_assigned_layout(axes, assignment)
            )
        self.value_map.bind_lowered_value(self.op.results[result_index], lowered_value)
