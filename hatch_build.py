"""Compiles the request path with mypyc when a wheel is built. The source stays plain Python.

Where that fails, as without a C compiler, the wheel is plain Python. INFERLANE_COMPILE=1 makes that
an error, and INFERLANE_COMPILE=0 skips compiling.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# The build then does not depend on which libraries are installed beside it.
_MYPYC = ("mypyc", "--config-file=", "--no-site-packages", "--ignore-missing-imports")


class MypycBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._build_directory = TemporaryDirectory()
        compile_mode = os.environ.get("INFERLANE_COMPILE")
        if version == "editable" or compile_mode == "0":
            return
        directory = Path(self._build_directory.name)
        if problem := self._compile_modules(directory):
            if compile_mode == "1":
                raise RuntimeError(f"cannot compile the request path: {problem}")
            self.app.display_warning(f"Building plain Python, which uses more CPU: {problem}")
            return
        build_data.update(pure_python=False, infer_tag=True)
        for library in (*directory.glob("*.so"), *directory.glob("router/**/*.so")):
            build_data["force_include"][str(library)] = str(library.relative_to(directory))

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._build_directory.cleanup()

    def _compile_modules(self, directory: Path) -> str | None:
        compiler = (os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc").split()[0]
        if not shutil.which(compiler):
            return f"the C compiler {compiler} was not found"
        for package in ("datastore", "router"):
            shutil.copytree(Path(self.root, package), directory / package)
        files = [f"router/{module}.py" for module in self.config["modules"]]
        command = [sys.executable, "-m", *_MYPYC, "--follow-imports=silent", *files]
        env = {"MYPYC_OPT_LEVEL": "2", "MYPYC_DEBUG_LEVEL": "0", **os.environ}
        result = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True)
        return (result.stdout + result.stderr)[-3000:] if result.returncode else None
