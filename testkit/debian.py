"""Prometheus and Chromium for tests, fetched with apt if they are missing.

conda-forge has no promtool and no Chromium. Prometheus is only unpacked into `.tools/`, which needs
no privileges and starts no service. Chromium needs system libraries, so it is installed, and that
is done only as root with CI=true.
"""

import fcntl
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from testkit.tools import TOOLS_DIRECTORY

_PROMETHEUS_ROOT = TOOLS_DIRECTORY / "prometheus"
_BROWSERS = ("chromium-headless-shell", "google-chrome", "chromium", "chromium-browser")
_COMMAND_TIMEOUT = 240  # Seconds per command. Tests that fetch allow for two.
# Set once a fetch has failed, so that the next test does not wait for the same failure.
_FAILURE_VARIABLE = "INFERLANE_APT_FAILURE_{}"


def find_prometheus_tool(name):
    """Return the path of `prometheus` or `promtool`."""
    path = f"{_PROMETHEUS_ROOT / 'usr' / 'bin'}{os.pathsep}{os.environ.get('PATH', '')}"
    with _guard_fetch(name, "prometheus"):
        if not shutil.which(name, path=path):
            _unpack_prometheus()
    return shutil.which(name, path=path)


def find_chromium():
    with _guard_fetch("Chromium", "chromium"):
        if not _find_browser():
            if not (_is_ci() and os.geteuid() == 0):
                raise OSError("only CI installs it")
            _run_apt("update")
            _run_apt("install", "--no-install-recommends", "chromium-headless-shell")
    return _find_browser()


def _find_browser():
    """Return the first browser that runs. Ubuntu's `chromium-browser` may be a snap stub."""
    for program in filter(None, map(shutil.which, _BROWSERS)):
        with suppress(OSError):
            _run_command(program, "--version")
            return program
    return None


def _unpack_prometheus():
    if os.geteuid() == 0:
        _run_apt("update")
    # Newer releases keep promtool in a package of its own.
    dependencies = _run_command("apt-cache", "depends", "prometheus").split()
    packages = ["prometheus", *["promtool"] * ("promtool" in dependencies)]
    with tempfile.TemporaryDirectory(dir=TOOLS_DIRECTORY) as directory:
        _run_apt("download", *packages, cwd=directory)
        for package in Path(directory).glob("*.deb"):
            _run_command("dpkg-deb", "--extract", package, f"{directory}/root")
        Path(directory, "root").rename(_PROMETHEUS_ROOT)


def _run_apt(*arguments, cwd=None):
    _run_command(
        "apt-get", "--yes", "--quiet", "-o", "DPkg::Lock::Timeout=120", *arguments, cwd=cwd
    )


def _run_command(*command, cwd=None):
    """Run `command` without stdin and return its output. Raise OSError on failure or timeout."""
    try:
        result = subprocess.run(
            command,
            cwd=cwd,
            env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_COMMAND_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"{command[0]} timed out after {_COMMAND_TIMEOUT} s") from None
    if result.returncode:
        raise OSError(f"{command[0]} failed: {result.stderr.strip()[-300:]}")
    return result.stdout


@contextmanager
def _guard_fetch(program, package):
    """Lock out other pytest workers. On OSError, skip the test, or fail it if CI=true."""
    variable = _FAILURE_VARIABLE.format(package.upper())
    TOOLS_DIRECTORY.mkdir(exist_ok=True)
    with (TOOLS_DIRECTORY / "apt-lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            if variable in os.environ:
                raise OSError(os.environ[variable])
            yield
        except OSError as error:
            os.environ[variable] = str(error)
            message = f"{program} was not found ({error}). Put it on PATH: apt install {package}"
            (pytest.fail if _is_ci() else pytest.skip)(message)


def _is_ci():
    return os.environ.get("CI", "").lower() == "true"
