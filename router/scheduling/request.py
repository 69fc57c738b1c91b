"""The scheduler's input."""

from typing import Final

from router.engines.engine import Engine
from router.engines.prefix_index import BlockLayout


class SchedulingRequest:
    """The immutable facts about a request. It can be scheduled any number of times."""

    def __init__(
        self,
        created_at: float,
        model_label: str,
        upstream_model: str,
        is_declared_adapter: bool,
        runs_model: bool,
        prompt_tokens: int,
        is_streaming: bool,
        needs_prefill: bool,
        needs_decode: bool,
        layout: BlockLayout,
        block_hashes: list[int],
        text_size: int,
        tenant: str | None,
        session: int | None,
        session_engine: Engine | None,
    ) -> None:
        self.created_at: Final = created_at
        self.model_label: Final = model_label
        """The client's name for the model, for metrics."""
        self.upstream_model: Final = upstream_model
        self.is_declared_adapter: Final = is_declared_adapter
        """The route lists the model in `loraAdapters`."""
        self.runs_model: Final = runs_model
        self.prompt_tokens: Final = prompt_tokens
        self.is_streaming: Final = is_streaming
        """The router will see the first token."""
        self.needs_prefill: Final = needs_prefill
        """False on the decode engine of a pair, and on a path that runs no model."""
        self.needs_decode: Final = needs_decode
        """False on the prefill engine of a pair."""
        self.layout: Final = layout
        self.block_hashes: Final = block_hashes
        """Of the first `text_size` bytes of the prompt, as `layout` divides them."""
        self.text_size: Final = text_size
        self.tenant: Final = tenant
        """Set if other tenants use the backend too, so that its anomalies need corroboration."""
        self.session: Final = session
        self.session_engine: Final = session_engine
        """The engine of the session's previous request."""

    def get_affinity_key(self, cached_block_count: int) -> int | None:
        """Return the session, else the first block that no engine is known to have cached.

        After a system prompt that all engines have, that block distinguishes conversations.
        """
        if self.session is not None:
            return self.session
        hashes = self.block_hashes
        return hashes[min(cached_block_count, len(hashes) - 1)] if hashes else None


class Constraints:
    """What the caller requires of one scheduling decision."""

    def __init__(
        self,
        sticky_engine: Engine | None = None,
        max_in_flight: int | None = None,
        may_defer: bool = False,
    ) -> None:
        self.sticky_engine: Final = sticky_engine
        """It is picked if it passes the filters."""
        self.max_in_flight: Final = max_in_flight
        """The limit on this replica's requests on each engine."""
        self.may_defer: Final = may_defer
        """Late binding applies."""


UNCONSTRAINED: Final = Constraints()
