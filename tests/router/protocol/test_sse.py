"""The event scanner forwards complete events and reads usage, for any TCP segmentation."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.protocol.sse import EventScanner
from router.protocol.usage import Usage, UsageReader, UsageScanner
from testkit.wire import draw_packets

pytestmark = pytest.mark.compiled_only

seeded_settings = settings(derandomize=True, deadline=None, database=None, max_examples=120)
EDGE_CASE_TEXTS = ['"usage":{"prompt_tokens":9}', "\n\n", "[DONE]", "é🙂", "\\"]


def scan_packets(packets, hide_usage=False):
    reader = UsageReader()
    scanner = EventScanner(reader, hide_usage)
    return [scanner.feed(packet) for packet in packets], reader.usage, scanner


def encode_event(document, end=b"\n\n"):
    return b"data: " + json.dumps(document, ensure_ascii=False).encode() + end


@st.composite
def chat_streams(draw):
    """Generate the events of a chat stream, with usage second to last, and its token count."""
    end = draw(st.sampled_from([b"\n\n", b"\r\n\r\n"]))
    running_totals = draw(st.booleans())
    texts = draw(st.lists(st.text(max_size=5) | st.sampled_from(EDGE_CASE_TEXTS), max_size=5))
    events = []
    for count, text in enumerate(texts, 1):
        usage = {"prompt_tokens": 3, "completion_tokens": count} if running_totals else None
        events.append(
            encode_event({"choices": [{"delta": {"content": text}}], "usage": usage}, end)
        )
        filler_events = [b": keep-alive" + end, encode_event({"choices": [], "usage": None}, end)]
        events += draw(st.lists(st.sampled_from(filler_events), max_size=1))
    usage = {"prompt_tokens": 3, "completion_tokens": len(texts)}
    return [
        *events,
        encode_event({"choices": [], "usage": usage}, end),
        b"data: [DONE]" + end,
    ], len(texts)


@seeded_settings
@given(chat_streams(), st.booleans(), st.data())
def test_any_split_yields_same_complete_events_and_usage(stream, hide_usage, data):
    events, tokens = stream
    written, usage, scanner = scan_packets(data.draw(draw_packets(b"".join(events))), hide_usage)
    expected = [*events[:-2], events[-1]] if hide_usage else events
    assert b"".join(written) == b"".join(expected)
    assert all(packet.endswith((b"\n\n", b"\r\n\r\n")) for packet in written if packet)
    assert usage == Usage(3, tokens, 0)
    assert scanner.has_final_event


@seeded_settings
@given(st.lists(st.binary(max_size=6) | st.sampled_from([b"\n", b"\r\n", b'"usage":{'])), st.data())
def test_invalid_input_is_forwarded_or_buffered_without_loss(packets, data):
    garbage = b"".join(packets)
    written, _, scanner = scan_packets(data.draw(draw_packets(garbage)))
    assert b"".join(written) + scanner.partial_event == garbage


@pytest.mark.parametrize(
    ("documents", "usage"),
    [
        ([{"usage": {"total_tokens": 7}}], Usage(7, 0, 0)),
        ([{"usage": {"prompt_tokens": 7, "prompt_tokens_details": None}}], Usage(7, 0, 0)),
        ([{"usage": {"prompt_tokens": -7, "completion_tokens": -1}}], Usage(0, 0, 0)),
        ([{"usage": {"prompt_tokens": "many"}}], None),
        ([{"tools": [{"usage": {"prompt_tokens": 7}}]}], None),
        ([{"text": "\ud800", "usage": {"prompt_tokens": 7}}], Usage(7, 0, 0)),
        (
            [
                {"message": {"usage": {"input_tokens": 2, "cache_read_input_tokens": 5}}},
                {"usage": {"output_tokens": 4}},
            ],
            Usage(7, 4, 5, reports_cached=True),
        ),
        ([{"usage": {"prompt_tokens_details": {"cached_tokens": 0}}}], Usage(0, 0, 0, True)),
        ([{"usage": {"prompt_tokens_details": {"audio_tokens": 0}}}], Usage(0, 0, 0, False)),
    ],
)
def test_usage_is_read_from_unusual_documents(documents, usage):
    assert scan_packets([b"data: %b\n\n" % json.dumps(d).encode() for d in documents])[1] == usage


@seeded_settings
@given(st.text('{}"\\u', max_size=12), st.integers(0, 5000), st.data())
def test_any_split_of_document_yields_top_level_usage(text, padding, data):
    nested = {"usage": {"prompt_tokens": 1}}
    document = {"a": text * padding, "b": [nested], "usage": {"input_tokens": 7}, "c": nested}
    reader = UsageReader()
    scanner = UsageScanner(reader)
    for packet in data.draw(
        draw_packets(json.dumps(document | {f'{text}"usage': nested["usage"]}).encode())
    ):
        scanner.feed(packet)
    assert reader.usage == Usage(7, 0, 0)
