"""The engine's side of each prefill/decode protocol.

A connector validates a request up front, and returns the steps to run before and after generation.
It rejects invalid parameters, where vLLM would log them and recompute the prompt.
"""

import json
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import override

from xxhash import xxh3_64_hexdigest
from yarl import URL

from router.simulator.options import EngineOptions
from router.simulator.request import EngineHttpError, Generation, JsonFields
from router.simulator.response_builder import Json
from router.simulator.side_channel import SideChannel, claim_transfer

_PARAMS_FIELD = "kv_transfer_params"


@dataclass(frozen=True, slots=True)
class SimulatedTransfer:
    # Fetches the prompt's KV cache, before the generation.
    receive: Callable[[], Awaitable[None]] | None = None
    # Publishes the KV cache after the prefill, and returns fields to add to the response.
    publish: Callable[[], Awaitable[Json]] | None = None


class SimulatedConnector:
    """Transfers nothing. To a router, an engine with a shared KV store looks the same."""

    def __init__(self, options: EngineOptions) -> None:
        self.options = options
        port = 0 if isinstance(self, SimulatedNixlConnector) else options.bootstrap_port
        self.channel = SideChannel(options.data_parallel, port)

    def plan_transfer(
        self, fields: JsonFields, generation: Generation, rank: int
    ) -> SimulatedTransfer:
        return SimulatedTransfer()


class _VllmConnector(SimulatedConnector):
    @override
    def plan_transfer(
        self, fields: JsonFields, generation: Generation, rank: int
    ) -> SimulatedTransfer:
        params = fields.get_object(_PARAMS_FIELD)
        prefill, decode = params.get_flag("do_remote_decode"), params.get_flag("do_remote_prefill")
        if not prefill and not decode:
            return SimulatedTransfer()
        if (prefill and decode) or self.options.role != ("prefill" if prefill else "decode"):
            raise EngineHttpError(
                400, f"These {_PARAMS_FIELD} are not for a {self.options.role} pod.", _PARAMS_FIELD
            )
        prompts = fields.data.get("prompt")
        is_batch = isinstance(prompts, list) and prompts[1:] and not isinstance(prompts[0], int)
        if is_batch or _get_sample_count(fields) > 1:
            raise EngineHttpError(
                400, f"Several sequences cannot share one set of {_PARAMS_FIELD}.", _PARAMS_FIELD
            )
        if decode:
            return self._plan_decode(params, generation)
        if generation.stream or generation.output_tokens != 1:
            raise EngineHttpError(400, "A remote decode needs an unstreamed prefill of one token.")
        return self._plan_prefill(params, generation, self.channel.engine_ids[rank])

    def _plan_prefill(
        self, params: JsonFields, generation: Generation, engine_id: str
    ) -> SimulatedTransfer:
        raise NotImplementedError

    def _plan_decode(self, params: JsonFields, generation: Generation) -> SimulatedTransfer:
        raise NotImplementedError


class SimulatedNixlConnector(_VllmConnector):
    """The prefill response locates its KV blocks. vllm-ascend's Mooncake works the same way."""

    @override
    def _plan_prefill(
        self, params: JsonFields, generation: Generation, engine_id: str
    ) -> SimulatedTransfer:
        async def publish() -> Json:
            request_id = secrets.token_hex(8)
            blocks = generation.prompt_tokens // self.options.hardware.block_tokens + 1
            transfer_params = {
                "do_remote_prefill": True,
                "do_remote_decode": False,
                "remote_block_ids": [list(range(blocks))],
                "remote_engine_id": engine_id,
                "remote_request_id": request_id,
                "remote_host": self.channel.host,
                "remote_port": self.channel.port,
                "tp_size": 1,
            }
            self.channel.register_transfer(
                request_id, _compute_checksum(generation, transfer_params)
            )
            return {_PARAMS_FIELD: transfer_params}

        return SimulatedTransfer(publish=publish)

    @override
    def _plan_decode(self, params: JsonFields, generation: Generation) -> SimulatedTransfer:
        host, port = (
            params.get_required("remote_host", str),
            params.get_required("remote_port", int),
        )
        address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        key = params.get_required("remote_request_id", str)
        return SimulatedTransfer(
            partial(claim_transfer, address, key, _compute_checksum(generation, params.data), False)
        )


class SimulatedMooncakeConnector(_VllmConnector):
    """vLLM's Mooncake connector returns no parameters, so the router must supply both sides'."""

    @override
    def _plan_prefill(
        self, params: JsonFields, generation: Generation, engine_id: str
    ) -> SimulatedTransfer:
        key = params.get_required("transfer_id", str)

        async def publish() -> Json:
            self.channel.register_transfer(key, _compute_checksum(generation, engine_id))
            return {_PARAMS_FIELD: None}

        return SimulatedTransfer(publish=publish)

    @override
    def _plan_decode(self, params: JsonFields, generation: Generation) -> SimulatedTransfer:
        key = params.get_required("transfer_id", str)
        checksum = _compute_checksum(generation, params.get_required("remote_engine_id", str))
        address = params.get_required("remote_bootstrap_addr", str)
        return SimulatedTransfer(partial(claim_transfer, address, key, checksum, True))


class SimulatedSglangConnector(SimulatedConnector):
    """Pairs the engines by `bootstrap_room`. Neither responds until the other has connected."""

    @override
    def plan_transfer(
        self, fields: JsonFields, generation: Generation, rank: int
    ) -> SimulatedTransfer:
        room = fields.get_optional("bootstrap_room", int)
        if room is None or not 0 <= room < 2**63:
            raise EngineHttpError(400, "A disaggregated request needs a bootstrap room id.")
        if _get_sample_count(fields) > 1:
            raise EngineHttpError(
                400, "Parallel sampling (n > 1) is not supported under disaggregation."
            )
        checksum = _compute_checksum(generation)
        if self.options.role == "decode":
            # SGLang joins these with a colon, so an IPv6 host must come in brackets.
            host = fields.get_required("bootstrap_host", str)
            port = fields.get_optional("bootstrap_port", int) or self.options.bootstrap_port
            try:
                address = str(URL(f"http://{host}:{port}"))
            except ValueError:
                raise EngineHttpError(400, f"Invalid bootstrap address {host!r}.") from None
            return SimulatedTransfer(partial(claim_transfer, address, str(room), checksum, True))

        async def publish() -> Json:
            await self.channel.register_and_wait(str(room), checksum)
            return {}

        return SimulatedTransfer(publish=publish)


def create_connector(options: EngineOptions) -> SimulatedConnector:
    if options.role is None:
        return SimulatedConnector(options)
    if options.flavor == "sglang":
        return SimulatedSglangConnector(options)
    is_nixl = options.connector == "nixl"
    return SimulatedNixlConnector(options) if is_nixl else SimulatedMooncakeConnector(options)


def _get_sample_count(fields: JsonFields) -> int:
    return fields.get_optional("n", int) or 1


def _compute_checksum(generation: Generation, shared_params: object = None) -> str:
    """Hash the prompt, adapter, cache salt and `shared_params`, which both engines must share."""
    context = json.dumps([generation.adapter, generation.cache_salt, shared_params], sort_keys=True)
    return xxh3_64_hexdigest(context.encode() + generation.prompt)
