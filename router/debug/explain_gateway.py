"""The part of `explain` that precedes the body: the Gateway's listener and its HTTPRoutes."""

from typing import NamedTuple

from datastore.gateway.http_route import HTTP_ROUTE
from router.debug.inventory import ResourceInventory
from router.debug.views import RuleView
from router.pipeline.gateway import match_listener, select_rule, would_divert
from router.protocol.errors import RouterError
from router.protocol.request import Request
from router.proxy.gateway import GatewayServer
from router.routing.gateway import MAIN_PORT, ListenerMatch, get_request_hostname
from router.routing.http_rule import HttpRule

_MAX_MISMATCHES = 10


class ListenerExplanation(NamedTuple):
    listener_match: ListenerMatch | None = None
    rules: tuple[RuleView, ...] = ()
    """The HTTPRoute rules that were evaluated."""
    summary: str = ""
    """Set if the request is redirected or rejected before its body is read."""


def explain_listener(
    request: Request, port: int, gateways: GatewayServer | None, inventory: ResourceInventory
) -> ListenerExplanation:
    if gateways is None:
        summary = "A port requires a router with --enable-gateway-api." if port else ""
        return ListenerExplanation(summary=summary)
    host, port = get_request_hostname(request), MAIN_PORT if port == gateways.main_port else port
    lookup = gateways.table.get_route_lookup(port, request)
    rules: tuple[RuleView, ...] = ()
    for match in lookup.list_matches():
        mismatch, route = match.find_mismatch(request), f"HTTPRoute {match.rule.owner}"
        if mismatch is None and would_divert(request, lookup, match.rule):
            mismatch = "it would divert the ModelRoutes of another namespace"
        if mismatch is None or len(rules) < _MAX_MISMATCHES:
            rules += (RuleView(route=route, rule=match.rule.name, mismatch=mismatch),)
        if mismatch is None:
            break
    is_tls = bool(lookup.listener and lookup.listener.certificate)
    try:
        listener_match = match_listener(request, gateways.table, port, host if is_tls else None)
    except RouterError as error:
        if error.code == "invalid_route" and (rule := select_rule(request, lookup)):
            return ListenerExplanation(None, rules, describe_invalid_rule(rule, inventory))
        return ListenerExplanation(None, rules, f"{error.status}: {error}.")
    if (rule := listener_match.rule) and rule.redirect:
        url = rule.build_redirect_location(
            request, "https" if is_tls else "http", host, port or gateways.main_port
        )
        return ListenerExplanation(None, rules, f"{rule.redirect.status_code}: redirect to {url}")
    return ListenerExplanation(listener_match, rules)


def describe_invalid_rule(rule: HttpRule, inventory: ResourceInventory) -> str:
    readiness, share = inventory.get_readiness(HTTP_ROUTE, rule.owner), rule.invalid_backend_share
    cause = "the rule has no backend" if readiness.ready else readiness.message
    return f"500{f' for {share:.0%} of requests' * (share < 1)}: {cause}."
