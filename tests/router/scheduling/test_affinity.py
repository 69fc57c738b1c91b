"""Prefix, session and stored-response affinity, through a whole router."""

import asyncio

import pytest

from testkit import manifests
from testkit.engine import ErrorStatus, Hang
from testkit.router import build_backend_manifests
from testkit.wait import wait_until

RESPONSES = "/v1/responses"
MATCH_RATIO_SUM = "kthena_router_prefix_cache_match_ratio_sum"
LONG_PROMPT = "All work and no play. " * 300


def get_only_used_pod(pods, request_count):
    [pod] = [pod for pod in pods if pod.requests]
    assert len(pod.requests) == request_count
    return pod


async def create_response(router, headers=None, **fields):
    return await router.post(RESPONSES, {"model": "demo", "input": "hi", **fields}, headers=headers)


def build_image_content(data):
    return [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data * 5000}"}}]


@pytest.mark.parametrize(
    ("first", "second", "is_match"),
    [
        ({}, {}, True),
        ({"cache_salt": "a"}, {"cache_salt": "a"}, True),
        ({"cache_salt": "a"}, {"cache_salt": "b"}, False),
        ({"cache_salt": "a"}, {}, False),
        ({}, {"model": "sql"}, False),
        ({}, {"tools": [{"type": "function", "function": {"name": "f"}}]}, False),
        ({"content": build_image_content("A")}, {"content": build_image_content("A")}, True),
        ({"content": build_image_content("A")}, {"content": build_image_content("B")}, False),
    ],
)
async def test_prompts_match_only_where_an_engine_could_reuse_them(
    routers, engines, first, second, is_match
):
    *documents, _ = build_backend_manifests("demo", await engines.start(adapters=("sql",)))
    router = await routers.start(
        *documents, manifests.build_model_route("demo", loraAdapters=["sql"])
    )
    for fields in first, second:
        assert (await router.send_chat(**{"content": LONG_PROMPT} | fields)).status == 200
    assert await router.get_metric(MATCH_RATIO_SUM) == is_match


@pytest.mark.parametrize("stream", [True, False])
async def test_each_conversation_returns_to_its_pod(routers, engines, stream):
    pods = await engines.start_pods(4)
    router = await routers.start(*build_backend_manifests("demo", *pods))
    for turn in range(1, 4):
        for topic in range(12):
            await router.send_chat(
                content=f"{topic} {LONG_PROMPT * turn}", stream=stream, user=f"{topic}"
            )
    topics = [{request.json["user"] for request in pod.requests} for pod in pods]
    assert sum(map(len, topics)) == 12
    assert max(map(len, topics)) < 12


@pytest.mark.parametrize("header", ["X-Session-ID", "X-Conversation"])
async def test_a_session_header_keeps_unrelated_prompts_on_one_pod(routers, engines, header):
    pods = await engines.start_pods(3)
    config = None if header == "X-Session-ID" else {"scheduler": {"sessionHeader": header}}
    router = await routers.start(*build_backend_manifests("demo", *pods), config=config)
    for n in range(6):
        await router.send_chat(content=f"{n} {LONG_PROMPT}", headers={header.lower(): "s"})
    session_pod = get_only_used_pod(pods, 6)
    session_pod.inject_fault(ErrorStatus(503))
    assert (await router.send_chat(headers={header: "s"})).status == 200


@pytest.mark.parametrize("stream", [True, False])
async def test_requests_with_a_response_id_go_to_the_pod_that_created_it(routers, engines, stream):
    pods = await engines.start_pods(3)
    router = await routers.start(*build_backend_manifests("demo", *pods))
    created = await create_response(router, stream=stream)
    response_id = (created.events[0]["response"] if stream else created.json)["id"]
    follow_ups = await asyncio.gather(
        *(create_response(router, previous_response_id=response_id) for _ in range(6))
    )
    for response in follow_ups:
        assert (await router.get(f"{RESPONSES}/{response.json['id']}?x=1")).json == response.json
    await router.post(f"{RESPONSES}/{response_id}/cancel")
    await router.request("DELETE", f"{RESPONSES}/{response_id}")
    assert [r.method for r in get_only_used_pod(pods, 15).requests[-3:]] == [
        "GET",
        "POST",
        "DELETE",
    ]


async def test_a_previous_response_overrides_the_weights_of_a_split(routers, engines):
    old, new = await engines.start(), await engines.start()
    documents = (
        *build_backend_manifests("old", old, model="demo")[:-1],
        *build_backend_manifests("new", new, model="demo")[:-1],
    )
    router = await routers.start(*documents, manifests.build_model_route("demo", "old", "new"))
    response_id = (await create_response(router)).json["id"]
    for _ in range(12):
        await create_response(router, previous_response_id=response_id)
    get_only_used_pod([old, new], 13)


async def test_a_retry_stays_on_the_only_pod_that_has_the_response(routers, engines):
    pods = await engines.start_pods(3)
    router = await routers.start(*build_backend_manifests("demo", *pods))
    response_id = (await create_response(router)).json["id"]
    get_only_used_pod(pods, 1).inject_fault(ErrorStatus(503), times=1)
    assert (await router.get(f"{RESPONSES}/{response_id}")).status == 200
    get_only_used_pod(pods, 3)


async def test_response_of_a_deleted_pod_gets_another_engines_404(routers, engines):
    pods = await engines.start_pods(2)
    documents = build_backend_manifests("demo", *pods)
    router = await routers.start(*documents)
    response_id = (await create_response(router)).json["id"]
    await router.delete(documents[pods.index(get_only_used_pod(pods, 1))])
    assert (await router.get(f"{RESPONSES}/{response_id}")).status == 404
    assert [len(pod.requests) for pod in pods] == [1, 1]


@pytest.mark.parametrize(
    ("method", "path", "status", "code"),
    [
        ("GET", "/resp_unknown", 404, "response_not_found"),
        ("GET", "/resp_unknown/other", 404, "unknown_path"),
        ("PUT", "/resp_unknown", 405, "method_not_allowed"),
    ],
)
async def test_invalid_stored_response_request_is_rejected(
    routers, engines, method, path, status, code
):
    engine = await engines.start()
    router = await routers.start(*build_backend_manifests("demo", engine))
    response = await router.request(method, RESPONSES + path)
    assert (response.status, response.error["code"], engine.requests) == (status, code, [])


async def test_a_previous_response_id_must_be_a_string(routers, engines):
    router = await routers.start(*build_backend_manifests("demo", await engines.start()))
    response = await create_response(router, previous_response_id=["resp_1"])
    assert (response.status, response.error["param"]) == (400, "previous_response_id")


@pytest.mark.parametrize("recreated", [True, False])
async def test_server_deleted_between_attempts_fails_the_request_with_502(
    routers, engines, recreated
):
    engine = await engines.start()
    pod, server, route = build_backend_manifests("demo", engine)
    router = await routers.start(pod, server, route)
    engine.inject_fault(Hang(after_events=0), times=1)
    pending = asyncio.create_task(router.send_chat(stream=True))
    await wait_until(lambda: engine.requests)
    await router.delete(server)
    if recreated:
        await router.apply(server)
    engine.reset_connections()
    assert (await pending).status == 502
    assert (await router.send_chat()).status == (200 if recreated else 503)
