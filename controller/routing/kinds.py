"""The registry of kinds that affect routing. A new kind needs a spec, a reconciler and an entry.

The routing table, the cluster source, the file source, the store and `inferlane status` are generic
over this registry.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

from controller.kube.resources import PODS, SECRETS, ApiResource, Json
from controller.routing.gateway.classes import GatewayClassReconciler
from controller.routing.gateway.gateways import KEY_PAIR_CACHE, GatewayReconciler
from controller.routing.gateway.http_routes import HttpRouteReconciler
from controller.routing.gateway.pools import PoolReconciler
from controller.routing.gateway.shared import NAMESPACES, GatewayOptions
from controller.routing.providers import ProviderReconciler
from controller.routing.reconciler import RoutingReconciler
from controller.routing.routes import RouteReconciler
from controller.routing.servers import ServerReconciler
from datastore.adapter import MODEL_ADAPTER, DrainingAdapter
from datastore.gateway.gateway import (
    GATEWAY,
    GATEWAY_CLASS,
    REFERENCE_GRANT,
    TLS_SECRET,
    KeyPair,
    get_namespace_labels,
)
from datastore.gateway.http_route import HTTP_ROUTE
from datastore.gateway.pool import INFERENCE_POOL
from datastore.kind import Kind
from datastore.pod import Pod
from datastore.provider import EXTERNAL_MODEL_PROVIDER
from datastore.route import MODEL_ROUTE
from datastore.secret import CREDENTIAL_LABEL, Secret
from datastore.server import MODEL_SERVER


@dataclass(frozen=True)
class RoutedKind:
    resource: ApiResource
    parse: Callable[[Json], object | None]
    kind: Kind[Any] | None = None
    """Set for custom resources."""
    reconciler: type[RoutingReconciler[Any]] | None = None
    """Without one, the kind is read-only and gets no status."""
    optional: bool = False
    """The router starts without its CRD, or without the permission to list it."""
    advisory: bool = False
    """Requests are served without it, so a watch failure is only logged."""
    has_references: bool = False
    """It references the kinds above it, so a file reload stores those first."""
    labels: str = ""
    fields: str = ""
    required_feature: Literal["gateway-api", "inference-extension"] | None = None
    """The kind is watched only if this feature is enabled."""
    alias: str = ""
    """Its cache name, if another entry has the same kind."""
    watch_name: str = ""
    """Its watch's name in metrics and messages, if `alias` is set."""

    @classmethod
    def from_kind(
        cls, kind: Kind[Any], reconciler: type[RoutingReconciler[Any]] | None = None, **options: Any
    ) -> Self:
        return cls(ApiResource.from_kind(kind), kind.parse, kind, reconciler, **options)

    @property
    def name(self) -> str:
        return self.alias or self.resource.kind

    def is_enabled(self, gateways: GatewayOptions | None) -> bool:
        if self.required_feature == "inference-extension":
            return gateways is not None and gateways.inference_extension
        return self.required_feature is None or gateways is not None


_GATEWAY_API: dict[str, Any] = {"required_feature": "gateway-api", "optional": True}
_INFERENCE_EXTENSION: dict[str, Any] = {"required_feature": "inference-extension", "optional": True}

ROUTED_KINDS = (
    # Finished pods are never routed to, and a cluster that runs Jobs has many.
    RoutedKind(PODS, Pod.from_document, fields="status.phase!=Succeeded,status.phase!=Failed"),
    RoutedKind(SECRETS, Secret.from_document, optional=True, labels=f"{CREDENTIAL_LABEL}=true"),
    RoutedKind.from_kind(EXTERNAL_MODEL_PROVIDER, ProviderReconciler, optional=True),
    RoutedKind.from_kind(MODEL_SERVER, ServerReconciler),
    RoutedKind(
        ApiResource.from_kind(MODEL_ADAPTER),
        DrainingAdapter.from_document,
        optional=True,
        advisory=True,
    ),
    RoutedKind.from_kind(INFERENCE_POOL, PoolReconciler, **_INFERENCE_EXTENSION),
    RoutedKind(NAMESPACES, get_namespace_labels, **_GATEWAY_API),
    RoutedKind(
        SECRETS,
        KeyPair.from_document,
        alias=KEY_PAIR_CACHE,
        watch_name=f"secrets of type {TLS_SECRET}",
        fields=f"type={TLS_SECRET}",
        **_GATEWAY_API,
    ),
    RoutedKind.from_kind(REFERENCE_GRANT, **_GATEWAY_API),
    RoutedKind.from_kind(GATEWAY_CLASS, GatewayClassReconciler, **_GATEWAY_API),
    RoutedKind.from_kind(GATEWAY, GatewayReconciler, has_references=True, **_GATEWAY_API),
    RoutedKind.from_kind(MODEL_ROUTE, RouteReconciler, has_references=True),
    RoutedKind.from_kind(
        HTTP_ROUTE, HttpRouteReconciler, has_references=True, **_INFERENCE_EXTENSION
    ),
)
