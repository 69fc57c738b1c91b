import pytest
import yaml
from click.testing import CliRunner

from router.cli import main
from testkit.router import build_backend_manifests
from testkit.wait import wait_until

KTHENA_ARGUMENTS = (
    *("--enable-webhook=false", "--enable-gateway-api=false", "--webhook-port=8443"),
    *("--enable-gateway-api-inference-extension=false", "--tls-cert=", "--tls-key="),
    *("--cert-secret-name=kthena-router-webhook-certs", "--webhook-service-name", "webhook"),
    *(
        "--webhook-tls-cert-file=/etc/tls/tls.crt",
        "--webhook-tls-private-key-file=/etc/tls/tls.key",
    ),
    *("--kube-api-qps=0", "--kube-api-burst=0", "-v=4", "--v", "2", "--logtostderr"),
    "--expose-metrics-on-router-port=true",
)


async def test_kthena_arguments_start_router_with_metrics_on_main_port(engines, routers):
    engine = await engines.start()
    router = await routers.spawn("serve", "--backend", engine.url, *KTHENA_ARGUMENTS)
    for _ in range(2):  # The connection remains reusable after /metrics.
        assert (await router.send_chat()).status == 200
        assert b"kthena_router_requests_total{" in (await router.get("/metrics")).body


async def test_file_source_ignores_subdirectories(engines, routers, tmp_path):
    engine, directory, config = (
        await engines.start(),
        tmp_path / "resources",
        tmp_path / "config.yaml",
    )
    (directory / "old").mkdir(parents=True)
    (directory / "old/broken.yaml").write_text("{")
    config.write_text('sessionSticky: {backend: "memory", redis: {address: ""}}')
    source = "--config-source=file", f"--config-dir={directory}", "--config-sync-period=100ms"
    router = await routers.spawn("serve", "--enable-webhook=true", *source, f"--config={config}")
    assert "disables the webhook" in router.stderr
    (directory / "demo.yaml").write_text(
        yaml.safe_dump_all(build_backend_manifests("demo", engine))
    )

    async def is_served():
        return (await router.send_chat()).status == 200

    await wait_until(is_served)


@pytest.mark.parametrize(
    ("queue_variable", "enabled"),
    [
        ("ENABLE_FAIRNESS_SCHEDULING", True),
        ("ENABLE_SESSION_BOOST", True),
        ("ENABLE_FAIRNESS_SCHEDULING", False),
    ],
)
async def test_inert_variable_logs_warning_if_queue_is_enabled(
    routers, caplog, queue_variable, enabled
):
    await routers.start(environment={queue_variable: str(enabled), "FAIRNESS_MAX_QPS": "5"})
    assert ("no effect on the admission queue: FAIRNESS_MAX_QPS" in caplog.text) == enabled


async def test_main_port_does_not_serve_metrics_by_default(routers):
    assert (await (await routers.start()).get("/metrics")).status == 404


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--enable-gateway-api-inference-extension=true", "needs --enable-gateway-api"),
        ("--enable-webhook=true", "inferlane controller --enable-webhook"),
        ("--logtostderr=false", "--logtostderr=false is not supported"),
        ("--backend=127.0.0.1:1 --manifests=a", "--manifests and --backend cannot be used"),
        ("--config-source=file --namespace=a", "--namespace and --config-source=file cannot"),
        ("--config-sync-period=0", "must be above 0"),
        ("--backend=grpc://127.0.0.1:1", "must start with http://"),
    ],
)
def test_unsupported_or_conflicting_flag_is_rejected_by_name(tmp_path, arguments, message):
    no_cluster = {"KUBECONFIG": str(tmp_path / "none"), "KUBERNETES_SERVICE_HOST": None}
    result = CliRunner(env=no_cluster).invoke(main, ["serve", *arguments.split()])
    assert message in result.output.splitlines()[-1]
    assert result.exit_code != 0
