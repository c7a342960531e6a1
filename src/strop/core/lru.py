"""A cache that is bounded by the total size of its values."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class LruCache(Generic[K, V]):
    """Drops the least recently used values once their sizes add up to more than `capacity`. Threads may share it."""

    def __init__(self, capacity: float, size_of: Callable[[V], int] = lambda value: 1) -> None:
        self._room, self._size_of = capacity, size_of
        self._values: OrderedDict[K, V] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: K) -> V | None:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def put(self, key: K, value: V) -> None:
        """The newest value is kept even if it alone is too large."""
        with self._lock:
            if key not in self._values:
                self._values[key] = value
                self._room -= self._size_of(value)
            while self._room < 0 and len(self._values) > 1:
                self._room += self._size_of(self._values.popitem(last=False)[1])
