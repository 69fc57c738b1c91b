"""Reloads files when they change, and keeps the last good state after an invalid edit.

It polls the paths with `stat` several times a second. inotify follows inodes, so it must be
re-armed after each rename or symlink swap, and it reports nothing on NFS and many container mounts.
Polling detects all of these.
"""

import asyncio
import logging
import math
import os
import time
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge

log = logging.getLogger(__name__)

FILE_POLL_INTERVAL = 0.2
# A change must be stable for this long, so that a partly written file is not read.
_DEBOUNCE_SECONDS = 0.05
# `generate > file` truncates the file first, and may write it much later.
_TRUNCATION_DEBOUNCE_SECONDS = 3.0
# The maximum fraction of time spent polling, regardless of the number of files.
_MAX_DUTY_CYCLE = 0.02
# A reload can fail for a cause that `stat` does not show, such as file descriptor exhaustion.
_INTERVALS_UNTIL_RETRY = 5
_MAX_RETRY_DELAY = 30.0


class _FileVersion(NamedTuple):
    inode: int
    size: int
    changed_ns: int


_FileVersions = dict[Path, _FileVersion | None]


class ReloadMetrics:
    """Shared by every watcher of a process."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self.reloads = Counter(
            "inferlane_file_reloads_total",
            "Reloads of files that changed, by result: applied or rejected.",
            ["source", "result"],
            registry=registry,
        )
        self.stale = Gauge(
            "inferlane_file_stale",
            "1 while the files on disk are unusable and the last good state is in use.",
            ["source"],
            registry=registry,
        )


class FileWatcher:
    """Calls `reload` after any of `paths` is edited, replaced, created or removed.

    Create it before the first read of the files, so that no edit is missed. `paths` may be a
    function, for a set that changes. `reload` rejects an edit by raising `ValueError` or `OSError`
    before it changes any state, and is then retried until it succeeds.
    """

    def __init__(
        self,
        source: str,
        paths: Iterable[Path] | Callable[[], Iterable[Path]],
        reload: Callable[[], Awaitable[None]],
        metrics: ReloadMetrics,
        *,
        interval: float = FILE_POLL_INTERVAL,
    ) -> None:
        self._source = source
        self._list_paths = paths if callable(paths) else list(paths).copy
        self._reload = reload
        self._interval = interval
        self._applied = metrics.reloads.labels(source, "applied")
        self._rejected = metrics.reloads.labels(source, "rejected")
        self._stale = metrics.stale.labels(source)
        self.problems: list[str] = []
        """Why the last reload failed. Empty if it succeeded."""
        self._loaded_versions = self._stat_files()
        newest = max(
            (version.changed_ns for version in self._loaded_versions.values() if version), default=0
        )
        if 0 <= time.time_ns() - newest < _DEBOUNCE_SECONDS * 1e9:
            # File timestamps are coarse: a second write this soon could leave the same version.
            time.sleep(_DEBOUNCE_SECONDS)
            self._loaded_versions = self._stat_files()

    async def run(self) -> None:
        previous, delay, stable_at = self._loaded_versions, self._interval, 0.0
        retry_at = math.inf
        while True:
            await asyncio.sleep(delay)
            versions, cpu_seconds = await asyncio.to_thread(self._stat_files_timed)
            delay = max(self._interval, cpu_seconds / _MAX_DUTY_CYCLE)
            if versions != previous:
                previous, delay = versions, _DEBOUNCE_SECONDS
                stable_at = time.monotonic() + _TRUNCATION_DEBOUNCE_SECONDS * self._was_truncated(
                    versions
                )
            elif time.monotonic() >= (retry_at if versions == self._loaded_versions else stable_at):
                edited, started_at = versions != self._loaded_versions, time.monotonic()
                self._loaded_versions = versions
                await self._try_reload(edited)
                retry_at = self._get_retry_time(started_at) if self.problems else math.inf

    def _get_retry_time(self, started_at: float) -> float:
        now = time.monotonic()
        delay = max(self._interval * _INTERVALS_UNTIL_RETRY, (now - started_at) / _MAX_DUTY_CYCLE)
        return now + min(delay, _MAX_RETRY_DELAY)

    def _was_truncated(self, versions: _FileVersions) -> bool:
        return any(
            new and not new.size and (old := self._loaded_versions.get(path)) and old.size
            for path, new in versions.items()
        )

    async def _try_reload(self, edited: bool) -> None:
        try:
            await self._reload()
        except Exception as error:
            # The message of an unexpected exception may quote the file.
            cause = error if isinstance(error, ValueError | OSError) else type(error).__name__
            problems = [f"The last edit of the {self._source} was rejected: {cause}"]
            if edited or problems != self.problems:
                self._rejected.inc()
                log.error("keeping the last good %s: %s", self._source, cause)
            self.problems = problems
            self._stale.set(1)
        else:
            self.problems = []
            self._applied.inc()
            self._stale.set(0)
            log.info("reloaded the %s", self._source)

    def _stat_files_timed(self) -> tuple[_FileVersions, float]:
        start = time.thread_time()
        return self._stat_files(), time.thread_time() - start

    def _stat_files(self) -> _FileVersions:
        versions: _FileVersions = {}
        for path in self._list_paths():
            try:
                stat_result = os.stat(path)
                versions[path] = _FileVersion(
                    stat_result.st_ino, stat_result.st_size, stat_result.st_ctime_ns
                )
            except OSError:
                versions[path] = None
        return versions
