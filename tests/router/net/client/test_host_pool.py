"""Connections to engines: pooling, TLS, IPv6 and timeouts."""

import asyncio
import gc
import socket
import ssl
import struct
from contextlib import ExitStack

import pytest
import trustme
import uvloop

from router.net.client.host_pool import HostConnectionPool
from router.net.client.parser import ResponseParser
from router.net.client.response import UpstreamError
from testkit.router import build_backend_manifests
from testkit.wait import wait_until
from testkit.wire import SSE_HEAD, build_sized_response, encode_chunk, run_scripted_engine

HTTPS = {"protocol": "https"}


def build_server_context(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("engine.example").configure_cert(context)
    return context


async def test_connection_is_reused(routers):
    async def respond(writer):
        writer.write(build_sized_response(b"{}"))
        return True

    async with run_scripted_engine(respond) as engine:
        router = await routers.start(*build_backend_manifests("demo", engine))
        for _ in range(5):
            assert (await router.send_chat()).status == 200
    assert engine.connection_count <= 2  # A scrape may have held the first one.


async def test_stale_pooled_connection_consumes_no_attempt(routers):
    used = set()

    async def respond_once_per_connection(writer):
        if writer in used:
            return False
        used.add(writer)
        writer.write(build_sized_response(b"{}"))
        return True

    async with run_scripted_engine(respond_once_per_connection) as engine:
        no_retry = {"retry": {"attempts": 0}}
        router = await routers.start(
            *build_backend_manifests("demo", engine, trafficPolicy=no_retry)
        )
        assert [(await router.send_chat()).status for _ in range(6)] == [200] * 6
    assert len(engine.request_heads) > 6
    assert [pod.health.failures for pod in router.app.fleet.engines] == [0]


async def test_ipv6_pod_is_reachable(routers, engines):
    try:
        engine = await engines.start(host="::1")
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    router = await routers.start(*build_backend_manifests("demo", engine))
    assert (await router.send_chat()).status == 200
    assert engine.requests[0].headers["Host"] == f"[::1]:{engine.port}"


@pytest.mark.parametrize(("trusted", "status"), [("system", 502), ("issuer", 200), ("other", 502)])
async def test_https_engine_is_verified_against_ca_file(
    routers, engines, tmp_path, trusted, status
):
    authority = trustme.CA()
    engine = await engines.start(tls=build_server_context(authority))
    ca_file = None if trusted == "system" else tmp_path / "ca.pem"
    if ca_file:
        (authority if trusted == "issuer" else trustme.CA()).cert_pem.write_to_path(ca_file)
    documents = build_backend_manifests("demo", engine, workloadPort={"port": engine.port, **HTTPS})
    router = await routers.start(*documents, engine_ca_file=ca_file)
    response = await router.send_chat(stream=True)
    assert response.status == status
    assert response.events[-1] == "[DONE]" if status == 200 else "TLS" in response.error["message"]


async def test_unaccepted_connection_fails_at_connect_timeout(routers):
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        address = listener.getsockname()
        for _ in range(3):  # With its backlog full, the kernel drops further attempts.
            filler = stack.enter_context(socket.socket())
            filler.setblocking(False)
            filler.connect_ex(address)
        pod = type("Pod", (), {"host": address[0], "port": address[1]})
        router = await routers.start(*build_backend_manifests("demo", pod), connect_timeout=0.05)
        response = await router.send_chat()
    assert response.status == 502
    assert "connect timeout after 0.05s" in response.error["message"]


async def test_connection_lost_before_send_fails_request(monkeypatch):
    loop = asyncio.get_running_loop()
    connect = loop.create_connection

    async def connect_with_delay(*arguments, **options):
        transport, connection = await connect(*arguments, **options)
        await wait_until(transport.is_closing)
        await asyncio.sleep(0)
        return transport, connection

    monkeypatch.setattr(loop, "create_connection", connect_with_delay)
    async with await asyncio.start_server(lambda _, w: w.close(), "127.0.0.1", 0) as server:
        pool = HostConnectionPool(*server.sockets[0].getsockname(), connect_timeout=30)
        with pytest.raises(UpstreamError, match="connection closed"):
            await pool.fetch("/", timeout=30, max_size=1)


@pytest.mark.skipif(not hasattr(socket, "TCP_KEEPIDLE"), reason="needs Linux")
async def test_tcp_keepalive_detects_dead_node_within_30_seconds(engines):
    engine = await engines.start()
    pool = HostConnectionPool(engine.host, engine.port)
    await pool.fetch("/health", timeout=30, max_size=1000)
    get_option = pool._idle[0].transport.get_extra_info("socket").getsockopt
    idle, interval, count = (
        get_option(socket.IPPROTO_TCP, name)
        for name in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT)
    )
    assert get_option(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert idle + interval * count <= 30
    pool.close()


def test_reset_received_with_data_fails_response():
    async def send_data_and_reset(listener):
        pool = HostConnectionPool(*listener.getsockname(), connect_timeout=30)
        request_task = asyncio.ensure_future(pool.fetch("/", timeout=30, max_size=100))
        loop = asyncio.get_running_loop()
        engine, _ = await loop.sock_accept(listener)
        with engine:
            await loop.sock_recv(engine, 1000)
            engine.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            engine.send(SSE_HEAD + encode_chunk(b"data: 1\n\n"))
        await request_task

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        with pytest.raises(UpstreamError, match=r"before the end|reset"):
            uvloop.run(send_data_and_reset(listener))  # The production event loop.


def test_failed_connect_leaves_no_reference_cycle():
    """Otherwise polls of many dead pods would trigger collections, which stall every stream."""

    def count_parsers():
        return sum(type(obj) is ResponseParser for obj in gc.get_objects())

    gc.disable()
    try:
        with socket.socket() as unlistening_socket:
            unlistening_socket.bind(("127.0.0.1", 0))
            before = count_parsers()
            for _ in range(3):
                with pytest.raises(UpstreamError):
                    uvloop.run(
                        HostConnectionPool(*unlistening_socket.getsockname()).send_request(
                            "GET", "/"
                        )
                    )
        assert count_parsers() <= before
    finally:
        gc.enable()
