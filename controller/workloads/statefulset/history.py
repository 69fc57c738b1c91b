"""The templates of a set's revisions, and the selection of its current and stable revisions."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from controller.workloads.history import (
    Revision,
    compute_content_hash,
    find_unused_name,
    sort_oldest_first,
)
from controller.workloads.statefulset.revision_template import RevisionTemplate
from controller.workloads.statefulset.stateful_pod import StatefulPod


def parse_revision_template(revision: Revision) -> RevisionTemplate | None:
    return RevisionTemplate.from_payload(revision.data)


@dataclass(frozen=True, slots=True)
class StatefulSetHistory:
    templates: Mapping[str, RevisionTemplate]
    """By revision name."""
    update_revision: str
    """The revision of the set's template."""
    collision_count: int = 0

    @classmethod
    def build(
        cls,
        name: str,
        spec_template: RevisionTemplate,
        stored: Iterable[Revision],
        is_name_taken: Callable[[str], bool],
        collision_count: int,
    ) -> Self:
        parsed = (
            (entry.name, entry.decode_with(parse_revision_template))
            for entry in sort_oldest_first(stored)
        )
        templates = {revision: template for revision, template in parsed if template}
        update = next((key for key in reversed(templates) if templates[key] == spec_template), None)
        if update is None:
            update, collision_count = find_unused_name(
                lambda salt: f"{name}-{compute_content_hash([spec_template.to_payload(), salt])}",
                is_name_taken,
                collision_count,
            )
        return cls({update: spec_template} | templates, update, collision_count)


def select_current_revision(
    history: StatefulSetHistory,
    previous: str,
    pods_by_ordinal: Mapping[int, StatefulPod],
    desired_ordinals: Collection[int],
) -> str:
    """Select the last revision at which every pod was ready. The partition's pods use it."""
    in_use = Counter(stateful_pod.revision for stateful_pod in pods_by_ordinal.values())
    if _are_all_ready(pods_by_ordinal, desired_ordinals) and len(in_use) <= 1:
        return next((name for name in in_use if name in history.templates), history.update_revision)
    # With no `previous`, the set is new, and any pods that it has were adopted.
    candidates = (
        previous,
        *(name for name, _ in in_use.most_common() if name != history.update_revision),
    )
    return next((name for name in candidates if name in history.templates), history.update_revision)


def select_stable_revision(
    history: StatefulSetHistory,
    persisted_status: Mapping[str, Any],
    pods_by_ordinal: Mapping[int, StatefulPod],
    desired_ordinals: Collection[int],
) -> str:
    """Select the stable revision, or "". Unlike the current one, pods must have run it."""
    in_use = {stateful_pod.revision for stateful_pod in pods_by_ordinal.values()}
    is_ready = desired_ordinals and _are_all_ready(pods_by_ordinal, desired_ordinals)
    verified = in_use if is_ready and len(in_use) == 1 else ()
    previous = persisted_status.get("stableRevision", "")
    current_revision = persisted_status.get("currentRevision", "")
    # Migrate a status of the first release, which has neither `stableRevision` nor `rollout`.
    if not (previous or persisted_status.get("rollout")):
        is_current_ready = any(
            stateful_pod.settled and stateful_pod.revision == current_revision
            for stateful_pod in pods_by_ordinal.values()
        )
        previous = current_revision if is_current_ready else ""
    return next((name for name in (*verified, previous) if name in history.templates), "")


def _are_all_ready(
    pods_by_ordinal: Mapping[int, StatefulPod], desired_ordinals: Collection[int]
) -> bool:
    return all(
        ordinal in pods_by_ordinal and pods_by_ordinal[ordinal].settled
        for ordinal in desired_ordinals
    )
