"""Finds the closest match to a misspelled name among thousands, without a full scan."""

from bisect import bisect
from collections.abc import Iterable
from difflib import get_close_matches

_NEIGHBOURS = 3
_MAX_EXHAUSTIVE = 16


class NameSuggester:
    """Compares only neighbours in sort order, since a typo leaves a prefix or suffix intact."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = sorted(names)
        self._reversed_names = sorted(name[::-1] for name in self._names)

    def format_hint(self, name: str) -> str:
        """Return "; did you mean 'x'?", or "" if no name is close to `name`."""
        candidates = set(self._names) if len(self._names) <= _MAX_EXHAUSTIVE else set()
        candidates.update(_list_neighbours(self._names, name))
        candidates.update(
            neighbour[::-1] for neighbour in _list_neighbours(self._reversed_names, name[::-1])
        )
        return "".join(
            f"; did you mean {match!r}?" for match in get_close_matches(name, candidates, n=1)
        )


def _list_neighbours(names: list[str], name: str) -> list[str]:
    index = bisect(names, name)
    return names[max(index - _NEIGHBOURS, 0) : index + _NEIGHBOURS]
