"""What the router sends to a server that a route or the config file names."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from router.net.client import addresses
from testkit.limits import (
    build_global_config,
    build_rate_limit,
    get_remaining_input,
    get_stored_input,
    send_completion,
    wait_for_store_up_gauge,
)
from testkit.manifests import build_model_route
from testkit.router import build_backend_manifests
from testkit.valkey import Valkey
from testkit.wait import wait_until

STICKY = {"sessionSticky": {"sources": [{"type": "Header", "name": "x-api-key"}]}}
KEY = "inferlane:ratelimit:default/demo"


@pytest.fixture
async def start_router(routers, engines):
    engine = await engines.start()

    def start_router(*documents, **settings):
        return routers.start(
            *build_backend_manifests("demo", engine, model="demo", trafficPolicy=STICKY),
            *documents,
            **{"shared_limit_timeout": 30, "heartbeat_interval": 0.05} | settings,
        )

    return start_router


def build_route(address, name="demo"):
    return build_model_route(
        name, "demo", **build_rate_limit(100, **{"global": {"redis": {"address": address}}})
    )


@asynccontextmanager
async def serve_fake_valkey(script_reply):
    """Yield the address of a server that replies to every script with `script_reply`."""

    writers = []

    async def serve(reader, writer):
        writers.append(writer)
        while data := await reader.read(1 << 16):
            writer.write(script_reply if b"EVAL" in data else b"+OK\r\n" * data.count(b"*"))
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        for writer in writers:  # uvloop's server has no abort_clients().
            writer.transport.abort()


@pytest.mark.parametrize("named_by", ["route", "tenant", "sticky"])
@pytest.mark.parametrize("redis_host", ["unset", "another port"])
async def test_password_goes_only_to_redis_host_and_port(
    start_router, auth, tmp_path, caplog, named_by, redis_host
):
    with (
        Valkey(tmp_path, password="secret") as operator_server,
        Valkey(tmp_path, password="secret") as other,
    ):
        environment = {"REDIS_PASSWORD": "secret"} if redis_host == "unset" else operator_server.env
        routes = [build_route(other.address)] if named_by == "route" else []
        config = {
            "tenant": {
                "auth": auth,
                "tenants": {"a": build_rate_limit(100, **build_global_config(other))},
            },
            "sticky": {"sessionSticky": {"redis": {"address": other.address}}},
        }.get(named_by)
        router = await start_router(*routes, config=config, environment=environment)

        assert (await send_completion(router)).status == 200

        with other.create_client() as client:
            assert client.keys() == []
            assert "cmdstat_auth" not in client.info("commandstats")  # HELLO carries this client's.
        for text in (await router.run_command("status")).output, caplog.text:
            assert "set REDIS_HOST and REDIS_PORT" in " ".join(text.split())


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "127.1", "[::ffff:127.0.0.1]"])
async def test_route_in_a_cluster_cannot_name_a_local_address(start_router, valkey, host):
    router = await start_router(build_route(f"{host}:{valkey.port}"), allow_local_endpoints=False)

    assert [(await send_completion(router, inputs=60)).status for _ in range(2)] == [200, 429]

    with valkey.create_client() as client:
        assert client.info("stats")["total_connections_received"] == 2  # This and the start-up's.
    assert "--allow-local-endpoints" in (await router.run_command("status")).output


async def test_local_address_is_allowed_in_config_but_not_in_a_route(
    start_router, auth, valkey, tmp_path
):
    with Valkey(tmp_path) as other:
        router = await start_router(
            build_route(valkey.address),
            build_route(other.address, "reuser"),
            config={
                "auth": auth,
                "tenants": {"a": build_rate_limit(100, **build_global_config(other))},
            },
            environment=valkey.env,
            allow_local_endpoints=False,
        )
        for model in "demo", "reuser":
            await send_completion(router, inputs=10, model=model)

        assert get_stored_input(valkey, KEY) == 90
        assert get_stored_input(other, "inferlane:tenant:a") == 80
        assert get_stored_input(other, "inferlane:ratelimit:default/reuser") is None


async def test_name_is_checked_for_each_connection_and_tls_verifies_the_name(
    start_router, tmp_path, monkeypatch
):
    with Valkey(tmp_path, tls=True) as valkey:
        monkeypatch.setattr(addresses, "is_local_address", lambda _: False)
        environment = valkey.env | {"REDIS_HOST": ""}
        route = build_route(valkey.address)
        router = await start_router(route, environment=environment, allow_local_endpoints=False)
        await send_completion(router, inputs=10)
        assert get_stored_input(valkey, KEY) == 90

        monkeypatch.undo()
        with valkey.create_client() as client:
            client.client_kill_filter(skipme=True)

        await wait_for_store_up_gauge(router, 0)


@pytest.mark.parametrize(
    "reply",
    [b"$900000000\r\n" + b"x" * 200_000, b'+["1",[[-1e300,0,0,0]],null]\r\n'],
    ids=["oversized", "out of range"],
)
async def test_bad_reply_from_a_routes_server_affects_no_other_limit(
    start_router, valkey, monkeypatch, reply
):
    monkeypatch.setattr(addresses, "is_local_address", lambda _: False)
    async with serve_fake_valkey(reply) as address:
        router = await start_router(
            build_model_route("demo", **build_rate_limit(100)),
            build_route(address, "other"),
            environment=valkey.env,
            allow_local_endpoints=False,
            shared_limit_timeout=600,
            first_contact_timeout=0,
        )
        assert (await send_completion(router, inputs=30, model="other")).status == 200
        await router.apply(build_model_route("other", "demo", **build_rate_limit(100)))
        await send_completion(router, inputs=10)

        assert await get_remaining_input(router, model="other") == 70
        assert get_stored_input(valkey, KEY) == 90


async def test_routes_server_neither_gets_nor_sets_another_balance(
    start_router, auth, valkey, tmp_path
):
    with Valkey(tmp_path) as route_server, route_server.create_client() as client:
        for key in KEY, "inferlane:tenant:a":
            client.hset(key, mapping={"input": 0, "input_limit": 100, "updated": client.time()[0]})
        router = await start_router(
            build_model_route("demo", **build_rate_limit(100)),
            build_route(route_server.address, "other"),
            config={"auth": auth, "tenants": {"*": build_rate_limit(100)}},
            environment=valkey.env,
        )
        assert (await send_completion(router, inputs=10)).status == 200
        assert (await send_completion(router, "b", inputs=10, model="other")).status == 200

        client.flushall()
        await wait_until(lambda: client.exists("inferlane:ratelimit:default/other"))

        assert not client.exists(KEY, "inferlane:tenant:a", "inferlane:tenant:b")
        assert get_stored_input(valkey, KEY) == 90
