"""Calibration of the prefix index from reported usage."""

import pytest

from testkit.router import build_backend_manifests
from testkit.scheduling import SchedulerHarness, generate_prompt

SIZE = 16384


@pytest.fixture
def harness():
    harness = SchedulerHarness(1)
    harness.apply_metrics(0, cache_tokens=100_000)
    return harness


def serve_and_get_capacity(harness, seed, path="/v1/chat/completions", **usage):
    harness.now += 1
    harness.dispatch_request(
        generate_prompt(seed, SIZE), path=path
    ).report_first_token().complete_request(**usage)
    harness.apply_metrics(0, cache_tokens=100_000)
    return harness.engines[0].cache.capacity


def test_index_capacity_uses_measured_bytes_per_token(harness):
    for seed in range(100):
        capacity = serve_and_get_capacity(harness, seed, counted=SIZE // 2)
    assert capacity == pytest.approx(200_000, rel=0.02)


def test_false_hits_shrink_index_and_true_hits_restore_it(harness):
    serve_and_get_capacity(harness, 0, cached=16)
    for _ in range(10):
        shrunk = serve_and_get_capacity(harness, 0, cached=0)
    assert shrunk < 160_000
    for seed in range(1, 80):
        serve_and_get_capacity(harness, seed)
        capacity = serve_and_get_capacity(harness, seed, cached=SIZE // 4)
    assert 380_000 < capacity < 420_000


def test_api_that_reports_no_hits_leaves_capacity_unchanged(harness):
    serve_and_get_capacity(harness, 0, "/v1/responses", cached=16)
    assert {serve_and_get_capacity(harness, 0) for _ in range(10)} == {400_000}


async def test_predicted_and_reported_hits_are_exported(routers, engines):
    engine = await engines.start()
    router = await routers.start(*build_backend_manifests("demo", engine))

    async def get_hit_counters():
        await router.send_chat(content="word " * 2000)
        await router.wait_until_idle()
        return [
            await router.get_metric(f"inferlane_prefix_cache_{source}_tokens_total")
            for source in ("believed", "reported")
        ]

    assert await get_hit_counters() == [0, 0]
    predicted, reported = await get_hit_counters()
    assert reported > 2400
    assert predicted == pytest.approx(reported, abs=256)
    for rank in engine.inference.ranks:
        rank.batch.cache.reset()
    assert await get_hit_counters() == [2 * predicted, reported]
