import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.protocol.engine_metrics import EngineMetrics, SumAndCount, parse_metrics
from router.protocol.models import parse_models


def parse_lines(*lines):
    return parse_metrics("\n".join(lines).encode())


def test_current_vllm_metric_names_are_parsed():
    labels = '{engine="0",model_name="m"}'
    assert parse_lines(
        f"vllm:num_requests_waiting{labels} 2.0",
        f'vllm:num_requests_waiting_by_reason{labels[:-1]},reason="capacity"}} 0.5',
        "# HELP vllm:num_requests_running Requests in the batch.",
        f"vllm:num_requests_running{labels} 7.0",
        f"vllm:kv_cache_usage_perc{labels} 0.25",
        f"vllm:time_to_first_token_seconds_sum{labels} 3.0",
        f"vllm:time_to_first_token_seconds_count{labels} 6.0",
        f"vllm:inter_token_latency_seconds_sum{labels} 1.0",
        f"vllm:inter_token_latency_seconds_count{labels} 50.0",
        f"vllm:request_time_per_output_token_seconds_sum{labels} 99.0",
        f"vllm:prefix_cache_hits_total{labels} 10.0",
        f"vllm:prefix_cache_queries_total{labels} 40.0",
        'vllm:cache_config_info{block_size="16",mamba_block_size="4",num_gpu_blocks="100"} 1.0',
        "process_start_time_seconds 1.7e+09",
    ) == EngineMetrics(
        waiting=2,
        deferred=1.5,
        running=7,
        kv_usage=0.25,
        cache_tokens=1600,
        ttft=SumAndCount(3, 6),
        tpot=SumAndCount(1, 50),
        hit_rate=0.25,
        started_at=1.7e9,
    )


def test_old_vllm_metric_names_are_parsed():
    assert parse_lines(
        'vllm:num_requests_waiting{model_name="m"} 2',
        'vllm:num_requests_swapped{model_name="m"} 1',
        'vllm:gpu_cache_usage_perc{model_name="m"} 0.5',
        'vllm:time_per_output_token_seconds_sum{model_name="m"} 1',
        'vllm:time_per_output_token_seconds_count{model_name="m"} 50',
        'vllm:gpu_prefix_cache_hit_rate{model_name="m"} 0.3',
    ) == EngineMetrics(waiting=3, kv_usage=0.5, tpot=SumAndCount(1, 50), hit_rate=0.3)


def test_old_and_new_names_are_not_double_counted():
    metrics = parse_lines(
        "vllm:time_per_output_token_seconds_sum 1",
        "vllm:time_per_output_token_seconds_count 50",
        "vllm:inter_token_latency_seconds_sum 1",
        "vllm:inter_token_latency_seconds_count 50",
    )
    assert metrics.tpot == SumAndCount(1, 50)


def test_data_parallel_series_are_summed_and_kv_usage_averaged():
    assert parse_lines(
        *(
            line
            for rank, (running, usage) in enumerate([(3, 0.25), (5, 0.75)])
            for line in (
                f'vllm:num_requests_running{{engine="{rank}"}} {running}',
                f'vllm:kv_cache_usage_perc{{engine="{rank}"}} {usage}',
                f'vllm:time_to_first_token_seconds_sum{{engine="{rank}"}} 1',
                f'vllm:time_to_first_token_seconds_count{{engine="{rank}"}} 2',
                f'vllm:cache_config_info{{block_size="16",engine="{rank}",num_gpu_blocks="10"}} 1',
            )
        )
    ) == EngineMetrics(
        running=8, rank_count=2, kv_usage=0.5, cache_tokens=160, ttft=SumAndCount(2, 4)
    )


def test_sglang_series_are_summed_over_data_parallel_ranks_only():
    metrics = parse_lines(
        'sglang:num_running_reqs{dp_rank="0",priority="",tp_rank="0"} 4',
        'sglang:num_running_reqs{dp_rank="0",priority="",tp_rank="1"} 4',
        'sglang:num_running_reqs{dp_rank="0",priority="5",tp_rank="0"} 3',
        'sglang:num_running_reqs{dp_rank="1",priority="",tp_rank="2"} 6',
        'sglang:num_queue_reqs{dp_rank="0"} 1',
        'sglang:num_decode_transfer_queue_reqs{dp_rank="0"} 2',
        'sglang:max_total_num_tokens{dp_rank="0",tp_rank="0"} 1000',
        'sglang:max_total_num_tokens{dp_rank="0",tp_rank="1"} 1000',
        'sglang:token_usage{dp_rank="0"} 0.5',
    )
    assert metrics == EngineMetrics(
        running=10, rank_count=2, waiting=3, deferred=2, cache_tokens=1000, kv_usage=0.5
    )


def test_newest_lora_series_is_used():
    def format_series(running, waiting, timestamp):
        adapters = f'running_lora_adapters="{running}",waiting_lora_adapters="{waiting}"'
        return f'vllm:lora_requests_info{{max_lora="2",{adapters}}} {timestamp}'

    metrics = parse_lines(
        format_series("old", "", 1), format_series("a, b", "c", 3), format_series("", "", 2)
    )
    assert (metrics.active_adapters, metrics.adapter_slots) == ({"a", "b", "c"}, 2)


def test_escaped_labels_and_timestamp_do_not_affect_value():
    line = r'vllm:num_requests_running{model_name="a} 9 \"b\""} 3 1700000000'
    assert parse_lines(line).running == 3


@pytest.mark.parametrize(
    "line",
    [
        "",
        "<html>Not Found</html>",
        "vllm:num_requests_running NaN",
        "vllm:num_requests_running +Inf",
        "vllm:num_requests_running -1",
        "vllm:num_requests_running many",
        'vllm:cache_config_info{block_size="16",num_gpu_blocks="None"} 1.0',
    ],
)
def test_missing_or_invalid_values_are_none(line):
    assert parse_lines(line) == EngineMetrics()


@settings(derandomize=True, deadline=None)
@given(
    st.sampled_from([b"kv_cache_usage_perc", b"cache_config_info", b"lora_requests_info"]),
    st.binary(),
    st.floats(),
)
def test_kv_usage_is_always_between_0_and_1(name, labels, value):
    usage = parse_metrics(b"vllm:%b{%b} %r\n" % (name, labels, value) * 2).kv_usage
    assert usage is None or 0 <= usage <= 1


def test_model_with_parent_is_an_adapter():
    models = parse_models(b'{"data":[{"id":"base","parent":null},{"id":"sql","parent":"base"}]}')
    assert (models.names, models.adapters) == ({"base", "sql"}, {"sql"})
