"""Holds a `RateLimiter` for each route and tenant that has a limit.

A tenant's limiter is created at its first request, since "*" matches names that no file lists. A
limiter is evicted only if that cannot refill it: it is full, or its server has the balance.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Collection
from functools import partial
from hashlib import sha256
from typing import NamedTuple, NoReturn, override

from datastore.meta import Key
from datastore.route import RateLimit, Route
from datastore.store import Store, StoreObserver
from router.clock import Clock
from router.metrics.families import MetricRegistry
from router.net.valkey import ValkeySettings
from router.policy.limits.buckets import Quota
from router.policy.limits.config import OTHER_TENANTS, Tenants, is_safe_tenant_name
from router.policy.limits.rate_limiter import RateLimiter
from router.policy.limits.servers import Job, LimitServers
from router.policy.limits.shared import SharedBuckets
from router.policy.limits.tenant_scan import TENANT_KEY_PREFIX, scan_tenants
from router.policy.replaceable import run_current
from router.protocol.errors import RouterError, quote_truncated
from router.settings import Settings
from router.setup_problems import SetupProblems

MAX_LIMITERS = 100_000
"""The maximum number of limiters of unconfigured tenants, and separately of removed routes."""

_TENANTS_USER = object()  # The tenants' user key in `LimitServers`. A route uses its own key.
_EVICTION_CANDIDATES = 16
_RECONFIGURE_BATCH_SIZE = 1000


class _TenantLimit(NamedTuple):
    quota: Quota
    shared: SharedBuckets | None


class _TenantScans(NamedTuple):
    jobs: list[Job]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for job in self.jobs:
                group.create_task(job())


class LimiterRegistry(StoreObserver):
    def __init__(
        self,
        store: Store,
        settings: Settings,
        metrics: MetricRegistry,
        problems: SetupProblems,
        clock: Clock,
    ) -> None:
        self.routes: dict[Key, RateLimiter] = {}
        """Only routes that have a limit."""
        self._removed_routes: OrderedDict[Key, RateLimiter] = OrderedDict()
        """Limiters of routes that are now deleted, invalid or unlimited, in case the limit returns.
        """
        self._limits: dict[str, _TenantLimit | None] = {}
        """By tenant name, or `OTHER_TENANTS`."""
        self._tenants: OrderedDict[str, RateLimiter] = OrderedDict()
        """In least recently used order."""
        self._settings = settings
        self._problems = problems
        self._clock = clock
        self._valkey = ValkeySettings.from_environment(settings.environment)
        self._pending_jobs: asyncio.Queue[Job] = asyncio.Queue()
        self._servers = LimitServers(
            settings, metrics, problems, clock, self._pending_jobs.put_nowait
        )
        self._scans = _TenantScans([])
        self._scans_replaced = asyncio.Event()
        store.add_observer(self)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(run_current(lambda: self._scans, self._scans_replaced))
            while True:
                group.create_task((await self._pending_jobs.get())())

    @override
    def on_route_changed(self, key: Key, route: Route | None) -> None:
        limit = route.spec.rate_limit if route else None
        if not (limit and (quota := _build_quota(limit))):
            self._remove_route(key)
            return
        server = self._valkey if self._valkey.host else None
        if limit.global_ and limit.global_.redis:
            untrusted = not self._settings.allow_local_endpoints
            server = self._valkey.with_address(limit.global_.redis.address, untrusted=untrusted)
        self._servers.set_used_servers(key, [server] if server else ())
        limiter = self.routes.get(key) or self._removed_routes.pop(key, None)
        if limiter is None:
            limiter = RateLimiter(
                f"ModelRoute {key}", f"inferlane:ratelimit:{key}", quota, self._clock
            )
        limiter.configure(quota, self._servers[server] if server else None)
        self.routes[key] = limiter

    def _remove_route(self, key: Key) -> None:
        if (limiter := self.routes.pop(key, None)) is None:
            return
        limiter.configure(limiter.quota, None)
        self._servers.set_used_servers(key, ())
        removed = self._removed_routes
        if not _evict_limiter(removed, RateLimiter.is_full) and len(removed) >= MAX_LIMITERS:
            removed.popitem(last=False)
        removed[key] = limiter

    def resolve_tenant_limits(
        self, tenants: Tenants
    ) -> dict[str, tuple[Quota, ValkeySettings | None]]:
        """Return the quota and server of each tenant that has a limit. May raise ValueError."""
        resolved = {}
        for name, tenant in tenants.items():
            limit = tenant.limit
            if quota := _build_quota(limit, limit.requests_per_unit, limit.max_in_flight):
                address = limit.resolve_address(self._valkey)
                resolved[name] = quota, self._valkey.with_address(address) if address else None
        return resolved

    def configure(self, tenants: Tenants) -> None:
        resolved = self.resolve_tenant_limits(tenants)
        servers = {server for _, server in resolved.values() if server}
        self._servers.set_used_servers(_TENANTS_USER, servers)
        self._limits = dict.fromkeys(tenants) | {
            name: _TenantLimit(quota, self._servers[server] if server else None)
            for name, (quota, server) in resolved.items()
        }
        self._scans = _TenantScans(
            [
                partial(scan_tenants, server, self._settings, partial(self._refresh_tenant, server))
                for server in servers
            ]
        )
        self._scans_replaced.set()
        if self._tenants:
            self._pending_jobs.put_nowait(self._reconfigure_tenants)

    @property
    def configured_tenants(self) -> Collection[str]:
        return self._limits

    def get_tenant_limiter(self, tenant: str) -> RateLimiter | None:
        """Return the tenant's limiter, or None if it is unlimited.

        Raises a 503 `RouterError` if the tenant is new and no limiter can be evicted.
        """
        if (limit := self._get_tenant_limit(tenant)) is None:
            return None
        # A JWT claim can have any length, and can contain lone surrogates.
        is_safe = tenant in self._limits or is_safe_tenant_name(tenant)
        name = tenant if is_safe else _hash_tenant_name(tenant)
        if (limiter := self._tenants.get(name)) is None:
            limiter = self._add_tenant(name, limit) or self._reject_tenant()
        else:
            self._tenants.move_to_end(name)
            limiter.configure(*limit)
        if name is not tenant:
            limiter.owner_name = f"tenant {quote_truncated(tenant)}"
        return limiter

    def _get_tenant_limit(self, tenant: str) -> _TenantLimit | None:
        return self._limits.get(tenant if tenant in self._limits else OTHER_TENANTS)

    def _add_tenant(self, name: str, limit: _TenantLimit) -> RateLimiter | None:
        tenants = self._tenants
        unconfigured_count = len(tenants) - len(self._limits)
        if unconfigured_count >= MAX_LIMITERS:
            if not _evict_limiter(tenants, _is_recoverable) and name not in self._limits:
                return None
        elif unconfigured_count >= self._settings.max_cached_tenants:
            _evict_limiter(tenants, RateLimiter.is_full)
        limiter = RateLimiter(
            f"tenant {quote_truncated(name)}", TENANT_KEY_PREFIX + name, limit.quota, self._clock
        )
        limiter.configure(*limit)
        tenants[name] = limiter
        return limiter

    def _reject_tenant(self) -> NoReturn:
        problem = (
            f"New tenants are rejected: this replica holds the spent quota of {MAX_LIMITERS}"
            " tenants, which is not stored in Valkey. Set REDIS_HOST, or restore that server."
        )
        self._problems.report("tenant table full", problem, ttl=60)
        message = "the router cannot track the limits of another tenant now"
        raise RouterError(503, "tenant_table_full", message, error_type="rate_limit")

    def _refresh_tenant(self, server: ValkeySettings, name: str) -> None:
        limit = self._get_tenant_limit(name)
        if limit is None or limit.shared is None or limit.shared.server != server:
            return
        if (limiter := self._tenants.get(name)) is not None:
            limit.shared.schedule_refresh(limiter)
        elif len(self._tenants) < MAX_LIMITERS or name in self._limits:
            self._add_tenant(name, limit)

    async def _reconfigure_tenants(self) -> None:
        """Apply the config to every limiter. `get_tenant_limiter` does so for one used earlier."""
        for count, name in enumerate(list(self._tenants), 1):
            if limiter := self._tenants.get(name):
                limiter.configure(*self._get_tenant_limit(name) or (limiter.quota, None))
            if count % _RECONFIGURE_BATCH_SIZE == 0:
                await asyncio.sleep(0)


def _evict_limiter[K](
    limiters: OrderedDict[K, RateLimiter], is_evictable: Callable[[RateLimiter], bool]
) -> bool:
    """Evict the least recently used idle limiter that `is_evictable`, among the first few."""
    for _ in range(min(len(limiters), _EVICTION_CANDIDATES)):
        key, limiter = limiters.popitem(last=False)
        if not limiter.in_flight and is_evictable(limiter):
            if limiter.shared is not None:
                limiter.shared.remove_account(limiter)
            return True
        limiters[key] = limiter
    return False


def _is_recoverable(limiter: RateLimiter) -> bool:
    shared = limiter.shared
    return limiter.is_full() or (shared is not None and shared.has_balance(limiter))


def _build_quota(
    limit: RateLimit, requests: int | None = None, in_flight: int | None = None
) -> Quota | None:
    inputs, outputs = limit.input_tokens_per_unit or 0, limit.output_tokens_per_unit or 0
    if not (inputs or outputs or requests or in_flight):
        return None
    return Quota(inputs, outputs, limit.unit_seconds, requests or 0, in_flight or 0)


def _hash_tenant_name(tenant: str) -> str:
    """Return a hash with a leading tab, which no configured or safe name can have."""
    return "\t" + sha256(tenant.encode(errors="surrogatepass")).hexdigest()
