"""Allocation of unique tensor and node names."""

from collections.abc import Iterable


class NameAllocator:
    """Makes names unique by appending a numeric suffix. `reserved_names` are never returned."""

    def __init__(self, reserved_names: Iterable[str] = ()):
        self._last_suffix_by_name = dict.fromkeys(reserved_names, 0)

    def allocate_name(self, hint: str) -> str:
        name = hint
        while name in self._last_suffix_by_name:
            self._last_suffix_by_name[hint] += 1
            name = f"{hint}_{self._last_suffix_by_name[hint]}"
        self._last_suffix_by_name[name] = 0
        return name
