"""Runs the background task of a component that a config reload may replace or remove."""

import asyncio
from collections.abc import Callable
from typing import NoReturn, Protocol


class Runnable(Protocol):
    async def run(self) -> object: ...


async def run_current(
    get_current: Callable[[], Runnable | None], replaced: asyncio.Event
) -> NoReturn:
    """Run the result of `get_current`. Cancel and restart it whenever `replaced` is set."""
    async with asyncio.TaskGroup() as group:
        while True:
            replaced.clear()
            component = get_current()
            task = group.create_task(component.run()) if component else None
            await replaced.wait()
            if task:
                task.cancel()
