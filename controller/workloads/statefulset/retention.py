"""The claims that a pod needs, and the owners that the retention policy requires for them."""

from collections.abc import Iterator

from controller.runtime.owners import Owner
from controller.workloads.statefulset.actions import CreateClaim, SetClaimOwner
from controller.workloads.statefulset.claim import Claim
from controller.workloads.statefulset.snapshot import StatefulSetSnapshot
from datastore.workloads.statefulset_template import ClaimTemplate


def format_claim_name(template: ClaimTemplate, pod_name: str) -> str:
    return f"{template.metadata.name}-{pod_name}"


def list_missing_claims(snapshot: StatefulSetSnapshot, ordinal: int) -> list[CreateClaim]:
    return [
        CreateClaim(template, ordinal)
        for template in snapshot.spec.volume_claim_templates
        if format_claim_name(template, snapshot.get_pod_name(ordinal)) not in snapshot.claims
    ]


def find_terminating_claim(snapshot: StatefulSetSnapshot, ordinal: int) -> Claim | None:
    """Return a claim that a new pod must not mount, because it is about to be deleted."""
    for template in snapshot.spec.volume_claim_templates:
        claim = snapshot.claims.get(format_claim_name(template, snapshot.get_pod_name(ordinal)))
        if claim and (claim.terminating or _has_stale_owner(snapshot, claim, ordinal)):
            return claim
    return None


def plan_ownership_changes(snapshot: StatefulSetSnapshot) -> Iterator[tuple[int, SetClaimOwner]]:
    """Yield each ownership change, with the ordinal of its claim."""
    desired_ordinals = set(snapshot.desired_ordinals)
    templates = {template.metadata.name for template in snapshot.spec.volume_claim_templates}
    selector = snapshot.spec.selector.match_labels
    for claim in snapshot.claims.values():
        stem, _, digits = claim.name.rpartition("-")
        ordinal = int(digits)
        if claim.terminating or _has_stale_owner(snapshot, claim, ordinal):
            continue
        stateful_pod = snapshot.pods_by_ordinal.get(ordinal)
        own_uids = (
            {snapshot.owner.uid, stateful_pod.pod.uid} if stateful_pod else {snapshot.owner.uid}
        )
        owner_uids = [owner.uid for owner in claim.owners if owner.uid in own_uids]
        # The name is not sufficient: without a pod, a claim must also match the selector.
        matches_labels = bool(selector) and selector.items() <= claim.labels.items()
        matches_name = stem.removesuffix(f"-{snapshot.owner.name}") in templates
        if not owner_uids and not (matches_name and (stateful_pod or matches_labels)):
            continue
        has_foreign_controller = claim.owner is not None and claim.owner.uid not in own_uids
        owner = (
            None
            if has_foreign_controller
            else _get_desired_owner(snapshot, ordinal, ordinal in desired_ordinals)
        )
        removed_uids = tuple(uid for uid in owner_uids if owner is None or uid != owner.uid)
        added_owner = owner if owner and owner.uid not in owner_uids else None
        if removed_uids or added_owner:
            yield ordinal, SetClaimOwner(claim, removed_uids, added_owner)


def _get_desired_owner(
    snapshot: StatefulSetSnapshot, ordinal: int, is_desired: bool
) -> Owner | None:
    policy = snapshot.spec.persistent_volume_claim_retention_policy
    stateful_pod = snapshot.pods_by_ordinal.get(ordinal)
    if stateful_pod and not is_desired and policy.when_scaled == "Delete":
        return Owner(
            "v1", "Pod", stateful_pod.pod.namespace, stateful_pod.pod.name, stateful_pod.pod.uid
        )
    return snapshot.owner if policy.when_deleted == "Delete" else None


def _has_stale_owner(snapshot: StatefulSetSnapshot, claim: Claim, ordinal: int) -> bool:
    """Whether an earlier pod or set of the same name owns `claim`, so that it will be deleted."""
    stateful_pod, stateful_set = snapshot.pods_by_ordinal.get(ordinal), snapshot.owner
    uids = {
        ("Pod", snapshot.get_pod_name(ordinal)): stateful_pod.pod.uid if stateful_pod else "",
        (stateful_set.kind, stateful_set.name): stateful_set.uid,
    }
    return any(uids.get((o.kind, o.name), o.uid) != o.uid for o in claim.owners)
