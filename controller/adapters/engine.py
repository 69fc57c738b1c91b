"""The client for one engine's adapter API: list, load and unload.

Each engine is polled by one task of its own, regardless of the number of its adapters.
"""

import asyncio
import random
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NoReturn

import aiohttp
import msgspec
from yarl import URL

from controller.timing import Backoff
from datastore.engine_access import TLS_ERROR_HINT, EngineKey
from datastore.meta import Key
from datastore.server import Endpoint

_MAX_RESPONSE_BYTES = 4 << 20
_MAX_ERROR_LENGTH = 400
_POLL_FAILURE_THRESHOLD = 2


@dataclass(frozen=True, slots=True)
class AdapterEngineOptions:
    """Options for the controller's requests to engines. Durations are in seconds."""

    key: EngineKey = field(default_factory=EngineKey)
    tls: Callable[[str], ssl.SSLContext] | None = None
    """Returns the TLS context for a host. If None, the system's CAs verify certificates."""
    poll_interval: float = 2.0
    poll_timeout: float = 5.0
    call_timeout: float = 600.0
    """A load may download, and SGLang's unload waits for the adapter's running requests."""
    propagation_delay: float = 2.0
    """The time for routers to observe a change. They poll an engine every second."""
    backoff: Backoff = Backoff(base=1, limit=120)  # noqa: RUF009
    """The backoff between calls for one adapter to one engine."""
    deletion_timeout: float = 60.0
    """How long a deletion waits for pods that fail to unload."""


class EngineCallError(Exception):
    """A failed request to an engine. In a status, the message follows the pod's name."""


class ListedModel(msgspec.Struct, frozen=True):
    id: str
    root: str | None = None
    parent: str | None = None
    """Set only for an adapter."""


class _ModelListResponse(msgspec.Struct):
    data: list[ListedModel]


class _ErrorDetail(msgspec.Struct):
    message: str


class _ErrorResponse(msgspec.Struct):
    error_message: str | None = None  # SGLang
    error: _ErrorDetail | str | None = None  # vLLM
    message: str | None = None  # vLLM before 0.10


def get_trial_name(adapter_name: str) -> str:
    return f"{adapter_name}-inferlane-trial"


class AdapterEngineClient:
    def __init__(
        self,
        endpoint: Endpoint,
        sglang: bool,
        options: AdapterEngineOptions,
        enqueue_key: Callable[[Key], None],
    ) -> None:
        self.endpoint = endpoint
        self.sglang = sglang
        self.subscribers: dict[Key, str] = {}
        """The adapter name of each ModelAdapter to enqueue on a change."""
        self.models: Mapping[str, ListedModel] | None = None
        """None before the first response, and while `problem` is set."""
        self.problem = ""
        self._options = options
        self._enqueue_key = enqueue_key
        self._failed_polls = 0
        self._poll_lock = asyncio.Lock()  # Keeps a slow response from replacing a later one.

    async def run_poll_loop(self) -> NoReturn:
        while True:
            await self.poll()
            await asyncio.sleep(self._options.poll_interval * random.uniform(0.8, 1.0))

    async def poll(self) -> None:
        async with self._poll_lock:
            previous, previous_health = self.models or {}, (self.models is None, self.problem)
            try:
                self.models, self.problem, self._failed_polls = await self._list_models(), "", 0
            except EngineCallError as error:
                self._failed_polls += 1
                if self.models is None or self._failed_polls >= _POLL_FAILURE_THRESHOLD:
                    self.models, self.problem = None, str(error)
            models = self.models or {}
            health_changed = previous_health != (self.models is None, self.problem)
            for key, name in self.subscribers.items():
                names = name, get_trial_name(name)
                if health_changed or any(
                    previous.get(model_id) != models.get(model_id) for model_id in names
                ):
                    self._enqueue_key(key)

    async def load(self, name: str, source: str) -> None:
        try:
            await self._call_adapter_api("load", lora_name=name, lora_path=source)
        except EngineCallError as error:
            # After some failures, SGLang rejects the name until it has been unloaded. Only the
            # message identifies that error.
            if "incomplete unload" not in str(error):
                raise
            await self.unload(name)
            await self._call_adapter_api("load", lora_name=name, lora_path=source)

    async def run_trial(self, name: str, source: str) -> None:
        """Load and unload `source` under the trial name.

        `name` keeps serving during the download, and if `source` is invalid.
        """
        trial = get_trial_name(name)
        await self.poll()
        if trial in (self.models or {}):  # Left by a previous leader's trial.
            await self.unload(trial)
        await self.load(trial, source)
        await self.unload(trial)

    async def unload(self, name: str) -> None:
        """Unload `name`. No request is aborted: SGLang waits for it, and vLLM reloads weights."""
        await self._call_adapter_api("unload", lora_name=name)

    async def _list_models(self) -> dict[str, ListedModel]:
        content = await self._send_request("GET", "/v1/models", None, self._options.poll_timeout)
        try:
            models = msgspec.json.decode(content, type=_ModelListResponse).data
            return {model.id: model for model in models}
        except ValueError, RecursionError:
            raise EngineCallError("returned an invalid model list for /v1/models") from None

    async def _call_adapter_api(self, verb: str, **body: str) -> None:
        path = f"{'' if self.sglang else '/v1'}/{verb}_lora_adapter"
        await self._send_request("POST", path, body, self._options.call_timeout)

    async def _send_request(self, method: str, path: str, body: object, timeout: float) -> bytes:
        endpoint, tls = self.endpoint, self._options.tls
        key = self._options.key.get_secret(endpoint.pod.namespace)
        scheme, content = "https" if endpoint.tls else "http", bytearray()
        try:
            # One connection per request: engines close idle ones, and a POST is not retried.
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout)) as session,
                session.request(
                    method,
                    URL.build(scheme=scheme, host=endpoint.host, port=endpoint.port, path=path),
                    json=body,
                    headers={"Authorization": f"Bearer {key}"} if key else {},
                    ssl=tls(endpoint.host) if tls else True,
                    allow_redirects=False,
                ) as response,
            ):
                async for chunk in response.content.iter_any():
                    content += chunk
                    if len(content) > _MAX_RESPONSE_BYTES:
                        raise EngineCallError(f"returned more than 4 MiB for {path}")
        except TimeoutError:
            raise EngineCallError(f"did not respond to {path} within {timeout:g}s") from None
        except aiohttp.ClientConnectorCertificateError as error:
            cause = f"failed the TLS handshake: {error.certificate_error}"
            raise EngineCallError(f"{cause}; {TLS_ERROR_HINT}") from None
        except aiohttp.ClientSSLError as error:
            raise EngineCallError(f"failed the TLS handshake: {error.__cause__}") from None
        except aiohttp.ClientConnectorError:
            raise EngineCallError(f"accepts no connection on port {endpoint.port}") from None
        except aiohttp.ClientError, OSError:
            raise EngineCallError(f"sent no valid response to {path}") from None
        if response.status != 200:
            cause = self._describe_error(response.status, method, bytes(content))
            raise EngineCallError(f"responded to {path} with {response.status}: {cause}")
        return bytes(content)

    def _describe_error(self, status: int, method: str, content: bytes) -> str:
        if status in (401, 403):
            hint = self._options.key.get_auth_error_hint(self.endpoint.pod.namespace)
            return f"on the controller, {hint}"
        message = _parse_error_message(content)
        if status == 404 and method == "POST" and not message:
            flags = "--enable-lora" + " and VLLM_ALLOW_RUNTIME_LORA_UPDATING=True" * (
                not self.sglang
            )
            return f"check the ModelServer's inferenceEngine, and start the engine with {flags}"
        message = message or content.decode(errors="replace")
        if key := self._options.key.secret:
            message = message.replace(key, "[redacted]")
        return " ".join(message.split())[:_MAX_ERROR_LENGTH]


def _parse_error_message(content: bytes) -> str | None:
    try:
        response = msgspec.json.decode(content, type=_ErrorResponse)
    except ValueError, RecursionError:
        return None
    error = response.error.message if isinstance(response.error, _ErrorDetail) else response.error
    return response.error_message or error or response.message
