"""The plugins of a ModelServing, and the schemas of their `config`."""

from collections.abc import Iterator
from typing import Literal, override

from pydantic import Field

from datastore.fields import Opaque
from datastore.spec import CelRule, InvalidSpecError, Problem, Spec, validate


class PodTweaks(Spec):
    """The config of `demo-pod-tweaks`."""

    runtime_class_name: str = ""
    annotations: dict[str, str] = Field(default_factory=dict)
    env: tuple[Opaque, ...] = ()


class PluginScope(Spec):
    roles: tuple[str, ...] = ()
    """The roles whose pods the plugin changes. Empty means all."""
    target: Literal["All", "Entry", "Worker"] = "All"
    """Which pods of a role replica the plugin changes."""

    def includes_pod(self, role: str, index: int) -> bool:
        kind = "Worker" if index else "Entry"
        return (not self.roles or role in self.roles) and self.target in ("All", kind)


class ServingPlugin(Spec):
    """Modifies each pod before it is created."""

    name: Literal["demo-pod-tweaks", "headless-service", "lws-standard-labels"]
    """`demo-pod-tweaks` applies its `config`. `headless-service` gives every pod of a role with a
    workerTemplate a DNS name. `lws-standard-labels` adds a LeaderWorkerSet's labels."""
    type: Literal["BuiltIn"] = "BuiltIn"
    """There are only built-in plugins."""
    config: Opaque | None = None
    """For `demo-pod-tweaks`: `runtimeClassName`, `annotations` and `env`."""
    scope: PluginScope = Field(default_factory=PluginScope)
    """The pods that the plugin changes. By default, all."""

    cel = (
        CelRule(
            "self.name != 'headless-service' || !has(self.scope) || self.scope.target == 'All'",
            "must be All for headless-service",
            ".scope.target",
        ),
    )

    @property
    def tweaks(self) -> PodTweaks:
        return validate(PodTweaks, self.config or {}, path_prefix=("config",))

    @override
    def find_problems(self) -> Iterator[Problem]:
        if self.name == "headless-service" and self.scope.target != "All":
            yield Problem(("scope", "target"), self.cel[0].message)
        if self.name == "demo-pod-tweaks":
            try:
                _ = self.tweaks
            except InvalidSpecError as error:
                yield from error.problems
