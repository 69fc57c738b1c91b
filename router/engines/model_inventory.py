"""The models that one engine lists, and those for which it responds with 404."""

from typing import Final

from router.protocol.models import ModelList

_MISSING_MODEL_TTL: Final = 30.0
"""Seconds until a model is retried on an engine that lists it but responded with 404."""


class ModelInventory:
    """Call `Fleet.refresh` after a change, so that the backends index it."""

    def __init__(self) -> None:
        self.models: ModelList | None = None
        """From the last poll of `/v1/models`."""
        self.missing_models: dict[str, float] = {}
        """The time of the 404, by model."""

    def has_model(self, name: str) -> bool:
        return self.models is not None and name in self.models.names

    def get_adapter_version(self, name: str) -> str | None:
        """Return the source from which the engine loaded the adapter, if it lists one."""
        models = self.models
        metadata = (
            models.metadata.get(name) if models is not None and name in models.adapters else None
        )
        return metadata.root if metadata is not None else None

    def update(self, models: ModelList | None, now: float) -> bool:
        """Apply a poll of `/v1/models`, and return whether the inventory changed."""
        missing = {
            name: missing_at
            for name, missing_at in self.missing_models.items()
            if self._is_still_missing(name, models, now >= missing_at + _MISSING_MODEL_TTL)
        }
        has_changed = (models, missing) != (self.models, self.missing_models)
        self.models, self.missing_models = models, missing
        return has_changed

    def mark_missing(self, name: str, now: float) -> None:
        self.missing_models[name] = now

    def clear_missing(self, name: str) -> None:
        del self.missing_models[name]

    def _is_still_missing(self, name: str, models: ModelList | None, is_expired: bool) -> bool:
        if models is None:
            return not is_expired
        if name in models.adapters:  # It may have been loaded again since the 404.
            return False
        return name not in models.names or (not is_expired and self.has_model(name))
