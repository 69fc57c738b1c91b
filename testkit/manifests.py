"""Builders of minimal valid manifests, as dicts, for tests to modify."""

from base64 import b64encode

from datastore.adapter import MODEL_ADAPTER
from datastore.provider import EXTERNAL_MODEL_PROVIDER
from datastore.route import MODEL_ROUTE
from datastore.secret import CREDENTIAL_LABEL
from datastore.server import MODEL_SERVER


def build_manifest(kind, name, spec, **metadata):
    type_meta = {"apiVersion": kind.api_version, "kind": kind.name}
    return {**type_meta, "metadata": {"name": name, **metadata}, "spec": spec}


def build_model_route(name, *servers, **spec):
    """Build a route from the model `name` to `servers`, by default the server `name`."""
    targets = [{"modelServerName": server} for server in servers or [name]]
    spec = {"modelName": name, "rules": [{"targetModels": targets}], **spec}
    return build_manifest(MODEL_ROUTE, name, spec)


def build_model_server(name, labels=None, port=8000, **spec):
    """Build a ModelServer that selects `labels`, by default `app: name`."""
    base = {
        "inferenceEngine": "vLLM",
        "workloadSelector": {"matchLabels": {"app": name} if labels is None else labels},
        "workloadPort": {"port": port},
    }
    return build_manifest(MODEL_SERVER, name, base | spec)


def build_model_adapter(name, server="demo", **spec):
    """Build a ModelAdapter that loads `name` from `org/name`."""
    base = {"modelServerName": server, "adapterName": name, "source": f"org/{name}"}
    return build_manifest(MODEL_ADAPTER, name, base | spec)


def build_static_server(server, /, **engines):
    """Build a ModelServer with `engines` as its `spec.endpoints`, by name."""
    endpoints = [
        {"name": name, "address": engine.host, "port": engine.port}
        for name, engine in engines.items()
    ]
    return build_manifest(MODEL_SERVER, server, {"inferenceEngine": "vLLM", "endpoints": endpoints})


def build_provider(name, url="https://127.0.0.1:1", secret=None, **spec):
    """Build a provider whose credential is the key `token` of `secret`, if given."""
    auth = {"auth": {"secretRef": {"name": secret, "key": "token"}}} if secret else {}
    return build_manifest(EXTERNAL_MODEL_PROVIDER, name, {"baseURL": url} | auth | spec)


def build_provider_secret(name, value, key="token", labelled=True):
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "labels": {CREDENTIAL_LABEL: "true"} if labelled else {}},
        "data": {key: b64encode(value.encode()).decode()},
    }


def build_pod(name, labels, **metadata):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels, **metadata},
        "spec": {"containers": [{"name": "engine", "image": "engine"}]},
    }


def build_pod_status(ip="127.0.0.1", ready=True, phase="Running"):
    """Build a kubelet's status report, as a merge patch for the `status` subresource."""
    conditions = [{"type": "Ready", "status": str(ready)}]
    return {
        "status": {"phase": phase, "podIP": ip, "podIPs": [{"ip": ip}], "conditions": conditions}
    }


async def start_pod(cluster, name, labels, ip="127.0.0.1", ready=True, **metadata):
    await cluster.create(build_pod(name, labels, **metadata))
    return await cluster.patch("Pod", name, build_pod_status(ip, ready), subresource="status")


def with_annotations(document, **annotations):
    """Copy `document` with annotations: `hold_timeout="1s"` sets `inferlane/hold-timeout`."""
    prefixed = {f"inferlane/{name.replace('_', '-')}": value for name, value in annotations.items()}
    return document | {"metadata": document["metadata"] | {"annotations": prefixed}}


def with_namespace(namespace, *documents):
    return [
        document | {"metadata": document["metadata"] | {"namespace": namespace}}
        for document in documents
    ]
