"""An idle stream gets SSE keep-alive comments, which clients ignore."""

import asyncio

import anthropic
import openai
import pytest

from datastore.spec import validate
from router.config import RouterConfig
from testkit.engine import ErrorStatus, Hang
from testkit.manifests import with_annotations
from testkit.router import build_backend_manifests, build_chat_body
from testkit.wait import wait_until

COMMENT = b": keep-alive\n\n"
MESSAGES = build_chat_body()["messages"]


@pytest.fixture
async def engine(engines):
    return await engines.start()


@pytest.fixture
async def router(routers, engine):
    return await routers.start(*build_backend_manifests("demo", engine), stream_keep_alive=0.05)


@pytest.mark.parametrize("after_events", [None, 3])
async def test_idle_stream_gets_comments_and_then_response(router, engine, after_events):
    expected = await router.send_chat(stream=True)
    engine.inject_fault(Hang(after_events))
    async with router.open_stream() as stream:
        assert (stream.content_type, "X-Request-Id" in stream.headers) == (
            "text/event-stream",
            True,
        )
        start = b"".join([await stream.content.readuntil(COMMENT) for _ in range(3)])
        await wait_until(lambda: engine.open_request_count)
        engine.release_hung_requests()
        body = start + await stream.content.read()
    assert (body.count(b"data: "), body[-14:]) == (len(expected.events), b"data: [DONE]\n\n")


async def test_stream_held_for_scale_up_gets_comments(routers, engine):
    pod, server, route = build_backend_manifests("demo", engine)
    router = await routers.start(
        with_annotations(server, hold_timeout="1m"), route, stream_keep_alive=0.05
    )
    async with router.open_stream() as stream:
        await stream.content.readuntil(COMMENT)
        await router.apply(pod)
        assert (await stream.content.read()).endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize(("stream", "interval"), [(False, 0.01), (True, 0)])
async def test_no_comments_for_unary_request_or_zero_interval(routers, engines, stream, interval):
    engine = await engines.start(step=0.1)
    router = await routers.start(
        *build_backend_manifests("demo", engine), stream_keep_alive=interval
    )
    response = await router.send_chat(stream=stream, max_tokens=3)
    assert (response.status, b"keep-alive" in response.body) == (200, False)


async def read_with_sdk(router, api, engine):
    openai_client = openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="k", max_retries=0)
    anthropic_client = anthropic.AsyncAnthropic(base_url=router.url, api_key="k", max_retries=0)
    async with openai_client, anthropic_client:
        if api == "chat":
            stream_manager = openai_client.chat.completions.stream(model="demo", messages=MESSAGES)
        elif api == "responses":
            stream_manager = openai_client.responses.stream(model="demo", input="Hi")
        else:
            stream_manager = anthropic_client.messages.stream(
                model="demo", messages=MESSAGES, max_tokens=9
            )
        async with stream_manager as stream:  # Only a comment can have flushed the headers.
            await wait_until(lambda: engine.open_request_count)
            engine.release_hung_requests()
            event_types = ("content.delta", "response.output_text.delta", "text")
            events = [event async for event in stream if event.type in event_types]
            return "".join(getattr(event, "text", None) or event.delta for event in events)


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_sdks_ignore_comments_and_request_is_still_retried(router, engine, api):
    engine.inject_fault(Hang(then=ErrorStatus(500)), times=1)
    text = await read_with_sdk(router, api, engine)
    assert (text[:17], len(engine.requests)) == ("This answer comes", 2)


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_failure_after_comment_raises_in_sdks(router, engine, api):
    engine.inject_fault(Hang(then=ErrorStatus(400, "too long")))
    with pytest.raises((openai.APIError, anthropic.APIError), match="too long"):
        await read_with_sdk(router, api, engine)
    [line] = await router.read_access_log()
    assert (line["upstream_status_code"], line["error"]["type"]) == (400, "upstream_response")


async def start_busy_router(routers, engine, max_wait):
    """Return a router whose only slot is in use, and the task of the request that uses it."""
    config = {"queue": {"enabled": True, "maxInFlightPerPod": 1, "maxWait": max_wait}}
    router = await routers.start(
        *build_backend_manifests("demo", engine), config=config, stream_keep_alive=0.05
    )
    engine.inject_fault(Hang(), times=1)
    blocker = asyncio.create_task(router.send_chat())
    await wait_until(lambda: engine.open_request_count)
    return router, blocker


async def test_stream_that_times_out_in_the_queue_gets_503_before_any_header(routers, engine):
    router, blocker = await start_busy_router(routers, engine, "300ms")
    response = await router.send_chat(stream=True)
    assert (response.status, response.headers["Retry-After"]) == (503, "1")
    blocker.cancel()


async def test_stream_whose_headers_are_sent_outlasts_max_wait(routers, engine):
    router, blocker = await start_busy_router(routers, engine, "5m")
    async with router.open_stream() as stream:
        await stream.content.readuntil(COMMENT)
        queue = {"enabled": True, "maxInFlightPerPod": 1, "maxWait": "1ms"}
        await router.app.reconfigure(validate(RouterConfig, {"queue": queue}))
        for line in router.app.director.flow_control._by_server.values():
            for waiter in line.items:
                waiter.wake()
        await stream.content.readuntil(COMMENT)
        engine.release_hung_requests()
        assert (await stream.content.read()).endswith(b"data: [DONE]\n\n")
    await blocker


async def test_failure_after_a_comment_counts_with_its_own_status(routers, engine):
    _, server, route = build_backend_manifests("demo", engine)
    documents = with_annotations(server, hold_timeout="300ms"), route
    router = await routers.start(*documents, stream_keep_alive=0.05)
    response = await router.send_chat(stream=True)
    assert (response.status, response.events[-1]["error"]["code"]) == (200, "hold_timeout")
    assert (await router.read_access_log())[0]["status_code"] == 503
    assert await router.get_metric("kthena_router_requests_total", status_code="503") == 1
