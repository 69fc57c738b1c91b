"""Requests to the API server, sent through kubernetes-asyncio's REST client.

Responses are parsed with orjson, because the library's model classes cost over twenty times as much
CPU. Informers' lists and watches feed routing, so they bypass the rate limit.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from copy import copy
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Literal, Self, cast

import aiohttp
import msgspec
import orjson

from controller.kube.credentials import AuthState, Credentials, KubeconfigError
from controller.kube.errors import ApiError, parse_error_response, parse_status_error
from controller.kube.resources import ApiResource, Json
from controller.timing import TokenBucketRateLimiter

if TYPE_CHECKING:
    from kubernetes_asyncio.client.rest import RESTClientObject

DEFAULT_QPS = 50.0
DEFAULT_BURST = 100

_PAGE_SIZE = 250
_PATCH_CONTENT_TYPES = {
    "merge": "application/merge-patch+json",
    "strategic": "application/strategic-merge-patch+json",
    "json": "application/json-patch+json",
}


class _ListMetadata(msgspec.Struct):
    version: str = msgspec.field(name="resourceVersion")
    continue_token: str = msgspec.field(name="continue", default="")


class ListPage(msgspec.Struct):
    """One page of a list. Items stay unparsed, so that the caller can time-slice parsing."""

    metadata: _ListMetadata
    items: list[msgspec.Raw] | None = None


def _override_request(client: RESTClientObject, **overrides: object) -> RESTClientObject:
    """Return a copy of `client` that passes `overrides` to aiohttp, to correct three defects.

    kubernetes-asyncio loads its client certificate only once, so it never uses a rotated one. It
    follows redirects, which resends a body to a URL that the response chooses. And it re-encodes
    every JSON body, so it cannot send the exact bytes of a ControllerRevision's `data`.
    """
    session, overridden = client.pool_manager, copy(client)
    adapter = SimpleNamespace(request=lambda **arguments: session.request(**arguments | overrides))
    overridden.pool_manager = cast(aiohttp.ClientSession, adapter)
    return overridden


def _create_rest_client(credentials: Credentials) -> RESTClientObject:
    from kubernetes_asyncio.client import Configuration
    from kubernetes_asyncio.client.rest import RESTClientObject

    configuration = Configuration()
    configuration.proxy = credentials.proxy
    configuration.tls_server_name = credentials.tls_server_name
    configuration.trust_env = True
    # With a pool limit, writes that hang could take the connections that watches need.
    return RESTClientObject(configuration, maxsize=0)


class KubeClient:
    """Every method raises `ApiError`, for both error responses and connection failures."""

    def __init__(
        self,
        credentials: Credentials,
        rest_client: RESTClientObject,
        rate_limiter: TokenBucketRateLimiter | None,
        timeout: float,
    ) -> None:
        self._credentials = credentials
        self._rest_client = rest_client
        self._rate_limiter = rate_limiter
        self._timeout = timeout

    @classmethod
    @asynccontextmanager
    async def connect(
        cls,
        kubeconfig: str | Path | None = None,
        *,
        context: str = "",
        qps: float = DEFAULT_QPS,
        burst: int = DEFAULT_BURST,
        timeout: float = 30,
    ) -> AsyncIterator[Self]:
        """Load credentials or raise `KubeconfigError`. Sends no request. `qps=0` is unlimited."""
        credentials = await Credentials.load(kubeconfig, context)
        rest_client = _create_rest_client(credentials)
        try:
            rate_limiter = TokenBucketRateLimiter(qps, burst) if qps > 0 else None
            yield cls(credentials, rest_client, rate_limiter, timeout)
        finally:
            await rest_client.close()

    @property
    def namespace(self) -> str:
        """The default namespace, as kubectl resolves it."""
        return self._credentials.namespace

    def without_rate_limit(self) -> KubeClient:
        return KubeClient(self._credentials, self._rest_client, None, self._timeout)

    async def wait_for_rate_limit(self) -> None:
        if self._rate_limiter:
            await self._rate_limiter.acquire()

    async def get(self, resource: ApiResource, namespace: str | None, name: str) -> Json:
        return await self.request("GET", resource.build_path(namespace, name))

    async def create(self, resource: ApiResource, namespace: str | None, body: Json) -> Json:
        return await self.request("POST", resource.build_path(namespace), body)

    async def replace(self, resource: ApiResource, namespace: str | None, body: Json) -> Json:
        return await self.request(
            "PUT", resource.build_path(namespace, body["metadata"]["name"]), body
        )

    async def patch(
        self,
        resource: ApiResource,
        namespace: str | None,
        name: str,
        body: Json | Sequence[Json],
        *,
        style: Literal["merge", "strategic", "json"] = "merge",
        subresource: str = "",
    ) -> Json:
        path = resource.build_path(namespace, name, subresource)
        return await self.request(
            "PATCH", path, body, {"Content-Type": _PATCH_CONTENT_TYPES[style]}
        )

    async def delete(
        self,
        resource: ApiResource,
        namespace: str | None,
        name: str,
        *,
        uid: str | None = None,
        resource_version: str | None = None,
        propagation: Literal["Background", "Foreground", "Orphan"] = "Background",
    ) -> Json:
        """Return the object if it is a pod or has finalizers, and otherwise a `Status`."""
        options = {
            "propagationPolicy": propagation,
            "preconditions": {"uid": uid, "resourceVersion": resource_version},
        }
        return await self.request("DELETE", resource.build_path(namespace, name), options)

    async def request(
        self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> Json:
        await self.wait_for_rate_limit()
        async with self._send_request(method, path, {}, self._timeout, body, headers) as response:
            document: Json = orjson.loads(await response.read())
            return document

    async def list(
        self, resource: ApiResource, namespace: str | None, *, labels: str = ""
    ) -> list[Json]:
        """List a collection, bypassing informer caches. `labels` is a selector such as `app=x`."""
        await self.wait_for_rate_limit()
        return [
            orjson.loads(memoryview(item))
            async for page in self.list_pages(resource, namespace, {"labelSelector": labels})
            for item in page.items or ()
        ]

    async def list_pages(
        self, resource: ApiResource, namespace: str | None, selectors: Mapping[str, str]
    ) -> AsyncIterator[ListPage]:
        query = {**selectors, "limit": str(_PAGE_SIZE)}
        while True:
            async with self._send_request(
                "GET", resource.build_path(namespace), query, self._timeout
            ) as response:
                page = msgspec.json.decode(await response.read(), type=ListPage)
            yield page
            if not page.metadata.continue_token:
                return
            query["continue"] = page.metadata.continue_token

    async def get_list_version(
        self, resource: ApiResource, namespace: str | None, selectors: Mapping[str, str]
    ) -> str:
        """Return the collection's current resource version."""
        query = {**selectors, "limit": "1"}
        async with self._send_request(
            "GET", resource.build_path(namespace), query, self._timeout
        ) as response:
            return msgspec.json.decode(await response.read(), type=ListPage).metadata.version

    async def watch(
        self,
        resource: ApiResource,
        namespace: str | None,
        selectors: Mapping[str, str],
        version: str,
        idle_timeout: float,
        on_open: Callable[[], None] = lambda: None,
    ) -> AsyncGenerator[tuple[str, Json]]:
        """Yield each event's type and object, until the server ends the watch.

        A healthy watch can be idle, so `timeoutSeconds` asks the server to end it well within
        `idle_timeout` seconds. A watch that is idle for longer is therefore dead.
        """
        query = {
            **selectors,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": version,
            "timeoutSeconds": str(max(1, int(idle_timeout * 2 / 3))),
        }
        async with self._send_request(
            "GET", resource.build_path(namespace), query, idle_timeout
        ) as response:
            on_open()
            incomplete_line = b""
            async for chunk in response.content.iter_chunked(1 << 18):
                *lines, incomplete_line = (incomplete_line + chunk).split(b"\n")
                for line in filter(None, lines):
                    event = orjson.loads(line)
                    if event["type"] == "ERROR":
                        raise parse_status_error(event["object"])
                    yield event["type"], event["object"]
            if incomplete_line:
                raise ApiError(0, "the watch ended in the middle of an event")

    @asynccontextmanager
    async def _send_request(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        read_timeout: float,
        body: object = None,
        headers: Mapping[str, str] | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        credentials = self._credentials

        async def send_once(auth: AuthState) -> aiohttp.ClientResponse:
            authorization = auth.authorization
            rest_client = _override_request(
                self._rest_client,
                ssl=auth.ssl_context,
                allow_redirects=False,
                data=None if body is None else orjson.dumps(body),
            )
            async with asyncio.timeout(read_timeout):
                response: aiohttp.ClientResponse = await rest_client.request(
                    method,
                    credentials.server + path,
                    query_params={name: value for name, value in query.items() if value},
                    headers={
                        "Accept": "application/json",
                        "Accept-Encoding": "identity",
                        "User-Agent": "inferlane",
                        **({"Authorization": authorization} if authorization else {}),
                        **(headers or {}),
                    },
                    _preload_content=False,
                    _request_timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=read_timeout),
                )
            return response

        try:
            response = await send_once(auth := await credentials.get_auth())
            if response.status == 401:  # The token may have rotated since it was read.
                response.release()
                await credentials.refresh(auth)
                response = await send_once(await credentials.get_auth())
            async with response:
                if response.status >= 300:
                    retry_after = response.headers.get("Retry-After", "")
                    raise parse_error_response(response.status, await response.read(), retry_after)
                yield response
        except KubeconfigError as error:
            raise ApiError(0, str(error)) from None
        except TimeoutError as error:
            raise ApiError(0, f"{credentials.server} timed out") from error
        except (aiohttp.ClientError, OSError) as error:
            raise ApiError(0, f"the connection to {credentials.server} failed: {error}") from error
        except (orjson.JSONDecodeError, msgspec.DecodeError) as error:
            raise ApiError(0, f"{credentials.server} sent a malformed response: {error}") from error
