"""The chart's production options: names, digests, security contexts, spread and policies."""

import re
import shutil

import pytest
import yaml

from testkit.chart import CHART, RELEASED_CHART_0_1, render_chart

WEBHOOK = {"enabled": True, "webhook": {"enabled": True}}
DIGEST = "sha256:" + "0f" * 32


def get_pod_templates(objects):
    pods = (obj["spec"]["template"] for (kind, _), obj in objects.items() if kind == "Deployment")
    return {pod["metadata"]["labels"]["app.kubernetes.io/component"]: pod for pod in pods}


def list_selected_components(selector, objects):
    labels, pods = selector["matchLabels"].items(), get_pod_templates(objects)
    return [name for name in pods if labels <= pods[name]["metadata"]["labels"].items()]


def get_ports(rule):
    return [entry["port"] for entry in rule["ports"]]


def build_namespace_peers(name):
    return [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}}]


def build_dns_rule(port):
    return {"ports": [{"port": port, "protocol": protocol} for protocol in ("UDP", "TCP")]}


def test_fullname_override_replaces_release_name_except_in_labels(helm):
    values = {"controller": WEBHOOK, "networkPolicy": {"enabled": True}}
    values["valkey"] = {"enabled": True, "passwordSecret": {"name": "mine"}}
    default = render_chart(helm, values)
    renamed = render_chart(helm, values | {"fullnameOverride": "edge"})
    assert all(name.startswith("edge") for _, name in renamed)
    text = yaml.safe_dump(list(renamed.values()))
    restored = text.replace("edge-", "inferlane-").replace("edge.", "inferlane.")
    assert yaml.safe_load(restored) == list(default.values())
    assert "inferlane-router" not in text.replace("- inferlane-router\n", "")  # That is the Lease.


def test_component_values_merge_with_defaults(helm):
    zones = {"topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
    custom = {"topologyKey": "rack", "labelSelector": {"matchLabels": {"team": "ai"}}}
    sysctl = {"name": "net.ipv4.tcp_keepalive_time", "value": "60"}
    router = {
        "podMetrics": False,
        "serviceAccount": {"annotations": {"role": "router"}},
        "podSecurityContext": {"runAsUser": 1000680000, "sysctls": [sysctl]},
        "securityContext": {"readOnlyRootFilesystem": False, "capabilities": {"add": ["KILL"]}},
        "topologySpreadConstraints": [zones, custom],
        "gatewayApi": {"enabled": True, "ports": [443]},
    }
    values = {
        "image": {"tag": "1", "digest": DIGEST},
        "router": router,
        "controller": {"enabled": True, "serviceAccount": {"annotations": {"role": "controller"}}},
        "valkey": {"podSecurityContext": {"runAsUser": None}},
    }
    objects = render_chart(helm, values)
    pods = {name: pod["spec"] for name, pod in get_pod_templates(objects).items()}
    containers = {name: pod["containers"][0] for name, pod in pods.items()}
    for name in ("router", "controller"):
        assert containers[name]["image"] == f"inferlane@{DIGEST}"
        account = objects["ServiceAccount", pods[name]["serviceAccountName"]]
        assert account["metadata"]["annotations"] == {"role": name}
    assert "--pod-metrics=false" in containers["router"]["args"]

    restricted = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    assert pods["controller"]["securityContext"] == pods["valkey"]["securityContext"] == restricted
    low_ports = {"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}
    overrides = {"runAsUser": 1000680000, "sysctls": [sysctl, low_ports]}
    assert pods["router"]["securityContext"] == restricted | overrides
    assert containers["controller"]["securityContext"]["readOnlyRootFilesystem"]
    assert containers["router"]["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": False,
        "capabilities": {"add": ["KILL"], "drop": ["ALL"]},
    }

    first, second = pods["router"]["topologySpreadConstraints"]
    assert list_selected_components(first.pop("labelSelector"), objects) == ["router"]
    assert first == zones | {"maxSkew": 1}
    assert second["labelSelector"] == custom["labelSelector"]
    default = pods["controller"]["topologySpreadConstraints"]
    assert [
        list_selected_components(constraint["labelSelector"], objects) for constraint in default
    ] == [["controller"]] * 2


def test_parent_chart_can_enable_chart_and_remove_valkey_user(helm, tmp_path):
    parent = tmp_path / "parent"
    shutil.copytree(CHART, parent / "charts/inferlane", ignore=shutil.ignore_patterns("crds"))
    dependencies = [{"name": "inferlane", "version": "*", "condition": "inferlane.enabled"}]
    chart = {"apiVersion": "v2", "name": "parent", "version": "1.0.0", "dependencies": dependencies}
    (parent / "Chart.yaml").write_text(yaml.safe_dump(chart))
    # Helm 4 would drop a null from here.
    values = {"enabled": True, "valkey": {"podSecurityContext": {"runAsUser": ""}}}
    (parent / "values.yaml").write_text(yaml.safe_dump({"inferlane": values}))
    context = get_pod_templates(render_chart(helm, {}, chart=parent))["valkey"]["spec"][
        "securityContext"
    ]
    assert context.keys() == {"runAsNonRoot", "seccompProfile"}


def test_null_value_means_none_or_default(helm):
    router = dict.fromkeys(("podLabels", "nodeSelector", "tolerations"))
    objects = render_chart(
        helm, {"router": router, "valkey": {"port": None, "passwordSecret": None}}
    )
    valkey = get_pod_templates(objects)["valkey"]["spec"]
    assert (valkey["nodeSelector"], valkey["tolerations"]) == (None, None)
    assert valkey["containers"][0]["ports"] == [{"name": "valkey", "containerPort": 6379}]


@pytest.mark.parametrize(
    "paths",
    [
        "image router controller serviceMonitor",
        "image.repository router.drain router.service router.autoscaling controller.webhook",
        "router.drain.delaySeconds router.drain.timeoutSeconds router.service.port",
    ],
)
def test_null_required_value_is_reported(helm, paths):
    null_flags = [f"--set={path}=null" for path in paths.split()]
    message = helm("template", CHART, "--kube-version=1.34.0", *null_flags).stderr
    missing = re.findall(r"\w+", " ".join(re.findall(r".*(?:missing|required).*", message)))
    assert {path.split(".")[-1] for path in paths.split()} <= set(missing), message


def test_typo_that_would_widen_network_policy_is_rejected(helm):
    rule = {"to": [{"ipBlock": {"cidr": "0.0.0.0/0", "exept": []}}], "ports": [{"prot": 443}]}
    values = {"networkPolicy": {"egress": [rule]}}
    message = helm("template", CHART, "--kube-version=1.34.0", values=values).stderr
    assert "exept" in message
    assert "prot" in message


def test_network_policy_opens_exactly_the_container_ports(helm):
    clients = [{"podSelector": {"matchLabels": {"app": "chat"}}}]
    values = {"controller": WEBHOOK, "networkPolicy": {"enabled": True, "clients": clients}}
    objects = render_chart(
        helm, values | {"router": {"gatewayApi": {"enabled": True, "ports": [443]}}}
    )
    sources = {}
    for name in ("router", "controller"):
        policy = objects["NetworkPolicy", f"inferlane-{name}"]["spec"]
        assert list_selected_components(policy["podSelector"], objects) == [name]
        assert policy["egress"] == [{}]
        sources[name] = {
            port: rule.get("from") for rule in policy["ingress"] for port in get_ports(rule)
        }
        [container] = get_pod_templates(objects)[name]["spec"]["containers"]
        assert sources[name].keys() == {port["containerPort"] for port in container["ports"]}
    any_pod = [{"namespaceSelector": {}}]
    assert sources["router"] == {443: clients, 8080: clients, 9090: any_pod}
    assert sources["controller"] == {8443: None, 9090: any_pod}


@pytest.mark.parametrize(("namespace", "host"), [("", ""), ("models", "external")])
def test_restricted_egress_allows_dns_engines_and_valkey(helm, namespace, host):
    api_server = {"to": [{"ipBlock": {"cidr": "192.0.2.1/32"}}], "ports": [{"port": 6443}]}
    values = {
        "watchNamespace": namespace,
        "controller": {"enabled": True},
        "valkey": {"host": host, "port": 7000},
        "networkPolicy": {"enabled": True, "egress": [api_server]},
    }
    objects = render_chart(helm, values)
    watched = build_namespace_peers(namespace) if namespace else [{"namespaceSelector": {}}]
    shared_rules = [
        build_dns_rule(53),
        build_dns_rule(5353) | {"to": build_namespace_peers("openshift-dns")},
        {"to": watched},
        api_server,
    ]
    controller = objects["NetworkPolicy", "inferlane-controller"]["spec"]
    assert controller["egress"] == shared_rules
    assert list(map(get_ports, controller["ingress"])) == [[9090]]
    router = objects["NetworkPolicy", "inferlane-router"]["spec"]
    valkey = router["egress"].pop(3)
    assert (router["egress"], get_ports(valkey)) == (shared_rules, [7000])
    peers = [
        list_selected_components(peer["podSelector"], objects) for peer in valkey.get("to", ())
    ]
    assert peers == ([] if host else [["valkey"]])
    assert list(map(get_ports, router["ingress"])) == [[9090], [8080]]


async def test_upgrade_from_0_1_keeps_objects_and_accepts_new_values(cluster, helm, background):
    flags = ("inferlane", f"--namespace={cluster.namespace}")
    background.callback(helm, "uninstall", *flags, kubeconfig=cluster.kubeconfig)

    def run_and_get_objects(command, *arguments, values=None):
        arguments = (command, *flags, *arguments, "--output=json")
        result = helm(*arguments, values=values, kubeconfig=cluster.kubeconfig)
        assert result.returncode == 0, result.stderr
        release = yaml.safe_load(result.stdout)
        manifest = release["manifest"].replace(release["chart"]["metadata"]["appVersion"], "any")
        documents = filter(None, yaml.safe_load_all(manifest))
        return {(obj["kind"], obj["metadata"]["name"]): obj for obj in documents}

    values = {"controller": {"enabled": True}, "valkey": {"host": "external"}}
    before = run_and_get_objects("install", RELEASED_CHART_0_1, values=values)
    after = run_and_get_objects("upgrade", CHART, "--reuse-values")
    secrets_role = f"inferlane.{cluster.namespace}:router-secrets"
    assert after.keys() == before.keys() | {
        (kind, secrets_role) for kind in ("Role", "RoleBinding")
    }
    [container] = get_pod_templates(after)["router"]["spec"]["containers"]
    container["args"].remove(f"--secret-namespaces={cluster.namespace}")
    for key, obj in before.items():
        if "Role" not in obj["kind"]:
            assert after[key] == obj

    overrides = "--set=networkPolicy.enabled=true,router.securityContext.runAsUser=1000680000"
    added = run_and_get_objects("upgrade", CHART, "--reuse-values", overrides).keys() - after.keys()
    assert added == {("NetworkPolicy", f"inferlane-{name}") for name in ("router", "controller")}
    stored = (await cluster.get("Deployment", "inferlane-router"))["spec"]["template"]["spec"]
    default = get_pod_templates(before)["router"]["spec"]["containers"][0]["securityContext"]
    assert stored["containers"][0]["securityContext"] == default | {"runAsUser": 1000680000}
