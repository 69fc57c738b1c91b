"""Runs Helm on the chart."""

import json
import os
import subprocess

import pytest
import yaml

from testkit.router import ROOT
from testkit.tools import require_program

CHART = ROOT / "config" / "chart"
# `helm package` without CRDs, at a083b68 and at 13878db.
RELEASED_CHART_0_1 = ROOT / "tests/config/released-chart.tgz"
RELEASED_CHART_0_2 = ROOT / "tests/config/released-chart-0.2.0.tgz"


@pytest.fixture
def helm(tmp_path):
    """Return a function that runs Helm with `values`, and with no cluster but `kubeconfig`'s."""

    def run_helm(*arguments, values=None, kubeconfig=os.devnull):
        command = [require_program("helm"), *map(str, arguments), f"--kubeconfig={kubeconfig}"]
        home_variables = {
            f"HELM_{name}_HOME": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")
        }
        return subprocess.run(
            command + ["--values=-"] * (values is not None),
            input=json.dumps(values),
            env=os.environ | home_variables | {"KUBECACHEDIR": str(tmp_path)},
            capture_output=True,
            text=True,
        )

    return run_helm


def render_chart(helm, values, *flags, chart=CHART):
    result = helm("template", "inferlane", chart, "--kube-version=1.34.0", *flags, values=values)
    assert result.returncode == 0, result.stderr
    documents = filter(None, yaml.safe_load_all(result.stdout))
    return {(document["kind"], document["metadata"]["name"]): document for document in documents}
