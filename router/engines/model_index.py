"""Indexes a backend's engines by model, so that no request has to scan them."""

from typing import Final

from datastore.index import MultiMap
from router.clock import Clock
from router.engines.bounded_map import BoundedMap
from router.engines.engine import Engine
from router.protocol.models import ModelList

_RELOAD_SECONDS: Final = 900.0
"""How long an adapter that no engine lists any more is expected to be loaded again."""


class ModelIndex:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.by_model: MultiMap[str, Engine] = MultiMap()
        self.by_adapter: MultiMap[str, Engine] = MultiMap()
        self._by_adapter_version: MultiMap[str, Engine] = MultiMap()
        self.by_missing_model: MultiMap[str, Engine] = MultiMap()
        self.unlisted_engines: set[Engine] = set()
        """The engines that have no model list."""
        self._indexed: dict[Engine, tuple[ModelList | None, tuple[str, ...]]] = {}
        self._unlisted_at: BoundedMap[int, float] = BoundedMap(4096)
        """By the hash of an adapter's name."""

    def has_listed_adapter(self, name: str) -> bool:
        """Return whether an engine lists the adapter, or did so recently."""
        unlisted_at = self._unlisted_at.get(hash(name))
        is_recent = unlisted_at is not None and self._clock() < unlisted_at + _RELOAD_SECONDS
        return is_recent or bool(self.by_adapter[name])

    def has_several_versions(self, adapter: str) -> bool:
        holders = self.by_adapter[adapter]
        if not holders:
            return False
        version = next(iter(holders)).inventory.get_adapter_version(adapter)
        return len(self._by_adapter_version[f"{adapter}\n{version}"]) < len(holders)

    def add(self, engine: Engine) -> None:
        self._indexed[engine] = engine.inventory.models, tuple(engine.inventory.missing_models)
        if not engine.inventory.models:
            self.unlisted_engines.add(engine)
        for index, name in self._list_entries(engine):
            index.add(name, engine)

    def discard(self, engine: Engine) -> None:
        if engine in self._indexed:
            for index, name in self._list_entries(engine):
                index.discard(name, engine)
                if index is self.by_adapter and not index[name]:
                    self._unlisted_at.put(hash(name), self._clock())
            self.unlisted_engines.discard(engine)
            del self._indexed[engine]

    def _list_entries(self, engine: Engine) -> list[tuple[MultiMap[str, Engine], str]]:
        models, missing_models = self._indexed[engine]
        entries = [(self.by_missing_model, name) for name in missing_models]
        if models:
            entries += [(self.by_model, name) for name in models.names]
            entries += [(self.by_adapter, name) for name in models.adapters]
            entries += [
                (self._by_adapter_version, f"{name}\n{metadata.root}")
                for name, metadata in models.metadata.items()
                if metadata.parent
            ]
        return entries
