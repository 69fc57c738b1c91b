"""Runs a component's `run()` during a test, cancels it afterwards and raises its errors."""

import asyncio
from contextlib import AsyncExitStack, suppress

import pytest
from prometheus_client import CollectorRegistry

from controller.metrics import ControllerMetrics


class BackgroundTasks(AsyncExitStack):
    """Tasks and context managers that end with the test, in reverse order."""

    def start(self, coroutine):
        task = asyncio.create_task(coroutine)
        self.push_async_callback(stop_task, task)
        return task

    async def enter_manager(self, manager):
        return await self.enter_async_context(manager)


async def stop_task(task):
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


class InspectableMetrics(ControllerMetrics):
    def __init__(self):
        self._registry = CollectorRegistry()
        super().__init__(self._registry)

    def get_value(self, name, **labels):
        return self._registry.get_sample_value(f"inferlane_{name}", labels) or 0


@pytest.fixture
async def background():
    async with BackgroundTasks() as stack:
        yield stack


@pytest.fixture
def controller_metrics():
    return InspectableMetrics()
