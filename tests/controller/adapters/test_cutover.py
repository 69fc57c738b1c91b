"""A change of `source`, with calls that finish in random order: one version serves at a time."""

import random
from dataclasses import replace

import pytest

from controller.adapters.placement import UNLOADING_ACTIONS, AdapterPodState, can_serve
from controller.adapters.plan import build_plan
from datastore.adapter import MODEL_ADAPTER
from testkit.manifests import build_model_adapter

ROLES = {"p": "prefill", "d": "decode", "e": None}


def build_pod_states(topology):
    """Each word of `topology` is a group. A capital letter is a pod with version 1 loaded."""
    return [
        AdapterPodState(
            f"{group}-{index}",
            role=ROLES[letter.lower()],
            group=str(group),
            version="outdated" if letter.isupper() else "nothing",
            source="v1" if letter.isupper() else "",
        )
        for group, letters in enumerate(topology.split())
        for index, letter in enumerate(letters)
    ]


def finish_call(pod_state, failing_pods):
    if pod_state.active_action != "unload" and pod_state.name in failing_pods:
        return replace(
            pod_state, active_action=None, failure_count=1, error="rejected", is_backoff_over=False
        )
    if pod_state.active_action == "trial":
        return replace(pod_state, active_action=None, trial_passed=True)
    version, source = ("nothing", "") if pod_state.active_action == "unload" else ("current", "v2")
    return replace(
        pod_state, active_action=None, trial_passed=False, version=version, source=source
    )


def run_change(topology, replicas=None, failing_pods=(), seed=0):
    """Return the pods that routers may use after each status write, until all calls finish."""
    spec = MODEL_ADAPTER.parse(build_model_adapter("sql", source="v2", replicas=replicas)).spec
    pod_states, source, rng, history = build_pod_states(topology), "v1", random.Random(seed), []
    for _ in range(100):
        plan = build_plan(spec, pod_states, source)
        source = plan.serving_source or source
        if plan.actions:
            pod_states = [
                replace(p, active_action=plan.actions.get(p, p.active_action)) for p in pod_states
            ]
            continue
        loaded = (p for p in pod_states if p.is_loaded and p.active_action not in UNLOADING_ACTIONS)
        history.append([pod_state for pod_state in loaded if pod_state not in plan.draining])
        if not (
            busy := [index for index, pod_state in enumerate(pod_states) if pod_state.active_action]
        ):
            return history
        index = rng.choice(busy)
        pod_states[index] = finish_call(pod_states[index], failing_pods)
    raise AssertionError(f"no convergence: {pod_states}")


def get_sources(history):
    return [
        "+".join(sorted({pod_state.source for pod_state in pod_states})) for pod_states in history
    ]


@pytest.mark.parametrize(
    ("topology", "replicas", "min_pod_count", "final_pod_count"),
    [
        ("EE", None, 1, 2),
        ("EEE", None, 1, 3),
        ("EEEEEEEE", None, 4, 8),
        ("Ee", 1, 1, 1),
        ("EEe", 2, 1, 2),
        ("EEee", 2, 2, 2),
        ("PD PD", None, 2, 4),
        ("PPDD", None, 2, 4),
        ("PDDD PDDD", None, 4, 8),
        ("PD PDDDDD", None, 2, 8),
        ("PD pd", 1, 2, 2),
    ],
)
def test_exactly_one_version_serves_at_all_times(
    topology, replicas, min_pod_count, final_pod_count
):
    for seed in range(10):
        history = run_change(topology, replicas, seed=seed)
        sources = get_sources(history)
        assert (set(sources), sources) == ({"v1", "v2"}, sorted(sources))
        assert all(map(can_serve, history))
        assert (min(map(len, history)), len(history[-1])) == (min_pod_count, final_pod_count)


@pytest.mark.parametrize("topology", ["E", "PD", "PDDD"])
def test_only_holder_serves_during_trial_and_is_then_replaced(topology):
    history = run_change(topology)
    sources = get_sources(pod_states for pod_states in history if can_serve(pod_states))
    assert (set(sources), sources) == ({"v1", "v2"}, sorted(sources))
    assert len(history[-1]) == len(topology)


@pytest.mark.parametrize(
    ("failing_count", "source", "pod_count"), [(1, "v2", 3), (2, "v2", 2), (3, "v1", 4)]
)
def test_old_version_is_kept_unless_half_of_pods_can_load_new_version(
    failing_count, source, pod_count
):
    history = run_change("EEEE", failing_pods=["0-3", "0-2", "0-1"][:failing_count])
    assert (get_sources(history)[-1], len(history[-1])) == (source, pod_count)
