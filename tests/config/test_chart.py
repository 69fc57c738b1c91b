"""The chart on a real API server. No containers run: the tests start each pod's process."""

import asyncio
import os
import re
import socket
import sys

import pytest
import yaml

from controller.kube.errors import ApiError
from datastore.kinds import KINDS
from datastore.workloads.serving import MODEL_SERVING
from datastore.workloads.statefulset import ADVANCED_STATEFUL_SET
from router.cli.group import main
from testkit.chart import CHART, render_chart
from testkit.kubelet import Kubelet
from testkit.manifests import (
    build_manifest,
    build_model_adapter,
    build_model_route,
    build_model_server,
    build_provider,
    build_provider_secret,
)
from testkit.router import ROOT, RouterProcess
from testkit.servings import build_role, evict_pod
from testkit.wait import wait_until

WEBHOOK = {"controller": {"enabled": True, "webhook": {"enabled": True, "evictions": True}}}
ALL_OPTIONS = WEBHOOK | {
    "image": {"repository": "registry.example/inferlane", "pullSecrets": [{"name": "pull"}]},
    "router": {
        "apiKeysSecret": "keys",
        "tlsSecret": "tls",
        "config": {"auth": {"apiKeysFile": "/etc/inferlane/keys/keys.yaml"}},
        "autoscaling": {"enabled": True},
        "drain": {"delaySeconds": 7, "timeoutSeconds": 1200},
        "service": {"annotations": {"a": "b"}},
        "extraArgs": ["--max-body-size=8Mi"],
        "env": [{"name": "ACCESS_LOG_FORMAT", "value": "json"}],
        "volumes": [{"name": "logs", "emptyDir": {}}],
        "volumeMounts": [{"name": "logs", "mountPath": "/logs"}],
        "podLabels": {"team": "ai"},
        "podMetrics": False,
        "podSecurityContext": {"fsGroup": 1000680000},
        "serviceAccount": {"annotations": {"a": "b"}},
        "topologySpreadConstraints": [{"topologyKey": "zone"}],
        "tolerations": [{"operator": "Exists"}],
        "gatewayApi": {"enabled": True, "ports": [8443, 443], "controllerName": "example.com/a"},
        "ingress": {"enabled": True, "hosts": ["a.example", "*.b.example"], "tlsSecret": "tls"},
    },
    "valkey": {"host": "valkey", "tls": True, "passwordSecret": {"name": "valkey"}},
    "networkPolicy": {
        "enabled": True,
        "clients": [{"podSelector": {"matchLabels": {"app": "chat"}}}],
        "egress": [{"to": [{"ipBlock": {"cidr": "192.0.2.1/32"}}], "ports": [{"port": 443}]}],
    },
}


def test_chart_has_every_crd_and_package_version(helm):
    assert helm("lint", "--strict", CHART, values=ALL_OPTIONS).returncode == 0
    objects = render_chart(helm, WEBHOOK, "--include-crds")
    assert "gateway" not in str([obj for (kind, _), obj in objects.items() if "Role" in kind])
    names = {f"{kind.plural}.{kind.group}" for kind in KINDS}
    assert {name for kind, name in objects if kind == "CustomResourceDefinition"} == names
    webhook, evictions = objects["ValidatingWebhookConfiguration", "inferlane.default"]["webhooks"]
    assert evictions["failurePolicy"] == "Ignore"  # Otherwise an outage would block drains.
    rules = webhook["rules"]
    assert {
        f"{resource}.{rule['apiGroups'][0]}" for rule in rules for resource in rule["resources"]
    } == names
    version = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)[1]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"router": {"replica": 3}}, "replica"),
        ({"router": {"drain": {"timeoutSeconds": "5m"}}}, "timeoutSeconds"),
        ({"controller": {"webhook": {"enabled": True}}}, "needs controller.enabled"),
        ({"valkey": {"enabled": True, "tls": True}}, "valkey.tls needs valkey.host"),
        ({"image": {"digest": "0f" * 32}}, "digest"),
        ({"fullnameOverride": "My.Router"}, "fullnameOverride"),
        ({"networkPolicy": {"clients": [{"podSelector": {"app": "chat"}}]}}, "podSelector"),
        ({"valkey": {"maxMemory": "128Mi"}}, "maxMemory"),
        ({"router": {"secretNamespaces": ["a,b"]}}, "secretNamespaces"),
        ({"watchNamespace": "a", "router": {"secretNamespaces": ["b"]}}, "only watchNamespace"),
        ({"router": {"gatewayApi": {"inferenceExtension": True}}}, "needs router.gatewayApi"),
        ({"router": {"gatewayApi": {"enabled": True, "ports": [80]}}}, "router.service.port"),
        ({"router": {"httpRoute": {"enabled": True}}}, "must name a Gateway"),
    ],
)
def test_invalid_value_error_names_field(helm, values, message):
    result = helm("template", CHART, "--kube-version=1.34.0", values=values)
    assert result.returncode != 0
    assert message in result.stderr


def test_services_and_monitors_target_container_ports_and_flags_exist(helm):
    objects = render_chart(helm, ALL_OPTIONS | {"serviceMonitor": {"enabled": True}})
    pods = [obj["spec"]["template"] for (kind, _), obj in objects.items() if kind == "Deployment"]
    services = [obj for (kind, _), obj in objects.items() if kind == "Service"]

    def filter_by_selector(selector, candidates):
        return [obj for obj in candidates if selector.items() <= obj["metadata"]["labels"].items()]

    assert len(services) == 4
    for service in services:
        [pod] = filter_by_selector(service["spec"]["selector"], pods)
        [container] = pod["spec"]["containers"]
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        target = service["spec"]["ports"][0]["targetPort"]
        flag = {"http": "--port", "metrics": "--metrics-port", "webhook": "--webhook-port"}[target]
        assert f"{flag}={ports[target]}" in container["args"]
        command, *flags = container["args"]
        known_flags = {
            name for option in main.get_command(None, command).params for name in option.opts
        }
        assert {flag.partition("=")[0] for flag in flags} <= known_flags
    for component in ("router", "controller"):
        monitor = objects["ServiceMonitor", f"inferlane-{component}"]["spec"]
        monitored = filter_by_selector(monitor["selector"]["matchLabels"], services)
        assert [service["spec"]["ports"][0]["name"] for service in monitored].count("metrics") == 1
    router = objects["Deployment", "inferlane-router"]["spec"]
    assert router["template"]["spec"]["terminationGracePeriodSeconds"] > 7 + 1200
    assert "replicas" not in router  # Otherwise each upgrade would reset the autoscaler's count.
    ports = objects["Service", "inferlane-router"]["spec"]["ports"]
    expected = {80: "http", 443: 443, 8080: 8080, 8443: 8443}
    assert {port["port"]: port["targetPort"] for port in ports} == expected
    [sysctl] = router["template"]["spec"]["securityContext"]["sysctls"]
    assert sysctl["name"] == "net.ipv4.ip_unprivileged_port_start"
    annotations = objects["Ingress", "inferlane-router"]["metadata"]["annotations"]
    assert annotations["nginx.ingress.kubernetes.io/proxy-buffering"] == "off"
    assert annotations["nginx.ingress.kubernetes.io/backend-protocol"] == "HTTPS"


async def test_api_server_accepts_all_options_under_restricted_pod_security(cluster, helm):
    objects = render_chart(helm, ALL_OPTIONS | {"valkey": {}}, f"--namespace={cluster.namespace}")
    restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
    await cluster.patch("Namespace", cluster.namespace, {"metadata": {"labels": restricted}})
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "spec": obj["spec"]["template"]["spec"]}
        | {"metadata": {"name": name, "namespace": cluster.namespace}}
        for (kind, name), obj in objects.items()
        if kind == "Deployment"
    ]
    text = yaml.safe_dump_all([*objects.values(), *pods])
    result = await cluster.run_kubectl("create", "--dry-run=server", "--filename=-", input=text)
    assert result.stdout.count("created (server dry run)") == len(objects) + 3
    assert result.stderr == ""


class HelmRelease:
    """An installed chart."""

    def __init__(self, cluster, directory):
        self._cluster = cluster
        self._directory = directory

    async def get_process_arguments(self, component):
        """Return the arguments and environment of a component, with its ServiceAccount's token."""
        deployment = await self._cluster.get("Deployment", f"inferlane-{component}")
        pod = deployment["spec"]["template"]["spec"]
        [container] = pod["containers"]
        arguments = container["args"]
        for mount in container.get("volumeMounts", ()):
            [volume] = (item for item in pod["volumes"] if item["name"] == mount["name"])
            files = (await self._cluster.get("ConfigMap", volume["configMap"]["name"]))["data"]
            for name, text in files.items():
                (self._directory / name).write_text(text)
            arguments = [
                item.replace(mount["mountPath"], str(self._directory)) for item in arguments
            ]
        fields = {"metadata.namespace": self._cluster.namespace}
        environment = {
            entry["name"]: entry.get("value") or fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
            for entry in container["env"]
            if not entry["name"].startswith("REDIS_")  # The Service's name does not resolve here.
        }
        kubeconfig = self._cluster.write_kubeconfig(
            await self._cluster.create_token(pod["serviceAccountName"])
        )
        local_flags = [f"--kubeconfig={kubeconfig}", "--host=127.0.0.1", "--metrics-port=0"]
        return [*arguments, *local_flags], environment

    async def point_webhook_at_loopback(self):
        """Point the webhook's Service at loopback. Its name is kept, to match the certificate."""
        with socket.create_server(("127.0.0.1", 0)) as reserved:
            port = reserved.getsockname()[1]
        alias = {"spec": {"type": "ExternalName", "externalName": "localhost"}}
        await self._cluster.patch("Service", "inferlane-webhook", alias)
        paths = (f"/webhooks/{number}/clientConfig/service/port" for number in range(2))
        change = [{"op": "replace", "path": path, "value": port} for path in paths]
        name = f"inferlane.{self._cluster.namespace}"
        await self._cluster.patch("ValidatingWebhookConfiguration", name, change, style="json")
        return port

    async def count_denied_requests(self):
        """Return the number of requests, of any verb, that the API server did not authorize."""
        page = (await self._cluster.run_kubectl("get", "--raw=/metrics")).stdout
        counts = dict(re.findall(r'^authorization_attempts_total{result="(.*)"} (.*)$', page, re.M))
        assert "allowed" in counts
        return sum(float(count) for result, count in counts.items() if result != "allowed")

    async def is_allowed(self, component, verb, resource, namespace):
        account = f"system:serviceaccount:{self._cluster.namespace}:inferlane-{component}"
        attributes = {"verb": verb, "resource": resource, "namespace": namespace}
        review = {"spec": {"user": account, "resourceAttributes": attributes}}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return (await self._cluster.client.request("POST", path, review))["status"]["allowed"]


def build_workloads(image):
    def build_template(app):
        containers = [{"name": "engine", "image": image}]
        return {"metadata": {"labels": {"app": app}}, "spec": {"containers": containers}}

    pair = build_role("pair", workers=1, image=image)
    group = {
        "roles": [build_role("all", entryTemplate=build_template("served")), pair],
        "drainSeconds": 0,
    }
    eviction = {"protectionLevel": "Role", "roleMinAvailable": {"all": 1, "pair": 1}}
    serving = {"schedulerName": "default-scheduler", "template": group}
    serving["rolloutStrategy"] = {"evictionStrategy": eviction}
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    stateful = {
        "replicas": 1,
        "serviceName": "set",
        "drainSeconds": 0,
        "selector": {"matchLabels": {"app": "set"}},
        "template": build_template("set"),
        "volumeClaimTemplates": [{"metadata": {"name": "weights"}, "spec": claim}],
        "updateStrategy": {"rollingUpdate": {"podUpdatePolicy": "InPlaceIfPossible"}},
    }
    return (
        build_manifest(MODEL_SERVING, "served", serving),
        build_manifest(ADVANCED_STATEFUL_SET, "set", stateful),
    )


@pytest.mark.parametrize("scope", ["cluster", "namespace"])
async def test_chart_arguments_and_rbac_serve_and_roll_out_without_403(
    scope, cluster, helm, routers, background, tmp_path
):
    namespace = cluster.namespace
    values = WEBHOOK | {"watchNamespace": namespace if scope == "namespace" else ""}
    flags, access = ("inferlane", f"--namespace={namespace}"), {"kubeconfig": cluster.kubeconfig}
    background.callback(helm, "uninstall", *flags, **access)
    installed = helm("install", *flags, CHART, "--skip-crds", values=values, **access)
    assert installed.returncode == 0, installed.stderr
    release = HelmRelease(cluster, tmp_path)
    webhook_port = await release.point_webhook_at_loopback()
    await wait_until(lambda: release.is_allowed("router", "list", "pods", namespace))
    assert await release.is_allowed("router", "list", "pods", "default") == (scope == "cluster")
    assert not await release.is_allowed("router", "list", "secrets", "default")
    assert not await release.is_allowed("router", "delete", "pods", namespace)
    assert not await release.is_allowed("router", "list", "namespaces", "")
    assert not await release.is_allowed("controller", "list", "secrets", namespace)
    denied_before = await release.count_denied_requests()

    arguments, environment = await release.get_process_arguments("controller")
    log = tmp_path / "controller.log"
    with log.open("w") as output:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "router", *arguments, f"--webhook-port={webhook_port}"),
            cwd=ROOT,
            env=os.environ | environment,
            stderr=output,
        )
    controller = RouterProcess(process, None, log, log)
    background.push_async_callback(controller.stop)
    await controller.wait_for_log("metrics and health on port")
    arguments, environment = await release.get_process_arguments("router")
    router = await routers.spawn(*arguments, "--port=0", environment=environment)

    async def is_route_rejected():
        route = build_model_route("bad")
        route["spec"]["rules"][0]["modelMatch"] = {"uri": {"regex": "("}}
        try:
            await cluster.create(route)
        except ApiError as error:
            return "not an RE2 pattern" in error.message
        await cluster.delete("ModelRoute", "bad")
        return False

    await wait_until(is_route_rejected)
    kubelet = await background.enter_manager(Kubelet(cluster, engines={}))
    await cluster.apply(
        build_provider_secret("key", "s3cret"), build_provider("hosted", secret="key")
    )
    await cluster.apply(*build_workloads("engine:1"))
    for name in ("served", "set"):
        await cluster.apply(
            build_model_server(name, port=kubelet.port, model="demo"), build_model_route(name)
        )
        await cluster.wait_for_condition("ModelRoute", name, "Ready")
        assert (await router.send_chat(name)).json["system_fingerprint"].endswith("@engine:1")
    await cluster.wait_for_condition("ExternalModelProvider", "hosted", "Ready")

    async def are_both_updated():
        responses = [await router.send_chat(name) for name in ("served", "set")]
        return all(
            response.json.get("system_fingerprint", "").endswith("@engine:2")
            for response in responses
        )

    await cluster.apply(*build_workloads("engine:2"))
    await wait_until(are_both_updated)
    await cluster.wait_for_condition("ModelServing", "served", "Available")
    assert await cluster.get("PodDisruptionBudget", "served-0-all-eviction")
    assert "evictionStrategy requires 1" in await evict_pod(cluster, "served-0-pair-0-1")
    await cluster.apply(build_model_route("dangling"), build_model_adapter("sql", "served"))
    await cluster.wait_for_condition("ModelAdapter", "sql", "Ready")

    async def has_route_event():
        return "dangling" in [
            event["involvedObject"]["name"] for event in await cluster.list("Event")
        ]

    await wait_until(has_route_event)
    assert await release.count_denied_requests() == denied_before, controller.stderr + router.stderr

    # With the webhook down, spec changes are rejected, but finalizers can still be removed.
    await controller.stop()
    with pytest.raises(ApiError, match="failed calling webhook"):
        await cluster.patch("ModelAdapter", "sql", {"spec": {"source": "org/other"}})
    await cluster.delete("ModelAdapter", "sql")
    await cluster.patch("ModelAdapter", "sql", {"metadata": {"finalizers": None}})
    assert await cluster.get("ModelAdapter", "sql") is None
