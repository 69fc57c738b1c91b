"""Requests through a router that watches a real API server, under object changes and faults."""

import asyncio
import math
from contextlib import aclosing

import pytest

from controller.kube.client import KubeClient
from controller.kube.errors import ApiError
from controller.routing.cluster import ClusterSource
from controller.routing.kinds import ROUTED_KINDS
from datastore.meta import Key
from testkit.cluster import build_rbac_rule, get_condition
from testkit.engine import Hang
from testkit.manifests import (
    build_model_route,
    build_model_server,
    build_pod_status,
    build_static_server,
    start_pod,
)
from testkit.valkey import Valkey
from testkit.wait import wait_until

WATCH_COUNT = sum(routed.is_enabled(None) for routed in ROUTED_KINDS)
DEMO = {"app": "demo"}


@pytest.fixture
def start_replica(cluster, background, routers):
    async def start(kubeconfig=None, environment=None, source=None, **limits):
        connection = KubeClient.connect(kubeconfig or cluster.kubeconfig, **limits)
        client = await background.enter_manager(connection)
        router = await routers.start(
            create_source=lambda runtime: ClusterSource(
                client,
                runtime.table,
                runtime.controller_metrics,
                namespace=cluster.namespace,
                **source or {},
            ),
            environment=environment,
        )
        await wait_until(lambda: router.app.listener.is_ready)
        return router

    return start


@pytest.fixture
async def engine_pair(cluster, engines):
    """Two engines behind the route `demo`. Only the first has a pod."""
    first, second = await engines.start_pods(2)
    await cluster.apply(build_model_server("demo", port=first.port), build_model_route("demo"))
    await start_pod(cluster, "first", DEMO, first.host)
    return first, second


async def wait_for_status(router, status, model="demo"):
    async def has_status():
        return (await router.send_chat(model)).status == status

    await wait_until(has_status)


async def assert_routes_only_to(router, engine, *others):
    """Wait until the router has one endpoint, this engine, and check that requests agree."""
    fleet = router.app.fleet
    await wait_until(
        lambda: [e.endpoint.host for e in fleet.engines if e.is_ready] == [engine.host]
    )
    before = [len(other.requests) for other in (engine, *others)]
    assert [(await router.send_chat()).status for _ in range(10)] == [200] * 10
    assert [len(other.requests) for other in (engine, *others)] == [before[0] + 10, *before[1:]]


async def watch_changes(cluster, kind, since):
    resource = await cluster.get_resource(kind)
    watch = cluster.client.watch(resource, cluster.namespace, {}, since, idle_timeout=120)
    async with aclosing(watch):
        async for change, document in watch:
            if change != "BOOKMARK":
                yield document


async def test_request_after_ready_condition_is_always_served(cluster, engines, start_replica):
    engine, router = await engines.start(), await start_replica()
    for number in range(15):
        name = f"model-{number}"
        route = await cluster.apply(build_model_route(name))
        server = build_model_server(name, port=engine.port, model="demo")
        backend = asyncio.gather(cluster.apply(server), start_pod(cluster, name, {"app": name}))
        updates = watch_changes(cluster, "ModelRoute", route["metadata"]["resourceVersion"])
        async with aclosing(updates):
            while get_condition(await anext(updates), "Ready").get("status") != "True":
                pass
        assert (await router.send_chat(name)).status == 200
        await backend


async def test_status_never_describes_another_generation_during_selector_edits(
    cluster, start_replica
):
    """Generation G selects G % 5 pods, so each stored status shows what it was computed from."""

    def build_server(generation):
        return build_model_server("demo", {f"one-of-{generation % 5}": "yes"})

    for number in range(1, 5):
        await start_pod(cluster, f"pod-{number}", {f"one-of-{n}": "yes" for n in range(number, 5)})
    created = await cluster.apply(build_server(1))
    router = await start_replica()
    for generation in range(2, 302):
        await cluster.apply(build_server(generation))
        if generation % 30 == 0:  # Force some status writes between the edits.
            await cluster.wait_for_condition("ModelServer", "demo", "Ready", "False")

    status, written = None, []
    history = watch_changes(cluster, "ModelServer", created["metadata"]["resourceVersion"])
    async with aclosing(history):
        while written[-1:] != [301]:
            server = await anext(history)
            if server.get("status") != status:
                status, generation = server["status"], server["metadata"]["generation"]
                assert status["matchedReplicas"] == status["readyReplicas"] == generation % 5
                observed = {
                    entry["observedGeneration"] for entry in (status, *status["conditions"])
                }
                assert observed == {generation}
                written.append(generation)
    assert 10 < len(written) < 301
    assert await router.get_metric("inferlane_status_writes_total", result="failed") == 0


async def test_new_pod_is_routable_while_status_writes_are_forbidden(
    cluster, engine_pair, start_replica, caplog
):
    read_rule = build_rbac_rule("get list watch", "pods", "modelroutes", "modelservers")
    lease_rule = build_rbac_rule("get create update", "leases")
    router = await start_replica(
        cluster.write_kubeconfig(await cluster.create_token("router", read_rule, lease_rule))
    )
    await wait_until(lambda: "grant the verb patch on modelservers/status" in caplog.text)

    await start_pod(cluster, "second", DEMO, engine_pair[1].host)
    await cluster.delete("Pod", "first")
    await assert_routes_only_to(router, engine_pair[1], engine_pair[0])
    assert "status" not in await cluster.get("ModelServer", "demo")
    assert await router.get_metric("inferlane_status_writes_total", result="failed") > 0

    status_rule = build_rbac_rule("patch", "modelroutes/status", "modelservers/status")
    await cluster.grant_rules("router", read_rule, lease_rule, status_rule)
    await cluster.wait_for_condition("ModelRoute", "demo", "Ready")


async def test_new_pod_is_routable_while_status_writes_hang(
    cluster, front, engine_pair, start_replica
):
    holds = [
        front.block_requests("patch", f"{kind}/status") for kind in ("modelservers", "modelroutes")
    ]
    router = await start_replica(front.kubeconfig, timeout=3600)
    await asyncio.gather(*(hold.arrived.wait() for hold in holds))

    await start_pod(cluster, "second", DEMO, engine_pair[1].host)
    await cluster.delete("Pod", "first")
    await assert_routes_only_to(router, engine_pair[1], engine_pair[0])
    assert not await cluster.list_writes()


async def test_no_readiness_or_writes_until_every_kind_is_listed(
    cluster, front, background, engine_pair, start_replica
):
    pods = front.block_requests("list", "pods")
    starting = background.start(start_replica(front.kubeconfig))
    await wait_until(
        lambda: front.get_calls("watch", "modelservers") and front.get_calls("watch", "modelroutes")
    )
    assert not starting.done()

    pods.release.set()
    await cluster.wait_for_condition("ModelRoute", "demo", "Ready")
    await cluster.wait_for_condition("ModelServer", "demo", "Ready")
    sent = [{"status": event["requestObject"][1]["value"]} for event in await cluster.list_writes()]
    assert [get_condition(status, "Ready")["status"] for status in sent] == ["True", "True"]


async def test_standby_replica_routes_and_computes_status_without_writing(
    cluster, front, engine_pair, start_replica
):
    await start_replica()
    await cluster.wait_for_condition("ModelServer", "demo", "Ready")
    standby = await start_replica(front.kubeconfig)
    await start_pod(cluster, "second", DEMO, engine_pair[1].host)
    await cluster.delete("Pod", "first")
    await assert_routes_only_to(standby, engine_pair[1], engine_pair[0])

    report = standby.runtime.table.controllers["ModelRoute"].reports.get(
        Key(cluster.namespace, "demo")
    )
    assert report.status.get_condition("Ready").status is True
    assert {call.verb for call in front.calls} <= {"list", "watch", "get"}


@pytest.mark.parametrize(
    "fault",
    [b'{"type":"MODIFIED","obj', b'{"type":"ERROR","object":{"code":410}}\n', 410, 429, 503],
)
async def test_no_request_fails_while_watches_break_and_recover(
    cluster, front, engine_pair, start_replica, fault
):
    router = await start_replica(front.kubeconfig)
    await wait_until(lambda: front.watch_count == WATCH_COUNT)
    for resource in ("pods", "modelservers", "modelroutes") if isinstance(fault, int) else ():
        front.reject_requests("watch", resource, fault)
    await front.end_watches(fault if isinstance(fault, bytes) else b"")
    await start_pod(cluster, "second", DEMO, engine_pair[1].host)

    async def is_routed_to_new_pod():
        burst = await asyncio.gather(*(router.send_chat(content=str(n)) for n in range(4)))
        assert [response.status for response in burst] == [200] * 4
        return engine_pair[1].requests and front.watch_count == WATCH_COUNT

    await wait_until(is_routed_to_new_pod)


async def test_watches_and_writes_recover_after_token_rotation(
    cluster, front, engine_pair, start_replica, tmp_path
):
    old, new = [
        await cluster.create_token(account, build_rbac_rule("*", "*")) for account in ("old", "new")
    ]
    token_file = tmp_path / "token"
    token_file.write_text(old)
    router = await start_replica(
        cluster.plane.write_kubeconfig({"tokenFile": str(token_file)}, url=front.url)
    )
    await cluster.wait_for_condition("ModelServer", "demo", "Ready")

    token_file.write_text(new + "\n")
    front.expired_tokens.add(old)
    await front.end_watches()
    await cluster.delete("Pod", "first")
    await wait_for_status(router, 503)
    await cluster.wait_for_condition("ModelServer", "demo", "Ready", "False")
    *_, last = await cluster.list_writes("modelservers/status")
    assert last["user"]["username"].endswith(":new")


async def test_optional_kinds_do_not_block_readiness(front, engine_pair, start_replica):
    front.reject_requests("list", "externalmodelproviders", 404, times=math.inf)
    front.reject_requests("list", "secrets", 403, times=math.inf)
    router = await start_replica(front.kubeconfig)
    assert (await router.get("/readyz")).status == (await router.send_chat()).status == 200


async def test_terminating_pod_gets_no_new_request_and_finishes_its_stream(
    cluster, engine_pair, start_replica
):
    first, second = engine_pair
    await cluster.patch("Pod", "first", {"metadata": {"finalizers": ["example.com/hold"]}})
    router = await start_replica()
    first.inject_fault(Hang(after_events=2), times=1)
    async with router.open_stream() as stream:
        await start_pod(cluster, "second", DEMO, second.host)
        terminating = await cluster.delete("Pod", "first")
        assert get_condition(terminating, "Ready")["status"] == "True"
        await assert_routes_only_to(router, second, first)
        await cluster.wait_for(
            "ModelServer",
            "demo",
            lambda server: "first is terminating" in str(get_condition(server, "AllPodsReady")),
        )

        first.release_hung_requests()
        assert (await stream.read()).endswith(b"data: [DONE]\n\n")
    await cluster.patch("Pod", "first", {"metadata": {"finalizers": None}})


async def test_pod_address_label_and_phase_changes_leave_no_stale_state(
    cluster, engine_pair, start_replica
):
    first, second = engine_pair
    router = await start_replica()
    await cluster.patch("Pod", "first", build_pod_status(second.host), subresource="status")
    await assert_routes_only_to(router, second, first)

    await cluster.patch("Pod", "first", {"metadata": {"labels": None}})
    await wait_for_status(router, 503)
    await cluster.patch("Pod", "first", {"metadata": {"labels": DEMO}})
    await wait_for_status(router, 200)

    await cluster.patch("Pod", "first", {"status": {"phase": "Failed"}}, subresource="status")
    await wait_for_status(router, 503)
    await cluster.wait_for_condition(
        "ModelServer", "demo", "AllPodsReady", "False", "NoMatchingPods"
    )


async def test_selector_change_and_removed_fields_leave_no_stale_state(
    cluster, engine_pair, start_replica
):
    first, second = engine_pair
    roles = {"groupKey": "g", "prefillLabels": {"r": "p"}, "decodeLabels": {"r": "d"}}
    selector = {"matchLabels": DEMO, "pdGroup": roles}
    await cluster.apply(
        build_model_server("demo", port=first.port, model="old-name", workloadSelector=selector),
        build_model_route("demo", loraAdapters=["old-adapter"]),
    )
    await start_pod(cluster, "second", {"app": "new"}, second.host)
    router = await start_replica()
    await cluster.wait_for_condition("ModelServer", "demo", "Ready", "False", "NoCompletePDGroup")

    await cluster.apply(
        build_model_server("demo", {"app": "new"}, first.port), build_model_route("demo")
    )
    server = await cluster.wait_for_condition("ModelServer", "demo", "Ready")
    await cluster.wait_for_condition("ModelRoute", "demo", "Ready")
    assert not {"prefill", "decode", "readyGroups"} & set(server["status"])
    await assert_routes_only_to(router, second, first)
    assert second.requests[-1].json["model"] == "demo"
    assert (await router.send_chat("old-adapter")).status == 404


async def test_objects_recreated_during_watch_gap_leave_no_stale_state(
    cluster, front, engine_pair, start_replica
):
    first, second = engine_pair
    router = await start_replica(front.kubeconfig)
    await cluster.wait_for_condition("ModelServer", "demo", "Ready")
    await wait_until(lambda: front.watch_count == WATCH_COUNT)
    plurals = ("pods", "modelservers", "modelroutes")
    lists = [front.block_requests("list", plural) for plural in plurals]
    for plural in plurals:
        front.reject_requests("watch", plural, 410)
    await front.end_watches()
    await asyncio.gather(*(hold.arrived.wait() for hold in lists))

    for kind, name in [("Pod", "first"), ("ModelServer", "demo"), ("ModelRoute", "demo")]:
        await cluster.delete(kind, name)
    await start_pod(cluster, "first", {"app": "new"}, second.host)
    await start_pod(cluster, "unready", {"app": "new"}, ready=False)
    await cluster.apply(
        build_model_server("demo", {"app": "new"}, first.port, model="demo"),
        build_model_route("demo", modelName="renamed"),
    )
    for hold in lists:
        hold.release.set()

    await cluster.wait_for_condition("ModelRoute", "demo", "Ready")
    await cluster.wait_for(
        "ModelServer", "demo", lambda server: server.get("status", {}).get("matchedReplicas") == 2
    )
    assert (await router.send_chat("demo")).status == 404
    assert (await router.send_chat("renamed")).status == 200
    assert (len(first.requests), len(second.requests)) == (0, 1)


async def test_invalid_or_large_object_does_not_affect_others(cluster, engine_pair, start_replica):
    def build_route(name, **match):
        targets = [{"modelServerName": "demo"}]
        return build_model_route(name, rules=[{"modelMatch": match, "targetModels": targets}])

    router = await start_replica()
    await cluster.apply(
        build_route("bad-regex", uri={"regex": "(?<=x)" + "y" * 100_000}),
        build_route("huge", headers={f"x-{n}": {"exact": "v" * 400} for n in range(1000)}),
        build_model_server("everything", labels={}),
    )
    await cluster.wait_for_condition("ModelRoute", "bad-regex", "Ready", "False", "InvalidSpec")
    await cluster.wait_for_condition("ModelServer", "everything", "Ready", "False", "InvalidSpec")
    await cluster.wait_for_condition("ModelRoute", "huge", "Ready")
    assert (await router.send_chat("bad-regex")).status == 404
    assert (await router.send_chat()).status == 200


async def count_events(cluster, kind):
    """Return the count of each Event of `kind`, by type and reason."""
    events = [e for e in await cluster.list("Event") if e["involvedObject"]["kind"] == kind]
    return {(event["type"], event["reason"]): event["count"] for event in events}


async def test_readiness_change_records_one_event_across_leader_change(
    cluster, engine_pair, start_replica
):
    release_lease, source = asyncio.Event(), {"lease_duration": 3}
    await start_replica(source=source | {"release_lease": release_lease})
    await cluster.wait_for_condition("ModelRoute", "demo", "Ready")
    await start_replica(source=source)
    await cluster.patch("Pod", "first", build_pod_status(ready=False), subresource="status")
    server_events, route_events = (
        {("Warning", "NoReadyPods"): 1},
        {("Warning", "NoReadyBackends"): 1},
    )

    async def are_events_recorded():
        counts = (
            await count_events(cluster, "ModelServer"),
            await count_events(cluster, "ModelRoute"),
        )
        return counts == (server_events, route_events)

    await wait_until(are_events_recorded)
    holder = (await cluster.get("Lease", "inferlane-router"))["spec"]["holderIdentity"]
    release_lease.set()
    await cluster.wait_for(
        "Lease",
        "inferlane-router",
        lambda lease: lease["spec"]["holderIdentity"] not in ("", holder),
    )
    await cluster.patch("Pod", "first", build_pod_status(engine_pair[0].host), subresource="status")
    server_events["Normal", "PodsReady"] = route_events["Normal", "RouteRegistered"] = 1
    await wait_until(are_events_recorded)

    route = build_model_route("demo")
    route["spec"]["rules"][0]["modelMatch"] = {"uri": {"regex": "("}}
    await cluster.apply(route, build_model_server("demo", {"a b": "c"}))
    server_events["Warning", "InvalidSpec"] = route_events["Warning", "InvalidSpec"] = 1
    await wait_until(are_events_recorded)
    assert (
        "not an RE2 pattern"
        in (await cluster.run_kubectl("describe", "modelroute/demo")).stdout.partition("Events:")[2]
    )


async def test_local_endpoints_require_allow_local_endpoints_flag(
    cluster, engines, start_replica, routers
):
    engine, release_lease = await engines.start(), asyncio.Event()
    server = build_static_server("demo", ip=engine, name=engine)
    server["spec"]["endpoints"][1]["address"] = "localhost"
    await cluster.apply(server, build_model_route("demo"))
    router = await start_replica(source={"release_lease": release_lease})
    stored = await cluster.wait_for_condition("ModelServer", "demo", "Ready", "False")
    assert get_condition(stored, "Ready")["message"].count("requires --allow-local-endpoints") == 2
    assert (await router.send_chat()).status == 503
    assert not engine.polls + engine.runner.server.connections

    release_lease.set()
    scope = f"--kubeconfig={cluster.kubeconfig}", f"--namespace={cluster.namespace}"
    allowed = await routers.spawn("serve", *scope, "--allow-local-endpoints")
    assert (await allowed.send_chat()).status == 200
    stored = await cluster.wait_for_condition("ModelServer", "demo", "AllPodsReady")
    assert stored["status"]["readyReplicas"] == 2


async def test_api_server_validates_endpoints(cluster):
    one = {"name": "a", "address": "engine.example", "port": 8000}
    for spec, message in (
        ({}, "unless endpoints lists the engines"),
        ({"endpoints": [one], "workloadSelector": {"matchLabels": DEMO}}, "used together"),
        ({"endpoints": [one, {"name": "b", "address": "b.example"}]}, "has a port"),
        ({"endpoints": [one, one]}, "Duplicate value"),
        ({"endpoints": [one | {"name": "A"}]}, "should match"),
    ):
        server = build_static_server("bad")
        server["spec"] |= spec
        with pytest.raises(ApiError, match=message):
            await cluster.create(server)


async def test_status_warns_of_peers_without_shared_state(
    cluster, start_replica, monkeypatch, tmp_path
):
    async def has_peer_warning(router):
        return "other replicas and shares nothing" in (await router.run_command("status")).output

    monkeypatch.setenv("POD_NAMESPACE", cluster.namespace)
    monkeypatch.setenv("HOSTNAME", "router-0")
    await start_pod(cluster, "router-0", {"app": "router"})
    await start_pod(cluster, "router-1", {"app": "router"}, ready=False)
    short_lease = {"lease_duration": 3}
    leader = await start_replica(source=short_lease)
    await cluster.wait_for("Lease", "inferlane-router", bool)
    assert not await has_peer_warning(leader)
    await cluster.patch("Pod", "router-1", build_pod_status(), subresource="status")
    await wait_until(lambda: has_peer_warning(leader))

    monkeypatch.setenv("HOSTNAME", "in-a-namespace-that-is-not-watched")
    with Valkey(tmp_path) as valkey:
        standby = await start_replica(environment=valkey.env, source=short_lease)
        await wait_until(lambda: has_peer_warning(standby))
        await start_replica(environment=valkey.env, source=short_lease)
        await wait_until(lambda: standby.get_metric("inferlane_scheduler_peers"))
        assert not await has_peer_warning(standby)
    await wait_until(lambda: standby.app.channel.problem)
    assert f"Valkey at {valkey.address} fails" in (await standby.run_command("status")).output
