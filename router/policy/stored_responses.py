"""Routes a request that names a stored response to the pod or provider that created it.

An engine keeps the responses of `/v1/responses` in its own memory, and returns them to any caller.
So tenant isolation is enforced here: another tenant's response is reported as not found.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

from datastore.store import Store
from router.context import Attempt, RequestContext
from router.engines.fleet import Fleet
from router.policy.response_locations import Location, ResponseLocations
from router.protocol.errors import (
    RouterError,
    build_bad_request_error,
    build_method_error,
    quote_truncated,
)
from router.protocol.events import DATA_LINE_PATTERN, DECODE_ERRORS
from router.routing.gateway import ListenerMatch
from router.routing.matching import CompiledRule, RouteMatcher, Target

_RESPONSE_PATH = re.compile(r"/v1/responses/([^/]+)(?:/(cancel|input_items))?/?")
_METHODS_BY_ACTION = {None: ("GET", "DELETE"), "cancel": ("POST",), "input_items": ("GET",)}
_PREVIOUS_ID_FIELD = "previous_response_id"
_MAX_TOKEN_COUNT = 1 << 32


@dataclass
class StoredResponses:
    store: Store
    matcher: RouteMatcher
    fleet: Fleet
    locations: ResponseLocations

    async def locate_target(self, context: RequestContext) -> Target:
        """Return the target of a request on `/v1/responses/{id}`, which names no model."""
        request = context.request
        match = _RESPONSE_PATH.fullmatch(request.path)
        if match is None:
            message = f"{quote_truncated(request.path)} is not served"
            raise RouterError(404, "unknown_path", message, error_type="route_not_found")
        response_id, allowed = match[1], _METHODS_BY_ACTION[match[2]]
        if request.method not in allowed:
            raise build_method_error(request.method, request.path, allowed)
        if location := await self.locations.find_location(context.identity.tenant, response_id):
            for rule in self._iter_rules(location.model, context.listener_match):
                if targets := _filter_targets(location, rule.targets):
                    request.model = location.model
                    context.pinned_engine = self.fleet.find_engine(location.engine)
                    return targets[0]
        raise _build_not_found_error(response_id, None)

    def _iter_rules(self, model: str, match: ListenerMatch | None) -> Iterator[CompiledRule]:
        store = self.store
        for route in match.get_model_routes(store, model) if match else store.get_routes(model):
            yield from self.matcher.get_rules(route)
        if match and match.rule:
            yield match.rule

    async def follow_previous_response(
        self, context: RequestContext, targets: Sequence[Target]
    ) -> Sequence[Target]:
        """Restrict a rule's `targets` to the one that created the previous response."""
        context.stores_response = context.request.get_field("store") is not False
        previous_id, tenant = context.request.get_field(_PREVIOUS_ID_FIELD), context.identity.tenant
        if previous_id is None:
            return targets
        if not isinstance(previous_id, str):
            message = f"{_PREVIOUS_ID_FIELD!r} must be a string"
            raise build_bad_request_error("invalid_value", message, param=_PREVIOUS_ID_FIELD)
        location = await self.locations.find_location(tenant, previous_id)
        if location is None:
            if tenant:
                raise _build_not_found_error(previous_id, _PREVIOUS_ID_FIELD)
            return targets
        context.request.inherited_tokens = location.token_count
        engine = context.pinned_engine = self.fleet.find_engine(location.engine)
        backend_keys = {backend.key for backend in self.fleet.engines[engine]} if engine else set()
        engine_targets = [
            target for target in targets if target.key in backend_keys and not target.is_external
        ]
        return engine_targets or _filter_targets(location, targets) or targets

    def record_response(
        self, context: RequestContext, attempt: Attempt, first_bytes: bytes
    ) -> None:
        if (response := _parse_response(first_bytes)) and response.id:
            key, external = attempt.target.key, attempt.target.is_external
            engine = "" if external else attempt.engine.id
            reported_tokens = response.usage.total_tokens if response.usage else None
            token_count = reported_tokens or context.request.estimated_input_tokens
            token_count = min(max(token_count, 0), _MAX_TOKEN_COUNT)
            location = Location(context.request.model, str(key), external, engine, token_count)
            self.locations.record_location(context.identity.tenant, response.id, location)


def _filter_targets(location: Location, targets: Sequence[Target]) -> list[Target]:
    backend = location.backend, location.external
    return [target for target in targets if (str(target.key), target.is_external) == backend]


def _build_not_found_error(response_id: str, param: str | None) -> RouterError:
    message = f"no stored response with id {quote_truncated(response_id)} is known"
    return RouterError(
        404, "response_not_found", message, error_type="route_not_found", param=param
    )


class _TotalUsage(msgspec.Struct):
    total_tokens: int | None = None


class _ResponseSummary(msgspec.Struct):
    id: str | None = None
    usage: _TotalUsage | None = None


class _ResponseOrEvent(_ResponseSummary):
    response: _ResponseSummary | None = None


_FIRST_ID = re.compile(rb'"id"\s*:\s*"([^"\\]{1,256})"')


def _parse_response(first_bytes: bytes) -> _ResponseSummary | None:
    """Return the first response with an id in a body, or in the first events of a stream."""
    for document in DATA_LINE_PATTERN.findall(first_bytes) or [first_bytes]:
        try:
            decoded = msgspec.json.decode(document, type=_ResponseOrEvent)
        except DECODE_ERRORS:
            # Only the start of a very large response is buffered, and engines put the id first.
            if match := _FIRST_ID.search(document, 0, 4096):
                return _ResponseSummary(match[1].decode(errors="replace"))
        else:
            if (response := decoded.response or decoded).id:
                return response
    return None
