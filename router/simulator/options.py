"""Options of a simulated engine: the engine that it imitates, and its modelled hardware."""

import math
from dataclasses import dataclass
from typing import Literal

# "vllm-v0" is vLLM under the metric names that it had before 0.10.
Flavor = Literal["vllm", "vllm-v0", "sglang"]
Role = Literal["prefill", "decode"]
VllmConnector = Literal["nixl", "mooncake"]
FailureMode = Literal["dead-core", "wedge", "overload", "sleep", "sigterm"]


@dataclass(frozen=True, slots=True)
class Hardware:
    """The costs of inference, in modelled seconds. By default everything is instant."""

    prefill_tokens_per_second: float = math.inf
    # A decode step gives every running sequence one token. Its length is the sum of these three.
    step_seconds: float = 0.0
    step_seconds_per_sequence: float = 0.0
    step_seconds_per_context_token: float = 0.0
    # Batched, chunked prefill: a step also carries up to this many tokens of the waiting prompts,
    # so prefill and decode slow each other down. With 0 they run side by side.
    prefill_chunk_tokens: int = 0
    cache_tokens: int = 1_000_000
    block_tokens: int = 16
    max_sequences: int = 4096


# Roughly a mid-sized model on one data-centre GPU.
GPU = Hardware(prefill_tokens_per_second=8000, step_seconds=0.02, step_seconds_per_sequence=0.0005)


@dataclass(frozen=True, slots=True)
class EngineOptions:
    model: str = "demo"
    adapters: tuple[str, ...] = ()
    flavor: Flavor = "vllm"
    # Returned as `system_fingerprint`, so that a client can identify the engine.
    name: str = "simulator"
    api_key: str | None = None
    hardware: Hardware = Hardware()
    # Modelled seconds that pass in one real second.
    speed: float = 1.0
    data_parallel: int = 1
    prefix_caching: bool = True
    # The output length of a request with no token limit. Otherwise output runs to the limit.
    output_tokens: int = 16
    # Tokens in each streamed event after the first, as vLLM's --stream-interval.
    stream_interval: int = 1
    max_model_len: int = 10_000_000
    keep_alive_seconds: float = 5.0
    # With a role, the engine is one half of a prefill/decode pair.
    role: Role | None = None
    connector: VllmConnector = "nixl"
    bootstrap_port: int = 8998
    # The first rank publishes KV cache events here, and each further rank on the next port.
    kv_events_port: int | None = None
