"""Helm rejects typos under `router.config`, and accepts every config that the router does."""

import re

import pytest
import yaml

from config.values_schema import SCHEMA_PATH, generate_schema
from datastore.spec import InvalidSpecError, validate
from router.config import RouterConfig, load_config
from router.scheduling.config import PLUGIN_ARGS
from testkit.chart import CHART, render_chart

DEFAULT_PLUGINS = [
    {"name": name, "args": args().model_dump(by_alias=True)} for name, args in PLUGIN_ARGS.items()
]
FULL_CONFIG = {
    "auth": {"issuer": "a", "jwksUri": "https://a.example/keys", "claims": {"tenant": "org"}},
    "queue": {"maxBytes": 1 << 33, "maxWait": "1.5m", "requestWeight": 1, "sessionBoost": {}},
    "scheduler": {
        "pluginConfig": DEFAULT_PLUGINS,
        "plugins": {
            "Filter": {"enabled": ["least-request"], "disabled": ["lora-affinity"]},
            "Score": {"enabled": [{"name": "gpu-usage", "weight": -1}]},
        },
    },
    "sessionSticky": {"backend": "Redis", "redis": {"address": ""}},
    "tenants": {"*": {"rateLimit": {"maxInFlight": 1, "global": {"redis": {"address": "a:1"}}}}},
}
LOOSELY_TYPED_CONFIG = {
    "auth": {"apiKeysFile": "keys"},
    "tenants": {"7": {}, "Équipe a/b@c.example": {"rateLimit": {}}},
    "queue": {"enabled": None, "removedWithSet": None},
    "scheduler": {
        "pluginConfig": [
            {"name": "random", "args": None},
            {"name": "prefix-cache", "args": {"topKMatches": "5"}},
            {"name": "least-request", "args": {"maxWaitingRequests": " +1_000.0 "}},
            {"name": "least-latency", "args": {"TTFTTPOTWeightFactor": "5e-1"}},
        ],
        "plugins": {"Score": {"enabled": None, "disabled": [{"name": "custom", "weight": 1}]}},
    },
    "sessionSticky": {"backend": "", "redis": None},
}


def get_helm_error(helm, config):
    with pytest.raises(InvalidSpecError):
        validate(RouterConfig, config)
    values = {"router": {"config": config}}
    result = helm("template", CHART, "--kube-version=1.34.0", values=values)
    assert result.returncode != 0
    return result.stderr


def test_schema_file_matches_router_models():
    assert SCHEMA_PATH.read_text(encoding="utf-8") == generate_schema(), "run `make schema`"


@pytest.mark.parametrize(
    "config", [FULL_CONFIG, LOOSELY_TYPED_CONFIG], ids=["full", "loosely typed"]
)
def test_valid_config_reaches_router_unchanged(helm, config):
    objects = render_chart(helm, {"router": {"config": config}})
    actual = yaml.safe_load(objects["ConfigMap", "inferlane-router"]["data"]["router.yaml"])
    assert validate(RouterConfig, actual) == validate(RouterConfig, config)


def test_null_config_loads_as_defaults(helm, tmp_path):
    objects = render_chart(helm, {"router": {"config": None}})
    path = tmp_path / "router.yaml"
    path.write_text(objects["ConfigMap", "inferlane-router"]["data"]["router.yaml"])
    assert load_config(path) == RouterConfig()


def test_unknown_field_is_reported_at_every_depth(helm):
    assert FULL_CONFIG.keys() == {field.alias for field in RouterConfig.model_fields.values()}
    typos = []

    def add_typos(node):
        if isinstance(node, list):
            return list(map(add_typos, node))
        if not isinstance(node, dict):
            return node
        typos.append(typo := f"typo{len(typos)}")
        return {name: add_typos(value) for name, value in node.items()} | {typo: 1}

    assert set(re.findall(r"typo\d+", get_helm_error(helm, add_typos(FULL_CONFIG)))) == set(typos)


def test_invalid_value_error_names_path(helm):
    plugins = {"Filter": {"enabled": ["least"]}, "Score": {"enabled": [{"name": "gpu"}]}}
    config = {
        "auth": {"apiKeysFile": None, "claims": {"models": None}, "issuer:a": None},
        "queue": {"maxWait": "5 min", "enabled": "ture"},
        "scheduler": {"pluginConfig": [{"name": "prefix"}], "plugins": plugins},
        "sessionSticky": {"backend": "rediss"},
        "tenants": {"a": {"rateLimit": {"unit": "hours"}}, "blank": None, "team-*": {}},
    }
    config["tenants"]["b"] = {"maxInFlight": None}
    # `--set` on an index past the end of a list leaves nulls before it.
    plugins["Score"]["enabled"] += [None, {"name": "random", "weight": "1O"}]
    message = get_helm_error(helm, config).replace(".", "/")  # Helm 3 writes paths with dots.
    paths = ("queue/maxWait", "queue/enabled", "pluginConfig/0/name", "Filter/enabled/0")
    paths += ("Score/enabled/0/name", "Score/enabled/1", "Score/enabled/2/weight")
    paths += ("sessionSticky/backend", "a/rateLimit/unit", "tenants/blank", "team-*")
    paths += ("auth/apiKeysFile", "claims/models", "issuer:a", "b/maxInFlight")
    assert [path for path in paths if path not in message] == []
