import asyncio
from time import monotonic

import pytest

from router.net.valkey import UNAVAILABLE, ValkeyClient, ValkeySettings
from router.policy.response_locations import Location, ResponseLocations
from testkit.manifests import build_model_route
from testkit.router import build_backend_manifests
from testkit.tcp_proxy import TcpProxy
from testkit.valkey import Valkey
from testkit.wait import wait_until


def test_host_is_unset_by_default():
    assert ValkeySettings.from_environment({}).host is None


def test_password_is_read_and_omitted_from_repr():
    settings = ValkeySettings.from_environment({"REDIS_HOST": "v", "REDIS_PASSWORD": "hunter2"})
    assert settings.password == "hunter2"
    assert "hunter2" not in repr(settings)


def test_kubernetes_service_url_in_redis_port_is_parsed():
    assert ValkeySettings.from_environment({"REDIS_PORT": "tcp://127.0.0.9:6380"}).port == 6380


@pytest.mark.parametrize(
    ("environ", "cause"),
    [
        ({"REDIS_PORT": "70000"}, "REDIS_PORT"),
        ({"REDIS_PORT": "redis://:hunter2@v"}, "REDIS_PORT must be a number from 1 to 65535$"),
        ({"REDIS_TLS": "maybe"}, "REDIS_TLS: .maybe. is neither"),
        ({"REDIS_CA_FILE": "ca.pem"}, "REDIS_TLS is not true"),
        ({"REDIS_TLS": "true", "REDIS_CA_FILE": "missing.pem"}, "not a file"),
    ],
)
def test_invalid_variable_is_named_in_error(environ, cause):
    with pytest.raises(ValueError, match=cause):
        ValkeySettings.from_environment(environ)


async def test_cancelled_command_leaves_no_stale_reply(tmp_path):
    async def send_echoes():
        while not finished:
            await client.redis.echo("cancelled")

    finished = False
    with Valkey(tmp_path) as valkey:
        async with ValkeyClient(ValkeySettings.from_environment(valkey.env), timeout=30) as client:
            for step_count in range(40):
                task = asyncio.create_task(send_echoes())
                for _ in range(step_count):
                    await asyncio.sleep(0)
                task.cancel()
                _, finished = await asyncio.wait([task], timeout=10)

                assert task.cancelled()
                assert await client.redis.echo("next") == b"next"


async def test_untrusted_certificate_makes_server_unavailable(tmp_path):
    with Valkey(tmp_path, tls=True) as valkey:
        settings = ValkeySettings.from_environment(valkey.env | {"REDIS_CA_FILE": ""})
        async with ValkeyClient(settings, timeout=30) as client:
            with pytest.raises(UNAVAILABLE, match="certificate verify failed"):
                await client.redis.ping()


async def test_rejected_records_are_logged_once_and_retried(tmp_path, background, caplog):
    with Valkey(tmp_path) as valkey, valkey.create_client() as admin:
        admin.config_set("maxmemory", 1)
        server = ValkeySettings.from_environment(valkey.env)
        client = await background.enter_manager(ValkeyClient(server, retry_interval=0.01))
        locations = ResponseLocations(client, monotonic)
        background.start(locations.run())
        locations.record_location("tenant", "resp_1", Location("demo", "default/demo", False, "a"))
        await wait_until(lambda: "maxmemory" in caplog.text, timeout=10)
        admin.config_set("maxmemory", 0)
        await wait_until(admin.keys)
    assert caplog.text.count("cannot share response locations") == 1


async def test_routers_reconnect_to_new_primary_after_failover(tmp_path, routers, engines):
    engine, body = await engines.start(), {"model": "demo", "input": "hi"}
    with Valkey(tmp_path) as old, Valkey(tmp_path) as new:
        async with TcpProxy(old.port) as service:
            limit = {"inputTokensPerUnit": 99999, "unit": "month"}
            limit["global"] = {"redis": {"address": f"127.0.0.1:{service.port}"}}
            documents = (
                *build_backend_manifests("demo", engine),
                build_model_route("demo", rateLimit=limit),
            )
            environment = old.env | {"REDIS_PORT": str(service.port)}
            stale = await routers.start(*documents, environment=environment, heartbeat_interval=0.2)
            await stale.post("/v1/responses", body)
            with old.create_client() as client:
                await wait_until(lambda: len(client.keys()) >= 2)
                service.target_port = new.port
                client.replicaof(new.host, new.port)
            fresh = await routers.start(*documents, environment=environment, heartbeat_interval=0.2)

            async def is_sharing_restored():
                created = await stale.post("/v1/responses", body)
                await asyncio.sleep(0.1)
                fetched = await fresh.get(f"/v1/responses/{created.json['id']}")
                is_up = await stale.get_metric("inferlane_rate_limit_store_up")
                return (
                    fetched.status == 200
                    and is_up
                    and await fresh.get_metric("inferlane_scheduler_peers")
                )

            assert await wait_until(is_sharing_restored, timeout=15)
