"""The calls for one adapter to one engine, while the spec changes."""

import asyncio
from dataclasses import replace

import pytest

from controller.adapters.engine import AdapterEngineOptions
from controller.adapters.instance import AdapterInstance
from controller.timing import Backoff
from datastore.adapter import MODEL_ADAPTER
from testkit.engine import Hang
from testkit.manifests import build_model_adapter
from testkit.wait import wait_until
from tests.controller.adapters.test_engine import create_client


def build_spec(source, **fields):
    return MODEL_ADAPTER.parse(build_model_adapter("sql", source=source, **fields)).spec


OPTIONS = AdapterEngineOptions(propagation_delay=0, backoff=Backoff(600, 600))


def start_call(instance, action, source, drained=None):
    instance.get_pod_state(build_spec(source), 1, None)
    instance.active_action = action
    return asyncio.create_task(
        instance.execute_action(build_spec(source), (drained or asyncio.Event()).wait)
    )


@pytest.mark.parametrize(
    ("edited", "passed"), [(build_spec("sql"), False), (build_spec("org/new", replicas=1), True)]
)
async def test_trial_result_is_discarded_when_source_changes(engines, edited, passed):
    pod = await engines.start(adapters=("sql",))
    instance = AdapterInstance(create_client(pod), OPTIONS)
    pod.inject_fault(Hang(), times=1)
    call = start_call(instance, "trial", "org/new")
    await wait_until(lambda: pod.requests)
    instance.get_pod_state(edited, 2, None)
    pod.release_hung_requests()
    await call
    assert (pod.adapters, pod.adapters.paths["sql"]) == ({"sql"}, "sql")
    pod_state = instance.get_pod_state(edited, 2, None)
    assert (pod_state.is_idle, pod_state.trial_passed) == (True, passed)


async def test_replacement_abandoned_during_drain_unloads_nothing(engines):
    pod, drained = await engines.start(adapters=("sql",)), asyncio.Event()
    instance = AdapterInstance(create_client(pod), OPTIONS)
    call = start_call(instance, "replace", "org/new", drained)
    await asyncio.sleep(0)  # Lets the task start.
    instance.get_pod_state(build_spec("sql"), 2, None)
    drained.set()
    await call
    assert (pod.requests, instance.get_pod_state(build_spec("sql"), 2, None).error) == ([], "")


async def test_unload_fails_if_the_drain_is_never_stored(engines):
    pod = await engines.start(adapters=("sql",))
    instance = AdapterInstance(create_client(pod), replace(OPTIONS, call_timeout=0.01))
    await start_call(instance, "unload", "sql")
    assert pod.adapters == {"sql"}
    assert (
        "status.drainingPods was not stored"
        in instance.get_pod_state(build_spec("sql"), 1, None).error
    )


@pytest.mark.parametrize("flavor", ["vllm", "sglang"])
async def test_successful_load_backs_off_only_on_sglang(engines, flavor):
    instance = AdapterInstance(
        create_client(await engines.start(flavor=flavor), flavor == "sglang"), OPTIONS
    )
    await start_call(instance, "load", "org/sql")
    assert (instance.backoff_remaining > 0) == (flavor == "sglang")
