"""A ModelServer's `trafficPolicy`: how requests are sent to its engines."""

from typing import Annotated, Literal

from pydantic import Field

from datastore.fields import Duration, Int32
from datastore.spec import Spec

_Count = Annotated[Int32, Field(ge=0)]


class RetrySpec(Spec):
    """Retries of an attempt that fails before its first token."""

    attempts: _Count = 0
    """The maximum number of retries after the first attempt."""
    retry_interval: Duration = 0.1
    """The delay before each retry."""


class SessionSource(Spec):
    """A part of the request that may contain the session key."""

    type: Literal["Header", "Query", "Cookie", "JWTClaim"]
    """A JWTClaim is read only from a token that the router has verified."""
    name: Annotated[str, Field(min_length=1)]
    """The name of the header (case-insensitive), query parameter, cookie or claim."""


class SessionStickySpec(Spec):
    """Keeps the requests of a session on one pod, or on one prefill/decode pair."""

    sources: Annotated[tuple[SessionSource, ...], Field(min_length=1, max_length=16)]
    """The first non-empty source gives the key. A request without a key is scheduled as usual."""
    session_affinity_seconds: Annotated[Int32, Field(ge=1)] = 300
    """How long a session stays bound after its last request."""


class ConnectionPoolSpec(Spec):
    """A dedicated connection pool for the server, with these limits in each router replica."""

    max_idle_connections: _Count = 100
    """The maximum number of idle connections over all pods. 0 means no limit."""
    max_idle_connections_per_host: _Count = 64
    """The maximum number of idle connections per pod. 0 means 2."""
    max_connections_per_host: _Count = 0
    """The maximum number of connections per pod. Further requests wait. 0 means no limit."""
    idle_timeout: Duration | None = None
    """How long an idle connection is kept: by default 4s, as engines close it after 5s. 0 means
    until the engine closes it."""


class TrafficPolicy(Spec):
    """How requests are sent to the server's engines."""

    timeout: Duration | None = None
    """The timeout of each attempt, until a stream's first token or a non-streaming response."""
    retry: RetrySpec | None = None
    """By default a request is retried twice, with no delay."""
    session_sticky: SessionStickySpec | None = None
    connection_pool: ConnectionPoolSpec | None = None
