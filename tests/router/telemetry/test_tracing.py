import sys
from time import monotonic

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from router.telemetry.otlp import create_tracing
from testkit.engine import ErrorStatus
from testkit.router import Routers, build_backend_manifests

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
SAMPLED, UNSAMPLED = ({"traceparent": f"00-{TRACE}-{CALLER}-{flag}"} for flag in ("01", "00"))


@pytest.fixture
async def collector():
    async def receive(request):
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            server.spans += (span for scope in resource.scope_spans for span in scope.spans)
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", receive)
    async with TestServer(app) as server:
        server.spans = []
        yield server


def get_attributes(span):
    return {a.key: a.value.string_value or a.value.int_value for a in span.attributes}


async def test_traceparent_is_forwarded_unchanged_without_collector(engines, routers):
    engine = await engines.start()
    await (await routers.start(*build_backend_manifests("demo", engine))).send_chat(headers=SAMPLED)
    assert engine.requests[0].headers.getall("traceparent") == [SAMPLED["traceparent"]]


async def test_spans_join_callers_trace_and_are_flushed_at_shutdown(engines, collector, tmp_path):
    engine = await engines.start()
    environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": str(collector.make_url("/"))}
    async with Routers(tmp_path) as routers:
        router = await routers.start(
            *build_backend_manifests("demo", engine), environment=environment
        )
        await router.send_chat(
            content="a private prompt", headers=SAMPLED, stream=True, max_tokens=5
        )
        await router.send_chat(headers=UNSAMPLED)
        engine.inject_fault(ErrorStatus(500))
        await router.send_chat(headers={"traceparent": "garbage"})

    served, failed = collector.spans
    assert served.name == "POST /v1/chat/completions"
    assert (served.trace_id.hex(), served.parent_span_id.hex()) == (TRACE, CALLER)
    sent = engine.requests[0].headers.getall("traceparent")
    assert sent == [f"00-{TRACE}-{served.span_id.hex()}-01"]
    assert engine.requests[1].headers["traceparent"].endswith("-00")
    assert get_attributes(served)["inferlane.pod"] == "default/demo-0"
    assert get_attributes(served)["gen_ai.usage.output_tokens"] == 5
    event_times = [event.time_unix_nano for event in served.events]
    assert served.start_time_unix_nano <= event_times[-1] <= served.end_time_unix_nano
    assert b"private" not in served.SerializeToString()
    assert (served.status.code, failed.status.code) == (0, 2)
    assert (failed.parent_span_id, get_attributes(failed)["inferlane.attempts"]) == (b"", 3)
    attempts = [get_attributes(event) for event in failed.events if event.name == "attempt"]
    assert [attempt["inferlane.result"] for attempt in attempts] == ["HTTP 500"] * 3


def test_invalid_tracing_config_fails_startup(monkeypatch):
    endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}
    with pytest.raises(ValueError, match="expected a URL"):
        create_tracing({"OTEL_EXPORTER_OTLP_ENDPOINT": "127.0.0.1:1"}, monotonic)
    with pytest.raises(ValueError, match="only http/protobuf"):
        create_tracing(endpoint | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, monotonic)
    monkeypatch.setitem(sys.modules, "router.telemetry.tracing", None)
    with pytest.raises(ValueError, match="'tracing' extra is not installed"):
        create_tracing(endpoint, monotonic)
    assert create_tracing(endpoint | {"OTEL_SDK_DISABLED": "true"}, monotonic) is None
