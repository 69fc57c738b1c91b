"""SGLang-specific behavior, based on the source of version 1.0."""

from collections.abc import Mapping

from router.protocol.apis import CHAT, RESPONSES, Api
from router.protocol.body import RequestBody, ends_with_assistant
from router.protocol.engines.profile import EnginePriority, MetricNames
from router.protocol.identity import Priority
from router.protocol.models import ModelList

OVERRIDE_HEADER_PREFIX = b"x-override-"
"""Headers with this prefix replace the body's id, rank, priority and bootstrap fields."""
QUEUE_FULL_MESSAGE = "The request queue is full."
_HIGH_PRIORITY = 100
_BASE_MODEL_ONLY = frozenset(
    {"/v1/responses", "/classify", "/v1/classify", "/v1/rerank", "/v1/audio/transcriptions"}
)


class SglangProfile:
    reserved_fields = frozenset(
        {
            # An abort matches ids by prefix, so a short id would abort other clients' requests.
            *("rid", "request_id", "session_id", "session_params"),
            *("bootstrap_host", "bootstrap_port", "bootstrap_room"),
            *("routed_dp_rank", "disagg_prefill_dp_rank", "data_parallel_rank"),
            # `/classify` binds the scheduler's internal request type, which has these.
            *("sampling_params", "log_metrics", "received_time", "routing_key"),
            "external_trace_header",
        }
    )
    rejected_fields = frozenset(
        {
            "custom_logit_processor",  # Pickled code.
            *("lora_id", "http_worker_ipc"),
            *("positional_embed_overrides", "multi_item_delimiter_indices"),
        }
    )
    rejected_options: Mapping[str, frozenset[str]] = {
        "custom_params": frozenset({"supernode_peer", "uocr_doc_after"})
    }
    reserved_headers = frozenset(
        {
            *(b"x-data-parallel-rank", b"x-body-compressed", b"x-custom-labels"),
            *(b"x-sgl-supernode-peer", b"x-sgl-routing-key", b"x-sgl-messages-stream"),
        }
    )
    abort_reasons = frozenset({"abort", "server_interrupted"})
    metric_names = MetricNames(
        running=(b"num_running_reqs",),
        kv_usage=(b"token_usage",),
        hit_rate=(b"cache_hit_rate",),
        waiting=(b"num_queue_reqs", b"num_decode_prealloc_queue_reqs"),
        in_transfer=(
            b"num_prefill_bootstrap_queue_reqs",
            b"num_prefill_inflight_queue_reqs",
            b"num_decode_transfer_queue_reqs",
        ),
        tokens=(b"realtime_tokens_total",),
        per_token=((b"inter_token_latency_seconds_sum", b"inter_token_latency_seconds_count"),),
        prefix_hits=(),
    )
    core_probe_path = "/health"
    core_probe_proves_health = False  # An environment variable disables its test generation.
    always_lists_models = True
    running_usage_needs_final_usage = False

    def accepts_cache_salt(self, path: str) -> bool:
        return path not in ("/v1/decisions", "/v1/systemone")

    def supports_adapters(self, path: str) -> bool:
        return path not in _BASE_MODEL_ONLY

    def format_model_name(
        self, model: str, model_list: ModelList | None, base_model: str | None, is_adapter: bool
    ) -> str:
        """An adapter's bare name selects the base model. It must be `<base>:<name>`."""
        model_list = model_list or ModelList(frozenset())
        # An evicted adapter is not listed. A route may include the prefix itself.
        is_unlisted = is_adapter and model not in model_list.names and ":" not in model
        if not is_unlisted and model not in model_list.adapters:
            return model
        # The base is not checked, unless it has a colon of its own.
        return (
            f"{min(model_list.names - model_list.adapters, default=base_model or 'base')}:{model}"
        )

    def is_missing_adapter(self, status: int, body: bytes) -> bool:
        return status == 400 and b"never been loaded" in body

    def can_continue(self, api: Api, body: RequestBody) -> bool:
        """A partial message in a Responses request counts as a finished turn.

        In a chat, a final assistant message becomes a user message. It would no longer be final in
        the continuation, so the two prompts would differ.
        """
        return not ends_with_assistant(body, "messages") if api is CHAT else api is not RESPONSES

    def encode_priority(self, priority: Priority, requested: int | None) -> EnginePriority:
        """A higher value runs first, and any value outranks none. So only `high` gets one."""
        if priority != "high":
            return EnginePriority()
        return EnginePriority(
            _HIGH_PRIORITY if requested is None else min(requested, _HIGH_PRIORITY)
        )
