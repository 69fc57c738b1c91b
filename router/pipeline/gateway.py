"""Applies a Gateway's listener and an HTTPRoute's rule to a request.

A ModelRoute takes precedence over an HTTPRoute, and only the body shows whether one matches. So a
rule is selected by the request's head, but its filters are deferred if a ModelRoute may serve the
path. A redirect cannot be deferred, so it is skipped wherever it could divert another namespace's
ModelRoute.
"""

import asyncio
from contextlib import suppress
from functools import partial
from random import random
from typing import Final

from router.context import Attempt, FailureKind, RequestContext
from router.engines.backend import ServerBackend
from router.policy.auth.authenticator import authorize_request
from router.protocol.apis import MODELS, STORED_RESPONSE, get_api
from router.protocol.causes import Cause, Reason
from router.protocol.errors import RouterError, build_bad_request_error, quote_truncated
from router.protocol.request import Request
from router.routing.gateway import (
    MAIN_PORT,
    GatewayTable,
    ListenerMatch,
    RouteLookup,
    get_request_hostname,
)
from router.routing.http_rule import HttpRule
from router.routing.matching import CompiledRule, ModelRule, RouteMatcher, Target
from router.routing.targets import TargetSelector

_MAX_UNLISTED_MODEL_LENGTH: Final = 256


def match_listener(
    request: Request, table: GatewayTable, port: int, server_name: str | None
) -> ListenerMatch:
    """Match a listener and a rule. `server_name` is the SNI, or None without listener TLS."""
    lookup = table.get_route_lookup(port, request)
    listener = lookup.listener
    if port != MAIN_PORT:
        if listener is None:
            host = quote_truncated(get_request_hostname(request))
            message = f"no listener on port {port} has the host {host}"
            raise RouterError(404, "route_not_found", message, error_type="route_not_found")
        sni_listener = None if server_name is None else table.find_listener(port, server_name)
        if sni_listener is not (listener if listener.certificate else None):
            host = quote_truncated(get_request_hostname(request))
            message = f"this connection was not opened for the host {host}"
            raise RouterError(421, "misdirected_request", message, error_type="route_not_found")
    rule = select_rule(request, lookup)
    listener_match = ListenerMatch(lookup, rule)
    if rule is None or (rule.targets and rule.path_modifier is None):
        return listener_match
    if rule.redirect is not None:
        _check_host(request, lookup)
    elif not _may_match_model_route(request, rule):
        _check_host(request, lookup)
        if not rule.targets:
            raise _build_invalid_route_error(rule)
        _rewrite_path(request, listener_match, rule)
    return listener_match


def select_rule(request: Request, lookup: RouteLookup) -> HttpRule | None:
    """Return the HTTPRoute rule that applies to the request, if any does."""
    rule = lookup.find_rule(request)
    if rule is not None and would_divert(request, lookup, rule):
        return lookup.find_rule(request, partial(would_divert, request, lookup))
    return rule


def would_divert(request: Request, lookup: RouteLookup, rule: HttpRule) -> bool:
    """Return whether `rule` would act, before the body is read, on another route's request."""
    if rule.redirect is None and rule.path_modifier is None:
        return False
    has_no_model_field = request.api is MODELS or request.api is STORED_RESPONSE
    if not (has_no_model_field or request.has_inference_path):
        return False
    if rule.redirect is None and (has_no_model_field or request.method != "POST"):
        return False
    if not lookup.is_protected(None, rule):
        return False
    return rule.redirect is not None or not _may_match_model_route(request, rule)


def match_gateway_rule(
    context: RequestContext,
    listener_match: ListenerMatch,
    matcher: RouteMatcher,
    targets: TargetSelector,
    now: float,
    evaluated_rules: list[ModelRule] | None = None,
) -> CompiledRule:
    """Return the matching rule of a ModelRoute on the listener, or else the HTTPRoute's."""
    request, rule = context.request, listener_match.rule
    if listener_match.filters_applied and context.rule is not None:
        return context.rule
    routes = listener_match.get_model_routes(matcher.store, request.model)
    if rule is None:
        return matcher.match_rule(request, evaluated_rules, routes)
    if routes:
        with suppress(RouterError):
            return matcher.match_rule(request, evaluated_rules, routes)
    # A dry run, which passes `evaluated_rules`, follows the valid backends if there are any.
    if rule.invalid_backend_share and (
        random() < rule.invalid_backend_share if evaluated_rules is None else not rule.targets
    ):
        _check_model_ownership(request, listener_match.lookup, rule)
        raise _build_invalid_route_error(rule)
    apply_route_filters(context, listener_match, targets, now)
    if request.is_model_unlisted and len(request.model) > _MAX_UNLISTED_MODEL_LENGTH:
        message = f"'model' is over the limit of {_MAX_UNLISTED_MODEL_LENGTH} characters"
        raise build_bad_request_error("invalid_model", message, param="model")
    if context.identity.models is None:
        return rule
    return filter_targets_listing_model(rule, request, targets)


def apply_route_filters(
    context: RequestContext, listener_match: ListenerMatch, targets: TargetSelector, now: float
) -> None:
    """Apply the HTTPRoute's filters to the request, and start its timeout."""
    request, rule = context.request, listener_match.rule
    assert rule is not None
    _check_model_ownership(request, listener_match.lookup, rule)
    listener_match.filters_applied = request.is_model_unlisted = True
    for target in rule.targets:
        if _lists_model(target, request, targets):
            request.is_model_unlisted = False
            break
    if rule.path_modifier is not None and not listener_match.is_rewritten:
        _rewrite_path(request, listener_match, rule)
        request.check_routable()
        authorize_request(context)  # The new path may belong to another API.
    request.host_header = rule.host_header or listener_match.lookup.host_header
    if (edit := rule.request_edit) is not None:
        request.dropped_headers |= edit.dropped_names
        request.uses_engine_key &= b"authorization" not in edit.dropped_names
        request.added_headers = edit.apply_to_lines(request.added_headers)
    apply_response_edit(context, rule)
    if listener_match.deadline is not None and rule.request_timeout:
        remaining = context.started_at + rule.request_timeout - now
        listener_match.deadline.reschedule(asyncio.get_running_loop().time() + remaining)


def apply_response_edit(context: RequestContext, rule: HttpRule) -> None:
    if (edit := rule.response_edit) is not None:
        context.edit_response_headers(edit)


def start_attempt_timer(listener_match: ListenerMatch, attempt: Attempt) -> None:
    """Start the `backendRequest` timeout."""
    if listener_match.attempt_timer is not None:
        listener_match.attempt_timer.cancel()
    if (
        listener_match.filters_applied
        and listener_match.rule is not None
        and (seconds := listener_match.rule.attempt_timeout)
    ):
        loop = asyncio.get_running_loop()
        listener_match.attempt_timer = loop.call_later(
            seconds, _on_attempt_timeout, listener_match, attempt, seconds
        )


def _lists_model(target: Target, request: Request, targets: TargetSelector) -> bool:
    backend = targets.get_backend(target)
    return isinstance(backend, ServerBackend) and bool(backend.model_index.by_model[request.model])


def filter_targets_listing_model(
    rule: HttpRule, request: Request, targets: TargetSelector
) -> CompiledRule:
    """Keep the targets that list the model, for a credential that is limited to some models.

    SGLang accepts any model name.
    """
    if listing_targets := tuple(
        [target for target in rule.targets if _lists_model(target, request, targets)]
    ):
        return CompiledRule(rule.owner, rule.name, listing_targets)
    message = (
        f"no engine behind HTTPRoute {rule.owner} lists model {quote_truncated(request.model)}"
    )
    for target in rule.targets:
        backend = targets.require_backend(target, request)
        if isinstance(backend, ServerBackend) and backend.model_index.unlisted_engines:
            message += ", but not all of them have responded to a poll"
            raise RouterError(503, "not_ready", message, error_type="not_ready")
    raise RouterError(404, "model_not_found", message, error_type="route_not_found", param="model")


def _on_attempt_timeout(listener_match: ListenerMatch, attempt: Attempt, seconds: float) -> None:
    if not attempt.is_committed:
        attempt.interrupt(FailureKind.TIMEOUT, Cause(Reason.RESPONSE_TIMEOUT, seconds))
    elif listener_match.deadline is not None and not listener_match.deadline.expired():
        listener_match.deadline.reschedule(0.0)  # A long response is not an engine failure.


def _may_match_model_route(request: Request, rule: HttpRule) -> bool:
    if request.api is MODELS or request.api is STORED_RESPONSE:
        return True
    if request.method != "POST" or not request.has_inference_path:
        return False
    return (
        get_api(rule.rewrite_path(request)[0]) is not STORED_RESPONSE
    )  # That has no body to read.


def _check_model_ownership(request: Request, lookup: RouteLookup, rule: HttpRule) -> None:
    if request.api is not STORED_RESPONSE and lookup.is_protected(request.model, rule):
        message = (
            f"route not found: no ModelRoute for model {quote_truncated(request.model)}"
            " serves this request,"
            " and the HTTPRoute that matches is not in the namespace that owns the name"
        )
        raise RouterError(404, "route_not_found", message, error_type="route_not_found")
    _check_host(request, lookup)


def _check_host(request: Request, lookup: RouteLookup) -> None:
    if lookup.has_invalid_host:
        message = (
            f"the Host {quote_truncated(request.headers['Host'])} is not a host name and a port"
        )
        raise build_bad_request_error("invalid_http", message)


def _rewrite_path(request: Request, listener_match: ListenerMatch, rule: HttpRule) -> None:
    listener_match.is_rewritten = True
    path, raw_path = rule.rewrite_path(request)
    request.set_path(path, raw_path)


def _build_invalid_route_error(rule: HttpRule) -> RouterError:
    message = (
        f"{rule.name} of HTTPRoute {rule.owner} has an invalid backend or filter, or no backend"
    )
    return RouterError(500, "invalid_route", message, error_type="inference_pool_selection")
