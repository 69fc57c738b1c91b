"""Finds the tenants whose shared balances other replicas have changed.

Without it, a replica would know only the tenants that it has served. It would assume that the
others' buckets are full during an outage, and could not restore them after a data loss.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import NoReturn

from router.net.valkey import ValkeyClient, ValkeySettings
from router.settings import Settings

TENANT_KEY_PREFIX = "inferlane:tenant:"
_KEYS_PER_STEP = 500
_STEPS_PER_HEARTBEAT = 10


async def scan_tenants(
    server: ValkeySettings, settings: Settings, on_change: Callable[[str], None]
) -> NoReturn:
    """Call `on_change` with every stored tenant's name, and from then on with each that changes."""
    client = ValkeyClient(
        server, timeout=settings.shared_limit_timeout, retry_interval=settings.heartbeat_interval
    )
    script = client.redis.register_script(
        files(__package__).joinpath("tenant_scan.lua").read_bytes()
    )

    async def scan_keys(since: int) -> int:
        """Return the server's time at the start of the scan."""
        cursor, step_times = b"0", list[int]()
        while True:
            arguments = cursor, f"{TENANT_KEY_PREFIX}*", _KEYS_PER_STEP, since
            cursor, step_time, keys = await script(args=arguments)
            step_times.append(step_time)
            for key in keys:
                on_change(key.decode(errors="replace").removeprefix(TENANT_KEY_PREFIX))
            if cursor == b"0":
                return step_times[0]
            # The first scan does not pause, so that it ends before a rollout removes the old pods.
            if since and len(step_times) % _STEPS_PER_HEARTBEAT == 0:
                await asyncio.sleep(settings.heartbeat_interval)

    since = 0
    async with client:
        while True:
            # `SharedBuckets` reports this server's outages. No reply may stop the router.
            since = await client.retry_until_success(partial(scan_keys, since), None, (Exception,))
            await asyncio.sleep(settings.heartbeat_interval)
