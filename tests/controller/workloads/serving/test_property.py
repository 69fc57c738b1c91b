"""Random edits, faults, stale caches and crashes violate no budget, and always converge.

The checks use only the pods' state and their own arithmetic, not the planner's.
"""

import math
import random
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

import pytest

from controller.workloads.serving.snapshot import VolcanoSupport
from testkit.fake_cluster import ControllerCrashError
from testkit.serving_cluster import CHILD_KINDS, ServingCluster
from testkit.servings import LABEL, build_model_serving, build_role

ROLES = ("prefill", "decode")


def resolve_count(value, total, rounding):
    return value if isinstance(value, int) else rounding(int(value[:-1]) * total / 100)


def is_updating(annotations):
    return "lastContainerStatuses" in annotations.get(f"{LABEL}inplace-update-state", "")


class Simulation:
    """`feature` is what the simulation exercises. Under coordination, prefill calls decode."""

    def __init__(self, seed, feature):
        self.rng = rng = random.Random(seed)
        self.feature = feature
        self.by_role = feature == "coordination" or rng.random() < 0.5
        self.skew = rng.choice([1, 25, 50])
        self.method = "InPlace" if feature == "in place" else "Recreate"
        self.recovery = rng.choice(
            ["RoleRecreate", "None", "ServingGroupRecreate"][: 3 - self.by_role]
        )
        self.groups = rng.randint(1, 2 if self.by_role else 4)
        self.policy = {"maxUnavailable": 1, "maxSurge": int(feature == "surge")}
        self.roles = {name: {"replicas": rng.randint(2, 3), "workers": 0} for name in ROLES}
        self.cluster = ServingCluster(
            self.build_manifest(), rng.choice(list(VolcanoSupport))
        ).converge()
        self.cluster.before_write = self.check_write
        self.cluster.on_event = self.check_event
        self.check_counts = Counter()

    def build_manifest(self):
        role_policy = self.policy if self.by_role else {}
        strategy = {"updateMethod": self.method, "progressDeadlineSeconds": 60}
        if self.feature == "coordination":
            calls = [{"role": "prefill", "dependsOn": ["decode"]}]
            strategy["roleCoordination"] = {"maxSkew": f"{self.skew}%", "dependencies": calls}
        return build_model_serving(
            *(build_role(name, **fields, **role_policy) for name, fields in self.roles.items()),
            replicas=self.groups,
            by_role=self.by_role,
            rolling=None if self.by_role else self.policy,
            strategy=strategy,
            recoveryPolicy=self.recovery,
            revisionHistoryLimit=1,
        )

    def edit_randomly(self):
        rng = self.rng
        fields = self.roles[rng.choice(ROLES)]
        match rng.randrange(8):
            case 0:
                self.groups = rng.randint(0, 2 if self.by_role else 5)
            case 1:
                fields["replicas"] = rng.randint(1, 5 if self.by_role else 2)
            case 2:
                fields["workers"] = rng.randint(0, 2)
            case 3:
                surge = 0 if self.feature == "plain" else rng.choice([0, 1, 1, 2, "50%", "200%"])
                self.policy = {
                    "maxUnavailable": rng.choice([1, 1, 2, "10%", "50%", *[0, 0] * bool(surge)]),
                    "maxSurge": surge,
                    "partition": rng.choice([0, 0, 1, "40%"]),
                }
                if self.feature in ("in place", "coordination"):
                    self.method = rng.choice(["InPlace", "InPlace", "Recreate"])
            case _:
                fields["image"] = rng.choice(["engine:1", "engine:2", "engine:3", "bad"])
        self.cluster.apply_workload(self.build_manifest())

    def inject_fault(self):
        cluster, rng = self.cluster, self.rng
        if not cluster.pods:
            return
        pod = rng.choice(sorted(cluster.pods))
        match rng.randrange(6):
            case 0:
                cluster.terminate_pod(pod)
            case 1:
                cluster.remove_object("Pod", pod)
            case 2:
                cluster.set_pod_status(pod, ready=False, phase="Failed")
            case 3 if cluster.pods[pod].ready:
                cluster.set_pod_status(pod, ready=False, restarts=rng.choice([None, 5]))
            case 4 if children := [
                (k, name) for k in ("Service", "PodGroup") for name in cluster[k]
            ]:
                cluster.remove_object(*rng.choice(children))

    def reconcile(self):
        """Reconcile from caches that lag by a random number of events."""
        cluster, rng = self.cluster, self.rng
        for kind in CHILD_KINDS:
            pending_count = cluster.count_pending_events(kind)
            cluster.deliver_events(kind, rng.choice([None, rng.randint(0, pending_count)]))
        self.record_view(cluster.get_cached_pods())
        with suppress(ControllerCrashError):
            write_limit = rng.choice([None, None, rng.randrange(6)])
            cluster.reconcile(deliver_events=False, only_if_queued=True, write_limit=write_limit)

    def record_view(self, pods):
        self.observed_pods, self.initial_pods, self.created_replicas = dict(pods), dict(pods), set()

    def get_unit_readiness(self):
        """Return whether each role replica and each group serves, in the controller's view.

        The controller cannot account for a fault that is not in its cache. The view excludes the
        pods that the reconcile has already disrupted.
        """
        pods = defaultdict(list)
        for name, pod in self.observed_pods.items():
            _, group, role_name, replica, _ = name.split("-")
            pods[group, role_name, replica].append(pod)
        replicas = {
            key: len(replica_pods) == replica_pods[0].group_size
            and all(p.ready and "inferlane/retiring" not in p.annotations for p in replica_pods)
            and not any(is_updating(p.annotations) for p in replica_pods)
            for key, replica_pods in pods.items()
        }
        groups = {
            group: all(
                [is_ready for (g, r, _), is_ready in replicas.items() if (g, r) == (group, name)]
                == [True] * fields["replicas"]
                for name, fields in self.roles.items()
            )
            for group, _, _ in replicas
        }
        return replicas, groups

    def check_write(self, write, body):
        if write.kind != "Pod":
            return
        if write.verb == "Create":
            self.check_creation(body["metadata"])
        elif write.verb == "Delete":
            self.check_budget(self.initial_pods[write.name], "deleted")
        elif is_updating(body["metadata"].get("annotations", {})):
            self.check_budget(self.initial_pods[write.name], "patched")
            self.check_coordination(self.initial_pods[write.name])

    def check_event(self, event):
        if match := re.fullmatch(r"Deleted pod (\S+): outdated", event.message):
            self.check_coordination(self.initial_pods[match[1]])

    def check_creation(self, metadata):
        _, group, role_name, replica, _ = metadata["name"].split("-")
        self.created_replicas.add((group, role_name, replica))
        units = {tuple(name.split("-")[1:4]) for name in self.observed_pods}
        if self.by_role:
            unit, desired = (group, role_name, replica), self.roles[role_name]["replicas"]
            units_after = {item for item in units | self.created_replicas if item[:2] == unit[:2]}
        else:
            unit, desired, units = group, self.groups, {item[0] for item in units}
            units_after = units | {item[0] for item in self.created_replicas}
        if unit not in units:
            self.check_counts["surged"] += len(units_after) > desired
            max_count = desired + resolve_count(self.policy["maxSurge"], desired, math.ceil)
            assert len(units_after) <= max_count, f"creating {metadata['name']} exceeds maxSurge"

    def get_replica_states(self, pods, group, role_name):
        """Return, for each replica of the role: (is old, is ready, entry pod)."""
        fields, replica_pods = self.roles[role_name], defaultdict(list)
        for name, pod in sorted(pods.items()):
            if name.startswith(f"llm-{group}-{role_name}-"):
                replica_pods[name.split("-")[3]].append(pod)
        expected = fields.get("image", "engine:1"), 1 + fields["workers"], False
        return [
            (
                any(
                    (p.containers[0].image, p.group_size, is_updating(p.annotations)) != expected
                    for p in item
                ),
                all(p.ready and not is_updating(p.annotations) for p in item),
                item[0],
            )
            for item in replica_pods.values()
        ]

    def check_coordination(self, pod):
        if self.feature != "coordination" or is_updating(pod.annotations):
            return
        _, group, role_name, replica, _ = pod.name.split("-")
        initial = {name: self.get_replica_states(self.initial_pods, group, name) for name in ROLES}
        initial_replica_pods = [
            p for n, p in self.initial_pods.items() if n.split("-")[1:4] == pod.name.split("-")[1:4]
        ]
        if any(is_updating(p.annotations) for p in initial_replica_pods):
            return  # An earlier reconcile selected it.
        self.check_counts["coordinated"] += 1
        if role_name == "prefill":
            assert any(is_ready and not is_old for is_old, is_ready, _ in initial["decode"]), (
                "prefill started before decode"
            )
        elif any(is_old for is_old, _, _ in initial["prefill"]):
            kept = [
                entry
                for is_old, _, entry in self.get_replica_states(
                    self.cluster.pods | self.observed_pods, group, "decode"
                )
                if is_old and entry.name.split("-")[3] != replica
            ]
            assert kept, "an old prefill lost its last old decode"

        other = ROLES[role_name == "prefill"]
        outdated_count = sum(
            is_old and not entry.terminating for is_old, _, entry in initial[other]
        )
        updated_count, total = (
            sum(is_ready and not is_old for is_old, is_ready, _ in initial[other]),
            self.roles[other]["replicas"],
        )
        if outdated_count and updated_count < total - (other == "decode"):
            desired = self.roles[role_name]["replicas"]
            allowed = math.ceil(
                desired * (Fraction(updated_count, total) + Fraction(self.skew, 100))
            )
            new = sum(
                not is_old and f"{LABEL}surge" not in entry.annotations
                for is_old, _, entry in initial[role_name]
            )
            assert len(initial[role_name]) > desired or new + 1 <= allowed, "maxSkew was exceeded"

    def check_budget(self, pod, operation):
        _, group, role_name, replica, _ = pod.name.split("-")
        replicas, groups = self.get_unit_readiness()
        is_retiring = any(
            p.annotations.get("inferlane/retiring") == "group"
            for name, p in self.cluster.pods.items()
            if name.startswith(f"llm-{group}-")
        )
        if self.by_role:
            whole_group = is_retiring or len(groups) > self.groups
            is_serving = replicas[group, role_name, replica] and not whole_group
            peers = [
                is_ready for (g, r, _), is_ready in replicas.items() if (g, r) == (group, role_name)
            ]
            desired = self.roles[role_name]["replicas"]
        else:
            is_serving, peers, desired = groups[group], list(groups.values()), self.groups
        self.observed_pods[pod.name] = replace(self.observed_pods[pod.name], ready=False)
        # A scale-down keeps the units inside a partition, even unready ones.
        if is_serving and not (len(peers) > desired and self.policy.get("partition")):
            self.check_counts[operation] += 1
            floor = 0 if self.policy["maxSurge"] else 1
            allowed = max(floor, resolve_count(self.policy["maxUnavailable"], desired, math.floor))
            assert sum(peers) - 1 >= desired - allowed, (
                f"{pod.name} was {operation} beyond the budget"
            )

    def run_steps(self, step_count):
        cluster, rng = self.cluster, self.rng
        for _ in range(step_count):
            roll = rng.random()
            cluster.now += rng.randrange(5)
            if roll < 0.06:
                self.edit_randomly()
            elif roll < 0.12:
                self.inject_fault()
            elif roll < 0.5:
                cluster.sync_pods([name for name in cluster.pods if rng.random() < 0.7], roll < 0.4)
            else:
                self.reconcile()

    def converge(self):
        cluster = self.cluster
        self.policy["partition"] = 0
        self.groups = max(self.groups, 1)
        for fields in self.roles.values():
            fields["image"] = "engine:final"
            if self.feature == "coordination":  # Allows an old and a new replica at once.
                fields["replicas"] = max(fields["replicas"], 2)
        cluster.apply_workload(self.build_manifest())
        for _ in range(200):
            for name, pod in cluster.pods.items():
                sandbox = cluster.sandboxes.get(pod.uid)
                if (
                    sandbox
                    and sandbox.running
                    and not (pod.ready or pod.terminating or pod.finished)
                ):
                    cluster.set_pod_status(name, ready=True)
            cluster.sync_pods()
            cluster.now += 5
            self.record_view(cluster.pods)
            if (
                not cluster.reconcile(only_if_queued=True)
                and cluster.status.get_condition("Available").status
            ):
                return


COUNTERS_BY_FEATURE = {
    "plain": "deleted",
    "surge": "surged",
    "in place": "patched",
    "coordination": "coordinated",
}
SEEDS = range(25)


@pytest.mark.parametrize("feature", COUNTERS_BY_FEATURE)
def test_budgets_hold_and_serving_converges(feature):
    check_counts = Counter()
    for seed in SEEDS:
        simulation = Simulation(f"{feature} {seed}", feature)
        try:
            simulation.run_steps(120)
            simulation.converge()
            cluster = simulation.cluster
            size = sum(f["replicas"] * (1 + f["workers"]) for f in simulation.roles.values())
            with_workers = sum(f["replicas"] for f in simulation.roles.values() if f["workers"])
            assert cluster.status.get_condition("Available").status
            assert (
                list(cluster.get_images().values()) == ["engine:final"] * size * simulation.groups
            )
            for pod in cluster.pods.values():
                assert f"{LABEL}surge" not in pod.annotations
                assert not is_updating(pod.annotations)
                assert pod.containers[0].reported_image == "engine:final"
            assert len(cluster["Service"]) == with_workers * simulation.groups
            assert (
                len(cluster["PodGroup"])
                == (cluster.volcano is not VolcanoSupport.ABSENT) * simulation.groups
            )
            cluster.reconcile()
            assert len(cluster["ControllerRevision"]) == 2
            assert cluster.reconcile() == []
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
        check_counts += simulation.check_counts
    assert check_counts[COUNTERS_BY_FEATURE[feature]] > 2 * len(SEEDS), (
        "the simulations must exercise the feature"
    )
