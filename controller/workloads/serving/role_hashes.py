"""The pod annotation by which routers pair prefill and decode pods within a revision.

A role that a rollout does not change keeps its old revision label, so that label is not enough.
"""

from collections import defaultdict
from collections.abc import Sequence

from controller.workloads.serving import names
from controller.workloads.serving.groups import ServingGroup, get_pod_template
from controller.workloads.serving.history import ServingHistory
from datastore.pod import ROLE_HASHES_ANNOTATION


def build_annotation(
    history: ServingHistory, revision: str, aliases: dict[str, set[str]] | None = None
) -> dict[str, str]:
    """Return the annotation for a pod of `revision`. Empty if that revision has no record."""
    hashes = {template.hash for template in history.get_roles(revision).values()}
    if aliases:
        hashes = hashes.union(*(aliases.get(role_hash, ()) for role_hash in hashes))
    return {ROLE_HASHES_ANNOTATION: ",".join(sorted(hashes))} if hashes else {}


def collect_aliases(history: ServingHistory, groups: Sequence[ServingGroup]) -> dict[str, set[str]]:
    """Return, by template hash, the other `ROLE_HASH` labels that pods of that template have.

    Pods adopted from Kthena have its hashes, and routers compare the annotation with the label.
    """
    aliases = defaultdict(set)
    for replica in (replica for group in groups for replica in group.replicas):
        for pod in replica.pods:
            label = pod.labels.get(names.ROLE_HASH)
            if not label or not replica.template or label == replica.template.hash:
                continue
            template = get_pod_template(history, replica.identity.role, pod)
            if template and label != template.hash:
                aliases[template.hash].add(label)
    return dict(aliases)
