"""The per-request cost of authentication, limits and the queue, which should be 0 when unused.

Each row is a real router, and rounds are interleaved.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
from pathlib import Path

import psutil
import uvloop

from testkit.engine import EngineFactory
from testkit.issuer import Issuer
from testkit.manifests import build_model_route, build_provider
from testkit.router import RouterProcess, Routers, build_backend_manifests
from testkit.valkey import Valkey

CLIENT_COUNT = 16
LIMIT = {"inputTokensPerUnit": 10**9, "outputTokensPerUnit": 10**9}


def build_cases(
    issuer: Issuer, valkey: Valkey
) -> dict[str, tuple[object, list[object], str | None]]:
    """Return, by case name: the config, the routes and providers, and the client credential."""
    plain = build_model_route("demo")
    shared = LIMIT | {"global": {"redis": {"address": valkey.address}}}
    other_objects = [build_model_route("other", "demo", rateLimit=shared), build_provider("hosted")]
    tenant = {"rateLimit": LIMIT | {"requestsPerUnit": 10**9, "maxInFlight": 1000}}
    limited = {"auth": {"apiKeysFile": "keys.json"}, "tenants": {"*": tenant}}
    return {
        "Nothing": ({}, [plain], None),
        "Nothing, beside a limited route and a provider": ({}, [plain, *other_objects], None),
        "An API key": ({"auth": {"apiKeysFile": "keys.json"}}, [plain], "key"),
        "A JWT": ({"auth": issuer.config}, [plain], issuer.create_token()),
        "A local limit": ({}, [build_model_route("demo", rateLimit=LIMIT)], None),
        "A global limit": ({}, [build_model_route("demo", rateLimit=shared)], None),
        "An API key, and a tenant's local limits": (limited, [plain], "key"),
        "The queue, with free capacity": ({"queue": {"enabled": True}}, [plain], None),
    }


async def measure_cpu_per_request(
    router: RouterProcess, credential: str | None, requests: int
) -> float:
    headers = {"Authorization": f"Bearer {credential or 'unused'}"}

    async def run_client() -> None:
        for _ in range(requests // CLIENT_COUNT):
            response = await router.send_chat(content="four" * 240, headers=headers, max_tokens=1)
            assert response.status == 200, response.body

    process = psutil.Process(router.process.pid)
    before = sum(process.cpu_times()[:2])
    await asyncio.gather(*(run_client() for _ in range(CLIENT_COUNT)))
    return (sum(process.cpu_times()[:2]) - before) / (requests // CLIENT_COUNT * CLIENT_COUNT)


async def measure_cases(
    directory: Path, valkey: Valkey, rounds: int, requests: int
) -> dict[str, list[float]]:
    (directory / "keys.json").write_text(json.dumps({"keys": [{"tenant": "a", "key": "key"}]}))
    async with EngineFactory() as engines, Issuer() as issuer, Routers(directory) as routers:
        engine = await engines.start(prefix_caching=False)
        pod, server, _ = build_backend_manifests("demo", engine)
        running = {}
        for number, (name, case) in enumerate(build_cases(issuer, valkey).items()):
            config, documents, credential = case
            files = directory / f"config-{number}.json", directory / f"fleet-{number}.json"
            files[0].write_text(json.dumps(config))
            files[1].write_text(json.dumps([pod, server, *documents]))
            router = await routers.spawn("serve", "--config", files[0], "--manifests", files[1])
            await measure_cpu_per_request(router, credential, 200)
            running[name] = router, credential
        costs: dict[str, list[float]] = {name: [] for name in running}
        for _ in range(rounds):
            for name, (router, credential) in running.items():
                costs[name].append(await measure_cpu_per_request(router, credential, requests))
                engine.requests.clear()
        return costs


def main(rounds: int, requests: int) -> None:
    with tempfile.TemporaryDirectory() as directory, Valkey(Path(directory)) as valkey:
        costs = uvloop.run(measure_cases(Path(directory), valkey, rounds, requests))
    baseline = statistics.median(costs["Nothing"])
    print("| The route uses | Router CPU per 1 KB request, µs | Range | Ratio |")
    print("|---|---|---|---|")
    for name, samples in costs.items():
        cost, spread = (
            statistics.median(samples),
            f"{min(samples) * 1e6:.0f}–{max(samples) * 1e6:.0f}",
        )
        print(f"| {name} | {cost * 1e6:.0f} | {spread} | {cost / baseline:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=800, help="per row and round")
    main(**vars(parser.parse_args()))
