"""The load that deferred requests would add, so that those behind them see their real wait."""

from typing import Final

from router.engines.engine import Engine
from router.engines.load import InFlightLoad
from router.scheduling.result import Defer, Dispatch


class PlannedLoad:
    """It lasts for one pass over a queue, and never writes to an engine."""

    def __init__(self, pick_offset: int = 0) -> None:
        self.loads: dict[Engine, InFlightLoad] = {}
        """For each engine with a deferred request, a copy of its load with those added."""
        self.pick_offset = pick_offset
        """Counts deferred picks, so that each gets another sample of a large pool."""

    def get_load(self, engine: Engine) -> InFlightLoad:
        return self.loads.get(engine, engine.load)

    def add_deferred(self, decision: Defer) -> None:
        planned = decision.planned
        if planned.engine not in self.loads:
            self.loads[planned.engine] = planned.engine.load.copy()
        self._add(planned)
        self.pick_offset += 1

    def add_committed(self, decision: Dispatch) -> None:
        """Keep the copy of the engine's load, if there is one, in step with the engine."""
        if decision.engine in self.loads:
            request = decision.request
            self._add(decision).starting_stream_count += (
                request.is_streaming and request.needs_prefill
            )

    def _add(self, decision: Dispatch) -> InFlightLoad:
        load = self.loads[decision.engine]
        load.add(1, decision.uncached_tokens, decision.request.prompt_tokens, decision.decided_at)
        return load


NO_PLANNED_LOAD: Final = PlannedLoad()
"""Nothing may be added to it."""
