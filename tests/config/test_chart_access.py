"""Which Secrets the chart lets its pods read, and who may scrape the routers."""

import pytest
import yaml

from testkit.chart import CHART, render_chart

AUTH = {"config": {"auth": {"jwksUri": "https://login.example/keys", "issuer": "login"}}}
MONITORING = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
PROMETHEUS = {"podSelector": {"matchLabels": {"app.kubernetes.io/name": "prometheus"}}}


def get_sources(policy, port):
    """Return the peers that may connect to `port`, or None if anyone may."""
    rules = [
        rule
        for rule in policy["spec"]["ingress"]
        if any(
            entry["port"] <= port <= entry.get("endPort", entry["port"]) for entry in rule["ports"]
        )
    ]
    if any("from" not in rule for rule in rules):
        return None
    return [peer for rule in rules for peer in rule["from"]]


@pytest.mark.parametrize(
    ("watched", "router", "expected"),
    [
        ("", {}, ["default"]),
        ("models", {}, ["models"]),
        ("", {"secretNamespaces": ["a", "b", "a"]}, ["a", "b"]),
        ("", {"secretNamespaces": ["a", "*"]}, ["*"]),
        ("models", {"secretNamespaces": ["*"]}, ["models"]),
        ("", {"secretNamespaces": ["a"], "readSecrets": False}, []),
    ],
)
def test_secrets_are_readable_only_in_listed_namespaces(helm, watched, router, expected):
    controller = {"enabled": True, "webhook": {"enabled": True}}
    values = {"watchNamespace": watched, "router": router, "controller": controller}
    result = helm("template", "inferlane", CHART, "--kube-version=1.34.0", values=values)
    documents = list(filter(None, yaml.safe_load_all(result.stdout)))

    readable = [
        role["metadata"].get("namespace", "*")
        for role in documents
        for rule in role.get("rules", ())
        if "secrets" in rule["resources"] and rule["verbs"] != ["create"]
        if "resourceNames" not in rule
    ]

    assert sorted(readable) == expected
    assert f"- --secret-namespaces={','.join(expected)}\n" in result.stdout


@pytest.mark.parametrize(
    ("router", "policy_values", "expected"),
    [
        (AUTH, {}, [MONITORING, PROMETHEUS]),
        (AUTH, None, [MONITORING, PROMETHEUS]),
        (AUTH, {"enabled": True}, [MONITORING, PROMETHEUS]),
        ({"config": {"auth": {"apiKeysFile": "/keys"}}}, {"scrapers": [PROMETHEUS]}, [PROMETHEUS]),
        ({"extraArgs": ["--config=/mine.yaml"]}, {}, [MONITORING, PROMETHEUS]),
    ],
)
def test_authentication_restricts_scrapers_but_not_clients(helm, router, policy_values, expected):
    router = router | {"gatewayApi": {"enabled": True, "ports": [443]}}
    objects = render_chart(helm, {"router": router, "networkPolicy": policy_values})
    policy = objects["NetworkPolicy", "inferlane-router"]

    assert get_sources(policy, 9090) == expected
    assert [get_sources(policy, port) for port in (443, 8080)] == [None, None]
    if not (policy_values or {}).get("enabled"):
        assert get_sources(policy, 15090) is None  # A sidecar's.
        assert policy["spec"]["policyTypes"] == ["Ingress"]


@pytest.mark.parametrize(
    "values", [{}, {"router": AUTH, "networkPolicy": {"protectMetrics": False}}]
)
def test_routers_have_no_policy_without_authentication_or_protect_metrics(helm, values):
    assert ("NetworkPolicy", "inferlane-router") not in render_chart(helm, values)
