import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.simulator.batch import BatchModel, Job, JobStage
from router.simulator.cache import compute_block_hashes
from router.simulator.options import Hardware

HARDWARE = Hardware(
    prefill_tokens_per_second=1000,
    step_seconds=0.02,
    step_seconds_per_sequence=0.01,
    cache_tokens=3000,
    block_tokens=100,
)


def submit_job(batch, now, prompt, output=1, interval=1):
    """Submit a job with one 100-token block per letter. Return it and its progress times."""
    times = []
    blocks = compute_block_hashes(prompt.encode(), 1)
    job = Job(100 * len(prompt), output, blocks, lambda job: times.append(batch.now), interval)
    batch.submit(job, now)
    return job, times


def test_prefills_run_sequentially():
    batch = BatchModel(HARDWARE)
    _, first = submit_job(batch, 0, "aaaaa")
    _, second = submit_job(batch, 0.1, "bbb")
    assert (batch.running_count, batch.waiting_count) == (1, 1)
    batch.advance(10)
    assert first + second == pytest.approx([0.5, 0.8])
    assert batch.next_event_at == math.inf


def test_cached_prefix_is_not_recomputed():
    batch = BatchModel(HARDWARE)
    submit_job(batch, 0, "abcde")
    job, times = submit_job(batch, 1, "abcxe")
    batch.advance(10)
    assert job.cached_tokens == 300
    assert times == pytest.approx([1.2])


def test_eviction_removes_suffix_of_least_recently_used_prompt():
    batch = BatchModel(HARDWARE)
    for now, prompt in enumerate(["a" * 10, "b" * 10, "a" * 10, "c" * 13]):
        submit_job(batch, 10 * now, prompt)
    retained, _ = submit_job(batch, 50, "a" * 10)
    trimmed, _ = submit_job(batch, 60, "b" * 10)
    assert (retained.cached_tokens, trimmed.cached_tokens) == (900, 600)


@pytest.mark.parametrize("interval", [1, 4, 100])
@pytest.mark.parametrize(("sequences", "step"), [(1, 0.03), (5, 0.07)])
def test_decode_step_time_grows_with_batch_size(sequences, step, interval):
    batch = BatchModel(HARDWARE)
    jobs = [submit_job(batch, 0, "", output=11, interval=interval) for _ in range(sequences)]
    batch.advance(10)
    assert [times[-1] for _, times in jobs] == pytest.approx([10 * step] * sequences)


def test_chunked_prefill_stalls_running_sequences():
    batch = BatchModel(replace(HARDWARE, prefill_chunk_tokens=200))
    _, decoding = submit_job(batch, 0, "", output=4)
    _, prefilled = submit_job(batch, 0.01, "abcd")
    batch.advance(10)
    assert prefilled == pytest.approx([0.48])
    assert decoding == pytest.approx([0.02, 0.25, 0.48, 0.51])


def test_waiting_prompts_share_step_and_late_prompt_joins_next_step():
    batch = BatchModel(replace(HARDWARE, prefill_chunk_tokens=300))
    submit_job(batch, 0, "", output=100)
    times = [submit_job(batch, 0.03, prompt)[1] for prompt in ("a", "b", "cd")]
    _, late = submit_job(batch, 0.39, "e")
    batch.advance(10)
    assert [first for [first] in (*times, late)] == pytest.approx([0.38, 0.38, 0.51, 0.64])


def test_cached_output_blocks_evict_prompt_blocks():
    batch = BatchModel(HARDWARE)
    submit_job(batch, 0, "a" * 10)
    submit_job(batch, 10, "b", output=1000)
    submit_job(batch, 100, "c" * 12)
    repeated, _ = submit_job(batch, 200, "a" * 10)
    assert repeated.cached_tokens == 600


def test_job_waits_for_kv_memory_unless_its_prefix_is_shared():
    batch = BatchModel(HARDWARE)
    submit_job(batch, 0, "a" * 20, output=100)
    sharing, _ = submit_job(batch, 2.5, "a" * 20, output=100)
    other, _ = submit_job(batch, 3, "b" * 20)
    batch.advance(4)
    assert (sharing.stage, other.stage) == (JobStage.DECODE, JobStage.WAITING)
    assert batch.kv_usage == pytest.approx(22 / 30)
    batch.advance(100)
    assert other.generated_tokens == 1


def test_cancelled_prefill_caches_only_computed_blocks():
    batch = BatchModel(HARDWARE)
    cancelled, times = submit_job(batch, 0, "abcdefgh")
    batch.cancel(cancelled, 0.35)
    repeated, _ = submit_job(batch, 1, "abcdefgh")
    assert (times, repeated.cached_tokens) == ([], 300)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.sampled_from(
        [
            HARDWARE,
            replace(HARDWARE, prefill_chunk_tokens=250, max_sequences=3),
            Hardware(cache_tokens=3000, block_tokens=100, max_sequences=2),
            Hardware(cache_tokens=3000, block_tokens=100, prefill_chunk_tokens=250),
        ]
    ),
    st.lists(st.tuples(st.floats(0, 1), st.text("ab", max_size=40), st.integers(0, 50))),
)
def test_every_job_finishes_and_frees_its_blocks(hardware, arrivals):
    batch, now, jobs = BatchModel(hardware), 0.0, []
    for gap, prompt, output in arrivals:
        now += gap
        if output:
            jobs.append(submit_job(batch, now, prompt, output, interval=7)[0])
        elif jobs:
            batch.cancel(jobs.pop(), now)
    batch.advance(1e6)
    assert [job.generated_tokens for job in jobs] == [job.output_tokens for job in jobs]
    assert (batch.running_count, batch.waiting_count, batch.cache.used_block_count) == (0, 0, 0)
