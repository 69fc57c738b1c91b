"""Incrementally updated state must equal the result of a full rebuild."""

import asyncio
from dataclasses import replace

import pytest
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry

from controller.metrics import ControllerMetrics
from controller.routing.table import RoutingTable
from datastore.meta import Key
from datastore.pod import Pod
from datastore.server import MODEL_SERVER, build_binding
from datastore.store import StoreObserver
from router.engines.health import HealthSignal
from router.protocol.engine_metrics import EngineMetrics
from router.protocol.models import ModelList
from router.scheduling.candidates import CandidateSet
from testkit.manifests import build_model_server
from testkit.scheduling import PD_GROUP, SchedulerHarness

pytestmark = pytest.mark.compiled_only

KEYS = [Key("default", f"pod-{n}") for n in range(5)]
LABELS = st.fixed_dictionaries(
    {
        "a": st.sampled_from(["yes", "yes", "yes", "no"]),
        "b": st.sampled_from(["yes", "yes", "no"]),
        "role": st.sampled_from(["prefill", "decode", "prefill", "decode", "other"]),
        "group": st.sampled_from("112"),
    }
)
POD_CHANGES = st.one_of(
    st.fixed_dictionaries({"ready": st.booleans()}),
    st.fixed_dictionaries({"labels": LABELS}),
    st.sampled_from(
        [
            {"restart_count": 1},
            {"restart_count": 2},
            {"uid": "another"},
            {"ip": "127.0.0.2"},
            {"ip": ""},
            {"terminating": True},
            {"phase": "Failed"},
            {"labels": {"a": "yes", "role": "decode"}},
        ]
    ),
)
MODEL_LISTS = [
    None,
    ModelList(frozenset({"base"})),
    ModelList(frozenset({"base", "sql"}), frozenset({"sql"})),
]
POD = st.sampled_from(KEYS)
STEPS = st.one_of(
    st.tuples(st.just("update_pod"), POD, POD_CHANGES),
    st.tuples(st.just("create_pod"), POD, LABELS),
    st.tuples(st.just("delete_pod"), POD),
    st.tuples(
        st.just("report_signal"),
        POD,
        st.sampled_from([HealthSignal.DOWN, HealthSignal.PROBE_PASSED]),
    ),
    st.tuples(st.just("set_asleep"), POD, st.booleans()),
    st.tuples(st.just("list_models"), POD, st.sampled_from(MODEL_LISTS)),
    st.tuples(st.just("mark_missing"), POD, st.sampled_from(["base", "sql"])),
    st.tuples(st.just("restart_engine"), POD),
    st.tuples(st.just("put_server"), st.sampled_from("ab"), st.sampled_from([True, False, None])),
)


class FleetHarness:
    """Two servers, which may share pods."""

    def __init__(self):
        scheduler_harness = SchedulerHarness(0)
        self.store, self.fleet, self.scheduler = (
            scheduler_harness.store,
            scheduler_harness.fleet,
            scheduler_harness.director.scheduler,
        )
        self.store.servers.put(scheduler_harness.backend.key, None)
        self.table = RoutingTable(self.store, ControllerMetrics(CollectorRegistry()))

    async def wait_until_idle(self):
        worker = asyncio.create_task(self.table.run())
        await self.table.wait_until_idle()
        worker.cancel()
        await asyncio.wait([worker])

    def put_server(self, name, paired):
        selector = {"matchLabels": {name: "yes"}} | ({"pdGroup": PD_GROUP} if paired else {})
        server = MODEL_SERVER.parse(build_model_server(name, workloadSelector=selector))
        self.table.get_objects(MODEL_SERVER).put(
            server.meta.key, None if paired is None else server
        )

    def create_pod(self, key, labels):
        self.table.pods.put(key, Pod(key, "first", labels, "127.0.0.1", "Running", True))

    def update_pod(self, key, fields):
        if pod := self.table.pods.get(key):
            self.table.pods.put(key, replace(pod, **fields))

    def delete_pod(self, key):
        self.table.pods.put(key, None)

    def get_engines(self, key):
        return [engine for engine in self.fleet.engines if engine.endpoint.pod == key]

    def report_signal(self, key, signal):
        for engine in self.get_engines(key):
            self.fleet.report_health(engine, signal)

    def set_asleep(self, key, asleep):
        for engine in self.get_engines(key):
            engine.apply_metrics(EngineMetrics(is_asleep=asleep), 0, 0.0)
            self.fleet.refresh_engine(engine)

    def list_models(self, key, models):
        for engine in self.get_engines(key):
            if engine.inventory.update(models, 0.0):
                self.fleet.refresh_engine(engine)

    def mark_missing(self, key, model):
        for engine in self.get_engines(key):
            self.fleet.mark_model_missing(engine, model)

    def restart_engine(self, key):
        for engine in self.get_engines(key):
            self.fleet.record_restart(engine, engine.endpoint)


def get_complete_groups(backend, engines):
    groups = {}
    for engine in engines:
        _, role, group, _ = backend.members[engine]
        if role and group:
            groups.setdefault(group, (set(), set()))[role == "decode"].add(engine)
    return {name: roles for name, roles in groups.items() if all(roles)}


def get_expected_candidates(backend, engines, model, declared):
    def is_missing_model(engine):
        _, role, group, _ = backend.members[engine]
        decoders = backend.groups[group].decode if role == "prefill" else (engine,)
        return model in engine.inventory.missing_models or all(
            model in decoder.inventory.missing_models for decoder in decoders
        )

    remaining = [engine for engine in engines if not is_missing_model(engine)] or list(engines)
    if not declared and not any(
        e.inventory.models and model in e.inventory.models.adapters for e in remaining
    ):
        return remaining, None
    return [e for e in remaining if e.inventory.has_model(model)] or [
        e for e in remaining if not e.inventory.models
    ] or remaining, model


def check_backend(harness, backend):
    server, members = backend.server, backend.members
    for engine, binding in members.items():
        pod = server.pods[engine.endpoint.pod]
        assert binding == build_binding(server.spec, pod)
        assert (engine.endpoint, engine.is_ready) == (binding.endpoint, pod.routable)
    assert {e.endpoint.pod: b for e, b in members.items() if e.is_ready} == server.bindings

    awake = [engine for engine in members if engine.is_awake]
    healthy = [engine for engine in awake if not engine.is_ejected]
    groups = get_complete_groups(backend, healthy) or get_complete_groups(backend, awake)
    assert {name: tuple(map(set, group)) for name, group in backend.groups.items()} == groups
    assert set(backend.prefill_engines) == {e for prefill, _ in groups.values() for e in prefill}
    if server.spec.workload_selector.pd_group:
        assert set(backend.available_engines) == {
            e for _, decode in groups.values() for e in decode
        }
    else:
        assert list(backend.available_engines) == (healthy or awake)
    for engine, binding in members.items():
        peers = [e for e in healthy if e is not engine and members[e].role == binding.role]
        assert backend.has_healthy_alternative(engine) == bool(peers)
    for engine in backend.prefill_engines:
        if len(harness.fleet.engines[engine]) == 1:
            assert tuple(engine.decoders) == backend.groups[members[engine].group].decode

    pools = harness.scheduler._pools.get(backend.key, {})
    for role, pool in pools.items():
        assert pool.engines == sort_by_seed(e for e in members if members[e].role == role)
    for engines in filter(None, (backend.available_engines, backend.prefill_engines)):
        rings = pools[members[engines[0]].role].rings
        ring = rings.get_ring(engines)
        assert ring.engines == sort_by_seed(engines) == sort_by_seed(ring.sample_order)
        assert ring.seeds == [engine.seed for engine in ring.engines]
        assert ring.by_number == {engine.number: engine for engine in engines}
        for query in (("base", False), ("sql", False), ("sql", True)):
            actual = CandidateSet(engines, backend, rings).filter_by_model(*query)
            expected = get_expected_candidates(backend, engines, *query)
            assert (list(actual.engines), actual.adapter) == expected


def sort_by_seed(engines):
    return sorted(engines, key=lambda engine: engine.seed)


async def check_against_rebuild(harness):
    fresh = FleetHarness()
    for pod in harness.table.pods.values():
        fresh.table.pods.put(pod.key, pod)
    for server in harness.table.get_objects(MODEL_SERVER).values():
        fresh.table.get_objects(MODEL_SERVER).put(server.meta.key, server)
    await fresh.wait_until_idle()

    assert harness.fleet.servers.keys() == fresh.fleet.servers.keys()
    for key, backend in harness.fleet.servers.items():
        assert vars(harness.store.servers[key]) == vars(fresh.store.servers[key])
        actual, expected = (
            item.table.controllers["ModelServer"].reports for item in (harness, fresh)
        )
        assert actual[key] == expected[key]
        check_backend(harness, backend)
    backends = harness.fleet.servers.values()
    assert harness.fleet.engines == {
        engine: {item for item in backends if engine in item.members}
        for backend in backends
        for engine in backend.members
    }


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    labels=st.lists(LABELS, min_size=len(KEYS), max_size=len(KEYS)),
    bursts=st.lists(st.lists(STEPS, min_size=1, max_size=3), min_size=5, max_size=20),
)
def test_any_event_sequence_matches_full_rebuild(labels, bursts):
    async def run():
        harness = FleetHarness()
        harness.put_server("a", paired=True)
        harness.put_server("b", paired=False)
        for key, pod_labels in zip(KEYS, labels, strict=True):
            harness.create_pod(key, pod_labels)
        await harness.wait_until_idle()
        for burst in bursts:
            for step, *arguments in burst:
                getattr(harness, step)(*arguments)
            await harness.wait_until_idle()
            await check_against_rebuild(harness)

    uvloop.run(run())


async def test_pod_event_notifies_observers_of_that_pod_only():
    harness, notified_pods = FleetHarness(), []
    harness.put_server("a", paired=False)
    for key in KEYS:
        harness.create_pod(key, {"a": "yes"})
    await harness.wait_until_idle()
    observer = StoreObserver()
    harness.store.add_observer(observer)
    observer.on_server_changed = lambda _key, _server, pods: notified_pods.extend(pods)
    harness.update_pod(KEYS[2], {"ready": False})
    await harness.wait_until_idle()
    assert notified_pods == [KEYS[2]]
