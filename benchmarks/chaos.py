"""Sends traffic through two router replicas under injected faults. See `testkit.chaos`."""

import argparse
import tempfile
from pathlib import Path

import uvloop

from testkit.chaos.report import ChaosResult, print_report
from testkit.chaos.schedule import ChaosRunner
from testkit.cluster import Cluster
from testkit.control_plane import ControlPlane
from testkit.engine import EngineFactory
from testkit.router import Routers


async def run_benchmark(directory: Path, requests: int) -> ChaosResult:
    with ControlPlane(directory) as plane:
        async with (
            Cluster.open(plane) as cluster,
            EngineFactory() as engines,
            Routers(directory) as routers,
        ):
            return await ChaosRunner(cluster, engines, routers, directory).run(requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--requests", type=int, default=50_000, help="repeat fault rounds until this many are sent"
    )
    requests = parser.parse_args().requests
    with tempfile.TemporaryDirectory() as directory:
        result = uvloop.run(run_benchmark(Path(directory), requests))
    raise SystemExit(not print_report(result))


if __name__ == "__main__":
    main()
