"""The namespaces in which the router reads Secrets, and the remedy for a denied Secret.

RBAC cannot restrict a list by label or type, so a cluster-wide watch needs access to every Secret.
With one watch per listed namespace, Roles are sufficient.
"""

from collections.abc import Collection

from datastore.cache import Notifier
from datastore.engine_access import ALL_NAMESPACES
from datastore.meta import Key

_SETTING = "--secret-namespaces (chart value router.secretNamespaces)"


class SecretAccess:
    def __init__(self) -> None:
        self.namespaces: Collection[str] = (ALL_NAMESPACES,)
        self._forbidden: set[tuple[str, str | None]] = set()
        """The cache name and namespace of each watch that RBAC forbids. None is all namespaces."""
        self.on_change: Notifier[[]] = Notifier()

    def list_watch_scopes(self, watched_namespace: str | None) -> list[str | None]:
        """Return the namespace of each watch to start. None is all namespaces.

        Nothing can refer to a Secret outside `watched_namespace`, so it is never read.
        """
        if ALL_NAMESPACES in self.namespaces or watched_namespace in self.namespaces:
            return [watched_namespace]
        return [] if watched_namespace else [*dict.fromkeys(self.namespaces)]

    def set_forbidden(self, cache_name: str, scope: str | None, forbidden: bool) -> None:
        if forbidden != ((cache_name, scope) in self._forbidden):
            self._forbidden ^= {(cache_name, scope)}
            self.on_change.notify()

    def explain_denial(self, cache_name: str, secret: Key) -> str:
        """Return why the router cannot read `secret` and the remedy, or "" if it can."""
        namespace = secret.namespace
        if namespace not in self.namespaces and ALL_NAMESPACES not in self.namespaces:
            return f"Secret {secret} is not read: add {namespace} to {_SETTING}"
        if {(cache_name, namespace), (cache_name, None)} & self._forbidden:
            return (
                f"Secret {secret} is not read: RBAC forbids it. Grant list and watch on Secrets"
                f" in namespace {namespace}, and list that namespace in {_SETTING}"
            )
        return ""
