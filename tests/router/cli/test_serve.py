import asyncio
import json
import signal
import sys
from contextlib import suppress

import pytest
from click.testing import CliRunner

from router.cli import main
from testkit.wait import wait_until


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--port x", "'--port': 'x' is not a valid port"),
        ("--prot 1", "--port"),
        ("--backend ftp://x", "must start with http://"),
        ("--namespace a,b", "'a,b' is not the name of one namespace"),
        ("--host a..b", "--host 'a..b' is not an address"),
        ("--manifests .", "--kubeconfig and --manifests cannot be used together"),
    ],
)
def test_invalid_flag_prints_one_line_error(tmp_path, flags, cause):
    result = CliRunner().invoke(main, ["serve", f"--kubeconfig={tmp_path}/absent", *flags.split()])
    [line] = result.output.splitlines()
    assert cause in line
    assert result.exit_code


async def test_sigint_aborts_startup_blocked_on_credential_plugin(tmp_path):
    started = tmp_path / "started"
    plugin = {
        "apiVersion": "v1",
        "command": "sh",
        "args": ["-c", f"touch {started}; exec sleep 60"],
    }
    config = {
        "current-context": "x",
        "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1"}}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        "users": [{"name": "u", "user": {"exec": plugin}}],
    }
    (tmp_path / "config").write_text(json.dumps(config))
    # A test run in the background of a shell inherits SIGINT as ignored.
    program = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "from router.cli import main; main()"
    )
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-c",
        program,
        "serve",
        f"--kubeconfig={tmp_path}/config",
        stderr=pipe,
    )
    try:
        await wait_until(started.exists)
        process.send_signal(signal.SIGINT)
        async with asyncio.timeout(30):
            assert await process.stderr.readuntil(b"Aborted!") == b"\nAborted!"
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
