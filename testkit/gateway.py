"""Builders of minimal Gateway API objects, and a client that resolves every host to loopback."""

import socket
from base64 import b64encode
from pathlib import Path

import aiohttp
import yaml

from datastore.gateway.gateway import DEFAULT_CONTROLLER, GATEWAY, GATEWAY_CLASS, REFERENCE_GRANT
from datastore.gateway.http_route import HTTP_ROUTE
from datastore.gateway.pool import INFERENCE_POOL
from testkit.manifests import build_manifest

GATEWAY_CLASS_NAME = "kthena-router"
GATEWAY_FLAGS = ("--enable-gateway-api", "--enable-gateway-api-inference-extension")


def load_upstream_crds():
    files = sorted((Path(__file__).parent / "gateway_crds").glob("*.yaml"))
    return [yaml.load(file.read_text(), yaml.CSafeLoader) for file in files]


def build_gateway_class(name=GATEWAY_CLASS_NAME, controller=DEFAULT_CONTROLLER, **spec):
    return build_manifest(GATEWAY_CLASS, name, {"controllerName": controller, **spec})


def build_listener(name, port, hostname=None, *, secret=None, namespaces=None, kinds=None, **spec):
    """Build a listener. It is HTTPS if `secret`, a name or a reference, is given."""
    fields = {"name": name, "port": port, "protocol": "HTTPS" if secret else "HTTP"}
    if secret:
        fields["tls"] = {"certificateRefs": [{"name": secret} if type(secret) is str else secret]}
    allowed = {"namespaces": namespaces, "kinds": kinds}
    fields["allowedRoutes"] = {name: value for name, value in allowed.items() if value}
    return fields | ({"hostname": hostname} if hostname else {}) | spec


def build_gateway(name, *listeners, **spec):
    return build_manifest(
        GATEWAY, name, {"gatewayClassName": GATEWAY_CLASS_NAME, "listeners": [*listeners], **spec}
    )


def build_pool(name, *ports, **spec):
    """Build an InferencePool that selects `app: name`."""
    targets = [{"number": port} for port in ports]
    selector = {"matchLabels": {"app": name}}
    return build_manifest(
        INFERENCE_POOL, name, {"selector": selector, "targetPorts": targets, **spec}
    )


def build_pool_ref(name, **reference):
    return {"group": INFERENCE_POOL.group, "kind": INFERENCE_POOL.name, "name": name, **reference}


def build_route_rule(*backends, when=(), filters=(), **spec):
    """Build a rule. A backend is a pool name or a reference. `when` is one or more matches."""
    matches = [when] if isinstance(when, dict) else list(when)
    references = [
        build_pool_ref(backend) if isinstance(backend, str) else backend for backend in backends
    ]
    fields = {"backendRefs": references, "matches": matches, "filters": list(filters)}
    return {name: value for name, value in fields.items() if value} | spec


def build_match(prefix=None, *, exact=None, regex=None, headers=(), query=(), **spec):
    for type, value in ("PathPrefix", prefix), ("Exact", exact), ("RegularExpression", regex):
        if value is not None:
            spec["path"] = {"type": type, "value": value}
    for field_name, pairs in ("headers", headers), ("queryParams", query):
        if pairs:
            spec[field_name] = build_name_values(pairs)
    return spec


def build_name_values(pairs):
    return [{"name": name, "value": value} for name, value in pairs.items()]


def build_filter(type, **spec):
    field_name = "urlRewrite" if type == "URLRewrite" else type[0].lower() + type[1:]
    return {"type": type, field_name: spec}


def build_prefix_modifier(value):
    return {"type": "ReplacePrefixMatch", "replacePrefixMatch": value}


def build_full_path_modifier(value):
    return {"type": "ReplaceFullPath", "replaceFullPath": value}


def build_http_route(name, *rules, parents=("edge",), **spec):
    """Build an HTTPRoute. A parent is a Gateway name or a reference."""
    references = [{"name": parent} if isinstance(parent, str) else parent for parent in parents]
    return build_manifest(
        HTTP_ROUTE, name, {"parentRefs": references, "rules": list(rules), **spec}
    )


def build_reference_grant(name, kind, namespace, /, **target):
    source = {"group": kind.group, "kind": kind.name, "namespace": namespace}
    return build_manifest(REFERENCE_GRANT, name, {"from": [source], "to": [target]}) | {
        "apiVersion": f"{REFERENCE_GRANT.group}/v1"
    }


def build_tls_secret(name, certificate):
    """Build a TLS Secret from a `certificate` issued by trustme."""
    pems = {"tls.crt": certificate.cert_chain_pems[0], "tls.key": certificate.private_key_pem}
    data = {key: b64encode(pem.bytes()).decode() for key, pem in pems.items()}
    head = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}}
    return head | {"type": "kubernetes.io/tls", "data": data}


class _LoopbackResolver(aiohttp.abc.AbstractResolver):
    async def resolve(self, host, port=0, family=socket.AF_INET):
        address = {"host": "127.0.0.1", "port": port, "family": socket.AF_INET}
        return [{"hostname": host, "proto": 0, "flags": 0, **address}]

    async def close(self):
        pass


def create_loopback_session(**connector):
    """Create a client session that resolves every host name to 127.0.0.1."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(resolver=_LoopbackResolver(), **connector)
    )
