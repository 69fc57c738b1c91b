"""The server on which a prefill engine keeps a KV transfer until a decode engine claims it.

No tensors are sent, but the claim is a real request to the address that the router passed on, with
a checksum of the prompt. A wrong address, ID or body therefore fails.
"""

import asyncio
import secrets

import aiohttp
from aiohttp import web
from yarl import URL

from router.simulator.request import EngineHttpError, JsonFields

# SGLang waits this long for the other side of a transfer.
_TRANSFER_TIMEOUT_SECONDS = 300


class _PendingTransfer:
    def __init__(self) -> None:
        self.checksum: str | None = None
        self.registered, self.claimed = asyncio.Event(), asyncio.Event()


class SideChannel:
    def __init__(self, rank_count: int, port: int) -> None:
        self.port = port
        self.engine_ids = [secrets.token_hex(8) for _ in range(rank_count)]
        self._transfers: dict[str, _PendingTransfer] = {}

    async def start(self, host: str) -> None:
        app = web.Application()
        app.add_routes(
            [web.get("/query", self._handle_query), web.post("/claim", self._handle_claim)]
        )
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, host, self.port).start()
        self.host, self.port = self._runner.addresses[0][:2]

    async def stop(self) -> None:
        await self._runner.cleanup()

    def register_transfer(self, key: str, checksum: str) -> None:
        transfer = self._get_or_create_transfer(key)
        transfer.checksum = checksum
        transfer.registered.set()

    async def register_and_wait(self, key: str, checksum: str) -> None:
        """Register a transfer, and wait until it is claimed. It is removed on cancellation."""
        self.register_transfer(key, checksum)
        try:
            async with asyncio.timeout(_TRANSFER_TIMEOUT_SECONDS):
                await self._transfers[key].claimed.wait()
        except TimeoutError:
            raise EngineHttpError(500, f"No decode engine came for transfer {key}.") from None
        finally:
            self._transfers.pop(key, None)

    def _get_or_create_transfer(self, key: str) -> _PendingTransfer:
        if key not in self._transfers:
            self._transfers[key] = _PendingTransfer()
            asyncio.get_running_loop().call_later(
                _TRANSFER_TIMEOUT_SECONDS, self._transfers.pop, key, None
            )
        return self._transfers[key]

    async def _handle_query(self, request: web.Request) -> web.Response:
        ranks = enumerate(self.engine_ids)
        return web.json_response({rank: {"engine_id": name} for rank, name in ranks})

    async def _handle_claim(self, request: web.Request) -> web.Response:
        fields = JsonFields(await request.json())
        key = fields.get_required("key", str)
        if key not in self._transfers and not fields.get_required("wait", bool):
            return web.Response(status=404, text=f"nothing is held as {key}")
        transfer = self._get_or_create_transfer(key)
        await transfer.registered.wait()
        if transfer.checksum != fields.get_required("proof", str):
            return web.Response(status=409, text="the prompt or the parameters differ")
        self._transfers.pop(key, None)
        transfer.claimed.set()
        return web.Response()


async def claim_transfer(address: str, key: str, checksum: str, wait: bool) -> None:
    """Claim transfer `key` at `address`. If `wait`, wait until it is registered."""
    try:
        async with aiohttp.request(
            "POST",
            URL(address) / "claim",
            json={"key": key, "proof": checksum, "wait": wait},
            timeout=aiohttp.ClientTimeout(total=_TRANSFER_TIMEOUT_SECONDS),
        ) as response:
            if response.ok:
                return
            cause = await response.text()
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        cause = repr(error)
    raise EngineHttpError(500, f"The KV transfer from {address} failed: {cause}")
