"""The bundled Valkey: when it is deployed, that routers can use it, and upgrades that add it."""

from base64 import b64decode

import pytest

from testkit.chart import CHART, RELEASED_CHART_0_1, render_chart
from testkit.valkey import Valkey
from testkit.wait import wait_until

KINDS = "Deployment", "Service", "NetworkPolicy", "Secret", "PersistentVolumeClaim"
BUNDLED_OBJECTS = {(kind, "inferlane-valkey") for kind in KINDS}
SECRET = {"passwordSecret": {"name": "mine"}}


def get_pod_spec(deployment):
    return deployment["spec"]["template"]["spec"]


def get_environment(deployment):
    entries = get_pod_spec(deployment)["containers"][0]["env"]
    return {
        entry["name"]: entry.get("value") or entry["valueFrom"].get("secretKeyRef")
        for entry in entries
    }


@pytest.mark.parametrize(
    ("values", "bundled", "host", "secret"),
    [
        ({}, BUNDLED_OBJECTS, "inferlane-valkey.default.svc", "inferlane-valkey"),
        ({"valkey": {"enabled": False}}, set(), None, None),
        ({"valkey": None}, set(), None, None),
        ({"valkey": {"host": "external", "enabled": True}}, set(), "external", None),
        # Existing releases with an external server, for shared state or global limits.
        (
            {"router": {"env": [{"name": "REDIS_HOST", "value": "external"}]}},
            set(),
            "external",
            None,
        ),
        ({"valkey": SECRET}, set(), None, "mine"),
        (
            {"valkey": SECRET | {"enabled": True}},
            BUNDLED_OBJECTS - {("Secret", "inferlane-valkey")},
            "inferlane-valkey.default.svc",
            "mine",
        ),
    ],
)
def test_valkey_is_deployed_unless_disabled_or_external(helm, values, bundled, host, secret):
    objects = render_chart(helm, values)
    assert objects.keys() & BUNDLED_OBJECTS == bundled
    router = get_environment(objects["Deployment", "inferlane-router"])
    assert (router.get("REDIS_HOST"), router.get("REDIS_PASSWORD", {}).get("name")) == (
        host,
        secret,
    )
    if bundled:
        valkey = get_environment(objects["Deployment", "inferlane-valkey"])
        assert valkey["PASSWORD"] == router["REDIS_PASSWORD"]


def test_valkey_service_selects_its_pod_and_policy_admits_only_routers(helm):
    objects = render_chart(helm, {"controller": {"enabled": True}, "valkey": {"port": 7000}})

    def list_selected_deployments(labels):
        pods = {
            name: obj["spec"]["template"]
            for (kind, name), obj in objects.items()
            if kind == "Deployment"
        }
        return [
            name
            for name, pod in pods.items()
            if labels.items() <= pod["metadata"]["labels"].items()
        ]

    service, policy = (
        objects[kind, "inferlane-valkey"]["spec"] for kind in ("Service", "NetworkPolicy")
    )
    assert list_selected_deployments(service["selector"]) == ["inferlane-valkey"]
    assert list_selected_deployments(policy["podSelector"]["matchLabels"]) == ["inferlane-valkey"]
    [rule] = policy["ingress"]
    assert [
        list_selected_deployments(peer["podSelector"]["matchLabels"]) for peer in rule["from"]
    ] == [["inferlane-router"]]
    [container] = get_pod_spec(objects["Deployment", "inferlane-valkey"])["containers"]
    router = get_environment(objects["Deployment", "inferlane-router"])
    ports = (
        rule["ports"][0]["port"],
        service["ports"][0]["port"],
        container["ports"][0]["containerPort"],
    )
    assert {*ports, int(router["REDIS_PORT"]), int(container["args"][1])} == {7000}


async def test_routers_share_state_through_valkey_with_chart_arguments(helm, routers, tmp_path):
    objects = render_chart(helm, {})
    password = b64decode(objects["Secret", "inferlane-valkey"]["data"]["password"]).decode()
    [container] = get_pod_spec(objects["Deployment", "inferlane-valkey"])["containers"]
    arguments = [word.replace("$(PASSWORD)", password) for word in container["args"]]
    with Valkey(tmp_path, arguments=arguments) as valkey:
        unauthenticated = await routers.start(environment=valkey.env)
        environment = valkey.env | {"REDIS_PASSWORD": password}
        first, _ = [await routers.start(environment=environment) for _ in range(2)]
        await wait_until(lambda: first.get_metric("inferlane_scheduler_peers"))
        assert "uthentication required" in await wait_until(
            lambda: unauthenticated.app.channel.problem
        )


async def test_upgrade_from_0_1_adds_valkey_and_later_upgrades_keep_password(
    cluster, helm, background
):
    flags, access = (
        ("inferlane", f"--namespace={cluster.namespace}"),
        {"kubeconfig": cluster.kubeconfig},
    )
    values = {"router": {"replicas": 3, "tolerations": [{"operator": "Exists"}]}}
    background.callback(helm, "uninstall", *flags, **access)

    def run_helm(command, *arguments, **options):
        result = helm(command, *flags, *arguments, **access, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    async def get_deployments():
        return {
            deployment["metadata"]["name"]: deployment
            for deployment in await cluster.list("Deployment")
        }

    run_helm("install", RELEASED_CHART_0_1, values=values)
    assert list(await get_deployments()) == ["inferlane-router"]
    run_helm("upgrade", CHART, "--reuse-values")
    reused, secret = await get_deployments(), await cluster.get("Secret", "inferlane-valkey")
    assert reused["inferlane-router"]["spec"]["replicas"] == 3
    host = get_environment(reused["inferlane-router"])["REDIS_HOST"]
    assert host == f"inferlane-valkey.{cluster.namespace}.svc"
    assert (
        get_pod_spec(reused["inferlane-valkey"])["tolerations"] == values["router"]["tolerations"]
    )

    # With this chart's values.yaml applied, no spec changes, so no pod restarts.
    run_helm("upgrade", CHART, "--reset-then-reuse-values")
    assert (await cluster.get("Secret", "inferlane-valkey"))["data"] == secret["data"]
    assert [deployment["spec"] for deployment in (await get_deployments()).values()] == [
        deployment["spec"] for deployment in reused.values()
    ]

    notes = run_helm("upgrade", CHART, "--reuse-values", "--set=valkey.enabled=false")
    assert "share nothing" in notes
    assert list(await get_deployments()) == ["inferlane-router"]
