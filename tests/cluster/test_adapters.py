"""ModelAdapters on a real API server, with simulated engines and a real router."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from controller.adapters.engine import AdapterEngineOptions
from controller.kube.client import KubeClient
from controller.kube.errors import ApiError
from controller.routing.cluster import ClusterSource
from controller.timing import Backoff
from datastore.adapter import MODEL_ADAPTER
from datastore.crd import build_crd
from datastore.pod import Pod
from testkit.background import InspectableMetrics
from testkit.cluster import build_rbac_rule, get_condition
from testkit.controller import run_controllers
from testkit.disaggregated import PD_GROUP
from testkit.engine import ErrorStatus, Hang
from testkit.manifests import (
    build_model_adapter,
    build_model_route,
    build_model_server,
    build_pod_status,
    build_static_server,
    start_pod,
)
from testkit.servings import build_model_serving, wait_for_event, wait_until_unavailable
from testkit.wait import wait_until

KIND = "ModelAdapter"
FAST_OPTIONS = AdapterEngineOptions(
    poll_interval=0.2, poll_timeout=60, propagation_delay=0, backoff=Backoff(0.05, 0.2)
)
ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}


async def deploy_server(cluster, engines, count, flavor="vllm", **options):
    """Deploy the ModelServer `demo`. Each engine has the name of its pod."""
    pods = await engines.start_pods(count, flavor=flavor, **options)
    for pod in pods:
        await start_pod(cluster, pod.options.name, {"app": "demo"}, pod.host)
    await cluster.apply(
        build_model_server("demo", port=pods[0].port, inferenceEngine=ENGINES[flavor])
    )
    return pods


async def start_router(cluster, routers, background):
    client = await background.enter_manager(KubeClient.connect(cluster.kubeconfig, qps=0))
    await cluster.apply(build_model_route("demo", loraAdapters=["sql"]))

    def create_source(runtime):
        return ClusterSource(
            client, runtime.table, InspectableMetrics(), namespace=cluster.namespace
        )

    router = await routers.start(
        create_source=create_source, environment={"METRICS_SCRAPE_INTERVAL": "100ms"}
    )
    await wait_until(lambda: router.app.listener.is_ready)
    return router


async def wait_until_router_sees(router, holders):
    def get_holder_names():
        return {
            e.endpoint.pod.name for e in router.app.fleet.engines if e.inventory.has_model("sql")
        }

    await wait_until(lambda: get_holder_names() == {pod.options.name for pod in holders})


async def wait_for_reason(cluster, reason, name="sql", type="Ready"):
    status = str(reason in ("Loaded", "UpToDate"))
    return await cluster.wait_for_condition(KIND, name, type, status, reason)


async def apply_and_wait(cluster, name="sql", **spec):
    await cluster.apply(build_model_adapter(name, **spec))
    return (await wait_for_reason(cluster, "UpToDate", name, "UpToDate"))["status"]


async def delete_and_wait(cluster, name="sql"):
    await cluster.delete(KIND, name)
    await cluster.wait_for(KIND, name, lambda document: document is None)


def get_holders(pods, name="sql"):
    return [pod for pod in pods if name in pod.adapters]


def get_adapter_calls(*pods):
    return [r for pod in pods for r in pod.requests if r.path.endswith("_lora_adapter")]


@asynccontextmanager
async def assert_traffic_succeeds(router):
    """Send requests for the adapter from before the block until after it. All must succeed."""
    responses, stop = [], asyncio.Event()

    async def send_requests():
        while not stop.is_set():
            responses.append(await router.send_chat("sql", str(len(responses)), max_tokens=2))
            await asyncio.sleep(0.02)
        responses.append(await router.send_chat("sql"))

    sending = asyncio.create_task(send_requests())
    try:
        await wait_until(lambda: responses)
        yield
    finally:
        stop.set()
        await sending
    assert [response.body for response in responses if response.status != 200] == []


@pytest.mark.parametrize("flavor", ENGINES)
async def test_no_request_fails_during_scaling_restart_and_source_change(
    cluster, engines, background, routers, flavor
):
    pods = await deploy_server(cluster, engines, 3, flavor)
    router = await start_router(cluster, routers, background)
    await background.enter_manager(
        run_controllers(cluster, engines=replace(FAST_OPTIONS, propagation_delay=0.3))
    )
    status = await apply_and_wait(cluster, replicas=1)
    [first] = get_holders(pods)
    assert (status["pods"], status["readyReplicas"]) == ([first.options.name], 1)
    await wait_until_router_sees(router, [first])

    async with assert_traffic_succeeds(router):
        assert (await apply_and_wait(cluster))["readyReplicas"] == 3
        await wait_until_router_sees(router, pods)
        await first.kill()  # No kubelet reports this, so only polls can detect it.
        await first.start()
        await wait_until(lambda: first.adapters)
        await apply_and_wait(cluster, source="org/second")
        assert [pod.adapters.paths["sql"] for pod in pods] == ["org/second"] * 3
        assert [pod.adapters for pod in pods] == [{"sql"}] * 3
        await wait_until_router_sees(router, pods)
        # SGLang would load it again for each request that still reached a pod.
        await apply_and_wait(cluster, source="org/second", replicas=1)

    [last] = await wait_until(lambda: len(get_holders(pods)) == 1 and get_holders(pods))
    await wait_until_router_sees(router, [last])
    last.inject_fault(Hang(after_events=2), times=1)
    async with router.open_stream("sql") as stream:
        await cluster.delete(KIND, "sql")
        await wait_until(lambda: not get_holders(pods))
        if flavor == "sglang":
            await wait_for_reason(cluster, "Unloading")
        last.release_hung_requests()
        assert (await stream.read()).endswith(b"data: [DONE]\n\n")
    await cluster.wait_for(KIND, "sql", lambda document: document is None)


async def test_routers_stop_using_pod_before_it_unloads(cluster, engines, background, routers):
    pods = await deploy_server(cluster, engines, 3, "sglang", adapters=("sql",))
    router = await start_router(cluster, routers, background)
    await wait_until_router_sees(router, pods)
    async with run_controllers(cluster, engines=replace(FAST_OPTIONS, propagation_delay=600)):
        await cluster.apply(build_model_adapter("sql", source="sql", replicas=1))
        status = (await wait_for_reason(cluster, "Progressing", type="UpToDate"))["status"]
        assert len(status["drainingPods"]) == 2
        [backend] = router.app.fleet.servers.values()
        await wait_until(lambda: backend.get_draining_pods("sql"))
        await asyncio.gather(*(router.send_chat("sql", str(n)) for n in range(9)))
        assert {pod.options.name: len(pod.requests) for pod in pods if pod.requests} == {
            status["pods"][0]: 9
        }


async def test_source_change_never_exposes_two_versions(cluster, engines):
    pods = await deploy_server(cluster, engines, 4)
    async with run_controllers(cluster, engines=FAST_OPTIONS):
        await apply_and_wait(cluster)
        status = await apply_and_wait(cluster, source="org/second")
    assert [pod.adapters.paths["sql"] for pod in pods] == ["org/second"] * 4
    writes = await cluster.list_writes("modeladapters/status")
    statuses = [write["requestObject"][1]["value"] for write in writes]
    drains = [set(item["drainingPods"]) for item in statuses if "drainingPods" in item]
    first_batch, second_batch = drains[0], {pod.options.name for pod in pods} - drains[0]
    assert len(first_batch) == 2
    assert next(drain for drain in drains if drain != first_batch) == second_batch
    assert status["servingSource"] == "org/second"


@pytest.mark.parametrize("change", ["source", "replicas", "deletion"])
async def test_no_pod_unloads_until_its_drain_is_stored(cluster, engines, front, change):
    pods = await deploy_server(cluster, engines, 2)
    async with run_controllers(cluster, front.kubeconfig, FAST_OPTIONS):
        await apply_and_wait(cluster)
        status_write = front.block_requests("patch", "modeladapters/status")
        if change == "deletion":
            await cluster.delete(KIND, "sql")
        else:
            await cluster.apply(
                build_model_adapter("sql", **{change: {"source": "b", "replicas": 1}[change]})
            )
        await status_write.arrived.wait()
        poll_count = len(pods[0].polls)
        await wait_until(lambda: len(pods[0].polls) > poll_count + 3)
        assert [pod.adapters.paths["sql"] for pod in get_holders(pods)] == ["org/sql"] * 2
        status_write.release.set()
        await wait_until(
            lambda: [p.adapters.paths["sql"] for p in get_holders(pods)] != ["org/sql"] * 2
        )


async def test_new_leader_unloads_adapters_left_by_previous_leader(cluster, engines):
    relabelled, selected = await deploy_server(cluster, engines, 2)
    async with run_controllers(cluster, engines=FAST_OPTIONS):
        await apply_and_wait(cluster)
    await cluster.patch("Pod", relabelled.options.name, {"metadata": {"labels": {"app": "other"}}})
    selected.adapters.add("sql-inferlane-trial")
    async with run_controllers(cluster, engines=FAST_OPTIONS):
        await wait_until(lambda: (relabelled.adapters, selected.adapters) == (set(), {"sql"}))

    await cluster.delete("ModelServer", "demo")
    async with run_controllers(cluster, engines=FAST_OPTIONS):
        await delete_and_wait(cluster)
    assert not selected.adapters


async def test_single_pair_loads_adapter_and_serves_all_its_requests(
    cluster, engines, background, routers
):
    pods = await engines.start_pods(4)
    for n, pod in enumerate(pods):
        labels = {"app": "demo", "group": f"g{n // 2}", "role": ("prefill", "decode")[n % 2]}
        await start_pod(cluster, pod.options.name, labels, pod.host)
    selector = {"matchLabels": {"app": "demo"}, "pdGroup": PD_GROUP}
    await cluster.apply(build_model_server("demo", port=pods[0].port, workloadSelector=selector))
    router = await start_router(cluster, routers, background)
    async with run_controllers(cluster, engines=FAST_OPTIONS):
        await apply_and_wait(cluster, replicas=1)
        pair = get_holders(pods)
        assert pair in (pods[:2], pods[2:])
        await wait_until_router_sees(router, pair)
        assert {(await router.send_chat("sql", str(n))).status for n in range(6)} == {200}
        assert [len(pod.requests) for pod in pods] == [7 * (pod in pair) for pod in pods]
        async with assert_traffic_succeeds(router):
            assert (await apply_and_wait(cluster))["readyReplicas"] == 4


async def test_new_leader_changes_nothing_until_holder_is_deselected(cluster, engines):
    pods = await deploy_server(cluster, engines, 4)
    async with run_controllers(cluster, engines=FAST_OPTIONS):
        await apply_and_wait(cluster, replicas=2)
    writes_before = await cluster.list_writes("modeladapters", "modeladapters/status")
    lost, kept = get_holders(pods)
    async with run_controllers(cluster, engines=FAST_OPTIONS):
        poll_count = len(kept.polls)
        await wait_until(lambda: len(kept.polls) > poll_count + 2)
        assert await cluster.list_writes("modeladapters", "modeladapters/status") == writes_before
        assert len(get_adapter_calls(*pods)) == 2

        # A deselected pod is replaced and unloaded.
        await cluster.patch("Pod", lost.options.name, {"metadata": {"labels": {"app": "other"}}})
        await wait_until(lambda: len(get_holders(pods)) == 2 and not lost.adapters)
        assert len(get_adapter_calls(kept)) == 1


async def test_invalid_source_reports_engine_error_and_keeps_old_version(cluster, engines):
    pods = await deploy_server(cluster, engines, 2)
    async with run_controllers(cluster, engines=replace(FAST_OPTIONS, backoff=Backoff(600, 600))):
        await apply_and_wait(cluster)
        await cluster.apply(build_model_adapter("sql", source="/no/such/directory"))
        failed = await wait_for_reason(cluster, "LoadFailed")
        cause = "pod-2 responded to /v1/load_lora_adapter with 404: Loading lora sql"
        assert get_condition(failed, "Ready")["message"].startswith(cause)
        assert (await wait_for_event(cluster, "LoadFailed"))["message"].startswith(cause)
        assert failed["status"]["readyReplicas"] == 0
        assert [pod.adapters.paths["sql"] for pod in get_holders(pods)] == ["org/sql"] * 2
        assert len(get_adapter_calls(pods[1])) == 1
        assert [c.path for c in get_adapter_calls(pods[0])] == ["/v1/load_lora_adapter"] * 2

        pods[0].adapters.add("sql-inferlane-trial")  # Left by a killed controller.
        await apply_and_wait(cluster, source="org/fixed")  # An edit does not wait for the back-off.
        assert [pod.adapters for pod in pods] == [{"sql"}] * 2

        await cluster.apply(build_model_adapter("demo"))
        rejected = await wait_for_reason(cluster, "LoadFailed", "demo")
        assert "serves a base model named demo" in get_condition(rejected, "Ready")["message"]
        await delete_and_wait(cluster, "demo")
        assert "demo" not in [call.json["lora_name"] for call in get_adapter_calls(*pods)]

        # A hanging trial blocks no later edit, and loads nothing after a deletion.
        pods[0].inject_fault(Hang(), times=1)
        await cluster.apply(build_model_adapter("sql", source="org/hangs"))
        await wait_until(
            lambda: get_adapter_calls(pods[0])[-1].json.get("lora_path") == "org/hangs"
        )
        await cluster.apply(build_model_adapter("sql", source="org/last"))
        assert (await wait_for_reason(cluster, "Loaded"))["status"]["pods"] == ["pod-3"]
        pods[1].inject_fault(Hang(), times=1)
        await cluster.apply(build_model_adapter("sql", source="org/late"))
        await wait_until(lambda: get_adapter_calls(pods[1])[-1].json.get("lora_path") == "org/late")
        await cluster.delete(KIND, "sql")
        await wait_for_reason(cluster, "Unloading")
        for pod in pods:
            pod.release_hung_requests()
        await cluster.wait_for(KIND, "sql", lambda document: document is None)
        assert [pod.adapters.paths["sql"] for pod in pods] == ["org/fixed", "org/last"]
        assert not any(pod.adapters for pod in pods)


async def test_hanging_pod_blocks_no_other_pod_adapter_or_deletion(cluster, engines):
    hung, healthy = await deploy_server(cluster, engines, 2)
    hung.inject_fault(Hang())
    names = [f"a{n}" for n in range(4)]  # More than there are workers.
    options = replace(FAST_OPTIONS, deletion_timeout=0.1)
    async with run_controllers(cluster, engines=options):
        await cluster.apply(*map(build_model_adapter, names))
        for name in names:
            assert (await wait_for_reason(cluster, "Loaded", name))["status"]["pods"] == ["pod-3"]
        await wait_until(lambda: hung.open_request_count == 4)
        hung.inject_fault(ErrorStatus(500), polls=True)
        await wait_for_reason(cluster, "PodsFailing", "a0", "UpToDate")
        await delete_and_wait(cluster, "a0")
        assert (
            "pod-2 responded to /v1/models"
            in (await wait_for_event(cluster, "UnloadAbandoned"))["message"]
        )
        await wait_until(lambda: healthy.adapters == set(names[1:]))


async def test_older_adapter_wins_name_conflict_until_deleted(cluster, engines):
    [pod] = await deploy_server(cluster, engines, 1)
    await cluster.apply(build_model_server("alias", {"app": "demo"}, pod.port))
    async with run_controllers(cluster, engines=FAST_OPTIONS):
        await apply_and_wait(cluster)
        for name, server in ("twin", "demo"), ("via-alias", "alias"):
            await cluster.apply(
                build_model_adapter(name, server, adapterName="sql", source="org/sql")
            )
            rejected = await wait_for_reason(cluster, "NameConflict", name)
            assert "ModelAdapter sql is older" in get_condition(rejected, "Ready")["message"]
        await delete_and_wait(cluster, "twin")
        await delete_and_wait(cluster, "sql")
        await wait_for_reason(cluster, "Loaded", "via-alias")
        assert len(get_adapter_calls(pod)) == 1

        for change in {"adapterName": "other"}, {"modelServerName": "demo"}:
            with pytest.raises(ApiError, match="cannot be changed"):
                await cluster.patch(KIND, "via-alias", {"spec": change})


async def test_adapter_tracks_server_and_pods_and_is_deletable_without_them(cluster, engines):
    async with run_controllers(cluster, engines=FAST_OPTIONS):
        await cluster.apply(build_model_adapter("sql"), build_model_adapter("chess"))
        await wait_for_reason(cluster, "ModelServerNotFound")
        pod, dead = await deploy_server(cluster, engines, 2)
        await wait_for_reason(cluster, "UpToDate", "sql", "UpToDate")
        await wait_for_reason(cluster, "UpToDate", "chess", "UpToDate")

        # An unready pod keeps the adapter until the deletion, which does not wait for a dead pod.
        await dead.kill()
        for name, ip in ("pod-2", pod.host), ("pod-3", dead.host):
            await cluster.patch(
                "Pod", name, build_pod_status(ip, ready=False), subresource="status"
            )
        await wait_for_reason(cluster, "NoReadyPods")
        assert pod.adapters == {"sql", "chess"}
        await delete_and_wait(cluster)
        assert pod.adapters == {"chess"}

        await cluster.apply(build_static_server("demo", only=pod))
        await wait_for_reason(cluster, "UnsupportedModelServer", "chess")
        await cluster.delete("ModelServer", "demo")
        await wait_for_reason(cluster, "ModelServerNotFound", "chess")
        await delete_and_wait(cluster, "chess")
        assert not pod.adapters


async def test_pods_are_not_cached_for_adapters_until_one_exists(cluster, engines, monkeypatch):
    await deploy_server(cluster, engines, 1)
    parsed, parse = [], Pod.from_document
    monkeypatch.setattr(Pod, "from_document", lambda raw: parsed.append(raw) or parse(raw))
    async with run_controllers(cluster, engines=FAST_OPTIONS) as metrics:
        await wait_until(lambda: metrics.get_value("watch_lists_total", resource="pods"))
        assert not parsed
        await apply_and_wait(cluster)
        assert parsed


async def test_controller_runs_without_adapter_crd_and_rbac_and_detects_them_later(
    cluster, engines, background, routers, spawn_controller, monkeypatch
):
    [pod] = await deploy_server(cluster, engines, 1, "sglang", api_key="s3cret")
    await cluster.remove_crd(KIND)
    background.push_async_callback(cluster.install_crds, build_crd(MODEL_ADAPTER))
    router = await start_router(cluster, routers, background)
    assert "modeladapters" not in (await router.run_command("status")).output

    released = "pods services controllerrevisions poddisruptionbudgets persistentvolumeclaims"
    released += " modelservings modelservings/status advancedstatefulsets events leases"
    token = await cluster.create_token("released", build_rbac_rule("*", *released.split()))
    monkeypatch.setenv("ENGINE_API_KEY", "s3cret\n")
    controller = await spawn_controller(f"--kubeconfig={cluster.write_kubeconfig(token)}")
    await cluster.apply(build_model_serving(schedulerName="default-scheduler"))
    await wait_until_unavailable(cluster, "PodsNotReady")
    await controller.wait_for_log("modeladapters.inferlane.local: grant the verbs list and watch")

    async def is_ready():
        return (await controller.get("/readyz")).status == 200

    await wait_until(is_ready)
    await cluster.install_crds(build_crd(MODEL_ADAPTER))
    await cluster.grant_rules("released", build_rbac_rule("*", "*"))
    await apply_and_wait(cluster)
    assert pod.adapters == {"sql"}
    assert "Traceback" not in controller.stderr


async def test_requests_are_held_while_the_only_holder_replaces_the_adapter(
    cluster, engines, background, routers
):
    pods = await deploy_server(cluster, engines, 1)
    router = await start_router(cluster, routers, background)
    async with run_controllers(cluster):
        await apply_and_wait(cluster)
        update = asyncio.create_task(apply_and_wait(cluster, source="org/second"))
        statuses = set()
        while not update.done():
            statuses.add((await router.send_chat("sql")).status)
        await update
    assert statuses == {200}
    assert pods[0].adapters.paths["sql"] == "org/second"
