"""The control plane's metrics, registered once and shared by all informers and work queues."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_LATENCY_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 5, 30)


class ControllerMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.watch_age = Gauge(
            "inferlane_watch_age_seconds",
            "Time since the cache of a resource was last known to be current",
            ["resource"],
            registry=registry,
        )
        self.watch_objects = Gauge(
            "inferlane_watch_objects",
            "Objects in the cache of a resource",
            ["resource"],
            registry=registry,
        )
        self.watch_lists = Counter(
            "inferlane_watch_lists_total",
            "Full lists of a resource: one at start, and one whenever a watch cannot resume",
            ["resource"],
            registry=registry,
        )
        self.watch_errors = Counter(
            "inferlane_watch_errors_total",
            "Failed lists and watches, by HTTP status; 0 is a broken or silent connection",
            ["resource", "code"],
            registry=registry,
        )
        self.queue_depth = Gauge(
            "inferlane_workqueue_depth", "Keys that wait for a worker", ["queue"], registry=registry
        )
        self.queue_wait = Histogram(
            "inferlane_workqueue_wait_seconds",
            "Time that a key waited for a worker",
            ["queue"],
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        self.queue_work = Histogram(
            "inferlane_workqueue_work_seconds",
            "Time that a worker spent on a key",
            ["queue"],
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        self.queue_retries = Counter(
            "inferlane_workqueue_retries_total",
            "Keys put back after a failure",
            ["queue"],
            registry=registry,
        )
        self.status_writes = Counter(
            "inferlane_status_writes_total",
            "Status updates by result: written, skipped (unchanged), stale (aborted) or failed",
            ["kind", "result"],
            registry=registry,
        )
        self.leader = Gauge(
            "inferlane_leader", "1 while this replica holds the Lease", ["lease"], registry=registry
        )
