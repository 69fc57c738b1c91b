"""The YAML samples, links and command flags in the docs are valid."""

import os
import re
import subprocess
import textwrap

import pytest
import yaml
from click.testing import CliRunner

from datastore.kinds import KINDS
from datastore.spec import validate
from router.cli import main
from router.config import RouterConfig
from testkit.router import ROOT
from testkit.tools import require_program

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def find_code_blocks(*languages):
    """Return the fenced code blocks in `languages`, keyed by "page:line"."""
    blocks_by_location = {}
    for page in PAGES:
        text = page.read_text()
        for block in _FENCED.finditer(text):
            if block[1] in languages:
                line = text.count("\n", 0, block.start()) + 1
                blocks_by_location[f"{page.name}:{line}"] = textwrap.dedent(block[2])
    return blocks_by_location


def is_manifest(text):
    return bool(re.search(r"^(apiVersion|kind|spec):", text, re.MULTILINE))


SAMPLES = find_code_blocks("yaml", "yml") | {
    path.name: path.read_text() for path in sorted(ROOT.glob("config/samples/*.yaml"))
}


@pytest.mark.parametrize("name", SAMPLES)
def test_each_sample_is_valid(name):
    text = SAMPLES[name]
    if text.startswith("# values.yaml"):
        command = [require_program("helm"), "template", ROOT / "config/chart", "--values=-"]
        command += ["--kube-version=1.34.0", f"--kubeconfig={os.devnull}"]
        result = subprocess.run(command, input=text, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        validate(RouterConfig, yaml.safe_load(text).get("router", {}).get("config", {}))
    elif is_manifest(text):
        result = CliRunner().invoke(main, ["check", "-"], text)
        assert result.exit_code == 0, result.output
        assert "nothing was checked" not in result.output
    else:
        validate(RouterConfig, yaml.safe_load(text))


def test_sample_files_pass_check_together():
    result = CliRunner().invoke(main, ["check", str(ROOT / "config/samples")])
    assert result.output.startswith("ok: ")


async def test_api_server_accepts_every_sample_custom_resource(cluster):
    kind_names = {kind.name for kind in KINDS}
    documents = [
        document | {"metadata": document["metadata"] | {"namespace": cluster.namespace}}
        for text in filter(is_manifest, SAMPLES.values())
        for document in yaml.safe_load_all(text)
        if document and document["kind"] in kind_names
    ]
    assert {document["kind"] for document in documents} == kind_names
    text = yaml.safe_dump_all(documents)
    await cluster.run_kubectl("create", "--dry-run=server", "--filename=-", input=text)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)$", _FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_commands_use_only_flags_that_exist():
    names = "|".join(main.list_commands(None))
    script = "".join(find_code_blocks("sh", "console", "bash").values()).replace("\\\n", " ")
    calls = re.findall(rf"\binferlane ({names})\b([^|#\n]*)", script)
    assert calls
    for command, arguments in calls:
        click_command = main.get_command(None, command)
        if subcommands := getattr(click_command, "commands", None):
            click_command = subcommands[arguments.split()[0]]
        known_flags = {name for option in click_command.params for name in option.opts}
        assert set(re.findall(r" (--[\w-]+)", arguments)) <= known_flags | {"--help"}, arguments
