"""Label indexes, so that no pod event or selector change scans every object."""

from collections.abc import Hashable, Mapping, Set

from datastore.cache import Cache
from datastore.meta import Key
from datastore.pod import Pod

_Term = tuple[str, str, str]  # namespace, label, value


class MultiMap[T: Hashable, V: Hashable]:
    """Sets of values by term. Empty sets are removed, so that deleted terms use no memory."""

    def __init__(self) -> None:
        self._sets: dict[T, set[V]] = {}

    def __getitem__(self, term: T) -> Set[V]:
        return self._sets.get(term, frozenset())

    def add(self, term: T, value: V) -> None:
        self._sets.setdefault(term, set()).add(value)

    def discard(self, term: T, value: V) -> None:
        values = self._sets.get(term, set())
        values.discard(value)
        if not values:
            self._sets.pop(term, None)


def _build_terms(namespace: str, labels: Mapping[str, str]) -> list[_Term]:
    return [(namespace, name, value) for name, value in labels.items()]


class PodIndex(Cache[Pod]):
    """A pod cache with an index by label."""

    def __init__(self) -> None:
        super().__init__()
        self._by_label: MultiMap[_Term, Key] = MultiMap()
        self.on_change(self._update_label_index)

    def _update_label_index(self, key: Key, old: Pod | None, new: Pod | None) -> None:
        for term in _build_terms(key.namespace, old.labels if old else {}):
            self._by_label.discard(term, key)
        for term in _build_terms(key.namespace, new.labels if new else {}):
            self._by_label.add(term, key)

    def list_matching(self, namespace: str, selector: Mapping[str, str]) -> list[Pod]:
        """Return the pods that match `selector`, sorted by name. An empty selector matches none."""
        terms = _build_terms(namespace, selector)
        candidates = min((self._by_label[term] for term in terms), key=len, default=())
        pods = (self[key] for key in sorted(candidates))
        return [pod for pod in pods if selector.items() <= pod.labels.items()]


class SelectorIndex:
    """The reverse index: finds the selectors that match a pod's labels."""

    def __init__(self) -> None:
        self._selectors: dict[Key, tuple[_Term, Mapping[str, str]]] = {}
        self._by_term: MultiMap[_Term, Key] = MultiMap()

    def put(self, owner: Key, selector: Mapping[str, str]) -> None:
        self.remove(owner)
        if selector:
            # A match needs every term, so index the selector under only the least used one.
            terms = _build_terms(owner.namespace, selector)
            term = min(terms, key=lambda term: len(self._by_term[term]))
            self._selectors[owner] = term, selector
            self._by_term.add(term, owner)

    def remove(self, owner: Key) -> None:
        if entry := self._selectors.pop(owner, None):
            self._by_term.discard(entry[0], owner)

    def find_matching_owners(self, namespace: str, labels: Mapping[str, str]) -> set[Key]:
        return {
            owner
            for term in _build_terms(namespace, labels)
            for owner in self._by_term[term]
            if self._selectors[owner][1].items() <= labels.items()
        }
