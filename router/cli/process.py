"""Runs a router as the main program: logging, limits, signals and one-line errors."""

import asyncio
import gc
import logging
import resource
import signal
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress

import click
import uvloop
from prometheus_client import Counter

from datastore.gateway.http_route import HTTP_ROUTE
from router.cli.runtime import RouterRuntime, RouteSource
from router.cli.stderr_log import log_to_stderr
from router.settings import Settings

logger = logging.getLogger(__name__)

type SourceFactory = Callable[[RouterRuntime], AbstractAsyncContextManager[RouteSource]]
# Collect rarely, and keep generation 1 small, since collecting it pauses every stream.
_GC_THRESHOLDS = 10_000, 1, 50


def run_router(
    settings: Settings,
    source_factory: SourceFactory,
    on_ready: Callable[[RouterRuntime], None] | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT, then drain. A second signal aborts the drain."""
    _raise_open_file_limit()
    gc.set_threshold(*_GC_THRESHOLDS)
    try:
        with log_to_stderr() as dropped_lines:
            uvloop.run(_serve_until_signal(settings, source_factory, on_ready, dropped_lines))
    except ValueError as error:
        raise click.ClickException(str(error)) from None


async def _serve_until_signal(
    settings: Settings,
    source_factory: SourceFactory,
    on_ready: Callable[[RouterRuntime], None] | None,
    dropped_lines: Counter,
) -> None:
    signals: asyncio.Queue[int] = asyncio.Queue()
    runtime = RouterRuntime(settings)
    runtime.registry.register(dropped_lines)

    async def report_readiness(source: RouteSource) -> None:
        addresses = runtime.url, runtime.metrics_port, runtime.debug_url
        logger.info("listening on %s, metrics on port %d, debug page at %s", *addresses)
        await source.synced.wait()
        route_count = len(runtime.store.routes) + len(runtime.store.get_objects(HTTP_ROUTE))
        logger.info("ready, with %d route(s)", route_count)
        freeze_garbage_collector()
        if on_ready is not None:
            on_ready(runtime)

    async with (
        source_factory(runtime) as source,
        runtime.serve(source),
        asyncio.TaskGroup() as group,
    ):
        # Installed late, so that Ctrl-C still aborts a startup blocked on a credential plugin.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(
                signal_number, signals.put_nowait, signal_number
            )
        readiness_task = group.create_task(report_readiness(source))
        # The delay lets Kubernetes remove this pod from the Service. Ctrl-C needs none.
        delay = settings.drain_delay if await signals.get() == signal.SIGTERM else 0
        readiness_task.cancel()
        shutdown_tasks = group.create_task(runtime.drain(delay)), group.create_task(signals.get())
        await asyncio.wait(shutdown_tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in shutdown_tasks:
            task.cancel()


def _raise_open_file_limit() -> None:
    """Raise RLIMIT_NOFILE: a stream uses two descriptors, and the usual soft limit is 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 1 << 20), hard_limit))


def freeze_garbage_collector() -> None:
    """Exclude all existing objects from full collections, each of which pauses every stream."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(*_GC_THRESHOLDS)
