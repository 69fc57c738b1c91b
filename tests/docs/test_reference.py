"""The reference docs match the flags, variables, config sections and metrics in the code."""

import os
import re

import pytest
from prometheus_client.metrics import MetricWrapperBase

from controller.webhook.review import create_admission_app
from router.cli import main
from router.cli.runtime import RouterRuntime
from router.cli.stderr_log import log_to_stderr
from router.config import RouterConfig
from router.settings import Settings
from testkit.router import ROOT

CONFIGURATION = (ROOT / "docs/configuration.md").read_text()


def parse_table_rows(text):
    """Return the cells of each table row that starts with a backtick, with backticks removed."""
    lines = re.findall(r"^\| (`.*) \|$", text, re.MULTILINE)
    return [[cell.strip() for cell in line.replace("`", "").split("|")] for line in lines]


def get_sections(title):
    matches = re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", CONFIGURATION, re.MULTILINE)
    return "".join(text for heading, text in matches if re.search(title, heading))


@pytest.mark.parametrize("command", ["serve", "demo", "controller"])
def test_every_flag_is_documented_with_its_default(command):
    def format_default(default):
        if isinstance(default, float):
            return f"{default:g}"
        return str(default).lower() if isinstance(default, int | str) else ""

    options = main.get_command(None, command).params
    actual = {
        option.opts[0]: format_default(option.default) for option in options if not option.hidden
    }
    documented = {
        row[0]: row[1].lower()
        for row in parse_table_rows(get_sections(rf"^inferlane .*\b{command}\b"))
    }
    assert documented == actual


async def test_every_environment_variable_is_documented():
    read_names = set()

    class RecordingEnvironment(dict):
        def get(self, name, default=None):
            read_names.add(name)
            return super().get(name, default)

    enabled_features = {"ENABLE_FAIRNESS_SCHEDULING": "true", "ENABLE_SESSION_BOOST": "true"}
    RouterRuntime(
        Settings(environment=RecordingEnvironment(enabled_features, ACCESS_LOG_ENABLED="false"))
    )
    documented = {row[0] for row in parse_table_rows(get_sections("Environment"))}
    queue_variables = set(re.findall(r"`([A-Z_]+)`", (ROOT / "docs/policy.md").read_text()))
    assert read_names - queue_variables <= documented
    packages = ("router", "controller", "datastore")
    source = "".join(
        path.read_text() for package in packages for path in (ROOT / package).rglob("*.py")
    )
    assert [name for name in documented if f'"{name}"' not in source] == []


def test_every_config_section_is_documented():
    documented = {row[0] for row in parse_table_rows(get_sections("The config file"))}
    assert documented == {field.alias for field in RouterConfig.model_fields.values()}


async def test_every_metric_is_documented_with_its_type_and_labels():
    environment = {"ACCESS_LOG_OUTPUT": os.devnull, "REDIS_HOST": "127.0.0.1"}  # It is never run.
    runtime = RouterRuntime(Settings(environment=environment))
    create_admission_app(runtime.registry)
    with log_to_stderr() as dropped_lines_collector:
        runtime.registry.register(dropped_lines_collector)
    actual = {
        family.name: (family.type, set(family.labels)) for family in runtime.router.metrics.families
    }
    # prometheus-client exposes label names only through series, and most metrics have none yet.
    for collector in runtime.registry._collector_to_names:
        if isinstance(collector, MetricWrapperBase):
            [family] = collector.describe()
            name = family.name + "_total" * (family.type == "counter")
            actual[name] = family.type, set(collector._labelnames)

    page = (ROOT / "docs/metrics.md").read_text()
    destination = re.search(r"^DEST stands for (.*?)\.", page, re.MULTILINE | re.DOTALL)[1]
    documented = {
        name: (
            metric_type,
            set(re.findall(r"\b[a-z_]+\b", labels.replace("DEST", destination))) - {"and"},
        )
        for name, metric_type, labels, *_ in (
            row for row in parse_table_rows(page) if len(row) == 4
        )
    }
    assert documented == actual
