"""Random edits, failures, stale caches and restarts, checked against the pods' stored state."""

import random
from contextlib import suppress

import pytest

from controller.workloads.budget import resolve_max_unavailable
from datastore.spec import InvalidSpecError
from datastore.workloads.pod_state import STATE_LABEL
from datastore.workloads.statefulset import SPECIFIED_DELETE_LABEL
from testkit.fake_cluster import ControllerCrashError
from testkit.statefulset import HOOK, build_in_place_strategy
from testkit.statefulset_cluster import create_converged_set

HOOK_LABELS = HOOK["labelsHandler"]
UPDATE_POLICIES = ["ReCreate", "InPlaceIfPossible", "InPlaceIfPossible", "InPlaceOnly"]


def is_disruptive(write, body):
    if write.verb != "Patch":
        return write.verb == "Delete"
    if "status" in body:
        return any(condition["status"] == "False" for condition in body["status"]["conditions"])
    return "spec" in body or STATE_LABEL in body["metadata"].get("labels", {})


class Simulation:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        hooks = rng.sample(["preNormal", "inPlaceUpdate", "preDelete"], rng.choice([0, 0, 1, 3]))
        self.cluster = create_converged_set(
            replicas=rng.randint(2, 7),
            podManagementPolicy=rng.choice(["OrderedReady", "Parallel", "Parallel"]),
            labels=HOOK_LABELS,
            lifecycle={name: HOOK | {"markPodNotReady": rng.random() < 0.5} for name in hooks},
            rolling={"podUpdatePolicy": rng.choice(UPDATE_POLICIES)},
        )
        self.cluster.before_write = self.check_budget
        self.disrupted_ordinals = set()
        self.disruption_count = 0
        self.cache_was_current = True

    def is_in_service(self, ordinal):
        cluster, pod = self.cluster, self.cluster.get_pod(ordinal)
        if (
            pod is None
            or "deletionTimestamp" in pod["metadata"]
            or cluster.get_state(ordinal) != "Normal"
        ):
            return False
        gates = [gate["conditionType"] for gate in pod["spec"]["readinessGates"]]
        return all(cluster.has_condition(ordinal, name) for name in ("Ready", *gates)) and (
            pod["status"]["containerStatuses"][0]["image"] == pod["spec"]["containers"][0]["image"]
        )

    def check_budget(self, write, body):
        if write.kind != "Pod" or not is_disruptive(write, body):
            return
        spec, ordinal = self.cluster.spec, int(write.name.removeprefix("web-"))
        desired = set(spec.get_desired_ordinals())
        if ordinal not in desired or not self.is_in_service(ordinal):
            return
        self.disruption_count += 1
        self.disrupted_ordinals.add(ordinal)
        # A stale cache may hide a pod's own failure, but never a disruption by the controller.
        unavailable = {n for n in desired if not self.is_in_service(n)} | {ordinal}
        counted = unavailable if self.cache_was_current else unavailable & self.disrupted_ordinals
        assert len(counted) <= resolve_max_unavailable(
            spec.rolling_update.max_unavailable, spec.replicas
        )

    def edit_randomly(self):
        rng = self.rng
        rolling = rng.choice(
            [
                {"partition": rng.randint(0, 4)},
                {"paused": rng.random() < 0.3},
                {"maxUnavailable": rng.choice([1, 2, 3, "10%", "50%"])},
                {"minReadySeconds": rng.choice([0, 5])},
                {"podUpdatePolicy": rng.choice(UPDATE_POLICIES)},
                {"inPlaceUpdateStrategy": {"gracePeriodSeconds": rng.choice([0, 5])}},
                {"unorderedUpdate": {"scatterStrategy": [{"key": "zone", "value": "a"}]}},
                {"unorderedUpdate": None},
            ]
        )
        image = rng.choice(["engine:1", "engine:2", "engine:3", "bad"])
        options = rng.choice(
            [
                *[{"rolling": rolling}, {"image": image}] * 3,
                {"image": image, "env": "other"},
                {"labels": {"zone": rng.choice("ab")}},
                {"replicas": rng.randint(0, 7)},
                {"reserveOrdinals": rng.choice([[], [1], ["2-3"]])},
                {"ordinals": {"start": rng.randint(0, 1)}},
                {"scaleStrategy": {"maxUnavailable": rng.choice([None, 1, 2])}},
            ]
        )
        with suppress(InvalidSpecError):  # Admission rejects options that need Parallel.
            self.cluster.edit_spec(**options)

    def inject_fault(self, ordinal):
        cluster, sandbox = self.cluster, self.cluster.sandboxes.get(ordinal)
        match self.rng.randrange(5):
            case 0:
                cluster.remove_pod(ordinal)
            case 1:
                cluster.label_pod(ordinal, {SPECIFIED_DELETE_LABEL: "true"})
            case 2 if sandbox:
                sandbox.failed = True
            case 3 if sandbox:
                sandbox.crash()
            case 4 if sandbox:
                sandbox.healthy = not sandbox.healthy

    def simulate_hook_controller(self, ordinal):
        is_leaving = self.cluster.get_state(ordinal) in (
            "PreparingUpdate",
            "Updating",
            "PreparingDelete",
        )
        labels = self.cluster.get_pod(ordinal)["metadata"]["labels"]
        if is_leaving == (HOOK_LABELS.items() <= labels.items()):
            self.cluster.label_pod(
                ordinal, dict.fromkeys(HOOK_LABELS) if is_leaving else HOOK_LABELS
            )

    def reconcile(self, **options):
        self.cache_was_current = options["deliver_events"] or not self.cluster.count_pending_events(
            "Pod"
        )
        self.disrupted_ordinals -= set(filter(self.is_in_service, self.disrupted_ordinals))
        self.cluster.reconcile(only_if_queued=True, **options)
        assert self.cluster.duplicate_creations == []

    def run_step(self):
        cluster, rng = self.cluster, self.rng
        roll, ordinal = rng.random(), rng.choice(list(cluster.pods) or [None])
        cluster.now += rng.choice([0, 0, 1, 3])
        if roll < 0.05:
            self.edit_randomly()
        elif roll < 0.08:
            with suppress(ControllerCrashError):
                self.reconcile(deliver_events=False, write_limit=rng.randint(0, 2))
                cluster.restart_controller()
        elif roll < 0.40:
            self.reconcile(deliver_events=False)
        elif roll < 0.65:
            cluster.deliver_events(max_count=rng.choice([1, 1, 2, None]))
        elif ordinal is None:
            return
        elif roll < 0.67:
            self.inject_fault(ordinal)
        else:
            self.simulate_hook_controller(ordinal)
            cluster.sync_pods(ordinal, start=rng.random() < 0.7)
        self.disrupted_ordinals -= set(filter(self.is_in_service, self.disrupted_ordinals))

    def converge(self):
        cluster = self.cluster
        cluster.edit_spec(
            image="engine:9", rolling=build_in_place_strategy(partition=0, paused=False)
        )
        for sandbox in cluster.sandboxes.values():
            sandbox.healthy = True
        idle_count = 0
        for _ in range(500):
            self.reconcile(deliver_events=True)
            cluster.sync_pods()
            for ordinal in cluster.pods:
                self.simulate_hook_controller(ordinal)
            cluster.now += 5
            idle_count = 0 if cluster.count_pending_events() else idle_count + 1
            if idle_count == 3:
                break
        assert cluster.get_images() == dict.fromkeys(
            cluster.spec.get_desired_ordinals(), "engine:9"
        )
        assert all(map(self.is_in_service, cluster.pods))
        for pod in cluster.pods.values():
            assert (
                cluster.spec.template.metadata.labels.items() <= pod["metadata"]["labels"].items()
            )
            assert pod["spec"]["containers"] == cluster.spec.template.spec["containers"]
        assert cluster.reconcile() == []
        assert cluster.status.fields["currentRevision"] == cluster.update_revision


def run_simulation(seed):
    simulation = Simulation(seed)
    for _ in range(500):
        simulation.run_step()
    simulation.converge()
    return simulation


@pytest.mark.parametrize("first_seed", range(0, 120, 40))
def test_budget_holds_and_set_converges(first_seed):
    disruption_count = 0
    for seed in range(first_seed, first_seed + 40):
        try:
            disruption_count += run_simulation(seed).disruption_count
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    assert disruption_count > 80


def test_simulation_detects_controller_that_ignores_expectations(monkeypatch):
    monkeypatch.setattr("controller.runtime.expectations.Expectations.is_pending", lambda *_: False)
    with pytest.raises(AssertionError):
        list(map(run_simulation, range(50)))
