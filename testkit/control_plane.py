"""A real etcd and kube-apiserver on loopback, with no nodes: tests simulate the kubelet."""

import json
import os
import secrets
import shutil
import signal
import ssl
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import trustme

from testkit.processes import reserve_ports
from testkit.tools import require_program

TEST_USER = "tester"
"""The user that tests act as. Its writes are left out of the audit log."""
INFERLANE_USER = "inferlane"
"""A user with every permission, for the code under test."""

_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "rules": [
        {"level": "None", "users": [TEST_USER, "system:apiserver"]},
        {"level": "Request", "verbs": ["create", "update", "patch", "delete", "deletecollection"]},
    ],
}


class ControlPlane:
    """`with ControlPlane(directory) as plane` starts both servers in `directory`."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.audit_log = self.directory / "audit.log"
        self.tokens = {user: secrets.token_hex(16) for user in (TEST_USER, INFERLANE_USER)}
        self._etcd_port, self._peer_port, self.port = reserve_ports(3)
        self.url = f"https://127.0.0.1:{self.port}"
        self._etcd = self._apiserver = None

    def __enter__(self):
        self._write_files()
        try:
            self._start_etcd()
            self.start_apiserver()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        _kill_process(self._apiserver)
        _kill_process(self._etcd)

    def back_up(self):
        """Copy etcd's data. etcd is suspended meanwhile, and the API server keeps running."""
        self._etcd.send_signal(signal.SIGSTOP)
        shutil.copytree(self.directory / "etcd", self.directory / "backup")
        self._etcd.send_signal(signal.SIGCONT)

    def restore(self):
        """Stop both servers, replace etcd's data with the backup, and start them again."""
        self.__exit__()
        shutil.rmtree(self.directory / "etcd")
        (self.directory / "backup").rename(self.directory / "etcd")
        self._start_etcd()
        self.start_apiserver()

    def _start_etcd(self):
        client, peer = (f"http://127.0.0.1:{port}" for port in (self._etcd_port, self._peer_port))
        self._etcd = self._spawn(
            "etcd",
            f"--data-dir={self.directory / 'etcd'}",
            f"--listen-client-urls={client}",
            f"--advertise-client-urls={client}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            "--unsafe-no-fsync",
        )

    def start_apiserver(self):
        """Start the API server and block until it is ready. Async tests use `asyncio.to_thread`."""
        self._apiserver = self._spawn(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{self._etcd_port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.port}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/16",
            "--tls-cert-file=serving.pem",
            "--tls-private-key-file=serving.pem",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--disable-admission-plugins=ServiceAccount",
            "--audit-policy-file=audit-policy.json",
            f"--audit-log-path={self.audit_log}",
            "--audit-log-maxsize=10000",
        )
        deadline = time.monotonic() + 120
        while not self._is_ready():
            for name, process in (("etcd", self._etcd), ("kube-apiserver", self._apiserver)):
                if process.poll() is not None or time.monotonic() > deadline:
                    log = (self.directory / f"{name}.log").read_text()[-2000:]
                    raise RuntimeError(f"the control plane did not start. {name} log:\n{log}")
            time.sleep(0.1)

    def kill_apiserver(self):
        """Kill the API server. etcd keeps the objects, but the watch history is lost."""
        _kill_process(self._apiserver)

    @contextmanager
    def run_controller_manager(self, *controllers):
        """Run the given Kubernetes controllers, such as `garbagecollector`, inside the block."""
        process = self._spawn(
            "kube-controller-manager",
            f"--kubeconfig={self.write_kubeconfig({'token': self.tokens[TEST_USER]})}",
            f"--controllers={','.join(controllers)}",
            "--leader-elect=false",
            "--secure-port=0",
        )
        try:
            yield
        finally:
            _kill_process(process)

    def write_kubeconfig(self, user, *, url=None, namespace="default"):
        """Write a kubeconfig with the `user` section, such as `{"token": ...}`. Return its path."""
        cluster = {
            "server": url or self.url,
            "certificate-authority": str(self.directory / "ca.pem"),
        }
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user}],
            "contexts": [{"name": "test", "context": context}],
        }
        path = self.directory / f"kubeconfig-{secrets.token_hex(4)}"
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return path

    def _write_files(self):
        self.directory.mkdir(parents=True, exist_ok=True)
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.directory / "ca.pem")
        certificate = authority.issue_cert("127.0.0.1")
        certificate.private_key_and_cert_chain_pem.write_to_path(self.directory / "serving.pem")
        trustme.CA().private_key_pem.write_to_path(self.directory / "accounts.key")
        users = (f"{token},{user},{user},system:masters\n" for user, token in self.tokens.items())
        (self.directory / "tokens.csv").write_text("".join(users))
        (self.directory / "audit-policy.json").write_text(json.dumps(_AUDIT_POLICY))

    def _spawn(self, name, *arguments):
        with (self.directory / f"{name}.log").open("a") as log:
            return subprocess.Popen(
                [require_program(name), *arguments],
                cwd=self.directory,
                env=os.environ | {"GOGC": "400"},  # More memory, and less CPU.
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def _is_ready(self):
        context = ssl.create_default_context(cafile=self.directory / "ca.pem")
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )
        opener.addheaders = [("Authorization", f"Bearer {self.tokens[TEST_USER]}")]
        try:
            opener.open(f"{self.url}/readyz", timeout=5).close()
        except OSError:
            return False
        return True


def _kill_process(process):
    if process:
        process.kill()
        process.wait()
