"""Builds the router's `/v1/models`: the names that routes serve, with their engines' metadata."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import orjson

from datastore.route import Route
from datastore.store import Store
from router.protocol.errors import build_unknown_model_error
from router.protocol.models import ModelMetadata
from router.routing.gateway import ListenerMatch
from router.routing.matching import RouteMatcher
from router.routing.targets import TargetSelector


@dataclass
class ModelListBuilder:
    store: Store
    matcher: RouteMatcher
    targets: TargetSelector

    def build_response(
        self, path: str, may_use: Callable[[str], bool], listener_match: ListenerMatch | None = None
    ) -> bytes:
        """Return the model list, or the model that `path` names, limited to the listener's."""

        def get_routes(name: str) -> Sequence[Route]:
            if listener_match:
                return listener_match.get_model_routes(self.store, name)
            return self.store.get_routes(name)

        def build_entry(name: str) -> dict[str, object]:
            routes = get_routes(name)
            return self._build_entry(
                name, list(self._iter_model_metadata(name, routes)) if routes else pool_models[name]
            )

        pool_models = self._collect_pool_models(listener_match) if listener_match else {}
        served_names = {*filter(get_routes, self.store.list_model_names()), *pool_models}
        names = sorted(filter(may_use, served_names))
        if not (requested_name := path.removeprefix("/v1/models").removeprefix("/")):
            return orjson.dumps({"object": "list", "data": list(map(build_entry, names))})
        if requested_name not in names:
            raise build_unknown_model_error(requested_name)
        return orjson.dumps(build_entry(requested_name))

    def _collect_pool_models(self, listener_match: ListenerMatch) -> dict[str, list[ModelMetadata]]:
        """Return the models that the pools' engines list, since an HTTPRoute names none."""
        by_name: dict[str, list[ModelMetadata]] = {}
        if (rule := listener_match.rule) is None:
            return by_name
        for backend in filter(None, map(self.targets.get_backend, rule.targets)):
            for model_list in filter(None, (engine.inventory.models for engine in backend.members)):
                for name in model_list.names:
                    by_name.setdefault(name, []).append(
                        model_list.metadata.get(name, ModelMetadata())
                    )
        lookup = listener_match.lookup
        return {n: metadata for n, metadata in by_name.items() if not lookup.is_protected(n, rule)}

    def _build_entry(self, name: str, reported: Sequence[ModelMetadata]) -> dict[str, object]:
        first, lengths = (
            next(iter(reported), ModelMetadata()),
            (metadata.max_model_len for metadata in reported),
        )
        length = min(filter(None, lengths), default=None)
        metadata = ModelMetadata(
            first.root or name, first.parent, length
        )  # `vllm bench` needs a root.
        return {
            "id": name,
            "object": "model",
            "created": 0,
            "owned_by": "kthena",
            **metadata._asdict(),
        }

    def _iter_model_metadata(self, name: str, routes: Sequence[Route]) -> Iterator[ModelMetadata]:
        for route in routes:
            base = route.spec.model_name
            targets = (t for rule in self.matcher.get_rules(route) for t in rule.targets)
            for backend in filter(None, dict.fromkeys(map(self.targets.get_backend, targets))):
                model = backend.model or name if name == base else name
                for model_list in filter(
                    None, (engine.inventory.models for engine in backend.members)
                ):
                    if metadata := model_list.get_metadata(model, allow_any_name=name == base):
                        # Clients can request an adapter's parent only by the route's name for it.
                        yield metadata._replace(parent=base) if base and name != base else metadata
