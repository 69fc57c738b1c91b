"""The policies to compare. Each is one or more real routers in front of the same engines."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.peers import SGLANG_ROUTER, SMG, PeerRouter
from testkit.processes import ServerProcess, fetch_url, reserve_ports, run_server
from testkit.valkey import Valkey

MODEL = "demo"


@dataclass(frozen=True)
class Inferlane:
    name: str
    filters: tuple[str, ...] = ()
    scorers: tuple[str, ...] = ()
    replicas: int = 1
    valkey: bool = False
    program: str | None = None
    """The path of an installed `inferlane` to run instead of this checkout."""

    @contextmanager
    def serve(self, engine_urls: Sequence[str], speed: float) -> Iterator[list[ServerProcess]]:
        with ExitStack() as stack:
            directory = Path(stack.enter_context(TemporaryDirectory()))
            manifests, config = directory / "manifests.json", directory / "config.json"
            manifests.write_text(json.dumps(_build_manifests(engine_urls)))
            config.write_text(json.dumps(self._build_config()))
            # Keep the default of one scrape per simulated second.
            environment = {"METRICS_SCRAPE_INTERVAL": f"{1000 / speed:.0f}ms", "REDIS_HOST": ""}
            if self.valkey:
                environment |= stack.enter_context(Valkey(directory)).env
            yield [
                stack.enter_context(_run_replica(self.program, manifests, config, environment))
                for _ in range(self.replicas)
            ]

    def _build_config(self) -> object:
        plugins = {
            "Filter": {"enabled": self.filters},
            "Score": {"enabled": [{"name": name, "weight": 1} for name in self.scorers]},
        }
        return {"scheduler": {"plugins": plugins}} if self.scorers else {}


@dataclass(frozen=True)
class RustRouter:
    name: str
    peer: PeerRouter
    policy: str
    flags: tuple[object, ...] = ()

    @contextmanager
    def serve(self, engine_urls: Sequence[str], speed: float) -> Iterator[list[ServerProcess]]:
        # Keep the default of one prefix tree eviction per 60 simulated seconds.
        flags = ("--eviction-interval-secs", max(1, round(60 / speed)), *self.flags)
        with self.peer.serve(engine_urls, self.policy, flags) as router:
            yield [router]


Policy = Inferlane | RustRouter

DEFAULT = Inferlane("inferlane")
CACHE_AWARE = RustRouter("sglang-router cache_aware", SGLANG_ROUTER, "cache_aware")
# By default smg reads engine load every 10 wall-clock seconds, or 100 simulated seconds. With its
# minimum interval, no other thresholds that were tried on the trace did clearly better.
SMG_CACHE_AWARE = RustRouter("smg cache_aware", SMG, "cache_aware", ("--load-monitor-interval", 1))
KTHENA_MIX = Inferlane(
    "Kthena's default mix",
    filters=("least-request",),
    scorers=("least-request", "gpu-usage", "least-latency", "prefix-cache"),
)
LEAST_REQUEST = Inferlane("least-request", scorers=("least-request",))
PEERS = (CACHE_AWARE, SMG_CACHE_AWARE)
POLICIES = (DEFAULT, *PEERS, KTHENA_MIX, LEAST_REQUEST)

SHARING_REPLICAS = Inferlane("3 replicas with Valkey", replicas=3, valkey=True)
INDEPENDENT_REPLICAS = Inferlane("3 replicas without Valkey", replicas=3)


def _run_replica(
    program: str | None, manifests: Path, config: Path, environment: dict[str, str]
) -> AbstractContextManager[ServerProcess]:
    port, metrics_port, debug_port = reserve_ports(3)
    command = [
        *([program] if program else [sys.executable, "-m", "router"]),
        *("serve", "--manifests", manifests, "--config", config),
        *("--host", "127.0.0.1", "--port", port),
        *("--metrics-port", metrics_port, "--debug-port", debug_port),
    ]
    return run_server(command, port, lambda url: fetch_url(f"{url}/readyz"), environment)


def _build_manifests(engine_urls: Sequence[str]) -> object:
    version = "networking.serving.volcano.sh/v1alpha1"
    endpoints = ", ".join(url.removeprefix("http://") for url in engine_urls)
    server = {
        "apiVersion": version,
        "kind": "ModelServer",
        "metadata": {"name": "engines", "annotations": {"inferlane/endpoints": endpoints}},
        "spec": {
            "inferenceEngine": "vLLM",
            "workloadSelector": {"matchLabels": {"app": "engine"}},
            "workloadPort": {"port": 8000},
        },
    }
    route = {
        "apiVersion": version,
        "kind": "ModelRoute",
        "metadata": {"name": MODEL},
        "spec": {"modelName": MODEL, "rules": [{"targetModels": [{"modelServerName": "engines"}]}]},
    }
    return {"apiVersion": "v1", "kind": "List", "items": [server, route]}
