import json

import pytest
import yaml

from datastore.spec import InvalidSpecError, validate
from router.protocol.engine_metrics import SumAndCount
from router.scheduling.config import SchedulerConfig
from testkit.router import build_backend_manifests
from testkit.scheduling import SchedulerHarness, build_scheduler_config, generate_prompt
from testkit.wait import wait_until

KTHENA_CONFIG = """
pluginConfig:
  - {name: least-request, args: {maxWaitingRequests: 10}}
  - {name: least-latency, args: {TTFTTPOTWeightFactor: 0.5}}
  - name: prefix-cache
    args: {blockSizeToHash: 64, maxBlocksToMatch: 128, maxHashCacheSize: 50000, topKMatches: 5}
  - {name: kvcache-aware, args: {blockSizeToHash: 16, maxBlocksToMatch: 128}}
plugins:
  Filter: {enabled: [least-request], disabled: [lora-affinity]}
  Score:
    enabled:
      - {name: least-request, weight: 1}
      - {name: gpu-usage, weight: 1}
      - {name: least-latency, weight: 1}
      - {name: prefix-cache, weight: 1}
    disabled: [{name: random, weight: 1}]
"""
DURATION_COUNT = "kthena_router_scheduler_plugin_duration_seconds_count"


def get_scores(harness, prompt=b"hi"):
    return [-score.cost for _, score in sorted(harness.explain_request(prompt).items())]


def test_least_request_counts_a_request_that_is_not_running_a_hundredfold():
    harness = SchedulerHarness(3, build_scheduler_config(least_request=1))
    for pod in 0, 0, 1, 1:
        harness.dispatch_request(pod_index=pod)
    harness.apply_metrics(0, running=1)
    harness.apply_metrics(1, running=2)
    assert get_scores(harness) == [0, 98, 100]


def test_gpu_usage_is_weighted_and_treats_a_pod_without_metrics_as_average():
    harness = SchedulerHarness(3, build_scheduler_config(gpu_usage=2))
    harness.apply_metrics(0, kv_usage=0.25)
    harness.apply_metrics(1, kv_usage=0.75)
    assert get_scores(harness) == [150, 50, 100]


def test_least_latency_uses_the_mean_between_scrapes_and_keeps_it_while_idle():
    args = {"least-latency": {"TTFTTPOTWeightFactor": 0.75}}
    harness = SchedulerHarness(3, build_scheduler_config(least_latency=1, args=args))
    harness.apply_metrics(0, ttft=SumAndCount(900, 10), tpot=SumAndCount(1, 10))
    for _ in range(2):
        harness.apply_metrics(0, ttft=SumAndCount(901, 11), tpot=SumAndCount(3, 11))
        harness.apply_metrics(1, ttft=SumAndCount(2, 1), tpot=SumAndCount(1, 1))
        assert get_scores(harness) == [75, 25, 50]


def test_prefix_cache_follows_its_arguments():
    args = {"prefix-cache": {"blockSizeToHash": 10, "maxBlocksToMatch": 10, "topKMatches": 2}}
    harness, prompt = (
        SchedulerHarness(3, build_scheduler_config(prefix_cache=1, args=args)),
        generate_prompt(1, 500),
    )
    for pod, size in enumerate([20, 50, 300]):
        harness.run_request(prompt[:size], pod_index=pod)
    assert get_scores(harness, prompt) == [0, 50, 100]


def test_max_hash_cache_size_bounds_each_pods_blocks():
    harness = SchedulerHarness(
        1, build_scheduler_config(prefix_cache=1, args={"prefix-cache": {"maxHashCacheSize": 4}})
    )
    harness.run_request(generate_prompt(1, 256))
    harness.run_request(generate_prompt(2, 256))
    assert (
        get_scores(harness, generate_prompt(1, 256)),
        get_scores(harness, generate_prompt(2, 256)),
    ) == ([0], [100])


def test_kvcache_aware_falls_back_to_the_prefix_index_with_a_warning(caplog):
    harness = SchedulerHarness(3, build_scheduler_config(kvcache_aware=1))
    assert "own prefix index" in caplog.text
    cached_pod = harness.run_request(generate_prompt(1, 2000))
    assert {harness.run_request(generate_prompt(1, 2000)) for _ in range(5)} == {cached_pod}


def test_ineffective_arguments_and_plugins_are_logged(caplog):
    service = {"enabled": True, "endpoint": "http://127.0.0.1:1", "fallbackToEngine": False}
    plugin_args = {"indexMode": "memory", "maxBlocksPerPod": 1000, "tokenizerService": service}
    SchedulerHarness(
        1, build_scheduler_config(kvcache_aware=1, gpu_usage=0, args={"kvcache-aware": plugin_args})
    )
    assert all(f" {name} (the " in caplog.text for name in plugin_args)
    assert "runtimePort" not in caplog.text
    assert caplog.text.count("gpu-usage plugin has no effect") == 1


def test_random_spreads_load_and_is_dropped_if_another_scorer_is_enabled():
    harness = SchedulerHarness(3, build_scheduler_config(random=1))
    assert len({harness.run_request(generate_prompt(1, 2000)) for _ in range(100)}) == 3
    assert list(
        SchedulerHarness(3, build_scheduler_config(random=1, gpu_usage=1))
        .explain_request()[0]
        .terms
    ) == ["gpu-usage"]


@pytest.mark.parametrize("scorers", [{}, {"gpu_usage": 1}])
def test_the_least_request_filter_skips_pods_that_queue_unless_all_do(scorers):
    args = {"least-request": {"maxWaitingRequests": 3}}
    harness = SchedulerHarness(2, build_scheduler_config("least-request", args=args, **scorers))
    harness.apply_metrics(0, waiting=3, running=0, kv_usage=0)
    harness.apply_metrics(1, waiting=2, running=50, kv_usage=0.5)
    assert harness.run_request() == 1
    assert harness.explain_request()[0].excluded == "fails the least-request filter"
    harness.apply_metrics(1, waiting=3, running=50, kv_usage=0.5)
    assert harness.run_request() == 0


def test_lora_affinity_keeps_the_pods_that_list_the_adapter():
    harness = SchedulerHarness(3, build_scheduler_config("lora-affinity", least_request=1))
    harness.set_model_list(2, ["demo", "sql"])
    assert {harness.dispatch_request(model="sql").pod for _ in range(5)} == {2}
    assert harness.dispatch_request().pod != 2


def test_a_session_keeps_its_pod_under_plugins_too():
    harness = SchedulerHarness(3, build_scheduler_config(least_request=1))
    assert len({harness.dispatch_request(session="s").pod for _ in range(5)}) == 1


@pytest.mark.parametrize(
    ("section", "message"),
    [
        (
            build_scheduler_config(fastest=1),
            r"Score.enabled\[0\].name: .*'fastest'.* gpu-usage, kvcache-aware",
        ),
        (
            build_scheduler_config("gpu-usage"),
            "filter plugin 'gpu-usage'.* least-request, lora-affinity",
        ),
        (build_scheduler_config(args={"fastest": {}}), r"pluginConfig\[0\].name: unknown plugin"),
        (build_scheduler_config(args={"random": {"seed": 1}}), "takes no arguments"),
        (
            build_scheduler_config(args={"prefix-cache": {"topKMatch": 1}}),
            "did you mean 'topKMatches'",
        ),
        (
            build_scheduler_config(args={"prefix-cache": {"blockSizeToHash": 0}}),
            "args.blockSizeToHash: must",
        ),
        (
            build_scheduler_config(args={"least-latency": {"TTFTTPOTWeightFactor": 2}}),
            "TTFTTPOTWeightFactor",
        ),
        (
            build_scheduler_config(args={"kvcache-aware": {"indexMode": "disk"}}),
            "indexMode: must be 'redis' or",
        ),
        (
            build_scheduler_config(args={"kvcache-aware": {"tokenizerService": {"enabled": True}}}),
            "endpoint: must",
        ),
        ({"sessionHeader": "two words"}, "sessionHeader"),
    ],
)
def test_config_error_names_the_invalid_field(section, message):
    with pytest.raises(InvalidSpecError, match=message):
        validate(SchedulerConfig, section)


async def test_config_reloads_and_an_invalid_edit_keeps_the_last_valid_one(
    routers, engines, tmp_path, caplog
):
    path = tmp_path / "config.yaml"
    path.write_text("{}")
    router = await routers.start(
        *build_backend_manifests("demo", await engines.start()), config=path
    )

    async def is_plugin_run(plugin, **labels):
        before = await router.get_metric(DURATION_COUNT, model="demo", plugin=plugin, **labels)
        assert (await router.send_chat()).status == 200
        return (
            await router.get_metric(DURATION_COUNT, model="demo", plugin=plugin, **labels) > before
        )

    assert await is_plugin_run("cost")
    path.write_text(json.dumps({"scheduler": yaml.safe_load(KTHENA_CONFIG)}))
    await wait_until(lambda: is_plugin_run("prefix-cache", type="score"))
    path.write_text(json.dumps({"scheduler": build_scheduler_config(fastest=1)}))
    await wait_until(lambda: "unknown score plugin" in caplog.text)
    assert await is_plugin_run("least-request", type="filter")
    assert not await is_plugin_run("cost")
