"""Finds the real programs that tests run against, and installs them if they are missing.

A program is looked up in KUBEBUILDER_ASSETS, then in the checkout's `.tools/`, then on PATH. If one
is missing, all are installed into `.tools/` from conda-forge. `python -m testkit.tools` does so
ahead of time.
"""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGES = {
    "etcd": "etcd",
    "helm": "kubernetes-helm",
    "kube-apiserver": "kubernetes-server=1.34",
    "kube-controller-manager": "kubernetes-server=1.34",
    "kubectl": "kubernetes-client=1.34",
    "valkey-server": "valkey-server",
}
TOOLS_DIRECTORY = Path(__file__).parents[1] / ".tools"
# Set once an install has failed, so that neither this process nor its workers try again.
_FAILURE_VARIABLE = "INFERLANE_TOOLS_FAILURE"


class ToolMissingError(Exception):
    pass


def require_program(name):
    """Return the path of the program `name`. If it is missing, skip, or fail if CI=true."""
    try:
        return locate_program(name)
    except ToolMissingError as error:
        if os.environ.get("CI", "").lower() == "true" or "PYTEST_VERSION" not in os.environ:
            raise
        pytest.skip(str(error))


def locate_program(name):
    if not _find_program(name):
        install_missing()
    if path := _find_program(name):
        return path
    cause = os.environ.get(_FAILURE_VARIABLE, "conda-forge did not provide it")
    raise ToolMissingError(
        f"{name} was not found, and {cause}. "
        f"Put it on PATH or in $KUBEBUILDER_ASSETS, or install micromamba, mamba or conda "
        f"so that the tests can fetch conda-forge's {PACKAGES[name]}."
    )


def install_missing():
    """Install all programs if any is missing. Safe to call from concurrent processes."""
    if _FAILURE_VARIABLE in os.environ or all(map(_find_program, PACKAGES)):
        return
    TOOLS_DIRECTORY.mkdir(exist_ok=True)
    with (TOOLS_DIRECTORY / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if all(map(_find_program, PACKAGES)):
            return
        (TOOLS_DIRECTORY / "complete").unlink(missing_ok=True)
        try:
            install_packages(TOOLS_DIRECTORY / "env", sorted(set(PACKAGES.values())))
        except ToolMissingError as error:
            os.environ[_FAILURE_VARIABLE] = str(error)
        else:
            (TOOLS_DIRECTORY / "complete").touch()


def install_packages(prefix, packages):
    """Create a new environment at `prefix` with `packages` from conda-forge."""
    installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if not installer:
        raise ToolMissingError("none of micromamba, mamba and conda is on PATH")
    print(f"Installing {', '.join(packages)} into {prefix}", file=sys.stderr, flush=True)
    shutil.rmtree(prefix, ignore_errors=True)
    command = [installer, "create", "--yes", "--quiet", "--prefix", prefix]
    command += ["--override-channels", "--channel", "conda-forge", *packages]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise ToolMissingError(f"{installer} failed: {result.stderr.strip()[-500:]}")


def _find_program(name):
    directories = [os.environ.get("KUBEBUILDER_ASSETS", "")]
    if (TOOLS_DIRECTORY / "complete").exists():
        directories.append(str(TOOLS_DIRECTORY / "env" / "bin"))
    directories.append(os.environ.get("PATH", ""))
    path = os.pathsep.join(filter(None, directories))
    if name == "kubectl":
        # kubectl supports only nearby server versions, so prefer the one next to the server.
        server = _find_program("kube-apiserver")
        path = f"{Path(server).parent}{os.pathsep}{path}" if server else ""
    return shutil.which(name, path=path)


if __name__ == "__main__":
    try:
        for program in PACKAGES:
            print(locate_program(program))
    except ToolMissingError as error:
        raise SystemExit(str(error)) from None
