"""A credential is sent only where its owner configured, and TLS is verified by default."""

import ssl

import pytest
import trustme
import yaml

from testkit.issuer import Issuer
from testkit.manifests import build_model_route, build_static_server, with_namespace
from testkit.router import build_backend_manifests
from testkit.tenants import build_auth_config, get_auth_headers
from testkit.wait import wait_until

ENGINE_KEY = {"ENGINE_API_KEY": "engine-key", "METRICS_SCRAPE_INTERVAL": "20ms"}


def get_credentials(engine):
    return {record.headers.get("Authorization") for record in (*engine.polls, *engine.requests)}


@pytest.mark.parametrize(
    ("flags", "expected_namespaces"),
    [
        ((), {"default", "a"}),
        (("--engine-key-namespaces=a, b",), {"a", "b"}),
        (("--engine-key-namespaces=*",), {"default", "a", "b"}),
    ],
)
async def test_engine_key_is_sent_only_to_allowed_namespaces(
    routers, engines, tmp_path, flags, expected_namespaces
):
    pods = {name: await engines.start(model=name) for name in ("default", "a", "b")}
    documents = [
        document
        for name, pod in pods.items()
        for document in with_namespace(
            name, build_static_server(name, pod=pod), build_model_route(name)
        )
    ]
    manifests, config = tmp_path / "manifests.yaml", tmp_path / "config.yaml"
    manifests.write_text(yaml.safe_dump_all(documents))
    config.write_text(yaml.safe_dump(build_auth_config(tmp_path, tenant={})))
    router = await routers.spawn(
        *("serve", f"--manifests={manifests}", f"--config={config}", *flags),
        environment=ENGINE_KEY | {"POD_NAMESPACE": "a"},
    )
    for name, pod in pods.items():
        assert (await router.send_chat(name, headers=get_auth_headers("tenant"))).status == 200
        assert pod.polls
        expected = "Bearer engine-key" if name in expected_namespaces else None
        assert get_credentials(pod) == {expected}


async def test_withheld_engine_key_names_the_flag_in_log_and_status(routers, engines, caplog):
    engine = await engines.start(api_key="engine-key")
    documents = with_namespace("team", *build_backend_manifests("demo", engine))
    router = await routers.start(*documents, environment=ENGINE_KEY)
    remedy = "add team to --engine-key-namespaces"
    await wait_until(lambda: remedy in caplog.text)
    assert remedy in (await router.run_command("status")).output


async def test_backend_flag_sends_the_engine_key_in_any_namespace(routers, engines):
    engine = await engines.start(api_key="engine-key")
    environment = ENGINE_KEY | {"POD_NAMESPACE": "elsewhere"}
    await routers.spawn("serve", f"--backend={engine.url}", environment=environment)
    assert get_credentials(engine) == {"Bearer engine-key"}


async def start_https_engine(engines):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    engine = await engines.start(tls=context)
    return engine, build_backend_manifests(
        "demo", engine, workloadPort={"port": engine.port, "protocol": "https"}
    )


async def test_unverified_https_pod_gets_no_request_and_status_names_the_flags(
    routers, engines, caplog
):
    engine, documents = await start_https_engine(engines)
    router = await routers.start(*documents, environment=ENGINE_KEY)
    assert (await router.send_chat()).status == 502
    await wait_until(lambda: "--engine-ca-file" in caplog.text)
    status = (await router.run_command("status")).output
    assert "--engine-ca-file" in status
    assert "--engine-insecure-skip-verify" in status
    assert not get_credentials(engine)


async def test_tls_verification_can_be_disabled(routers, engines):
    _, documents = await start_https_engine(engines)
    router = await routers.start(*documents, engine_insecure_skip_verify=True)
    assert (await router.send_chat()).status == 200


async def test_config_without_audiences_loads_but_accepts_no_jwt(
    routers, engines, tmp_path, caplog
):
    engine = await engines.start()
    async with Issuer() as issuer:
        config = build_auth_config(tmp_path, tenant={})
        config["auth"] |= {"issuer": issuer.config["issuer"], "jwksUri": issuer.uri}
        router = await routers.start(*build_backend_manifests("demo", engine), config=config)
        response = await router.send_chat(
            headers={"Authorization": f"Bearer {issuer.create_token()}"}
        )
        assert response.status == 401
        assert "auth.audiences" in response.error["message"]
        assert (await router.send_chat(headers=get_auth_headers("tenant"))).status == 200
        assert "auth.audiences" in caplog.text
        assert "auth.allowAnyAudience" in (await router.run_command("status")).output
