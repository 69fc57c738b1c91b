"""Enables tracing if OpenTelemetry's variables request it. Otherwise the SDK is not imported."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from router.clock import Clock

if TYPE_CHECKING:
    from router.telemetry.tracing import Tracing


def create_tracing(environment: Mapping[str, str], clock: Clock) -> Tracing | None:
    """Raises ValueError, naming the variable, if tracing is requested but misconfigured."""
    if environment.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    if endpoint := environment.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
        variable = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
    elif base := environment.get("OTEL_EXPORTER_OTLP_ENDPOINT"):
        variable, endpoint = "OTEL_EXPORTER_OTLP_ENDPOINT", f"{base.rstrip('/')}/v1/traces"
    else:
        return None
    if not endpoint.startswith(("http://", "https://")):
        raise ValueError(f"{variable}: expected a URL such as http://collector:4318")
    if environment.get("OTEL_EXPORTER_OTLP_PROTOCOL", "") not in ("", "http/protobuf"):
        raise ValueError("OTEL_EXPORTER_OTLP_PROTOCOL: only http/protobuf is supported")
    try:
        from router.telemetry.tracing import Tracing
    except ImportError:
        raise ValueError(f"{variable} is set, but the 'tracing' extra is not installed") from None
    return Tracing(endpoint, clock)
