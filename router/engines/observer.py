"""The interfaces through which the fleet reports its changes."""

from typing import Protocol

from datastore.meta import Key
from router.engines.backend import ServerBackend
from router.engines.engine import Engine


class FleetObserver:
    def on_engine_added(self, engine: Engine) -> None:
        return None

    def on_engine_removed(self, engine: Engine) -> None:
        return None

    def on_engine_observed(self, engine: Engine) -> None:
        """Called after the engine was polled or ejected."""
        return

    def on_load_decreased(self, engine: Engine) -> None:
        """Called after another replica reported a lower load."""
        return

    def on_member_changed(self, backend: ServerBackend, engine: Engine) -> None:
        """After an addition, removal, restart or role change. `on_backend_changed` is next."""
        return

    def on_backend_changed(self, key: Key, backend: ServerBackend | None) -> None:
        """Called after its spec, engines or models changed. `backend` is None if it was deleted."""
        return


class UpdatePublisher(Protocol):
    """Publishes this replica's changes to the other replicas."""

    def publish_load(self, engine: Engine) -> None: ...

    def publish_placement(self, engine: Engine, hashes: list[int], session: int | None) -> None: ...
