"""A real valkey-server on loopback, which a test can stop, freeze and start again on one port.

with Valkey(tmp_path, password="secret", tls=True) as valkey:
    ...  # valkey.address, valkey.env, valkey.create_client()
"""

import signal
import subprocess
import time
from contextlib import contextmanager

import redis
import trustme
from redis.backoff import NoBackoff
from redis.retry import Retry

from testkit.processes import reserve_ports
from testkit.tools import require_program


class Valkey:
    host = "127.0.0.1"

    def __init__(self, directory, *, password=None, tls=False, arguments=()):
        """`arguments` come first, so they cannot override the loopback address and port."""
        self._extra_arguments = arguments
        self.password = password
        [self.port] = reserve_ports(1)
        self.address = f"{self.host}:{self.port}"
        self._binary = require_program("valkey-server")
        self.directory = directory / f"valkey-{self.port}"
        self.directory.mkdir(parents=True)
        self.ca_file = self.directory / "ca.pem" if tls else None
        self._process = None
        if tls:
            authority = trustme.CA()
            authority.cert_pem.write_to_path(self.ca_file)
            certificate = authority.issue_cert(self.host)
            certificate.private_key_and_cert_chain_pem.write_to_path(self.directory / "server.pem")

    @property
    def env(self):
        """The variables that point a router at this server."""
        env = {"REDIS_HOST": self.host, "REDIS_PORT": str(self.port)}
        if self.password:
            env["REDIS_PASSWORD"] = self.password
        if self.ca_file:
            env |= {"REDIS_TLS": "true", "REDIS_CA_FILE": str(self.ca_file)}
        return env

    def create_client(self):
        """Return a blocking client, with which a test inspects the stored data."""
        tls = {"ssl": True, "ssl_ca_certs": str(self.ca_file)} if self.ca_file else {}
        return redis.Redis(
            self.host, self.port, password=self.password, retry=Retry(NoBackoff(), 0), **tls
        )

    def start(self):
        """Return once the server replies. It is empty unless `arguments` enable persistence."""
        log = self.directory / "log"
        self._process = subprocess.Popen(
            [self._binary, "--logfile", log, *self._extra_arguments, *self._build_arguments()],
            cwd=self.directory,
        )
        deadline = time.monotonic() + 30
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                with self.create_client() as client:
                    client.ping()
            except redis.AuthenticationError:
                return
            except redis.ConnectionError:
                time.sleep(0.01)
            else:
                return
        self.stop()
        raise RuntimeError(f"valkey-server did not start:\n{log.read_text()}")

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def restart(self):
        self.stop()
        self.start()

    @contextmanager
    def suspend_process(self):
        """Keep connections open but never reply, as in a network partition."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def _build_arguments(self):
        options = {"bind": self.host, "port": self.port, "save": ""}
        if self.password:
            options["requirepass"] = self.password
        if self.ca_file:
            options |= {
                "port": 0,
                "tls-port": self.port,
                "tls-cert-file": "server.pem",
                "tls-key-file": "server.pem",
                "tls-auth-clients": "no",
            }
        return [
            argument for name, value in options.items() for argument in (f"--{name}", str(value))
        ]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()
