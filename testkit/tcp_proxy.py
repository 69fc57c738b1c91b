"""A TCP proxy on loopback that injects network faults: it resets or blackholes connections."""

import asyncio
from contextlib import suppress


class TcpProxy:
    """`async with TcpProxy(port) as proxy` forwards `proxy.port` to that port of 127.0.0.1."""

    def __init__(self, target_port):
        self.target_port = target_port
        self._connections = {}
        self._stalled = set()
        self._rejecting = False

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.abort_connections()
        await asyncio.gather(*self._connections.values())

    def abort_connections(self):
        """Abort every open connection, and each new one until `clear_faults`."""
        self._rejecting = True
        for client in self._connections:
            client.transport.abort()

    def clear_faults(self):
        self._rejecting = False

    def blackhole_connections(self):
        """Keep the current connections open but drop all their data. New connections work."""
        self._stalled.update(self._connections)

    async def _serve(self, from_client, client):
        self._connections[client] = asyncio.current_task()
        try:
            if not self._rejecting:
                from_server, server = await asyncio.open_connection("127.0.0.1", self.target_port)
                response_task = asyncio.create_task(self._forward_data(client, from_server, client))
                await self._forward_data(client, from_client, server)
                server.transport.abort()
                await response_task
        except OSError:
            pass
        finally:
            client.transport.abort()
            del self._connections[client]

    async def _forward_data(self, client, reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                if writer.is_closing():  # uvloop would raise RuntimeError.
                    break
                if client not in self._stalled:
                    writer.write(data)
                    await writer.drain()
        if client not in self._stalled:
            writer.close()
