import asyncio
import signal
import ssl
import sys

import aiohttp
import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families

from router.simulator.options import Hardware
from testkit.engine import ErrorStatus, Hang, Reset
from testkit.wait import wait_until

STREAM_KEY = {"model": "demo", "prompt": "hello", "stream": True}
STALLED_PREFILL = Hardware(prefill_tokens_per_second=1e-6, cache_tokens=1600)
VLLM_QUEUES = ("vllm:num_requests_running", "vllm:num_requests_waiting")


async def scrape_metrics(http, engine):
    page = await (await http.get(f"{engine.url}/metrics")).text()
    samples = {}
    for family in text_string_to_metric_families(page):
        for sample in family.samples:
            samples.setdefault(sample.name, []).append(sample.value)
    return samples


@pytest.mark.parametrize(
    ("flavor", "running", "waiting", "usage"),
    [
        ("vllm", *VLLM_QUEUES, "vllm:kv_cache_usage_perc"),
        ("vllm-v0", *VLLM_QUEUES, "vllm:gpu_cache_usage_perc"),
        ("sglang", "sglang:num_running_reqs", "sglang:num_queue_reqs", "sglang:token_usage"),
    ],
)
async def test_per_rank_gauges_reset_when_clients_disconnect(
    engines, http, flavor, running, waiting, usage
):
    engine = await engines.start(flavor=flavor, hardware=STALLED_PREFILL, data_parallel=2)
    # These calls return only because the headers are sent before the prefill.
    streams = [await http.post(f"{engine.url}/v1/completions", json=STREAM_KEY) for _ in range(3)]
    busy = await scrape_metrics(http, engine)
    assert (busy[running], busy[waiting], busy[usage]) == ([1, 1], [1, 0], [0.02, 0.02])

    for stream in streams:
        stream.close()
    await wait_until(lambda: engine.open_request_count == 0)
    idle = await scrape_metrics(http, engine)
    assert idle[running] == idle[waiting] == idle[usage] == [0, 0]
    assert all(request.cancelled for request in engine.requests)


async def test_response_created_event_precedes_prefill(engines, http):
    engine = await engines.start(hardware=STALLED_PREFILL)
    async with http.post(
        f"{engine.url}/v1/responses", json={"input": "x", "stream": True}
    ) as response:
        assert await response.content.readline() == b"event: response.created\n"


async def test_latencies_are_reported_in_real_seconds(engines, http):
    engine = await engines.start(step=1.0, speed=500)
    await http.post(f"{engine.url}/v1/completions", json={"prompt": "x", "max_tokens": 6})
    samples = await scrape_metrics(http, engine)
    assert samples["vllm:inter_token_latency_seconds_count"] == [5]
    assert samples["vllm:inter_token_latency_seconds_sum"] == pytest.approx([0.01])


SQL_ADAPTER = {"lora_name": "sql", "lora_path": "org/sql"}


async def test_adapter_is_served_only_while_loaded(engines, http):
    engine = await engines.start()

    async def get_models_and_status():
        models = await (await http.get(f"{engine.url}/v1/models")).json()
        response = await http.post(
            f"{engine.url}/v1/completions", json={**STREAM_KEY, "model": "sql"}
        )
        return [(model["id"], model["parent"]) for model in models["data"]], response.status

    await http.post(f"{engine.url}/v1/load_lora_adapter", json={"lora_name": "sql"})
    await http.post(f"{engine.url}/v1/load_lora_adapter", json=SQL_ADAPTER | {"lora_name": "demo"})
    assert await get_models_and_status() == ([("demo", None)], 404)
    await http.post(f"{engine.url}/v1/load_lora_adapter", json=SQL_ADAPTER)
    assert await get_models_and_status() == ([("demo", None), ("sql", "demo")], 200)
    await http.post(f"{engine.url}/v1/unload_lora_adapter", json={"lora_name": "sql"})
    assert await get_models_and_status() == ([("demo", None)], 404)


async def test_sglang_unload_waits_for_running_requests_and_new_request_reloads(engines, http):
    engine = await engines.start(flavor="sglang", step=60)
    assert (await http.post(f"{engine.url}/v1/load_lora_adapter", json=SQL_ADAPTER)).status == 404
    loads = [await http.post(f"{engine.url}/load_lora_adapter", json=SQL_ADAPTER) for _ in range(2)]
    assert [(load.status, (await load.json())["success"]) for load in loads] == [
        (200, True),
        (400, False),
    ]
    body = {**STREAM_KEY, "model": "demo:sql"}
    async with http.post(f"{engine.url}/v1/completions", json=body):
        await wait_until(lambda: engine.inference.ranks[0].requests)
        unload = asyncio.ensure_future(
            http.post(f"{engine.url}/unload_lora_adapter", json=SQL_ADAPTER)
        )
        await wait_until(lambda: not engine.adapters)
        assert engine.open_request_count == 2
    assert (await unload).status == 200
    async with http.post(f"{engine.url}/v1/completions", json=body):
        assert engine.adapters == {"sql"}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "not valid JSON"),
        (b"[]", "JSON object"),
        (b"{}", "`prompt` is required"),
        (b'{"prompt": "x", "max_tokens": "1"}', "`max_tokens` must be of type int"),
        (b'{"prompt": "x", "max_tokens": 0}', "at least 1"),
        (b'{"prompt": "x", "max_tokens": 1, "min_tokens": 2}', "min_tokens"),
        (b'{"prompt": "x", "max_tokens": 100}', "maximum context length"),
        (b'{"prompt": "x", "stream_options": {"include_usage": true}}', "Stream options"),
    ],
)
async def test_invalid_request_gets_400_in_engine_error_format(engines, http, body, cause):
    for flavor in ("vllm", "sglang"):
        engine = await engines.start(flavor=flavor, max_model_len=100)
        response = await http.post(f"{engine.url}/v1/completions", data=body)
        error = await response.json()
        assert response.status == 400
        assert cause in (error["error"] if flavor == "vllm" else error)["message"]


async def test_rerank_sorts_documents_by_score(engines, http):
    engine = await engines.start()
    body = {"query": "red fox", "documents": ["a dog", "a red fox", "a fox"], "top_n": 2}
    ranking = await (await http.post(f"{engine.url}/v1/rerank", json=body)).json()
    assert [result["index"] for result in ranking["results"]] == [1, 2]


async def test_idle_connection_is_closed(engines):
    engine = await engines.start(keep_alive_seconds=0.05)
    reader, writer = await asyncio.open_connection(engine.host, engine.port)
    writer.write(b"GET /health HTTP/1.1\r\nHost: engine\r\n\r\n")
    assert (await reader.read()).startswith(b"HTTP/1.1 200")
    writer.close()


async def test_engine_serves_tls(engines, http):
    authority = trustme.CA()
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("127.0.0.3").configure_cert(server)
    authority.configure_trust(client)
    engine = await engines.start("127.0.0.3", tls=server)
    assert (await http.get(f"{engine.url}/health", ssl=client)).status == 200


async def test_injected_faults_apply_in_order_for_given_count(engines, http):
    engine = await engines.start()
    url = f"{engine.url}/v1/completions"
    for fault in (ErrorStatus(503), Reset(), Reset(after_events=2), Hang(after_events=1)):
        engine.inject_fault(fault, times=1)
    assert (await http.post(url, json=STREAM_KEY)).status == 503
    with pytest.raises(aiohttp.ClientConnectionError):
        await http.post(url, json=STREAM_KEY)
    with pytest.raises(aiohttp.ClientError):
        await (await http.post(url, json=STREAM_KEY)).read()
    hanging = await http.post(url, json=STREAM_KEY)
    await hanging.content.readuntil(b"\n\n")
    assert [request.events_sent for request in engine.requests] == [0, 0, 2, 1]
    engine.release_hung_requests()
    assert (await hanging.content.read()).endswith(b"data: [DONE]\n\n")


async def test_killed_engine_aborts_streams_and_restarts_on_same_port(engines, http):
    engine = await engines.start(step=60)
    url = f"{engine.url}/v1/completions"
    stream = await http.post(url, json=STREAM_KEY)
    await engine.kill()
    with pytest.raises(aiohttp.ClientError):
        await stream.read()
    await engine.start()
    assert (await http.post(url, json=STREAM_KEY)).status == 200


async def test_simulate_command_serves_until_sigterm_and_reports_port_in_use(http):
    async def spawn_simulator(*flags):
        command = (sys.executable, "-m", "router", "simulate", "--model", "m", *flags)
        pipe = asyncio.subprocess.PIPE
        return await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)

    process = await spawn_simulator("--port", "0", "--speed", "inf")
    try:
        url = (await process.stdout.readline()).decode().split()[-1]
        response = await http.post(f"{url}/v1/completions", json={"model": "m", "prompt": "x"})
        assert response.status == 200
        _, error = await (await spawn_simulator("--port", url.rpartition(":")[2])).communicate()
        assert error.decode().startswith("Error: cannot listen on 127.0.0.1")
    finally:
        process.send_signal(signal.SIGTERM)
        await process.communicate()
    assert process.returncode == 0
