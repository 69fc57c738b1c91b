"""Exec credential plugins, against a TLS server that echoes the client's credentials."""

import asyncio
import json
import ssl
from base64 import b64decode
from types import SimpleNamespace

import orjson
import psutil
import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import TestServer

from controller.kube.client import KubeClient
from controller.kube.credentials import KubeconfigError
from controller.kube.errors import ApiError
from testkit.wait import wait_until

VERSION = "client.authentication.k8s.io/v1"
PAST, FUTURE = "2001-01-01T00:00:00Z", "2999-01-01T00:00:00Z"
SCRIPT = """#!/bin/sh
cd "${0%/*}"
printf '%s\\n' "$KUBERNETES_EXEC_INFO" >> runs
cat output
"""


@pytest.fixture(autouse=True)
def disable_refresh_delays(monkeypatch):
    monkeypatch.setattr("controller.kube.credentials._REREAD_INTERVAL", 0)
    monkeypatch.setattr("controller.kube.credentials._MIN_REFRESH_INTERVAL", 0)


class PluginHarness:
    def __init__(self, directory, background):
        self.directory, self.background = directory, background
        self.ca, self.revoked = trustme.CA(), set()
        self.ca.cert_pem.write_to_path(directory / "ca.pem")
        (directory / "plugin").write_text(SCRIPT)
        (directory / "plugin").chmod(0o700)

    async def start(self):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.verify_mode = ssl.CERT_OPTIONAL
        self.ca.configure_trust(tls)
        self.ca.issue_cert("127.0.0.1").configure_cert(tls)
        app = web.Application()
        app.router.add_get("/", self._echo_credentials)
        app.router.add_get("/redirect", self._redirect)
        app.router.add_post("/echo", self._echo_body)
        server = TestServer(app)
        await server.start_server(ssl=tls)
        self.background.push_async_callback(server.close)
        self.url = f"https://127.0.0.1:{server.port}"

    async def _echo_credentials(self, request):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        certificate = request.get_extra_info("peercert")
        name = certificate["subjectAltName"][0][1] if certificate else ""
        status = 401 if token in self.revoked else 200
        return web.json_response({"token": token, "certificate": name}, status=status)

    async def _echo_body(self, request):
        return web.json_response({"body": await request.text()})

    async def _redirect(self, _request):
        raise web.HTTPTemporaryRedirect("/")

    def set_plugin_output(self, **status):
        output = {"apiVersion": VERSION, "kind": "ExecCredential", "status": status}
        (self.directory / "output").write_text(json.dumps(output))

    def issue_key_pair(self, name):
        leaf = self.ca.issue_cert(name)
        return {
            "clientCertificateData": leaf.cert_chain_pems[0].bytes().decode(),
            "clientKeyData": leaf.private_key_pem.bytes().decode(),
        }

    @property
    def invocations(self):
        return [json.loads(line) for line in (self.directory / "runs").read_text().splitlines()]

    def build_exec_user(self, **fields):
        return {"exec": {"apiVersion": VERSION, "command": f"{self.directory}/plugin", **fields}}

    def write_kubeconfig(self, user, **cluster):
        cluster = {"server": self.url, "certificate-authority": "ca.pem", **cluster}
        config = {
            "current-context": "x",
            "clusters": [{"name": "c", "cluster": cluster}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "users": [{"name": "u", "user": user}],
        }
        (self.directory / "config").write_text(json.dumps(config))

    async def connect(self, user=None, **cluster):
        self.write_kubeconfig(user or self.build_exec_user(), **cluster)
        self.client = await self.background.enter_manager(
            KubeClient.connect(self.directory / "config")
        )

    async def get_identity(self):
        return SimpleNamespace(**await self.client.request("GET", "/"))


@pytest.fixture
async def harness(tmp_path, background):
    harness = PluginHarness(tmp_path, background)
    await harness.start()
    return harness


@pytest.mark.parametrize("expiry", [{}, {"expirationTimestamp": FUTURE}])
async def test_token_is_cached_until_401_and_then_fetched_once(harness, expiry):
    harness.set_plugin_output(token="first", **expiry)
    await harness.connect()
    harness.set_plugin_output(token="second", **expiry)
    assert (await harness.get_identity()).token == "first"

    harness.revoked.add("first")
    identities = await asyncio.gather(*(harness.get_identity() for _ in range(5)))
    assert {identity.token for identity in identities} == {"second"}
    assert len(harness.invocations) == 2


async def test_expired_certificate_is_replaced_despite_open_connections(harness):
    harness.set_plugin_output(
        **harness.issue_key_pair("first"), token="beside", expirationTimestamp=PAST
    )
    await harness.connect()
    assert vars(await harness.get_identity()) == {"certificate": "first", "token": "beside"}
    harness.set_plugin_output(**harness.issue_key_pair("second"), expirationTimestamp=FUTURE)
    assert vars(await harness.get_identity()) == {"certificate": "second", "token": ""}


async def test_plugin_failure_fails_requests_until_plugin_recovers(harness):
    harness.set_plugin_output(token="first", expirationTimestamp=PAST)
    await harness.connect()
    (harness.directory / "output").unlink()
    with pytest.raises(ApiError, match=r"plugin exited with 1: .*output"):
        await harness.get_identity()
    harness.set_plugin_output(token="second")
    assert (await harness.get_identity()).token == "second"


async def test_cluster_info_is_passed_only_with_provide_cluster_info(harness):
    harness.set_plugin_output(token="t")
    extensions = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}]
    await harness.connect(harness.build_exec_user(env=None, args=None), extensions=extensions)
    await harness.connect(harness.build_exec_user(provideClusterInfo=True), extensions=extensions)
    default_info, cluster_info = harness.invocations
    assert default_info == {
        "apiVersion": VERSION,
        "kind": "ExecCredential",
        "spec": {"interactive": False},
    }
    cluster = cluster_info["spec"]["cluster"]
    assert b64decode(cluster.pop("certificate-authority-data")) == harness.ca.cert_pem.bytes()
    assert cluster == {"server": harness.url, "config": {"audience": "a"}}


async def test_relative_command_is_resolved_from_kubeconfig_directory(harness):
    harness.set_plugin_output(token="t")
    await harness.connect(harness.build_exec_user(command="./plugin"))
    assert (await harness.get_identity()).token == "t"


async def test_static_token_overrides_plugin(harness):
    await harness.connect(harness.build_exec_user() | {"token": "static"})
    assert (await harness.get_identity()).token == "static"


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({}, {}, "neither a token nor a certificate"),
        ({}, {"clientKeyData": "s3cret"}, "only one of a certificate and its key"),
        ({}, {"clientKeyData": "s3cret", "clientCertificateData": "x"}, "bad certificate"),
        ({}, {"token": "s3cret", "expirationTimestamp": "soon"}, "expirationTimestamp"),
        ({"command": "absent", "installHint": "Try\nbrew."}, {}, "absent: .*Try brew"),
        ({"interactiveMode": "Always"}, {"token": "t"}, "needs a terminal"),
    ],
)
async def test_unusable_plugin_fails_startup_with_cause(harness, fields, status, cause):
    harness.set_plugin_output(**status)
    with pytest.raises(KubeconfigError, match=cause) as raised:
        await harness.connect(harness.build_exec_user(**fields))
    assert "s3cret" not in str(raised.value)


async def test_cancelled_plugin_is_killed(harness):
    pid_file = harness.directory / "pid"
    hanging = harness.build_exec_user(
        command="sh", args=["-c", f"echo $$ > {pid_file}; exec sleep 20"]
    )
    connecting = asyncio.create_task(harness.connect(hanging))
    process_id = int(await wait_until(lambda: pid_file.exists() and pid_file.read_text()))
    connecting.cancel()
    await wait_until(lambda: not psutil.pid_exists(process_id), timeout=10)


async def test_certificate_files_rotate_without_plugin(harness):
    def issue_certificate(name):
        (harness.directory / "client.pem").write_text(
            "".join(harness.issue_key_pair(name).values())
        )

    issue_certificate("first")
    await harness.connect({"client-certificate": "client.pem", "client-key": "client.pem"})
    assert (await harness.get_identity()).certificate == "first"
    issue_certificate("second")
    assert (await harness.get_identity()).certificate == "second"


async def test_token_of_another_server_is_not_sent_after_kubeconfig_change(harness):
    await harness.connect({"token": "original"})
    harness.write_kubeconfig({"token": "other"}, server="https://127.0.0.1:1")
    assert (await harness.get_identity()).token == "original"


async def test_redirect_is_an_error_and_is_not_followed(harness):
    await harness.connect({"token": "t"})
    with pytest.raises(ApiError, match="HTTP 307"):
        await harness.client.request("GET", "/redirect")


async def test_pre_encoded_json_is_sent_byte_for_byte(harness):
    await harness.connect({"token": "t"})
    response = await harness.client.request("POST", "/echo", {"data": orjson.Fragment(b"1.50")})
    assert response == {"body": '{"data":1.50}'}
