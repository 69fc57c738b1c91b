"""Kthena's `/debug/config_dump` documents, for compatibility with existing scripts."""

from datastore.gateway.gateway import GATEWAY, Gateway
from datastore.gateway.http_route import HTTP_ROUTE, HttpRoute
from datastore.gateway.pool import INFERENCE_POOL
from datastore.meta import Key
from datastore.route import MODEL_ROUTE, Route
from datastore.server import Server, get_pool_key
from datastore.time_slicing import iter_time_sliced
from router.app import Router
from router.engines.engine import Engine

_Document = dict[str, object]

_KINDS_BY_PLURAL = {
    kind.plural: kind for kind in (MODEL_ROUTE, GATEWAY, HTTP_ROUTE, INFERENCE_POOL)
}
KINDS = (*_KINDS_BY_PLURAL, "modelservers", "pods")


async def dump_config(router: Router, kind: str, key_filter: Key | None = None) -> list[_Document]:
    """Return the objects of `kind` that routing uses, or only the one named by `key_filter`."""
    if kind in _KINDS_BY_PLURAL:
        stored = list(router.store.get_objects(_KINDS_BY_PLURAL[kind]).items())
        return [
            _dump_resource(resource)
            async for key, resource in iter_time_sliced(stored)
            if key_filter in (None, key)
        ]
    if kind == "modelservers":
        servers = [item for item in router.store.servers.items() if not get_pool_key(item[0])]
        return [
            _dump_server(server)
            async for key, server in iter_time_sliced(servers)
            if key_filter in (None, key)
        ]
    engines = iter_time_sliced(list(router.fleet.engines))
    return [
        _dump_pod(router, e)
        async for e in engines
        if e.is_ready and key_filter in (None, e.endpoint.pod)
    ]


def _dump_pod(router: Router, engine: Engine) -> _Document:
    key = engine.endpoint.pod
    backends = sorted(router.fleet.engines[engine], key=lambda backend: backend.key)
    pod, metrics = backends[0].server.pods.get(key), engine.metrics.latest
    return key._asdict() | {
        "podInfo": {
            "podIP": engine.endpoint.host,
            "phase": "Running",
            "labels": dict(pod.labels) if pod else {},
        },
        "engine": backends[0].server.spec.inference_engine,
        "models": sorted(engine.inventory.models.names) if engine.inventory.models else [],
        "modelServers": [str(backend.key) for backend in backends if not get_pool_key(backend.key)],
        "metrics": {
            "gpuCacheUsage": metrics.kv_usage or 0,
            "requestWaitingNum": metrics.waiting or 0,
            "requestRunningNum": metrics.running or 0,
            "tpot": engine.metrics.tpot_seconds or 0,
            "ttft": engine.metrics.ttft_seconds or 0,
        },
    }


def _dump_resource(stored: Route | Server | Gateway | HttpRoute) -> _Document:
    spec = stored.spec.model_dump(mode="json", by_alias=True, exclude_unset=True)
    return stored.meta.key._asdict() | {"spec": spec}


def _dump_server(server: Server) -> _Document:
    bindings = sorted(server.bindings.items())
    return _dump_resource(server) | {
        "associatedPods": [str(pod) for pod, _ in bindings],
        "decodePods": [str(pod) for pod, b in bindings if b.role == "decode"],
        "prefillPods": [str(pod) for pod, b in bindings if b.role == "prefill"],
    }
