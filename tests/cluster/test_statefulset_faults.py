"""The real controller against stale watches, failing requests and restarts, and its flags."""

import asyncio
import random
from contextlib import AsyncExitStack

import pytest

from datastore.workloads.pod_state import STATE_LABEL
from testkit.controller import run_controllers
from testkit.kubelet import Kubelet, count_ready_pods
from testkit.statefulset import (
    build_in_place_strategy,
    build_stateful_set,
    edit_stateful_set,
    list_names,
    wait_until_rolled_out,
)
from testkit.wait import wait_until

REQUESTS = [("post", "pods"), ("delete", "pods"), ("patch", "pods"), ("patch", "pods/status")]
WATCHES = ["pods", "pods", "controllerrevisions", "advancedstatefulsets"]


def get_max_disrupted_count(history, evicted):
    """Count the controller's disruptions. An evicted pod is excluded until it is available."""
    evicted_names, max_count = set(), 0
    for pods in history:
        # A pod turns Ready a moment before its update is over, and is not available until then.
        available = {
            name for name, p in pods.items() if p.ready and p.labels[STATE_LABEL] == "Normal"
        }
        evicted_names = (
            evicted_names | {name for name, pod in pods.items() if pod.uid in evicted}
        ) - available
        max_count = max(max_count, 5 - len(available) - len(evicted_names))
    return max_count


@pytest.mark.parametrize("seed", range(3))
async def test_random_edits_and_faults_never_exceed_the_budget(cluster, front, seed):
    rng, budget, evicted = random.Random(seed), seed % 2 + 1, set()
    async with Kubelet(cluster, start_delay=0.02) as kubelet, AsyncExitStack() as controller:
        await controller.enter_async_context(run_controllers(cluster, front.kubeconfig))
        await cluster.apply(
            build_stateful_set(replicas=5, rolling=build_in_place_strategy(maxUnavailable=budget))
        )
        await kubelet.wait_until(lambda pods: count_ready_pods(pods) == 5)
        kubelet.clear_history()

        for step in range(40):
            match rng.randrange(8):
                case 0 | 1:
                    image = rng.choice(["bad", "engine:1", f"engine:{step}"])
                    await edit_stateful_set(
                        cluster, image=image, env=rng.choice([None, None, "other"])
                    )
                case 2:
                    first = {"matchLabels": {"apps.kubernetes.io/pod-index": str(step % 5)}}
                    weights = {"weightPriority": [{"weight": 1, "matchSelector": first}]}
                    order = rng.choice([None, {"priorityStrategy": weights}])
                    await edit_stateful_set(
                        cluster, rolling={"partition": step % 3, "unorderedUpdate": order}
                    )
                case 3:
                    front.pause_watches(rng.choice(WATCHES))
                case 4:
                    front.reject_requests(*rng.choice(REQUESTS), 500, times=2)
                case 5:
                    front.resume_watches()
                case 6:
                    await controller.aclose()
                    restarted = run_controllers(cluster, front.kubeconfig)
                    await controller.enter_async_context(restarted)
                case 7 if len(evicted) < 3 and f"web-{step % 5}" in kubelet.pods:
                    evicted.add(kubelet.pods[f"web-{step % 5}"].uid)
                    kubelet.fail(f"web-{step % 5}")
            await asyncio.sleep(rng.uniform(0, 0.1))

        front.resume_watches()
        await edit_stateful_set(cluster, image="engine:final", rolling={"partition": 0})
        await wait_until_rolled_out(cluster)
        await kubelet.wait_until(
            lambda pods: [p.image for p in pods.values()] == ["engine:final"] * 5
        )
    assert 0 < get_max_disrupted_count(kubelet.history, evicted) <= budget


@pytest.fixture
def spawn(spawn_controller, front):
    """The command, with every request passing through `front`."""
    base = f"--kubeconfig={front.kubeconfig}", "--leader-elect=false"
    return lambda *flags: spawn_controller(*base, *flags)


async def wait_for_pod_count(cluster, count):
    async def has_count():
        return len(await list_names(cluster, "Pod")) == count

    await wait_until(has_count)


async def test_workers_and_backoff_max_flags_take_effect(cluster, front, spawn):
    for name in "abcde":
        await cluster.apply(build_stateful_set(name, replicas=0))
    hold = front.block_requests("post", "controllerrevisions")
    flags = "--workers=2", "--backoff-base=1ms", "--backoff-max=2ms", "--kube-api-qps=0"
    controller = await spawn(*flags)
    await wait_until(lambda: len(front.get_calls("post", "controllerrevisions")) == 2)
    assert (
        await controller.get_metric("inferlane_workqueue_depth", queue="advancedstatefulsets") == 3
    )

    hold.release.set()
    front.reject_requests(
        "post", "pods", 500, times=30
    )  # Doubling without a limit would take days.
    await edit_stateful_set(cluster, "a", replicas=1)
    await wait_for_pod_count(cluster, 1)


async def test_backoff_base_and_expectation_timeout_flags_take_effect(cluster, front, spawn):
    await cluster.apply(build_stateful_set(replicas=0))
    controller = await spawn("--backoff-base=200ms", "--expectation-timeout=100ms")
    await wait_until_rolled_out(cluster)
    front.reject_requests("post", "pods", 500, times=4)
    front.pause_watches("pods")
    await edit_stateful_set(cluster, replicas=1)

    await controller.wait_for_log("still lacks a write .* after 0.1 s")
    await wait_until(lambda: len(front.get_calls("post", "pods")) > 5)
    attempts = front.get_calls("post", "pods")
    assert attempts[4].at - attempts[0].at >= 0.3  # The default delays sum to 75 ms.


async def test_qps_and_burst_flags_take_effect(cluster, front, spawn):
    await cluster.apply(build_stateful_set(replicas=20))
    await spawn("--kube-api-qps=0.001", "--kube-api-burst=6")
    await wait_for_pod_count(cluster, 4)  # The revision and the status used a token each.
    await asyncio.sleep(0.5)  # At the default rate, five more pods would be created.
    assert len(front.get_calls("post", "pods")) == 4
