"""The queue's metrics. Kthena has two queues, and this one is exported under both their names."""

from router.metrics.families import MetricRegistry

_WAIT_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class KthenaQueueMetrics:
    """The queue under one of Kthena's names."""

    def __init__(self, metrics: MetricRegistry, queue: str, **constant: str) -> None:
        prefix, labels = f"kthena_router_{queue}_queue", ("model", *constant)
        self._constant = tuple(constant.values())
        self._size = metrics.add_gauge(f"{prefix}_size", "Requests in the queue.", labels)
        self._duration = metrics.add_histogram(
            f"{prefix}_duration_seconds",
            "Time in the queue, of the requests that had to wait.",
            labels,
            _WAIT_BUCKETS,
        )
        self._dequeued = metrics.add_counter(
            f"{prefix}_dequeue_total", "Requests dispatched from the queue.", labels
        )
        self._cancelled = metrics.add_counter(
            f"{prefix}_cancelled_total", "Requests that left the queue without a dispatch.", labels
        )
        self.in_flight = metrics.add_gauge(
            f"{prefix}_inflight", "Requests that the queue has admitted.", ("model",)
        )

    def record_enqueue(self, model: str) -> None:
        self._size[(model, *self._constant)] += 1

    def record_exit(self, model: str, seconds: float, *, is_dispatched: bool) -> None:
        labels = (model, *self._constant)
        self._size[labels] -= 1
        self._duration.observe(labels, seconds)
        (self._dequeued if is_dispatched else self._cancelled)[labels] += 1


class QueueMetrics:
    def __init__(self, metrics: MetricRegistry) -> None:
        self._fairness = KthenaQueueMetrics(metrics, "fairness", user_id="_all")
        self._session_boost = KthenaQueueMetrics(metrics, "session_boost")
        self.kthena: tuple[KthenaQueueMetrics, ...] = (self._fairness,)
        """Those that are in use."""
        self.waiting = metrics.add_gauge(
            "inferlane_waiting_requests",
            "Requests that wait for a server's first pod, for capacity, or until a pod needs them.",
            ("model_server",),
        )
        self.rejections = metrics.add_counter(
            "inferlane_queue_refusals_total",
            "Requests that the queue rejected with 503, by error code.",
            ("model_server", "reason"),
        )

    def configure(self, *, has_session_boost: bool) -> None:
        self.kthena = (self._fairness, self._session_boost)[: 1 + has_session_boost]
