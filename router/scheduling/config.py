"""The `scheduler` section of the config file, which is Kthena's with one more field."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Literal, override

from pydantic import Field

from datastore.fields import Bool, Opaque
from datastore.spec import InvalidSpecError, Problem, Spec, validate
from datastore.urls import is_http_url

_Positive = Annotated[int, Field(ge=1)]


class NoArgs(Spec):
    pass


class LeastRequestArgs(Spec):
    max_waiting_requests: Annotated[int, Field(ge=0)] = 10
    """0 means 10."""


class LeastLatencyArgs(Spec):
    ttft_weight: float = Field(0.5, ge=0, le=1, alias="TTFTTPOTWeightFactor")


class PrefixCacheArgs(Spec):
    block_size_to_hash: _Positive = 64
    max_blocks_to_match: Annotated[int, Field(ge=1, le=8192)] = 128
    max_hash_cache_size: _Positive = 50_000
    top_k_matches: _Positive = 5


class TokenizerService(Spec):
    enabled: Bool = False
    endpoint: str = ""
    fallback_to_engine: Bool = True

    @override
    def find_problems(self) -> Iterator[Problem]:
        if self.enabled and not is_http_url(self.endpoint):
            yield Problem(("endpoint",), "must be an http:// or https:// URL, if enabled is true")


class KVCacheAwareArgs(Spec):
    """They describe Kthena's sidecars and tokenizers, which this router does not use."""

    block_size_to_hash: int = 16
    max_blocks_to_match: int = 128
    vllm_tokenizer_port: int = 8000
    sglang_tokenizer_port: int = 30000
    index_mode: Literal["redis", "memory"] = "redis"
    runtime_port: Annotated[int, Field(ge=0, le=65535)] = 9000
    max_blocks_per_pod: Annotated[int, Field(ge=0)] = 1 << 20
    tokenizer_service: TokenizerService = TokenizerService()

    def describe_ignored_args(self) -> list[str]:
        """Return a clause for each group of given arguments, which says reason it has no effect."""
        given = self.model_dump(by_alias=True, exclude_unset=True)
        groups = ((", ".join(filter(given.__contains__, n)), reason) for n, reason in _IGNORED_ARGS)
        return [f"{names} ({reason})" for names, reason in groups if names]


_IGNORED_ARGS = (
    (("indexMode", "runtimePort"), "the index is in the router's memory, and needs no sidecar"),
    (
        ("tokenizerService", "vllmTokenizerPort", "sglangTokenizerPort"),
        "the router does not tokenize prompts",
    ),
    (
        ("blockSizeToHash", "maxBlocksToMatch", "maxBlocksPerPod"),
        "the index chooses its blocks, and is sized by each engine's cache",
    ),
)


PLUGIN_ARGS: Mapping[str, type[Spec]] = {
    "gpu-usage": NoArgs,
    "kvcache-aware": KVCacheAwareArgs,
    "least-latency": LeastLatencyArgs,
    "least-request": LeastRequestArgs,
    "lora-affinity": NoArgs,
    "prefix-cache": PrefixCacheArgs,
    "random": NoArgs,
}
FILTERS = ("least-request", "lora-affinity")
SCORERS = tuple(name for name in PLUGIN_ARGS if name != "lora-affinity")


def _describe_unknown(kind: str, name: str, known: tuple[str, ...]) -> str:
    return f"unknown {kind} {name!r}; the known ones are {', '.join(known)}"


class PluginConfig(Spec):
    name: str
    args: Opaque = Field(default_factory=dict)

    @override
    def find_problems(self) -> Iterator[Problem]:
        if self.name not in PLUGIN_ARGS:
            yield Problem(("name",), _describe_unknown("plugin", self.name, tuple(PLUGIN_ARGS)))
        elif PLUGIN_ARGS[self.name] is NoArgs and self.args:
            yield Problem(("args",), f"{self.name} takes no arguments")
        else:
            try:
                validate(PLUGIN_ARGS[self.name], self.args, path_prefix=("args",))
            except InvalidSpecError as error:
                yield from error.problems


class WeightedPlugin(Spec):
    name: str
    weight: int = 0
    """A negative weight counts as 0."""


class FilterPlugins(Spec):
    enabled: tuple[str, ...] = ()
    disabled: tuple[object, ...] = ()
    """Has no effect, here or under `Score`: only what is enabled runs."""

    @override
    def find_problems(self) -> Iterator[Problem]:
        for index, name in enumerate(self.enabled):
            if name not in FILTERS:
                yield Problem(("enabled", index), _describe_unknown("filter plugin", name, FILTERS))


class ScorePlugins(Spec):
    enabled: tuple[WeightedPlugin, ...] = ()
    disabled: tuple[object, ...] = ()

    @override
    def find_problems(self) -> Iterator[Problem]:
        for index, plugin in enumerate(self.enabled):
            if plugin.name not in SCORERS:
                cause = _describe_unknown("score plugin", plugin.name, SCORERS)
                yield Problem(("enabled", index, "name"), cause)


class Plugins(Spec):
    filter: FilterPlugins = Field(default_factory=FilterPlugins, alias="Filter")
    score: ScorePlugins = Field(default_factory=ScorePlugins, alias="Score")


class SchedulerConfig(Spec):
    """With no score plugin enabled, the default rule picks."""

    session_header: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")] = "X-Session-ID"
    """Requests with the same value in this header prefer the same pod."""
    plugin_config: tuple[PluginConfig, ...] = ()
    plugins: Plugins = Field(default_factory=Plugins)

    def get_plugin_args[Args: Spec](self, plugin: str, model: type[Args]) -> Args:
        given = {entry.name: entry.args for entry in self.plugin_config}
        return validate(model, given.get(plugin, {}))
