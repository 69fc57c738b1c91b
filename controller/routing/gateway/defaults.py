"""The default GatewayClass and Gateway, which Kthena's manifests assume to exist."""

import asyncio
import logging
from contextlib import suppress
from itertools import count

from controller.kube.client import KubeClient
from controller.kube.errors import ApiError, ConflictError, NotFoundError
from controller.kube.resources import ApiResource, Json
from controller.routing.gateway.shared import (
    DEFAULT_CLASS,
    DEFAULT_NAME,
    GatewayApi,
    GatewayOptions,
)
from controller.timing import Backoff
from datastore.gateway.gateway import DEFAULT_CONTROLLER, GATEWAY, GATEWAY_CLASS
from datastore.meta import Key

log = logging.getLogger(__name__)

_BACKOFF = Backoff(base=0.2, limit=10)


def build_default_objects(options: GatewayOptions) -> dict[tuple[str, Key], Json]:
    """Build the manifests. A custom controller name gets none: it must not take the class."""
    if options.controller_name != DEFAULT_CONTROLLER:
        return {}
    listener = {"name": DEFAULT_NAME, "protocol": "HTTP", "port": options.own_port}
    listener["allowedRoutes"] = {"namespaces": {"from": "All"}}
    gateway = {"gatewayClassName": DEFAULT_CLASS, "listeners": [listener]}
    return {
        (kind.name, key): {
            "apiVersion": kind.api_version,
            "kind": kind.name,
            "metadata": key._asdict(),
            "spec": spec,
        }
        for kind, key, spec in (
            (GATEWAY_CLASS, Key("", DEFAULT_CLASS), {"controllerName": DEFAULT_CONTROLLER}),
            (GATEWAY, Key(options.router_namespace, DEFAULT_NAME), gateway),
        )
    }


async def create_defaults(client: KubeClient, api: GatewayApi) -> None:
    """Create missing default objects, once per leadership term. Retry until the CRDs exist."""
    for (name, key), document in build_default_objects(api.options).items():
        is_class, last_error_status = name == GATEWAY_CLASS.name, 0
        resource = (
            ApiResource.from_kind(GATEWAY_CLASS) if is_class else ApiResource.from_kind(GATEWAY)
        )
        for failure_count in count(1):
            if (api.classes if is_class else api.gateways).get(key):
                break
            try:
                with suppress(ConflictError):
                    await client.create(resource, key.namespace, document)
                    log.info("Created the default %s", name)
                break
            except ApiError as error:
                if error.status != last_error_status and not isinstance(error, NotFoundError):
                    log.warning("Cannot create the default %s: %s", name, error)
                last_error_status = error.status
            await asyncio.sleep(_BACKOFF.get_delay(failure_count))
        if not is_class:
            _warn_on_port_mismatch(api, key)
    await asyncio.Future()


def _warn_on_port_mismatch(api: GatewayApi, key: Key) -> None:
    """Warn if the Gateway has no listener on `--port`. A user may have chosen its port."""
    gateway, port = api.gateways.get(key), api.options.own_port
    if not (gateway and gateway.spec and api.is_managed(gateway)):
        return
    if all(listener.port != port for listener in gateway.spec.listeners):
        log.warning(
            "Gateway %s has no listener on --port %d, so its routes are not served there. "
            "If they should be, edit the port of its listener",
            key,
            port,
        )
