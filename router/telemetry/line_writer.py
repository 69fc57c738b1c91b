"""Writes log lines from a thread, so that a slow or absent reader blocks nothing else.

It writes to a descriptor: a file object's lock, held by a blocked thread, would hang the exit.
"""

import asyncio
import logging
import os
import select
import threading
from collections.abc import Callable
from queue import SimpleQueue

log = logging.getLogger(__name__)


class LineWriter:
    """Owns `descriptor`. Calls `on_drop` with the number of lines that fail to be written, or that
    arrive while `max_buffered` characters are pending. Waits `flush_interval` after each write.
    """

    def __init__(
        self,
        descriptor: int,
        name: str,
        on_drop: Callable[[int], object],
        *,
        max_buffered: int,
        flush_interval: float = 0,
    ) -> None:
        self._descriptor = descriptor
        self._name = name
        self._on_drop = on_drop
        self._max_buffered = max_buffered
        self._flush_interval = flush_interval
        self._lines: SimpleQueue[str] = SimpleQueue()
        self._enqueued_length = self._processed_length = (
            0  # Two counters, so that each has one writer thread.
        )
        self._is_failing = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._write_until_closed, daemon=True)

    def start(self) -> None:
        self._thread.start()

    async def run(self, flush_timeout: float) -> None:
        """Call `start`, and call `close` when cancelled."""
        self.start()
        try:
            await asyncio.Future()
        finally:
            await asyncio.to_thread(self.close, flush_timeout)

    def write(self, line: str) -> None:
        if self._enqueued_length - self._processed_length >= self._max_buffered:
            self._on_drop(1)
        else:
            self._enqueued_length += len(line)
            self._lines.put(line)

    def close(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the pending lines to be written."""
        self._closing.set()
        self._lines.put("")
        self._thread.join(timeout)

    def _write_until_closed(self) -> None:
        while not (self._closing.is_set() and self._lines.empty()):
            lines = [self._lines.get(), *(self._lines.get() for _ in range(self._lines.qsize()))]
            text = "".join(lines)
            self._write_bytes(text.encode(errors="backslashreplace"))
            self._processed_length += len(text)
            self._closing.wait(self._flush_interval)
        os.close(self._descriptor)

    def _write_bytes(self, data: bytes) -> None:
        remaining = memoryview(data)
        while remaining:
            try:
                remaining = remaining[os.write(self._descriptor, remaining) :]
                self._is_failing = False
            # Another process that shares the descriptor can make it non-blocking.
            except BlockingIOError:
                writable = select.poll()
                writable.register(self._descriptor, select.POLLOUT)
                writable.poll()
            except OSError as error:
                if not self._is_failing:
                    log.error("cannot write %s: %s", self._name, error.strerror)
                self._is_failing = True
                self._on_drop(bytes(remaining).count(b"\n"))
                return
