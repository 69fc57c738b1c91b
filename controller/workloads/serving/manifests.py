"""Builds the pods and the headless Services of a role replica."""

from collections.abc import Mapping
from copy import deepcopy
from hashlib import sha1

from controller.kube.resources import Json
from controller.workloads.drain import add_pre_stop_hooks
from controller.workloads.serving import names, role_hashes
from controller.workloads.serving.history import RoleTemplate
from controller.workloads.serving.names import PodIdentity
from controller.workloads.serving.snapshot import ServingSnapshot
from datastore.pod import ROLE_HASHES_ANNOTATION
from datastore.workloads.pod_state import DRAIN_ANNOTATION, SERVING_STATE_ANNOTATION
from datastore.workloads.serving_plugin import PodTweaks

_LWS_PREFIX = "leaderworkerset.sigs.k8s.io/"
_RESERVED_KEYS = (
    names.ENTRY,
    names.GROUP_LEADER,
    names.RETIRING,
    names.COMPLETE,
    names.STARTED_REPLICAS,
    names.STARTUP_RESTARTS,
    names.SURGE,
    names.SCHEDULER,
    SERVING_STATE_ANNOTATION,
    DRAIN_ANNOTATION,
    ROLE_HASHES_ANNOTATION,
)


def build_metadata(
    snapshot: ServingSnapshot, name: str, labels: Mapping[str, str], *, block: bool
) -> Json:
    return {
        "name": name,
        "namespace": snapshot.owner.namespace,
        "labels": dict(labels),
        "ownerReferences": [snapshot.owner.build_reference(block=block)],
    }


def build_services(snapshot: ServingSnapshot, identity: PodIdentity) -> list[Json]:
    """Build Services that resolve unready pods: the entry pod, and with the plugin all pods."""
    replica_selector = {
        name: value for name, value in identity.labels.items() if name != names.NAME
    }
    labels, selectors = identity.labels, {identity.name: replica_selector | {names.ENTRY: "true"}}
    if snapshot.spec.has_headless_services(identity.role):
        labels[names.PLUGIN] = "headless-service"
        selectors[identity.discovery_name] = replica_selector
    return [
        {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": build_metadata(snapshot, name, labels, block=True),
            "spec": {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector},
        }
        for name, selector in selectors.items()
    ]


def build_pod(
    snapshot: ServingSnapshot,
    identity: PodIdentity,
    template: RoleTemplate,
    surge: str | None = None,
) -> Json:
    source = template.role.get_pod_template(identity.pod_index)
    labels = dict(source.metadata.labels) if source.metadata else {}
    annotations = dict(source.metadata.annotations) if source.metadata else {}
    spec = deepcopy(source.spec) | {"schedulerName": snapshot.spec.scheduler_name}
    entry_address = f"{identity._replace(pod_index=0).name}.{snapshot.owner.namespace}"
    values = str(template.role.pods_per_replica), entry_address, str(identity.pod_index)
    environment = dict(zip(names.INJECTED_ENV_NAMES, values, strict=True))
    for container in (*spec["containers"], *(spec.get("initContainers") or ())):
        _prepend_env(container, environment)
    # Workers get the hook too, since their entry pod cannot finish a request without them.
    add_pre_stop_hooks(spec, snapshot.spec.template.drain_seconds)

    for plugin in snapshot.spec.plugins:
        if not plugin.scope.includes_pod(identity.role, identity.pod_index):
            continue
        if plugin.name == "demo-pod-tweaks":
            _apply_tweaks(spec, annotations, plugin.tweaks)
        elif plugin.name == "headless-service" and template.role.worker_template:
            spec |= {"hostname": identity.name, "subdomain": identity.discovery_name}
        elif plugin.name == "lws-standard-labels" and snapshot.leader_worker_set:
            labels |= _build_lws_labels(snapshot.leader_worker_set, identity)

    # Applied last: a template must not be able to move a pod to another group or revision.
    for name in _RESERVED_KEYS:
        labels.pop(name, None)
        annotations.pop(name, None)
    labels |= identity.labels | {names.REVISION: template.revision, names.ROLE_HASH: template.hash}
    annotations |= role_hashes.build_annotation(snapshot.history, template.revision)
    if identity.pod_index == 0:
        labels[names.ENTRY] = "true"
    if surge:
        annotations[names.SURGE] = surge
    if snapshot.spec.scheduler_name not in ("volcano", "default-scheduler", ""):
        annotations[names.SCHEDULER] = snapshot.spec.scheduler_name
    if snapshot.gang_scheduled:
        annotations |= identity.volcano_annotations
    metadata = build_metadata(snapshot, identity.name, labels, block=True) | {
        "annotations": annotations
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _prepend_env(container: Json, variables: Mapping[str, str]) -> None:
    """Put `variables` first: the kubelet expands `$(NAME)` only from earlier `env` entries."""
    kept = [
        variable for variable in container.get("env") or () if variable["name"] not in variables
    ]
    container["env"] = [{"name": name, "value": value} for name, value in variables.items()] + kept


def _apply_tweaks(spec: Json, annotations: dict[str, str], tweaks: PodTweaks) -> None:
    if tweaks.runtime_class_name:
        spec["runtimeClassName"] = tweaks.runtime_class_name
    annotations |= tweaks.annotations
    for container in (*spec["containers"], *(spec.get("initContainers") or ())):
        container["env"] += [dict(variable) for variable in tweaks.env]


def _build_lws_labels(owner: str, identity: PodIdentity) -> dict[str, str]:
    group = f"{owner}-{identity.group}".encode()
    return {
        f"{_LWS_PREFIX}name": owner,
        f"{_LWS_PREFIX}group-index": str(identity.group),
        f"{_LWS_PREFIX}worker-index": str(identity.pod_index),
        f"{_LWS_PREFIX}group-key": sha1(group, usedforsecurity=False).hexdigest(),
    }
