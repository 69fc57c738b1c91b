"""Builds a group's Volcano PodGroup. No other module converts to Volcano's types."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from controller.kube.resources import ApiResource, Json
from controller.workloads.canonical import canonicalize
from controller.workloads.serving import manifests, names
from controller.workloads.serving.groups import ServingGroup
from controller.workloads.serving.snapshot import ServingChild, ServingSnapshot, VolcanoSupport
from datastore.quantity import format_quantity
from datastore.workloads.pod_spec import PodSpec, Resources
from datastore.workloads.serving_role import RolePods, TopologyPolicy

POD_GROUPS = ApiResource("scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups")

_MANAGED_FIELDS = ("minMember", "minResources", "networkTopology", "subGroupPolicy")


def build_pod_group(snapshot: ServingSnapshot, group: ServingGroup) -> Json:
    serving = snapshot.owner.name
    name = names.format_group_name(serving, group.ordinal)
    labels = {names.NAME: serving, names.GROUP_NAME: name}
    metadata = manifests.build_metadata(snapshot, name, labels, block=False)
    spec = _build_spec(snapshot, group)
    annotations = {
        key: spec[field] for field, key in names.POD_GROUP_FIELDS.items() if field in spec
    }
    return {
        "apiVersion": POD_GROUPS.api_version,
        "kind": "PodGroup",
        "metadata": metadata | {"annotations": {names.VOLCANO_GROUP: name, **annotations}},
        "spec": spec,
    }


def build_drift_patch(stored: ServingChild, desired_spec: Mapping[str, Any]) -> Json:
    """Return the merge patch that sets the managed fields to `desired_spec`. May be empty."""
    spec, annotations, fields = {}, {}, list(_MANAGED_FIELDS)
    for name, key in names.POD_GROUP_FIELDS.items():
        if name in desired_spec or key in stored.annotations:
            fields.append(name)
        if desired_spec.get(name) != stored.annotations.get(key):
            annotations[key] = desired_spec.get(name)
    for name in fields:
        actual, desired = stored.spec.get(name), desired_spec.get(name)
        if _normalize_field(name, actual) == _normalize_field(name, desired):
            continue
        if isinstance(actual, dict) and isinstance(desired, dict):
            desired = dict.fromkeys(actual) | desired
        spec[name] = desired
    patch: Json = {"spec": spec} if spec else {}
    if annotations:
        patch["metadata"] = {"annotations": annotations}
    return patch


def _normalize_field(name: str, value: object) -> object:
    """Normalize `value`: the CRD defaults the queue, and Volcano re-serializes the PodGroup."""
    if name == "minResources":
        return canonicalize({"requests": value})
    return value or ("default" if name == "queue" else None)


def _build_spec(snapshot: ServingSnapshot, group: ServingGroup) -> Json:
    template = snapshot.spec.template
    min_member = 0
    resources: dict[str, Decimal] = defaultdict(Decimal)
    subgroups = []
    for role, replicas in _iter_roles(group):
        minimum = min(replicas, template.gang_minimums.get(role.name, replicas))
        min_member += role.pods_per_replica * minimum
        for pod_index, pod_count in enumerate(
            (minimum, minimum * role.worker_replicas)[: role.pods_per_replica]
        ):
            for resource, amount in compute_pod_requests(
                role.get_pod_template(pod_index).partial_spec
            ).items():
                resources[resource] += amount * pod_count
        selector = {names.NAME: snapshot.owner.name, names.ROLE: role.name}
        subgroups.append(
            {
                "name": role.name,
                "labelSelector": {"matchLabels": selector},
                "matchLabelKeys": [names.ROLE_ID],
                "subGroupSize": role.pods_per_replica,
                "minSubGroups": minimum,
                **_build_topology(template.get_role_topology(role.name)),
            }
        )
    optional = {
        "minResources": {name: format_quantity(n) for name, n in sorted(resources.items()) if n},
        "queue": snapshot.queue,
        "priorityClassName": _select_priority_class(group),
        "subGroupPolicy": subgroups if snapshot.volcano is VolcanoSupport.SUBGROUPS else None,
        **_build_topology(template.network_topology.group_policy),
    }
    return {"minMember": min_member} | {name: value for name, value in optional.items() if value}


def _select_priority_class(group: ServingGroup) -> str | None:
    """Return the highest priority class in the group's templates.

    Volcano orders and preempts a gang by the class of its PodGroup alone. The value of a class is
    read from the pods, where admission has resolved it. Until they exist, the first class is used.
    """
    classes = [
        name
        for role, replicas in _iter_roles(group)
        for pod_index in range(min(role.pods_per_replica, 2) if replicas else 0)
        if (name := role.get_pod_template(pod_index).spec.get("priorityClassName"))
    ]
    priorities = {pod.priority_class: pod.priority for pod in group.pods}
    return max(classes, key=lambda name: priorities.get(str(name), -math.inf), default=None)


def _iter_roles(group: ServingGroup) -> Iterator[tuple[RolePods, int]]:
    """Yield each role as `group` runs it, with its replica count.

    During a rollout between two sizes, the smaller is used: a gang that requires more pods than the
    group has would never let the first new replica be scheduled.
    """
    for name, target in group.layout.items():
        running = [
            r.template for r in group.get_role_replicas(name) if r.template and not r.deleting
        ]
        running.sort(key=lambda template: (template.role.pods_per_replica, template.hash))
        if template := (running[0] if running else target.template):
            yield template.role, target.replicas


def _build_topology(policy: TopologyPolicy | None) -> Json:
    if policy is None:
        return {}
    fields = {
        "mode": policy.mode,
        "highestTierAllowed": policy.highest_tier_allowed,
        "highestTierName": policy.highest_tier_name or None,
    }
    return {"networkTopology": {name: v for name, v in fields.items() if v is not None}}


def compute_pod_requests(pod: PodSpec) -> dict[str, Decimal]:
    """Compute the resources that the scheduler reserves for `pod`, by the Kubernetes rule.

    An init container runs only with the sidecars that started before it. Sidecars then keep running
    with the containers.
    """
    running: dict[str, Decimal] = defaultdict(Decimal)
    peak: dict[str, Decimal] = defaultdict(Decimal)
    for container in pod.init_containers:
        for resource, amount in _get_effective_requests(container.resources).items():
            peak[resource] = max(peak[resource], running[resource] + amount)
            if container.restart_policy == "Always":
                running[resource] += amount
    for container in pod.containers:
        for resource, amount in _get_effective_requests(container.resources).items():
            running[resource] += amount
    total = {resource: max(amount, peak[resource]) for resource, amount in running.items()}
    total = pod.resources.limits | total | pod.resources.requests
    for resource, amount in pod.overhead.items():
        total[resource] = total.get(resource, Decimal()) + amount
    return total


def _get_effective_requests(resources: Resources) -> dict[str, Decimal]:
    """Return the requests, which default to the limits. GPUs usually have only a limit."""
    return resources.limits | resources.requests
