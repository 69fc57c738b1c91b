"""Tracks the demand that a request puts on each backend, for autoscaling.

A request counts once for each backend that it was routed to, whether that served, queued or
rejected it, or it fell back. A request that authentication or a rate limit rejects is not counted:
more pods would not serve it.
"""

from collections.abc import Sequence
from typing import Final

from router.context import RequestContext
from router.engines.demand import Demand
from router.protocol.prompt import is_estimate_inflated
from router.routing.matching import Target
from router.routing.targets import TargetSelector

# OpenAI's and Anthropic's SDKs number their own retries.
_RETRY_COUNT_HEADER: Final = "x-stainless-retry-count"
_TOO_MANY_REQUESTS: Final = 429
_CLIENT_CLOSED: Final = 499
# A body can hold far more than any model takes. Tokens beyond these count once they are served.
_MAX_UNVERIFIED_TOKENS: Final = 1 << 17
# Shares are multiples of 1 / this, so that subtracting one leaves no rounding error, which would
# count as demand and scale a server up from zero.
_SHARE_DENOMINATOR: Final = 1 << 16


def record_demand(context: RequestContext, target: Target, targets: TargetSelector) -> None:
    """Count the request for `target`, unless it is counted there already."""
    backend, previous = targets.get_backend(target), context.demand
    if backend is None or backend.demand is previous or not context.request.api.runs_model:
        return
    if previous is not None:
        previous.open_request_count -= 1
    context.demand = demand = backend.demand
    demand.open_request_count += 1
    _add_share(context, demand, 1.0)


def record_skipped_demand(
    context: RequestContext,
    rule_targets: Sequence[Target],
    available: Sequence[Target],
    targets: TargetSelector,
) -> None:
    """Give each target that is not `available` its weight's share of the request."""
    for target in rule_targets if context.request.api.runs_model else ():
        if target.weight and target not in available and (backend := targets.get_backend(target)):
            numerator = (
                target.weight * _SHARE_DENOMINATOR // sum(other.weight for other in rule_targets)
            )
            _add_share(context, backend.demand, numerator / _SHARE_DENOMINATOR)


def finalize_demand(context: RequestContext) -> None:
    """Close the request's demand. Subtract an invalid request, or a client's failed retry."""
    demand, request, status = context.demand, context.request, context.status
    if demand is not None:
        demand.open_request_count -= 1
    elif not context.demand_shares:
        return
    tokens = request.prompt.token_count
    if (usage := context.outcome.usage) is not None:
        is_inflated = is_estimate_inflated(tokens, usage.input_tokens)
        if (is_inflated or tokens > _MAX_UNVERIFIED_TOKENS) and demand is not None:
            demand.add(-1.0, min(tokens, _MAX_UNVERIFIED_TOKENS))
            demand.add(1.0, usage.input_tokens if is_inflated else tokens)
        return
    is_invalid = 400 <= status < _CLIENT_CLOSED and status != _TOO_MANY_REQUESTS
    if is_invalid or request.headers.get(_RETRY_COUNT_HEADER, "0") != "0":
        for backend_demand, share in context.demand_shares.items():
            backend_demand.add(-share, min(tokens, _MAX_UNVERIFIED_TOKENS))


def _add_share(context: RequestContext, demand: Demand, share: float) -> None:
    """Add `share`, up to one whole request per backend."""
    previous = context.demand_shares.get(demand, 0.0)
    context.demand_shares[demand] = total = min(previous + share, 1.0)
    demand.add(total - previous, min(context.request.prompt.token_count, _MAX_UNVERIFIED_TOKENS))
