"""The scheduler's output. A result changes nothing until `Scheduler.commit` gets it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final

from router.engines.engine import Engine
from router.engines.load import InFlightLoad
from router.scheduling.request import SchedulingRequest


class Dispatch:
    """Send the request to `engine` now."""

    def __init__(
        self,
        request: SchedulingRequest,
        engine: Engine,
        load: InFlightLoad,
        decided_at: float,
        cached_block_count: int = 0,
        uncached_tokens: int = 0,
        prefill_seconds: float = 0.0,
        is_sticky: bool = False,
        stats: PickStats | None = None,
    ) -> None:
        self.request: Final = request
        self.engine: Final = engine
        self.load: Final = load
        """The engine's, with planned load included."""
        self.decided_at: Final = decided_at
        self.cached_block_count: Final = cached_block_count
        self.uncached_tokens: Final = uncached_tokens
        self.prefill_seconds: Final = prefill_seconds
        """Of `uncached_tokens`, on an engine of average speed."""
        self.is_sticky: Final = is_sticky
        self.stats: Final = stats
        """None for a provider, which has no alternative."""


class Defer:
    """Schedule the request again in `delay` seconds, when its engine is about to need it."""

    def __init__(self, planned: Dispatch, delay: float) -> None:
        self.planned: Final = planned
        self.delay: Final = delay


class Saturated:
    """No engine has capacity for the request."""


SATURATED: Final = Saturated()
type SchedulingResult = Dispatch | Defer | Saturated


class PickStats:
    """What a pool records of a pick, once it is committed."""

    def __init__(
        self,
        candidate_count: int,
        max_cached_block_count: int,
        regret: float,
        durations: list[tuple[str, str, float]],
    ) -> None:
        self.candidate_count: Final = candidate_count
        self.max_cached_block_count: Final = max_cached_block_count
        """Over the engines that were scored."""
        self.regret: Final = regret
        """The seconds that the pick would save if every engine had that many blocks cached."""
        self.durations: Final = durations
        """Each plugin's name and type, and its CPU seconds."""


@dataclass(slots=True)
class SchedulingTrace:
    """How a decision came about, for `inferlane explain`. The lists are parallel to `engines`."""

    engines: Sequence[Engine] = ()
    """Those that were scored."""
    chosen: Engine | None = None
    cached_tokens: Sequence[int] = ()
    terms: list[Sequence[float]] = field(default_factory=list)
    """Seconds under the cost rule, or negated weighted scores under plugins. The least sum wins."""
    term_names: Sequence[str] = ()
    is_in_seconds: bool = True
    excluded: dict[Engine, str] = field(default_factory=dict)
    """For each engine that was not scored, the reason, as a predicate."""

    def record_filter(self, engines: Sequence[Engine], reason: str) -> None:
        remaining = set(engines)
        self.excluded |= {engine: reason for engine in self.engines if engine not in remaining}
        self.engines = engines
