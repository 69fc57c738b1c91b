"""Runs a server as a child process inside a `with` block, and reads its CPU time."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class ServerProcess:
    url: str
    process: psutil.Process

    def get_cpu_seconds(self) -> float:
        """Return the total user and system time of the process and its live children."""
        processes = [self.process, *self.process.children(recursive=True)]
        if sys.platform == "linux":  # The per-process CPU clock is finer than 10 ms ticks.
            return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)
        return sum(sum(process.cpu_times()[:2]) for process in processes)


def reserve_ports(count: int) -> list[int]:
    return [_reserve_port() for _ in range(count)]


def _reserve_port() -> int:
    """Leave a port in TIME_WAIT: a server can bind it, but the kernel does not reassign it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
        with socket.create_connection((host, port)):
            listener.accept()[0].close()
        return port


def fetch_url(url: str) -> bytes:
    """Return the body of a 2xx response, bypassing any proxy. Raise OSError otherwise."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=5) as response:
        return response.read()


@contextmanager
def run_server(
    command: Sequence[object],
    port: int,
    is_ready: Callable[[str], object],
    environment: Mapping[str, str] | None = None,
    timeout: float = 60,
) -> Iterator[ServerProcess]:
    """Start `command` and wait until `is_ready(url)` is true. An OSError counts as false."""
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen(
            [str(argument) for argument in command],
            env={**os.environ, "NO_PROXY": "*", "no_proxy": "*", **(environment or {})},
            stdout=subprocess.DEVNULL,
            stderr=log,
        )
        try:
            deadline = time.monotonic() + timeout
            while not _check_ready(is_ready, url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    output = log.read().decode(errors="replace")[-2000:]
                    raise SystemExit(f"{' '.join(process.args[:4])} did not start:\n{output}")
                time.sleep(0.1)
            yield ServerProcess(url, process)
        finally:
            if process.poll() is None:
                process.kill()
                process.wait()


def _check_ready(is_ready: Callable[[str], object], url: str) -> bool:
    try:
        return bool(is_ready(url))
    except OSError:
        return False
