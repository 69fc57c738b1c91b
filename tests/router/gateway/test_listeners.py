"""Changes to listener ports and certificates while streams are open."""

import asyncio
import ssl

import aiohttp
import pytest
import trustme

from controller.routing.gateway.gateways import KEY_PAIR_CACHE
from testkit.engine import Hang
from testkit.gateway import (
    build_gateway,
    build_http_route,
    build_listener,
    build_route_rule,
    build_tls_secret,
    create_loopback_session,
)
from testkit.processes import reserve_ports
from testkit.router import CHAT, build_backend_manifests, build_chat_body


def build_client_context(authority):
    authority.configure_trust(context := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    return context


async def test_stream_survives_certificate_rotation_and_listener_deletion(start_router, engines):
    engine, [port], old, new = await engines.start(), reserve_ports(1), trustme.CA(), trustme.CA()
    secure = build_gateway("secure", build_listener("https", port, secret="tls"))
    route = build_http_route("route", build_route_rule("a"), parents=["secure"])
    secret = build_tls_secret("tls", old.issue_cert("a.test"))
    router = await start_router(secret, secure, route, pools={"a": [engine]})
    url, body = f"https://a.test:{port}{CHAT}", build_chat_body(stream=True, max_tokens=9)
    engine.inject_fault(Hang(after_events=3), times=1)
    async with create_loopback_session() as session:
        stream = await session.post(url, json=body, ssl=build_client_context(old))
        await router.apply(build_tls_secret("tls", new.issue_cert("a.test")))
        with pytest.raises(aiohttp.ClientConnectorCertificateError):
            await session.post(url, json=body, ssl=build_client_context(old))
        new_context = build_client_context(new)
        assert b"[DONE]" in await (await session.post(url, json=body, ssl=new_context)).read()

        await router.delete(secure)
        with pytest.raises(aiohttp.ClientConnectionError):
            await session.post(url, json=body, ssl=new_context)
        engine.release_hung_requests()
        assert (await stream.read()).endswith(b"data: [DONE]\n\n")


async def test_plaintext_connection_gets_421_after_port_switches_to_https(start_router, engines):
    [port], certificate = reserve_ports(1), trustme.CA().issue_cert("a.test")
    documents = build_backend_manifests("demo", await engines.start())
    router = await start_router(*documents, build_gateway("other", build_listener("any", port)))
    async with create_loopback_session() as session:

        async def send_chat():
            async with session.post(
                f"http://a.test:{port}{CHAT}", json=build_chat_body()
            ) as response:
                await response.read()
                return response.status

        assert await send_chat() == 200
        secure = build_gateway("other", build_listener("any", port, secret="tls"))
        await router.apply(build_tls_secret("tls", certificate), secure)
        assert await send_chat() == 421


async def test_extra_port_serves_own_namespace_without_probes_and_drains(start_router, engines):
    engine, ports = await engines.start(), reserve_ports(3)
    foreign_gateway = build_gateway("elsewhere", build_listener("http", ports[2]))
    foreign_gateway["metadata"]["namespace"] = "elsewhere"
    listeners = (
        build_listener("all", ports[0]),
        build_listener("pools", ports[1], kinds=[{"kind": "HTTPRoute"}]),
    )
    documents = (
        *build_backend_manifests("demo", engine),
        build_gateway("extra", *listeners),
        foreign_gateway,
    )
    router = await start_router(*documents, expose_metrics_on_router_port=True)
    for port, models in zip(ports, (["demo"], [], []), strict=True):
        router.url = f"http://127.0.0.1:{port}"
        assert [entry["id"] for entry in (await router.get("/v1/models")).json["data"]] == models
        assert (await router.send_chat()).status == (200 if models else 404)
        assert {(await router.get(path)).status for path in ("/readyz", "/metrics")} == {404}

    router.url = f"http://127.0.0.1:{ports[0]}"
    engine.inject_fault(Hang(after_events=3), times=1)
    async with router.open_stream(max_tokens=9) as stream:
        draining = asyncio.create_task(router.runtime.drain(0))
        assert not (await asyncio.wait([draining], timeout=0.15))[0]
        with pytest.raises(aiohttp.ClientConnectionError):
            await router.send_chat()
        engine.release_hung_requests()
        assert (await stream.read()).endswith(b"data: [DONE]\n\n")
    await draining


async def test_unreadable_listener_secret_reports_flag(start_router, caplog):
    [port], router = reserve_ports(1), await start_router()
    access = router.runtime.table.secret_access
    access.namespaces = ["other"]

    async def get_status():
        await router.runtime.table.wait_until_idle()
        return " ".join((await router.run_command("status")).output.split())

    await router.apply(build_gateway("secure", build_listener("https", port, secret="tls")))
    await router.apply(build_http_route("route", build_route_rule("a"), parents=["secure"]))
    hint = "add default to --secret-namespaces (chart value router.secretNamespaces)"
    assert hint in await get_status()
    assert caplog.text.count(hint) == 1

    access.namespaces = ["default"]
    access.set_forbidden(KEY_PAIR_CACHE, "default", True)
    assert "Secret default/tls is not read: RBAC forbids it" in await get_status()
    access.set_forbidden(KEY_PAIR_CACHE, "default", False)
    assert "Secret default/tls does not exist" in await get_status()
