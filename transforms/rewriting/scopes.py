"""A cache that is scoped by region."""

from collections.abc import Iterator
from contextlib import contextmanager


class ScopedCache[K, V](dict[K, V]):
    """A dict in which the entries stored inside `enter_scope` are reverted when the scope exits."""

    def __init__(self) -> None:
        self._undo_logs: list[list[tuple[K, V | None]]] = []

    def __setitem__(self, key: K, value: V) -> None:
        if self._undo_logs:
            self._undo_logs[-1].append((key, self.get(key)))
        super().__setitem__(key, value)

    @contextmanager
    def enter_scope(self) -> Iterator[None]:
        self._undo_logs.append([])
        yield
        for key, previous_value in reversed(self._undo_logs.pop()):
            if previous_value is None:
                del self[key]
            else:
                super().__setitem__(key, previous_value)
