"""Two different connectors are named Mooncake, and a ModelServer cannot specify which it runs.

vllm-ascend's, like vLLM's first, describes its cache in the prefill response, as NIXL does. vLLM's
current one returns nothing: the router assigns the transfer id, and gets the engine id from a
bootstrap server in the prefill pod. The prefill request works for both, and the response shows
which one runs.
"""

import random
import secrets
from contextlib import closing
from typing import NamedTuple, override
from weakref import WeakKeyDictionary, WeakSet

import msgspec

from datastore.endpoints import EngineAddress
from router.clock import Clock
from router.engines.engine import Engine
from router.net.client.host_pool import HostConnectionPool
from router.net.client.response import UpstreamError
from router.protocol.causes import Cause, Reason
from router.proxy.prefill_decode.connectors import (
    KV_TRANSFER_PARAMS,
    REMOTE_DECODE,
    Fields,
    KvConnector,
    KvTransfer,
    parse_transfer_params,
)

_BOOTSTRAP_PORT = 8998
_QUERY_TIMEOUT = 2.0
# An engine that restarts gets new ids, and outside a cluster the router is not notified of that.
_RANK_CACHE_TTL = 2.0
_RANK_HEADER = "X-data-parallel-rank"


class _BootstrapRank(msgspec.Struct):
    engine_id: str


class _CachedRanks(NamedTuple):
    ranks: dict[int, _BootstrapRank]
    fetched_at: float


class MooncakeConnector(KvConnector):
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._self_describing: WeakSet[Engine] = WeakSet()
        self._cached_ranks: WeakKeyDictionary[Engine, _CachedRanks] = WeakKeyDictionary()

    @override
    async def prepare_transfer(self, prefill: Engine) -> KvTransfer:
        transfer_id = f"xfer-{secrets.token_hex(16)}"
        ranks, error_detail = {}, "empty list"
        try:
            ranks = await self._get_ranks(prefill)
        except UpstreamError as error:
            error_detail = str(error)

        # The decode engine needs the data-parallel rank that has the cache, so the router picks it.
        engine_id, headers = None, b""
        if ranks:
            rank = random.choice(list(ranks))
            engine_id, headers = ranks[rank].engine_id, f"{_RANK_HEADER}: {rank}\r\n".encode()

        def build_decode_fields(response: bytes) -> Fields:
            if (params := parse_transfer_params(response)) is not None:
                self._self_describing.add(prefill)
                return {KV_TRANSFER_PARAMS: params}
            self._self_describing.discard(prefill)
            if engine_id is None:
                detail = f"no rank from the Mooncake bootstrap server on port {_BOOTSTRAP_PORT}"
                raise UpstreamError(Cause(Reason.NO_TRANSFER_PARAMS, f"{detail}: {error_detail}"))
            bootstrap = EngineAddress(prefill.endpoint.host, _BOOTSTRAP_PORT, None)
            decode_params = {
                "do_remote_decode": False,
                "do_remote_prefill": True,
                "transfer_id": transfer_id,
                "remote_engine_id": engine_id,
                "remote_bootstrap_addr": f"http://{bootstrap}",
            }
            return {KV_TRANSFER_PARAMS: decode_params}

        # Both connectors keep the cache only if the prefill ends at its limit, not at a stop token.
        fields = {
            KV_TRANSFER_PARAMS: {**REMOTE_DECODE, "transfer_id": transfer_id},
            "min_tokens": 1,
        }
        return KvTransfer(build_decode_fields, fields, headers)

    async def _get_ranks(self, prefill: Engine) -> dict[int, _BootstrapRank]:
        if prefill in self._self_describing:
            return {}
        cached = self._cached_ranks.get(prefill)
        if cached is None or self._clock() > cached.fetched_at + _RANK_CACHE_TTL:
            cached = self._cached_ranks[prefill] = _CachedRanks(
                await _fetch_ranks(prefill), self._clock()
            )
        return cached.ranks


async def _fetch_ranks(prefill: Engine) -> dict[int, _BootstrapRank]:
    endpoint = prefill.endpoint
    with closing(
        HostConnectionPool(endpoint.host, _BOOTSTRAP_PORT, remote_only=endpoint.remote_only)
    ) as bootstrap:
        status, body = await bootstrap.fetch("/query", timeout=_QUERY_TIMEOUT, max_size=1 << 20)
    try:
        return msgspec.json.decode(body, type=dict[int, _BootstrapRank])
    except ValueError, RecursionError:
        raise UpstreamError(Cause(Reason.NO_BOOTSTRAP_RANKS, status)) from None
