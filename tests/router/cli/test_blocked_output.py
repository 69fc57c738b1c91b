"""Logging never blocks the router when its output is not read or cannot be written."""

import asyncio
import fcntl
import os
import re
import signal
import sys

import aiohttp

from router.telemetry.line_writer import LineWriter
from testkit.router import ROOT, RouterProcess
from testkit.wait import wait_until

# The router logs little, so SIGUSR1 triggers a burst of warnings.
PROGRAM = """
import logging, signal
from router.cli import main
class Unraisable:
    def __del__(self):
        raise ValueError("reported through sys.unraisablehook")
def log_warnings(*_):
    for _ in range(1000):
        logging.warning("x" * 4000)
    Unraisable()
signal.signal(signal.SIGUSR1, log_warnings)
main()
"""


async def test_router_with_full_output_pipes_serves_counts_dropped_lines_and_exits(
    tmp_path, background
):
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    flags = "--host=127.0.0.1 --port=0 --metrics-port=0 --debug-port=0 --drain-delay=0s"
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", PROGRAM, "serve", f"--manifests={tmp_path}", *flags.split()),
        cwd=ROOT,
        stdout=writer,
        stderr=writer,
    )
    os.close(writer)
    output = background.enter_context(open(reader))  # noqa: SIM115
    session = await background.enter_manager(
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(10))
    )
    router = RouterProcess(process, session, None, None)
    background.push_async_callback(router.stop)
    listening = re.search(r"on (\S+), metrics on port (\d+)", output.readline())
    router.url, router.metrics_url = listening[1], f"http://127.0.0.1:{listening[2]}/metrics"

    process.send_signal(signal.SIGUSR1)
    await wait_until(lambda: router.get_metric("inferlane_log_dropped_total"))
    for _ in range(40):
        assert (await router.send_chat()).status == 404
    assert (await router.get("/healthz")).status == 200
    assert await asyncio.wait_for(router.stop(signal.SIGTERM), 30) == 0


async def test_line_writer_buffers_for_slow_reader_of_nonblocking_pipe():
    reader, descriptor = os.pipe()
    fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, 4096)
    os.set_blocking(descriptor, False)
    lines, dropped = [f"line {index}\n" for index in range(5000)], []
    writer = LineWriter(descriptor, "the log", dropped.append, max_buffered=1 << 20)
    for line in lines:
        writer.write(line)
    writer.start()
    with open(reader) as pipe:
        read_task = asyncio.create_task(asyncio.to_thread(pipe.readlines))
        await asyncio.to_thread(writer.close, 30)
        assert (await read_task, dropped) == (lines, [])


async def test_full_disk_drops_access_log_lines_and_logs_one_error(routers, caplog):
    router = await routers.start(environment={"ACCESS_LOG_OUTPUT": "/dev/full"})
    for count in (1, 2):
        await router.send_chat()

        async def has_counted_drops(count=count):
            return await router.get_metric("inferlane_access_log_dropped_total") == count

        await wait_until(has_counted_drops)
    assert caplog.text.count("cannot write the access log: No space left") == 1
