import random
from collections import Counter

import pytest

from datastore.meta import Key
from datastore.pod import Pod
from datastore.server import MODEL_SERVER
from router.context import FailureKind
from testkit import manifests
from testkit.scheduling import SchedulerHarness, generate_prompt


def get_mean_slowness(engine):
    return (engine.prefill_latency.ratio + engine.decode_latency.ratio) / 2


def count_by_pod(requests):
    return Counter(request.pod for request in requests)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("size", [10, 4000])
def test_a_burst_between_two_scrapes_spreads(size, stream):
    harness = SchedulerHarness(4)
    for pod in range(4):
        harness.apply_metrics(pod, running=0, waiting=0, kv_usage=0.1 * pod)
    requests = [
        harness.dispatch_request(generate_prompt(seed, size), stream=stream) for seed in range(40)
    ]
    assert set(count_by_pod(requests).values()) == {10}


def test_a_burst_of_one_long_prompt_spreads():
    harness = SchedulerHarness(4)
    requests = [
        harness.dispatch_request(generate_prompt(1, 20_000)).report_first_token()
        for _ in range(200)
    ]
    assert min(count_by_pod(requests)[pod] for pod in range(4)) > 35


def test_short_prompts_go_round_robin_over_idle_pods():
    harness = SchedulerHarness(4)
    assert Counter(harness.run_request(b"hi") for _ in range(8)) == dict.fromkeys(range(4), 2)


def test_prefix_stays_on_its_pod_while_that_is_not_overloaded():
    harness = SchedulerHarness(4)
    assert (
        len(
            {
                harness.run_request(generate_prompt(1, 8000) + generate_prompt(seed, 300))
                for seed in range(2, 60)
            }
        )
        == 1
    )


def test_a_system_prompt_moves_on_to_empty_caches_when_its_pod_is_full():
    harness = SchedulerHarness(4)
    for pod in range(4):
        harness.apply_metrics(pod, cache_tokens=20_000)
    used = {
        harness.run_request(generate_prompt("system", 8000) + generate_prompt(seed, 8000))
        for seed in range(80)
    }
    assert len(used) == 4


def test_a_long_queue_outweighs_a_short_match():
    harness = SchedulerHarness(2)
    cached_pod = harness.run_request(generate_prompt(1, 1024))
    harness.dispatch_request(generate_prompt(2, 200_000), pod_index=cached_pod)
    assert (
        harness.dispatch_request(generate_prompt(1, 1024) + generate_prompt(3, 1000)).pod
        != cached_pod
    )


def test_one_long_prefill_outweighs_several_decodes():
    harness = SchedulerHarness(2)
    harness.dispatch_request(generate_prompt(0, 100_000), pod_index=0)
    for seed in range(1, 4):
        harness.dispatch_request(generate_prompt(seed, 400), pod_index=1).report_first_token()
    assert harness.dispatch_request(generate_prompt(9, 400)).pod == 1


def test_nearly_finished_prefill_has_a_low_cost():
    harness = SchedulerHarness(2)
    harness.dispatch_request(
        generate_prompt(0, 400_000), pod_index=0
    )  # 10 s at the prior's prefill speed
    harness.now += 9
    harness.dispatch_request(generate_prompt(1, 200_000), pod_index=1)
    assert harness.dispatch_request(generate_prompt(2, 400)).pod == 0


def test_a_unary_request_stops_being_pending_when_its_prefill_should_be_over():
    harness = SchedulerHarness(1)
    harness.dispatch_request(generate_prompt(0, 40_000), stream=False)
    assert harness.explain_request()[0].terms["queue"] == pytest.approx(1)
    harness.now += 1.1
    assert harness.explain_request()[0].terms["queue"] == 0
    assert (
        harness.engines[0].load.request_count,
        harness.engines[0].load.pending_prefill_tokens,
    ) == (1, 0)


@pytest.mark.parametrize("stream", [True, False])
def test_prefill_time_per_token_is_learned(stream):
    harness = SchedulerHarness(1)
    for seed in range(200):
        prompt, output = 1000 + seed % 7 * 1000, 20 + seed % 5 * 20
        request = harness.dispatch_request(generate_prompt(seed, 4 * prompt), stream=stream)
        harness.now += prompt / 2000
        request.report_first_token()
        harness.now += output / 50
        request.complete_request(output)
    assert harness.explain_request(generate_prompt("new", 40_000))[0].terms[
        "prefill"
    ] == pytest.approx(5, rel=0.1)


def test_slow_pod_is_avoided_and_retested_later():
    harness = SchedulerHarness(2)
    for seed in range(60):
        request = harness.dispatch_request(generate_prompt(seed, 4000), pod_index=seed % 2)
        for step in request.report_first_token, lambda: request.complete_request(50):  # noqa: B023
            harness.now += 3 if request.pod else 1
            step()
    assert get_mean_slowness(harness.engines[1]) > 2 * get_mean_slowness(harness.engines[0])

    def iter_picks_at_latency(seconds):
        for seed in range(60):
            request = harness.dispatch_request(generate_prompt(f"{seconds} {seed}", 4000))
            for step in request.report_first_token, lambda: request.complete_request(50):  # noqa: B023
                harness.now += seconds if request.pod else 1
                step()
            yield request.pod

    assert 1 <= sum(iter_picks_at_latency(3)) <= 5
    assert sum(list(iter_picks_at_latency(1))[20:]) >= 12


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("stalled", [0, 5, 21])
def test_one_stall_does_not_mark_a_pod_as_slow(stalled, stream):
    harness = SchedulerHarness(4)
    for seed in range(60):
        request = harness.dispatch_request(
            generate_prompt(seed, 4000), pod_index=seed % 4, stream=stream
        )
        harness.now += 1 if seed == stalled else 0.002
        request.report_first_token()
        harness.now += 1 if seed == stalled else 0.002
        request.complete_request(16)
        assert set(map(get_mean_slowness, harness.engines)) == {1}


def test_pod_under_kv_cache_pressure_is_avoided():
    harness = SchedulerHarness(2)
    harness.apply_metrics(0, running=0, kv_usage=0.97, cache_tokens=100_000)
    harness.apply_metrics(1, running=0, kv_usage=0.2, cache_tokens=100_000)
    assert {
        harness.dispatch_request(generate_prompt(seed, 400)).report_first_token().pod
        for seed in range(3)
    } == {1}


def test_untracked_running_requests_count_as_load():
    harness = SchedulerHarness(2)
    harness.apply_metrics(0, running=10, waiting=0)
    harness.apply_metrics(1, running=0, waiting=0)
    assert count_by_pod(
        harness.dispatch_request(b"hi").report_first_token() for _ in range(20)
    ) == {0: 5, 1: 15}


def test_untracked_waiting_requests_count_as_queue_time():
    harness = SchedulerHarness(2)
    harness.run_request(generate_prompt(0, 4000))
    harness.apply_metrics(0, running=2, waiting=3)
    harness.apply_metrics(1, running=6, waiting=0)
    assert harness.dispatch_request(generate_prompt(1, 4000)).pod == 1


def test_pod_without_metrics_is_treated_as_average_instead_of_idle():
    harness = SchedulerHarness(3)
    harness.apply_metrics(0, running=10, waiting=0)
    harness.apply_metrics(1, running=30, waiting=0)
    harness.apply_metrics(2)
    assert count_by_pod(
        harness.dispatch_request(b"hi").report_first_token() for _ in range(10)
    ) == {0: 10}
    assert count_by_pod(
        harness.dispatch_request(b"hi").report_first_token() for _ in range(10)
    ) == {0: 5, 2: 5}


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("has_first_token", [True, False])
@pytest.mark.parametrize("is_failed", [True, False])
def test_load_returns_to_zero_however_a_request_ends(is_failed, has_first_token, stream):
    harness = SchedulerHarness(1)
    request = harness.dispatch_request(generate_prompt(1, 4000), stream=stream)
    assert harness.engines[0].load.pending_prefill_tokens == 1000
    if has_first_token:
        request.report_first_token()
    if is_failed:
        request.fail_request()
    else:
        request.complete_request()
    harness.now += 100
    harness.explain_request()
    [pod] = harness.engines
    assert pod.load.request_count == pod.load.pending_prefill_tokens == pod.load.prompt_tokens == 0


def test_a_prompt_counts_as_cached_from_dispatch_and_no_longer_if_the_attempt_fails():
    harness = SchedulerHarness(1)
    harness.run_request(generate_prompt(1, 1024))
    prompt = generate_prompt(1, 1024) + generate_prompt(2, 1024)
    request = harness.dispatch_request(prompt)
    assert harness.explain_request(prompt)[0].cached_tokens == 512
    request.fail_request()
    assert harness.explain_request(prompt)[0].cached_tokens == 256


def test_a_container_restart_empties_the_pods_cache_and_its_last_request_still_ends():
    harness = SchedulerHarness(1)
    request = harness.dispatch_request(generate_prompt(1, 4000)).report_first_token()
    harness.create_pods(1, restarts=1)
    request.complete_request()
    assert harness.explain_request(generate_prompt(1, 4000))[0].cached_tokens == 0
    assert harness.engines[0].load.request_count == 0


@pytest.mark.parametrize("pods", [8, 300])
def test_replicas_without_shared_state_pick_the_same_pod_for_a_new_prefix(pods):
    first, second = SchedulerHarness(pods), SchedulerHarness(pods)
    second.run_request(b"something that only it has seen")
    prompts = [generate_prompt(seed, 2000) for seed in range(60)]
    initial_pods = [first.run_request(prompt) for prompt in prompts]
    assert [second.run_request(prompt) for prompt in reversed(prompts)] == initial_pods[::-1]
    assert len(set(initial_pods)) >= 7


def test_a_new_pod_takes_only_its_share_of_cold_prefixes():
    before, after = SchedulerHarness(7), SchedulerHarness(8)
    moves = [
        (before.run_request(generate_prompt(s, 500)), after.run_request(generate_prompt(s, 500)))
        for s in range(200)
    ]
    assert {new for old, new in moves if old != new} == {7}


def test_a_session_keeps_its_pod_until_that_is_far_busier():
    harness = SchedulerHarness(4)
    session_pod = harness.run_request(generate_prompt(0, 100), session="s")
    requests = [
        harness.dispatch_request(generate_prompt(seed, 100), session="s").report_first_token()
        for seed in range(1, 400)
    ]
    assert {request.pod for request in requests[:6]} == {session_pod}
    assert len(count_by_pod(requests)) == 4


def test_sessions_are_isolated_by_tenant():
    harness = SchedulerHarness(4)
    session_pod = harness.run_request(session="s", tenant="ann")
    assert harness.explain_request(session="s", tenant="ann")[session_pod].terms["affinity"] < 0
    assert harness.explain_request(session="s", tenant="bob")[session_pod].terms["affinity"] == 0


def test_adapter_prefers_pods_that_list_it_then_pods_without_a_model_list():
    harness = SchedulerHarness(3)

    def get_adapter_pods(*model_lists):
        for pod, names in enumerate(model_lists):
            harness.set_model_list(pod, names)
        return {harness.run_request(model="sql") for _ in range(6)}

    assert get_adapter_pods(["demo"], ["demo", "sql"], None) == {1}
    assert harness.explain_request(model="sql")[0].excluded == "does not have sql"
    assert len({harness.run_request() for _ in range(6)}) == 3
    assert get_adapter_pods(["demo"], ["demo"], None) == {2}
    assert get_adapter_pods(["demo"], ["demo"], ["demo"]) == {0, 1, 2}


def test_an_adapter_prefers_a_gpu_where_it_need_not_be_swapped_in():
    harness = SchedulerHarness(2)
    harness.run_request()
    harness.apply_metrics(0, active_adapters=frozenset({"other"}), adapter_slots=1)
    harness.apply_metrics(1, active_adapters=frozenset({"sql"}), adapter_slots=1)
    assert {harness.run_request(model="sql") for _ in range(4)} == {1}


def test_prefill_follows_its_cache_and_otherwise_the_group_with_less_decode_load():
    harness = SchedulerHarness(
        [("a", "prefill"), ("a", "decode"), ("b", "prefill"), ("b", "decode")]
    )
    harness.run_request(generate_prompt(1, 40_000), pod_index=0)
    for _ in range(5):
        harness.dispatch_request(pod_index=1).report_first_token()
    assert {harness.run_request(generate_prompt(seed, 400)) for seed in range(2, 8)} == {2}
    assert harness.run_request(generate_prompt(1, 40_000)) == 0


def test_free_slots_follow_the_in_flight_count_after_a_scrape_shows_a_queue():
    harness = SchedulerHarness(1)
    [engine] = harness.engines
    requests = [harness.dispatch_request() for _ in range(6)]
    assert engine.metrics.has_free_slot(engine.load)
    harness.apply_metrics(0, running=4, waiting=2)
    has_free_slot = []
    for request in requests:
        request.complete_request()
        has_free_slot.append(engine.metrics.has_free_slot(engine.load))
    assert has_free_slot == [False] + [True] * 5


@pytest.mark.parametrize("pods", [4, 100])
def test_explain_predicts_the_next_pick_without_side_effects(pods):
    explained, baseline = SchedulerHarness(pods), SchedulerHarness(pods)
    for seed in range(60):
        prompt = generate_prompt(seed % 5, 3000) + generate_prompt(seed, 500) if seed % 3 else b"hi"
        explained.explain_request(generate_prompt(seed, 900))
        scores = explained.explain_request(prompt)
        pod = explained.dispatch_request(prompt).pod
        assert pod == baseline.dispatch_request(prompt).pod
        assert [n for n, score in scores.items() if score.chosen] == [pod]
        assert scores[pod].cost == pytest.approx(sum(scores[pod].terms.values()))
        assert len(scores) == pods
    series = "kthena_router_prefix_cache_match_ratio"
    families = [
        next(f for f in r.metrics.families if f.name == series) for r in (explained, baseline)
    ]
    assert families[0] == families[1]


def test_large_pool_scores_few_pods_yet_spreads_load_and_keeps_prefix_affinity():
    harness = SchedulerHarness(1000)
    prompts = [generate_prompt(seed, 3000) for seed in range(3000)]
    requests = [harness.dispatch_request(prompt).report_first_token() for prompt in prompts]
    assert max(count_by_pod(requests).values()) <= 5
    assert (
        sum(score.cost is not None for score in harness.explain_request(prompts[0]).values()) < 20
    )
    for request in requests:
        request.fail_request()
    for prompt, request in list(zip(prompts, requests, strict=True))[::30]:
        assert harness.run_request(prompt + b"and more" * 100) == request.pod


def test_prompt_returns_to_its_pod_after_some_hints_are_overwritten():
    harness, get_random_bits = SchedulerHarness(200), random.Random(1).getrandbits
    initial_pods = [
        harness.run_request(generate_prompt(seed, 16_000), pod_index=seed) for seed in range(60)
    ]
    for engine in harness.engines:
        harness.fleet.index.hints.add_blocks(
            [get_random_bits(64) for _ in range(2500)], engine.number
        )
    assert [
        harness.run_request(generate_prompt(seed, 16_000) + b"and more" * 100) for seed in range(60)
    ] == initial_pods


def test_large_pool_keeps_session_affinity():
    harness = SchedulerHarness(1000)
    session_pod = harness.run_request(pod_index=700, session="s")
    assert harness.run_request(generate_prompt(1, 500), session="s") == session_pod


def test_prompt_stays_cached_after_a_client_disconnect_but_not_after_an_engine_failure():
    harness = SchedulerHarness(1)
    harness.dispatch_request(generate_prompt(1, 4096)).report_first_token().fail_request(
        FailureKind.CANCELLED
    )
    harness.dispatch_request(generate_prompt(2, 4096)).report_first_token().fail_request(
        FailureKind.STREAM_INTERRUPTED
    )
    assert [
        harness.explain_request(generate_prompt(seed, 4096))[0].cached_tokens for seed in (1, 2)
    ] == [1024, 0]


@pytest.mark.parametrize("path", ["/v1/messages/count_tokens", "/v1/responses/input_tokens"])
def test_token_counting_updates_neither_the_prefix_index_nor_the_latency_model(path):
    harness = SchedulerHarness(2)
    for seed in range(60):
        harness.run_request(generate_prompt(seed, 4000), pod_index=seed % 2)
        harness.dispatch_request(
            generate_prompt("counted", 40_000), pod_index=0, stream=False, session="s", path=path
        ).complete_request(0)
    first, second = (
        harness.explain_request(generate_prompt("counted", 40_000), session="s")[pod]
        for pod in (0, 1)
    )
    assert first.cached_tokens == first.terms["affinity"] == 0
    assert first.terms["prefill"] == second.terms["prefill"]


def test_pod_stays_usable_after_a_server_that_bound_it_with_tls_is_deleted():
    harness = SchedulerHarness(1)
    port = {"port": 8000, "protocol": "https"}
    tls_server = MODEL_SERVER.parse(manifests.build_model_server("other", workloadPort=port))
    pod = Pod(Key("default", "pod-0"), "", {}, "127.0.0.1", "Running", ready=True)
    harness.store.put_server(tls_server.meta, tls_server.spec, [pod])
    harness.store.servers.put(tls_server.meta.key, None)
    assert list(harness.fleet.by_id.values()) == harness.engines
    assert harness.run_request(generate_prompt(1, 4000)) == 0
