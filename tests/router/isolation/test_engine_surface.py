"""Every route, field and header of the pinned engines has a class, which the router enforces.

To pin a release, save the output of `python tests/engine_surface/extract.py WHEEL` beside it.
"""

import re
from pathlib import Path

import pytest
import yaml

from testkit.router import CHAT, build_backend_manifests, build_chat_body
from testkit.tenants import build_auth_config, get_auth_headers

SURFACE = Path(__file__).parents[2] / "engine_surface"
CLASSES = yaml.safe_load((SURFACE / "classes.yaml").read_text())
AUTH = get_auth_headers("a")
MARKER = "set-by-the-client"


def list_entries(class_name, kind):
    return CLASSES[class_name].get(kind, [])


@pytest.fixture
async def engine(engines):
    return await engines.start()


@pytest.fixture
async def router(routers, engine, tmp_path):
    documents = build_backend_manifests("demo", engine, trafficPolicy={"retry": {"attempts": 0}})
    return await routers.start(*documents, config=build_auth_config(tmp_path, a={}))


async def call_route(router, route):
    method, path = route.split()
    method, path = method.replace("WEBSOCKET", "GET"), re.sub(r"\{.*\}", "demo", path)
    return await router.request(method, path, json=build_chat_body(), headers=AUTH)


def test_every_pinned_entry_has_exactly_one_class():
    pinned = {
        line
        for name in ("vllm", "sglang")
        for line in (SURFACE / f"{name}.txt").read_text().splitlines()[1:]
    }
    classified = [
        f"{kind} {name}" for kinds in CLASSES.values() for kind in kinds for name in kinds[kind]
    ]
    assert sorted(classified) == sorted(pinned)


async def test_refused_and_owned_routes_reach_no_engine(router, engine):
    for route in list_entries("refused", "route"):
        assert (await call_route(router, route)).status in (404, 405), route
    for route in list_entries("owned", "route"):
        assert (await call_route(router, route)).status == 200, route
    assert not engine.requests


async def test_forwarded_routes_reach_the_engine(router, engine):
    stored = await router.post("/v1/responses", {"model": "demo", "input": "Hi"}, headers=AUTH)
    for route in list_entries("forwarded", "route"):
        route = route.replace("{response_id}", stored.json["id"])
        await call_route(router, route)
        assert f"{engine.requests[-1].method} {engine.requests[-1].path}" == route


async def test_refused_fields_get_400_with_their_name(router, engine):
    for field in list_entries("refused", "field"):
        response = await router.send_chat(headers=AUTH, **{field: MARKER})
        assert (response.status, response.error["param"]) == (400, field)
    assert not engine.requests


async def test_owned_fields_and_headers_never_carry_the_clients_value(router, engine):
    # The excluded names keep the client's value by design, and have their own tests.
    fields = dict.fromkeys(
        set(list_entries("owned", "field")) - {"model", "stream_options"}, MARKER
    )
    names = set(list_entries("owned", "header")) - {"content-length", "x-request-id"}
    headers = dict.fromkeys(names - {"authorization"}, MARKER) | AUTH
    assert (await router.send_chat(headers=headers, **fields)).status == 200
    [request] = engine.requests
    assert MARKER not in f"{request.body} {list(request.headers.values())}"
    assert "Authorization" not in request.headers


async def test_forwarded_fields_and_headers_arrive_unchanged(router, engine):
    body = dict.fromkeys(list_entries("forwarded", "field"), MARKER) | {"model": "demo"}
    headers = dict.fromkeys(list_entries("forwarded", "header"), MARKER)
    await router.post(CHAT, body, headers=headers | AUTH)
    [request] = engine.requests
    assert body.items() <= request.json.items()
    assert {name: request.headers[name] for name in headers} == headers
