"""The system under test: two routers, and one route to two servers, a provider and a standby."""

import asyncio
import random
import signal
import ssl
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path

import aiohttp
import trustme

from datastore.route import CONTINUE_ANNOTATION, FALLBACK_ANNOTATION
from testkit import manifests
from testkit.cluster import Cluster
from testkit.engine import EngineFactory, FaultyEngine
from testkit.router import RouterProcess, Routers

SERVERS, STANDBY, PROVIDER = ("blue", "green"), "standby", "hosted"
_POD_COUNTS = {**dict.fromkeys(SERVERS, 3), STANDBY: 1}
_STEP_SECONDS = 0.003
_PROVIDER_KEY = "sk-chaos"
_COUNTERS = {
    "inferlane_fallbacks_total": "Fallbacks",
    "inferlane_moves_total": "Moves",
    "inferlane_continuations_total": "Continuations",
}


class ChaosDeployment:
    provider: FaultyEngine

    def __init__(
        self, cluster: Cluster, engines: EngineFactory, routers: Routers, directory: Path
    ) -> None:
        self.pods: dict[str, list[FaultyEngine]] = {server: [] for server in _POD_COUNTS}
        self.replicas: list[RouterProcess] = []
        """The replicas that receive requests. The first runs for the whole test."""
        self.events: Counter[str] = Counter()
        self.exit_codes: list[int] = []
        self._cluster, self._engines, self._routers = cluster, engines, routers
        self._ca_file = directory / "provider-ca.pem"
        self._pod_counter = count(2)
        self._port = 0
        self._exited_replica_counts: Counter[tuple[str, str]] = Counter()

    @property
    def engines(self) -> list[FaultyEngine]:
        return [self.provider, *(engine for pods in self.pods.values() for engine in pods)]

    async def start(self) -> None:
        for server, pods in _POD_COUNTS.items():
            self.pods[server] = [await self._add_pod(server) for _ in range(pods)]
            await self._cluster.apply(manifests.build_model_server(server, port=self._port))
        await self._add_provider()
        await self._apply_route()
        self.replicas += await asyncio.gather(self._spawn_replica(), self._spawn_replica())

    async def replace_pod(self, server: str, dead: FaultyEngine) -> FaultyEngine:
        await self._cluster.delete("Pod", dead.options.name)
        replacement = await self._add_pod(server)
        self.pods[server][self.pods[server].index(dead)] = replacement
        return replacement

    async def edit_route(self) -> None:
        await self._apply_route()
        self.events["Route edits"] += 1

    async def restart_api_server(self) -> None:
        self._cluster.plane.kill_apiserver()
        await asyncio.to_thread(self._cluster.plane.start_apiserver)
        self.events["API server restarts"] += 1

    async def replace_replica(self) -> None:
        old_replica, new_replica = self.replicas[1], await self._spawn_replica()
        self.replicas.append(new_replica)
        counts = await _scrape_counters(old_replica)
        old_replica.process.send_signal(signal.SIGTERM)
        while (await old_replica.get("/readyz")).status == 200:
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.3)  # Like a Service, keep sending to it briefly.
        self.replicas.remove(old_replica)
        while old_replica.process.returncode is None:
            with suppress(aiohttp.ClientError):
                counts = await _scrape_counters(old_replica)
            await asyncio.sleep(0.5)
        self._exited_replica_counts += counts
        self.exit_codes.append(old_replica.process.returncode)
        self.events["Replicas sent SIGTERM"] += 1

    async def get_counters(self) -> Counter[tuple[str, str]]:
        """Sum all replicas' counters by title and reason. An exited one counts as last scraped."""
        counts = await asyncio.gather(*map(_scrape_counters, self.replicas))
        return sum(counts, self._exited_replica_counts)

    async def get_nonzero_gauges(self) -> dict[str, float]:
        gauges = {}
        for replica in self.replicas:
            gauges |= await replica.get_nonzero_gauges()
            if ejected := await replica.get_metric("inferlane_ejected_pods"):
                gauges["inferlane_ejected_pods"] = ejected
        return gauges

    async def _add_pod(self, server: str) -> FaultyEngine:
        number = next(self._pod_counter)
        host, name = f"127.0.{number // 250}.{number % 250 + 1}", f"pod-{number:03}"
        engine = await self._engines.start(host, self._port, name=name, step=_STEP_SECONDS)
        self._port = engine.port
        await manifests.start_pod(self._cluster, name, {"app": server}, host)
        return engine

    async def _add_provider(self) -> None:
        authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.cert_pem.write_to_path(self._ca_file)
        authority.issue_cert("127.0.0.1").configure_cert(tls)
        # It rejects any other model name or credential, and the pods reject its model name.
        self.provider = await self._engines.start(
            tls=tls, name=PROVIDER, model="gpt", api_key=_PROVIDER_KEY, step=_STEP_SECONDS
        )
        await self._cluster.apply(
            manifests.build_provider_secret(PROVIDER, _PROVIDER_KEY),
            manifests.build_provider(PROVIDER, self.provider.url, PROVIDER, model="gpt"),
        )

    async def _apply_route(self) -> None:
        targets = [{"modelServerName": name, "weight": random.randint(40, 100)} for name in SERVERS]
        targets.append({"externalModelProviderName": PROVIDER, "weight": 15})
        route = manifests.build_model_route("demo", rules=[{"targetModels": targets}])
        annotations = {FALLBACK_ANNOTATION: STANDBY, CONTINUE_ANNOTATION: "true"}
        route["metadata"]["annotations"] = annotations
        await self._cluster.apply(route)

    async def _spawn_replica(self) -> RouterProcess:
        return await self._routers.spawn(
            *("serve", "--kubeconfig", self._cluster.kubeconfig, "--drain-delay=3s"),
            "--allow-local-endpoints",  # For the provider.
            environment={"SSL_CERT_FILE": str(self._ca_file)},
        )


async def _scrape_counters(replica: RouterProcess) -> Counter[tuple[str, str]]:
    counts: Counter[tuple[str, str]] = Counter()
    for name, labels, value, *_ in await replica.get_samples():
        if title := _COUNTERS.get(name):
            if (result := labels.get("result", "continued")) != "continued":
                title = f"Broken streams, {result}"
            counts[title, labels["reason"]] += int(value)
    return counts
