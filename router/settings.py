"""The router's startup settings, from flags and environment variables."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from datastore.engine_access import EngineKey
from datastore.gateway.gateway import DEFAULT_CONTROLLER

MIB = 1 << 20


@dataclass(frozen=True)
class Settings:
    host: str | None = "127.0.0.1"
    """None is every interface."""
    port: int = 8080
    metrics_port: int = 9090
    debug_port: int = 15000
    expose_metrics_on_router_port: bool = False
    pod_metrics: bool = True
    namespace: str | None = None
    """The only namespace to watch. None is all namespaces."""
    config: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    engine_ca_file: Path | None = None
    engine_insecure_skip_verify: bool = False
    engine_key_namespaces: tuple[str, ...] = ("default",)
    allow_local_endpoints: bool = True
    """Whether resources may name loopback and link-local addresses. False in a cluster."""
    extra_paths: tuple[str, ...] = ()
    extra_fields: tuple[str, ...] = ()
    share_prefix_cache: bool = False
    max_body_size: int = 64 * MIB
    body_memory_budget: int = 512 * MIB
    connect_timeout: float = 3.0
    drain_delay: float = 5.0
    stream_keep_alive: float = 15.0
    cors_allow_origin: tuple[str, ...] = ()
    restore_model_name: bool = False
    enable_gateway_api: bool = False
    enable_gateway_api_inference_extension: bool = False
    gateway_controller_name: str = DEFAULT_CONTROLLER
    gateway_address: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ, repr=False)

    # No flag sets these.
    header_timeout: float = 30.0
    body_idle_timeout: float = 60.0
    base_ejection_seconds: float = 1.0
    watchdog_timeout_divisor: float = 1.0
    """The divisor of all watchdog timeouts and intervals."""
    shared_limit_timeout: float = 1.0
    first_contact_timeout: float = 120.0
    """How long requests under a quota are rejected while its server has never replied."""
    in_flight_lease_seconds: float = 15.0
    """How long a replica's requests count against `maxInFlight` after its last lease renewal."""
    max_cached_tenants: int = 20_000
    max_tenant_labels: int = 1000
    """Both count only tenants that are not in the config."""
    max_initialized_pairs: int = 1000
    """The (configured tenant, model) pairs whose series exist before their first request."""
    heartbeat_interval: float = 1.0
    """Seconds between the heartbeats of replicas that share state."""

    def read_variable[T](self, variable: str, parse: Callable[[str], T], default: T) -> T:
        """Parse an environment variable. An invalid value raises a ValueError that names it."""
        try:
            return parse(text) if (text := self.environment.get(variable)) else default
        except ValueError as error:
            raise ValueError(f"{variable}: {error}") from None

    def get_engine_key(self) -> EngineKey:
        return EngineKey.from_environment(self.environment, self.engine_key_namespaces)


def parse_boolean(text: str) -> bool:
    if text.lower() not in ("true", "t", "1", "false", "f", "0"):
        raise ValueError(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "t", "1")
