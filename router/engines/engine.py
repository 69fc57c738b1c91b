"""The router's state for one engine, as a few records. It lasts as long as the engine's pod."""

from collections.abc import Sequence

from mypy_extensions import mypyc_attr

from datastore.server import Endpoint
from router.engines.activity import EngineActivity
from router.engines.calibration import CacheCalibration
from router.engines.health import HEALTHY, HealthState
from router.engines.load import InFlightLoad
from router.engines.long_prefills import LongPrefills
from router.engines.model_inventory import ModelInventory
from router.engines.poll_state import PollState
from router.engines.polled_metrics import PolledMetrics
from router.engines.prefix_cache import PrefixCache
from router.engines.prefix_index import compute_stable_hash
from router.engines.relative_latency import RelativeLatency
from router.net.client.host_pool import HostConnectionPool
from router.protocol.engine_metrics import EngineMetrics


@mypyc_attr(weakrefs=True)
class Engine:
    """A pod's port, shared by the servers that select it, or a provider's address."""

    def __init__(
        self, endpoint: Endpoint, connection_pool: HostConnectionPool, number: int = 0
    ) -> None:
        self.connection_pool = connection_pool
        self.name = str(endpoint.pod)
        self.number = number
        """Fits 16 bits, and rarely collides with that of another engine in this replica."""
        self.is_external = not number
        """True for a provider, which has no number and is neither polled nor probed."""
        self.credential = b""
        """The header line with ENGINE_API_KEY, if the pod's namespace may receive the key."""
        self.is_ready = False
        """The pod's readiness in Kubernetes."""
        self.health = HEALTHY
        """Only `Fleet.report_health` replaces it."""
        self.polls = PollState()
        self.activity = EngineActivity()
        self.load = InFlightLoad(LongPrefills())
        self.metrics = PolledMetrics()
        self.decoders: Sequence[Engine] = ()
        """For a prefill engine, some or all of the decode engines of its group."""
        self.cache = PrefixCache()
        self.restart(endpoint)

    def restart(self, endpoint: Endpoint) -> None:
        """Discard the state of the previous process. `load` falls as each open request ends."""
        self.endpoint = endpoint
        address = f"{endpoint.host}:{endpoint.port}{'/tls' if endpoint.tls else ''}"
        self.id = f"{endpoint.pod}@{address}#{endpoint.uid}.{endpoint.restart_count}"
        """The same on every replica. It is stored in Valkey, so its format cannot change."""
        self.seed = compute_stable_hash(self.id)
        self.calibration = CacheCalibration()
        self.prefill_latency, self.decode_latency = RelativeLatency(), RelativeLatency()
        self.inventory = ModelInventory()
        self.cache.clear()
        self.activity.reset()
        self.metrics.reset()
        self.polls.record_api_presence(has_api=True)

    @property
    def is_awake(self) -> bool:
        return self.is_ready and not (self.metrics.latest.is_asleep or self.polls.has_no_api)

    @property
    def is_ejected(self) -> bool:
        return self.health.state is HealthState.EJECTED

    @property
    def has_failed_checks(self) -> bool:
        """A failure was attributed to it since its last complete response, or its polls fail."""
        if self.health.failures or self.polls.connection_error is not None:
            return True
        return self.polls.model_list_status >= 500

    def apply_metrics(self, metrics: EngineMetrics, tracked_count: int, now: float) -> None:
        """Apply a poll, during which at most `tracked_count` known requests were on the engine."""
        polled, load, cache, previous = self.metrics, self.load, self.cache, self.metrics.latest
        bytes_per_token = self.calibration.bytes_per_token
        if polled.update(metrics, load, tracked_count, bytes_per_token, now):
            self.activity.record_progress()
        if metrics.is_asleep:
            cache.clear()
        cache.mark_verified(cache.unverified_size >> 8)  # An interrupted stream is never verified.
        cache.capacity = int(
            polled.cache_tokens * bytes_per_token * self.calibration.capacity_factor
        )
        has_untracked = polled.untracked_request_count >= 1
        load.long_prefills.reconcile(previous, metrics, load.request_count, has_untracked, now)
