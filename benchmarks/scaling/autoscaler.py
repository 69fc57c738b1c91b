"""A HorizontalPodAutoscaler with Kubernetes' default behaviour, on an AverageValue target."""

import math
from collections import deque

SYNC_PERIOD = 15.0
TOLERANCE = 0.1
SCALE_DOWN_WINDOW = 300.0
MIN_REPLICAS, MAX_REPLICAS = 1, 40


class Autoscaler:
    def __init__(self, threshold: float, replicas: int) -> None:
        self.replicas = replicas
        self._threshold = threshold
        self._recommendations = deque([replicas], maxlen=round(SCALE_DOWN_WINDOW / SYNC_PERIOD))

    def compute_replicas(self, value: float | None) -> int:
        """Return the replica count for this sync period. It is unchanged if `value` is None."""
        if value is None:
            return self.replicas
        current, desired = self.replicas, value / self._threshold
        desired = current if abs(desired / current - 1) <= TOLERANCE else math.ceil(desired)
        self._recommendations.append(desired)
        desired = max(desired, min(current, max(self._recommendations)))
        self.replicas = max(min(desired, max(2 * current, current + 4), MAX_REPLICAS), MIN_REPLICAS)
        return self.replicas
