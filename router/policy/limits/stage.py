"""Reserves a request's estimated input under its limits, then charges its actual usage."""

from functools import partial

from datastore.route import Route
from router.context import RequestContext
from router.metrics.families import MetricRegistry
from router.policy.limits.buckets import Balance, Quota
from router.policy.limits.headers import build_limit_headers, build_rejection
from router.policy.limits.rate_limiter import RateLimiter
from router.policy.limits.registry import LimiterRegistry
from router.protocol.metering import Metering


class RateLimitStage:
    def __init__(self, registry: LimiterRegistry, metrics: MetricRegistry) -> None:
        self._registry = registry
        self._exceeded = metrics.add_counter(
            "kthena_router_rate_limit_exceeded_total",
            "Requests rejected by a route's token limit.",
            ("model", "path", "limit_type"),
        )

    async def reserve_quota(self, context: RequestContext, route: Route | None) -> None:
        """Acquire the tenant's limit, then the route's, or raise `LimitExceededError`.

        In this order, a tenant over its quota never affects the route's limit. Each reservation is
        released when the request ends, and fully refunded if the next limit or the queue rejects
        it.
        """
        request = context.request
        tenant_limiter, route_limiter = self._select_limiters(context, route)
        balances: list[tuple[Quota, Balance]] = []
        for limiter in tenant_limiter, route_limiter:
            if limiter is None:
                continue
            quota, tokens = limiter.quota, request.prompt.token_count
            balance = await limiter.acquire(tokens)
            if not balance.granted:
                error, headers = build_rejection(limiter.owner_name, quota, balance, tokens)
                context.add_response_headers(headers)
                if limiter is route_limiter:
                    self._exceeded[request.model, request.api.label, error.limit] += 1
                    error.limit = f"route_{error.limit}"
                raise error
            context.on_end.append(partial(_release_reservation, limiter, tokens))
            balances.append((quota, balance))
        if balances:
            context.add_response_headers(build_limit_headers(balances))

    def check_upload(self, context: RequestContext, upload_count: int) -> None:
        """Reject a request before its body is read, if its tenant could not send any request now.

        The tenant's `upload_count` other incomplete requests count as in flight.
        """
        if (limiter := self._registry.get_tenant_limiter(context.identity.tenant)) is None:
            return
        quota, balance = limiter.quota, limiter.get_cached_balance(0)
        in_flight = limiter.in_flight + upload_count
        if 0 < quota.in_flight <= in_flight:
            balance = balance._replace(granted=False, in_flight=in_flight)
        if not balance.granted:
            error, headers = build_rejection(limiter.owner_name, quota, balance, 0)
            context.add_response_headers(headers)
            raise error

    async def preview_quota(self, context: RequestContext, route: Route | None) -> None:
        """Raise what `reserve_quota` would raise, without spending or counting anything."""
        tokens = context.request.prompt.token_count
        for limiter in filter(None, self._select_limiters(context, route)):
            if not (balance := await limiter.preview_balance(tokens)).granted:
                raise build_rejection(limiter.owner_name, limiter.quota, balance, tokens)[0]

    def _select_limiters(
        self, context: RequestContext, route: Route | None
    ) -> tuple[RateLimiter | None, RateLimiter | None]:
        request, tenant = context.request, context.identity.tenant
        tenant_limiter = self._registry.get_tenant_limiter(tenant) if tenant else None
        route_limiter = self._registry.routes.get(route.meta.key) if route else None
        if tenant or route_limiter:
            is_output_charged = bool(tenant or (route_limiter and route_limiter.quota.output))
            context.metering = Metering(request, is_output_charged)
        return tenant_limiter, route_limiter


def _release_reservation(limiter: RateLimiter, tokens: int, context: RequestContext) -> None:
    usage = context.billed_usage
    input_tokens, output_tokens = (usage.input_tokens, usage.output_tokens) if usage else (0, 0)
    limiter.release(input_tokens - tokens, output_tokens, 0 if context.attempts else -1)
