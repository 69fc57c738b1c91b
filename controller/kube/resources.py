"""API resources and their URL paths."""

from dataclasses import dataclass
from typing import Any, Self, override
from urllib.parse import quote

from datastore.kind import Kind

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class ApiResource:
    api_version: str
    kind: str
    plural: str
    namespaced: bool = True

    @classmethod
    def from_kind(cls, kind: Kind[Any]) -> Self:
        return cls(kind.api_version, kind.name, kind.plural, kind.namespaced)

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    @override
    def __str__(self) -> str:
        """Return the name that kubectl and RBAC messages use."""
        return f"{self.plural}.{self.group}" if self.group else self.plural

    def build_path(self, namespace: str | None, name: str = "", subresource: str = "") -> str:
        """Return the URL path of one object, or of the collection if `name` is empty."""
        scope = ("namespaces", namespace) if namespace and self.namespaced else ()
        parts = (quote(part, safe=":") for part in (*scope, self.plural, name, subresource) if part)
        return "/".join(("/apis" if self.group else "/api", self.api_version, *parts))


CONTROLLER_REVISIONS = ApiResource("apps/v1", "ControllerRevision", "controllerrevisions")
EVENTS = ApiResource("v1", "Event", "events")
LEASES = ApiResource("coordination.k8s.io/v1", "Lease", "leases")
PERSISTENT_VOLUME_CLAIMS = ApiResource("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
POD_DISRUPTION_BUDGETS = ApiResource("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")
PODS = ApiResource("v1", "Pod", "pods")
SECRETS = ApiResource("v1", "Secret", "secrets")
SERVICES = ApiResource("v1", "Service", "services")
