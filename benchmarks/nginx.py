"""nginx as the lower bound: a proxy that does not parse request or response bodies."""

import grp
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from testkit.processes import ServerProcess, fetch_url, reserve_ports, run_server
from testkit.tools import TOOLS_DIRECTORY, ToolMissingError, install_packages

_CONFIG = """
{user}
daemon off;
master_process off;
pid nginx.pid;
worker_rlimit_nofile 16384;
events {{ worker_connections 8192; }}
http {{
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    client_body_buffer_size 4m;
    client_max_body_size 0;
    upstream engines {{ {servers} keepalive 256; keepalive_timeout 4s; }}
    server {{
        listen 127.0.0.1:{port} backlog=4096;
        location / {{
            proxy_pass http://engines;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_buffering off;
        }}
    }}
}}
"""


def _find_or_install_nginx() -> str:
    prefix = TOOLS_DIRECTORY / "nginx"
    path = os.pathsep.join([os.environ["PATH"], str(prefix / "sbin"), str(prefix / "bin")])
    if not shutil.which("nginx", path=path):
        try:
            install_packages(prefix, ["nginx"])
        except ToolMissingError as error:
            raise SystemExit(f"nginx is not on PATH, and {error}") from None
    return shutil.which("nginx", path=path) or "nginx"


@contextmanager
def run_nginx(engine_urls: Sequence[str]) -> Iterator[ServerProcess]:
    [port] = reserve_ports(1)
    servers = " ".join(f"server {url.removeprefix('http://')};" for url in engine_urls)
    with TemporaryDirectory() as directory:
        config = Path(directory) / "nginx.conf"
        # As root, nginx looks up a default group that is missing on some systems.
        user = f"user root {grp.getgrgid(0).gr_name};" if os.geteuid() == 0 else ""
        config.write_text(_CONFIG.format(user=user, port=port, servers=servers))
        command = [_find_or_install_nginx(), "-p", directory, "-c", config, "-e", "stderr"]
        with run_server(command, port, lambda url: fetch_url(f"{url}/v1/models")) as server:
            yield server
