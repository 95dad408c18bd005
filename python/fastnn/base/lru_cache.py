"""A small thread-safe cache that evicts the least recently used item."""

from collections.abc import Callable

from .locks import Lock


class LRUCache[Item]:
    """Holds at most `capacity` items. Several items may share a key."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: list[tuple[object, Item]] = []
        self._lock = Lock()

    def list_items(self) -> list[Item]:
        """Return the cached items, most recently used first."""
        return [item for _, item in self._entries]

    def clear(self) -> None:
        self._entries = []

    def get_or_create(
        self,
        key: object,
        create: Callable[[], Item],
        is_match: Callable[[Item], bool] = lambda _: True,
    ) -> Item:
        """Return an item under `key` that satisfies `is_match`. On a miss, cache the result of `create`."""
        with self._lock.current:
            for index, (cached_key, item) in enumerate(self._entries):
                if cached_key == key and is_match(item):
                    if not index:
                        return item
                    del self._entries[index]
                    break
            else:
                item = create()
            self._entries = [(key, item), *self._entries[: self._capacity - 1]]
            return item
