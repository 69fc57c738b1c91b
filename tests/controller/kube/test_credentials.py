import json
import sys

import pytest
import trustme

from controller.kube.client import KubeClient
from controller.kube.credentials import Credentials, KubeconfigError

SECRET = "s3cret-token"


def build_kubeconfig(user=None, context="here", **cluster):
    return json.dumps(
        {
            "current-context": context,
            "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1", **cluster}}],
            "contexts": [{"name": "here", "context": {"cluster": "c", "user": "u"}}],
            "users": [{"name": "u", "user": user or {"token": SECRET}}],
        }
    )


def build_exec_user(code):
    version = "client.authentication.k8s.io/v1"
    return {"exec": {"apiVersion": version, "command": sys.executable, "args": ["-c", code]}}


@pytest.fixture(autouse=True)
def clear_cluster_environment(monkeypatch, tmp_path):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "expected clusters, users, contexts"),
        ("- a list", "expected clusters, users, contexts"),
        (f"users:\n  token: {SECRET}: [", "line 2: not valid YAML"),
        (b"\x89PNG\xff", "save the file as UTF-8"),
        (build_kubeconfig(context="gone"), "gone"),
        (build_kubeconfig(server="127.0.0.1:6443"), "must be a URL"),
        (build_kubeconfig(server="https://127.0.0.1:port"), "must be a URL"),
        (build_kubeconfig(server=f"me:{SECRET}@127.0.0.1"), "must be a URL"),
        (build_kubeconfig(**{"proxy-url": f"http://me:{SECRET}/@127.0.0.1"}), "proxy-url must"),
        (f"users: [{{name: u, user: {{token: *{SECRET}}}}}]", "line 1: an alias"),
        (build_kubeconfig(**{"certificate-authority": "lost.pem"}), "lost.pem"),
        (build_kubeconfig(**{"certificate-authority-data": "bm90IFBFTQ=="}), "bad certificate"),
        (build_kubeconfig(**{"certificate-authority": "empty.pem"}), "empty.pem is empty"),
        (build_kubeconfig({"tokenFile": "lost-token"}), "lost-token"),
        (build_kubeconfig().replace('"user": {', '"usr": {'), "has no `user` section"),
        (build_kubeconfig(context=""), "no current-context"),
        (build_kubeconfig().replace('"user": "u"', '"user": "v"'), "no user named 'v'"),
        (build_kubeconfig({"token": f"{SECRET}\nwrapped"}), "line break"),
        (build_kubeconfig({"token": SECRET, "as": "viewer"}), "impersonation"),
        (build_kubeconfig(**{"proxy-url": "socks5://127.0.0.1:1"}), "proxy-url must"),
        (build_kubeconfig(**{"tls-server-name": 5}), "tls-server-name must"),
        (build_kubeconfig({"exec": {"apiVersion": "v1", "command": "lost-plugin"}}), "lost-plugin"),
        (build_kubeconfig(build_exec_user("raise SystemExit('log in\\nfirst')")), "log in first"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
async def test_invalid_kubeconfig_error_is_one_line_without_secrets(
    tmp_path, caplog, content, cause
):
    (tmp_path / "empty.pem").touch()
    path = tmp_path / "config"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(KubeconfigError) as raised:
        async with KubeClient.connect(path):
            pass
    message = str(raised.value)
    assert message.startswith(f"kubeconfig {path}: ")
    assert cause in message
    assert "\n" not in message
    assert SECRET not in message
    assert not caplog.records


async def test_error_names_default_kubeconfig_path():
    with pytest.raises(KubeconfigError, match=r"~/\.kube/config: no such file"):
        await Credentials.load()


async def test_flag_overrides_environment_which_overrides_default_path(tmp_path, monkeypatch):
    (tmp_path / ".kube").mkdir()
    for port, name in enumerate((".kube/config", "environment", "flag"), start=1):
        (tmp_path / name).write_text(build_kubeconfig(server=f"https://127.0.0.1:{port}"))

    assert (await Credentials.load()).server.endswith(":1")
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path / 'absent'}:{tmp_path / 'environment'}")
    assert (await Credentials.load()).server.endswith(":2")
    assert (await Credentials.load(tmp_path / "flag")).server.endswith(":3")


async def test_kubeconfig_list_is_merged_as_by_kubectl(tmp_path, monkeypatch):
    empty, first, second = (tmp_path / name for name in ("empty", "first", "sub/second"))
    second.parent.mkdir()
    empty.touch()
    staging = json.loads(build_kubeconfig(server="https://127.0.0.1:2")) | {"users": None}
    first.write_text(json.dumps(staging), encoding="utf-16")
    production = (
        build_kubeconfig({"tokenFile": "token"}).replace("here", "prod").replace('"c"', '"p"')
    )
    second.write_text(production)
    second.with_name("token").write_text("beside-its-file")
    monkeypatch.setenv("KUBECONFIG", f"{empty}:{first}:{second}")

    credentials = await Credentials.load()
    assert credentials.server == "https://127.0.0.1:2"
    assert (await credentials.get_auth()).authorization == "Bearer beside-its-file"


async def test_in_cluster_uses_service_account_and_reloads_token(tmp_path, monkeypatch):
    token, ca_file = tmp_path / "token", tmp_path / "ca.crt"
    token.write_text("first\n")
    trustme.CA().cert_pem.write_to_path(ca_file)
    monkeypatch.setattr("controller.kube.credentials._MIN_REFRESH_INTERVAL", 0)
    library = "kubernetes_asyncio.config.incluster_config"
    monkeypatch.setattr(f"{library}.SERVICE_TOKEN_FILENAME", str(token))
    monkeypatch.setattr(f"{library}.SERVICE_CERT_FILENAME", str(ca_file))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "::1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "443")

    credentials = await Credentials.load()
    assert credentials.server == "https://[::1]:443"
    assert (await credentials.get_auth()).authorization == "Bearer first"

    for content, expected in [("second", "Bearer second"), ("", "Bearer second")]:
        token.write_text(content)
        await credentials.refresh(await credentials.get_auth())
        assert (await credentials.get_auth()).authorization == expected


async def test_exec_plugin_supplies_token(tmp_path):
    credential = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "kind": "ExecCredential",
        "status": {"token": "from-plugin"},
    }
    (tmp_path / "config").write_text(
        build_kubeconfig(build_exec_user(f"print({json.dumps(credential)!r})"))
    )
    credentials = await Credentials.load(tmp_path / "config")
    assert (await credentials.get_auth()).authorization == "Bearer from-plugin"
