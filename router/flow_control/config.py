"""The `queue` section of the config file."""

from typing import Annotated

from pydantic import Field, Strict

from datastore.fields import Bool, Duration, Int32, Int64
from datastore.spec import Spec

_Count = Annotated[Int32, Field(ge=1)]
_Weight = Annotated[float, Strict(), Field(ge=0, le=1e6)]


class SessionBoost(Spec):
    """Lets the next turn of a conversation overtake its own tenant's other requests."""

    header: Annotated[str, Field(min_length=1)] = "X-Session-ID"
    max_sessions: _Count = 4096


class QueueConfig(Spec):
    enabled: Bool = False
    """Hold requests while a server is saturated. Holding for a first pod does not need it."""
    late_binding: Bool = True
    """Hold a request until its pod is about to need it. It does not need `enabled` either."""
    max_requests: _Count = 4096
    max_bytes: Annotated[Int64, Field(ge=1)] = 128 << 20
    max_wait: Annotated[Duration, Field(gt=0)] = 60.0
    max_in_flight_per_pod: _Count | None = None
    max_in_flight_per_server: _Count | None = None
    input_token_weight: _Weight = 1.0
    output_token_weight: _Weight = 2.0
    request_weight: _Weight = 0.0
    """What a request costs whatever its size, in the same unit as weighted tokens."""
    session_boost: SessionBoost | None = None

    @property
    def pod_limit(self) -> int | None:
        return self.max_in_flight_per_pod if self.enabled else None

    def apply_to(self, base: QueueConfig) -> QueueConfig:
        """Return `base` with the fields that are set here."""
        return base.model_copy(update={name: getattr(self, name) for name in self.model_fields_set})

    def compute_cost(self, input_tokens: float, output_tokens: float) -> float:
        tokens = self.input_token_weight * input_tokens + self.output_token_weight * output_tokens
        # With a cost of 0, one tenant would always stay first.
        return max(tokens + self.request_weight, 1e-3)
