"""Which prefill and decode pods of a server can pair during a rollout.

Engines of different revisions may not understand each other's transfers. A role that a rollout has
not changed keeps its old revision label, so pods are compared by their role's template.
"""

from collections import Counter

from datastore.pod import PodRevision
from datastore.server import PDRole


class RevisionIndex:
    def __init__(self) -> None:
        self._counts: dict[PDRole, Counter[PodRevision]] = {
            "prefill": Counter(),
            "decode": Counter(),
        }
        self._compatible: frozenset[tuple[str, str]] = frozenset()
        """Pairs of a prefill and a decode template that some revision has together."""
        self._is_stale = False
        self.is_mixed = False
        """Some of the pods cannot pair with each other."""

    def add(self, role: PDRole, revision: PodRevision) -> None:
        self._is_stale |= revision not in self._counts[role]
        self._counts[role][revision] += 1

    def remove(self, role: PDRole, revision: PodRevision) -> None:
        counts = self._counts[role]
        counts[revision] -= 1
        if not counts[revision]:
            del counts[revision]
            self._is_stale = True

    def refresh(self) -> bool:
        """Return whether the result of `is_compatible` may have changed."""
        if not self._is_stale:
            return False
        pairs = [(p, d) for p in self._counts["prefill"] for d in self._counts["decode"]]
        self._compatible = frozenset(
            (p.template_hash, d.template_hash)
            for p, d in pairs
            if p.name == d.name or p.role_hash in d.role_hashes or d.role_hash in p.role_hashes
        )
        self.is_mixed = not all(self.is_compatible(*pair) for pair in pairs)
        self._is_stale = False
        return True

    def is_compatible(self, prefill: PodRevision, decode: PodRevision) -> bool:
        return (prefill.template_hash, decode.template_hash) in self._compatible
