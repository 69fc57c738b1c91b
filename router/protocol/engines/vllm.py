"""vLLM-specific behavior, based on the source of version 0.36."""

from collections.abc import Mapping

from router.protocol.apis import Api
from router.protocol.body import RequestBody
from router.protocol.engines.profile import EnginePriority, MetricNames
from router.protocol.identity import Priority
from router.protocol.models import ModelList

PRIORITY_HEADER = b"x-vllm-priority"
# A lower value runs first. vLLM subtracts 1 after a built-in tool call, so the classes are apart.
_PRIORITIES: Mapping[Priority, int] = {"high": -100, "normal": 0, "low": 100}
_TRANSFER_FIELDS = frozenset({"kv_transfer_params", "ec_transfer_params"})


class VllmProfile:
    reserved_fields = _TRANSFER_FIELDS | {"request_id", "session_id"}
    rejected_fields = frozenset[str]()
    rejected_options: Mapping[str, frozenset[str]] = {
        "vllm_xargs": _TRANSFER_FIELDS | {"session_id", "kv_cache_report_mode"}
    }
    reserved_headers = frozenset(
        {
            *(b"x-data-parallel-rank", b"x-session-id", b"endpoint-load-metrics-format"),
            # llm-d's sidecar in front of vLLM connects to the hosts that these name.
            *(b"x-prefiller-host-port", b"x-prefiller-url"),
            *(b"x-encoder-hosts-ports", b"x-data-parallel-host-port"),
        }
    )
    abort_reasons = frozenset({"abort", "error"})
    metric_names = MetricNames(
        running=(b"num_requests_running",),
        kv_usage=(b"kv_cache_usage_perc", b"gpu_cache_usage_perc"),
        hit_rate=(b"gpu_prefix_cache_hit_rate",),
        waiting=(b"num_requests_waiting", b"num_requests_swapped"),
        in_transfer=(),
        tokens=(b"generation_tokens_total", b"prompt_tokens_total"),
        per_token=(
            (b"inter_token_latency_seconds_sum", b"inter_token_latency_seconds_count"),
            (b"time_per_output_token_seconds_sum", b"time_per_output_token_seconds_count"),
        ),
        prefix_hits=(
            (b"prefix_cache_hits_total", b"prefix_cache_queries_total"),
            (b"gpu_prefix_cache_hits_total", b"gpu_prefix_cache_queries_total"),
        ),
    )
    core_probe_path = "/health_generate?timeout_s=4"
    core_probe_proves_health = True
    always_lists_models = False  # Other OpenAI-compatible servers are declared as vLLM too.
    running_usage_needs_final_usage = True

    def accepts_cache_salt(self, path: str) -> bool:
        return True

    def supports_adapters(self, path: str) -> bool:
        return True

    def format_model_name(
        self, model: str, model_list: ModelList | None, base_model: str | None, is_adapter: bool
    ) -> str:
        return model

    def is_missing_adapter(self, status: int, body: bytes) -> bool:
        return False

    def can_continue(self, api: Api, body: RequestBody) -> bool:
        return True

    def encode_priority(self, priority: Priority, requested: int | None) -> EnginePriority:
        """The header covers `/v1/messages`, and older releases ignore it.

        Those releases reject a non-zero field unless priority scheduling is on, so the field is
        sent only if the client sent one.
        """
        value = _PRIORITIES[priority]
        if requested is not None:
            value = requested = max(requested, value)
        return EnginePriority(requested, b"%b: %d\r\n" % (PRIORITY_HEADER, value))
