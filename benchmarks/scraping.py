"""The router's CPU time for polling 1,000 engines whose metrics pages are 50 KB long."""

import argparse
import asyncio
import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import cast, override

import uvloop
from prometheus_client.parser import text_string_to_metric_families

from router.engines.sources.poll_schedule import POLLS_PER_INTERVAL
from testkit import manifests
from testkit.processes import fetch_url, reserve_ports, run_server
from testkit.router import build_ready_pod

MAX_CPU_FRACTION = 0.25
PAGE_BYTES = 50_000
_LABELS = 'engine="0",model_name="meta-llama/Llama-3.1-8B-Instruct"'


def build_metrics_page(running: int) -> bytes:
    """Return a page shaped like vLLM's: a few gauges and counters, and many histogram buckets."""
    values = {
        "num_requests_running": running,
        "num_requests_waiting": 0,
        "kv_cache_usage_perc": running / 100,
        "prefix_cache_queries_total": 9e6,
        "prefix_cache_hits_total": 3e6,
    }
    lines = ["process_start_time_seconds 1.7e9"]
    for name, value in values.items():
        lines += f"# HELP vllm:{name} A figure.", f"vllm:{name}{{{_LABELS}}} {float(value)}"
    settings = "".join(f',setting_{n}="None"' for n in range(16))
    lines.append(f'vllm:cache_config_info{{block_size="16",num_gpu_blocks="27000"{settings}}} 1.0')
    names = ["time_to_first_token_seconds", "inter_token_latency_seconds"]
    while sum(map(len, lines)) < PAGE_BYTES:
        name = "vllm:" + (names.pop() if names else f"request_phase_{len(lines)}_seconds")
        lines += f"# HELP {name} A histogram.", f"# TYPE {name} histogram"
        lines += [f'{name}_bucket{{{_LABELS},le="{1.5**n:.2f}"}} {n * 97.0}' for n in range(22)]
        lines += f"{name}_count{{{_LABELS}}} 2037.0", f"{name}_sum{{{_LABELS}}} 512.25"
    return "\n".join([*lines, ""]).encode()


def get_pod_address(pod: int) -> str:
    return f"127.0.{1 + pod // 250}.{1 + pod % 250}"


async def serve_engines(port: int, pods: int, busy: bool) -> None:
    """Serve all engines from one process at minimal cost, each on its own loopback address."""

    def encode_response(body: bytes) -> bytes:
        return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)

    metrics, models = (
        encode_response(build_metrics_page(20 if busy else 0)),
        encode_response(b'{"data":[{"id":"demo"}]}'),
    )

    class EngineProtocol(asyncio.Protocol):
        @override
        def connection_made(self, transport: asyncio.BaseTransport) -> None:
            self.transport = cast(asyncio.Transport, transport)

        @override
        def data_received(self, data: bytes) -> None:
            self.transport.write(metrics if data.startswith(b"GET /metrics") else models)

    loop = asyncio.get_running_loop()
    for host in [*map(get_pod_address, range(pods)), "127.0.0.1"]:
        await loop.create_server(EngineProtocol, host, port)
    await asyncio.Future()


def get_poll_count(metrics_port: int) -> float:
    text = fetch_url(f"http://127.0.0.1:{metrics_port}/metrics").decode()
    return sum(
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == "inferlane_engine_polls_total"
        and sample.labels == {"path": "/metrics", "result": "success"}
    )


def measure_polling(pods: int, busy: bool, seconds: float, directory: str) -> tuple[float, float]:
    """Return the router's CPU use as a fraction of one core, and its polls per second."""
    engine_port, port, metrics_port = reserve_ports(3)
    documents = [
        build_ready_pod(f"demo-{n}", {"app": "demo"}, get_pod_address(n)) for n in range(pods)
    ]
    documents += (
        manifests.build_model_server("demo", port=engine_port),
        manifests.build_model_route("demo"),
    )
    path = Path(directory, "manifests.json")
    path.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": documents}))
    engine_command = [
        sys.executable,
        "-m",
        __spec__.name,
        "--pods",
        pods,
        "--serve-engines",
        engine_port,
        int(busy),
    ]
    router_command = [
        sys.executable,
        "-m",
        "router",
        "serve",
        "--manifests",
        path,
        "--host=127.0.0.1",
    ]
    router_command += f"--port={port}", f"--metrics-port={metrics_port}", "--debug-port=0"
    with (
        run_server(engine_command, engine_port, fetch_url),
        run_server(router_command, port, lambda url: fetch_url(url + "/readyz")) as router,
    ):
        time.sleep(pods / POLLS_PER_INTERVAL)  # Until every pod has had its first poll.
        polls_before, cpu, started = (
            get_poll_count(metrics_port),
            router.get_cpu_seconds(),
            time.monotonic(),
        )
        time.sleep(seconds)
        cpu, elapsed = router.get_cpu_seconds() - cpu, time.monotonic() - started
        return cpu / elapsed, (get_poll_count(metrics_port) - polls_before) / elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--serve-engines", type=int, nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 65536), hard_limit))
    if options.serve_engines:
        uvloop.run(
            serve_engines(options.serve_engines[0], options.pods, bool(options.serve_engines[1]))
        )
    print("| Pods | Each polled every | Share of a core | Target | |\n|---|---|---|---|---|")
    for busy in (True, False):
        with tempfile.TemporaryDirectory() as directory:
            cpu_fraction, rate = measure_polling(options.pods, busy, options.seconds, directory)
        if not rate:
            raise SystemExit("the router made no successful poll")
        pods = f"{options.pods:,} {'busy' if busy else 'idle'}"
        target_cell = "met" if cpu_fraction < MAX_CPU_FRACTION else "missed"
        print(
            f"| {pods} | {options.pods / rate:.1f} s | {cpu_fraction:.2f} "
            f"| < {MAX_CPU_FRACTION} | {target_cell} |"
        )


if __name__ == "__main__":
    main()
