"""The requests that the router's replicas have dispatched to one engine and not yet released.

Load is counted at dispatch, so a burst between two polls spreads over the engines.
"""

from router.engines.long_prefills import LongPrefills


class InFlightLoad:
    """`Reservation` writes this replica's part, and `PeerReplicas` the other replicas'."""

    def __init__(self, long_prefills: LongPrefills) -> None:
        self.request_count = 0
        """Of all replicas that share their load."""
        self.peer_request_count = 0
        """The other replicas' part of `request_count`."""
        self.prompt_tokens = 0
        self.pending_prefill_tokens = 0
        """The uncached prompt tokens of the requests that have no first token yet."""
        self.prefill_started_at = 0.0
        """When the engine started on `pending_prefill_tokens`."""
        self.prefill_elapsed_seconds = 0.0
        """Time spent on them before `prefill_started_at`, if later prompts overtook them."""
        self.last_prefilled_dispatch_time = 0.0
        """The dispatch time of the newest prompt that the engine has prefilled."""
        self.starting_stream_count = 0
        """This replica's streams that have no first token yet."""
        self.total_dispatch_count = 0
        """This replica's requests, released ones included."""
        self.collision_probability = 0.0
        """If another replica has priority on the engine, the probability that it is picking now."""
        self.long_prefills = long_prefills

    @property
    def local_request_count(self) -> int:
        return self.request_count - self.peer_request_count

    def add(self, request_count: int, pending_tokens: int, prompt_tokens: int, now: float) -> None:
        """Add the amounts, which may be negative."""
        is_restarted = pending_tokens < 0 or not self.pending_prefill_tokens
        if is_restarted and now > self.prefill_started_at:
            self.prefill_started_at, self.prefill_elapsed_seconds = now, 0.0
        self.request_count += request_count
        self.pending_prefill_tokens += pending_tokens
        self.prompt_tokens += prompt_tokens

    def finish_prefill(self, tokens: int, dispatched_at: float, now: float) -> None:
        """Remove a prompt's pending `tokens`. Time before `dispatched_at` went to the others."""
        elapsed = max(dispatched_at - self.prefill_started_at + self.prefill_elapsed_seconds, 0.0)
        self.add(0, -tokens, 0, now)
        self.prefill_elapsed_seconds = elapsed if self.pending_prefill_tokens else 0.0
        self.last_prefilled_dispatch_time = max(self.last_prefilled_dispatch_time, dispatched_at)

    def copy(self) -> InFlightLoad:
        """Return a copy of the fields that scheduling reads."""
        load = InFlightLoad(self.long_prefills)
        load.request_count, load.peer_request_count = self.request_count, self.peer_request_count
        load.prompt_tokens = self.prompt_tokens
        load.pending_prefill_tokens = self.pending_prefill_tokens
        load.prefill_started_at = self.prefill_started_at
        load.prefill_elapsed_seconds = self.prefill_elapsed_seconds
        load.starting_stream_count = self.starting_stream_count
        load.collision_probability = self.collision_probability
        return load
