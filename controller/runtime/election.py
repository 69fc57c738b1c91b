"""Leader election with a Lease.

Clocks differ between machines, so a candidate ignores the Lease's timestamps: it takes over once it
has observed the Lease unchanged for its whole duration. The leader stops after failing to renew for
two thirds of that duration, which is before another replica can start.
"""

import asyncio
import logging
import math
import socket
import time
import uuid
from contextlib import suppress
from datetime import UTC, datetime

from controller.kube.client import KubeClient
from controller.kube.errors import ApiError, ConflictError, NotFoundError
from controller.kube.resources import LEASES, Json
from controller.metrics import ControllerMetrics
from controller.runtime.manager import Runnable
from datastore.meta import Key

log = logging.getLogger(__name__)

LEASE_DURATION = 15.0
_RELEASE_TIMEOUT = 2


class _LeadershipLostError(Exception):
    """The Lease was lost, or could not be renewed in time."""


class LeaderElector:
    def __init__(
        self,
        client: KubeClient,
        lease: Key,
        metrics: ControllerMetrics,
        *,
        lease_duration: float = LEASE_DURATION,
    ) -> None:
        self.identity = f"{socket.gethostname()}_{uuid.uuid4().hex[:12]}"
        self.is_leader = False
        self._client = client.without_rate_limit()  # A backlog of writes must not delay renewal.
        self._lease = lease
        self._duration = lease_duration
        self._retry_interval = lease_duration / 7.5
        self._observed_lease: Json | None = None
        self._observed_at = 0.0
        self._renewed_at = 0.0
        self._other_leader_observed_at = -math.inf
        self._problem = ""
        self._has_lease_access = False
        metrics.leader.labels(lease.name).set_function(lambda: self.is_leader)

    @property
    def has_other_leader(self) -> bool:
        """True if another replica acquired or renewed the Lease within its duration."""
        return (
            not self.is_leader
            and time.monotonic() < self._other_leader_observed_at + self._duration
        )

    @property
    def readiness_problems(self) -> list[str]:
        """The problems that would prevent leading. A transient outage is not one."""
        problem = f"Cannot hold Lease {self._lease}: {self._problem or 'no response yet'}"
        return [] if self._has_lease_access else [problem]

    async def run(self, *runnables: Runnable) -> None:
        """Run `runnables` while leading. They are cancelled on losing the Lease.

        Cancelling this stops them and then releases the Lease, so a successor need not wait for its
        expiry.
        """
        try:
            while True:
                if await self._try_acquire_or_renew():
                    await self._run_as_leader(runnables)
                await asyncio.sleep(self._retry_interval)
        finally:
            await self._release_lease()

    async def _run_as_leader(self, runnables: tuple[Runnable, ...]) -> None:
        log.info("Leading, with Lease %s", self._lease)
        self.is_leader = True
        try:
            async with asyncio.TaskGroup() as group:
                for runnable in runnables:
                    group.create_task(runnable())
                group.create_task(self._renew_until_lost())
        except* _LeadershipLostError:
            log.warning("Lost Lease %s, and standing by", self._lease)
        finally:
            self.is_leader = False

    async def _renew_until_lost(self) -> None:
        with suppress(TimeoutError):
            while self._get_holder(self._observed_lease) == self.identity:
                remaining = self._renewed_at + self._duration * 2 / 3 - time.monotonic()
                async with asyncio.timeout(remaining):
                    await asyncio.sleep(self._retry_interval)
                    await self._try_acquire_or_renew()
        raise _LeadershipLostError

    async def _try_acquire_or_renew(self) -> bool:
        """Acquire a free Lease or renew the held one. Return whether that succeeded."""
        started_at = time.monotonic()
        try:
            async with asyncio.timeout(self._duration / 3):
                acquired = await self._write_lease_if_free()
        except ConflictError:
            return False
        except (ApiError, TimeoutError) as error:
            self._log_error(error)
            return False
        self._problem, self._has_lease_access = "", True
        if acquired:
            self._renewed_at = started_at
        return acquired

    async def _write_lease_if_free(self) -> bool:
        namespace, name = self._lease
        try:
            lease = await self._client.get(LEASES, namespace, name)
        except NotFoundError:
            # The holder of a deleted Lease may still be working.
            if self._is_held_by_other():
                return False
            lease = {"metadata": {"name": name}, "spec": self._build_lease_spec({})}
            self._observe_lease(await self._client.create(LEASES, namespace, lease))
            return True
        self._observe_lease(lease)
        if self._is_held_by_other():
            return False
        lease = {**lease, "spec": self._build_lease_spec(lease.get("spec", {}))}
        self._observe_lease(await self._client.replace(LEASES, namespace, lease))
        return True

    def _observe_lease(self, lease: Json) -> None:
        if self._observed_lease is None or self._observed_lease.get("spec") != lease.get("spec"):
            self._observed_at = time.monotonic()
            if self._observed_lease and self._get_holder(lease) not in ("", self.identity):
                self._other_leader_observed_at = self._observed_at
        self._observed_lease = lease

    def _is_held_by_other(self) -> bool:
        lease = self._observed_lease
        if lease is None or self._get_holder(lease) in ("", self.identity):
            return False
        duration: float = lease["spec"].get("leaseDurationSeconds", self._duration)
        return time.monotonic() < self._observed_at + duration

    def _build_lease_spec(self, spec: Json) -> Json:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        if spec.get("holderIdentity") != self.identity:
            transitions = spec.get("leaseTransitions", -1) + 1
            spec = {
                "holderIdentity": self.identity,
                "acquireTime": now,
                "leaseTransitions": transitions,
            }
        return {**spec, "renewTime": now, "leaseDurationSeconds": math.ceil(self._duration)}

    async def _release_lease(self) -> None:
        if self._get_holder(self._observed_lease) != self.identity:
            return
        # Reread it: a renewal that was cancelled in flight may have been applied.
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_RELEASE_TIMEOUT):
                while self._get_holder(lease := await self._client.get(LEASES, *self._lease)) == (
                    self.identity
                ):
                    lease["spec"]["holderIdentity"] = ""
                    with suppress(ConflictError):
                        await self._client.replace(LEASES, self._lease.namespace, lease)
                        return

    @staticmethod
    def _get_holder(lease: Json | None) -> str:
        return str((lease or {}).get("spec", {}).get("holderIdentity", ""))

    def _log_error(self, error: ApiError | TimeoutError) -> None:
        problem = str(error) or "the API server timed out"
        if isinstance(error, ApiError) and error.status in (401, 403):
            self._has_lease_access = False
        if isinstance(error, ApiError) and error.status == 403:
            problem = f"grant the verbs get, create and update on {LEASES} ({problem})"
        if problem != self._problem:
            log.warning("Cannot hold Lease %s: %s", self._lease, problem)
            self._problem = problem
