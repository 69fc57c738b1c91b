import random

import pytest

from datastore.meta import Key
from datastore.pod import Pod
from testkit.manifests import build_model_server
from testkit.table import build_running_pod, get_condition_reasons

CHAT = {"app": "chat"}
PD_SERVER = build_model_server(
    "chat",
    workloadSelector={
        "matchLabels": CHAT,
        "pdGroup": {
            "groupKey": "group",
            "prefillLabels": {"role": "prefill"},
            "decodeLabels": {"role": "decode"},
        },
    },
)


def build_pd_pod(role, group, **state):
    return build_running_pod(f"{role}-{group}", {**CHAT, "role": role, "group": group}, **state)


async def test_server_without_pods_is_not_ready(table):
    await table.apply(build_model_server("chat"))
    status = table.get_server_status("chat")
    assert status.fields == {"matchedReplicas": 0, "readyReplicas": 0}
    assert get_condition_reasons(status) == {
        "Ready": (False, "NoReadyPods"),
        "AllPodsReady": (False, "NoMatchingPods"),
    }
    assert status.get_condition("Ready").message == "No pod matches app=chat"


async def test_server_with_all_pods_ready_reports_both_conditions(table):
    await table.apply(
        build_model_server("chat"), build_running_pod("a", CHAT), build_running_pod("b", CHAT)
    )
    assert table.get_server_status("chat").fields == {"matchedReplicas": 2, "readyReplicas": 2}
    assert get_condition_reasons(table.get_server_status("chat")) == {
        "Ready": (True, "PodsReady"),
        "AllPodsReady": (True, "AllPodsReady"),
    }


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"ready": False}, "is not Ready"),
        ({"phase": "Pending"}, "is Pending"),
        ({"ip": ""}, "has no IP"),
        ({"deletionTimestamp": "2030-01-01T00:00:00Z"}, "is terminating"),
    ],
)
async def test_unready_pod_is_counted_and_named_but_not_bound(table, state, cause):
    await table.apply(
        build_model_server("chat"),
        build_running_pod("a", CHAT),
        build_running_pod("b", CHAT, **state),
    )
    status = table.get_server_status("chat")
    assert list(table.get_bound_pods("chat")) == ["a"]
    assert status.fields == {"matchedReplicas": 2, "readyReplicas": 1}
    assert get_condition_reasons(status) == {
        "Ready": (True, "PodsReady"),
        "AllPodsReady": (False, "PodsNotReady"),
    }
    assert status.get_condition("AllPodsReady").message == f"1 of 2 pods ready: b {cause}"


async def test_unready_pod_list_is_truncated(table):
    pods = [build_running_pod(name, CHAT, ready=False) for name in "edcba"]
    await table.apply(build_model_server("chat"), *pods)
    ready = table.get_server_status("chat").get_condition("Ready")
    assert ready.reason == "NoReadyPods"
    assert ready.message.endswith("a is not Ready, b is not Ready, c is not Ready and 2 more")


async def test_finished_pods_and_other_namespaces_are_not_counted(table):
    await table.apply(
        build_model_server("chat"),
        build_running_pod("done", CHAT, phase="Succeeded"),
        build_running_pod("evicted", CHAT, phase="Failed"),
        build_running_pod("foreign", CHAT, namespace="other"),
    )
    assert table.get_server_status("chat").fields == {"matchedReplicas": 0, "readyReplicas": 0}


async def test_pod_can_belong_to_several_servers_and_leave_one(table):
    await table.apply(build_model_server("chat"), build_model_server("big", {"size": "big"}))
    await table.apply(build_running_pod("a", {**CHAT, "size": "big"}))
    assert list(table.get_bound_pods("chat")) == list(table.get_bound_pods("big")) == ["a"]

    await table.apply(build_running_pod("a", CHAT, ip="127.0.0.9"))
    assert (table.get_bound_pods("chat"), table.get_bound_pods("big")) == ({"a": "127.0.0.9"}, {})


async def test_pod_event_enqueues_only_selecting_servers(table):
    await table.apply(*(build_model_server(name) for name in ("chat", "old", "other")))
    await table.apply(build_running_pod("a", {"app": "old"}))
    reconciled = []
    table.add_report_listener("ModelServer", lambda key: reconciled.append(key.name))
    await table.apply(build_running_pod("a", CHAT))
    assert sorted(reconciled) == ["chat", "old"]


async def test_store_is_updated_before_status_is_reported(table):
    bindings_at_report = []
    table.add_report_listener(
        "ModelServer", lambda *_: bindings_at_report.append(table.get_bound_pods("chat"))
    )
    await table.apply(build_running_pod("a", CHAT), build_model_server("chat"))
    assert bindings_at_report == [{"a": "127.0.0.1"}]


async def test_invalid_server_is_removed_without_affecting_others(table):
    await table.apply(
        build_model_server("chat"), build_model_server("twin", CHAT), build_running_pod("a", CHAT)
    )
    await table.apply(build_model_server("chat", labels={}))
    status = table.get_server_status("chat")
    assert get_condition_reasons(status)["Ready"] == (False, "InvalidSpec")
    assert "spec.workloadSelector.matchLabels" in status.get_condition("Ready").message
    assert status.fields == {"matchedReplicas": 0, "readyReplicas": 0}
    assert list(table.store.servers) == [Key("default", "twin")]


async def test_deleted_server_leaves_no_state(table):
    await table.apply(build_model_server("chat"), build_running_pod("a", CHAT))
    await table.delete("ModelServer", "chat")
    await table.apply(build_running_pod("b", CHAT))
    assert not table.store.servers
    assert not table.get_reports("ModelServer").values()


async def test_own_pods_are_bound_only_to_their_server(table):
    await table.apply(build_model_server("chat"), build_model_server("twin", CHAT))
    table.own_pods.put(
        Key("default", "chat"), (Pod.from_document(build_running_pod("fixed", CHAT)),)
    )
    await table.wait_until_idle()
    assert (list(table.get_bound_pods("chat")), table.get_bound_pods("twin")) == (["fixed"], {})


async def test_prefill_and_decode_must_be_ready_in_one_group(table):
    await table.apply(
        PD_SERVER,
        build_pd_pod("prefill", "0"),
        build_pd_pod("decode", "0", ready=False),
        build_pd_pod("decode", "1"),
    )
    status = table.get_server_status("chat")
    assert status.fields == {
        "matchedReplicas": 3,
        "readyReplicas": 2,
        "prefill": {"matchedReplicas": 1, "readyReplicas": 1},
        "decode": {"matchedReplicas": 2, "readyReplicas": 1},
        "readyGroups": 0,
    }
    assert get_condition_reasons(status)["Ready"] == (False, "NoCompletePDGroup")
    assert status.get_condition("Ready").message.endswith(
        "group 0 has no ready decode pod, group 1 has no ready prefill pod"
    )

    await table.apply(build_pd_pod("decode", "0"))
    assert table.get_server_status("chat").fields["readyGroups"] == 1
    assert get_condition_reasons(table.get_server_status("chat"))["Ready"] == (True, "PodsReady")


async def test_pods_without_group_label_form_no_group(table):
    pods = [build_running_pod(role, {**CHAT, "role": role}) for role in ("prefill", "decode")]
    await table.apply(PD_SERVER, *pods)
    ready = table.get_server_status("chat").get_condition("Ready")
    assert (ready.reason, "the label group" in ready.message) == ("NoCompletePDGroup", True)


async def test_role_counts_are_zero_without_pods_and_removed_with_pd_group(table):
    await table.apply(PD_SERVER)
    assert table.get_server_status("chat").fields["decode"] == {
        "matchedReplicas": 0,
        "readyReplicas": 0,
    }
    assert get_condition_reasons(table.get_server_status("chat"))["Ready"] == (False, "NoReadyPods")

    await table.apply(build_model_server("chat"))
    assert set(table.get_server_status("chat").fields) == {"matchedReplicas", "readyReplicas"}


@pytest.mark.parametrize("seed", range(5))
async def test_bindings_match_full_scan_after_random_edits(table, seed):
    choice = random.Random(seed).choice
    label_sets = [{"a": "1"}, {"a": "2"}, {"b": "1"}, {"a": "1", "b": "1"}, {"a": "2", "b": "1"}]
    pods, selectors = {}, {}
    for _ in range(300):
        name, labels, ready = choice("wxyz"), choice(label_sets), choice([True, True, False])
        match choice(["pod", "pod", "server", "no pod", "no server"]):
            case "pod":
                pods[name] = labels if ready else {}
                await table.apply(build_running_pod(name, labels, ready=ready))
            case "server":
                selectors[name] = labels
                await table.apply(build_model_server(name, labels))
            case "no pod":
                pods.pop(name, None)
                await table.delete("Pod", name)
            case "no server":
                selectors.pop(name, None)
                await table.delete("ModelServer", name)
        assert {key.name: set(table.get_bound_pods(key.name)) for key in table.store.servers} == {
            server: {pod for pod, labels in pods.items() if selector.items() <= labels.items()}
            for server, selector in selectors.items()
        }
