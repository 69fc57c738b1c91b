"""A request body is freed when its response starts, without the garbage collector.

Collections are rare, so a body in a reference cycle would escape the memory budget for minutes.
"""

import gc
import json
import tracemalloc

import pytest

from router.context import Attempt, RequestContext
from testkit import engine as engine_module
from testkit.engine import ErrorStatus, Hang, Reset, StreamError
from testkit.manifests import with_annotations
from testkit.router import CHAT, build_backend_manifests, build_chat_body
from testkit.wait import wait_until
from testkit.wire import build_raw_request, connect

pytestmark = pytest.mark.compiled_only

TRACEBACK_DEPTH = 12  # Enough to reach the engine's frame from its JSON decoder.
BODY_SIZE = 500_000
BODY = json.dumps(build_chat_body(stream=True, pad="x" * BODY_SIZE)).encode()


@pytest.fixture(autouse=True)
def disable_gc():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def trace_memory():
    tracemalloc.start(TRACEBACK_DEPTH)
    yield
    tracemalloc.stop()


def count_live_requests():
    return sum(type(obj) in (RequestContext, Attempt) for obj in gc.get_objects())


def find_body_allocations():
    """Return the live allocations larger than `BODY_SIZE`, except the engine's own copies.

    Compiled modules have no Python frames, so a traceback can identify only the engine's copies.
    """
    return [
        trace
        for trace in tracemalloc.take_snapshot().traces
        if trace.size > BODY_SIZE
        and all(frame.filename != engine_module.__file__ for frame in trace.traceback)
    ]


async def wait_until_body_freed():
    return await wait_until(lambda: not find_body_allocations(), timeout=10)


@pytest.mark.parametrize(
    ("body", "status"),
    [(BODY[:-1], 400), (BODY.replace(b"demo", b"else"), 404), (BODY, 502)],
    ids=["malformed", "unknown model", "unreachable"],
)
@pytest.mark.usefixtures("trace_memory")
async def test_failed_request_frees_body(routers, engines, body, status):
    engine = await engines.start()
    await engine.kill()
    router = await routers.start(*build_backend_manifests("demo", engine))
    assert (await router.post(CHAT, data=body)).status == status
    assert await wait_until_body_freed()


@pytest.mark.parametrize(
    "fault", [ErrorStatus(500), Reset(), Hang()], ids=["5xx", "reset", "timeout"]
)
@pytest.mark.usefixtures("trace_memory")
async def test_stream_does_not_retain_body_of_failed_attempt(routers, engines, fault):
    engine = await engines.start()
    policy = {"timeout": "300ms", "retry": {"attempts": 20, "retryInterval": "1ms"}}
    router = await routers.start(*build_backend_manifests("demo", engine, trafficPolicy=policy))
    await router.send_chat()  # Leaves a connection in the pool.
    engine.inject_fault(fault, times=2)
    engine.inject_fault(Hang(after_events=2))
    async with router.session.post(router.url + CHAT, data=BODY) as stream:
        assert stream.status == 200
        assert await wait_until_body_freed()


@pytest.mark.usefixtures("trace_memory")
async def test_client_disconnect_frees_body(routers, engines):
    engine = await engines.start()
    engine.inject_fault(Hang())
    router = await routers.start(*build_backend_manifests("demo", engine))
    async with connect(router) as (_, writer):
        writer.write(build_raw_request(BODY))
        await wait_until(lambda: engine.requests)
        assert find_body_allocations()  # The body is retained for a retry.
    assert await wait_until_body_freed()


@pytest.mark.parametrize(
    "fault", [None, ErrorStatus(500), Reset(), Reset(3), StreamError(500, 3)], ids=str
)
@pytest.mark.parametrize("continuing", [False, True])
async def test_request_is_freed_without_garbage_collector(routers, engines, continuing, fault):
    engine = await engines.start()
    *backend, route = build_backend_manifests("demo", engine)
    route = with_annotations(route, continue_streams=str(continuing))
    router = await routers.start(*backend, route, restore_model_name=continuing)
    before = count_live_requests()
    for stream in (False, True) * 5:
        engine.inject_fault(fault, times=1)
        await router.send_chat(stream=stream)
    await router.wait_until_idle()
    await wait_until(lambda: count_live_requests() <= before, timeout=10)


async def test_keep_alive_and_watchdog_release_ended_stream(routers, engines):
    engine = await engines.start()
    engine.inject_fault(Hang())
    router = await routers.start(
        *build_backend_manifests("demo", engine), stream_keep_alive=0.3, watchdog_timeout_divisor=10
    )
    before = count_live_requests()
    async with connect(router) as (reader, writer):
        writer.write(build_raw_request(BODY))
        await reader.readuntil(b": keep-alive")
    await wait_until(lambda: count_live_requests() <= before, timeout=10)
