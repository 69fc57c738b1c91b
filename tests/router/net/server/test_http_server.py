"""TLS, high concurrency, and graceful shutdown."""

import asyncio
import resource
import signal
import ssl
from contextlib import closing
from http.client import HTTPSConnection

import aiohttp
import psutil
import pytest
import trustme
import yaml

from testkit.engine import Hang
from testkit.router import build_backend_manifests
from testkit.wait import wait_until
from testkit.wire import SSE_HEAD, build_raw_request, connect, encode_chunk, run_scripted_engine

pytestmark = pytest.mark.compiled_only


@pytest.fixture
async def engine(engines):
    return await engines.start(prefix_caching=False)


@pytest.fixture
def manifests(engine, tmp_path):
    path = tmp_path / "routes.yaml"
    path.write_text(yaml.safe_dump_all(build_backend_manifests("demo", engine)))
    return path


@pytest.fixture
def certificate(tmp_path):
    """A PEM file with a key and its certificate, and a client context that trusts it."""
    authority, client_context, pem = (
        trustme.CA(),
        ssl.create_default_context(),
        tmp_path / "tls.pem",
    )
    authority.configure_trust(client_context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    return pem, client_context


async def test_2000_concurrent_streams_reach_engine(routers, engine, manifests):
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 1 << 16), hard_limit))
    router = await routers.spawn("serve", "--manifests", manifests, "--connect-timeout=60s")
    engine.inject_fault(Hang(after_events=2))
    chats = asyncio.gather(*(router.send_chat(stream=True, max_tokens=2) for _ in range(2000)))
    await wait_until(lambda: sum(r.events_sent for r in engine.requests) == 2 * 2000, timeout=90)
    assert engine.open_request_count == 2000
    engine.clear_faults()
    assert {response.events[-1] for response in await chats} == {"[DONE]"}
    await router.wait_until_idle()


async def test_sigterm_fails_readiness_keeps_serving_and_drains_streams(routers, engine, manifests):
    router = await routers.spawn("serve", "--manifests", manifests, "--drain-delay=3s")
    engine.inject_fault(Hang(after_events=2), times=1)
    async with router.open_stream() as stream:
        router.process.send_signal(signal.SIGTERM)
        await router.wait_for_log("draining")
        ready, late_response = await asyncio.gather(router.get("/readyz"), router.send_chat())
        assert (ready.status, late_response.status, late_response.headers["Connection"]) == (
            503,
            200,
            "close",
        )

        async def is_connection_refused():
            try:
                await router.get("/healthz")
            except aiohttp.ClientError:
                return True

        await wait_until(is_connection_refused)
        engine.release_hung_requests()
        assert (await stream.read()).endswith(b"data: [DONE]\n\n")
    assert await router.process.wait() == 0
    assert router.stdout.count('"POST /v1/chat/completions HTTP/1.1" 200') == 2


@pytest.mark.parametrize("trigger", ["timeout", "second signal"])
async def test_requests_remaining_after_drain_end_with_error(routers, engine, manifests, trigger):
    environment = {"DRAIN_TIMEOUT": "200ms" if trigger == "timeout" else "1h"}
    router = await routers.spawn(
        "serve", "--manifests", manifests, "--drain-delay=0s", environment=environment
    )
    engine.inject_fault(Hang(after_events=2), times=1)
    engine.inject_fault(Hang())
    async with router.open_stream() as stream:
        unary = asyncio.ensure_future(router.send_chat())
        await wait_until(lambda: engine.open_request_count == 2)
        router.process.send_signal(signal.SIGTERM)
        await router.wait_for_log("draining")
        if trigger == "second signal":
            router.process.send_signal(signal.SIGINT)
        assert b'"code":"shutting_down"' in (await stream.read()).split(b"data: ")[-1]
    assert (await unary).status == 503
    assert await router.process.wait() == 0
    assert "Traceback" not in router.stderr


async def test_rotated_certificate_is_served_only_when_valid(routers, engine, tmp_path):
    certificate, key = tmp_path / "tls.crt", tmp_path / "tls.key"

    def issue_certificate():
        authority, client_context = trustme.CA(), ssl.create_default_context()
        authority.configure_trust(client_context)
        leaf = authority.issue_cert("127.0.0.1")
        leaf.cert_chain_pems[0].write_to_path(certificate)
        return leaf.private_key_pem, client_context

    async def is_trusted_by(client_context):
        try:
            return (
                await router.get("/healthz", ssl=client_context, headers={"Connection": "close"})
            ).status
        except aiohttp.ClientSSLError:
            return False

    private_key, old = issue_certificate()
    private_key.write_to_path(key)
    router = await routers.start(
        *build_backend_manifests("demo", engine), tls_cert=certificate, tls_key=key
    )
    engine.inject_fault(Hang(after_events=2))
    body = {"model": "demo", "prompt": "Hi", "stream": True}
    async with router.session.post(f"{router.url}/v1/completions", json=body, ssl=old) as stream:
        private_key, new = issue_certificate()  # The key file is still old.
        await wait_until(lambda: router.get_metric("inferlane_file_stale"))
        assert await is_trusted_by(old)
        private_key.write_to_path(key)
        await wait_until(lambda: is_trusted_by(new))
        engine.release_hung_requests()
        assert (await stream.read()).endswith(b"data: [DONE]\n\n")


async def test_idle_tls_client_does_not_delay_drain(routers, certificate):
    pem, client_context = certificate
    router = await routers.start(tls_cert=pem, tls_key=pem)
    with closing(
        HTTPSConnection("127.0.0.1", router.port, context=client_context)
    ) as idle_connection:
        await asyncio.to_thread(idle_connection.request, "GET", "/healthz")
        assert (await asyncio.to_thread(idle_connection.getresponse)).read()
        await asyncio.wait_for(router.runtime.drain(0), 20)  # TLS shutdown takes 30 s.


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
async def test_descriptor_exhaustion_ejects_no_pod_and_recovers(routers, engines, tmp_path):
    pods = await engines.start_pods(2)
    for pod in pods:
        pod.inject_fault(Hang())
    (tmp_path / "routes.yaml").write_text(
        yaml.safe_dump_all(build_backend_manifests("demo", *pods))
    )
    router = await routers.spawn("serve", "--manifests", tmp_path / "routes.yaml")
    limit = psutil.Process(router.process.pid).num_fds() + 10
    original_limits = resource.prlimit(router.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(router.process.pid, resource.RLIMIT_NOFILE, (limit, original_limits[1]))
    chats = [
        asyncio.ensure_future(router.send_chat(headers={"Connection": "close"})) for _ in range(40)
    ]
    rejected = await next(asyncio.as_completed(chats))
    assert (rejected.status, rejected.error["code"]) == (503, "router_overloaded")
    await router.wait_for_log("backing off: Too many open files")
    for pod in pods:
        pod.clear_faults()
    assert {response.status for response in await asyncio.gather(*chats)} <= {200, 503}
    resource.prlimit(router.process.pid, resource.RLIMIT_NOFILE, original_limits)
    assert (await router.send_chat()).status == 200
    assert await router.get_metric("inferlane_ejections_total") == 0
    assert "Traceback" not in router.stderr


@pytest.mark.parametrize("use_tls", [False, True], ids=["plain", "TLS"])
async def test_aborted_client_connections_log_no_traceback(routers, certificate, tmp_path, use_tls):
    pem, client_context = certificate if use_tls else (None, None)

    async def stream_forever(writer):
        writer.write(SSE_HEAD)
        while True:
            writer.write(encode_chunk(b"data: {}\n\n"))
            await writer.drain()
            await asyncio.sleep(0)

    async def connect_and_abort():
        async with connect(router):  # As a TCP health check does.
            pass
        reader, writer = await asyncio.open_connection("127.0.0.1", router.port, ssl=client_context)
        writer.write(build_raw_request(stream=True))
        await reader.readuntil(b"data:")
        writer.transport.abort()

    async with run_scripted_engine(stream_forever) as engine:
        (tmp_path / "routes.yaml").write_text(
            yaml.safe_dump_all(build_backend_manifests("demo", engine))
        )
        tls = ("--tls-cert", pem, "--tls-key", pem) if use_tls else ()
        router = await routers.spawn("serve", "--manifests", tmp_path / "routes.yaml", *tls)
        await asyncio.gather(*(connect_and_abort() for _ in range(20)))
        await router.wait_until_idle()
    assert await router.get_metric("kthena_router_requests_total", status_code="499") == 20
    assert "Traceback" not in router.stderr


async def test_health_returns_200_until_draining(routers):
    router = await routers.start()
    assert (await router.get("/health")).status == 200
    router.app.listener.is_draining = True
    assert (await router.get("/health")).status == 503


async def test_client_half_close_cancels_request(routers, engines):
    engine = await engines.start()
    engine.inject_fault(Hang())
    router = await routers.start(*build_backend_manifests("demo", engine))
    async with connect(router) as (reader, writer):
        writer.write(build_raw_request())
        await wait_until(lambda: engine.requests)
        writer.write_eof()
        assert await reader.read() == b""
    await wait_until(lambda: engine.requests[0].cancelled)
    assert (await router.read_access_log())[0]["status_code"] == 499
