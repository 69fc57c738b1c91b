"""A bounded mapping of recently written entries, for client-chosen keys."""


class BoundedMap[K, V]:
    """Holds the last `size` keys written, and at most as many older ones.

    It has two generations and drops the older one entirely, which is cheaper than exact LRU.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._new: dict[K, V] = {}
        self._old: dict[K, V] = {}

    def get(self, key: K) -> V | None:
        value = self._new.get(key)
        return self._old.get(key) if value is None else value

    def put(self, key: K, value: V) -> None:
        if len(self._new) >= self._size:
            self._old, self._new = self._new, {}
        self._new[key] = value
