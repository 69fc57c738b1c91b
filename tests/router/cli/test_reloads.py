"""File reloads are retried, report their failures, and never block the event loop."""

import asyncio
import os
import resource
import ssl
import threading

import trustme

from router.net.tls import EngineTls
from testkit.wait import wait_until


async def is_key_accepted(router, key):
    return (await router.get("/v1/models", headers={"x-api-key": key})).status == 200


async def test_key_reload_is_retried_after_file_descriptor_exhaustion(routers, tmp_path):
    keys, config = tmp_path / "keys.yaml", tmp_path / "config.yaml"
    keys.write_text("keys: [{tenant: a, key: sk-old}]")
    config.write_text("auth: {apiKeysFile: keys.yaml}")
    (tmp_path / "routes").mkdir()
    router = await routers.spawn("serve", f"--manifests={tmp_path}/routes", f"--config={config}")
    assert await is_key_accepted(router, "sk-old")
    assert await router.get_metric("inferlane_file_stale") == 0  # Opens a reusable connection.

    limits = resource.prlimit(router.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(router.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    keys.write_text("keys: [{tenant: a, key: sk-new}]")
    await router.wait_for_log("last good API keys: .*Too many open files")
    assert await router.get_metric("inferlane_file_stale", source="API keys") == 1
    resource.prlimit(router.process.pid, resource.RLIMIT_NOFILE, limits)

    await wait_until(lambda: is_key_accepted(router, "sk-new"), timeout=10)
    assert not await is_key_accepted(router, "sk-old")
    assert await router.get_metric("inferlane_file_stale", source="API keys") == 0


async def test_requests_are_served_while_reload_blocks_on_disk(routers, tmp_path):
    config, keys = tmp_path / "config.yaml", tmp_path / "keys.yaml"
    config.write_text("{}")
    router = await routers.start(config=config)
    os.mkfifo(keys)
    read_started, served = threading.Event(), threading.Event()

    def write_keys_slowly():
        with keys.open("w") as pipe:
            read_started.set()
            served_before_timeout = served.wait(10)
            keys.unlink()
            keys.write_text("keys: []")
            pipe.write("keys: []")
        return served_before_timeout

    write_task = asyncio.create_task(asyncio.to_thread(write_keys_slowly))
    config.write_text("auth: {apiKeysFile: keys.yaml}")
    await wait_until(read_started.is_set)
    assert (await router.get("/healthz")).status == 200
    served.set()
    assert await write_task


async def test_certificate_reload_accepts_different_key_type(routers, tmp_path):
    pem = tmp_path / "tls.pem"

    def issue_certificate(key_type):
        authority, client_context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        authority.configure_trust(client_context)
        leaf = authority.issue_cert("127.0.0.1", key_type=key_type)
        leaf.private_key_and_cert_chain_pem.write_to_path(pem)
        return client_context

    issue_certificate(trustme.KeyType.ECDSA)
    router = await routers.start(tls_cert=pem, tls_key=pem)
    client_context = issue_certificate(trustme.KeyType.RSA)
    await wait_until(lambda: router.get_metric("inferlane_file_reloads_total", result="applied"))
    assert (await router.get("/healthz", ssl=client_context)).status == 200


def test_engine_ca_file_is_read_only_at_startup(tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    tls = EngineTls(tmp_path / "ca.pem")
    (tmp_path / "ca.pem").unlink()
    assert len(tls.get_engine_context("engine.example").get_ca_certs()) == 1
