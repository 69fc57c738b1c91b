"""The client side of `inferlane rollout`, based on a workload's status and ControllerRevisions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, override

from controller.kube.client import KubeClient
from controller.kube.errors import ApiError
from controller.kube.resources import CONTROLLER_REVISIONS, PODS, ApiResource, Json
from controller.runtime.conditions import Condition
from controller.runtime.owners import Owner
from controller.workloads.history import CHANGE_CAUSE, Revision, parse_revision, sort_oldest_first
from controller.workloads.pods import parse_pod
from controller.workloads.progress import STALLED
from controller.workloads.reconciler import INVALID_SPEC
from controller.workloads.serving.groups import observe_groups
from controller.workloads.serving.history import (
    ServingHistory,
    build_revision_data,
    compute_role_hash,
    get_role_settings,
    parse_revision_roles,
)
from controller.workloads.serving.names import NAME
from controller.workloads.serving.snapshot import ServingSnapshot
from controller.workloads.serving.status import describe_unknown_revisions
from controller.workloads.statefulset.history import parse_revision_template
from controller.workloads.statefulset.revision_template import RevisionTemplate
from controller.workloads.statefulset.status import NO_REPLICAS
from datastore.kind import Kind
from datastore.meta import Key
from datastore.workloads.serving import MODEL_SERVING, ModelServingSpec
from datastore.workloads.statefulset import ADVANCED_STATEFUL_SET, StatefulSetSpec


@dataclass(frozen=True)
class RolloutKind:
    kind: Kind[Any]
    unit_name: str
    get_templates: Callable[[Revision], Json | None]
    """Returns them in the format of `spec.template`, or None if the data is unrecognized."""
    matches: Callable[[Revision, Any], bool]
    restore_template: Callable[[Json, Json], Json]
    """Builds `spec.template` from its stored value and a revision's templates."""

    @property
    def aliases(self) -> set[str]:
        kind = self.kind
        names = (kind.name.lower(), kind.plural, *kind.short_names)
        suffixes = ("", f".{kind.group}", f".{kind.version}.{kind.group}")
        return {name + suffix for name in names for suffix in suffixes}


def _get_revision_roles(revision: Revision) -> Json | None:
    roles = [template.role for template in revision.decode_with(parse_revision_roles).values()]
    settings = get_role_settings(revision)
    recorded = [
        role | settings.get(role["name"], {}) for role in build_revision_data(roles)["data"]
    ]
    return {"roles": recorded} if roles else None


def _has_same_roles(revision: Revision, spec: ModelServingSpec) -> bool:
    recorded = {template.hash for template in revision.decode_with(parse_revision_roles).values()}
    return recorded == set(map(compute_role_hash, spec.template.roles))


def _restore_roles(stored: Json, recorded: Json) -> Json:
    """Restore the `recorded` roles. One that is still in the spec keeps its other settings."""
    pod_fields = ("entryTemplate", "workerReplicas", "workerTemplate")
    spec_roles = {role["name"]: role for role in stored["roles"]}
    roles = [
        {
            name: value
            for name, value in spec_roles.get(role["name"], role).items()
            if name not in pod_fields
        }
        | {name: role[name] for name in pod_fields if name in role}
        for role in recorded["roles"]
    ]
    return stored | {"roles": roles}


def _get_revision_template(revision: Revision) -> Json | None:
    if (revision_template := revision.decode_with(parse_revision_template)) is None:
        return None
    template = revision_template.to_payload()["spec"]["template"]
    return {name: template[name] for name in ("metadata", "spec")}


def _has_same_template(revision: Revision, spec: StatefulSetSpec) -> bool:
    return revision.decode_with(parse_revision_template) == RevisionTemplate.from_template(
        spec.template
    )


ROLLOUT_KINDS = (
    RolloutKind(MODEL_SERVING, "groups", _get_revision_roles, _has_same_roles, _restore_roles),
    RolloutKind(
        ADVANCED_STATEFUL_SET,
        "pods",
        _get_revision_template,
        _has_same_template,
        lambda _, recorded: recorded,
    ),
)


class HistoryEntry(NamedTuple):
    revision: Revision
    templates: Json
    matches_spec: bool
    is_stable: bool

    @property
    def tags(self) -> list[str]:
        return ["current"] * self.matches_spec + ["stable"] * self.is_stable

    @property
    def images(self) -> list[str]:
        return list(dict.fromkeys(_iter_images(self.templates)))


class UndoResult(NamedTuple):
    number: int
    """The number of the revision that the spec now matches."""
    changed: bool


def _iter_images(value: object) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(containers := value.get("containers"), list):
        yield from (str(c.get("image") or "") for c in containers if isinstance(c, dict))
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_images(item)


class RolloutClient:
    """Rollout operations on one workload.

    Methods raise `ApiError`, or `ValueError` with a message for the user.
    """

    def __init__(self, client: KubeClient, rollout_kind: RolloutKind, key: Key) -> None:
        self._client = client
        self._rollout_kind = rollout_kind
        self._resource = ApiResource.from_kind(rollout_kind.kind)
        self._key = key

    @override
    def __str__(self) -> str:
        return f"{self._rollout_kind.kind.name.lower()}/{self._key.name}"

    async def fetch_status(self, pinned_revision: int = 0) -> tuple[bool, str]:
        """Return whether the rollout is complete, and a one-line summary."""
        document = await self._fetch_workload()
        spec, status = document["spec"], document.get("status") or {}
        if document["metadata"].get("deletionTimestamp"):
            raise ValueError(f"{self} is being deleted")
        if status.get("observedGeneration") != document["metadata"]["generation"]:
            return False, f"Waiting for the controller to see the spec of {self}"
        conditions = {
            condition["type"]: Condition.from_json(condition)
            for condition in status.get("conditions") or ()
        }
        available = conditions.get("Available") or Condition("Available", None, "")
        if available.reason == INVALID_SPEC:
            raise ValueError(f"{self} is invalid: {available.message}")
        if (spec.get("updateStrategy") or {}).get("type") == "OnDelete":
            raise ValueError(f"{self} has no rollouts, as its updateStrategy is OnDelete")
        if (
            pinned_revision
            and not self.find_entry(
                await self._fetch_history(document), pinned_revision
            ).matches_spec
        ):
            raise ValueError(
                f"revision {pinned_revision} is not the one that {self} is rolling out"
            )
        if stalled := conditions.get(STALLED):
            undo_hint = "".join(
                f" To go back: inferlane rollout undo {self} -n {self._key.namespace} "
                f"--to-revision={entry.revision.number}"
                for entry in await self._fetch_history(document)
                if entry.is_stable and not entry.matches_spec
            )
            raise ValueError(f"{self} is stalled. {stalled.message}.{undo_hint}")

        updated, desired = status.get("updatedReplicas", 0), spec["replicas"]
        counts = f"{min(updated, desired)} of {desired} {self._rollout_kind.unit_name} updated"
        is_settled = available.status or available.reason == NO_REPLICAS
        if is_settled and "rollout" not in status and status.get("replicas", 0) <= desired:
            partition_note = (
                f": {counts}, up to the partition" if updated < status.get("replicas", 0) else ""
            )
            skipped_note = await self._describe_skipped_pods(document, available)
            return True, f"{self} successfully rolled out{partition_note}{skipped_note}"
        paused = (spec.get("updateStrategy") or {}).get("rollingUpdate", {}).get("paused")
        detail = "It is paused" if paused else "" if is_settled else available.message
        return False, f"Waiting for {self}: {counts}. {detail}".rstrip()

    async def fetch_history(self) -> list[HistoryEntry]:
        return await self._fetch_history(await self._fetch_workload())

    def find_entry(self, entries: Sequence[HistoryEntry], number: int) -> HistoryEntry:
        matches = [entry for entry in entries if entry.revision.number == number]
        if len(matches) > 1:
            raise ValueError(f"several revisions have the number {number}; upgrade the controller")
        if not matches:
            numbers = ", ".join(str(entry.revision.number) for entry in entries) or "none"
            raise ValueError(f"{self} has no revision {number}; it has {numbers}")
        return matches[0]

    async def undo_rollout(self, number: int, dry_run: str) -> UndoResult:
        document = await self._fetch_workload()
        entries = await self._fetch_history(document)
        if number:
            entry = self.find_entry(entries, number)
        elif others := [entry for entry in entries if not entry.matches_spec]:
            entry = next((other for other in others if other.is_stable), others[-1])
        else:
            raise ValueError(f"{self} has no earlier revision")
        operations = [] if entry.matches_spec else self._build_undo_patch(document, entry)
        if operations and dry_run != "client":
            path = self._resource.build_path(*self._key) + (
                "?dryRun=All" if dry_run == "server" else ""
            )
            headers = {"Content-Type": "application/json-patch+json"}
            await self._client.request("PATCH", path, operations, headers)
        return UndoResult(entry.revision.number, not entry.matches_spec)

    def _build_undo_patch(self, document: Json, entry: HistoryEntry) -> list[Json]:
        """Build a JSON patch that fails if the spec, but not the status, has changed since read."""
        metadata = document["metadata"]
        template = self._rollout_kind.restore_template(
            document["spec"]["template"], entry.templates
        )
        # Other spec fields may refer to a role that the revision lacks. The CRD cannot check that.
        restored = self._rollout_kind.kind.parse(
            document | {"spec": document["spec"] | {"template": template}}
        )
        if restored.spec is None:
            causes = "; ".join(map(str, restored.problems))
            raise ValueError(
                f"revision {entry.revision.number} would make {self} invalid: {causes}"
            )
        operations: list[Json] = [
            {"op": "test", "path": "/metadata/generation", "value": metadata["generation"]},
            {"op": "replace", "path": "/spec/template", "value": template},
        ]
        # Otherwise the reverted change's cause would be recorded on the restored revision.
        path = f"/metadata/annotations/{CHANGE_CAUSE.replace('/', '~1')}"
        cause = entry.revision.annotations.get(CHANGE_CAUSE)
        if CHANGE_CAUSE in (metadata.get("annotations") or {}):
            change = {"op": "replace", "value": cause} if cause else {"op": "remove"}
            operations.append(change | {"path": path})
        return operations

    async def _describe_skipped_pods(self, document: Json, available: Condition) -> str:
        """Return a message suffix for the ModelServing pods that no rollout updates, or ""."""
        kind = self._rollout_kind.kind
        resource = kind.parse(document)
        if not isinstance(spec := resource.spec, ModelServingSpec):
            return ""
        owner = Owner.from_meta(kind, resource.meta)
        try:
            listed = await self._client.list(PODS, owner.namespace, labels=f"{NAME}={owner.name}")
            revisions = await self._fetch_revisions(owner.uid)
        except ApiError:  # The user may lack permission. The condition lists those pods too.
            return f". {available.message}"
        pods = [pod for pod in map(parse_pod, listed) if pod.owner == owner and not pod.terminating]
        update_revision = document["status"].get("updateRevision", "")
        history = ServingHistory(owner.name, spec.template.roles, revisions, update_revision)
        return describe_unknown_revisions(
            observe_groups(ServingSnapshot(owner, spec, history, pods))
        )

    async def _fetch_revisions(self, owner_uid: str) -> list[Revision]:
        stored = await self._client.list(CONTROLLER_REVISIONS, self._key.namespace)
        return [r for r in map(parse_revision, stored) if r.owner and r.owner.uid == owner_uid]

    async def _fetch_workload(self) -> Json:
        return await self._client.get(self._resource, *self._key)

    async def _fetch_history(self, document: Json) -> list[HistoryEntry]:
        rollout_kind = self._rollout_kind
        owned = await self._fetch_revisions(document["metadata"]["uid"])
        spec = rollout_kind.kind.parse(document).spec
        stable = document.get("status", {}).get("stableRevision")
        return [
            HistoryEntry(
                revision,
                templates,
                matches_spec=spec is not None and rollout_kind.matches(revision, spec),
                is_stable=revision.name in (stable, f"{self._key.name}-{stable}"),
            )
            for revision in sort_oldest_first(owned)
            if (templates := rollout_kind.get_templates(revision))
        ]
