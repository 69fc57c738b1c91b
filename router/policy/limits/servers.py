"""The Valkey servers that store shared limits: their users, metrics and setup problems."""

from collections.abc import Callable, Coroutine, Hashable, Iterable
from functools import partial

from router.clock import Clock
from router.metrics.families import MetricRegistry
from router.net.valkey import ValkeySettings
from router.policy.limits.shared import SharedBuckets
from router.settings import Settings
from router.setup_problems import SetupProblems

Job = Callable[[], Coroutine[None, None, None]]

_NO_CONTACT_PROBLEM = (
    "Valkey at {} has not responded since this router started, so requests under hourly or longer"
    " limits get 503 for up to two minutes. If its pod is Pending, set the chart's"
    " valkey.persistence.storageClass or valkey.persistence.enabled=false."
)
_MEMORY_PROBLEMS = {
    "evicting": "may evict spent quota, which refills it. Set its maxmemory-policy to noeviction",
    "full": "is above its maxmemory, so it stores only quota. Raise valkey.maxMemory in the chart",
}


class LimitServers:
    def __init__(
        self,
        settings: Settings,
        metrics: MetricRegistry,
        problems: SetupProblems,
        clock: Clock,
        start_job: Callable[[Job], None],
    ) -> None:
        self._settings = settings
        self._clock = clock
        self._problems = problems
        self._start_job = start_job
        self._servers: dict[ValkeySettings, SharedBuckets] = {}
        self._users: dict[ValkeySettings, set[Hashable]] = {}
        self._up_gauge = metrics.add_gauge(
            "inferlane_rate_limit_store_up",
            "1 while limits are shared through this server, 0 while they fall back.",
            ("address",),
        )
        self._fallbacks = metrics.add_counter(
            "inferlane_rate_limit_fallbacks_total",
            "Requests under a global limit that were checked against this replica's local buckets.",
            ("address",),
        )

    def __getitem__(self, server: ValkeySettings) -> SharedBuckets:
        return self._servers[server]

    def set_used_servers(self, user: Hashable, servers: Iterable[ValkeySettings]) -> None:
        """Connect to `servers` for `user`, and close the servers that no longer have a user."""
        used = set(servers)
        for server in used:
            if server not in self._servers:
                self._open_server(server)
            self._users[server].add(user)
        for server in self._servers.keys() - used:
            self._users[server].discard(user)
            if not self._users[server]:
                self._close_server(server)

    def _open_server(self, server: ValkeySettings) -> None:
        shared = SharedBuckets(
            server,
            self._settings,
            self._clock,
            on_status=self._report_status,
            on_fallback=partial(self._count_fallback, server),
        )
        self._servers[server], self._users[server] = shared, set()
        self._up_gauge.setdefault((server.address,), 0)
        self._fallbacks.setdefault((server.address,), 0)
        self._start_job(shared.run)

    def _close_server(self, server: ValkeySettings) -> None:
        self._servers.pop(server).close()
        del self._users[server]
        for topic in "access", "start", "memory":
            self._problems.resolve((server, topic))
        # A route and the config file can name one address under different rules.
        if all(other.address != server.address for other in self._servers):
            del self._up_gauge[server.address,], self._fallbacks[server.address,]

    def _count_fallback(self, server: ValkeySettings) -> None:
        if server in self._servers:
            self._fallbacks[server.address,] += 1

    def _report_status(self, shared: SharedBuckets) -> None:
        server, error, address = shared.server, shared.outage.error, shared.server.address
        if self._servers.get(server) is not shared:
            return
        at_address = (other for key, other in self._servers.items() if key.address == address)
        self._up_gauge[address,] = all(other.outage.error is None for other in at_address)

        remedy = server.get_remedy(error) if error else None
        self._set_problem(
            (server, "access"), remedy and f"Limits are not shared through {address}. {remedy}."
        )
        is_awaited = shared.is_awaiting_first_contact()
        self._set_problem(
            (server, "start"), _NO_CONTACT_PROBLEM.format(address) if is_awaited else None
        )
        memory = _MEMORY_PROBLEMS.get(shared.session.status.memory)
        self._set_problem((server, "memory"), memory and f"Valkey at {address} {memory}.")

    def _set_problem(self, key: Hashable, message: str | None) -> None:
        if message:
            self._problems.report(key, message)
        else:
            self._problems.resolve(key)
