"""Shares --body-memory-budget between tenants, and between complete bodies and uploads.

A tenant may use three times the free memory, so a single tenant leaves a quarter for the others.
Within a tenant, or without authentication, a slow upload is evicted for a newer request.
"""

import asyncio
from time import monotonic
from typing import Final, NamedTuple

from router.protocol.errors import RouterError
from router.protocol.request import Request

_MAX_USAGE_PER_FREE_BYTE: Final = 3
_SLOW_UPLOAD_SECONDS: Final = 1.0


class _Upload(NamedTuple):
    started_at: float
    eviction_timeout: asyncio.Timeout


def build_overload_error() -> RouterError:
    message = "the router's memory for request bodies is full"
    return RouterError(503, "router_overloaded", message, error_type="body_memory")


class BodyBudget:
    def __init__(self, limit: int) -> None:
        self.limit: Final = limit
        self.used_bytes = 0
        """Counts received bytes, not Content-Length, so an idle client uses none."""
        self._used_by_tenant: dict[str, int] = {}
        self._uploads: dict[str, dict[Request, _Upload]] = {}
        """By tenant, in order of arrival."""

    def get_usage(self, tenant: str) -> int:
        return self._used_by_tenant.get(tenant, 0) if tenant else self.used_bytes

    def get_upload_count(self, tenant: str) -> int:
        return len(self._uploads.get(tenant, ()))

    def add_upload(self, request: Request, eviction_timeout: asyncio.Timeout) -> None:
        """Register a request with an incomplete body. `eviction_timeout` expires to evict it."""
        self._uploads.setdefault(request.tenant, {})[request] = _Upload(
            monotonic(), eviction_timeout
        )

    def remove_upload(self, request: Request) -> None:
        uploads = self._uploads.get(request.tenant)
        if uploads is not None and request in uploads:
            del uploads[request]
            if not uploads:
                del self._uploads[request.tenant]

    def has_capacity(self, request: Request, size: int, reclaimed: int = 0) -> bool:
        """Return whether `request` may use `size` more bytes after `reclaimed` bytes are freed."""
        free = self.limit - self.used_bytes + reclaimed - size
        if free < 0 or not request.tenant:
            return free >= 0
        tenant_usage = self._used_by_tenant.get(request.tenant, 0) - reclaimed
        return (
            tenant_usage <= request.reserved_bytes
            or tenant_usage + size <= _MAX_USAGE_PER_FREE_BYTE * free
        )

    def has_uploads_to_evict(self, request: Request) -> bool:
        oldest = next(iter(self._uploads.get(request.tenant, {})), request)
        return oldest is not request

    def reclaim_memory(self, request: Request, size: int) -> None:
        """Evict uploads of the same tenant until `size` bytes fit, or raise a 503 `RouterError`."""
        uploads = self._uploads.get(request.tenant, {})
        is_complete, slow_cutoff = request not in uploads, monotonic() - _SLOW_UPLOAD_SECONDS
        victims: list[Request] = []
        reclaimed = 0
        for other, upload in uploads.items():
            if other is request:
                break
            is_slow = upload.started_at < slow_cutoff
            if other.reserved_bytes and (is_slow or (is_complete and other.reserved_bytes > size)):
                victims.append(other)
                reclaimed += other.reserved_bytes
                if self.has_capacity(request, size, reclaimed):
                    self._evict_uploads(victims)
                    return
        raise build_overload_error()

    def add_usage(self, request: Request, size: int) -> None:
        """Count `size` bytes, which may be negative, for the tenant of `request`."""
        self.used_bytes += size
        if tenant := request.tenant:
            if tenant_usage := self._used_by_tenant.get(tenant, 0) + size:
                self._used_by_tenant[tenant] = tenant_usage
            else:
                self._used_by_tenant.pop(tenant, None)

    def _evict_uploads(self, victims: list[Request]) -> None:
        """Evict `victims`, which free their memory in the next event loop iteration."""
        for victim in victims:
            self._uploads[victim.tenant][victim].eviction_timeout.reschedule(0)
            self.remove_upload(victim)
