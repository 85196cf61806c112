"""The eight slots of a tensor, outermost first."""

from collections.abc import Iterable, Sequence
from functools import cache

from xdsl.ir import SSAValue

from opt_tool.dialects.core.tensors import TypeShape, get_ranked_shape

type Slots = tuple[int, ...]

SLOT_NAMES = "SRNTDHWC"
RANK = len(SLOT_NAMES)
S, R, N, T, D, H, W, C = ALL_SLOTS = tuple(range(RANK))


@cache
def parse_slots(letters: str) -> Slots:
    if len(set(letters)) != len(letters) or not set(letters) <= set(SLOT_NAMES):
        raise ValueError(f"expected distinct slot letters from {SLOT_NAMES}, got '{letters}'")
    return tuple(map(SLOT_NAMES.index, letters))


def format_slots(slots: Iterable[int]) -> str:
    return "".join(SLOT_NAMES[slot] for slot in slots)


DEFAULT_SLOTS = tuple(
    map(parse_slots, ("", "N", "NC", "NWC", "NHWC", "NDHWC", "NTDHWC", "RNTDHWC", SLOT_NAMES))
)
"""The default slot of each axis, by rank. Each entry preserves the memory order of the axes."""


def get_spatial_slots(spatial_rank: int) -> Slots:
    """Return W, HW or DHW, for a `spatial_rank` of 1, 2 or 3."""
    return (D, H, W)[3 - spatial_rank :]


def get_last_slots(slot_count: int) -> Slots:
    return ALL_SLOTS[RANK - slot_count :]


def make_slot_shape[SizeT](sizes: Sequence[SizeT], slots: Slots) -> tuple[SizeT | int, ...]:
    """Return the rank-8 shape with `sizes` in `slots`, and 1 in all other slots."""
    shape: list[SizeT | int] = [1] * RANK
    for size, slot in zip(sizes, slots, strict=True):
        shape[slot] = size
    return tuple(shape)


def get_non_unit_slots(shape: Sequence[object]) -> Slots:
    """Return the slots whose size in `shape` is not known to be 1."""
    return tuple(slot for slot, size in enumerate(shape) if size != 1)


def get_slot_sizes(value: SSAValue, slots: Iterable[int]) -> TypeShape:
    shape = get_ranked_shape(value)
    return tuple([shape[slot] for slot in slots])


def get_covering_slots(slots: Iterable[int]) -> Slots:
    """Return the shortest of `DEFAULT_SLOTS` that contains `slots`, such as NHWC for HC."""
    required_slots = set(slots)
    return next(
        default_slots for default_slots in DEFAULT_SLOTS if required_slots.issubset(default_slots)
    )


def is_data_reordered(shape: TypeShape, source_slots: Slots, target_slots: Slots) -> bool:
    """Whether `source_slots` and `target_slots` order the non-unit slots of `shape` differently."""
    non_unit_slots = get_non_unit_slots(shape)
    return [slot for slot in source_slots if slot in non_unit_slots] != [
        slot for slot in target_slots if slot in non_unit_slots
    ]


def complete_permutation(source_slots: Sequence[int], target_slots: Sequence[int]) -> Slots:
    """Return a permutation of all slots that maps `source_slots` to `target_slots`.

    The remaining slots keep their index where possible.
    """
    source_by_target = dict(zip(target_slots, source_slots))
    source_by_target |= {
        slot: slot
        for slot in ALL_SLOTS
        if slot not in source_by_target and slot not in source_slots
    }
    unused_sources = iter([slot for slot in ALL_SLOTS if slot not in source_by_target.values()])
    return tuple(
        source_by_target[slot] if slot in source_by_target else next(unused_sources)
        for slot in ALL_SLOTS
    )
