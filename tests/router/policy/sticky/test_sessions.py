"""`trafficPolicy.sessionSticky` on one replica."""

import json

import pytest

from router.context import FailureKind
from testkit.issuer import Issuer
from testkit.router import CHAT, build_backend_manifests, build_chat_body
from testkit.scheduling import (
    InFlightRequest,
    SchedulerHarness,
    build_scheduler_config,
    generate_prompt,
    run_without_awaiting,
)


def build_sticky_policy(*sources, **spec):
    source_specs = [dict(zip(("type", "name"), s.split(" ", 1), strict=True)) for s in sources]
    return {"sessionSticky": {"sources": source_specs, **spec}}


POLICY = build_sticky_policy("Header x-user", sessionAffinitySeconds=60)
PAIRS = [(group, role) for group in "ab" for role in ("prefill", "prefill", "decode", "decode")]


def send_request(harness, user="ann", prompt=b"hi", **options):
    context = harness.admit_request(prompt, **options)
    context.request.headers["X-User"] = user
    return InFlightRequest(harness, context)


def send_pair(harness, **options):
    prefill = send_request(harness, **options)
    decode = run_without_awaiting(
        harness.director.get_decode_attempt(prefill.context, prefill.attempt)
    )
    return prefill.pod, harness.pod_indexes[decode.engine]


@pytest.mark.parametrize("pods", [3, 60])
@pytest.mark.parametrize("config", [None, build_scheduler_config(least_request=1)])
def test_session_keeps_its_pod_regardless_of_load(pods, config):
    harness = SchedulerHarness(pods, config, policy=POLICY)
    assert len({send_request(harness, prompt=generate_prompt(n, 8000)).pod for n in range(30)}) == 1
    assert len({send_request(harness, "", generate_prompt(n, 8000)).pod for n in range(30, 60)}) > 1


def test_binding_is_renewed_by_use_and_expires_when_idle():
    harness = SchedulerHarness(2, policy=POLICY)
    bound_pod = send_request(harness).pod
    for _ in range(3):
        harness.now += 59
        assert send_request(harness).pod == bound_pod
    harness.now += 61
    assert send_request(harness).pod != bound_pod


def test_same_key_gives_each_tenant_a_separate_session():
    harness = SchedulerHarness(2, policy=POLICY)
    assert {send_request(harness, tenant="a").pod, send_request(harness, tenant="b").pod} == {0, 1}


@pytest.mark.parametrize("loss", ["unready", "filtered", "failed"])
def test_session_is_rebound_when_its_pod_is_unavailable(loss):
    harness = SchedulerHarness(3, build_scheduler_config("least-request"), policy=POLICY)
    first = send_request(harness)
    if loss == "unready":
        harness.create_pods(3, unready=[first.pod])
    elif loss == "filtered":
        harness.apply_metrics(first.pod, waiting=50, running=1)
    else:
        first.fail_attempt(FailureKind.SERVER_ERROR)
    moved = (
        InFlightRequest(harness, first.context).pod
        if loss == "failed"
        else send_request(harness).pod
    )
    assert moved != first.pod
    harness.create_pods(3)
    harness.apply_metrics(first.pod, waiting=0, running=0)
    assert {send_request(harness).pod for _ in range(5)} == {moved}


@pytest.mark.parametrize("lost", [0, 1])
def test_losing_either_pod_of_a_pair_rebinds_both(lost):
    harness = SchedulerHarness(PAIRS, policy=POLICY)
    [pair] = {send_pair(harness, prompt=generate_prompt(n, 8000)) for n in range(8)}
    harness.create_pods(PAIRS, unready=[pair[lost]])
    [moved] = {send_pair(harness, prompt=generate_prompt(n, 8000)) for n in range(8, 16)}
    assert set(moved).isdisjoint(pair)  # The remaining pod is the busiest of its role.
    assert PAIRS[moved[0]][0] == PAIRS[moved[1]][0]


def test_concurrent_first_requests_share_a_pair_and_decode_only_request_keeps_it():
    harness = SchedulerHarness(PAIRS, policy=POLICY)
    prefills = [send_request(harness, prompt=generate_prompt(n, 8000)) for n in range(4)]
    decodes = [
        run_without_awaiting(harness.director.get_decode_attempt(p.context, p.attempt))
        for p in prefills
    ]
    [pair] = {
        (p.pod, harness.pod_indexes[d.engine]) for p, d in zip(prefills, decodes, strict=True)
    }
    assert send_request(harness, path="/v1/embeddings").pod == pair[1]
    assert send_pair(harness) == pair


async def test_key_is_first_non_empty_source(engines, routers):
    pods = await engines.start_pods(2)
    policy = build_sticky_policy("Header X-USER", "Query s id", "Cookie sid", "JWTClaim team")
    async with Issuer() as issuer:
        documents = build_backend_manifests("demo", *pods, trafficPolicy=policy)
        router = await routers.start(*documents, config={"auth": issuer.config})

        async def count_picks(query="", team=None, **headers):
            headers["Authorization"] = f"Bearer {issuer.create_token(team=team)}"
            assert (
                await router.post(CHAT + query, build_chat_body(), headers=headers)
            ).status == 200
            results = ("new", "kept")
            return [
                await router.get_metric("inferlane_sticky_picks_total", result=r) for r in results
            ]

        assert await count_picks("?s+id=", Cookie="other=é 7") == [0, 0]
        assert await count_picks("?s+id=x", team="y", Cookie="sid=z", **{"x-user": "é 7"}) == [1, 0]
        assert await count_picks("?a&s+id=%C3%A9+7", Cookie="sid=z", **{"x-user": ""}) == [1, 1]
        assert await count_picks(team="y", Cookie='odd{; a=b c; sid="é 7"') == [1, 2]
        assert await count_picks(team="é 7") == [1, 3]
        assert await count_picks(team=7) == [2, 3]
    assert max(len(pod.requests) for pod in pods) >= 4


async def test_explain_shows_tenant_binding_without_creating_one(engines, routers, tmp_path):
    pods = await engines.start_pods(2)
    keys = tmp_path / "keys.yaml"
    keys.write_text(json.dumps({"keys": [{"tenant": t, "key": f"sk-{t}"} for t in "ab"]}))
    documents = build_backend_manifests(
        "demo", *pods, trafficPolicy=build_sticky_policy("Query user", "JWTClaim sub")
    )
    router = await routers.start(*documents, config={"auth": {"apiKeysFile": str(keys)}})

    async def run_explain(tenant, query="?user=ann"):
        arguments = f"--path={CHAT}{query}", "-H", f"X-Api-Key: sk-{tenant}"
        return (await router.run_command("explain", "demo", *arguments)).output

    assert "no key in: Query user, JWTClaim sub" in await run_explain("a", "")
    assert "with a valid credential" in (await router.run_command("explain", "demo")).output
    for _ in range(2):
        assert "not bound yet" in await run_explain("a")
    await router.post(f"{CHAT}?user=ann", build_chat_body(), headers={"X-Api-Key": "sk-a"})
    bound_pod = 0 if pods[0].requests else 1
    assert f"is bound to demo-{bound_pod}\n" in await run_explain("a")
    assert f"would be routed to pod demo-{bound_pod}" in await run_explain("a")
    assert "not bound yet" in await run_explain("b")
    await router.delete(documents[bound_pod])
    assert "would be rebound" in await run_explain("a")
    assert "always empty without auth.jwksUri" in (await router.run_command("status")).output
