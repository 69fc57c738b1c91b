"""Adapter placement, given each pod's state."""

from collections import Counter
from dataclasses import replace

import pytest

from controller.adapters.placement import AdapterPodState
from controller.adapters.plan import build_plan
from controller.adapters.status import build_status
from datastore.adapter import MODEL_ADAPTER
from testkit.manifests import build_model_adapter

OLD = {"version": "outdated", "source": "org/old"}
STATES = {
    "empty": {},
    "loaded": {"version": "current"},
    "old": OLD,
    "trial-passed": OLD | {"trial_passed": True},
    "in-trial": OLD | {"active_action": "trial"},
    "trial-loaded": {"version": "current", "is_trial_loaded": True},
    "unknown": {"version": None},
    "hung": {"version": None, "problem": "did not respond"},
    "rejected": {"failure_count": 1, "error": "rejected", "is_backoff_over": False},
    "trial-failed": OLD | {"failure_count": 1, "error": "rejected", "is_backoff_over": False},
    "loading": {"active_action": "load"},
    "propagating": {"version": "current", "active_action": "load"},
    "replacing": {"active_action": "replace", "trial_passed": True},
    "abandoned-load": {"active_action": "load", "is_abandoned": True},
    "abandoned-trial": OLD | {"active_action": "trial", "is_abandoned": True},
    "reverted": {"version": "current", "active_action": "trial", "is_abandoned": True},
    "deselected": {"version": "current", "eligible": False},
}


def plan_adapter(pod_states, replicas=None, name="sql"):
    return build_plan(
        MODEL_ADAPTER.parse(build_model_adapter(name, replicas=replicas)).spec, pod_states
    )


@pytest.mark.parametrize(
    ("replicas", "states", "actions", "ready", "up_to_date"),
    [
        (None, "", "", "NoReadyPods", "NotEnoughPods"),
        (None, "empty unknown", "load -", "Loading", "Progressing"),
        (None, "propagating", "-", "Loading", "Progressing"),
        (None, "loaded hung empty", "- - load", "Loaded", "PodsFailing"),
        (None, "rejected", "-", "LoadFailed", "PodsFailing"),
        (None, "deselected", "unload", "NoReadyPods", "Progressing"),
        (1, "empty unknown", "- -", "Loading", "Progressing"),
        (1, "empty loaded hung", "- - -", "Loaded", "UpToDate"),
        (1, "empty loading", "- -", "Loading", "Progressing"),
        (1, "hung empty", "- load", "Loading", "Progressing"),
        (1, "rejected empty", "- load", "LoadFailed", "PodsFailing"),
        (1, "rejected loaded", "- -", "Loaded", "UpToDate"),
        (3, "loaded loaded", "- -", "Loaded", "NotEnoughPods"),
        # A new source.
        (1, "old empty", "- load", "Loading", "Progressing"),
        (1, "old propagating", "- -", "Loading", "Progressing"),
        (1, "old loaded", "unload -", "Loaded", "Progressing"),
        (1, "old rejected", "- -", "LoadFailed", "PodsFailing"),
        (None, "old old", "trial -", "Loading", "Progressing"),
        (None, "old empty", "- load", "Loading", "Progressing"),
        (None, "in-trial old", "- -", "Loading", "Progressing"),
        (None, "trial-passed old old", "- trial trial", "Loading", "Progressing"),
        (None, "trial-passed in-trial", "- -", "Loading", "Progressing"),
        (None, "trial-passed trial-passed replacing loaded", "- - - -", "Loading", "Progressing"),
        (
            None,
            "trial-passed trial-passed loaded loaded",
            "replace replace - -",
            "Loaded",
            "Progressing",
        ),
        (None, "trial-loaded", "remove_trial", "Loaded", "UpToDate"),
        (None, "old trial-failed", "- -", "LoadFailed", "PodsFailing"),
        (None, "old trial-failed loaded hung", "trial - - -", "LoadFailed", "PodsFailing"),
        # A source that changes during its call.
        (1, "abandoned-load empty", "- load", "Loading", "Progressing"),
        (None, "abandoned-load old", "- trial", "Loading", "Progressing"),
        (None, "abandoned-trial old", "- trial", "Loading", "Progressing"),
        (None, "reverted", "-", "Loaded", "UpToDate"),
    ],
)
def test_pod_states_determine_actions_and_conditions(replicas, states, actions, ready, up_to_date):
    pod_states = [
        AdapterPodState(f"pod-{n}", **STATES[state]) for n, state in enumerate(states.split())
    ]
    plan = plan_adapter(pod_states, replicas)
    assert [plan.actions.get(pod_state, "-") for pod_state in pod_states] == actions.split()
    assert [c.reason for c in build_status("org/sql", pod_states, plan).conditions] == [
        ready,
        up_to_date,
    ]


def test_adapters_spread_over_pods_and_do_not_move_to_new_pods():
    pods = [AdapterPodState(f"pod-{n}") for n in range(4)]
    selected = {f"a{n}": plan_adapter(pods, 1, f"a{n}").desired[0].name for n in range(100)}
    assert min(Counter(selected.values())[pod.name] for pod in pods) > 10
    for name, holder in selected.items():
        scaled_pods = [AdapterPodState(f"new-{n}") for n in range(4)] + [
            AdapterPodState(holder, version="current")
        ]
        assert plan_adapter(scaled_pods, 1, name).actions == {}


@pytest.mark.parametrize("groups", ["pd pd pd", "ppddd", "pddd p pd d", "ppd pdd"])
@pytest.mark.parametrize("replicas", [1, 2, 3])
def test_pd_group_loads_adapter_on_pairs_and_converges(groups, replicas):
    pod_states = [
        AdapterPodState(
            f"{group}-{n}", role="prefill" if letter == "p" else "decode", group=str(group)
        )
        for group, letters in enumerate(groups.split())
        for n, letter in enumerate(letters)
    ]
    desired = plan_adapter(pod_states, replicas).desired
    prefill, decode = ([p.group for p in desired if p.role == r] for r in ("prefill", "decode"))
    assert set(prefill) == set(decode)
    assert max(len(prefill), len(decode)) <= replicas < len(desired)

    loaded = [replace(p, version="current") if p in desired else p for p in pod_states]
    assert plan_adapter(loaded, replicas).actions == {}
    assert (
        build_status("org/sql", loaded, plan_adapter(loaded, replicas))
        .get_condition("Ready")
        .status
    )
    prefill_only = [replace(p, version="nothing") if p.role == "decode" else p for p in loaded]
    assert (
        not build_status("org/sql", prefill_only, plan_adapter(prefill_only, replicas))
        .get_condition("Ready")
        .status
    )
