"""The interface for engine-specific behavior."""

from collections.abc import Mapping
from itertools import chain
from typing import NamedTuple, Protocol

from router.protocol.apis import Api
from router.protocol.body import RequestBody
from router.protocol.identity import Priority
from router.protocol.models import ModelList

MetricPair = tuple[bytes, bytes]


class MetricNames(NamedTuple):
    """Names without the engine's prefix. Of several alternatives, the current one comes first."""

    running: tuple[bytes, ...]
    kv_usage: tuple[bytes, ...]
    hit_rate: tuple[bytes, ...]
    waiting: tuple[bytes, ...]
    """Gauges to add up."""
    in_transfer: tuple[bytes, ...]
    """More waiting requests, which wait for a KV transfer and not for capacity."""
    tokens: tuple[bytes, ...]
    """Counters to add up. They must grow with each step, not only when a request ends."""
    per_token: tuple[MetricPair, ...]
    prefix_hits: tuple[MetricPair, ...]

    def list_all(self) -> list[bytes]:
        gauges = self.running + self.kv_usage + self.hit_rate + self.waiting + self.in_transfer
        return [*gauges, *self.tokens, *chain(*self.per_token, *self.prefix_hits)]


class EnginePriority(NamedTuple):
    field: int | None = None
    """The value of the body's `priority`."""
    header: bytes = b""
    """A complete header line."""


class EngineProfile(Protocol):
    reserved_fields: frozenset[str]
    """Body fields that name a host, a transfer, a rank or an engine-side id. They are removed."""
    rejected_fields: frozenset[str]
    """Body fields that are rejected: they are unsafe, and removal would change the result."""
    rejected_options: Mapping[str, frozenset[str]]
    """Rejected keys inside the fields that contain free-form options."""
    reserved_headers: frozenset[bytes]
    abort_reasons: frozenset[str]
    """The values of `finish_reason` that mean an interrupted generation."""
    metric_names: MetricNames
    core_probe_path: str
    """Responds with 503 if the engine's scheduler is stuck, even while its HTTP server works."""
    core_probe_proves_health: bool
    """Whether 200 on that path always comes from the scheduler."""
    always_lists_models: bool
    running_usage_needs_final_usage: bool
    """Whether `continuous_usage_stats` is ignored without `include_usage`."""

    def accepts_cache_salt(self, path: str) -> bool:
        """Return False if the engine would reject the field on `path`."""

    def supports_adapters(self, path: str) -> bool: ...

    def format_model_name(
        self, model: str, model_list: ModelList | None, base_model: str | None, is_adapter: bool
    ) -> str:
        """Return the `model` that selects this model or adapter."""

    def is_missing_adapter(self, status: int, body: bytes) -> bool:
        """Return whether an error response other than 404 means that an adapter is not loaded."""

    def can_continue(self, api: Api, body: RequestBody) -> bool:
        """Return whether the engine continues a partial response to this request correctly."""

    def encode_priority(self, priority: Priority, requested: int | None) -> EnginePriority:
        """Encode the credential's class. The client's `requested` value may only lower it."""
