"""The connection pools of one ModelServer, within the limits of its `connectionPool`.

Polls and probes use the engine's shared pool, so a full pool never fails a health check.
"""

import asyncio
import math
import sys

from datastore.traffic_policy import ConnectionPoolSpec
from router.net.client.host_pool import IDLE_TIMEOUT, HostConnectionPool, IdleLimits


class LimitedHostPool:
    """A pool with a limit on concurrent requests.

    A pool opens a connection only if none is idle, so this also limits its connections.
    """

    def __init__(self, pool: HostConnectionPool, max_connections: int) -> None:
        self.pool = pool
        self.connection_slots = asyncio.Semaphore(max_connections)


class ServerConnectionPool:
    def __init__(self, spec: ConnectionPoolSpec) -> None:
        self.spec = spec
        self.hosts: dict[HostConnectionPool, LimitedHostPool] = {}
        """Keyed by the shared pool that each one replaces."""
        # Zero has the same meaning as in Go's `http.Transport`, to which Kthena passes these
        # values.
        timeout = IDLE_TIMEOUT if spec.idle_timeout is None else spec.idle_timeout or math.inf
        max_total = spec.max_idle_connections or sys.maxsize
        self._idle_limits = IdleLimits(timeout, spec.max_idle_connections_per_host or 2, max_total)

    def add_host(self, shared_pool: HostConnectionPool) -> None:
        if shared_pool not in self.hosts:
            max_connections = self.spec.max_connections_per_host or sys.maxsize
            self.hosts[shared_pool] = LimitedHostPool(
                shared_pool.copy_with_limits(self._idle_limits), max_connections
            )

    def remove_host(self, shared_pool: HostConnectionPool) -> None:
        self.hosts.pop(shared_pool).pool.close()

    def close(self) -> None:
        for host in self.hosts.values():
            host.pool.close()
