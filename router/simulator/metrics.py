"""The `/metrics` page, under the names and labels of the engine being imitated."""

import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from router.simulator.batch import JobStage
from router.simulator.counters import LATENCY_BOUNDS, LatencyHistogram
from router.simulator.options import EngineOptions
from router.simulator.rank import Rank

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class _MetricsPage:
    def __init__(self) -> None:
        self.families: defaultdict[tuple[str, str], list[str]] = defaultdict(list)

    def add(self, name: str, value: float, /, **labels: object) -> None:
        metric_type = "counter" if name.endswith("_total") else "gauge"
        self.families[name, metric_type].append(_format_sample(name, value, **labels))

    def add_histogram(
        self, name: str, histograms: list[LatencyHistogram], /, **labels: object
    ) -> None:
        lines, count = self.families[name, "histogram"], 0
        for index, bound in enumerate((*map(float, LATENCY_BOUNDS), "+Inf")):
            count += sum(histogram.counts[index] for histogram in histograms)
            lines.append(_format_sample(f"{name}_bucket", count, le=bound, **labels))
        lines.append(_format_sample(f"{name}_count", count, **labels))
        lines.append(
            _format_sample(f"{name}_sum", sum(histogram.sum for histogram in histograms), **labels)
        )


def render_metrics(
    options: EngineOptions,
    ranks: Sequence[Rank],
    adapters: set[str],
    started_at: float,
    asleep: bool,
) -> str:
    page = _MetricsPage()
    for rank in ranks:
        rank.advance_batch()
    page.add("process_start_time_seconds", started_at)
    if options.flavor == "sglang":
        _add_sglang_metrics(page, options, ranks)
    else:
        _add_vllm_metrics(page, options, ranks, asleep)
        if adapters:
            running = adapters & {request.adapter for rank in ranks for request in rank.requests}
            names = {"running_lora_adapters": ",".join(sorted(running))}
            names["waiting_lora_adapters"] = ""
            page.add("vllm:lora_requests_info", time.time(), max_lora=8, **names)
    return "".join(
        f"# HELP {name} Simulated.\n# TYPE {name} {metric_type}\n{''.join(lines)}"
        for (name, metric_type), lines in page.families.items()
    )


def _add_vllm_metrics(
    page: _MetricsPage, options: EngineOptions, ranks: Sequence[Rank], asleep: bool
) -> None:
    is_v0, block_tokens = options.flavor == "vllm-v0", options.hardware.block_tokens
    gpu_prefix, tpot_name = (
        ("gpu_", "time_per_output_token") if is_v0 else ("", "inter_token_latency")
    )
    for index, rank in enumerate(ranks):
        batch, totals, blocks = rank.batch, rank.batch.totals, rank.batch.cache.capacity
        engine = {} if is_v0 and len(ranks) == 1 else {"engine": index}
        add = partial(page.add, model_name=options.model, **engine)
        add_histogram = partial(page.add_histogram, model_name=options.model, **engine)
        deferred = sum(
            handle.job.transferred and handle.job.stage is JobStage.NEW for handle in rank.requests
        )
        add("vllm:num_requests_running", batch.running_count)
        add("vllm:num_requests_waiting", batch.waiting_count + deferred)
        add(f"vllm:{gpu_prefix or 'kv_'}cache_usage_perc", batch.kv_usage)
        add(f"vllm:{gpu_prefix}prefix_cache_queries_total", totals.prompt_tokens)
        add(f"vllm:{gpu_prefix}prefix_cache_hits_total", totals.cached_tokens)
        add("vllm:prompt_tokens_total", totals.prompt_tokens)
        add("vllm:generation_tokens_total", batch.generated_tokens)
        add_histogram("vllm:time_to_first_token_seconds", [totals.first_token])
        add_histogram(f"vllm:{tpot_name}_seconds", [totals.inter_token])
        cache = {
            "block_size": block_tokens,
            "num_cpu_blocks": None,
            "num_gpu_blocks": blocks,
            **engine,
        }
        if not is_v0:
            # Every rank repeats the blocks of all ranks, but gives only its own size in tokens.
            cache.update(
                num_gpu_blocks=blocks * len(ranks), kv_cache_size_tokens=blocks * block_tokens
            )
            add("vllm:num_requests_waiting_by_reason", batch.waiting_count, reason="capacity")
            add("vllm:num_requests_waiting_by_reason", deferred, reason="deferred")
            add("vllm:engine_sleep_state", not asleep, sleep_state="awake")
            add("vllm:engine_sleep_state", asleep, sleep_state="weights_offloaded")
            add("vllm:engine_sleep_state", 0, sleep_state="discard_all")
        page.add("vllm:cache_config_info", 1, enable_prefix_caching=options.prefix_caching, **cache)


def _add_sglang_metrics(page: _MetricsPage, options: EngineOptions, ranks: Sequence[Rank]) -> None:
    block_tokens = options.hardware.block_tokens
    for index, batch in enumerate(rank.batch for rank in ranks):
        labels = {"engine_type": "unified", "moe_ep_rank": 0, "pp_rank": 0, "tp_rank": 0}
        labels |= {"dp_rank": index} if len(ranks) > 1 else {}
        add = partial(page.add, model_name=options.model, **labels)
        add("sglang:num_running_reqs", batch.running_count)
        add("sglang:num_queue_reqs", batch.waiting_count)
        add("sglang:token_usage", batch.kv_usage)
        add("sglang:cache_hit_rate", batch.totals.cached_tokens / (batch.totals.prompt_tokens or 1))
        add("sglang:realtime_tokens_total", batch.prefilled_tokens, mode="prefill_compute")
        add("sglang:realtime_tokens_total", batch.generated_tokens, mode="decode")
        add("sglang:page_size", block_tokens)
        add("sglang:num_pages", batch.cache.capacity)
        add("sglang:max_total_num_tokens", batch.cache.capacity * block_tokens)
    # SGLang's histograms carry no rank.
    totals = [rank.batch.totals for rank in ranks]
    add_histogram = partial(page.add_histogram, model_name=options.model)
    add_histogram(
        "sglang:time_to_first_token_seconds", [counters.first_token for counters in totals]
    )
    add_histogram(
        "sglang:inter_token_latency_seconds", [counters.inter_token for counters in totals]
    )


def _format_sample(name: str, value: float, **labels: object) -> str:
    pairs = ",".join(f'{key}="{str(labels[key]).translate(_ESCAPES)}"' for key in sorted(labels))
    return f"{name}{{{pairs}}} {float(value)}\n" if pairs else f"{name} {float(value)}\n"
