"""Decides when a popular prefix is worth caching on another engine.

Once queueing for the engines that have a prefix has cost as much as a cache miss, the miss is free.
Otherwise a system prompt would draw all traffic to the first engine that saw it. A conversation
ends in a new block at each turn, so it earns no credit and stays on its engine.
"""

from router.engines.bounded_map import BoundedMap


class PrefixReplicationTracker:
    def __init__(self) -> None:
        self._prefixes: BoundedMap[int, tuple[float, int, float]] = BoundedMap(8192)
        """By a prefix's last block: its credit, its last pick, and the mean picks between uses."""

    def get_credit(self, prefix: int) -> float:
        """Return the seconds to subtract from the cost of a miss."""
        record = self._prefixes.get(prefix)
        return record[0] if record else 0.0

    def record_pick(
        self, prefix: int, pick_index: int, engine_count: int, regret: float, is_replicated: bool
    ) -> None:
        """Record that a request queued `regret` seconds for the prefix, or went to replicate it."""
        credit, interval, weight = 0.0, 0.0, 1.0
        if record := self._prefixes.get(prefix):
            credit, last_index, interval = record
            gap = pick_index - last_index
            interval = interval + (gap - interval) / 4 if interval else gap
            # A prefix with more than one engine's share of the traffic is sure to repay a copy.
            share = engine_count / interval
            weight = share * share if share > 0.7 else 0.5
        credit = 0.0 if is_replicated else credit + weight * regret
        self._prefixes.put(prefix, (credit, pick_index, interval))
