"""The webhook, called by a real API server over TLS."""

import asyncio
import ssl
from base64 import b64decode, b64encode
from datetime import UTC, datetime, timedelta

import pytest
import trustme
from aiohttp import web
from prometheus_client import CollectorRegistry

from controller.kube.client import KubeClient
from controller.kube.errors import ApiError
from controller.webhook.review import create_admission_app
from controller.webhook.rotation import CertificateRotation
from datastore.kinds import KINDS
from datastore.meta import Key
from testkit.manifests import build_model_route, build_model_server
from testkit.processes import reserve_ports
from testkit.servings import build_model_serving, build_role
from testkit.wait import wait_until

CONFIGURATION = "ValidatingWebhookConfiguration"
BAD_IMAGE = build_model_serving(build_role(image="two words"))


@pytest.fixture
async def register_webhooks(cluster):
    """Register a webhook on each of `ports` for this test's namespace."""

    def build_webhook(port, client):
        rule = {"operations": ["CREATE", "UPDATE"], "apiVersions": ["*"]}
        return {
            "name": f"port-{port}.inferlane.test",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "namespaceSelector": {
                "matchLabels": {"kubernetes.io/metadata.name": cluster.namespace}
            },
            "clientConfig": {"url": f"https://127.0.0.1:{port}/validate", **client},
            "rules": [
                rule | {"apiGroups": [kind.group], "resources": [kind.plural]} for kind in KINDS
            ],
        }

    async def apply(*ports, **client):
        head = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": CONFIGURATION}
        hooks = [build_webhook(port, client) for port in ports]
        await cluster.apply(head | {"metadata": {"name": cluster.namespace}, "webhooks": hooks})

    yield apply
    if await cluster.get(CONFIGURATION, cluster.namespace):
        await cluster.delete(CONFIGURATION, cluster.namespace)


async def dry_run_create(cluster, document):
    """Return the error message of a dry-run create, or "" if it is accepted."""
    path = (await cluster.get_resource(document["kind"])).build_path(cluster.namespace)
    try:
        await cluster.client.request("POST", f"{path}?dryRun=All", document)
    except ApiError as error:
        return error.message
    return ""


async def wait_until_enforced(cluster):
    async def is_rejected():
        return "denied the request" in await dry_run_create(cluster, BAD_IMAGE)

    await wait_until(is_rejected)


async def get_served_certificate(port):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    _, writer = await asyncio.open_connection("127.0.0.1", port, ssl=context)
    certificate = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
    writer.transport.abort()
    return ssl.DER_cert_to_PEM_cert(certificate).encode()


async def test_webhook_rejects_invalid_objects_with_field_paths(
    cluster, register_webhooks, spawn_controller
):
    stored_earlier = build_model_serving(build_role(image="two words"), name="earlier")
    await cluster.apply(stored_earlier)
    (port,) = reserve_ports(1)
    await register_webhooks(port)
    controller = await spawn_controller(
        "--enable-webhook", f"--webhook-port={port}", f"--webhook-configuration={cluster.namespace}"
    )
    await wait_until_enforced(cluster)

    route = build_model_route("chat")
    route["spec"]["rules"][0]["modelMatch"] = {"uri": {"regex": "("}}
    scoped = [{"name": "demo-pod-tweaks", "scope": {"roles": ["ghost"]}}]
    for document, field in (
        (BAD_IMAGE, "spec.template.roles[0].entryTemplate.spec.containers[0].image"),
        (build_model_serving(name="x" * 60), "metadata.name"),
        (build_model_serving(name="llama-3.1"), "metadata.name"),
        (build_model_serving(rolling={"maxUnavailable": "10%"}), "Configuration.maxUnavailable"),
        (
            build_model_serving(build_role(maxUnavailable="10%"), by_role=True),
            "roles[0].maxUnavailable",
        ),
        (build_model_serving(plugins=scoped), "spec.plugins[0].scope.roles[0]"),
        (
            build_model_serving(plugins=[{"name": "demo-pod-tweaks", "config": {"envs": []}}]),
            "config.envs",
        ),
        (build_model_server("chat", {"app": "not valid"}), "spec.workloadSelector.matchLabels.app"),
        (route, "spec.rules[0].modelMatch.uri.regex"),
    ):
        message = await dry_run_create(cluster, document)
        assert "denied the request" in message
        assert field in message
    for document in (build_model_serving(), build_model_route("chat"), build_model_server("chat")):
        assert await dry_run_create(cluster, document) == ""

    both = build_model_serving(build_role("a", image="a b"), build_role("b", image="c d"))
    assert (await dry_run_create(cluster, both)).count("must not contain spaces") == 2
    await cluster.patch("ModelServing", "earlier", {"metadata": {"labels": {"still": "editable"}}})
    with pytest.raises(ApiError, match="spaces"):
        await cluster.patch("ModelServing", "earlier", {"spec": {"replicas": 2}})

    assert (await controller.get("/readyz")).status == 200
    labels = {"kind": "ModelRoute", "result": "refused"}
    assert await controller.get_metric("inferlane_admission_reviews_total", **labels) == 1
    url = f"https://127.0.0.1:{port}/validate"
    async with controller.session.post(url, data=b"{}", ssl=False) as response:
        assert response.status == 400


async def test_replicas_share_and_renew_certificate_without_rejecting_objects(
    cluster, register_webhooks, background
):
    client = await background.enter_manager(KubeClient.connect(cluster.kubeconfig))
    ports, clock_offset = reserve_ports(2), [timedelta(days=-300)]
    await register_webhooks(*ports)
    for port in ports:
        rotation = CertificateRotation(
            client,
            Key(cluster.namespace, "certs"),
            cluster.namespace,
            interval=1,
            clock=lambda: datetime.now(UTC) + clock_offset[0],
        )
        runner = web.AppRunner(create_admission_app(CollectorRegistry()), shutdown_timeout=0.1)
        await runner.setup()
        background.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", port, ssl_context=rotation.ssl_context).start()
        background.start(rotation.run())

    async def get_stored_certificate():
        return b64decode((await cluster.get("Secret", "certs"))["data"]["tls.crt"])

    async def is_accepted():
        return await dry_run_create(cluster, build_model_serving()) == ""

    await wait_until_enforced(cluster)
    await wait_until(is_accepted)

    async def assert_replaced_without_rejection(old):
        while (
            old in (served := {await get_served_certificate(port) for port in ports})
            or len(served) > 1
        ):
            assert await dry_run_create(cluster, build_model_serving()) == ""
        assert served == {await get_stored_certificate()}
        assert await is_accepted()

    first = await get_stored_certificate()
    assert {await get_served_certificate(port) for port in ports} == {first}
    clock_offset[0] = timedelta(0)  # The certificate is now 300 days old.
    await assert_replaced_without_rejection(first)

    second = await get_stored_certificate()
    await cluster.delete("Secret", "certs")
    await assert_replaced_without_rejection(second)

    hooks = [{"name": f"port-{ports[0]}.inferlane.test", "clientConfig": {"caBundle": None}}]
    wiped = await cluster.patch(
        CONFIGURATION, cluster.namespace, {"webhooks": hooks}, style="strategic"
    )
    assert "caBundle" not in wiped["webhooks"][0]["clientConfig"]
    await cluster.wait_for(
        CONFIGURATION,
        cluster.namespace,
        lambda configuration: "caBundle" in configuration["webhooks"][0]["clientConfig"],
    )


async def test_provided_certificate_is_served_and_reloaded_and_none_is_issued(
    cluster, register_webhooks, spawn_controller, tmp_path
):
    authority, file = trustme.CA(), tmp_path / "tls.pem"

    def issue_certificate():
        issued = authority.issue_cert("127.0.0.1")
        issued.private_key_and_cert_chain_pem.write_to_path(file)
        return issued.cert_chain_pems[0].bytes()

    issue_certificate()
    (port,) = reserve_ports(1)
    await register_webhooks(port, caBundle=b64encode(authority.cert_pem.bytes()).decode())
    await spawn_controller(
        *("--enable-webhook", f"--webhook-port={port}"),
        *(f"--webhook-tls-cert-file={file}", f"--webhook-tls-private-key-file={file}"),
    )
    await wait_until_enforced(cluster)
    renewed = issue_certificate()

    async def is_reloaded():
        return await get_served_certificate(port) == renewed

    await wait_until(is_reloaded)
    assert await cluster.list("Secret") == []
