"""A wheel that was built without a C compiler works outside the source tree."""

import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import openai
import pytest

from testkit.router import ROOT


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("dist")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", output_directory]
    without_compiler = os.environ | {"CC": "no-such-compiler", "INFERLANE_COMPILE": ""}
    subprocess.run(build, cwd=ROOT, env=without_compiler, check=True, capture_output=True)
    return next(output_directory.glob("*.whl"))


@pytest.fixture(scope="module")
def inferlane(wheel, tmp_path_factory):
    """Install `wheel` in a venv with our dependencies but not our source, and return its script."""
    venv_directory = tmp_path_factory.mktemp("environment")
    venv.create(venv_directory, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", venv_directory / "bin" / "python"]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", "--no-index", wheel], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": venv_directory}))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return venv_directory / "bin" / "inferlane"


def test_wheel_contains_every_package_file(wheel):
    paths = (
        path for name in ("controller", "datastore", "router") for path in (ROOT / name).rglob("*")
    )
    files = {
        str(path.relative_to(ROOT)) for path in paths if path.is_file() and path.suffix != ".pyc"
    }
    assert files - set(zipfile.ZipFile(wheel).namelist()) == set()


def test_version_reports_plain_build(wheel, inferlane, tmp_path):
    assert wheel.name.endswith("py3-none-any.whl")
    assert b"\nplain build" in subprocess.check_output([inferlane, "--version"], cwd=tmp_path)


def test_installed_command_prints_crds(inferlane, tmp_path):
    output = subprocess.check_output([inferlane, "crds"], cwd=tmp_path, encoding="utf-8")
    for path in (ROOT / "config" / "crd").iterdir():
        assert path.read_text(encoding="utf-8") in output


async def test_installed_demo_serves_openai_sdk_and_printed_curl_command(inferlane, routers):
    demo = await routers.spawn("demo", program=inferlane)
    chat = {"model": "demo", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
    async with openai.AsyncOpenAI(base_url=f"{demo.url}/v1", api_key="none") as sdk:
        assert "demo" in [model.id async for model in sdk.models.list()]
        text = (await sdk.chat.completions.create(**chat)).choices[0].message.content
        stream = await sdk.chat.completions.create(**chat, stream=True)
        assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream]) == text
        assert (await sdk.embeddings.create(model="demo", input="Hi")).data[0].embedding
    [curl] = [line for line in demo.stdout.splitlines() if line.strip().startswith("curl")]
    assert b"data: [DONE]" in subprocess.run(curl, shell=True, capture_output=True).stdout
