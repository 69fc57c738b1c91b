"""Opens the listeners of each Gateway, and reports the status of each.

All Gateways share the router's addresses, so listeners of different Gateways can conflict.
"""

import math
import ssl
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from ipaddress import ip_address
from typing import Any, NamedTuple, override

from controller.kube.pem import load_key_pair
from controller.kube.resources import Json
from controller.routing.gateway.classes import INVALID_PARAMETERS
from controller.routing.gateway.conflicts import PortListeners
from controller.routing.gateway.shared import get_class_name
from controller.routing.gateway.status import (
    ACCEPTED,
    PROGRAMMED,
    REF_NOT_PERMITTED,
    RESOLVED_REFS,
    UNSUPPORTED_PROTOCOL,
    UNSUPPORTED_VALUE,
    ConditionsEntry,
    GatewayStatus,
    UnmanagedStatus,
    build_true_condition,
)
from controller.routing.reconciler import RoutingReconciler
from controller.runtime.conditions import Condition, Status, format_truncated_list
from controller.runtime.controller import POLL_INTERVAL, ReconcileContext, Result
from datastore.cache import Cache
from datastore.gateway.gateway import (
    GATEWAY,
    OTHER_CONTROLLER,
    PROTOCOLS,
    TLS_SECRET,
    Gateway,
    GatewayAddress,
    GatewayClassSpec,
    GatewaySpec,
    KeyPair,
    ListenerSpec,
    RecordedListeners,
)
from datastore.gateway.listener import ListenerId
from datastore.kind import Kind, Resource
from datastore.meta import Key

INVALID = "Invalid"
LISTENERS_NOT_VALID = "ListenersNotValid"
UNSUPPORTED_ADDRESS = "UnsupportedAddress"
ADDRESS_NOT_ASSIGNED = "AddressNotAssigned"
ADDRESS_NOT_USABLE = "AddressNotUsable"
CLASS_NOT_FOUND = "ClassNotFound"
PENDING = "Pending"

PORT_UNAVAILABLE = "PortUnavailable"
INVALID_CERTIFICATE_REF = "InvalidCertificateRef"
INVALID_ROUTE_KINDS = "InvalidRouteKinds"

KEY_PAIR_CACHE = "TLS Secret"
"""The cache name of TLS Secrets."""


class ListenerStatus(NamedTuple):
    """The validation result of one listener."""

    spec: ListenerSpec
    kinds: Sequence[Kind[Any]]
    accepted: Condition
    resolved: Condition
    conflicted: Condition
    certificate: ssl.SSLContext | None = None
    secret_denied: bool = False
    """The router cannot read the namespace of its Secret, as `resolved` explains."""

    @property
    def error(self) -> str:
        """Why it cannot serve, or "". One unsupported route kind does not disable the others."""
        if not self.accepted.status:
            return self.accepted.message
        is_certificate_missing = self.spec.protocol == "HTTPS" and not self.certificate
        return self.resolved.message if is_certificate_missing or not self.kinds else ""


@dataclass
class _SslContextCache:
    """Caches SSL contexts, since each route attachment reconciles the Gateway again."""

    contexts: dict[KeyPair, ssl.SSLContext | str] = field(default_factory=dict)


class GatewayReconciler(RoutingReconciler[GatewaySpec]):
    readiness_condition = PROGRAMMED

    @override
    def set_up_watches(self) -> None:
        assert self.inputs.gateway_api
        self._api = api = self.inputs.gateway_api
        self._key_pairs: Cache[KeyPair] = self.inputs.caches[KEY_PAIR_CACHE]
        self._by_port = api.gateways.add_index(_get_ports)
        by_secret, controller = api.gateways.add_index(_iter_secret_keys), self.controller
        controller.watches(
            self._key_pairs, lambda key, _: (other.meta.key for other in by_secret[key])
        )
        controller.watches(
            api.gateways,
            lambda _, gateway: (
                other.meta.key for port in _get_ports(gateway) for other in self._by_port[port]
            ),
        )
        controller.watches(api.classes, lambda *_: api.gateways.keys())
        controller.watches(api.grants, lambda *_: api.gateways.keys())
        controller.watches(
            api.namespaces, lambda key, _: (other for other in api.gateways if other[0] == key.name)
        )
        api.attached.on_change(controller.enqueue_key)
        self.inputs.secret_access.on_change(controller.enqueue_all)

    @override
    async def reconcile(self, resource: Resource[GatewaySpec], context: ReconcileContext) -> Result:
        api, key, spec = self._api, resource.meta.key, resource.spec
        if not api.is_managed(resource):
            self.on_removed(key)
            was_managed = isinstance(context.last_status, GatewayStatus)
            class_exists = api.get_class(resource) is not None
            return Result(
                _build_unmanaged_status(get_class_name(resource), class_exists, was_managed)
            )
        rejection = self._validate_gateway(resource)
        cache, contexts = context.get_state(_SslContextCache), dict[KeyPair, ssl.SSLContext | str]()
        listener_statuses, serving, requeue_after = [], [], math.inf
        for listener in spec.listeners if spec else ():
            listener_status = self._validate_listener(resource, listener, cache.contexts, contexts)
            if not (rejection or listener_status.error) and (
                cause := api.options.ports.open_port(listener.port)
            ):
                unavailable = Condition(ACCEPTED, False, PORT_UNAVAILABLE, cause)
                listener_status = listener_status._replace(accepted=unavailable)
                requeue_after = POLL_INTERVAL
            if not (rejection or listener_status.error):
                built = api.build_listener(key, listener)
                serving.append(replace(built, certificate=listener_status.certificate))
            listener_statuses.append(listener_status)
        cache.contexts = contexts
        denied = (result for result in listener_statuses if result.secret_denied)
        self.log_warnings(
            key, [f"listener {result.spec.name}: {result.resolved.message}" for result in denied]
        )
        served = Gateway(resource.meta, spec, tuple(serving)) if spec and not rejection else None
        api.served.put(key, served)
        status = build_status(
            rejection, listener_statuses, api.attached[key], api.options.addresses
        )
        return Result(status, requeue_after)

    def _validate_gateway(self, gateway: Resource[GatewaySpec]) -> Condition | None:
        return validate_gateway(gateway, self._api.get_class(gateway), self._api.options.addresses)

    def _validate_listener(
        self,
        resource: Resource[GatewaySpec],
        spec: ListenerSpec,
        cached_contexts: Mapping[KeyPair, ssl.SSLContext | str],
        used_contexts: dict[KeyPair, ssl.SSLContext | str],
    ) -> ListenerStatus:
        own_port, kinds = self._api.options.own_port, self._api.get_allowed_kinds(spec)
        gateway, rank = resource.meta.key, self._rank_listener(resource, spec)
        other_listeners = {
            ListenerId(other.meta.key, listener.name): listener
            for other in self._by_port[spec.port]
            if other.spec and self._api.is_managed(other) and not self._validate_gateway(other)
            for listener in other.spec.listeners
            if listener.port == spec.port
            and not check_listener_support(listener, own_port)
            and (
                other.meta.key[0] == gateway.namespace
                or self._rank_listener(other, listener) < rank
            )
        }
        rejection = check_listener_support(spec, own_port)
        conflicted = PortListeners({} if rejection else other_listeners).find_conflict(
            ListenerId(gateway, spec.name), spec
        )
        if conflicted.status:
            rejection = replace(conflicted, type=ACCEPTED, status=False)
        accepted = rejection or build_true_condition(ACCEPTED, "The listener is valid")
        listener_status = ListenerStatus(
            spec, kinds, accepted, _validate_route_kinds(spec, kinds), conflicted
        )
        if spec.protocol != "HTTPS":
            return listener_status
        if isinstance(key := self._resolve_secret_key(gateway, spec), Condition):
            return listener_status._replace(resolved=key)
        if (pair := self._key_pairs.get(key)) is None:
            denial = self.inputs.secret_access.explain_denial(KEY_PAIR_CACHE, key)
            message = denial or f"Secret {key} does not exist, or is not of the type {TLS_SECRET}"
            missing = Condition(RESOLVED_REFS, False, INVALID_CERTIFICATE_REF, message)
            return listener_status._replace(resolved=missing, secret_denied=bool(denial))
        context = used_contexts[pair] = (
            used_contexts.get(pair) or cached_contexts.get(pair) or _load_ssl_context(pair)
        )
        if isinstance(context, str):
            invalid = Condition(RESOLVED_REFS, False, INVALID_CERTIFICATE_REF, context)
            return listener_status._replace(resolved=invalid)
        return listener_status._replace(certificate=context)

    def _rank_listener(
        self, gateway: Resource[GatewaySpec], spec: ListenerSpec
    ) -> tuple[bool, bool, str, Key]:
        """Rank conflicting listeners of different namespaces. The lowest rank keeps serving.

        That is the listener that had the port and hostname first, so an edit of an older Gateway
        cannot take them. Its status records this for other replicas, and across restarts.
        """
        meta, recorded = gateway.meta, gateway.recorded_status
        is_recorded = isinstance(recorded, RecordedListeners) and recorded.is_unconflicted(
            spec.name, meta.generation
        )
        served = self._api.served.get(meta.key)
        is_serving = served is not None and any(
            (listener.port, listener.hostname, bool(listener.certificate))
            == (spec.port, spec.hostname, spec.protocol == "HTTPS")
            for listener in served.listeners
        )
        return not is_recorded, not is_serving, meta.creation_timestamp, meta.key

    def _resolve_secret_key(self, gateway: Key, spec: ListenerSpec) -> Key | Condition:
        references = spec.tls.certificate_refs if spec.tls else ()
        reason, message = INVALID_CERTIFICATE_REF, "tls.certificateRefs must name one Secret"
        if [(reference.group, reference.kind) for reference in references] == [("", "Secret")]:
            key = references[0].get_key(gateway.namespace)
            if self._api.permits(GATEWAY, gateway.namespace, references[0]):
                return key
            reason, message = REF_NOT_PERMITTED, f"No ReferenceGrant allows Secret {key}"
        return Condition(RESOLVED_REFS, False, reason, message)


def validate_gateway(
    gateway: Resource[GatewaySpec], gateway_class: GatewayClassSpec | None, addresses: Sequence[str]
) -> Condition | None:
    """Return the false `Accepted` or `Programmed` that disables all of its listeners, if any."""
    spec = gateway.spec
    problems = list(spec.find_unsupported_features() if spec else gateway.problems)
    if spec is None or problems:
        return Condition(
            ACCEPTED, False, INVALID, format_truncated_list(list(map(str, problems)), "; ")
        )
    if spec.infrastructure.parameters_ref or (gateway_class and gateway_class.parameters_ref):
        message = "This controller takes no parametersRef, on a Gateway or on its class"
        return Condition(ACCEPTED, False, INVALID_PARAMETERS, message)
    available = list(map(_parse_address, addresses))
    for requested in spec.addresses:
        if requested.type not in ("IPAddress", "Hostname"):
            message = f"Addresses of the type {requested.type} are not supported"
            return Condition(ACCEPTED, False, UNSUPPORTED_ADDRESS, message)
        if not any(
            address.type == requested.type and requested.value in ("", address.value)
            for address in available
        ):
            reason = ADDRESS_NOT_USABLE if requested.value else ADDRESS_NOT_ASSIGNED
            message = f"--gateway-address names no {requested.type} {requested.value}".rstrip()
            return Condition(PROGRAMMED, False, reason, message)
    return None


def build_status(
    rejection: Condition | None,
    listener_statuses: Sequence[ListenerStatus],
    attached: Mapping[str, int],
    addresses: Sequence[str],
) -> Status:
    errors = format_truncated_list(
        [f"{result.spec.name}: {result.error}" for result in listener_statuses if result.error],
        "; ",
    )
    serving = [
        f"{result.spec.protocol} {result.spec.hostname}:{result.spec.port}"
        for result in listener_statuses
        if not result.error
    ]
    accepted = build_true_condition(ACCEPTED, "Every listener is valid")
    if errors:
        accepted = Condition(ACCEPTED, bool(serving), LISTENERS_NOT_VALID, errors)
    if rejection and rejection.type == ACCEPTED:
        accepted = rejection
    programmed = build_true_condition(
        PROGRAMMED, f"Serves {format_truncated_list(serving)}{errors and f'; but {errors}'}"
    )
    if not accepted.status:
        programmed = Condition(PROGRAMMED, False, INVALID, accepted.message)
    elif rejection:
        programmed = rejection
    listeners = [
        _build_listener_entry(item, attached.get(item.spec.name, 0), rejection)
        for item in listener_statuses
    ]
    status_addresses = [
        _parse_address(item).model_dump() for item in addresses if programmed.status
    ]
    fields = {"addresses": status_addresses} if status_addresses else {}
    return GatewayStatus((accepted, programmed), fields, listeners)


def _build_unmanaged_status(
    gateway_class_name: str, class_exists: bool, was_managed: bool
) -> Status:
    """Build the status of an unmanaged Gateway. Without a class, no other controller resets it."""
    if class_exists:
        message = f"GatewayClass {gateway_class_name} belongs to another controller"
        return UnmanagedStatus((Condition(PROGRAMMED, False, OTHER_CONTROLLER, message),))
    message = f"GatewayClass {gateway_class_name} does not exist"
    programmed = Condition(PROGRAMMED, False, CLASS_NOT_FOUND, message)
    if was_managed:
        return GatewayStatus((Condition(ACCEPTED, None, PENDING, message), programmed))
    return UnmanagedStatus((programmed,))


def _build_listener_entry(
    listener_status: ListenerStatus, attached: int, rejection: Condition | None
) -> ConditionsEntry:
    programmed = build_true_condition(PROGRAMMED, f"Listening on port {listener_status.spec.port}")
    if cause := listener_status.error or (rejection.message if rejection else ""):
        programmed = Condition(PROGRAMMED, False, INVALID, cause)
    fields: Json = {"name": listener_status.spec.name, "attachedRoutes": attached}
    fields["supportedKinds"] = [
        {"group": kind.group, "kind": kind.name} for kind in listener_status.kinds
    ]
    conditions = (listener_status.accepted, listener_status.resolved, programmed)
    return ConditionsEntry(fields, (*conditions, listener_status.conflicted))


def check_listener_support(spec: ListenerSpec, own_port: int) -> Condition | None:
    if spec.protocol not in PROTOCOLS:
        message = f"The protocol {spec.protocol} is not supported, only HTTP and HTTPS"
        return Condition(ACCEPTED, False, UNSUPPORTED_PROTOCOL, message)
    if spec.tls and (spec.tls.options or spec.tls.mode != "Terminate"):
        message = "tls.options and the mode Passthrough are not supported"
        return Condition(ACCEPTED, False, UNSUPPORTED_VALUE, message)
    if spec.protocol == "HTTPS" and spec.port == own_port:
        message = f"Port {own_port} is the router's --port, whose TLS is set by --tls-cert"
        return Condition(ACCEPTED, False, PORT_UNAVAILABLE, message)
    return None


def _validate_route_kinds(spec: ListenerSpec, kinds: Sequence[Kind[Any]]) -> Condition:
    supported = {(kind.group, kind.name) for kind in kinds}
    requested = spec.allowed_routes.kinds
    if unknown := [
        f"{kind.kind}.{kind.group}"
        for kind in requested
        if (kind.group, kind.kind) not in supported
    ]:
        message = f"Not served: {format_truncated_list(unknown)}"
        return Condition(RESOLVED_REFS, False, INVALID_ROUTE_KINDS, message)
    return build_true_condition(RESOLVED_REFS, "Every reference is resolved")


def _load_ssl_context(pair: KeyPair) -> ssl.SSLContext | str:
    """Return an SSL context for `pair`, or an error message."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    try:
        load_key_pair(context, pair.certificate, pair.key)
    except ssl.SSLError:
        return "The Secret's tls.crt and tls.key must be unencrypted PEM, and belong together"
    return context


def _parse_address(address: str) -> GatewayAddress:
    try:
        return GatewayAddress(value=str(ip_address(address)))
    except ValueError:
        return GatewayAddress(type="Hostname", value=address)


def _get_ports(gateway: Resource[GatewaySpec]) -> set[int]:
    return {listener.port for listener in gateway.spec.listeners} if gateway.spec else set()


def _iter_secret_keys(gateway: Resource[GatewaySpec]) -> Iterator[Key]:
    for listener in gateway.spec.listeners if gateway.spec else ():
        for reference in listener.tls.certificate_refs if listener.tls else ():
            yield reference.get_key(gateway.meta.key.namespace)
