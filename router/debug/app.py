"""The debug port's HTTP interface.

It has no authentication, so it listens on loopback only. To prevent DNS rebinding by a web page,
the Host header must name loopback too.
"""

import asyncio
from functools import partial
from importlib.resources import files

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from datastore.meta import Key
from router.app import Router
from router.debug.config_dump import KINDS, dump_config
from router.debug.explain import Explainer
from router.debug.inventory import ResourceInventory
from router.debug.overview import OverviewBuilder
from router.debug.status import build_status
from router.debug.views import ExplainRequest, OverviewQuery, TrafficSample
from router.telemetry.traffic import STEP_SECONDS, TrafficStep

_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "[::1]")
_MAX_REQUEST_BYTES = 16 << 20
_ASSETS = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{
        f"/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("main", "dom", "tables", "chart", "explain")
    },
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def build_debug_app(router: Router, inventory: ResourceInventory) -> web.Application:
    explainer, overview_builder = Explainer(router, inventory), OverviewBuilder(router, inventory)

    async def get_status(_: web.Request) -> web.Response:
        return await _build_large_json_response(await build_status(router, inventory))

    async def get_overview(request: web.Request) -> web.Response:
        try:
            query = msgspec.json.decode(await request.read(), type=OverviewQuery)
        except (msgspec.DecodeError, UnicodeError) as error:
            return _build_json_response({"error": str(error)}, 400)
        return _build_json_response(await overview_builder.build_overview(query))

    async def get_traffic(_: web.Request) -> web.Response:
        steps = router.recent_traffic.list_completed_steps()
        return _build_json_response([_build_sample(step, steps[-1]) for step in steps])

    async def explain_request(request: web.Request) -> web.Response:
        try:
            query = msgspec.json.decode(await request.read(), type=ExplainRequest)
            explanation = await explainer.explain_request(query)
            return await _build_large_json_response(explanation, 400 if explanation.error else 200)
        except (msgspec.DecodeError, UnicodeError) as error:
            return _build_json_response({"error": str(error)}, 400)

    async def list_config(request: web.Request) -> web.Response:
        kind = request.match_info["kind"]
        return await _build_large_json_response({kind: await dump_config(router, kind)})

    async def get_config(request: web.Request) -> web.Response:
        kind, namespace, name = (request.match_info[part] for part in ("kind", "namespace", "name"))
        if items := await dump_config(router, kind, Key(namespace, name)):
            return _build_json_response(items[0])
        return _build_json_response({"error": f"{namespace}/{name} not found in {kind}"}, 404)

    app = web.Application(middlewares=[_require_loopback_host], client_max_size=_MAX_REQUEST_BYTES)
    kind = f"{{kind:{'|'.join(KINDS)}}}"
    app.add_routes(
        [
            *(web.get(path, partial(_serve_asset, *asset)) for path, asset in _ASSETS.items()),
            web.get("/debug/status", get_status),
            web.post("/debug/overview", get_overview),
            web.get("/debug/traffic", get_traffic),
            web.post("/debug/explain", explain_request),
            web.get(f"/debug/config_dump/{kind}", list_config),
            web.get(f"/debug/config_dump/namespaces/{{namespace}}/{kind}/{{name:.+}}", get_config),
        ]
    )
    return app


@web.middleware
async def _require_loopback_host(request: web.Request, handler: Handler) -> web.StreamResponse:
    host = request.headers.get("Host", "localhost").lower()
    if host not in _LOOPBACK_HOSTS and host.rpartition(":")[0] not in _LOOPBACK_HOSTS:
        return _build_json_response(
            {"error": "the debug port requires the Host localhost or 127.0.0.1"}, 403
        )
    response = await handler(request)
    response.headers.update(_HEADERS)
    return response


async def _serve_asset(name: str, content_type: str, _: web.Request) -> web.Response:
    body = (files("router.debug") / "page" / name).read_bytes()
    return web.Response(body=body, content_type=content_type, charset="utf-8")


def _build_json_response(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json")


async def _build_large_json_response(value: object, status: int = 200) -> web.Response:
    """Yield to the event loop around the encoding, which takes milliseconds for 10,000 pods."""
    await asyncio.sleep(0)
    response = _build_json_response(value, status)
    await asyncio.sleep(0)
    return response


def _build_sample(step: TrafficStep, newest: TrafficStep) -> TrafficSample:
    ttfts = sorted(step.ttft_samples)
    return TrafficSample(
        age=(newest.number - step.number) * STEP_SECONDS,
        requests_per_second=step.request_count / STEP_SECONDS,
        errors_per_second=step.error_count / STEP_SECONDS,
        first_token_p50=ttfts[len(ttfts) // 2] if ttfts else None,
        first_token_p95=ttfts[len(ttfts) * 95 // 100] if ttfts else None,
    )
