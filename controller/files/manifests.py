"""Feeds the routing table from manifest files, through the same reconcilers as a cluster.

A reload is all or nothing: a partial one could point a route at a rejected server.
"""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from controller.files.manifest_set import ManifestSet, get_known_kinds, list_manifest_files
from controller.files.snapshot import SourceSnapshot, UpdateStage
from controller.files.watcher import FILE_POLL_INTERVAL, FileWatcher, ReloadMetrics
from controller.routing.gateway.defaults import build_default_objects
from controller.routing.table import RoutingTable
from controller.runtime.conditions import format_truncated_list
from datastore.adapter import MODEL_ADAPTER
from datastore.endpoints import parse_annotated_endpoints
from datastore.kind import Resource
from datastore.manifests import Manifest
from datastore.server import MODEL_SERVER
from datastore.time_slicing import TimeSlicer

log = logging.getLogger(__name__)


class ManifestError(ValueError):
    """The manifests are invalid. The message is one line, with the file, line and cause."""


class ManifestSource:
    """Reads the files in its constructor, so invalid ones raise `ManifestError` at startup."""

    def __init__(
        self,
        paths: Sequence[Path],
        table: RoutingTable,
        metrics: ReloadMetrics,
        *,
        recursive: bool = True,
        interval: float = FILE_POLL_INTERVAL,
    ) -> None:
        self.synced = asyncio.Event()
        self._paths = paths
        self._recursive = recursive
        self._table = table
        table.static.allow_local = True  # The files' author is the router's operator.
        self._snapshot = SourceSnapshot()
        self._files_in_use: set[str] = set()
        self._ignored_adapters: set[str] = set()
        files = partial(list_manifest_files, paths, recursive=recursive)
        self._watcher = FileWatcher(
            "manifests", files, self._reload_manifests, metrics, interval=interval
        )
        for step in chain(*self._read_manifests()):
            step()

    @property
    def problems(self) -> list[str]:
        return self._watcher.problems

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._table.run())
            await self._table.wait_until_loaded()
            self.synced.set()
            await self._watcher.run()

    async def _reload_manifests(self) -> None:
        slicer = TimeSlicer()
        for stage in await asyncio.to_thread(self._read_manifests):
            for step in stage:
                step()
                await slicer.yield_if_due()
            await self._table.wait_until_loaded()

    def _read_manifests(self) -> list[UpdateStage]:
        manifest_set = ManifestSet(known_kinds=get_known_kinds(self._table.kinds.values()))
        manifest_set.add_paths(self._paths, recursive=self._recursive)
        if manifest_set.errors:
            raise ManifestError(
                format_truncated_list([str(error) for error in manifest_set.errors], "; ")
            )
        # `kubectl get -o yaml > FILE` leaves the file empty when it fails.
        if emptied := sorted(self._files_in_use & manifest_set.blank_files):
            remedy = "to drop its objects, delete it or leave a comment in it"
            raise ManifestError(f"{format_truncated_list(emptied)}: is empty; {remedy}")
        self._files_in_use = {located.file for located in manifest_set.objects.values()}
        previous = self._snapshot
        api = self._table.gateway_api
        defaults = build_default_objects(api.options) if api else {}
        manifests = [Manifest(*name, body) for name, body in defaults.items()]
        file_manifests = [item.manifest for item in manifest_set.objects.values()]
        manifests += (item for item in file_manifests if item.kind != MODEL_ADAPTER.name)
        adapters = {str(item.key) for item in file_manifests if item.kind == MODEL_ADAPTER.name}
        if new_adapters := sorted(adapters - self._ignored_adapters):
            log.warning(
                "Ignoring ModelAdapter %s: only `inferlane controller`, in a cluster, loads one",
                format_truncated_list(new_adapters),
            )
        self._ignored_adapters = adapters
        self._snapshot = _build_snapshot(manifests, self._table)
        return self._snapshot.diff_from(previous, self._table)


def _build_snapshot(manifests: Iterable[Manifest], table: RoutingTable) -> SourceSnapshot:
    snapshot = SourceSnapshot()
    for manifest in manifests:
        for routed in (
            candidate
            for candidate in table.kinds.values()
            if candidate.resource.kind == manifest.kind
        ):
            if (parsed := routed.parse(dict(manifest.body))) is not None:
                snapshot.objects[routed.name][manifest.key] = parsed
                if isinstance(parsed, Resource) and manifest.kind == MODEL_SERVER.name:
                    snapshot.own_pods[manifest.key] = parse_annotated_endpoints(parsed)
    return snapshot
