"""An indexed cache of the objects of one kind, and change notification."""

from collections.abc import Callable, Hashable, Iterable

from datastore.meta import Key


class Notifier[**P]:
    """A list of handlers. `notifier(handler)` subscribes, and `notify` calls them in order."""

    def __init__(self) -> None:
        self._handlers: list[Callable[P, None]] = []

    def __call__(self, handler: Callable[P, None]) -> None:
        self._handlers.append(handler)

    def notify(self, *args: P.args, **kwargs: P.kwargs) -> None:
        for handler in self._handlers:
            handler(*args, **kwargs)


class CacheIndex[T]:
    """Looks objects up by a derived term, such as the owner's UID: `index[term]`."""

    def __init__(self, get_terms: Callable[[T], Iterable[Hashable]]) -> None:
        self._get_terms = get_terms
        self._by_term: dict[Hashable, dict[Key, T]] = {}

    def __getitem__(self, term: Hashable) -> list[T]:
        return list(self._by_term.get(term, {}).values())

    def update(self, key: Key, old: T | None, new: T | None) -> None:
        for term in () if old is None else set(self._get_terms(old)):
            del self._by_term[term][key]
            if not self._by_term[term]:
                del self._by_term[term]
        if new is not None:
            for term in self._get_terms(new):
                self._by_term.setdefault(term, {})[key] = new


class Cache[T](dict[Key, T]):
    """A dict, so that request-path reads cost no extra call. Mutate it only with `put`."""

    def __init__(self) -> None:
        self._indexes: list[CacheIndex[T]] = []
        self._on_change: Notifier[[Key, T | None, T | None]] = Notifier()

    def add_index(self, get_terms: Callable[[T], Iterable[Hashable]]) -> CacheIndex[T]:
        index = CacheIndex(get_terms)
        for key, value in self.items():
            index.update(key, None, value)
        self._indexes.append(index)
        return index

    def on_change(self, handler: Callable[[Key, T | None, T | None], None]) -> None:
        """Call `handler(key, old, new)` for each current object, and after every later change."""
        self._on_change(handler)
        for key, value in self.items():
            handler(key, None, value)

    def put(self, key: Key, new: T | None) -> None:
        """Store `new`, or remove the object if it is None. An equal value is a no-op."""
        if new == (old := self.get(key)):
            return
        if new is None:
            del self[key]
        else:
            self[key] = new
        for index in self._indexes:
            index.update(key, old, new)
        self._on_change.notify(key, old, new)
