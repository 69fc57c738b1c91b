import ssl
from contextlib import asynccontextmanager

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import TestServer

from controller.files.backends import BackendSource
from datastore.endpoints import EngineAddress
from datastore.meta import Key
from testkit.wait import wait_until

REFUSED = "connection failed (Connection refused)"


@pytest.fixture
def discover_backends(routers):
    @asynccontextmanager
    async def discover(*urls, api_key=""):
        sources = []

        def create_source(runtime):
            watch = runtime.router.scraper.watch
            sources.append(BackendSource(map(EngineAddress.parse, urls), runtime.table, watch))
            return sources[0]

        environment = {"METRICS_SCRAPE_INTERVAL": "10ms", "ENGINE_API_KEY": api_key}
        router = await routers.start(create_source=create_source, environment=environment)
        await wait_until(lambda: sources[0].synced.is_set() or sources[0].problems)
        yield sources[0], router.runtime.store

    return discover


def get_bound_ports(store, model):
    server = store.servers.get(Key("default", model))
    return server and [binding.endpoint.port for binding in server.bindings.values()]


def create_server_context(ca, name):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.issue_cert(name).configure_cert(context)
    return context


async def test_models_are_routed_to_backends_that_currently_list_them(discover_backends, engines):
    a = await engines.start(model="org/Base", adapters=("sql",))
    b = await engines.start(model="org/Base")
    async with discover_backends(a.url, f"{b.url}/v1/", a.address) as (_, store):
        assert get_bound_ports(store, "org/Base") == [a.port, b.port]
        assert get_bound_ports(store, "sql") == [a.port]
        b.adapters.add("chess")
        a.adapters.clear()
        await wait_until(lambda: store.list_model_names() == ["chess", "org/Base"])
        assert get_bound_ports(store, "chess") == [b.port]


async def test_backend_may_start_late_and_keeps_models_when_down(discover_backends, engines):
    engine = await engines.start()
    await engine.kill()
    async with discover_backends(engine.url) as (source, store):
        assert source.problems == [f"Cannot list the models of {engine.url}: {REFUSED}"]
        await engine.start()
        await wait_until(lambda: get_bound_ports(store, "demo"))
        assert not source.problems
        await engine.kill()
        await wait_until(lambda: get_bound_ports(store, "demo") == [])
        assert store.list_model_names() == ["demo"]


async def test_backend_api_key_is_sent_and_missing_key_names_remedy(discover_backends, engines):
    engine = await engines.start(api_key="s3cret")
    async with discover_backends(engine.url) as (source, _):
        assert "HTTP 401; set ENGINE_API_KEY" in source.problems[0]
    async with discover_backends(engine.url, api_key="s3cret") as (_, store):
        assert store.list_model_names() == ["demo"]


@pytest.mark.parametrize("body", ["<html>", '{"data": [{"id": 1}]}', "[]"])
async def test_invalid_model_list_is_reported(discover_backends, body):
    async def respond(_):
        return web.Response(text=body)

    app = web.Application()
    app.router.add_get("/v1/models", respond)
    async with (
        TestServer(app) as server,
        discover_backends(str(server.make_url("/"))) as (source, _),
    ):
        assert "is not a list of models" in source.problems[0]


async def test_https_backend_hostname_is_verified(discover_backends, tmp_path, engines, routers):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    matching = await engines.start(tls=create_server_context(ca, "localhost"))
    other = await engines.start(tls=create_server_context(ca, "other.example"), model="other")
    urls = [f"https://localhost:{engine.port}" for engine in (matching, other)]
    async with discover_backends(urls[0]) as (source, _):
        assert "certificate" in source.problems[0]
        assert "--engine-ca-file" in source.problems[0]

    flags = (f"--backend={url}" for url in urls)
    router = await routers.spawn("serve", *flags, "--engine-ca-file", tmp_path / "ca.pem")
    assert (await router.send_chat("demo")).status == 200
    assert (await router.send_chat("other")).status == 404
    assert "Hostname mismatch" in router.stderr


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("10.0.0.5:8000", ("10.0.0.5", 8000, None)),
        ("gpu-1", ("gpu-1", None, None)),
        ("http://[::1]:8000/v1", ("::1", 8000, False)),
        ("https://llm.example", ("llm.example", 443, True)),
    ],
)
def test_address_formats_are_parsed(text, address):
    assert EngineAddress.parse(text) == address


@pytest.mark.parametrize(
    "text", ["", "a:0", "a:99999", "::1:8000", "grpc://a:1", "http://a/api", "http://u:p@a", "a b"]
)
def test_invalid_address_is_rejected(text):
    with pytest.raises(ValueError, match=r"address|must"):
        EngineAddress.parse(text)


async def test_router_is_unready_with_retry_after_until_a_backend_responds(engines, routers):
    first, second = await engines.start(), await engines.start(model="late")
    await first.kill()
    await second.kill()
    flags = (f"--backend={engine.url}" for engine in (first, second))
    router = await routers.spawn("serve", *flags, ready=False)
    await router.wait_for_log(f"Cannot list the models of {second.url}")
    for response in (await router.get("/readyz"), await router.send_chat()):
        assert response.status == 503
    assert response.headers["Retry-After"] == "1"
    await first.start()
    await router.wait_until_ready()
    assert [(await router.send_chat(model)).status for model in ("demo", "late")] == [200, 503]
