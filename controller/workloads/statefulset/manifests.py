"""Converts a plan's actions to steps, and builds their manifests and patches."""

from collections.abc import Iterator, Mapping
from copy import deepcopy

from controller.kube.resources import Json
from controller.runtime.conditions import format_timestamp
from controller.workloads.drain import add_pre_stop_hooks
from controller.workloads.in_place import build_images_patch
from controller.workloads.statefulset import in_place, lifecycle
from controller.workloads.statefulset.actions import (
    Action,
    CreateClaim,
    CreatePod,
    DeletePod,
    PatchPod,
    SetClaimOwner,
    SetGates,
)
from controller.workloads.statefulset.retention import format_claim_name
from controller.workloads.statefulset.snapshot import StatefulSetSnapshot
from controller.workloads.steps import ConfirmOwner, Create, Delete, Patch, RecordEvent, Step
from datastore.workloads.pod_state import STATE_LABEL
from datastore.workloads.statefulset import (
    POD_INDEX_LABEL,
    POD_NAME_LABEL,
    REVISION_LABEL,
    StatefulSetSpec,
)


def build_steps(snapshot: StatefulSetSnapshot, action: Action) -> Iterator[Step]:
    match action:
        case CreatePod():
            yield Create("Pod", build_pod(snapshot, action), batch="pods")
        case CreateClaim():
            yield Create("PersistentVolumeClaim", build_claim(snapshot, action), batch="claims")
        case DeletePod(pod, reason):
            # The pod may have become ready since the snapshot, or a hook may now block its
            # deletion.
            yield Delete("Pod", pod, reason, pod.resource_version)
        case PatchPod(pod, labels):
            state = labels.get(STATE_LABEL)
            reason = f"its state is {state}" if state else "in-place update continues"
            yield Patch("Pod", pod, build_pod_patch(action), reason, "strategic")
            if action.revision:
                yield from _build_update_events(action)
        case SetGates(pod, gates):
            reason = ", ".join(f"{gate} is {is_open}" for gate, is_open in gates.items())
            yield Patch(
                "Pod", pod, build_gates_patch(action, snapshot.now), reason, "strategic", "status"
            )
        case SetClaimOwner(claim, _, owner):
            if owner == snapshot.owner:
                yield ConfirmOwner()
            reason = f"its owner is {owner.kind} {owner.name}" if owner else "it is to be retained"
            yield Patch(
                "PersistentVolumeClaim", claim, build_claim_patch(action), reason, "strategic"
            )


def _build_update_events(action: PatchPod) -> Iterator[Step]:
    name = action.pod.name
    yield RecordEvent(
        "SuccessfulUpdatePodInPlace", f"Updated pod {name} in place to {action.revision}"
    )
    if action.images and in_place.GATE not in action.pod.gates:
        message = (
            f"Pod {name} was created without the readiness gate {in_place.GATE}, so it stayed "
            "Ready: the router drained it, but a Service did not. Recreate it to add the gate"
        )
        yield RecordEvent("NoReadinessGate", message, "Warning")


def build_pod(snapshot: StatefulSetSnapshot, action: CreatePod) -> Json:
    spec, name = snapshot.spec, snapshot.get_pod_name(action.ordinal)
    revision_template = snapshot.history.templates[action.revision]
    pod_spec = deepcopy(revision_template.spec)
    add_pre_stop_hooks(pod_spec, spec.drain_seconds)
    claimed = {
        template.metadata.name: {"claimName": format_claim_name(template, name)}
        for template in spec.volume_claim_templates
    }
    volumes = [{"name": key, "persistentVolumeClaim": claim} for key, claim in claimed.items()]
    volumes += [v for v in revision_template.spec.get("volumes") or () if v["name"] not in claimed]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "namespace": snapshot.owner.namespace,
            "labels": {
                **revision_template.labels,
                POD_NAME_LABEL: name,
                POD_INDEX_LABEL: str(action.ordinal),
                REVISION_LABEL: action.revision,
                STATE_LABEL: lifecycle.get_initial_state(spec.lifecycle),
            },
            "annotations": {
                **revision_template.annotations,
                lifecycle.TIMESTAMP_ANNOTATION: format_timestamp(snapshot.now),
            },
            "finalizers": list(revision_template.finalizers),
            "ownerReferences": [snapshot.owner.build_reference()],
        },
        "spec": {
            **pod_spec,
            "hostname": name,
            **({"subdomain": spec.service_name} if spec.service_name else {}),
            "volumes": volumes,
            "readinessGates": _build_readiness_gates(spec, revision_template.spec),
        },
    }


def _build_readiness_gates(spec: StatefulSetSpec, pod_spec: Json) -> list[Json]:
    """Build the gates that the policies need. Gates cannot be added to an existing pod."""
    gates = [gate["conditionType"] for gate in pod_spec.get("readinessGates") or ()]
    if spec.rolling_update.pod_update_policy != "ReCreate" and in_place.GATE not in gates:
        gates.append(in_place.GATE)
    if lifecycle.needs_gate(spec.lifecycle) and set(lifecycle.GATES).isdisjoint(gates):
        gates.append(lifecycle.GATE)
    return [{"conditionType": gate} for gate in gates]


def build_claim(snapshot: StatefulSetSnapshot, action: CreateClaim) -> Json:
    spec, metadata = snapshot.spec, action.template.metadata
    owned = spec.persistent_volume_claim_retention_policy.when_deleted == "Delete"
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {
            "name": format_claim_name(action.template, snapshot.get_pod_name(action.ordinal)),
            "namespace": snapshot.owner.namespace,
            "labels": metadata.labels | spec.selector.match_labels,
            "annotations": metadata.annotations,
            "finalizers": list(metadata.finalizers),
            "ownerReferences": [snapshot.owner.build_reference()] if owned else [],
        },
        "spec": action.template.spec,
    }


def build_pod_patch(action: PatchPod) -> Json:
    """Build a strategic merge patch that fails if the pod has changed since the snapshot."""
    metadata = {
        "resourceVersion": action.pod.resource_version,
        "labels": dict(action.labels),
        "annotations": dict(action.annotations),
        "finalizers": _filter_by_flag(action.finalizers, True),
        "$deleteFromPrimitiveList/finalizers": _filter_by_flag(action.finalizers, False),
    }
    present = {name: value for name, value in metadata.items() if value}
    return {"metadata": present} | build_images_patch(action.images)


def _filter_by_flag(flags: Mapping[str, bool], value: bool) -> list[str]:
    return [name for name, flag in flags.items() if flag == value]


def build_gates_patch(action: SetGates, now: float) -> Json:
    """Build a patch of the pod's status that fails if the pod has changed since the snapshot."""
    reasons = {gate: None if is_open else action.reason for gate, is_open in action.gates.items()}
    if action.pod.ready and not all(action.gates.values()):
        reasons["Ready"] = "ReadinessGatesNotReady"
    conditions = [
        {
            "type": condition,
            "status": str(reason is None),
            "reason": reason,
            "lastTransitionTime": format_timestamp(now),
        }
        for condition, reason in reasons.items()
    ]
    return {
        "metadata": {"resourceVersion": action.pod.resource_version},
        "status": {"conditions": conditions},
    }


def build_claim_patch(action: SetClaimOwner) -> Json:
    references: list[Json] = [{"$patch": "delete", "uid": uid} for uid in action.removed_owner_uids]
    if action.added_owner:
        references.append(
            action.added_owner.build_reference(block=action.added_owner.kind != "Pod")
        )
    return {"metadata": {"ownerReferences": references}}
