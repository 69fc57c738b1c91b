"""Rollouts on a real API server: under traffic, with a bad image, a stale cache and kill -9."""

import asyncio
from collections import Counter

import pytest

from testkit.api_proxy import ApiProxy
from testkit.cluster import get_condition
from testkit.controller import run_controllers
from testkit.kubelet import Kubelet, count_ready_pods
from testkit.manifests import build_model_route, build_model_server
from testkit.servings import (
    LABEL,
    build_model_serving,
    build_role,
    get_pod_uids,
    wait_until_available,
)
from testkit.wait import wait_until


def get_min_ready_count(kubelet, name):
    return min(
        sum(pod.ready for pod in pods.values() if pod.labels[f"{LABEL}role"] == name)
        for pods in kubelet.history
    )


def count_images(pods):
    return Counter(pod.image for pod in pods.values())


async def roll_under_traffic(cluster, kubelet, router, build_serving):
    """Roll out engine:2 while eight clients stream, and check that every response is complete."""
    responses, done = [], asyncio.Event()

    async def send_requests(user):
        while not done.is_set():
            content = f"{user} {len(responses)}"
            responses.append(await router.send_chat(content=content, stream=True, max_tokens=30))

    def was_served_by(image):
        return any(image.encode() in response.body for response in responses)

    async with asyncio.TaskGroup() as users:
        for user in range(8):
            users.create_task(send_requests(user))
        try:
            await wait_until(lambda: was_served_by("@engine:1"))
            kubelet.clear_history()
            await cluster.apply(build_serving("engine:2"))
            await wait_until_available(cluster)
            await wait_until(lambda: was_served_by("@engine:2"))
        finally:
            done.set()
    assert {(response.status, str(response.events[-1:])) for response in responses} == {
        (200, "['[DONE]']")
    }
    assert not any(b'"error"' in response.body for response in responses)


@pytest.fixture
def start_serving(cluster, controllers, routers):
    async def start(serving, port, **server):
        server.setdefault("workloadSelector", {"matchLabels": {f"{LABEL}name": "llm"}})
        await cluster.apply(
            serving, build_model_server("demo", port=port, **server), build_model_route("demo")
        )
        await wait_until_available(cluster)
        flags = "--kubeconfig", cluster.kubeconfig, "--namespace", cluster.namespace
        return await routers.spawn("serve", *flags)

    return start


DRAIN = {"drainSeconds": 2}


async def test_single_replica_with_surge_rolls_out_without_failed_request(cluster, start_serving):
    def build_serving(image):
        return build_model_serving(build_role(image=image), rolling={"maxSurge": 1}, template=DRAIN)

    async with Kubelet(cluster, engines={"step": 0.01}, start_delay=0.3) as kubelet:
        router = await start_serving(build_serving("engine:1"), kubelet.port)
        await roll_under_traffic(cluster, kubelet, router, build_serving)
    assert {name: pod.image for name, pod in kubelet.pods.items()} == {
        "llm-0-decode-0-0": "engine:2"
    }
    assert (min(map(count_ready_pods, kubelet.history)), max(map(len, kubelet.history))) == (1, 2)


@pytest.mark.parametrize("method", ["Recreate", "InPlace"])
async def test_coordinated_prefill_and_decode_roll_out_without_failed_request(
    cluster, start_serving, method
):
    calls = [{"role": "prefill", "dependsOn": ["decode"]}]
    strategy = {
        "updateMethod": method,
        "roleCoordination": {"maxSkew": "50%", "dependencies": calls},
    }

    def build_serving(image):
        prefill = build_role("prefill", 1, image=image, maxSurge=1, maxUnavailable=0)
        decode = build_role("decode", 3, image=image, maxUnavailable=2)
        return build_model_serving(prefill, decode, by_role=True, strategy=strategy, template=DRAIN)

    def get_engine_options(pod):
        return {"step": 0.01, "role": pod["metadata"]["labels"][f"{LABEL}role"]}

    selector = {
        "matchLabels": {f"{LABEL}name": "llm"},
        "pdGroup": {
            "groupKey": f"{LABEL}group-name",
            "prefillLabels": {f"{LABEL}role": "prefill"},
            "decodeLabels": {f"{LABEL}role": "decode"},
        },
    }
    async with Kubelet(cluster, engines=get_engine_options, start_delay=0.1) as kubelet:
        pairs = {"workloadSelector": selector, "kvConnector": {"type": "nixl"}}
        router = await start_serving(build_serving("engine:1"), kubelet.port, **pairs)
        uids_before = await get_pod_uids(cluster)
        await roll_under_traffic(cluster, kubelet, router, build_serving)

    assert count_images(kubelet.pods) == {"engine:2": 4}
    assert get_min_ready_count(kubelet, "prefill") == 1
    assert get_min_ready_count(kubelet, "decode") in (
        1,
        2,
    )  # One may recover before the next is deleted.
    kept = uids_before.items() & (await get_pod_uids(cluster)).items()
    assert len(kept) == (3 if method == "InPlace" else 0)


async def test_bad_image_stalls_at_budget_and_fix_completes_rollout(cluster, controllers, kubelet):
    def build_serving(image):
        return build_model_serving(
            build_role(image=image), replicas=5, rolling={"maxUnavailable": "40%"}
        )

    await cluster.apply(build_serving("engine:1"))
    await wait_until_available(cluster)
    kubelet.clear_history()
    await cluster.apply(build_serving("engine:bad"))
    stalled = await cluster.wait_for(
        "ModelServing",
        "llm",
        lambda document: (
            get_condition(document, "Available")["message"].count("ImagePullBackOff") == 2
        ),
    )
    assert count_images(await kubelet.wait_until(lambda pods: len(pods) == 5)) == {
        "engine:1": 3,
        "engine:bad": 2,
    }
    assert get_condition(stalled, "UpdateInProgress")["status"] == "True"
    assert get_condition(stalled, "Progressing")["status"] == "False"

    await cluster.apply(build_serving("engine:2"))
    await wait_until_available(cluster)
    await kubelet.wait_until(lambda pods: count_images(pods) == {"engine:2": 5})
    assert min(map(count_ready_pods, kubelet.history)) == 3


async def test_sigkill_during_rollout_causes_no_extra_creation_or_deletion(
    cluster, kubelet, spawn_controller
):
    def build_serving(image):
        return build_model_serving(
            build_role("prefill", 1, 1, image), build_role("decode", 1, 0, image), replicas=2
        )

    async with run_controllers(cluster):
        await cluster.apply(build_serving("engine:1"))
        await wait_until_available(cluster)
    old = await kubelet.wait_until(lambda pods: count_ready_pods(pods) == 6)
    kubelet.clear_history()
    await cluster.apply(build_serving("engine:2"))

    def count_deleted(pods):
        return sum(
            name not in pods or pods[name].uid != pod.uid or pods[name].terminating
            for name, pod in old.items()
        )

    for crash_point in (
        lambda pods: count_deleted(pods) >= 1,  # A group is half deleted,
        lambda pods: count_images(pods)["engine:2"] >= 2,  # then a replica is half created.
        lambda pods: count_deleted(pods) >= 5,
    ):
        rate_limit_flags = ("--kube-api-qps=10", "--kube-api-burst=1")
        controller = await spawn_controller("--leader-elect=false", *rate_limit_flags)
        await kubelet.wait_until(crash_point)
        await controller.stop()
    async with run_controllers(cluster):
        await wait_until_available(cluster)

    await kubelet.wait_until(lambda pods: count_images(pods) == {"engine:2": 6})
    all_pods = {
        pod.uid: (name, pod.image) for pods in kubelet.history for name, pod in pods.items()
    }
    assert sorted(all_pods.values()) == [
        (name, f"engine:{n}") for name in sorted(old) for n in (1, 2)
    ]
    assert min(map(count_ready_pods, kubelet.history)) == 3


async def test_no_plan_is_made_until_cache_has_last_deletion(cluster, kubelet, background):
    front = await background.enter_manager(ApiProxy(cluster))
    metrics = await background.enter_manager(run_controllers(cluster, front.kubeconfig))

    def count_reconciles():
        return metrics.get_value("workqueue_work_seconds_count", queue="modelservings")

    await cluster.apply(build_model_serving(replicas=3))
    await wait_until_available(cluster)
    kubelet.clear_history()
    front.pause_watches("pods")
    await cluster.apply(build_model_serving(build_role(image="engine:2"), replicas=3))
    await kubelet.wait_until(lambda pods: len(pods) == 2)

    # In the stale cache, all three groups are ready and the budget is unused.
    count_before = count_reconciles()
    await cluster.patch("ModelServing", "llm", {"spec": {"recoveryPolicy": "None"}})
    await wait_until(lambda: count_reconciles() >= count_before + 2)
    assert len(front.get_calls("delete", "pods")) == 1

    front.resume_watches()
    await wait_until_available(cluster)
    await kubelet.wait_until(lambda pods: count_images(pods) == {"engine:2": 3})
    assert min(map(count_ready_pods, kubelet.history)) == 2
