"""The debug port's interface to the control plane. The store has only routable objects."""

from collections.abc import Sequence
from typing import Any, Protocol

from datastore.kind import Kind, Resource
from datastore.meta import Key
from datastore.spec import Spec
from router.debug.views import Readiness


class ResourceInventory(Protocol):
    kinds: Sequence[Kind[Any]]
    """The kinds that are reconciled."""

    @property
    def has_peers(self) -> bool:
        """Other replicas are known to route with the same objects."""

    @property
    def problems(self) -> list[str]:
        """The reasons why the router's state may be incomplete or stale."""

    def list_resources[S: Spec](self, kind: Kind[S]) -> Sequence[Resource[S]]:
        """Return all objects of `kind` in order of key, including invalid ones."""

    def get_readiness[S: Spec](self, kind: Kind[S], key: Key) -> Readiness:
        """Return the object's `Ready` condition."""
