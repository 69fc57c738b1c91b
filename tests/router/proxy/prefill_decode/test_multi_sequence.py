"""A request with several sequences cannot share one KV transfer."""

import pytest

from testkit.manifests import build_model_route
from testkit.router import build_backend_manifests

COMPLETIONS = "/v1/completions"
MULTI_SEQUENCE_BODIES = [
    {"prompt": ["a", "b"]},
    {"prompt": [[1], [2]]},
    {"prompt": ["\ud83d", "b"]},
    {"prompt": "a", "n": 2},
    {"prompt": "a", "n": "2"},
    {"prompt": "a", "best_of": 2},
    {"prompt": "a", "use_beam_search": True},
    {"prompt": "a", "prompt_embeds": "AAAA"},
]
SINGLE_SEQUENCE_BODIES = [
    {"prompt": ["a"]},
    {"prompt": [1, 2]},
    {"prompt": [[1, 2]]},
    {"prompt": "a", "n": 1},
]


async def get_statuses(pair, bodies, **fields):
    bodies = [{"model": "demo", **body, **fields} for body in bodies]
    return {(await pair.router.post(COMPLETIONS, body)).status for body in bodies}


@pytest.mark.parametrize("flow", ["nixl", "mooncake"])
async def test_multi_sequence_request_goes_only_to_decode_pod_and_ignores_client_transfer_params(
    deploy, flow
):
    pair = await deploy(flow)
    client_params = {"remote_host": "127.0.0.1", "remote_port": 1, "do_remote_prefill": True}
    assert await get_statuses(pair, MULTI_SEQUENCE_BODIES, kv_transfer_params=client_params) == {
        200
    }
    assert not pair.prefill.requests
    assert await get_statuses(pair, SINGLE_SEQUENCE_BODIES) == {200}
    assert pair.decode.inference.transfers_received == len(SINGLE_SEQUENCE_BODIES)
    await pair.router.wait_until_idle()


async def test_multi_sequence_request_is_disaggregated_with_shared_kv_store(deploy):
    pair = await deploy("lmcache")
    assert await get_statuses(pair, MULTI_SEQUENCE_BODIES) == {200}
    assert len(pair.prefill.requests) == len(MULTI_SEQUENCE_BODIES)


async def test_sglang_accepts_prompt_list_but_rejects_multiple_samples(deploy):
    pair = await deploy("sglang")
    rejected = await pair.router.send_chat(n=2)
    assert (rejected.status, rejected.error["param"]) == (400, "n")
    assert not pair.prefill.requests + pair.decode.requests
    explained = await pair.router.run_command("explain", "demo", "--body=-", input='{"n": 2}')
    assert explained.output.startswith(f"400: {rejected.error['message']}")
    assert await get_statuses(pair, MULTI_SEQUENCE_BODIES[:2]) == {200}
    await pair.router.wait_until_idle()


async def test_multiple_samples_go_to_target_that_supports_them(deploy, engines):
    pair, plain = await deploy("sglang"), await engines.start()
    await pair.router.apply(
        *build_backend_manifests("plain", plain), build_model_route("demo", "demo", "plain")
    )
    assert await get_statuses(pair, [{"prompt": "a", "n": 2}] * 20) == {200}
