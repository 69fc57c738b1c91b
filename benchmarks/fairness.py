"""The TTFT of a light tenant while another tenant floods a saturated fleet.

Engines are simulated. The router is the real command, with its default scrape interval.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import uvloop

from router.simulator.options import Hardware
from testkit.engine import EngineFactory
from testkit.router import RouterProcess, Routers, build_backend_manifests

PODS, MAX_SEQUENCES, OUTPUT_TOKENS = 4, 8, 25
HARDWARE = Hardware(prefill_tokens_per_second=8000, step_seconds=0.02, max_sequences=MAX_SEQUENCES)
FLOOD_CLIENTS = 6 * PODS * MAX_SEQUENCES
LIGHT_PER_SECOND = 6
ONSET_SECONDS = 6
QUEUES = {
    "off": {},
    "on": {"enabled": True},
    "on, without late binding": {"enabled": True, "lateBinding": False},
}

type Timing = tuple[float, float]


async def time_request(router: RouterProcess, tenant: str) -> Timing:
    """Return the seconds to the first token and to the last token."""
    started = time.monotonic()
    prompt = random.randbytes(200).hex()
    async with router.open_stream(
        content=prompt, headers={"x-api-key": tenant}, max_tokens=OUTPUT_TOKENS
    ) as response:
        response.raise_for_status()
        await response.content.readany()
        ttft = time.monotonic() - started
        await response.read()
    return ttft, time.monotonic() - started


async def run_light_tenant(router: RouterProcess, seconds: float) -> dict[float, Timing]:
    """Send open-loop Poisson arrivals for `seconds`. Return the timings by arrival time."""
    rng, started, requests = random.Random(1), time.monotonic(), {}
    while (arrival := time.monotonic() - started) < seconds:
        requests[arrival] = asyncio.create_task(time_request(router, "light"))
        await asyncio.sleep(rng.expovariate(LIGHT_PER_SECOND))
    return {arrival: await request for arrival, request in requests.items()}


async def run_flood(router: RouterProcess, seconds: float) -> tuple[dict[float, Timing], float]:
    """Return the light tenant's timings, and both tenants' steady-state requests per second."""
    started, end_times = time.monotonic(), []

    async def send_flood() -> None:
        while True:
            await time_request(router, "flood")
            end_times.append(time.monotonic() - started)

    async with asyncio.TaskGroup() as group:
        clients = [group.create_task(send_flood()) for _ in range(FLOOD_CLIENTS)]
        light = await run_light_tenant(router, ONSET_SECONDS + seconds)
        for client in clients:
            client.cancel()
    end_times += [arrival + total for arrival, (_, total) in light.items()]
    return light, sum(0 <= end - ONSET_SECONDS < seconds for end in end_times) / seconds


async def start_router(
    routers: Routers, engines: EngineFactory, directory: Path, queue: object
) -> RouterProcess:
    pods = await engines.start_pods(PODS, hardware=HARDWARE)
    keys = [{"tenant": name, "key": name} for name in ("light", "flood")]
    files = {
        "keys.json": {"keys": keys},
        "config.json": {"auth": {"apiKeysFile": "keys.json"}, "queue": queue},
        "fleet.json": list(build_backend_manifests("demo", *pods)),
    }
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    return await routers.spawn(
        "serve", f"--manifests={directory / 'fleet.json'}", f"--config={directory / 'config.json'}"
    )


def compute_p95(values: Sequence[float]) -> float:
    return statistics.quantiles(values, n=20, method="inclusive")[-1]


async def main(seconds: float) -> None:
    target = None
    for name, queue in QUEUES.items():
        with tempfile.TemporaryDirectory() as directory:
            async with EngineFactory() as engines, Routers(Path(directory)) as routers:
                router = await start_router(routers, engines, Path(directory), queue)
                if target is None:
                    ttfts, totals = zip(*(await run_light_tenant(router, 10)).values(), strict=True)
                    target = 2 * compute_p95(ttfts) + statistics.median(totals)
                    print(
                        f"{PODS} pods of {MAX_SEQUENCES} sequences, {FLOOD_CLIENTS} flood clients. "
                        f"Idle, p95 TTFT is {compute_p95(ttfts) * 1000:.0f} ms and a request takes "
                        f"{statistics.median(totals) * 1000:.0f} ms, so the target is "
                        f"{target * 1000:.0f} ms.\n\n"
                        "| Queue | Light tenant's p95 TTFT, ms | Target | "
                        f"p95 in the flood's first {ONSET_SECONDS} s | All requests per second |\n"
                        "|---|---|---|---|---|"
                    )
                light, rate = await run_flood(router, seconds)
        onset = compute_p95(
            [ttft for arrival, (ttft, _) in light.items() if arrival < ONSET_SECONDS]
        )
        steady = compute_p95(
            [ttft for arrival, (ttft, _) in light.items() if arrival >= ONSET_SECONDS]
        )
        target_cell = ("met" if steady <= target else "missed") if queue else ""
        print(f"| {name} | {steady * 1000:.0f} | {target_cell} | {onset * 1000:.0f} | {rate:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="measurement time per row")
    uvloop.run(main(parser.parse_args().seconds))
