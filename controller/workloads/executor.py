"""Executes and logs the steps of one reconcile, and records the API server's errors."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import override

from controller.kube.client import KubeClient
from controller.kube.errors import ApiError, ConflictError, NotFoundError
from controller.kube.resources import ApiResource
from controller.runtime.controller import ReconcileContext
from controller.workloads.steps import (
    Chain,
    ConfirmOwner,
    Create,
    Delete,
    DryRunCreate,
    Patch,
    RecordEvent,
    RequestStep,
    Step,
)

log = logging.getLogger(__name__)

QUOTA_EXCEEDED = "QuotaExceeded"
REFUSED_AS_INVALID = "RefusedAsInvalid"
REFUSED = "Refused"
NAME_IN_USE = "NameInUse"

# Under a rate limit, a long plan becomes stale and blocks a worker that other objects need.
_MAX_REQUESTS_PER_RECONCILE = 200
# No CRD validates the fields of user templates, so these kinds are created with strict validation.
_TEMPLATED_KINDS = ("Pod", "PersistentVolumeClaim")


@dataclass(frozen=True, slots=True)
class StepFailure:
    step: RequestStep
    error: ApiError

    @property
    def is_create(self) -> bool:
        return isinstance(self.step, Create | DryRunCreate)

    @property
    def is_stale(self) -> bool:
        """Whether the child has changed or been deleted since the snapshot. Not an error."""
        return not self.is_create and isinstance(self.error, ConflictError | NotFoundError)

    @property
    def reason(self) -> str:
        if isinstance(self.error, ConflictError):
            return NAME_IN_USE
        if self.error.status in (400, 422):
            return REFUSED_AS_INVALID
        return QUOTA_EXCEEDED if "exceeded quota" in self.error.message else REFUSED

    @override
    def __str__(self) -> str:
        match self.step:
            case DryRunCreate(manifest):
                name = manifest["metadata"]["name"]
                summary = f"The rollout does not start, as a new {name} would be rejected"
            case ConfirmOwner():
                summary = "Cannot confirm that the owner exists"
            case step:
                summary = f"Cannot {_VERBS[type(step)]} {_describe_target(step)}"
        return f"{summary}: {self.error}"


_VERBS = {Create: "create", Patch: "update", Delete: "delete", DryRunCreate: "create"}


def _describe_target(step: Create | Patch | Delete) -> str:
    noun = {"Pod": "pod", "PersistentVolumeClaim": "claim"}.get(step.kind, step.kind)
    name = step.manifest["metadata"]["name"] if isinstance(step, Create) else step.child.name
    return f"{noun} {name}"


class Executor:
    """Executes chains of steps.

    A failure ends only its own chain: a rejected worker pod must not block a scale-down.
    """

    def __init__(self, client: KubeClient, context: ReconcileContext) -> None:
        self._client = client
        self._context = context
        self._owner = context.owner
        self._children = dict(context.controller.children)
        self._rejected_batches: set[str] = set()
        self.request_count = 0
        self.failures: list[StepFailure] = []
        self.deleted_uids: set[str] = set()

    @property
    def should_stop(self) -> bool:
        """Whether the spec has changed, the request limit is reached, or the API server is down."""
        is_unavailable = self.failures and self.failures[-1].error.status in (0, 429, 503, 504)
        is_over_limit = self.request_count >= _MAX_REQUESTS_PER_RECONCILE
        return bool(is_unavailable) or is_over_limit or self._context.is_stale

    async def run(self, chains: Iterable[Chain]) -> bool:
        """Execute `chains`, and return whether every step succeeded."""
        complete = True
        for chain in chains:
            for step in chain.steps:
                if not await self._execute_step(step):
                    complete = False
                    break
            else:
                complete &= await self.run(chain.dependents)
            if not complete and self.should_stop:
                break
        return complete

    async def _execute_step(self, step: Step) -> bool:
        if isinstance(step, RecordEvent):
            self._context.record_event(step.type, step.reason, step.message)
            return True
        if self.should_stop or (isinstance(step, Create) and step.batch in self._rejected_batches):
            return False
        try:
            await self._send_request(step)
        except ApiError as error:
            return self._handle_failure(StepFailure(step, error))
        self.request_count += 1
        return True

    async def _send_request(self, step: RequestStep) -> None:
        owner = self._owner
        match step:
            case Create(kind, manifest):
                await self._children[kind].create(owner, manifest, strict=kind in _TEMPLATED_KINDS)
                self._log_step(
                    "SuccessfulCreate" if kind in _TEMPLATED_KINDS else "", "Created", step
                )
            case Patch(kind, child, patch, reason, style, subresource):
                children = self._children[kind]
                await children.patch(owner, child, patch, style=style, subresource=subresource)
                self._log_step("", "Updated", step, reason)
            case Delete(kind, child, reason, version):
                if await self._children[kind].delete(owner, child, version=version):
                    self._log_step(
                        "SuccessfulDelete" if kind == "Pod" else "", "Deleted", step, reason
                    )
                self.deleted_uids.add(child.uid)
            case DryRunCreate(manifest):
                await self._children["Pod"].dry_run_create(owner, manifest)
            case ConfirmOwner():
                resource = ApiResource.from_kind(self._context.controller.kind)
                stored = (await self._client.get(resource, *owner.key))["metadata"]
                if stored["uid"] != owner.uid or stored.get("deletionTimestamp"):
                    raise ConflictError(409, f"{owner.key} has been deleted")

    def _log_step(
        self, event_reason: str, action: str, step: Create | Patch | Delete, reason: str = ""
    ) -> None:
        """Log a completed step. With an `event_reason`, record it as an Event too."""
        message = f"{action} {_describe_target(step)}" + (f": {reason}" if reason else "")
        if event_reason:
            self._context.record_event("Normal", event_reason, message)
        else:
            log.info("%s %s: %s", self._owner.kind, self._owner.key, message)

    def _handle_failure(self, failure: StepFailure) -> bool:
        """Record `failure` unless it is expected. Return whether its chain may continue."""
        step, error = failure.step, failure.error
        # A dry run conflicts with the old pods' names and quota, and a webhook may deny it because
        # of them. The API server identifies quota and webhook errors only in the message.
        is_expected = failure.reason in (NAME_IN_USE, QUOTA_EXCEEDED)
        if isinstance(step, DryRunCreate) and (
            is_expected or "denied the request" in error.message
        ):
            return True
        self.failures.append(failure)
        if not failure.is_stale and not isinstance(error, ConflictError):
            verb = _VERBS.get(type(step), "update")
            self._context.record_event("Warning", f"Failed{verb.title()}", str(failure))
            if isinstance(step, Create) and step.batch:
                self._rejected_batches.add(step.batch)
        return False
