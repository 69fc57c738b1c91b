"""Starts the routers to compare, and prints inferlane's ratio to the best cache-aware peer."""

import argparse
import resource
import statistics
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from benchmarks.nginx import run_nginx
from benchmarks.peers import SGLANG_ROUTER, SMG, VLLM_ROUTER
from benchmarks.scheduling.policies import Inferlane
from testkit.processes import ServerProcess

INFERLANE = "inferlane"
CACHE_AWARE = {f"{peer} cache_aware": peer for peer in (SGLANG_ROUTER, SMG)}
SamplesByRouter = Mapping[str, Sequence[float]]
"""The measurement of each round, by router name."""


def parse_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument(
        "--program",
        action="append",
        default=[],
        help="an installed inferlane, such as a compiled one, to measure as well as this checkout",
    )
    parser.add_argument("--only-ours", action="store_true", help="skip the peers, for profiling")
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 1 << 16), hard_limit))
    return parser.parse_args()


@contextmanager
def run_routers(
    urls: Sequence[str], options: argparse.Namespace
) -> Iterator[dict[str, ServerProcess]]:
    builds = [Inferlane(f"{INFERLANE}, this checkout")]
    for program in options.program:
        version = subprocess.check_output([program, "--version"], text=True)
        builds.append(
            Inferlane(f"{INFERLANE}, {version.splitlines()[-1]}, {program}", program=program)
        )
    with ExitStack() as stack:
        running = {
            build.name: stack.enter_context(build.serve(urls, speed=1))[0] for build in builds
        }
        if not options.only_ours:
            peers = {name: peer.serve(urls, "cache_aware") for name, peer in CACHE_AWARE.items()}
            peers[f"{VLLM_ROUTER} round_robin"] = VLLM_ROUTER.serve(urls, "round_robin")
            peers["nginx"] = run_nginx(urls)
            running |= {name: stack.enter_context(server) for name, server in peers.items()}
        yield running


def print_table(
    title: str, rounds: SamplesByRouter, target: str, select_best: Callable[..., str | None] = min
) -> None:
    """Print each router's median, and inferlane's per-round ratio to the best peer."""
    medians = {name: statistics.median(samples) for name, samples in rounds.items()}
    best_peer = select_best(CACHE_AWARE.keys() & rounds.keys(), key=medians.get, default=None)
    print(f"\n| {title} | Median | Over {best_peer}; the target is {target} |\n|---|---|---|")
    for name, samples in rounds.items():
        cell = ""
        if best_peer and name.startswith(INFERLANE) and all(rounds[best_peer]):
            ratios = [
                own_sample / peer_sample
                for own_sample, peer_sample in zip(samples, rounds[best_peer], strict=True)
            ]
            cell = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {medians[name]:,.1f} | {cell} |", flush=True)
