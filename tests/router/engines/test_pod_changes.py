"""Pods that are Ready but cannot serve, or that partly restart, fail no request."""

import asyncio

import pytest

from testkit.disaggregated import deploy_disaggregated
from testkit.engine import ErrorStatus
from testkit.manifests import build_model_route, with_annotations
from testkit.router import build_backend_manifests
from testkit.wait import wait_until

FAST_POLLS = {"METRICS_SCRAPE_INTERVAL": "20ms"}
RESPONSES = "/v1/responses"
PREFIX = "modelserving.volcano.sh/"


def with_restarts(pod, containers, ready=True, **restart_counts):
    statuses = [{"name": name, "restartCount": count} for name, count in restart_counts.items()]
    conditions = [{"type": "Ready", "status": str(ready)}]
    status = pod["status"] | {"containerStatuses": statuses, "conditions": conditions}
    return pod | {"spec": {"containers": containers}, "status": status}


async def test_multi_node_followers_get_no_requests_and_are_reported(routers, engines):
    pods = await engines.start_pods(4, flavor="sglang")
    for follower in pods[2:]:
        follower.inject_fault(ErrorStatus(404, "Not Found"), polls=True)
    documents = build_backend_manifests("demo", *pods, inferenceEngine="SGLang")
    router = await routers.start(*documents, environment=FAST_POLLS)
    responses = await asyncio.gather(*(router.send_chat(content=f"{n}") for n in range(40)))
    assert {response.status for response in responses} == {200}
    await wait_until(
        lambda: sum(engine.polls.has_no_api for engine in router.app.fleet.engines) == 2
    )
    status = (await router.run_command("status")).output
    assert "2 of 4 pods are ready" in status
    assert "Pod default/demo-3: no inference API" in status
    await router.delete(*documents[:2])
    assert (await router.send_chat()).status == 503


async def test_request_that_reaches_a_follower_before_its_first_poll_is_retried(routers, engines):
    follower, _ = pods = await engines.start_pods(2)
    follower.inject_fault(ErrorStatus(404, "Not Found"))
    follower.inject_fault(ErrorStatus(500), polls=True)
    router = await routers.start(*build_backend_manifests("demo", *pods))
    assert {(await router.send_chat()).status for _ in range(4)} == {200}
    assert follower.requests


async def test_adapter_gets_503_while_its_only_pod_reloads_it(routers, engines):
    holder = await engines.start(adapters=("sql",))
    other = await engines.start("127.0.0.2", holder.port)
    route = build_model_route("demo", loraAdapters=["sql", "never-loaded"])
    router = await routers.start(
        *build_backend_manifests("demo", holder, other), route, environment=FAST_POLLS
    )
    await wait_until(lambda: all(engine.inventory.models for engine in router.app.fleet.engines))
    holder.adapters.remove("sql")
    for _ in range(3):
        response = await router.send_chat("sql")
        assert (response.status, response.headers["Retry-After"]) == (503, "1")
        await wait_until(
            lambda: not any(e.inventory.has_model("sql") for e in router.app.fleet.engines)
        )
    assert (await router.send_chat("never-loaded")).status == 404
    holder.adapters.add("sql")
    await wait_until(lambda: any(e.inventory.has_model("sql") for e in router.app.fleet.engines))
    assert (await router.send_chat("sql")).status == 200


@pytest.mark.parametrize(
    "containers",
    [
        [{"name": "engine"}, {"name": "sidecar"}],
        [{"name": "sidecar"}, {"name": "engine", "resources": {"limits": {"nvidia.com/gpu": 1}}}],
        [{"name": "sidecar"}, {"name": "engine", "command": ["vllm", "serve"]}],
    ],
)
async def test_sidecar_restart_keeps_engine_state(routers, engines, containers):
    pods = await engines.start_pods(3)
    documents = build_backend_manifests("demo", *pods)
    router = await routers.start(*documents)
    created = await router.post(RESPONSES, {"model": "demo", "input": "Hello " * 200})
    follow_up = {"model": "demo", "input": "More", "previous_response_id": created.json["id"]}
    blocks = await router.get_metric("kthena_router_prefix_cache_entries")

    await router.apply(
        *(
            with_restarts(p, containers, bool(not e.requests), engine=0, sidecar=1)
            for p, e in zip(documents, pods, strict=False)
        )
    )
    assert (await router.post(RESPONSES, follow_up)).status == 503
    await router.apply(*(with_restarts(p, containers, engine=0, sidecar=1) for p in documents[:3]))
    assert await router.get_metric("kthena_router_prefix_cache_entries") == blocks > 0
    assert {(await router.post(RESPONSES, follow_up)).status for _ in range(6)} == {200}

    await router.apply(*(with_restarts(p, containers, engine=1, sidecar=1) for p in documents[:3]))
    assert await router.get_metric("kthena_router_prefix_cache_entries") == 0
    # These engines kept their responses, as one with a store on disk would.
    assert {(await router.post(RESPONSES, follow_up)).status for _ in range(6)} == {200}


async def list_pairs(pair, revisions, request_count=40):
    """Give each pod a revision, a role hash and its revision's hashes. Return the pairs used."""
    for pod, (revision, role_hash, role_hashes) in zip(pair.pods.values(), revisions, strict=True):
        pod["metadata"]["labels"] |= {
            f"{PREFIX}revision": revision,
            f"{PREFIX}role-template-hash": role_hash,
        }
        pod["metadata"]["annotations"] = (
            {"inferlane/role-hashes": role_hashes} if role_hashes else {}
        )
    await pair.router.apply(*pair.pods.values())
    chats = (pair.router.send_chat(content=f"{n}", max_tokens=3) for n in range(request_count))
    assert {response.status for response in await asyncio.gather(*chats)} == {200}
    lines = await pair.router.read_access_log(request_count)
    return {(int(line["prefill_pod"][-1]), int(line["selected_pod"][-1])) for line in lines}


OLD_PREFILL, NEW_PREFILL = ("a", "p1", ""), ("b", "p2", "")
OLD_DECODE, NEW_DECODE = ("a", "d1", ""), ("b", "d2", "")


@pytest.mark.parametrize(
    ("groups", "revisions", "expected"),
    [
        (["ppdd"], [OLD_PREFILL, NEW_PREFILL, OLD_DECODE, NEW_DECODE], {(1, 3), (2, 4)}),
        (["pdd"], [OLD_PREFILL, OLD_DECODE, NEW_DECODE], {(1, 2)}),
        (["pd", "pd"], [OLD_PREFILL, NEW_DECODE, OLD_PREFILL, OLD_DECODE], {(3, 4)}),
        (["pd"], [OLD_PREFILL, NEW_DECODE], {(1, 2)}),
        # Only the decode role has changed, so the prefill pod belongs to both revisions.
        (["pdd"], [OLD_PREFILL, OLD_DECODE, ("b", "d2", "p1,d2")], {(1, 2), (1, 3)}),
        (["ppd"], [OLD_PREFILL, ("b", "p1", ""), NEW_DECODE], {(1, 3), (2, 3)}),
    ],
)
async def test_pairs_stay_within_a_revision_if_there_is_one(
    routers, engines, groups, revisions, expected
):
    pair = await deploy_disaggregated(engines, routers, "nixl", groups, step=0.01)
    assert await list_pairs(pair, revisions) == expected


async def test_pair_and_continuation_use_one_version_of_an_adapter(routers, engines):
    pair = await deploy_disaggregated(
        engines,
        routers,
        "nixl",
        ["pdd"],
        settings={"environment": FAST_POLLS},
        adapters=("sql",),
        step=0.01,
    )
    router = pair.router
    await router.apply(
        with_annotations(build_model_route("demo", loraAdapters=["sql"]), continue_streams="true")
    )
    pair.decodes[1].adapters.paths["sql"] = "org/sql-v2"
    await wait_until(
        lambda: (
            "org/sql-v2"
            in {
                e.inventory.models and e.inventory.models.metadata["sql"].root
                for e in router.app.fleet.engines
            }
        )
    )
    responses = await asyncio.gather(*(router.send_chat("sql", f"{n}") for n in range(10)))
    assert {r.json["system_fingerprint"] for r in responses} == {pair.decodes[0].options.name}

    async with router.open_stream("sql", max_tokens=500) as stream:
        await stream.content.readuntil(b"This")
        pair.prefill.adapters.paths["sql"] = "org/sql-v2"
        await wait_until(
            lambda: (
                [e.inventory.models.metadata["sql"].root for e in router.app.fleet.engines].count(
                    "org/sql-v2"
                )
                == 2
            )
        )
        await pair.decodes[0].kill()
        assert b"stream_interrupted" in await stream.read()
    assert not pair.decodes[1].requests
