"""Calibrates the prefix index's estimate of an engine's cache capacity from reported usage.

The index counts prompt bytes. The engine counts tokens, and its cache also holds outputs and other
clients' prompts.
"""

from typing import Final

from router.protocol.prompt import BYTES_PER_TOKEN
from router.protocol.usage import Usage

_PRIOR_TOKENS: Final = 4096.0
_DECAY: Final = 0.98
# A smaller difference may come from block sizes, or from a chat template.
_MIN_SIGNIFICANT_TOKENS: Final = 1024
# The factor converges where about one predicted hit in six is false. Evicting a cached prompt from
# the index costs more than keeping an uncached one.
_FALSE_HIT_FACTOR: Final = 0.9
_TRUE_HIT_FACTOR: Final = 1.02
_UNPREDICTED_HIT_FACTOR: Final = 1.1
_MIN_CAPACITY_FACTOR: Final = 1 / 16
_MAX_CAPACITY_FACTOR: Final = 4.0
_MULTI_TOKEN_RATIO: Final = 1.1
"""More tokens per event than this show that an engine sends several at a time."""


class CacheCalibration:
    def __init__(self) -> None:
        self._bytes, self._tokens = _PRIOR_TOKENS * BYTES_PER_TOKEN, _PRIOR_TOKENS
        self.capacity_factor = 1.0
        """The fraction of the engine's reported capacity that holds this router's prompts."""
        self.batches_tokens = False
        """The engine's last metered stream had several tokens in an event."""
        self._last_false_hit_tenant: str | None = None
        self._reporting_apis: set[str] = set()

    @property
    def bytes_per_token(self) -> float:
        return min(max(self._bytes / self._tokens, 1.0), 16.0)

    def record_token_count(self, size: int, tokens: int) -> None:
        """Record that a prompt of `size` bytes in the index had `tokens` tokens."""
        decay = _DECAY ** min(tokens / _PRIOR_TOKENS, 1.0)  # Tiny prompts must not erase the sums.
        self._bytes = self._bytes * decay + size
        self._tokens = self._tokens * decay + tokens

    def record_stream(self, event_count: int, token_count: int) -> None:
        """Record that a stream sent `token_count` output tokens in `event_count` text events."""
        self.batches_tokens = token_count > _MULTI_TOKEN_RATIO * event_count + 1

    def reports_hits(self, api: str, usage: Usage) -> bool:
        """Return whether `api` reports cached tokens. Engines need a flag for it."""
        if usage.cached_tokens:
            self._reporting_apis.add(api)
        return api in self._reporting_apis

    def record_cache_hit(
        self, predicted: int, reported: int, fill_ratio: float, tenant: str | None
    ) -> None:
        """Compare the `predicted` and `reported` cached tokens, at the index's `fill_ratio`.

        A request can force its own miss, so a miss of `tenant` lowers the factor only after a miss
        of another tenant.
        """
        if predicted - reported > _MIN_SIGNIFICANT_TOKENS and 2 * reported < predicted:
            if tenant is None or self._last_false_hit_tenant not in (None, tenant):
                self.capacity_factor = max(
                    self.capacity_factor * _FALSE_HIT_FACTOR, _MIN_CAPACITY_FACTOR
                )
            self._last_false_hit_tenant = tenant
        elif fill_ratio < 0.9:
            return  # The index evicts nothing yet, so a larger one would not help.
        elif reported - predicted > _MIN_SIGNIFICANT_TOKENS and 2 * predicted < reported:
            self.capacity_factor = min(
                self.capacity_factor * _UNPREDICTED_HIT_FACTOR, _MAX_CAPACITY_FACTOR
            )
        elif predicted > _MIN_SIGNIFICANT_TOKENS and self.capacity_factor < 1.0:
            self.capacity_factor *= _TRUE_HIT_FACTOR
