"""Prevents the author of a ModelServer from directing requests to the router's own host.

Loopback exposes the debug port and the pod's sidecars, and link-local addresses expose the node's
services. A hostname is resolved and checked for each new connection, since its DNS records can
change at any time.
"""

import asyncio
import socket
from ipaddress import IPv6Address, ip_address, ip_network

from router.net.client.response import LocalAddressError
from router.protocol.causes import Cause, Reason

_THIS_NETWORK = ip_network("0.0.0.0/8")


def is_local_address(ip: str) -> bool:
    address = ip_address(ip)
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    return (
        address.is_loopback
        or address.is_link_local
        or address.is_unspecified
        or address in _THIS_NETWORK
    )


async def resolve_remote_addresses(host: str, port: int) -> list[str]:
    """Resolve `host`. Raise `LocalAddressError` if any of its addresses is local."""
    address_infos = await asyncio.get_running_loop().getaddrinfo(
        host, port, type=socket.SOCK_STREAM
    )
    addresses = [str(address[0]) for *_, address in address_infos]
    if any(map(is_local_address, addresses)):
        raise LocalAddressError(Cause(Reason.LOCAL_ADDRESS))
    return addresses
