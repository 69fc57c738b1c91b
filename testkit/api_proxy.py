"""An HTTP proxy in front of the real API server, to inject faults on demand.

Unlike a `TcpProxy`, it selects single requests: it can reject one list, or block one status write.
"""

import asyncio
import math
import ssl
import time
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web


@dataclass(frozen=True)
class ApiCall:
    verb: str  # list, watch, get, patch, post, put or delete
    resource: str  # such as "pods" or "modelroutes/status"
    authorization: str
    at: float = field(default_factory=time.monotonic)


@dataclass
class RequestGate:
    """Blocks requests until `release` is set. The first request sets `arrived`."""

    arrived: asyncio.Event = field(default_factory=asyncio.Event)
    release: asyncio.Event = field(default_factory=asyncio.Event)

    async def __call__(self):
        self.arrived.set()
        await self.release.wait()


class ApiProxy:
    """Use as `async with ApiProxy(cluster) as proxy`, and connect with `proxy.kubeconfig`."""

    def __init__(self, cluster):
        self.calls = []
        self.expired_tokens = set()
        self._plane = cluster.plane
        self._faults = []
        self._response_gates = {}
        self._watches = {}
        self._paused_watches = {}

    async def __aenter__(self):
        ssl_context = ssl.create_default_context(cafile=self._plane.directory / "ca.pem")
        connector = aiohttp.TCPConnector(ssl=ssl_context, limit=0)
        self._session = aiohttp.ClientSession(self._plane.url, connector=connector)
        server = web.Server(self._serve, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        token = {"token": self._plane.tokens["inferlane"]}
        self.kubeconfig = self._plane.write_kubeconfig(token, url=self.url)
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()
        await self._session.close()

    def get_calls(self, verb, resource):
        return [call for call in self.calls if (call.verb, call.resource) == (verb, resource)]

    def reject_requests(self, verb, resource, status, times=1, after=0, headers=None):
        """Forward `after` matching requests, then respond to the next `times` with `status`."""

        async def build_error_response():
            return web.Response(status=status, text="injected fault", headers=headers)

        self._faults.append([(verb, resource), build_error_response, after, times])

    def block_requests(self, verb, resource):
        gate = RequestGate()
        self._faults.append([(verb, resource), gate, 0, math.inf])
        return gate

    def block_responses(self, verb, resource):
        """Like `block_requests`, but block after the API server has processed the request."""
        return self._response_gates.setdefault((verb, resource), RequestGate())

    def pause_watches(self, resource):
        """Delay the watch events of `resource` until `resume_watches`, so its cache goes stale."""
        self._paused_watches.setdefault(resource, asyncio.Event())

    def resume_watches(self):
        while self._paused_watches:
            self._paused_watches.popitem()[1].set()

    def clear_faults(self):
        self._faults.clear()

    async def end_watches(self, final_bytes=b"", abort=False):
        """Send `final_bytes` on every open watch, then end it or (`abruptly`) disconnect."""
        for response, (request, upstream) in list(self._watches.items()):
            await response.write(final_bytes)
            if abort:
                request.transport.close()
            upstream.close()

    @property
    def watch_count(self):
        return len(self._watches)

    async def _serve(self, request):
        call = _parse_call(request)
        self.calls.append(call)
        if call.authorization.removeprefix("Bearer ") in self.expired_tokens:
            return web.Response(status=401)
        body = await request.read()
        if (fault := self._take_fault(call)) and (error := await fault()) is not None:
            return error
        headers = {name: request.headers[name] for name in ("Authorization", "Content-Type")}
        forward = self._session.request(request.method, request.rel_url, data=body, headers=headers)
        async with forward as upstream:
            if call.verb != "watch" or upstream.status != 200:
                unary_response = web.Response(status=upstream.status, body=await upstream.read())
                if gate := self._response_gates.get((call.verb, call.resource)):
                    await gate()
                return unary_response
            response = web.StreamResponse()
            await response.prepare(request)
            self._watches[response] = request, upstream
            try:
                with suppress(aiohttp.ClientError, ConnectionError):
                    while line := await upstream.content.readline():
                        if resumed := self._paused_watches.get(call.resource):
                            await resumed.wait()
                        await response.write(line)
            finally:
                del self._watches[response]
            return response

    def _take_fault(self, call):
        for entry in self._faults:
            target, fault, after, times = entry
            if target == (call.verb, call.resource) and times > 0:
                entry[2 if after else 3] -= 1
                return None if after else fault
        return None


def _parse_call(request):
    parts = request.path.split("/")[3 if request.path.startswith("/api/") else 4 :]
    plural, *rest = parts[2:] if parts[0] == "namespaces" else parts
    verb = request.method.lower()
    if verb == "get" and not rest:
        verb = "watch" if "watch" in request.query else "list"
    return ApiCall(verb, "/".join([plural, *rest[1:]]), request.headers.get("Authorization", ""))
