"""The Rust routers to compare against. Each is installed in its own venv on first use.

    with SGLANG_ROUTER.serve([engine.url], policy="cache_aware") as router:
        ...  # router.url, router.get_cpu_seconds()

`serve` blocks while the router checks the engines' health, so the engines must not depend on the
calling thread. `python -m benchmarks.peers` installs them all ahead of time.
"""

import fcntl
import json
import subprocess
import sys
import venv
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from testkit.processes import ServerProcess, fetch_url, reserve_ports, run_server
from testkit.tools import TOOLS_DIRECTORY


@dataclass(frozen=True)
class PeerRouter:
    package: str
    version: str

    def __str__(self) -> str:
        return f"{self.package} {self.version}"

    def install(self) -> Path:
        """Install the peer if it is missing, and return the path of its venv's interpreter."""
        prefix = TOOLS_DIRECTORY / f"{self.package}-{self.version}"
        python, complete_marker = prefix / "bin" / "python", prefix / "complete"
        TOOLS_DIRECTORY.mkdir(exist_ok=True)
        with (TOOLS_DIRECTORY / f"{self.package}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete_marker.exists():
                print(f"Installing {self} into {prefix}", file=sys.stderr)
                venv.create(prefix, clear=True, symlinks=True, with_pip=True)
                pip = [
                    str(python),
                    "-m",
                    "pip",
                    "install",
                    "--quiet",
                    "--disable-pip-version-check",
                ]
                if subprocess.run([*pip, f"{self.package}=={self.version}"]).returncode:
                    raise SystemExit(f"pip could not install {self}")
                complete_marker.touch()
        return python

    def serve(
        self, engine_urls: Sequence[str], policy: str, flags: Sequence[object] = ()
    ) -> AbstractContextManager[ServerProcess]:
        """Run the router in front of `engine_urls`. Blocks until it reports all of them healthy."""
        python = self.install()
        port, metrics_port = reserve_ports(2)
        command = [
            *(python, "-m", f"{self.package.replace('-', '_')}.launch_router"),
            *("--host", "127.0.0.1", "--port", port),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port),
            *("--worker-urls", *engine_urls, "--worker-startup-check-interval", 1),
            *("--policy", policy, "--log-level", "error", *flags),
        ]

        def is_ready(url: str) -> bool:
            workers = json.loads(fetch_url(f"{url}/workers"))["workers"]
            return sum(worker["is_healthy"] for worker in workers) == len(engine_urls)

        return run_server(command, port, is_ready, {"HF_HUB_OFFLINE": "1"})


SGLANG_ROUTER = PeerRouter("sglang-router", "0.3.2")
VLLM_ROUTER = PeerRouter("vllm-router", "0.1.17")
SMG = PeerRouter("smg", "1.13.0")

if __name__ == "__main__":
    for peer in (SGLANG_ROUTER, SMG, VLLM_ROUTER):
        print(peer.install())
