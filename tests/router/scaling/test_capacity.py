"""A request's cost to a pod, where the latency model alone cannot determine it."""

import asyncio
import random
from dataclasses import replace

import pytest

from router.protocol.engine_metrics import SumAndCount
from router.protocol.prompt import BYTES_PER_TOKEN
from router.simulator.options import GPU, EngineOptions
from router.simulator.rank import Rank
from router.simulator.request import Generation
from testkit import simulated_time
from testkit.scheduling import SchedulerHarness, generate_prompt


def test_fixed_length_embeddings_are_sized_by_latency():
    harness = SchedulerHarness(1)
    for n in range(60):  # The pod is busy for half of the time.
        in_flight = harness.dispatch_request(
            generate_prompt(n, 500 * BYTES_PER_TOKEN), stream=False, path="/v1/embeddings"
        )
        harness.now += 0.5
        in_flight.complete_request(0)
        harness.now += 0.5
    [pods] = harness.collect_metrics()["inferlane_required_replicas"].values()
    assert 0.5 < pods < 1


async def measure_required_replicas(stream, tokens_per_second, prompt_tokens, output_tokens, rate):
    """Return `inferlane_required_replicas` after 300 s of Poisson arrivals at two engines."""
    harness = SchedulerHarness(2, clock=asyncio.get_running_loop().time)
    hardware = replace(GPU, prefill_tokens_per_second=tokens_per_second, prefill_chunk_tokens=2048)
    ranks = [
        Rank(EngineOptions(hardware=hardware, stream_interval=1 << 20)) for _ in harness.engines
    ]

    async def send_request(seed):
        prompt = generate_prompt(seed, prompt_tokens * BYTES_PER_TOKEN)
        in_flight = harness.dispatch_request(prompt, stream=stream)
        rank = ranks[in_flight.pod]
        with rank.open_job(Generation("demo", prompt, output_tokens, stream=True)) as progress:
            rank.submit(progress.job)
            await progress.wait_for_tokens(1)
            in_flight.report_first_token()
            await progress.wait_for_tokens(output_tokens)
        in_flight.complete_request(output_tokens)

    async def send_requests():
        arrivals = random.Random(0)
        async with asyncio.TaskGroup() as requests:
            while True:
                await asyncio.sleep(arrivals.expovariate(rate))
                requests.create_task(send_request(arrivals.random()))

    traffic = asyncio.create_task(send_requests())
    for second in range(1, 301):
        await asyncio.sleep(1)
        for index, rank in enumerate(ranks):
            rank.advance_batch()
            batch = rank.batch
            first_token, per_token = (
                SumAndCount(histogram.sum, histogram.counts.total())
                for histogram in (batch.totals.first_token, batch.totals.inter_token)
            )
            harness.apply_metrics(
                index,
                running=batch.running_count,
                waiting=batch.waiting_count,
                ttft=first_token,
                tpot=per_token,
            )
        if second % 15 == 0:
            values = list(harness.collect_metrics()["inferlane_required_replicas"].values())
    traffic.cancel()
    await asyncio.wait([traffic])
    return sum(values)


@pytest.mark.parametrize(
    "workload",
    [(1000, 2000, 20, 0.5), (1000, 2000, 20, 0.8), (2000, 4000, 200, 0.5), (8000, 50, 100, 20)],
    ids=["slow prefill", "near saturation", "long responses", "short prompts"],
)
def test_fixed_length_unary_chats_need_as_many_pods_as_streams(workload):
    expected, actual = (
        simulated_time.run_in_simulated_time(measure_required_replicas(stream, *workload))
        for stream in (True, False)
    )
    assert actual == pytest.approx(expected, rel=0.25)
