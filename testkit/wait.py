"""Polls for a condition, so that tests need no fixed sleeps."""

import asyncio
import inspect
import time


async def wait_until(check, timeout=30):
    """Return the first true value of `check()`, which may be async. Fail after `timeout` s."""
    started_at = time.monotonic()
    while True:
        value = check()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        if (elapsed := time.monotonic() - started_at) > timeout:
            source = inspect.getsource(check).strip() if inspect.isfunction(check) else check
            raise AssertionError(f"still {value!r} after {timeout}s: {source}")
        await asyncio.sleep(0.01 + min(elapsed / 20, 0.04))
