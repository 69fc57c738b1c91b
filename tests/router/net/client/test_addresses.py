"""Address restrictions for ModelServer endpoints. The tests connect only to their own engines."""

import ssl

import pytest
import trustme

from router.net.client import addresses
from router.net.client.host_pool import HostConnectionPool, IdleLimits
from router.net.client.response import UnreachableError


def test_loopback_and_link_local_addresses_are_local_in_every_notation():
    local = "127.0.0.1 127.9.9.9 ::1 0.0.0.0 0.1.2.3 :: 169.254.0.1 fe80::1 fe80::1%lo"
    local += " ::ffff:127.0.0.1 ::ffff:169.254.0.1"
    remote = "10.0.0.5 192.0.2.1 2001:db8::1 fd00::6 ::ffff:10.0.0.5"
    assert list(filter(addresses.is_local_address, f"{local} {remote}".split())) == local.split()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "127.1"])
async def test_host_resolving_to_local_address_is_rejected_before_connecting(engines, host):
    engine = await engines.start()
    host_pool = HostConnectionPool(host, engine.port, remote_only=True)
    for pool in host_pool, host_pool.copy_with_limits(IdleLimits(1.0, 1, 1)):
        with pytest.raises(UnreachableError, match="--allow-local-endpoints"):
            await pool.fetch("/health", timeout=30.0, max_size=1000)
    assert not engine.runner.server.connections


async def test_tls_verifies_hostname_after_address_check(engines, monkeypatch):
    authority, server_context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(server_context)
    authority.configure_trust(client_context := ssl.create_default_context())
    engine = await engines.start(tls=server_context)
    monkeypatch.setattr(addresses, "is_local_address", lambda address: False)
    host_pool = HostConnectionPool("localhost", engine.port, client_context, remote_only=True)
    assert (await host_pool.fetch("/health", timeout=30.0, max_size=1000))[0] == 200
    assert engine.polls[0].headers["Host"] == f"localhost:{engine.port}"

    host_pool.close()
    monkeypatch.undo()  # Simulates a changed DNS record.
    with pytest.raises(UnreachableError):
        await host_pool.fetch("/health", timeout=30.0, max_size=1000)
