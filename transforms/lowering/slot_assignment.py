"""Assignment of the factors of an op's axis order to slots.

Factors that the op treats identically may share a slot. A layer reuses the slots of its operand
where possible, so that reshapes are emitted only on demand.
"""

from collections.abc import Collection, Hashable, Sequence
from itertools import groupby

from opt_tool.dialects.barracuda.slots import DEFAULT_SLOTS, RANK, N
from opt_tool.dialects.core.dims import Dim, Shape, divide_dims_exactly, multiply_dims
from opt_tool.dialects.onnx.axis_rules import Axes, AxisRule, Label
from opt_tool.dialects.onnx.interfaces import NotApplicable
from opt_tool.transforms.layout.axis_order import AxisFactor, get_layout
from opt_tool.transforms.layout.layouts import Layout

type SlotAssignment = dict[int, list[AxisFactor]]


def get_layout_and_shape(axes: Axes, assignment: SlotAssignment) -> tuple[Layout, Shape]:
    label_sizes, shape, ordered_factors = dict(axes), list[Dim]([1] * RANK), list[AxisFactor]()
    for slot in sorted(assignment):
        for factor in assignment[slot]:
            if factor.label in label_sizes:
                shape[slot] *= factor.get_size(label_sizes[factor.label])
                ordered_factors.append(factor)
    return get_layout(axes, tuple(ordered_factors)), tuple(shape)


class SlotAllocator:
    """Assigns slots to axis factors.

    `required_labels` are assigned a slot even if their size is 1.
    """

    def __init__(self, rule: AxisRule, max_rank: int, required_labels: Collection[Label] = ()):
        self.max_rank = max_rank
        self.unsplittable_labels = {label for label, _ in rule.unsplittable}
        self.labels_with_slot = self.unsplittable_labels | set(required_labels)
        label_sizes_per_tensor = [
            dict(axes) for axes in dict.fromkeys(rule.tensors) if axes is not None
        ]
        self.non_unit_masks = {
            label: tuple(label_sizes.get(label, 1) != 1 for label_sizes in label_sizes_per_tensor)
            for label in rule.label_order
        }
        self.required_labels = set(required_labels)

    def _needs_exclusive_slot(self, factor: AxisFactor) -> bool:
        return factor.label in self.unsplittable_labels and factor.size is None

    def _get_sharing_key(self, factor: AxisFactor) -> Hashable:
        """Return a key for `factor`. Factors with equal keys may share a slot."""
        return (
            factor
            if self._needs_exclusive_slot(factor)
            else (self.non_unit_masks[factor.label], factor.label in self.required_labels)
        )

    def _needs_slot(self, factor: AxisFactor) -> bool:
        return factor.label in self.labels_with_slot or any(self.non_unit_masks[factor.label])

    def allocate_slots(
        self, factors: Sequence[AxisFactor], reserved_slot_count: int = 0
    ) -> SlotAssignment:
        """Assign one slot per axis of `factors`, merging axes if there are more than `max_rank`.

        The last `reserved_slot_count` slots are not assigned.
        """
        factor_groups = [
            list(factor_group)
            for _, factor_group in groupby(
                factors, lambda factor: (factor.label, self._needs_exclusive_slot(factor))
            )
        ]
        if len(factor_groups) + reserved_slot_count > self.max_rank:
            factor_groups = [
                list(factor_group)
                for _, factor_group in groupby(
                    filter(self._needs_slot, factors), self._get_sharing_key
                )
            ]
        if len(factor_groups) + reserved_slot_count > RANK:
            raise NotApplicable(
                f"the op requires {len(factor_groups) + reserved_slot_count} slots;"
                f" the limit is {RANK}"
            )
        return dict(zip(DEFAULT_SLOTS[len(factor_groups) + reserved_slot_count], factor_groups))

    def match_shape(
        self, factors: Sequence[AxisFactor], axes: Axes, shape: Shape
    ) -> SlotAssignment | None:
        """Return the assignment of `factors` under which a tensor with `axes` has `shape`."""
        label_sizes, unassigned_factors = dict(axes), list(filter(self._needs_slot, factors))
        assignment: SlotAssignment = {}

        def get_factor_size(factor: AxisFactor) -> Dim:
            return factor.get_size(label_sizes.get(factor.label, 1))

        for slot in reversed(range(len(shape))):
            remaining_size, slot_factors = shape[slot], list[AxisFactor]()
            is_batch_factor = (
                len(unassigned_factors) == 1 and slot > N and multiply_dims(shape[: slot + 1]) == 1
            )
            if (
                remaining_size == 1
                and unassigned_factors
                and get_factor_size(unassigned_factors[-1]) == 1
                and not is_batch_factor
            ):
                slot_factors.append(unassigned_factors.pop())
            while remaining_size != 1:
                if not unassigned_factors:
                    return None
                factor, factor_size = (
                    unassigned_factors[-1],
                    get_factor_size(unassigned_factors[-1]),
                )
                if (quotient := divide_dims_exactly(remaining_size, factor_size)) is not None:
                    slot_factors.insert(0, unassigned_factors.pop())
                    remaining_size = quotient
                elif (
                    outer_size := divide_dims_exactly(factor_size, remaining_size)
                ) is not None and not self._needs_exclusive_slot(factor):
                    slot_factors.insert(0, factor._replace(size=remaining_size))
                    unassigned_factors[-1] = AxisFactor(
                        factor.label, factor.stride * remaining_size, factor.size and outer_size
                    )
                    remaining_size = 1
                else:
                    return None
            if len(set(map(self._get_sharing_key, slot_factors))) > 1:
                return None
            if slot_factors:
                assignment[slot] = slot_factors
        return None if unassigned_factors else assignment
