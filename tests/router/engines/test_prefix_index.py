from hypothesis import given, settings
from hypothesis import strategies as st

from router.engines.bounded_map import BoundedMap
from router.engines.prefix_cache import PrefixCache
from router.engines.prefix_index import BlockLayout
from testkit.scheduling import SchedulerHarness, generate_prompt

LAYOUT = BlockLayout.build_default()


def test_match_is_close_to_common_prefix_length():
    prompt = generate_prompt(1, 300_000)
    harness = SchedulerHarness(1)
    harness.run_request(prompt)
    for common in 200, 1500, 9000, 70_000, 290_000:
        cached = (
            harness.explain_request(prompt[:common] + generate_prompt(2, 20_000))[0].cached_tokens
            * 4
        )
        assert common - max(512, common // 6) <= cached <= common


def test_equal_blocks_after_different_prefixes_do_not_match():
    tail = generate_prompt(1, 4000)
    first, second = (LAYOUT.compute_hashes(0, generate_prompt(seed, 128) + tail) for seed in (2, 3))
    assert set(first).isdisjoint(second)


def test_only_start_of_huge_prompt_is_hashed():
    prompt = bytes(20 << 20)
    assert LAYOUT.compute_hashes(0, prompt) == LAYOUT.compute_hashes(0, prompt[: 4 << 20])


def test_index_size_is_bounded_and_recent_prompts_match():
    harness = SchedulerHarness(2)
    for pod in 0, 1:
        harness.apply_metrics(pod, cache_tokens=25_000)
    sizes = []
    for seed in range(500):
        last = harness.run_request(generate_prompt(seed, 4096))
        sizes.append(sum(len(pod.cache) for pod in harness.engines))
    assert max(sizes[100:]) <= 2 * 25 * len(LAYOUT.compute_hashes(0, bytes(4096)))
    assert harness.explain_request(generate_prompt(499, 4096))[last].cached_tokens == 1024
    assert not any(
        candidate.cached_tokens
        for candidate in harness.explain_request(generate_prompt(0, 4096)).values()
    )


def test_total_blocks_of_all_pods_are_bounded(monkeypatch):
    monkeypatch.setattr("router.engines.prefix_index.MAX_BLOCKS", 400)
    harness = SchedulerHarness(4)
    for seed in range(400):
        harness.run_request(generate_prompt(seed, 2048), pod_index=seed % 4)
    assert 300 < sum(len(pod.cache) for pod in harness.engines) <= 400


def test_single_block_prompts_are_bounded_by_run_limit(monkeypatch):
    monkeypatch.setattr("router.engines.prefix_index.MAX_BLOCKS", 400)
    harness = SchedulerHarness(1)
    for seed in range(400):
        harness.run_request(generate_prompt(seed, 200))
    assert 90 < len(harness.engines[0].cache) <= 100
    assert harness.explain_request(generate_prompt(399, 200))[0].cached_tokens


def compute_hashes(pieces):
    return LAYOUT.compute_hashes(0, b"".join(generate_prompt(n, 256) for n in pieces))


PROMPTS = st.lists(st.integers(0, 2), min_size=1, max_size=8).map(compute_hashes)


@settings(derandomize=True, deadline=None)
@given(st.lists(PROMPTS, min_size=1, max_size=30), st.sampled_from([(4096, 99), (1 << 20, 12)]))
def test_cache_matches_reference_lru(prompts, limits):
    cache, blocks = PrefixCache(), {}
    cache.capacity, cache.max_blocks = capacity, block_limit = limits
    for hashes in prompts:
        for n in reversed(range(len(hashes))):
            blocks.pop(hashes[n], None)
            blocks[hashes[n]] = LAYOUT.ends[n + 1] - LAYOUT.ends[n]
        before = len(blocks)
        if sum(blocks.values()) > capacity or len(blocks) > block_limit:
            while sum(blocks.values()) > capacity * 31 / 32 or len(blocks) > block_limit:
                del blocks[next(iter(blocks))]

        assert cache.add_prompt(hashes, LAYOUT.ends) == before - len(blocks)
        assert (len(cache), cache.size) == (len(blocks), sum(blocks.values()))
        assert list(map(cache.count_matching_blocks, prompts)) == [
            len(blocks.keys() & p) for p in prompts
        ]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(PROMPTS, st.none() | st.integers(0, 6)), max_size=30))
def test_removed_prompt_keeps_its_head_and_counts_stay_correct(steps):
    cache = PrefixCache()
    for hashes, kept in steps:
        if kept is None:
            cache.add_prompt(hashes, LAYOUT.ends)
            assert cache.count_matching_blocks(hashes) == len(hashes)
        else:
            before = cache.count_matching_blocks(hashes)
            cache.remove_prompt(hashes, kept_blocks=kept)
            assert cache.count_matching_blocks(hashes) == min(before, kept)
    cache.evict_before(cache.get_lru_serial())
    assert (len(cache), cache.size) == (0, 0)
    assert not any(cache.count_matching_blocks(hashes) for hashes, _ in steps)


@settings(derandomize=True, deadline=None)
@given(st.lists(PROMPTS, min_size=1, max_size=6), st.integers(0, 8), st.integers(0, 8))
def test_readded_prompts_count_once_after_their_head_was_removed(prompts, cut, kept):
    cache, start = PrefixCache(), prompts[0][: cut + 1]
    for hashes in *prompts, start:
        cache.add_prompt(hashes, LAYOUT.ends)
    cache.remove_prompt(start, kept_blocks=kept)
    for hashes in prompts:
        cache.add_prompt(hashes, LAYOUT.ends)
    assert len(cache) == len(set().union(*prompts))


def test_bounded_map_keeps_recent_keys_and_drops_old_ones():
    recent = BoundedMap(10)
    for n in range(100):
        recent.put(n, str(n))
    assert [recent.get(n) for n in range(90, 100)] == [str(n) for n in range(90, 100)]
    assert not any(recent.get(n) for n in range(80))
