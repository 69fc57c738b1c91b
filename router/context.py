"""The state of one request, its attempts and their outcomes.

It holds no socket, so the code that makes decisions can be tested without one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Final, NamedTuple, Protocol

from datastore.server import PDRole
from router.engines.backend import Backend, check_adapter_support
from router.engines.demand import Demand
from router.engines.engine import Engine
from router.protocol.body import BodyParts
from router.protocol.causes import Cause
from router.protocol.continuation.transcript import Transcript
from router.protocol.engines.profile import EngineProfile
from router.protocol.errors import RouterError
from router.protocol.headers import DROPPED_FROM_RESPONSES
from router.protocol.identity import ANONYMOUS
from router.protocol.metering import Metering
from router.protocol.request import Request, is_true
from router.protocol.usage import Usage
from router.routing.gateway import ListenerMatch
from router.routing.http_rule import HeaderEdit
from router.routing.matching import CompiledRule, Target
from router.scheduling.request import SchedulingRequest
from router.scheduling.reservation import Reservation

_NO_FIELDS: Final[Mapping[str, object]] = {}


class FailureKind(Enum):
    LOCAL_REJECT = auto()
    """The router rejected the request."""
    RESOURCE_EXHAUSTED = auto()
    """The router had no file descriptor or memory for a connection."""
    CANCELLED = auto()
    """The response was no longer needed."""
    CLIENT_ERROR = auto()
    """A 4xx that is relayed."""
    MISSING_MODEL = auto()
    OVERLOADED = auto()
    """429, 503 or 529."""
    UNREACHABLE = auto()
    RESET = auto()
    """The response ended before its first token."""
    SERVER_ERROR = auto()
    """A 5xx."""
    TIMEOUT = auto()
    STALLED = auto()
    """The watchdog interrupted the attempt."""
    STREAM_INTERRUPTED = auto()
    """The response ended or failed after its first token."""

    @property
    def source(self) -> str:
        """The party that ended the attempt: the `error_origin` of the access log."""
        if self in (FailureKind.LOCAL_REJECT, FailureKind.RESOURCE_EXHAUSTED):
            return "router"
        return "client" if self is FailureKind.CANCELLED else "upstream"

    @property
    def is_retryable(self) -> bool:
        """Whether another attempt may succeed."""
        return self not in (
            FailureKind.LOCAL_REJECT,
            FailureKind.CANCELLED,
            FailureKind.CLIENT_ERROR,
            FailureKind.STREAM_INTERRUPTED,
        )


AMBIGUOUS_FAILURES: Final = (
    FailureKind.SERVER_ERROR,
    FailureKind.RESET,
    FailureKind.TIMEOUT,
    FailureKind.STALLED,
    FailureKind.STREAM_INTERRUPTED,
)
"""Either the engine or the request can cause these."""


class UpstreamErrorResponse(NamedTuple):
    """An engine's error response, kept for the client in case no later attempt succeeds."""

    status: int
    headers: bytes
    body: bytes
    event_status: int = 0
    """If `body` is a stream that ends in an error event, the status that the event names."""


@dataclass(frozen=True, slots=True)
class Failure:
    kind: FailureKind
    cause: Cause
    client_error: RouterError | UpstreamErrorResponse | None = None
    """What to send if no attempt follows. None if it was sent, or the client disconnected."""
    is_error_event: bool = False
    """The engine reported the failure in an event."""

    @property
    def message(self) -> str:
        error = self.client_error
        return error.message if isinstance(error, RouterError) else str(self.cause)

    @property
    def status(self) -> int:
        """The equivalent HTTP status, or 0."""
        if isinstance(self.client_error, UpstreamErrorResponse):
            return self.client_error.event_status or self.client_error.status
        return self.client_error.status if self.client_error is not None else 0

    @property
    def error_type(self) -> str:
        if isinstance(self.client_error, RouterError):
            return self.client_error.error_type
        return "client_disconnected" if self.kind is FailureKind.CANCELLED else "upstream_response"


class Outcome:
    """How an attempt ended. Health, scheduling, limits, metrics and the access log read it."""

    def __init__(
        self,
        failure: Failure | None = None,
        usage: Usage | None = None,
        status: int = 0,
        streamed: bool = False,
        first_token_at: float = 0.0,
        ended_at: float = 0.0,
    ) -> None:
        self.failure: Final = failure
        self.usage: Final = usage
        """Set after the first token: as the engine reported it, or else estimated."""
        self.status: Final = status
        """The upstream status, or 0 if there was none."""
        self.is_streamed: Final = streamed
        self.first_token_at: Final = first_token_at
        self.ended_at: Final = ended_at

    def with_failure(self, failure: Failure | None, first_token_at: float) -> Outcome:
        return Outcome(
            failure, self.usage, self.status, self.is_streamed, first_token_at, self.ended_at
        )


class ClientBackpressure(Protocol):
    @property
    def writing_paused(self) -> bool:
        """The client has stopped reading, so backpressure will stop the engine."""


class Attempt:
    """One request to one engine. Times are from the router's clock, and 0 until they happen."""

    def __init__(
        self, target: Target, backend: Backend, model: str, reservation: Reservation
    ) -> None:
        self.target = target
        self.backend = backend
        self.engine = engine = reservation.engine
        self.binding = backend.members[engine]
        self.model = model
        """The backend's name for the model."""
        self.reservation = reservation
        self.progress_at_start = engine.activity.progress
        self.followed_failed_attempt = engine.activity.last_attempt_failed
        self.had_failed_checks = engine.has_failed_checks
        self.adapter_version: str | None = None
        self.transcript: Transcript | None = None
        """The request's, if this backend can continue a stream."""
        self.upstream_request_id = ""
        """The provider's request id."""
        self.started_at = reservation.dispatched_at
        self.generation_started_at = 0.0
        """When its stream showed that generation had started, which can be long before a token."""
        self.first_token_at = 0.0
        self.last_event_at = 0.0
        """Set when a metered stream ends."""
        self.is_metered = False
        """Its stream's output is measured, to bill or to continue it."""
        self.hides_running_usage = False
        self.cached_tokens: int | None = None
        """For a decode attempt, the prefill's count, which the client gets in place of its own."""
        self.is_committed = False
        """The client has received a part of the response."""
        self.client: ClientBackpressure | None = None
        """Set once events are relayed."""
        self.outcome: Outcome | None = None
        self.cancel_callback: Callable[[], object] | None = None
        """Set by the proxy while it sends the attempt."""
        self.interruption: tuple[FailureKind, Cause] | None = None

    @property
    def has_stalled(self) -> bool:
        return self.interruption is not None and self.interruption[0] is FailureKind.STALLED

    @property
    def failure(self) -> Failure | None:
        return self.outcome.failure if self.outcome is not None else None

    def encode_body(
        self,
        request: Request,
        fields: Mapping[str, object] = _NO_FIELDS,
        omitted_fields: Sequence[str] = (),
    ) -> BodyParts:
        backend, engine = self.backend, self.engine
        if request.cache_salt or request.priority is not None:
            fields = {**backend.get_tenant_fields(request, engine), **fields}
        if self.transcript is not None:
            fields = {**self.transcript.build_request_fields(), **fields}
        profile = backend.get_profile(engine)
        if (
            request.stream
            and request.api.has_opt_in_usage
            and (self.is_metered or request.stream_options)
        ):
            fields = {**self._get_stream_options(request, profile), **fields}
        model = backend.format_model_name(engine, self.model, self.target.is_adapter(request))
        if model != self.model:
            check_adapter_support(request, profile)
        return request.encode_body(model, fields, omitted_fields)

    def _get_stream_options(self, request: Request, profile: EngineProfile) -> dict[str, object]:
        """Return the field to set, unless `request.stream_options` or the client's own suffices."""
        options = request.stream_options or request.get_field("stream_options")
        if not isinstance(options, dict):
            return {}
        is_requested = is_true(options.get("continuous_usage_stats"))
        # `request.stream_options` is set if `include_usage` is the router's and not the client's.
        is_ignored = bool(request.stream_options) and profile.running_usage_needs_final_usage
        if self.is_metered and not self.backend.is_external:
            self.hides_running_usage = not is_requested or is_ignored
            return {"stream_options": {**options, "continuous_usage_stats": True}}
        if is_requested and is_ignored:
            return {"stream_options": {**options, "continuous_usage_stats": False}}
        return {}

    def interrupt(self, kind: FailureKind, cause: Cause) -> None:
        """End the attempt from another task, if it is being sent."""
        if self.cancel_callback is not None and self.interruption is None:
            self.interruption = kind, cause
            self.cancel_callback()


_EMPTY_OUTCOME: Final = Outcome()


class InterruptionReason(Enum):
    """Why a stream needs a continuation. Each value is a metric label."""

    CONNECTION = "connection"
    ERROR_EVENT = "error_event"
    STALL = "silence"


class RetryState:
    """A request's attempt counts and its last failure. A prefill/decode pair counts as one."""

    def __init__(self) -> None:
        self.attempt_count = 0
        self.target_attempt_count = 0
        """At the current target, since the last interruption."""
        self.failed_targets: tuple[Target, ...] = ()
        """The targets that the request has fallen back from, since the last interruption."""
        self.interruption_reason: InterruptionReason | None = None
        """Set from a stream's interruption until another engine continues it."""
        self._failure: Failure | None = None

    def is_retryable(self, failure: Failure) -> bool:
        is_continuing = (
            failure.kind is FailureKind.STREAM_INTERRUPTED and self.interruption_reason is not None
        )
        return failure.kind.is_retryable or is_continuing

    def record_attempt(self) -> None:
        self.attempt_count += 1
        self.target_attempt_count += 1

    def record_failure(self, failure: Failure) -> None:
        self._failure = failure

    def pop_failure(self) -> Failure | None:
        failure, self._failure = self._failure, None
        return failure

    def record_fallback(self, failed_target: Target, attempt_count: int) -> None:
        """Leave `failed_target`. The request has made `attempt_count` attempts at the next."""
        self.failed_targets += (failed_target,)
        self.target_attempt_count = attempt_count

    def record_interruption(self, reason: InterruptionReason) -> None:
        self.interruption_reason, self.failed_targets, self.target_attempt_count = reason, (), 0

    def pop_interruption(self) -> InterruptionReason | None:
        reason, self.interruption_reason = self.interruption_reason, None
        return reason


class HeaderState(Enum):
    """Whether a keep-alive has committed the response to status 200 before its first token."""

    UNSENT = auto()
    WITHHELD = auto()
    """A keep-alive must not send them, since the queue may still respond with 503."""
    SENT = auto()


class RequestContext:
    """The state of one request. The fields are grouped by the module that writes them."""

    # CPython gives an instance of 30 or more attributes a dictionary of its own, which is slower.
    __slots__ = (
        *("request", "id", "started_at", "retry", "on_end", "response_headers", "header_state"),
        *("dropped_response_headers", "rule", "target", "transcript", "final_attempt", "outcome"),
        *("status", "billed_usage", "backend", "upstream_model", "scheduling_request", "attempts"),
        *(
            "identity",
            "verified_token",
            "listener_match",
            "metering",
            "pinned_engine",
            "stores_response",
        ),
        *("sticky_key", "queue_seconds", "demand", "demand_shares", "unattributed_failures"),
    )

    def __init__(
        self, request: Request, id: str, response_headers: bytes, started_at: float
    ) -> None:
        self.request: Final = request
        self.id: Final = id
        self.started_at: Final = started_at
        self.retry: Final = RetryState()
        self.on_end: Final[list[Callable[[RequestContext], None]]] = []

        # The methods below.
        self.response_headers = response_headers
        """Header lines that are added to whichever response is sent."""
        self.dropped_response_headers = DROPPED_FROM_RESPONSES
        self.header_state = HeaderState.UNSENT

        # pipeline.director
        self.rule: CompiledRule | None = None
        self.target: Target | None = None
        self.transcript: Transcript | None = None
        """Set if the stream would be continued after an interruption."""
        self.final_attempt: Attempt | None = None
        """The attempt whose outcome is the request's."""
        self.outcome = _EMPTY_OUTCOME
        self.status = 0
        """The status to record. It is set at the end, before `on_end` runs."""
        self.billed_usage: Usage | None = None
        """Set with `status`, unless the request is free."""

        # selection.selector
        self.backend: Backend | None = None
        self.upstream_model = ""
        self.scheduling_request: tuple[Backend, PDRole | None, SchedulingRequest] | None = None
        """Cached for that backend and role until a decision is committed."""
        self.attempts: list[Attempt] = []

        # policy.auth.authenticator
        self.identity = ANONYMOUS
        self.verified_token = ""
        """The JWT that proved the identity, if one did."""

        # proxy.gateway
        self.listener_match: ListenerMatch | None = None
        """Set if the Gateway API is enabled."""

        # policy.limits.stage
        self.metering: Metering | None = None

        # policy.stored_responses
        self.pinned_engine: Engine | None = None
        """The engine that holds the stored response which the request references."""
        self.stores_response = False

        # policy.sticky.sessions
        self.sticky_key: tuple[Backend, bytes | None] | None = None
        """The session key, if there is one, cached for the last sticky backend."""

        # flow_control.controller
        self.queue_seconds = 0.0
        """Seconds spent in the router's queue, over all attempts."""

        # pipeline.demand_tracking
        self.demand: Demand | None = None
        """The demand in which the request counts as open."""
        self.demand_shares: dict[Demand, float] = {}
        """The fraction of a request that it has added to each demand."""

        # pipeline.outlier_detection
        self.unattributed_failures: tuple[Attempt, ...] = ()
        """Attempts whose failure either the engine or the request may have caused."""

    def add_response_headers(self, lines: bytes) -> None:
        self.response_headers += lines

    def drop_upstream_headers(self, names: frozenset[bytes]) -> None:
        self.dropped_response_headers |= names

    def edit_response_headers(self, edit: HeaderEdit) -> None:
        self.dropped_response_headers |= edit.dropped_names
        self.response_headers = edit.apply_to_lines(self.response_headers)

    def set_header_state(self, state: HeaderState) -> None:
        """Change `header_state`, unless the headers have been sent."""
        if self.header_state is not HeaderState.SENT:
            self.header_state = state

    @property
    def error_type(self) -> str:
        failure = self.outcome.failure
        return failure.error_type if failure else "successful_request"

    @property
    def prefill(self) -> Attempt | None:
        """The prefill of the final attempt, if that was part of a pair."""
        attempts = self.attempts
        if not attempts:
            return None
        attempt = self.final_attempt or attempts[-1]
        if attempt.binding.role == "decode" and (index := attempts.index(attempt)):
            attempt = attempts[index - 1]
        return attempt if attempt.binding.role == "prefill" else None

    @property
    def cached_tokens(self) -> int | None:
        """For a pair, the prefill's count: a decode engine may count all transferred tokens."""
        prefill = self.prefill if len(self.attempts) > 1 else None
        outcome = self.outcome if prefill is None else prefill.outcome
        usage = outcome.usage if outcome is not None else None
        return usage.cached_tokens if usage is not None and usage.reports_cached else None

    @property
    def pod(self) -> str:
        attempt = self.final_attempt
        return attempt.engine.name if attempt and not attempt.backend.is_external else ""
