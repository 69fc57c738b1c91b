"""Validates pod evictions for ModelServings whose units have several pods.

Every replica validates, reading from the API server and not from a cache. An allowed eviction is
recorded on the ModelServing with a resource version precondition, so two replicas cannot spend the
same unit. The API server cannot filter evictions by the pod's owner. So the eviction of a pod that
is not known to belong to a ModelServing is always allowed, and the webhook's failure policy must be
Ignore. The API server checks PodDisruptionBudgets afterwards, which keep the minimum while the
webhook is down.
"""

import asyncio
import logging
import time
from contextlib import suppress

import msgspec

from controller.kube.client import KubeClient
from controller.kube.errors import ApiError, ConflictError, NotFoundError
from controller.kube.resources import CONTROLLER_REVISIONS, PODS, ApiResource
from controller.runtime.owners import Owner, get_controller_owner
from controller.workloads.history import parse_revision
from controller.workloads.pods import parse_pod
from controller.workloads.serving import names
from controller.workloads.serving.eviction import review_eviction
from controller.workloads.serving.history import ServingHistory
from controller.workloads.serving.snapshot import ServingSnapshot
from datastore.meta import Key
from datastore.workloads.serving import MODEL_SERVING

log = logging.getLogger(__name__)

_SERVINGS = ApiResource.from_kind(MODEL_SERVING)
# The sum is below the API server's webhook timeout of 10 s.
_LOOKUP_TIMEOUT = 2
_VALIDATION_TIMEOUT = 6


class EvictionValidator:
    def __init__(self, client: KubeClient, namespace: str | None, ttl: float) -> None:
        self._client = client.without_rate_limit()
        self._namespace = namespace
        self._ttl = ttl

    async def validate_eviction(self, pod: Key, *, dry_run: bool) -> str:
        """Return why the eviction of `pod` is denied, or "" if it is allowed."""
        if self._namespace and pod.namespace != self._namespace:
            return ""
        try:
            async with asyncio.timeout(_LOOKUP_TIMEOUT):
                metadata = (await self._client.get(PODS, *pod))["metadata"]
        except (ApiError, TimeoutError) as error:
            if not isinstance(error, NotFoundError):
                log.warning("Allowing the eviction of pod %s, which cannot be read: %s", pod, error)
            return ""
        owner = get_controller_owner(metadata)
        serving_kind = MODEL_SERVING.api_version, MODEL_SERVING.name
        if owner is None or (owner.api_version, owner.kind) != serving_kind:
            return ""
        try:
            async with asyncio.timeout(_VALIDATION_TIMEOUT):
                while True:
                    with suppress(ConflictError):
                        return await self._reserve_eviction(owner, metadata["uid"], dry_run)
        except NotFoundError:
            return ""
        except (ApiError, TimeoutError) as error:
            cause = str(error) or "the API server timed out"
            return f"cannot count the ready units of ModelServing {owner.name}: {cause}"

    async def _reserve_eviction(self, owner: Owner, uid: str, dry_run: bool) -> str:
        document = await self._client.get(_SERVINGS, *owner.key)
        serving = MODEL_SERVING.parse(document)
        meta, spec = serving.meta, serving.spec
        if meta.uid != owner.uid or meta.terminating:
            return ""
        if spec is None or spec.rollout_strategy.eviction_strategy is None:
            return ""
        labels = f"{names.NAME}={owner.name}"
        pods = map(parse_pod, await self._client.list(PODS, owner.namespace, labels=labels))
        stored = await self._client.list(CONTROLLER_REVISIONS, owner.namespace, labels=labels)
        revisions = [
            revision for revision in map(parse_revision, stored) if revision.owner == owner
        ]
        history = ServingHistory(owner.name, spec.template.roles, revisions)
        snapshot = ServingSnapshot(
            owner, spec, history, [pod for pod in pods if pod.owner == owner]
        )

        now = time.time()
        granted = _parse_granted_evictions(meta.annotations.get(names.EVICTIONS, ""), now)
        denial = review_eviction(snapshot, uid, granted)
        if denial == "" and not dry_run:
            annotation = msgspec.json.encode(granted | {uid: round(now + self._ttl, 3)}).decode()
            version = document["metadata"]["resourceVersion"]
            patch = {"resourceVersion": version, "annotations": {names.EVICTIONS: annotation}}
            await self._client.patch(_SERVINGS, *owner.key, {"metadata": patch})
        return denial or ""


def _parse_granted_evictions(annotation: str, now: float) -> dict[str, float]:
    """Parse the annotation: for each pod UID, the time until which its unit counts as down."""
    with suppress(msgspec.DecodeError):
        entries = msgspec.json.decode(annotation, type=dict[str, float])
        return {uid: expires_at for uid, expires_at in entries.items() if expires_at > now}
    return {}
