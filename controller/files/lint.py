"""The warnings of `inferlane check`: valid manifests that are probably mistakes.

A missing object may exist in the cluster, and an unsupported field may be meant for another
implementation, so neither is an error. Lookups use indexes, since files can contain thousands of
objects.
"""

from collections import defaultdict
from collections.abc import Iterator
from unicodedata import is_normalized

from controller.files.manifest_set import Finding, LocatedManifest, ManifestSet
from controller.routing.gateway.offline import OfflineGateways
from controller.routing.ownership import NameArbiter, NameClaimant
from datastore.adapter import MODEL_ADAPTER
from datastore.gateway.gateway import GATEWAY, PROTOCOLS
from datastore.gateway.http_route import HTTP_ROUTE
from datastore.gateway.pool import INFERENCE_POOL
from datastore.manifests import Manifest
from datastore.meta import Key, Meta
from datastore.provider import EXTERNAL_MODEL_PROVIDER
from datastore.route import FALLBACK_ANNOTATION, MODEL_ROUTE, ModelRouteSpec, get_fallback_names
from datastore.server import MODEL_SERVER
from datastore.spec import Problem
from datastore.store import Store
from datastore.suggestions import NameSuggester
from datastore.text import describe_invisible
from datastore.workloads.unknown_fields import find_ignored_fields, find_unknown_template_fields

# Strings in these kinds' specs are compared with values from clients and engines.
_MATCHED_KINDS = {
    kind.name
    for kind in (MODEL_ROUTE, MODEL_SERVER, MODEL_ADAPTER, EXTERNAL_MODEL_PROVIDER, HTTP_ROUTE)
}


class ManifestLinter:
    def __init__(self, manifest_set: ManifestSet) -> None:
        """`manifest_set` must have no errors."""
        self._objects = manifest_set.objects
        self._gateways = OfflineGateways(
            located.manifest for located in manifest_set.objects.values()
        )
        self._name_arbiter = NameArbiter(Store())
        self._routes: dict[Key, ModelRouteSpec] = {}
        self._object_names: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        """By kind and namespace."""
        self._suggestions: dict[tuple[tuple[str, ...], str], NameSuggester] = {}
        self._routed_names: defaultdict[str, set[str]] = defaultdict(set)
        """The model and adapter names of each namespace's routes."""
        self._first_adapters: dict[tuple[str, str, str], str] = {}
        """The first ModelAdapter for each namespace, server and adapter name."""
        for (kind, key), located in sorted(manifest_set.objects.items(), key=lambda item: item[0]):
            self._object_names[kind, key.namespace].append(key.name)
            if kind == MODEL_ADAPTER.name:
                self._first_adapters.setdefault(_get_adapter_identity(located.manifest), key.name)
            elif kind == MODEL_ROUTE.name:
                self._add_route(located.manifest)
        while not self._name_arbiter.is_resolved:
            self._name_arbiter.resolve_next_name()

    def list_findings(self) -> Iterator[Finding]:
        for located in self._objects.values():
            yield from (
                located.build_finding(*problem) for problem in self._check_manifest(located)
            )

    def _add_route(self, manifest: Manifest) -> None:
        route = MODEL_ROUTE.parse(manifest.body)
        assert route.spec
        self._routes[manifest.key] = spec = route.spec
        self._routed_names[manifest.key.namespace].update((spec.model_name, *spec.lora_adapters))
        self._name_arbiter.put(
            manifest.key, NameClaimant.from_route(route, self._gateways.list_scopes(route))
        )

    def _check_manifest(self, located: LocatedManifest) -> Iterator[Problem]:
        manifest = located.manifest
        yield from find_unknown_template_fields(manifest.kind, manifest.body)
        yield from find_ignored_fields(manifest.kind, manifest.body)
        if manifest.kind in _MATCHED_KINDS:
            yield from _check_text(located)
        match manifest.kind:
            case GATEWAY.name:
                yield from _check_gateway(manifest)
            case INFERENCE_POOL.name:
                pool = INFERENCE_POOL.parse(manifest.body).spec
                if pool and pool.unsupported_reason:
                    yield Problem(("spec", "appProtocol"), pool.unsupported_reason)
            case HTTP_ROUTE.name:
                yield from self._check_http_route(manifest)
            case MODEL_ADAPTER.name:
                yield from self._check_adapter(manifest)
            case MODEL_ROUTE.name:
                yield from self._check_route(manifest)
        yield from self._gateways.iter_warnings(manifest)

    def _check_route(self, manifest: Manifest) -> Iterator[Problem]:
        spec, namespace = self._routes[manifest.key], manifest.key.namespace
        ownership = self._name_arbiter.routes[manifest.key]
        for name in sorted(ownership.lost):
            field = "modelName" if name == spec.model_name else "loraAdapters"
            yield Problem(("spec", field), ownership.describe_loss(name))
        for name in get_fallback_names(Meta.from_document(manifest.body)):
            if warning := self._check_fallback(spec, Key(namespace, name)):
                yield Problem(("metadata", "annotations", FALLBACK_ANNOTATION), warning)
        for index, rule in enumerate(spec.rules):
            for target_index, target in enumerate(rule.target_models):
                backend = MODEL_SERVER if target.model_server_name else EXTERNAL_MODEL_PROVIDER
                key = Key(
                    namespace, target.model_server_name or target.external_model_provider_name
                )
                if (backend.name, key) not in self._objects:
                    path = ("spec", "rules", index, "targetModels", target_index)
                    yield Problem(path, self._describe_missing(key, backend.name))

    def _check_fallback(self, spec: ModelRouteSpec, key: Key) -> str | None:
        kinds = MODEL_SERVER.name, EXTERNAL_MODEL_PROVIDER.name
        is_server, is_provider = ((kind, key) in self._objects for kind in kinds)
        for target in (target for rule in spec.rules for target in rule.target_models):
            names = target.model_server_name, target.external_model_provider_name
            if key.name in names and not target.weight:
                return f"{key.name} has weight 0 in a rule, and gets none of that rule's requests"
        if not (is_server or is_provider):
            return self._describe_missing(key, *kinds)
        if is_server and is_provider:
            both = f"{key.name} names a ModelServer and a provider"
            return f"{both}, and the ModelServer is the fallback"
        if is_provider and spec.lora_adapters:
            return f"{key.name} is a provider, and gets no request for an adapter"
        return None

    def _check_http_route(self, manifest: Manifest) -> Iterator[Problem]:
        route = HTTP_ROUTE.parse(manifest.body).spec
        for index, rule in enumerate(route.rules if route else ()):
            yield from rule.find_unsupported_features(("spec", "rules", index))
            for target_index, backend in enumerate(rule.backend_refs):
                path = ("spec", "rules", index, "backendRefs", target_index)
                key = backend.get_key(manifest.key.namespace)
                if not backend.is_pool:
                    yield Problem(path, f"only InferencePools of {INFERENCE_POOL.group} are served")
                elif (INFERENCE_POOL.name, key) not in self._objects:
                    yield Problem(path, self._describe_missing(key, INFERENCE_POOL.name))

    def _check_adapter(self, manifest: Manifest) -> Iterator[Problem]:
        namespace, server_name, name = identity = _get_adapter_identity(manifest)
        key, server_path = Key(namespace, server_name), ("spec", "modelServerName")
        if (server := self._objects.get((MODEL_SERVER.name, key))) is None:
            yield Problem(server_path, self._describe_missing(key, MODEL_SERVER.name))
        elif server.manifest.body["spec"].get("endpoints"):
            yield Problem(server_path, "lists endpoints, and adapters are loaded only on pods")
        if (routed := self._routed_names.get(namespace)) and name not in routed:
            yield Problem(("spec", "adapterName"), "is in the loraAdapters of no ModelRoute here")
        if (first := self._first_adapters[identity]) != manifest.key.name:
            cause = f"is that of ModelAdapter {first} too, and only the older is loaded"
            yield Problem(("spec", "adapterName"), cause)

    def _describe_missing(self, key: Key, *kinds: str) -> str:
        if (suggestions := self._suggestions.get((kinds, key.namespace))) is None:
            names = (name for kind in kinds for name in self._object_names[kind, key.namespace])
            suggestions = self._suggestions[kinds, key.namespace] = NameSuggester(names)
        return (
            f"{' or '.join(kinds)} {key} is not in these files{suggestions.format_hint(key.name)}"
        )


def _get_adapter_identity(adapter: Manifest) -> tuple[str, str, str]:
    spec = adapter.body["spec"]
    return adapter.key.namespace, spec["modelServerName"], spec["adapterName"]


def _check_gateway(manifest: Manifest) -> Iterator[Problem]:
    if gateway := GATEWAY.parse(manifest.body).spec:
        yield from gateway.find_unsupported_features()
        for index, listener in enumerate(gateway.listeners):
            if listener.protocol not in PROTOCOLS:
                yield Problem(("spec", "listeners", index, "protocol"), "is not HTTP or HTTPS")


def _check_text(located: LocatedManifest) -> Iterator[Problem]:
    """Warn of invisible or non-NFC characters. A cluster stores strings without normalizing."""
    for path, value in located.document.children["spec"].walk(("spec",)):
        for text in path[-1], value.data:
            if not isinstance(text, str) or text.isascii():
                continue
            if invisible := describe_invisible(text):
                yield Problem(path, f"{invisible}, so it differs from the text as typed")
            elif not is_normalized("NFC", text):
                yield Problem(
                    path, "is not in Unicode form NFC, so it differs from the text as typed"
                )
