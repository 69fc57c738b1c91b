"""The engines that a request may go to, and how a large set is narrowed in constant time.

The least loaded of seven engines is nearly as good as the least loaded of a thousand. Sampling
would miss the engine that has the prompt cached, so a table of hints records where blocks went.

Candidate sets are rebuilt after any change to a server, so that runs no Python for each engine.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Final

from router.engines.backend import ServerBackend
from router.engines.engine import Engine
from router.engines.prefix_index import MAX_FULL_SCAN_ENGINES, BlockHints
from router.scheduling.planned_load import PlannedLoad
from router.scheduling.request import SchedulingRequest
from router.scheduling.ring import PoolRings

_HASHED_ENGINE_COUNT: Final = 2
_SAMPLE_SIZE: Final = 5
_GOLDEN_RATIO_FRACTION: Final = 0.6180339887


class CandidateSet:
    """An immutable set of engines, which caches what all its picks have in common."""

    def __init__(
        self,
        engines: Sequence[Engine],
        backend: ServerBackend,
        rings: PoolRings,
        adapter: str | None = None,
    ) -> None:
        self.engines = engines
        self.adapter = adapter
        """Set if it was narrowed for one adapter."""
        self._backend = backend
        self._rings = rings
        self._sampler: _Sampler | None = None
        self._by_model: dict[tuple[str, bool], CandidateSet | None] = {}

    def filter_by_model(self, model: str, is_declared_adapter: bool) -> CandidateSet:
        """Exclude the engines that are known to lack `model`, unless all do.

        For an adapter, prefer those that list it, then those with no listing. An engine can load an
        adapter on demand, and if it cannot, its own 404 is the best error.
        """
        key = model, is_declared_adapter
        if key not in self._by_model:
            self._by_model[key] = self._build_subset(model, is_declared_adapter)
        return self._by_model[key] or self

    def build_shortlist(
        self, request: SchedulingRequest, hints: BlockHints | None, pick_index: int
    ) -> tuple[Sequence[Engine], Sequence[Engine]]:
        """Return the engines to score, and those of them that the request hashes to."""
        if len(self.engines) <= MAX_FULL_SCAN_ENGINES or hints is None:
            return self.engines, ()
        self._sampler = self._sampler or _Sampler(self.engines, self._rings, hints)
        return self._sampler.build_shortlist(request, pick_index)

    def filter_by_capacity(
        self, shortlist: Sequence[Engine], limit: int | None, planned: PlannedLoad, now: float
    ) -> list[Engine]:
        """Return engines below `limit`. Prefer those whose health allows more, then `shortlist`."""
        for checks_health in (True, False):
            for engines in (shortlist, self.engines):
                available = []
                for engine in engines:
                    in_flight = planned.get_load(engine).local_request_count
                    if not (limit and in_flight >= limit) and (
                        not checks_health or engine.health.accepts_request(in_flight, now)
                    ):
                        available.append(engine)
                        if len(available) == MAX_FULL_SCAN_ENGINES:
                            break
                if available:
                    return available
        return []

    def _build_subset(self, model: str, is_declared_adapter: bool) -> CandidateSet | None:
        model_index, missing = (
            self._backend.model_index,
            self._backend.get_engines_missing_model(model),
        )
        with_adapter = model_index.by_adapter[model]
        if not (is_declared_adapter or with_adapter or missing):
            return None
        all_engines = set(self.engines)
        kept = (all_engines.difference(missing) or all_engines) if missing else all_engines
        adapter = model if is_declared_adapter or not kept.isdisjoint(with_adapter) else None
        if adapter is not None:
            with_model = kept.intersection(model_index.by_model[model])
            kept = with_model or kept & model_index.unlisted_engines or kept
        engines = self.engines
        if len(kept) < len(engines):
            engines = tuple(filter(kept.__contains__, engines))
        return CandidateSet(engines, self._backend, self._rings, adapter)


class _Sampler:
    def __init__(self, engines: Sequence[Engine], rings: PoolRings, hints: BlockHints) -> None:
        self._hints = hints
        ring = rings.get_ring(engines)
        self._by_number, self._seeds = ring.by_number, ring.seeds
        self._ring = ring.engines + ring.engines[:_HASHED_ENGINE_COUNT]
        self._sample_order = ring.sample_order + ring.sample_order[:_SAMPLE_SIZE]

    def build_shortlist(
        self, request: SchedulingRequest, pick_index: int
    ) -> tuple[Sequence[Engine], Sequence[Engine]]:
        """Combine the hashed engines, the cache holders, the session's engine and a sample.

        Samples follow a low-discrepancy sequence, so even periodic traffic reaches every engine.
        """
        cached_count, holders = self._find_longest_prefix(request.block_hashes)
        key, session_engine = request.get_affinity_key(cached_count), request.session_engine
        offset = int(pick_index * _GOLDEN_RATIO_FRACTION % 1.0 * len(self._seeds))
        start = offset if key is None else bisect_left(self._seeds, key)
        hashed = self._ring[start : start + _HASHED_ENGINE_COUNT]
        engines = hashed + holders
        if session_engine and self._by_number.get(session_engine.number) is session_engine:
            engines.append(session_engine)
        engines += self._sample_order[offset : offset + _SAMPLE_SIZE]
        return list(dict.fromkeys(engines)), hashed

    def _find_longest_prefix(self, hashes: list[int]) -> tuple[int, list[Engine]]:
        """Return the most blocks that a hinted engine has cached, and their likely holders.

        The hints of the last block may have been overwritten, so the engine found is included.
        """
        get_engine, get_hints = self._by_number.get, self._hints.get_engine_numbers
        low, high, holder = 0, len(hashes), None
        while low < high:
            middle = (low + high) >> 1
            for engine in filter(None, map(get_engine, get_hints(hashes[middle]))):
                if (cached_count := engine.cache.count_matching_blocks(hashes)) > middle:
                    low, holder = cached_count, engine
                    break
            else:
                high = middle
        if holder is None:
            return low, []
        return low, [holder, *filter(None, map(get_engine, get_hints(hashes[low - 1])))]
