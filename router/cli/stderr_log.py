"""Logging to standard error. It is called from the event loop, so it must never block."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import override

from prometheus_client import Counter

from router.telemetry.line_writer import LineWriter

log = logging.getLogger(__name__)

_MAX_BUFFERED_BYTES = 1 << 20
_FLUSH_TIMEOUT_SECONDS = 1


class _NonBlockingHandler(logging.Handler):
    def __init__(self, writer: LineWriter) -> None:
        super().__init__()
        self._writer = writer

    @override
    def emit(self, record: logging.LogRecord) -> None:
        self._writer.write(self.format(record) + "\n")


def _log_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
    log.error("%s", unraisable.err_msg or "Exception ignored", exc_info=unraisable.exc_value)


@contextmanager
def log_to_stderr() -> Iterator[Counter]:
    """Log to standard error, and yield the counter of dropped lines for the caller to register."""
    dropped = Counter(
        "inferlane_log_dropped_total",
        "Log lines lost because standard error was blocked or failing.",
        registry=None,
    )
    writer = LineWriter(os.dup(2), "the log", dropped.inc, max_buffered=_MAX_BUFFERED_BYTES)
    handler = _NonBlockingHandler(writer)
    line_format = "%(asctime)s %(levelname)s %(message)s"
    logging.basicConfig(level=logging.INFO, format=line_format, handlers=[handler])
    logging.getLogger("python_multipart").setLevel(logging.ERROR)  # It warns per malformed form.
    # By default, warnings and unraisable exceptions are written to standard error directly.
    logging.captureWarnings(True)
    previous_hook, sys.unraisablehook = sys.unraisablehook, _log_unraisable
    writer.start()
    try:
        yield dropped
    finally:
        sys.unraisablehook = previous_hook
        logging.captureWarnings(False)
        logging.root.removeHandler(handler)
        writer.close(_FLUSH_TIMEOUT_SECONDS)
