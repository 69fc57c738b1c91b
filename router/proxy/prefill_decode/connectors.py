"""For each KV connector, the fields that let the decode engine find the prefill's cache."""

import logging
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import override
from weakref import WeakSet

import msgspec
import orjson

from datastore.endpoints import EngineAddress
from router.engines.engine import Engine
from router.net.client.response import UpstreamError
from router.protocol.causes import Cause, Reason

logger = logging.getLogger(__name__)

KV_TRANSFER_PARAMS = "kv_transfer_params"
Fields = Mapping[str, object]
REMOTE_DECODE = {"do_remote_decode": True, "do_remote_prefill": False}


@dataclass(frozen=True, slots=True)
class KvTransfer:
    """One transfer from a prefill engine, which must finish before the decode request is sent."""

    build_decode_fields: Callable[[bytes], Fields]
    """Takes the prefill's response body. Raises `UpstreamError` if that is unusable."""
    prefill_fields: Fields = field(default_factory=dict)
    prefill_headers: bytes = b""


class KvConnector:
    """Used as is for `http` and `lmcache`, whose engines find the cache by the prompt alone."""

    async def prepare_transfer(self, prefill: Engine) -> KvTransfer:
        return KvTransfer(lambda response: {})


class NixlConnector(KvConnector):
    """The prefill response locates the cache, and the decode engine gets that verbatim."""

    def __init__(self) -> None:
        self._warned: WeakSet[Engine] = WeakSet()

    @override
    async def prepare_transfer(self, prefill: Engine) -> KvTransfer:
        def build_decode_fields(response: bytes) -> Fields:
            params = parse_transfer_params(response)
            if params is None and prefill not in self._warned:
                self._warned.add(prefill)
                logger.warning(
                    "pod %s sent a prefill response without %s, so the decode pod computes "
                    "the prompt again; if this always happens, check its --kv-transfer-config",
                    prefill.name,
                    KV_TRANSFER_PARAMS,
                )
            return {KV_TRANSFER_PARAMS: params}

        return KvTransfer(build_decode_fields, {KV_TRANSFER_PARAMS: REMOTE_DECODE})


def build_bootstrap_fields(prefill: Engine) -> Fields:
    """Return the fields that pair two SGLang engines, which get the request concurrently.

    Without a port, the decode engine takes its own --disaggregation-bootstrap-port.
    """
    host = str(EngineAddress(prefill.endpoint.host, None, None))
    return {"bootstrap_host": host, "bootstrap_room": secrets.randbits(63)}


class _PrefillResponse(msgspec.Struct):
    kv_transfer_params: msgspec.Raw = msgspec.Raw(b"null")


def parse_transfer_params(response: bytes) -> orjson.Fragment | None:
    try:
        params = bytes(msgspec.json.decode(response, type=_PrefillResponse).kv_transfer_params)
    except ValueError, RecursionError:
        raise UpstreamError(Cause(Reason.INVALID_PREFILL_RESPONSE)) from None
    return None if params == b"null" else orjson.Fragment(params)
