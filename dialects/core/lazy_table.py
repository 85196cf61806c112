"""A mapping whose values are computed on first lookup, which reduces the start-up time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from threading import Lock


class LazyTable[T](Mapping[str, T]):
    """Maps each of `keys` to `create_value(key)`, which is called at most once per key."""

    def __init__(self, keys: Iterable[str], create_value: Callable[[str], T]):
        self._value_by_key: dict[str, T | None] = dict.fromkeys(keys)
        self._create_value = create_value
        self._lock = Lock()  # two threads must not create two values for one key

    def __getitem__(self, key: str) -> T:
        if (value := self._value_by_key[key]) is None:
            with self._lock:
                if (value := self._value_by_key[key]) is None:
                    value = self._value_by_key[key] = self._create_value(key)
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._value_by_key

    def __iter__(self) -> Iterator[str]:
        return iter(self._value_by_key)

    def __len__(self) -> int:
        return len(self._value_by_key)
