"""The simulator rejects requests that violate a prefill/decode protocol."""

import asyncio

import aiohttp
import pytest

from testkit.processes import reserve_ports
from testkit.wait import wait_until

PARAMS = "kv_transfer_params"
REMOTE_DECODE = {"do_remote_decode": True}


@pytest.fixture
async def post_completion():
    async with aiohttp.ClientSession() as session:

        async def post(engine, prompt="Hello", **fields):
            body = {"prompt": prompt, "max_tokens": 1, **fields}
            async with session.post(f"{engine.url}/v1/completions", json=body) as response:
                return response.status, await response.json()

        yield post


async def start_pair(engines, **options):
    options["bootstrap_port"] = reserve_ports(1)[0]
    return [await engines.start(role=role, **options) for role in ("prefill", "decode")]


async def test_nixl_transfer_succeeds_once_and_requires_same_prompt_and_parameters(
    engines, post_completion
):
    prefill, decode = await start_pair(engines, connector="nixl")
    _, body = await post_completion(prefill, kv_transfer_params=REMOTE_DECODE)
    params = body[PARAMS]
    statuses = [
        (await post_completion(decode, prompt, kv_transfer_params=sent_params))[0]
        for prompt, sent_params in [
            ("Other", params),
            ("Hello", params | {"tp_size": 2}),
            ("Hello", params),
            ("Hello", params),
        ]
    ]
    assert statuses == [500, 500, 200, 500]


@pytest.mark.parametrize(
    ("connector", "role", "fields", "cause"),
    [
        ("nixl", "prefill", {PARAMS: REMOTE_DECODE, "max_tokens": 2}, "one token"),
        ("nixl", "prefill", {PARAMS: REMOTE_DECODE, "stream": True}, "unstreamed"),
        ("nixl", "decode", {PARAMS: REMOTE_DECODE}, "not for a decode pod"),
        ("nixl", "decode", {PARAMS: {"do_remote_prefill": True}}, "remote_host"),
        ("mooncake", "prefill", {PARAMS: REMOTE_DECODE}, "transfer_id"),
        ("mooncake", "decode", {PARAMS: {"do_remote_prefill": True, "transfer_id": "a"}}, "engine"),
    ],
)
async def test_vllm_rejects_invalid_transfer_parameters(
    engines, post_completion, connector, role, fields, cause
):
    engine = await engines.start(role=role, connector=connector, bootstrap_port=0)
    status, body = await post_completion(engine, **fields)
    assert status == 400
    assert cause in body["error"]["message"]


async def test_mooncake_returns_no_parameters_and_rejects_wrong_engine_id(engines, post_completion):
    prefill, decode = await start_pair(engines, connector="mooncake")
    _, body = await post_completion(
        prefill, kv_transfer_params=REMOTE_DECODE | {"transfer_id": "a"}
    )
    assert body[PARAMS] is None
    params = {
        "do_remote_prefill": True,
        "transfer_id": "a",
        "remote_engine_id": "another",
        "remote_bootstrap_addr": f"http://127.0.0.1:{prefill.options.bootstrap_port}",
    }
    assert (await post_completion(decode, kv_transfer_params=params))[0] == 500


async def test_sglang_requires_bootstrap_room_and_prefill_waits_for_decode(
    engines, post_completion
):
    prefill, decode = await start_pair(engines, flavor="sglang")
    assert (await post_completion(prefill))[0] == (await post_completion(decode))[0] == 400
    assert (await post_completion(decode, bootstrap_room=1, bootstrap_host="::1"))[0] == 400

    prefill_task = asyncio.create_task(post_completion(prefill, bootstrap_room=1))
    await wait_until(lambda: prefill.inference.ranks[0].batch.totals.output_tokens)
    assert prefill.open_request_count == 1
    assert (await post_completion(decode, bootstrap_room=1, bootstrap_host=prefill.host))[0] == 200
    assert (await prefill_task)[0] == 200
