"""The namespace, ports and engines of one case. Pools a, b and c share their engines' names."""

import asyncio
import copy
import secrets
import ssl
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property

import aiohttp
import trustme

from testkit.engine import EngineFactory
from testkit.gateway import build_gateway, build_listener, build_pool, create_loopback_session
from testkit.manifests import start_pod
from testkit.processes import reserve_ports
from testkit.router import CHAT, BufferedResponse, build_chat_body
from testkit.wait import wait_until

ALL_NAMESPACES = {"from": "All"}


def get_unused_port():
    return reserve_ports(1)[0]


def summarize_conditions(entry):
    """Map each condition type to True if it is healthy, and otherwise to its reason."""
    return {
        condition["type"]: condition["reason"] in (condition["type"], "NoConflicts")
        or condition["reason"]
        for condition in entry.get("conditions", ())
    }


def _has_conditions(entry, generation, expected):
    current = all(
        condition.get("observedGeneration") == generation for condition in entry["conditions"]
    )
    return current and all(
        summarize_conditions(entry).get(type) == value for type, value in expected.items()
    )


class CaseHarness:
    def __init__(self, cluster, router, stack, engines):
        self.cluster, self.router, self.namespace = cluster, router, cluster.namespace
        self.apply = cluster.apply
        self.port = get_unused_port()
        self.engines = {}
        self.has_model_routes = False
        self._stack, self._engine_factory = stack, engines

    @classmethod
    @asynccontextmanager
    async def open(cls, cluster, router, **labels):
        cluster = copy.copy(cluster)
        cluster.namespace = f"case-{secrets.token_hex(4)}"
        metadata = {"name": cluster.namespace, "labels": labels}
        await cluster.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        async with EngineFactory() as engines, AsyncExitStack() as stack:
            harness = cls(cluster, router, stack, engines)
            harness.session = await stack.enter_async_context(
                create_loopback_session(force_close=True)
            )
            yield harness
            # Other tests watch these in all namespaces.
            for kind in ["Pod"] * bool(harness.engines) + [
                "ModelRoute",
                "ModelServer",
            ] * harness.has_model_routes:
                path = (await cluster.get_resource(kind)).build_path(cluster.namespace)
                await cluster.client.request("DELETE", path, {"gracePeriodSeconds": 0})

    async def create_namespace(self, **labels):
        """Create a harness in another namespace."""
        return await self._stack.enter_async_context(
            CaseHarness.open(self.cluster, self.router, **labels)
        )

    @cached_property
    def ca(self):
        return trustme.CA()

    async def start_engine(self, name, **options):
        self.engines[name] = await self._engine_factory.start(name=name, **options)
        return self.engines[name]

    async def create_pools(self, *names, **spec):
        for name in names:
            engine = await self.start_engine(name)
            await start_pod(self.cluster, name, {"app": name})
            await self.apply(build_pool(name, engine.port, **spec))

    async def apply_gateway(self, *listeners, name="edge"):
        await self.apply(build_gateway(name, *listeners or [build_listener("http", self.port)]))
        return await self.wait_for_gateway(name, Programmed=True)

    async def serve_routes(self, *routes, pools="a"):
        """Apply `routes` on a Gateway with one listener, and wait until each is accepted."""
        await self.create_pools(*pools)
        await self.apply_gateway()
        await self.apply_routes(*routes)

    async def apply_routes(self, *routes):
        await self.apply(*routes)
        for route in routes:
            await self.wait_for_route(route["metadata"]["name"], Accepted=True)
        await self.wait_for_pools()

    async def wait_for_pools(self):
        """Wait for the pools' pods, which have their own watch and appear in no route status."""

        async def is_ready(name):
            path = f"/debug/config_dump/namespaces/{self.namespace}"
            for kind in "inferencepools", "pods":
                async with self.session.get(
                    f"{self.router.debug_url}{path}/{kind}/{name}"
                ) as response:
                    if response.status != 200:
                        return False
            return True

        for name in self.engines.keys() & set("abc"):
            await wait_until(lambda name=name: is_ready(name))

    async def wait_for_gateway(self, name="edge", kind="Gateway", **expected):
        """Wait until the current generation has the `expected` conditions. Return the status."""

        def is_expected(stored):
            return _has_conditions(stored["status"], stored["metadata"]["generation"], expected)

        return (await self.cluster.wait_for(kind, name, is_expected))["status"]

    async def wait_for_listener(self, name, gateway_name="edge", attached=None, **expected):
        def find_entry(stored):
            return next(
                (item for item in stored["status"].get("listeners", ()) if item["name"] == name),
                None,
            )

        def is_expected(stored):
            return (
                find_entry(stored)
                and _has_conditions(find_entry(stored), stored["metadata"]["generation"], expected)
                and attached in (None, find_entry(stored)["attachedRoutes"])
            )

        return find_entry(await self.cluster.wait_for("Gateway", gateway_name, is_expected))

    async def wait_for_route(self, name, kind="HTTPRoute", parents=1, **expected):
        """Wait for `parents` entries that all have the `expected` conditions, and return them."""

        def is_expected(stored):
            entries, generation = _get_parents(stored), stored["metadata"]["generation"]
            return len(entries) == parents and all(
                _has_conditions(item, generation, expected) for item in entries
            )

        return _get_parents(await self.cluster.wait_for(kind, name, is_expected))

    async def wait_for_pool(self, name, parents=1, **expected):
        return await self.wait_for_route(name, "InferencePool", parents, **expected)

    async def send_request(
        self,
        path=CHAT,
        host="any.test",
        port=None,
        tls=False,
        method="POST",
        model="demo",
        **headers,
    ):
        url = f"http{'s' * tls}://{host}:{port or self.port}{path}"
        options = {"json": build_chat_body(model, max_tokens=1), "headers": headers}
        if tls:
            self.ca.configure_trust(context := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
            options["ssl"] = context
        async with self.session.request(method, url, allow_redirects=False, **options) as response:
            return BufferedResponse(response.status, response.headers, await response.read())

    async def get_destination(self, *arguments, **options):
        """Send a request. Return the serving engine's name, else the status, else "closed"."""
        marker = secrets.token_hex(4)
        try:
            response = await self.send_request(*arguments, **options, marker=marker)
        except aiohttp.ClientConnectionError:
            return "closed"
        for name, engine in self.engines.items():
            if any(request.headers.get("marker") == marker for request in engine.requests):
                return name
        return response.status

    async def measure_shares(self, count, **options):
        results = []
        for _ in range(count // 20):
            results += await asyncio.gather(*(self.get_destination(**options) for _ in range(20)))
        return {result: results.count(result) / len(results) for result in set(results)}


def _get_parents(stored):
    return stored.get("status", {}).get("parents", [])
