"""The prefill request, the decode request and the client's response when nothing fails."""

import asyncio
import json
import socket

import pytest

from router.net.client.response import UpstreamError
from router.proxy.prefill_decode.connectors import parse_transfer_params
from testkit import manifests
from testkit.disaggregated import FLOWS, PD_GROUP
from testkit.engine import Hang
from testkit.router import build_chat_body, build_ready_pod
from testkit.wait import wait_until

TRANSFER_FLOWS = [flow for flow, (_, protocol) in FLOWS.items() if protocol]


@pytest.mark.parametrize("flow", FLOWS)
async def test_client_gets_decode_response_and_usage_is_counted_once(deploy, flow):
    pair = await deploy(flow, model="upstream", spec={"model": "upstream"})
    router = pair.router

    unary = await router.send_chat(max_tokens=7)
    streamed = await router.send_chat(max_tokens=5, stream=True)

    assert unary.json["system_fingerprint"] == pair.decode.options.name
    assert unary.json["usage"]["completion_tokens"] == 7
    *chunks, done = streamed.events
    assert (len(chunks), done) == (1 + 5, "[DONE]")
    assert pair.decode.inference.transfers_received == (2 if flow in TRANSFER_FLOWS else 0)
    for prefill, decode in zip(pair.prefill.requests, pair.decode.requests, strict=True):
        assert (prefill.status, prefill.json["max_tokens"]) == (200, 1)
        assert prefill.headers["X-Request-Id"] == decode.headers["X-Request-Id"]

    log = await router.read_access_log(2)
    assert [line["output_tokens"] for line in log] == [7, 5]
    assert all(line["selected_pod"].endswith(pair.decode.options.name) for line in log)
    assert await router.get_metric("kthena_router_tokens_total", token_type="output") == 12
    for phase in ("prefill", "decode"):
        labels = {"model": "demo", "path": "/v1/chat/completions", "status_code": "200"}
        name = f"kthena_router_request_{phase}_duration_seconds_count"
        assert await router.get_metric(name, **labels) == 2
    await router.wait_until_idle()


async def test_prefill_is_limited_to_one_token_and_decode_body_is_unchanged(deploy):
    pair = await deploy("http")
    body = build_chat_body(
        stream=True,
        stream_options={"include_usage": True},
        max_completion_tokens=9,
        min_tokens=4,
        seed=2**70,
    )
    assert (await pair.router.post("/v1/chat/completions", body)).status == 200
    expected_prefill = build_chat_body(max_completion_tokens=1, seed=2**70, max_tokens=1)
    assert pair.prefill.requests[0].json == expected_prefill
    assert pair.decode.requests[0].body == json.dumps(body).encode()


@pytest.mark.parametrize("flow", ["nixl", "mooncake", "sglang"])
async def test_every_generation_api_is_disaggregated(deploy, flow):
    pair = await deploy(flow)
    for path, fields in {
        "/v1/completions": {"prompt": "Hello"},
        "/v1/messages": build_chat_body(max_tokens=16),
        "/v1/responses": {"input": "Hello", "max_output_tokens": 16},
    }.items():
        response = await pair.router.post(path, {"model": "demo", "stream": True, **fields})
        assert response.status == 200
    assert pair.decode.inference.transfers_received == 3
    assert pair.prefill.inference.ranks[0].batch.totals.output_tokens == 3
    assert [line["output_tokens"] for line in await pair.router.read_access_log(3)] == [16, 16, 16]


async def test_request_that_cannot_be_disaggregated_goes_only_to_decode_pod(deploy):
    pair = await deploy("nixl", groups=["pdd", "pd"])
    router = pair.router
    assert (await router.post("/v1/embeddings", {"model": "demo", "input": "a"})).status == 200
    for _ in range(4):
        first = await router.post("/v1/responses", {"model": "demo", "input": "Hello"})
        follow_up = {"model": "demo", "input": "More", "previous_response_id": first.json["id"]}
        assert (await router.post("/v1/responses", follow_up)).status == 200
        assert (await router.get(f"/v1/responses/{first.json['id']}")).json == first.json
    prefills = [request.json for engine in pair.prefills for request in engine.requests]
    assert [(body["input"], body["store"]) for body in prefills] == [("Hello", False)] * 4


async def test_pods_pair_only_within_a_complete_group(deploy):
    pair = await deploy("nixl", groups=["pd", "pd", "p", "d"])
    for engine in pair.decodes:
        engine.inject_fault(Hang())
    tasks = [asyncio.create_task(pair.router.send_chat(content=f"{n}" * 2000)) for n in range(20)]
    await wait_until(lambda: sum(engine.open_request_count for engine in pair.decodes) == 20)
    for engine in pair.decodes:
        engine.clear_faults()
    assert {response.status for response in await asyncio.gather(*tasks)} == {200}

    def get_transfer_hosts(decode):
        return {request.json["kv_transfer_params"]["remote_host"] for request in decode.requests}

    first, second, unpaired = pair.prefills
    assert [get_transfer_hosts(decode) for decode in pair.decodes] == [
        {first.host},
        {second.host},
        set(),
    ]
    assert not unpaired.requests


async def test_no_complete_group_returns_503(deploy):
    response = await (await deploy("nixl", groups=["p", "d"])).router.send_chat()
    assert response.status == 503
    assert "ready prefill pod and a ready decode pod" in response.error["message"]


async def test_mooncake_transfer_names_rank_that_has_kv_cache(deploy):
    pair = await deploy("mooncake", data_parallel=3)
    for _ in range(8):
        assert (await pair.router.send_chat()).status == 200
    assert (await pair.router.send_chat(headers={"X-data-parallel-rank": "7"})).status == 200
    assert pair.prefill.requests[-1].headers.getall("X-data-parallel-rank") in (["0"], ["1"], ["2"])
    transfers = {r.json["kv_transfer_params"]["transfer_id"] for r in pair.decode.requests}
    assert len(transfers) == pair.decode.inference.transfers_received == 9


async def test_mooncake_error_names_missing_params_and_bootstrap_port(deploy):
    pair = await deploy("mooncake", bootstrap_port=0)
    response = await pair.router.send_chat()
    assert response.status == 502
    assert "no kv_transfer_params" in response.error["message"]
    assert "port 8998: connection failed" in response.error["message"]
    assert not pair.decode.requests


async def test_nixl_without_params_succeeds_and_warns_once(deploy, caplog):
    pair = await deploy("nixl", role=None)
    assert [(await pair.router.send_chat()).status for _ in range(2)] == [200, 200]
    assert pair.decode.requests[0].json["kv_transfer_params"] is None
    assert caplog.text.count("--kv-transfer-config") == 1


@pytest.mark.parametrize("response", [b"", b"<html>", b"[]", b'{"a": ' + b"[" * 100_000])
def test_non_object_prefill_response_fails_attempt(response):
    with pytest.raises(UpstreamError, match="JSON object"):
        parse_transfer_params(response)


@pytest.mark.parametrize("flow", TRANSFER_FLOWS)
async def test_client_cannot_redirect_transfer(deploy, flow):
    pair = await deploy(flow)
    client_params = {"remote_host": "127.0.0.1", "remote_port": 1, "do_remote_prefill": True}
    response = await pair.router.send_chat(
        kv_transfer_params=client_params,
        bootstrap_host="127.0.0.1",
        bootstrap_port=1,
        bootstrap_room=7,
    )
    assert response.status == 200
    assert pair.decode.inference.transfers_received == 1


async def test_sglang_with_kv_connector_uses_that_connector(deploy):
    pair = await deploy("default", spec={"inferenceEngine": "SGLang", "kvConnector": {}})
    assert (await pair.router.send_chat()).status == 200
    assert "bootstrap_room" not in pair.decode.requests[0].json


async def test_sglang_gets_ipv6_host_in_brackets(engines, routers):
    try:
        with socket.create_server(("::1", 0), family=socket.AF_INET6) as probe:
            bootstrap_port = probe.getsockname()[1]
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    options = {"flavor": "sglang", "bootstrap_port": bootstrap_port}
    prefill = await engines.start("::1", role="prefill", **options)
    decode = await engines.start("127.0.0.2", prefill.port, role="decode", **options)
    selector = {"matchLabels": {"group": "a"}, "pdGroup": PD_GROUP}
    router = await routers.start(
        build_ready_pod("prefill", {"group": "a", "role": "prefill"}, prefill.host),
        build_ready_pod("decode", {"group": "a", "role": "decode"}, decode.host),
        manifests.build_model_server(
            "demo", port=prefill.port, inferenceEngine="SGLang", workloadSelector=selector
        ),
        manifests.build_model_route("demo"),
    )
    assert (await router.send_chat()).status == 200
    assert decode.requests[0].json["bootstrap_host"] == "[::1]"


@pytest.mark.parametrize("flow", ["http", "lmcache", "nixl", "sglang"])
async def test_thinking_budget_does_not_fail_prefill(deploy, flow):
    pair = await deploy(flow)
    thinking = {"type": "enabled", "budget_tokens": 1024}
    response = await pair.router.post(
        "/v1/messages", build_chat_body(max_tokens=1025, thinking=thinking)
    )
    assert response.status == 200
    assert pair.decode.requests[0].json["thinking"] == thinking
    # Only on SGLang does it change the prompt.
    assert ("thinking" in pair.prefill.requests[0].json) == (flow == "sglang")
