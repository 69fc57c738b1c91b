import asyncio
import json
import time

import pytest
from click.testing import CliRunner

from datastore.time_slicing import iter_time_sliced
from router.cli import main
from router.debug import overview
from testkit.engine import ErrorStatus, Hang
from testkit.manifests import (
    build_model_route,
    build_model_server,
    build_pod,
    build_pod_status,
    build_provider,
    build_provider_secret,
    with_annotations,
)
from testkit.router import build_backend_manifests, build_ready_pod
from testkit.wait import wait_until


async def get_debug_json(router, path, **options):
    async with router.session.get(router.debug_url + path, **options) as response:
        return response.status, await response.json()


async def test_status_shows_reason_of_each_unready_object(engines, routers):
    router = await routers.start(
        *build_backend_manifests("demo", await engines.start()),
        *(
            build_model_server("cold"),
            build_model_route("cold"),
            build_model_route("dangling", "absent"),
        ),
        build_pod("cold-0", {"app": "cold"})
        | build_pod_status(ip="", ready=False, phase="Pending"),
        build_model_route("typo", rulez=[]),
    )
    result = await router.run_command("status")
    lines = {" ".join(line.split()) for line in result.output.splitlines()}
    for expected in (
        "default/demo demo demo True RouteRegistered",
        "default/dangling dangling absent False BackendNotFound rules[0]: ModelServer absent",
        "default/typo - - False InvalidSpec spec.rulez: unknown field; did you mean 'rules'?",
        "default/cold - 0/1 0 - - False NoReadyPods 0 of 1 pods ready: cold-0 is Pending",
        "default/cold-0 cold - 0 - - - - - False Pending",
    ):
        assert any(line.startswith(expected) for line in lines), result.output


async def test_status_shows_pod_load_and_cache_hit_rate(engines, routers):
    engine = await engines.start()
    router = await routers.start(
        *build_backend_manifests("demo", engine), environment={"METRICS_SCRAPE_INTERVAL": "20ms"}
    )
    for _ in range(2):
        await router.send_chat(content="the same long prompt " * 100)
    engine.inject_fault(Hang())
    hanging = asyncio.create_task(router.send_chat())

    async def has_expected_load():
        [view] = json.loads((await router.run_command("status", "--json")).output)["pods"]
        return view["inFlight"] == 1 and 0.4 < (view["cacheHitRate"] or 0) < 0.6

    await wait_until(has_expected_load)
    engine.clear_faults()
    await hanging


async def test_unreachable_pod_is_reported_until_it_recovers(engines, routers):
    engine = await engines.start()
    router = await routers.start(
        *build_backend_manifests("demo", engine), environment={"METRICS_SCRAPE_INTERVAL": "20ms"}
    )
    await engine.kill()
    cause = f"demo-0 at {engine.host}:{engine.port}: connection failed (Connection refused)"

    async def run_status():
        return (await router.run_command("status")).output

    async def is_reported():
        return f"! No pod of ModelServer default/demo is reachable: {cause}" in await run_status()

    await wait_until(is_reported)
    assert "False  Unreachable  connection failed" in await run_status()
    result = await router.run_command("explain", "demo")
    assert cause in result.output.splitlines()[0]
    assert result.exit_code == 1

    await engines.start(host=engine.host, port=engine.port)

    async def is_cleared():
        return "is reachable" not in await run_status()

    await wait_until(is_cleared)


async def test_model_missing_from_all_vllm_pods_is_reported(engines, routers):
    engine = await engines.start()
    router = await routers.start(
        *build_backend_manifests("right", engine, model="demo"),
        *build_backend_manifests("typo", engine, model="dmeo"),
        *build_backend_manifests("unnamed", engine),
        *build_backend_manifests("sglang", engine, model="dmeo", inferenceEngine="SGLang"),
    )
    expected = [
        "No pod of ModelServer default/typo lists the model 'dmeo', only 'demo'.",
        "No pod of ModelServer default/unnamed lists the model 'unnamed', only 'demo'.",
    ]

    async def is_reported():
        return (await get_debug_json(router, "/debug/status"))[1]["problems"] == expected

    await wait_until(is_reported)
    result = await router.run_command("explain", "typo")
    assert (result.output.startswith(expected[0]), result.exit_code) == (True, 1)
    assert (await router.run_command("explain", "right")).exit_code == 0


async def test_rejected_config_reload_is_reported(tmp_path, routers):
    config = tmp_path / "router.yaml"
    config.write_text("{}")
    router = await routers.start(config=config)
    config.write_text("schedular: {}")

    async def is_reported():
        return "did you mean 'scheduler'" in (await router.run_command("status")).output

    await wait_until(is_reported)


async def test_status_escapes_control_characters_and_omits_credentials(routers):
    router = await routers.start(
        build_model_route("a", modelName="\x1b[2Jone\ntwo"),
        build_provider("hosted", secret="key", headers={"X-Org": "s3cret"}),
        build_provider_secret("key", "s3cret"),
    )
    text = (await router.run_command("status")).output
    assert r"\x1b[2Jone\ntwo" in text
    assert "default/hosted" in text
    assert "s3cret" not in text + (await router.run_command("status", "--json")).output


async def test_wrong_debug_port_prints_one_line_error(engines):
    engine = await engines.start()
    arguments = ["status", f"--debug-port={engine.port}"]
    result = await asyncio.to_thread(CliRunner().invoke, main, arguments)
    assert result.output.endswith("is not the debug port of an inferlane router\n")
    await engine.kill()
    result = CliRunner().invoke(main, arguments)
    assert "cannot connect to a router" in result.output
    assert (result.exit_code, result.output.count("\n")) == (1, 1)


async def test_debug_port_binds_loopback_and_rejects_other_hosts(routers):
    router = await routers.start(host="127.0.0.2")
    assert router.debug_url.startswith("http://127.0.0.1:")
    assert (await get_debug_json(router, "/debug/status", headers={"Host": "localhost:1"}))[
        0
    ] == 200
    assert (await get_debug_json(router, "/debug/status", headers={"Host": "page.example:1"}))[
        0
    ] == 403


async def test_config_dump_is_compatible_with_kthena(engines, routers):
    engine = await engines.start()
    _, server, route = documents = build_backend_manifests(
        "demo", engine, trafficPolicy={"timeout": "90s"}
    )
    router = await routers.start(*documents)
    key = {"namespace": "default", "name": "demo"}

    async def get_dump(path):
        return (await get_debug_json(router, f"/debug/config_dump/{path}"))[1]

    assert await get_dump("modelroutes") == {"modelroutes": [key | {"spec": route["spec"]}]}
    assert await get_dump("namespaces/default/modelservers/demo") == key | {
        "spec": server["spec"],
        "associatedPods": ["default/demo-0"],
        "decodePods": [],
        "prefillPods": [],
    }
    [item] = (await get_dump("pods"))["pods"]
    assert (item["podInfo"]["podIP"], item["engine"]) == (engine.host, "vLLM")
    assert item["modelServers"] == ["default/demo"]
    assert item["metrics"]["requestWaitingNum"] == 0
    for kind in ("gateways", "httproutes", "inferencepools"):
        assert await get_dump(kind) == {kind: []}
    assert (await get_debug_json(router, "/debug/config_dump/namespaces/other/pods/demo-0"))[
        0
    ] == 404


async def test_missing_adapter_is_reported_by_status_and_explain(engines, routers):
    pods = [await engines.start("127.0.0.2", adapters=("sql",))]
    pods.append(await engines.start("127.0.0.3", pods[0].port))
    only_sql = {
        "modelMatch": {"body": {"model": "sql"}},
        "targetModels": [{"modelServerName": "demo"}],
    }
    routes = (
        build_model_route("demo", loraAdapters=["sql", "absent"]),
        build_model_route("other", loraAdapters=["sql", "elsewhere"], rules=[only_sql]),
    )
    router = await routers.start(*build_backend_manifests("demo", *pods), *routes)
    await wait_until(lambda: all(engine.inventory.models for engine in router.app.fleet.engines))
    [problem] = (await get_debug_json(router, "/debug/status"))[1]["problems"]
    assert problem.startswith("No pod of ModelServer default/demo lists the adapter 'absent'")
    result = await router.run_command("explain", "absent")
    assert (result.exit_code, result.output.startswith(problem)) == (1, True)
    assert (await router.run_command("explain", "sql")).exit_code == 0
    assert (await router.send_chat("absent")).status == 404


async def get_only_pod(router):
    [view] = (await get_debug_json(router, "/debug/status"))[1]["pods"]
    return view


async def test_pod_ttft_and_error_rate_are_computed_from_requests(engines, routers):
    engine = await engines.start()
    policy = {"retry": {"attempts": 0}}
    router = await routers.start(*build_backend_manifests("demo", engine, trafficPolicy=policy))
    engine.inject_fault(Hang(after_events=0), times=1)
    stream = asyncio.create_task(router.send_chat(stream=True))
    await wait_until(lambda: engine.requests and engine.requests[0].job)
    await asyncio.sleep(0.1)
    engine.release_hung_requests()
    await stream
    for code in (400, 400, 500):
        engine.inject_fault(ErrorStatus(code), times=1)
        await router.send_chat()
    await router.wait_until_idle()
    view = await get_only_pod(router)
    assert view["firstTokenSeconds"] >= 0.1
    assert (view["errorRate"], view["ready"], view["warning"]) == (0.25, True, True)
    output = (await router.run_command("status")).output
    assert "! Pod default/demo-0: 1 of 4 recent requests failed; last error: HTTP 500." in output
    assert (
        "! 3 of 4 requests failed in the last 30s. Last error: default/demo-0: HTTP 500" in output
    )


@pytest.mark.parametrize(("code", "times"), [(429, 1), (401, 5)])
async def test_server_stays_ready_after_overload_or_client_auth_errors(
    engines, routers, code, times
):
    engine = await engines.start()
    policy = {"retry": {"attempts": 0}}
    router = await routers.start(*build_backend_manifests("demo", engine, trafficPolicy=policy))
    engine.inject_fault(ErrorStatus(code), times=times)
    for _ in range(times):
        assert (await router.send_chat()).status == code
    view = json.loads((await router.run_command("status", "--json")).output)
    for kind in ("routes", "servers", "pods"):
        assert (view[kind][0]["ready"], view[kind][0]["warning"]) == (True, True)
    assert (await router.run_command("explain", "demo")).exit_code == 0


async def test_poll_errors_and_stalls_are_reported_before_requests_fail(engines, routers):
    engine = await engines.start()
    router = await routers.start(
        *build_backend_manifests("demo", engine),
        environment={"METRICS_SCRAPE_INTERVAL": "20ms"},
        watchdog_timeout_divisor=10.0,
    )

    async def wait_for_reason(reason):
        async def has_reason():
            return (await get_only_pod(router))["reason"] == reason

        await wait_until(has_reason)

    for code, reason in (401, "Unauthorized"), (500, "PollsFail"):
        engine.inject_fault(ErrorStatus(code), polls=True)
        await wait_for_reason(reason)
        engine.clear_faults()
        await wait_for_reason("Ready")
    await engine.set_failure("wedge")
    # The stall timeout for a prompt of this length is several minutes.
    stream = asyncio.create_task(router.send_chat(content="word " * 50_000, stream=True))
    await wait_for_reason("Silent")
    await engine.set_failure(None)
    await stream
    await wait_for_reason("Ready")


async def test_long_status_repeats_summary_and_lists_unhealthy_pod_first(engines, routers):
    alive, dead = await engines.start_pods(2)
    await dead.kill()
    pods = [build_ready_pod(f"demo-{n}", {"app": "demo"}, alive.host) for n in range(45)]
    last = build_ready_pod("last", {"app": "demo"}, dead.host)
    router = await routers.start(*pods, last, *build_backend_manifests("demo", alive)[1:])

    async def get_status_lines():
        lines = (await router.run_command("status")).output.splitlines()
        return "45 of 46 pods" in lines[0] and lines

    lines = await wait_until(get_status_lines)
    assert lines[1].startswith("! Pod default/last: connection failed")
    assert lines[-2:] == lines[:2]
    header_index = next(i for i, line in enumerate(lines) if line.startswith("POD "))
    assert lines[header_index + 1].startswith("default/last ")


async def test_overview_requests_share_one_snapshot(routers, monkeypatch):
    build_calls, build_status = [], overview.build_status
    monkeypatch.setattr(overview, "_SNAPSHOT_TTL_FACTOR", 1e9)
    monkeypatch.setattr(overview, "_MAX_SNAPSHOT_TTL", 600)
    monkeypatch.setattr(
        overview, "build_status", lambda *args: build_calls.append(args) or build_status(*args)
    )
    router = await routers.start(*map(build_model_route, "abc"))

    async def get_overview(**query):
        url = f"{router.debug_url}/debug/overview"
        async with router.session.post(url, json=query) as response:
            return await response.json()

    last = {"routes": {"sort": "name", "descending": True, "rows": 1}}
    for view in await asyncio.gather(get_overview(filter="default/c"), get_overview(tables=last)):
        assert [route["name"] for route in view["tables"]["routes"]["rows"]] == ["c"]
    assert len(build_calls) == 1
    assert "sort" in (await get_overview(tables={"pods": {"sort": "nonsense"}}))["error"]


async def test_server_scaled_to_zero_is_not_in_attention_list(routers):
    idle_server = with_annotations(build_model_server("idle"), hold_timeout="1m")
    router = await routers.start(
        idle_server, build_model_server("empty"), *map(build_model_route, ("idle", "empty"))
    )
    async with router.session.post(f"{router.debug_url}/debug/overview", json={}) as response:
        concerns = (await response.json())["concerns"]
    assert [concern["subject"]["name"] for concern in concerns] == ["empty", "empty"]


async def test_time_slicing_yields_after_each_slow_item():
    completed = []
    async for index in iter_time_sliced(range(3)):
        assert len(completed) == index
        asyncio.get_running_loop().call_soon(completed.append, index)
        deadline = time.monotonic() + 0.002
        while time.monotonic() < deadline:
            pass
