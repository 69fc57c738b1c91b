"""`spec.endpoints` from manifest files: readiness follows the polls."""

import json

import pytest
import yaml

from controller.files.manifests import ManifestSource
from datastore.meta import Key
from testkit.disaggregated import PD_GROUP
from testkit.engine import ErrorStatus
from testkit.manifests import build_model_route, build_static_server
from testkit.wait import wait_until


@pytest.fixture
def serve(routers, tmp_path):
    path = tmp_path / "routes.yaml"

    def write(server):
        path.write_text(yaml.safe_dump_all([server, build_model_route("demo")]))

    async def start(server):
        write(server)
        router = await routers.start(
            create_source=lambda runtime: ManifestSource(
                [path], runtime.table, runtime.reload_metrics, interval=0.02
            ),
            environment={"METRICS_SCRAPE_INTERVAL": "30ms"},
            base_ejection_seconds=0.02,
        )
        await wait_until(lambda: router.app.listener.is_ready)
        router.write = write
        return router

    return start


def get_server_status(router):
    return router.runtime.table.controllers["ModelServer"].reports[Key("default", "demo")].status


async def wait_for_ready_replicas(router, count):
    await wait_until(lambda: get_server_status(router).fields["readyReplicas"] == count)


async def test_endpoint_is_ready_and_routed_only_while_it_responds(engines, serve):
    first, second = await engines.start(), await engines.start()
    await second.kill()
    server = build_static_server("demo", a=first, b=second)
    server["spec"]["endpoints"][0]["address"] = "localhost"
    router = await serve(server)
    assert get_server_status(router).fields == {"matchedReplicas": 2, "readyReplicas": 1}
    expected_cause = "demo:b (connection failed (Connection refused))"
    assert (
        get_server_status(router).get_condition("AllPodsReady").message
        == f"1 of 2 pods ready: {expected_cause}"
    )
    assert {(await router.send_chat()).status for _ in range(4)} == {200}
    assert (await router.read_access_log())[0]["selected_pod"] == "demo:a"
    assert "Connection refused" in (await router.run_command("explain", "demo")).output
    [a, b] = json.loads((await router.run_command("status", "--json")).output)["pods"]
    assert (a["ready"], b["ready"]) == (True, False)
    await wait_until(lambda: any(poll.path == "/metrics" for poll in first.polls))

    first.inject_fault(ErrorStatus(503), polls=True)
    await wait_for_ready_replicas(router, 0)
    assert "demo:a (HTTP 503)" in get_server_status(router).get_condition("Ready").message
    assert (await router.send_chat()).error["code"] == "no_ready_pods"
    await second.start()
    await wait_for_ready_replicas(router, 1)
    assert (await router.send_chat()).status == 200


async def test_endpoint_that_responds_401_is_ready(engines, serve):
    engine = await engines.start()
    engine.inject_fault(ErrorStatus(401), polls=True)
    assert (
        get_server_status(await serve(build_static_server("demo", a=engine)))
        .get_condition("Ready")
        .status
    )


async def test_edit_keeps_unchanged_endpoints_and_stops_polling_removed_ones(engines, serve):
    pods = await engines.start_pods(3)
    router = await serve(build_static_server("demo", a=pods[0], b=pods[1]))
    fleet = router.app.fleet
    unchanged_engine = fleet.servers[Key("default", "demo")].by_pod[Key("default", "demo:a")]
    server = build_static_server("demo", a=pods[0], b=pods[2])
    for endpoint in server["spec"]["endpoints"]:
        server["spec"]["workloadPort"] = {"port": endpoint.pop("port")}
    router.write(server)

    def is_updated():
        assert unchanged_engine.is_ready
        return {(engine.endpoint.host, engine.is_ready) for engine in fleet.engines} == {
            (pods[0].host, True),
            (pods[2].host, True),
        }

    await wait_until(is_updated)
    await router.delete(server)
    assert not fleet.engines


async def test_endpoint_labels_form_prefill_decode_pairs(engines, serve):
    prefill, decode = await engines.start_pods(2)
    server = build_static_server("demo", prefill=prefill, decode=decode)
    server["spec"]["workloadSelector"] = {"pdGroup": PD_GROUP}
    for endpoint in server["spec"]["endpoints"]:
        endpoint["labels"] = {"group": "one", "role": endpoint["name"]}
    router = await serve(server)
    assert (await router.send_chat(max_tokens=5)).status == 200
    assert [pod.requests[0].json["max_tokens"] for pod in (prefill, decode)] == [1, 5]
    await decode.kill()
    await wait_until(
        lambda: get_server_status(router).get_condition("Ready").reason == "NoCompletePDGroup"
    )
