"""Checks the dashboard and alerts with promtool, and with a Prometheus that scrapes routers."""

import asyncio
import json
import re
import subprocess

import aiohttp
import pytest
import yaml

from testkit.debian import find_prometheus_tool
from testkit.engine import ErrorStatus, Reset
from testkit.manifests import build_model_route, build_model_server, start_pod, with_annotations
from testkit.router import ROOT, build_backend_manifests
from testkit.wait import wait_until

ALERTS = ROOT / "config/monitoring/alerts.yaml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = (ROOT / "config/monitoring/dashboard.json").read_text()
METRIC = r"\b(?:inferlane|kthena|process)_\w+"

REQUESTS = "kthena_router_requests_total"
FIRST_TOKEN = "inferlane_time_to_first_token_seconds_bucket"
LAG = "inferlane_event_loop_lag_seconds_bucket"
# For each alert: (constant series, (trigger series, firing values, healthy values)).
CASES = {
    "InferlaneHighErrorRate": (
        [f'{REQUESTS}{{status_code="200",error_type="successful_request"}}'],
        (f'{REQUESTS}{{status_code="200",error_type="upstream_response"}}', "0+10", "0+1"),
    ),
    "InferlaneNoReadyPods": ([], (f'{REQUESTS}{{error_type="pod_discovery"}}', "0+1", "7+0")),
    "InferlaneSlowFirstToken": (
        [f'{FIRST_TOKEN}{{le="30"}}', f'{FIRST_TOKEN}{{le="+Inf"}}'],
        (f'{FIRST_TOKEN}{{le="10"}}', "0+80", "0+99"),
    ),
    "InferlaneQueueRefusing": ([], ("inferlane_queue_refusals_total", "0+1", "7+0")),
    "InferlaneTargetFailing": ([], ("inferlane_fallbacks_total", "0+1", "7+0")),
    "InferlanePodsEjected": ([], ("inferlane_ejected_pods", "1+0", "0+0")),
    "InferlaneRouterOverloaded": (
        [f'{LAG}{{le="0.1"}}', f'{LAG}{{le="+Inf"}}'],
        (f'{LAG}{{le="0.05"}}', "0+50", "0+99"),
    ),
    "InferlaneEditRefused": ([], ("inferlane_file_stale", "1+0", "0+0")),
    "InferlaneRateLimitStoreDown": ([], ("inferlane_rate_limit_store_up", "0+0", "1+0")),
    "InferlaneWatchStale": ([], ('inferlane_watch_age_seconds{resource="pods"}', "0+60", "45+0")),
    "InferlaneNoLeader": ([], ("inferlane_leader", "0+0", "1+0")),
    "InferlaneStatusWritesFailing": (
        [],
        ('inferlane_status_writes_total{result="failed"}', "0+1", "7+0"),
    ),
}

pytestmark = pytest.mark.timeout(600)  # The first run may have to download Prometheus.


def run_promtool(*arguments):
    command = [find_prometheus_tool("promtool"), *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_alert_fires_only_for_unhealthy_series(tmp_path):
    run_promtool("check", "rules", ALERTS)
    tests = []
    for rule in RULES:
        constant_series, (trigger, unhealthy, healthy) = CASES[rule["alert"]]
        firing = f'count(ALERTS{{alertname="{rule["alert"]}", alertstate="firing"}})'
        for values, expected in ((unhealthy, [{"labels": "{}", "value": 1}]), (healthy, [])):
            series = dict.fromkeys(constant_series, "0+100") | {trigger: values}
            tests.append(
                {
                    "interval": "1m",
                    "input_series": [
                        {"series": name, "values": f"{samples}x20"}
                        for name, samples in series.items()
                    ],
                    "promql_expr_test": [
                        {"expr": firing, "eval_time": "20m", "exp_samples": expected}
                    ],
                }
            )
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    run_promtool("test", "rules", tmp_path / "test.yaml")


def test_autoscaler_query_counts_each_router_once_and_is_empty_without_series(tmp_path):
    *_, scaler = yaml.safe_load_all((ROOT / "config/samples/scale-from-zero.yaml").read_text())
    query = scaler["spec"]["triggers"][0]["metadata"]["query"]
    assert query in (ROOT / "docs/scaling.md").read_text()
    series = {
        'model_server="default/phi",instance="a",job="one"': "_ 0.25",
        'model_server="default/phi",instance="a",job="two"': "_ 0.25",
        'model_server="default/phi",instance="b",job="one"': "_ 1.5",
        'model_server="default/other",instance="a",job="one"': "7 7",
    }
    test = {
        "interval": "1m",
        "input_series": [
            {"series": f"inferlane_required_replicas{{{labels}}}", "values": values}
            for labels, values in series.items()
        ],
        "promql_expr_test": [
            {"expr": query, "eval_time": "0m", "exp_samples": []},
            {"expr": query, "eval_time": "1m", "exp_samples": [{"labels": "{}", "value": 1.75}]},
        ],
    }
    (tmp_path / "test.yaml").write_text(json.dumps({"tests": [test]}))
    run_promtool("test", "rules", tmp_path / "test.yaml")


@pytest.fixture
async def prometheus(tmp_path, background):
    """`await prometheus(job=router, ...)` starts Prometheus and returns a query function."""
    program = find_prometheus_tool("prometheus")

    async def start(**jobs):
        targets = {job: router.metrics_url.split("/")[2] for job, router in jobs.items()}
        config = {
            "global": {"scrape_interval": "500ms", "scrape_timeout": "500ms"},
            "scrape_configs": [
                {"job_name": job, "static_configs": [{"targets": [target]}]}
                for job, target in targets.items()
            ],
        }
        (tmp_path / "prometheus.yaml").write_text(json.dumps(config))
        log = tmp_path / "prometheus.log"
        with log.open("w") as output:
            process = await asyncio.create_subprocess_exec(
                *(program, "--config.file=prometheus.yaml", "--storage.tsdb.path=data"),
                "--web.listen-address=127.0.0.1:0",
                cwd=tmp_path,
                stderr=output,
            )
        background.push_async_callback(process.wait)
        background.callback(process.kill)
        await wait_until(lambda: "Server is ready" in log.read_text(), timeout=60)
        address = re.search(r'"Listening on".* address=(\S+)', log.read_text())[1]
        session = await background.enter_manager(aiohttp.ClientSession(f"http://{address}"))

        async def query(expression):
            async with session.get("/api/v1/query", params={"query": expression}) as response:
                body = await response.json()
            assert body["status"] == "success", (expression, body)
            return body["data"]["result"]

        return query

    return start


async def start_faulty_cluster_router(cluster, engines, routers):
    """Start a router that exports the series that need cluster mode or an engine fault."""
    broken, absent = await engines.start(), await engines.start()
    broken.inject_fault(Reset(after_events=3), times=1)
    broken.inject_fault(ErrorStatus(500))
    await absent.kill()
    held = build_model_server("held")
    held["metadata"]["annotations"] = {"inferlane/hold-timeout": "1ms"}
    limit = {"inputTokensPerUnit": 999, "global": {"redis": {"address": absent.address}}}
    await cluster.apply(
        *(
            build_model_server("demo", port=broken.port, model="demo"),
            build_model_route("demo", rateLimit=limit),
        ),
        *(held, build_model_route("held"), build_model_route("dangling")),
        with_annotations(
            build_model_route("spared", "absent"), fallback="demo", continue_streams="true"
        ),
    )
    await start_pod(cluster, "demo", {"app": "demo"})
    config = cluster.plane.directory / "empty-config.yaml"
    config.write_text("{}")
    source = f"--kubeconfig={cluster.kubeconfig}", f"--namespace={cluster.namespace}"
    return await routers.spawn("serve", *source, f"--config={config}")


async def start_tenant_router(engines, routers, directory):
    (directory / "keys.yaml").write_text("keys: [{tenant: a, key: a}]")
    config = {
        "auth": {"apiKeysFile": str(directory / "keys.yaml")},
        "tenants": {"a": {"rateLimit": {"requestsPerUnit": 1, "unit": "month"}}},
    }
    router = await routers.start(
        *build_backend_manifests("demo", await engines.start()), config=config
    )
    assert [(await router.send_chat(headers={"x-api-key": "a"})).status for _ in "12"] == [200, 429]
    return router


async def test_every_query_returns_series_from_prometheus(
    cluster, engines, routers, prometheus, tmp_path
):
    demo, faulty = await asyncio.gather(
        routers.spawn("demo", "--traffic"), start_faulty_cluster_router(cluster, engines, routers)
    )
    tenants = await start_tenant_router(engines, routers, tmp_path)
    query = await prometheus(demo=demo, cluster=faulty, tenants=tenants)
    assert (await demo.send_chat("absent")).status == 404
    await faulty.send_chat("spared", stream=True)
    statuses = [(await faulty.send_chat(model)).status for model in ("demo", "held", "dangling")]
    assert statuses == [500, 503, 503]

    pending = dict(iter_queries())

    async def has_series_for_all_queries():
        for expression, labels in list(pending.items()):
            if any(labels <= series["metric"].keys() for series in await query(expression)):
                del pending[expression]
        await asyncio.sleep(0.2)
        return not pending

    try:
        await wait_until(has_series_for_all_queries, timeout=60)
    except AssertionError:
        pytest.fail(f"queries without a series that has the expected labels: {pending}")


def iter_queries():
    """Yield each query, with the labels that its legend or alert annotations use."""
    for name in re.findall(METRIC, DASHBOARD):
        yield name, set()
    for panel in json.loads(DASHBOARD)["panels"]:
        notes = {"Cluster mode only": "cluster", "Needs authentication": "tenants"}
        job = next(
            (name for note, name in notes.items() if note in panel.get("description", "")), "demo"
        )
        for target in panel.get("targets", ()):
            expression = target["expr"].replace("$job", job).replace("$model", ".*")
            labels = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
            yield re.sub(r"\$__(rate_interval|range)", "1m", expression), labels
    for rule in RULES:
        without_threshold = re.split(r" (?:>|==) ", rule["expr"])[0]
        yield without_threshold, set(re.findall(r"\$labels\.(\w+)", str(rule["annotations"])))
