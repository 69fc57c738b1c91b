"""Accepts each GatewayClass whose `controllerName` is this controller's."""

from typing import override

from controller.routing.gateway.status import (
    ACCEPTED,
    GatewayStatus,
    UnmanagedStatus,
    build_true_condition,
)
from controller.routing.reconciler import RoutingReconciler, build_invalid_spec_condition
from controller.runtime.conditions import Condition, Status
from datastore.gateway.gateway import OTHER_CONTROLLER, GatewayClassSpec
from datastore.meta import Meta
from datastore.spec import Problem

INVALID_PARAMETERS = "InvalidParameters"

# `Gateway` and `HTTPRoute` are not listed. They denote the whole Core profile, which requires
# Service backends and an address per Gateway.
_GATEWAY_FEATURES = (
    *("GatewayHTTPListenerIsolation", "GatewayHTTPSListenerDetectMisdirectedRequests"),
    *("GatewayPort8080", "ReferenceGrant"),
)
_HTTP_ROUTE_FEATURES = (
    *("MethodMatching", "QueryParamMatching", "ParentRefPort", "NamedRouteRule"),
    *("HostRewrite", "PathRewrite", "ResponseHeaderModification"),
    *("PathRedirect", "PortRedirect", "SchemeRedirect", "RequestTimeout", "BackendTimeout"),
    *(f"{code}RedirectStatusCode" for code in (303, 307, 308)),
)


class GatewayClassReconciler(RoutingReconciler[GatewayClassSpec]):
    readiness_condition = ACCEPTED

    @override
    def apply(self, meta: Meta, spec: GatewayClassSpec) -> Status:
        assert self.inputs.gateway_api
        options = self.inputs.gateway_api.options
        if spec.controller_name != options.controller_name:
            message = f"Its controller is {spec.controller_name}"
            return UnmanagedStatus((Condition(ACCEPTED, False, OTHER_CONTROLLER, message),))
        if spec.parameters_ref:
            message = "This controller takes no parameters; remove spec.parametersRef"
            return GatewayStatus((Condition(ACCEPTED, False, INVALID_PARAMETERS, message),))
        route_features = (
            f"HTTPRoute{name}" for name in _HTTP_ROUTE_FEATURES if options.inference_extension
        )
        features = [{"name": name} for name in sorted([*_GATEWAY_FEATURES, *route_features])]
        accepted = build_true_condition(ACCEPTED, "Its Gateways are served by inferlane")
        return GatewayStatus((accepted,), {"supportedFeatures": features})

    @override
    def build_invalid_status(self, problems: tuple[Problem, ...]) -> Status:
        return UnmanagedStatus((build_invalid_spec_condition(ACCEPTED, problems),))
