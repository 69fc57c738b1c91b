"""Per-tenant metrics of requests and charged tokens."""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice, product

from datastore.store import Store
from router.context import FailureKind, RequestContext
from router.metrics.families import MetricRegistry
from router.policy.limits.config import OTHER_TENANTS, is_safe_tenant_name
from router.policy.limits.headers import LimitExceededError
from router.protocol.errors import RouterError
from router.settings import Settings


class TenantMetrics:
    """Configured tenants get their own label value, as do the first `max_tenant_labels` others."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        metrics: MetricRegistry,
        get_configured_tenants: Callable[[], Iterable[Collection[str]]],
    ) -> None:
        self._store = store
        self._get_configured_tenants = get_configured_tenants
        self._free_label_count = settings.max_tenant_labels
        self._max_initialized_pairs = settings.max_initialized_pairs
        self._labelled_tenants: set[str] = set()
        self._tokens = metrics.add_counter(
            "inferlane_tenant_tokens_total",
            "Tokens that tenants are charged, by direction: input or output.",
            ("tenant", "model", "direction"),
        )
        self._cached_tokens = metrics.add_counter(
            "inferlane_tenant_cached_tokens_total",
            "The part of tenants' input that engines report as cached.",
            ("tenant", "model"),
        )
        self._requests = metrics.add_counter(
            "inferlane_tenant_requests_total",
            "Tenants' requests, by response status.",
            ("tenant", "model", "status_code"),
        )
        self._rejections = metrics.add_counter(
            "inferlane_tenant_refusals_total",
            "Tenants' requests that the router rejected with 429 or 503, by limit or error code.",
            ("tenant", "model", "reason"),
        )
        metrics.pre_scrape_hooks.append(self._initialize_series)

    def record_request(self, context: RequestContext) -> None:
        tenant = context.identity.tenant
        if tenant not in self._labelled_tenants:
            tenant = self._assign_label(tenant)
        model = "unknown" if context.target is None else context.request.model_label
        self._requests[tenant, model, str(context.status)] += 1
        if (usage := context.billed_usage) is not None:
            self._tokens[tenant, model, "input"] += usage.input_tokens
            self._tokens[tenant, model, "output"] += usage.output_tokens
            self._cached_tokens[tenant, model] += min(
                context.cached_tokens or 0, usage.input_tokens
            )
        elif (failure := context.outcome.failure) and failure.kind is FailureKind.LOCAL_REJECT:
            error = failure.client_error
            if isinstance(error, RouterError) and error.status in (429, 503):
                reason = error.limit if isinstance(error, LimitExceededError) else error.code
                self._rejections[tenant, model, reason] += 1

    def _initialize_series(self) -> Iterator[None]:
        """Create series at 0, since `increase()` misses the value of a series' first scrape."""
        max_pairs = self._max_initialized_pairs
        names = (
            name
            for names in self._get_configured_tenants()
            for name in names
            if name != OTHER_TENANTS
        )
        if tenants := dict.fromkeys(islice(names, 2 * max_pairs)):  # A name may be in both files.
            for tenant, model in islice(
                product(tenants, self._store.list_model_names()), max_pairs
            ):
                self._requests[tenant, model, "200"] += 0
                self._tokens[tenant, model, "input"] += 0
                self._tokens[tenant, model, "output"] += 0
                self._cached_tokens[tenant, model] += 0
                yield

    def _assign_label(self, tenant: str) -> str:
        if not any(tenant in names for names in self._get_configured_tenants()):
            if not (self._free_label_count and is_safe_tenant_name(tenant)):
                return OTHER_TENANTS
            self._free_label_count -= 1
        self._labelled_tenants.add(tenant)
        return tenant
