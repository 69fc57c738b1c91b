"""A route's target: the engines of a ModelServer or a provider, and their request format."""

import logging
from collections.abc import Callable, Sequence, Set
from operator import attrgetter
from typing import Final, override

from datastore.index import MultiMap
from datastore.meta import Key, Meta
from datastore.server import (
    HOLD_TIMEOUT_ANNOTATION,
    KV_EVENTS_PORT_ANNOTATION,
    EndpointBinding,
    Server,
    format_server_name,
    parse_hold_timeout,
    parse_kv_events_port,
)
from datastore.traffic_policy import ConnectionPoolSpec, RetrySpec, SessionStickySpec
from router.clock import Clock
from router.engines.corroboration import ActiveTenants
from router.engines.demand import Demand
from router.engines.engine import Engine
from router.engines.engine_set import DisaggregatedGroup, EngineSet, GroupMembers, list_role_engines
from router.engines.model_index import ModelIndex
from router.engines.prefix_index import MAX_FULL_SCAN_ENGINES
from router.engines.retry_budget import RetryBudget
from router.engines.revisions import RevisionIndex
from router.net.client.server_pool import ServerConnectionPool
from router.protocol.engines import SGLANG, VLLM
from router.protocol.engines.profile import EngineProfile
from router.protocol.errors import RouterError, build_bad_request_error
from router.protocol.headers import RawHeaders, encode_forwarded_headers
from router.protocol.request import Request

log = logging.getLogger(__name__)


DEFAULT_RETRY: Final = RetrySpec.model_construct(attempts=2, retry_interval=0.0)


class Backend:
    """Updated in place, so a retry sees the current engines."""

    def __init__(self, key: Key) -> None:
        self.key = key
        self.is_external = False
        self.profile = VLLM
        self.model: str | None = None
        """The backend's name for the model."""
        self.context_length = 0
        """The `max_model_len` that its engines list, or 0."""
        self.retry = DEFAULT_RETRY
        self.timeout: float | None = None
        self.hold_timeout = 0.0
        """Seconds that a request may wait for the first pod."""
        self.transfers_kv = False
        """Its pairs transfer one sequence's KV cache, as described by `kv_transfer_params`."""
        self.sticky: SessionStickySpec | None = None
        self.pool: ServerConnectionPool | None = None
        """Set if the backend does not use its engines' shared connection pools."""
        self.retry_budget = RetryBudget()
        self.tenants = ActiveTenants()
        self.demand = Demand()
        self.members: dict[Engine, EndpointBinding] = {}
        """Its engines, ready or not."""
        self.groups: dict[str, DisaggregatedGroup] = {}
        """Under a `pdGroup`, the groups that can accept a request."""
        # Built lazily, so that a burst of changes to a large server costs one pass over it.
        self._available: tuple[Engine, ...] | None = None
        self._prefills: tuple[Engine, ...] | None = None

    @property
    def available_engines(self) -> tuple[Engine, ...]:
        """The engines that may get a request: under a `pdGroup`, the decode engines of `groups`."""
        if self._available is None:
            self._available = self._list_available()
        return self._available

    @property
    def prefill_engines(self) -> tuple[Engine, ...]:
        """The prefill engines of all its `groups`."""
        if self._prefills is None:
            self._prefills = list_role_engines(self.groups, "prefill")
        return self._prefills

    def get_rejection(self, request: Request) -> RouterError | None:
        """Return the error to send if the backend cannot accept `request` now."""
        raise NotImplementedError

    def supports_adapters(self, request: Request) -> bool:
        return False

    def get_profile(self, engine: Engine) -> EngineProfile:
        """Return the engine's profile. Its `/v1/models` response overrides the spec."""
        models = engine.inventory.models
        return SGLANG if models is not None and models.is_sglang else self.profile

    def can_continue_stream(self, request: Request) -> bool:
        """Return whether its engines are known to support continuing a partial response."""
        return False

    def get_decoders(
        self, prefill: EndpointBinding, decoders: Sequence[Engine]
    ) -> Sequence[Engine]:
        """Return those of `decoders` that have the revision of `prefill`, or else all of them."""
        return decoders

    def get_draining_pods(self, adapter: str) -> Set[Key]:
        """Return the pods, of any server, that are about to unload or replace the adapter."""
        return frozenset()

    def is_replacing_adapter(self, name: str) -> bool:
        return False

    def has_lost_adapter(self, name: str) -> bool:
        """Return whether a missing adapter is expected to be reloaded, as after a restart."""
        return False

    def get_tenant_fields(self, request: Request, engine: Engine) -> dict[str, object]:
        """Return the body fields that carry the tenant's cache salt and priority."""
        return {}

    def format_model_name(self, engine: Engine, model: str, declared_adapter: bool) -> str:
        """Return the value of the `model` field that selects this model or adapter on `engine`."""
        return model

    def build_request_head(self, request: Request, engine: Engine) -> tuple[str, bytes]:
        """Return the path and the header lines to send."""
        forwarded = encode_forwarded_headers(request.raw_headers, request.dropped_headers)
        credential = engine.credential if request.uses_engine_key else b""
        headers = forwarded + request.request_id_header + credential + request.added_headers
        if request.priority is not None:
            headers += self.get_profile(engine).encode_priority(*request.priority).header
        return request.raw_path, headers

    def filter_response_headers(self, headers: RawHeaders, local_headers: bytes) -> RawHeaders:
        """Return the upstream `headers` that the client may get in addition to `local_headers`."""
        return headers

    def redact(self, text: bytes) -> bytes:
        """Remove secrets from the upstream error `text`."""
        return text

    def _list_available(self) -> tuple[Engine, ...]:
        return tuple(self.members)


class ServerBackend(Backend):
    server: Server
    kv_events_port: int | None
    _is_disaggregated: bool
    sends_pairs_concurrently: bool
    """Its pairs share an SGLang bootstrap room, so both requests are sent concurrently."""

    def __init__(self, server: Server, draining: MultiMap[str, Key], clock: Clock) -> None:
        super().__init__(server.meta.key)
        self.by_pod: dict[Key, Engine] = {}
        self.model_index = ModelIndex(clock)
        self._draining = draining
        self._awake, self._healthy = EngineSet(), EngineSet()
        self._asleep: set[Engine] = set()
        self.has_listed_models = False
        self._revisions = RevisionIndex()
        self._compatible_groups: dict[str, DisaggregatedGroup] = {}
        """While revisions are mixed: of each healthy group, the engines that have a partner."""
        self._by_group: dict[str, GroupMembers] = {}
        self._changed_groups: dict[str, GroupMembers] = {}
        self._configure(server)

    def update(self, server: Server) -> None:
        if (server.meta, server.spec) != (self.server.meta, self.server.spec):
            self._configure(server)
        self.server = server

    def add_member(self, engine: Engine, binding: EndpointBinding) -> None:
        """Add a member, or change its binding. Call `reindex_engine` afterwards."""
        previous = self.members.get(engine)
        if previous is not None and previous[1:] != binding[1:]:
            self.remove_member(engine)
        self.members[engine], self.by_pod[binding.endpoint.pod] = binding, engine
        if self.pool is not None:
            self.pool.add_host(engine.connection_pool)
        if binding.role is not None and binding.group is not None:
            group = self._by_group.setdefault(binding.group, GroupMembers())
            if engine not in group.by_role[binding.role]:
                self._revisions.add(binding.role, binding.revision)
            group.by_role[binding.role][engine] = None

    def remove_member(self, engine: Engine) -> None:
        self._unindex_engine(engine)
        endpoint, role, name, revision = self.members.pop(engine)
        if self.pool is not None:
            self.pool.remove_host(engine.connection_pool)
        if self.by_pod[endpoint.pod] is engine:
            del self.by_pod[endpoint.pod]
        if role is not None and name is not None:
            group = self._by_group[name]
            del group.by_role[role][engine]
            self._revisions.remove(role, revision)
            if engine.decoders is group.decoders:
                engine.decoders = ()
            if not any(group.by_role.values()):
                del self._by_group[name]

    def reindex_engine(self, engine: Engine) -> None:
        """Index a member by its current state. Call `refresh` afterwards."""
        self._unindex_engine(engine)
        _, role, name, _ = self.members[engine]
        self.model_index.add(engine)
        if engine.inventory.models is not None:
            self.has_listed_models = True
            self.context_length = engine.inventory.models.context_length or self.context_length
        if engine.metrics.latest.is_asleep:
            self._asleep.add(engine)
        if engine.is_awake:
            self._awake.by_role.add(role, engine)
            if not engine.is_ejected:
                self._healthy.by_role.add(role, engine)
        if role == "prefill" and name is not None:
            engine.decoders = self._by_group[name].decoders

    def refresh(self) -> None:
        # If only ejected engines are left, trying one is better than rejecting the request.
        healthy, awake = self._healthy, self._awake
        if self._revisions.refresh():
            self._changed_groups |= self._by_group
            self._compatible_groups.clear()
        for name, members in self._changed_groups.items():
            healthy.update_group(name, members)
            awake.update_group(name, members)
            if self._revisions.is_mixed:
                self._match_revisions(name, healthy.groups.get(name))
            group = healthy.groups.get(name) or awake.groups.get(name)
            members.decoders[:] = group.decode[:MAX_FULL_SCAN_ENGINES] if group else ()
        self._changed_groups.clear()
        self.groups = self._compatible_groups or healthy.groups or awake.groups
        self._available = self._prefills = None

    @override
    def get_decoders(
        self, prefill: EndpointBinding, decoders: Sequence[Engine]
    ) -> Sequence[Engine]:
        if not self._revisions.is_mixed:
            return decoders
        return [e for e in decoders if self._is_compatible(prefill, e)] or decoders

    @override
    def get_draining_pods(self, adapter: str) -> Set[Key]:
        return self._draining[adapter]

    @override
    def is_replacing_adapter(self, name: str) -> bool:
        return bool(self._draining[name]) or self.model_index.has_several_versions(name)

    @override
    def has_lost_adapter(self, name: str) -> bool:
        return self.model_index.has_listed_adapter(name)

    def has_healthy_alternative(self, engine: Engine) -> bool:
        healthy = self._healthy.by_role[self.members[engine].role]
        return len(healthy) > (1 if engine in healthy else 0)

    def get_engines_missing_model(self, model: str) -> Set[Engine]:
        """Return the engines that are missing `model`, and prefills whose decoders all are."""
        missing = self.model_index.by_missing_model[model]
        if not missing or not self.groups:
            return missing
        engines = set(missing)
        for name in set(map(attrgetter("group"), map(self.members.__getitem__, missing))):
            group = self.groups.get(name)
            if group and engines.issuperset(group.decode[:MAX_FULL_SCAN_ENGINES]):
                engines.update(group.prefill)
        return engines

    @override
    def get_rejection(self, request: Request) -> RouterError | None:
        if self.available_engines:
            if self.sends_pairs_concurrently and _has_multiple_samples(request):
                message = "SGLang prefill/decode pairs take only 'n': 1; send separate requests"
                return build_bad_request_error("invalid_value", message, param="n")
            return None
        group = "group with a ready prefill pod and a ready decode pod"
        missing = group if self._is_disaggregated else "ready pod"
        missing += " that is awake" * bool(self._asleep)
        message = f"{format_server_name(self.key)} has no {missing}"
        return RouterError(503, "no_ready_pods", message, error_type="pod_discovery")

    @override
    def supports_adapters(self, request: Request) -> bool:
        return self.profile.supports_adapters(request.path)

    @override
    def can_continue_stream(self, request: Request) -> bool:
        profile = (
            self.get_profile(self.available_engines[0]) if self.available_engines else self.profile
        )
        return request.body is not None and profile.can_continue(request.api, request.body)

    @override
    def format_model_name(self, engine: Engine, model: str, declared_adapter: bool) -> str:
        profile = self.get_profile(engine)
        return profile.format_model_name(
            model, engine.inventory.models, self.model, declared_adapter
        )

    @override
    def get_tenant_fields(self, request: Request, engine: Engine) -> dict[str, object]:
        profile = self.get_profile(engine)
        fields: dict[str, object] = {}
        if request.cache_salt and profile.accepts_cache_salt(request.path):
            fields["cache_salt"] = request.cache_salt
        if request.priority is not None:
            value = profile.encode_priority(*request.priority).field
            # Some other APIs reject unknown fields.
            if value is not None and (
                request.api.generates_tokens or request.priority[1] is not None
            ):
                fields["priority"] = value
        return fields

    @override
    def _list_available(self) -> tuple[Engine, ...]:
        if self._is_disaggregated:
            return list_role_engines(self.groups, "decode")
        return self._healthy.filter_engines(self.members, None) or self._awake.filter_engines(
            self.members, None
        )

    def _match_revisions(self, name: str, group: DisaggregatedGroup | None) -> None:
        self._compatible_groups.pop(name, None)
        if group is None:
            return
        prefills, decoders, members = group.prefill, group.decode, self.members
        # One engine of each revision represents the others.
        distinct_prefills = {members[e].revision: members[e] for e in prefills}.values()
        distinct_decoders = {members[e].revision: e for e in decoders}.values()
        prefills = tuple(
            [
                p
                for p in prefills
                if any(self._is_compatible(members[p], d) for d in distinct_decoders)
            ]
        )
        decoders = tuple(
            [d for d in decoders if any(self._is_compatible(p, d) for p in distinct_prefills)]
        )
        if prefills:
            self._compatible_groups[name] = DisaggregatedGroup(prefills, decoders)

    def _is_compatible(self, prefill: EndpointBinding, decode: Engine) -> bool:
        return self._revisions.is_compatible(prefill.revision, self.members[decode].revision)

    def _configure(self, server: Server) -> None:
        policy = server.spec.traffic_policy
        self.server, self.model = server, server.spec.model
        is_sglang, connector = server.spec.inference_engine == "SGLang", server.spec.kv_connector
        self.profile = SGLANG if is_sglang else VLLM
        self.transfers_kv = connector is not None and connector.type in ("nixl", "mooncake")
        self._is_disaggregated = server.spec.workload_selector.pd_group is not None
        self.sends_pairs_concurrently = self._is_disaggregated and is_sglang and connector is None
        self.retry = (policy and policy.retry) or DEFAULT_RETRY
        self.timeout = (policy.timeout if policy else None) or None
        self.sticky = policy.session_sticky if policy else None
        self._configure_pool(policy.connection_pool if policy else None)
        self.hold_timeout = (
            self._parse_annotation(HOLD_TIMEOUT_ANNOTATION, parse_hold_timeout) or 0.0
        )
        self.kv_events_port = self._parse_annotation(
            KV_EVENTS_PORT_ANNOTATION, parse_kv_events_port
        )

    def _parse_annotation[T](self, name: str, parse: Callable[[Meta], T]) -> T | None:
        try:
            return parse(self.server.meta)
        except ValueError as error:
            log.error("ignoring %s of %s: %s", name, self.key, error)
            return None

    def _configure_pool(self, spec: ConnectionPoolSpec | None) -> None:
        previous = self.pool
        if spec == (previous.spec if previous else None):
            return
        if previous is not None:
            previous.close()
        self.pool = None
        if spec is not None:
            self.pool = pool = ServerConnectionPool(spec)
            for engine in self.members:
                pool.add_host(engine.connection_pool)

    def _unindex_engine(self, engine: Engine) -> None:
        _, role, name, _ = self.members[engine]
        self.model_index.discard(engine)
        self._asleep.discard(engine)
        self._awake.by_role.discard(role, engine)
        self._healthy.by_role.discard(role, engine)
        if role is not None and name is not None:
            self._changed_groups[name] = self._by_group[name]


def _has_multiple_samples(request: Request) -> bool:
    """SGLang assigns a bootstrap room to each prompt of a list, but not to each sample."""
    is_paired = request.api.generates_tokens and not request.references_stored_response
    return is_paired and request.get_field("n") not in (None, 1, "1")


def check_adapter_support(request: Request, profile: EngineProfile) -> None:
    if not profile.supports_adapters(request.path):
        message = f"on {request.path}, SGLang would use the base model, not the adapter"
        raise build_bad_request_error("unsupported_path", message, param="model")
