"""How the adapter client handles an engine's responses."""

import ssl

import pytest
import trustme

from controller.adapters.engine import AdapterEngineClient, AdapterEngineOptions, EngineCallError
from datastore.engine_access import EngineKey
from datastore.meta import Key
from datastore.server import Endpoint
from testkit.engine import ErrorStatus, Hang, Reset


def create_client(pod, sglang=False, https=False, **options):
    endpoint = Endpoint(Key("default", "pod"), "", pod.host, pod.port, https)
    return AdapterEngineClient(
        endpoint, sglang, AdapterEngineOptions(**{"poll_timeout": 60} | options), lambda key: None
    )


@pytest.mark.parametrize(
    ("flavor", "sglang", "fault", "cause"),
    [
        ("vllm", False, None, "404: Loading lora sql failed: No adapter found for <path>"),
        ("sglang", True, None, "400: No adapter is at /no/such"),
        ("sglang", False, None, "inferenceEngine.*VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
        (
            "vllm",
            False,
            ErrorStatus(500, "rank\n64 with s3cret"),
            r"500: rank 64 with \[redacted\]$",
        ),
        ("vllm", False, ErrorStatus(500, "x" * 9999), ": x{400}$"),
        ("vllm", False, ErrorStatus(307, headers={"Location": "/v1/models"}), "with 307"),
        ("vllm", False, Reset(), "sent no valid response"),
    ],
)
async def test_failed_load_reports_engine_error(engines, flavor, sglang, fault, cause):
    pod = await engines.start(flavor=flavor, api_key="s3cret")
    if fault:
        pod.inject_fault(fault)
    with pytest.raises(EngineCallError, match=cause):
        await create_client(pod, sglang, key=EngineKey("s3cret", ["default"])).load(
            "sql", "/no/such"
        )


async def test_incomplete_sglang_unload_is_finished_before_load(engines):
    pod = await engines.start(flavor="sglang", adapters=("sql",))
    pod.inject_fault(ErrorStatus(400, "LoRA adapter 'sql' has an incomplete unload."), times=1)
    await create_client(pod, sglang=True).load("sql", "org/new")
    assert pod.adapters.paths == {"sql": "org/new"}


async def test_model_list_is_dropped_after_two_failed_polls(engines):
    pod = await engines.start()
    engine = create_client(pod)
    await engine.poll()
    pod.inject_fault(ErrorStatus(401), polls=True)
    await engine.poll()
    assert (list(engine.models), engine.problem) == (["demo"], "")
    await engine.poll()
    assert engine.models is None
    assert "ENGINE_API_KEY" in engine.problem


async def test_hanging_poll_times_out(engines):
    pod = await engines.start()
    pod.inject_fault(Hang(), polls=True)
    engine = create_client(pod, poll_timeout=0.01)
    await engine.poll()
    assert engine.problem == "did not respond to /v1/models within 0.01s"


async def test_https_engine_is_verified_with_given_ca(engines):
    authority, server_context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(server_context)
    pod, context = await engines.start(tls=server_context), ssl.create_default_context()
    unconfigured = create_client(pod, https=True)
    await unconfigured.poll()
    assert "--engine-ca-file" in unconfigured.problem
    engine = create_client(pod, https=True, tls=lambda host: context)
    await engine.poll()
    assert "certificate verify failed" in engine.problem
    authority.configure_trust(context)
    await engine.poll()
    assert list(engine.models) == ["demo"]


async def test_engine_key_is_not_sent_to_an_unlisted_namespace(engines):
    pod = await engines.start(api_key="s3cret")
    engine = create_client(pod, key=EngineKey("s3cret", ["platform"]))
    await engine.poll()
    assert "Authorization" not in pod.polls[0].headers
    assert "add default to --engine-key-namespaces" in engine.problem
