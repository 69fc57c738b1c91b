"""A coverage-guided fuzzer for the response parser and the event scanner: `make fuzz`.

It checks the same property as the seeded tests: TCP segmentation does not affect the result.
"""

import sys

import atheris

with atheris.instrument_imports(include=["router"]):
    from router.net.client.parser import ResponseParser
    from router.protocol.sse import EventScanner
    from router.protocol.usage import UsageReader

# Random bytes rarely form a status line or a usage object, so some inputs start with one.
PREFIXES = (
    b"",
    b"HTTP/1.1 200 OK\r\n",
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n",
    b"HTTP/1.1 200 OK\r\n\r\n",
    b'HTTP/1.1 200 OK\r\n\r\ndata: {"usage":{"prompt_tokens":',
    b'HTTP/1.1 200 OK\r\n\r\ndata: {"error":{"code":',
)


def relay_packets(packets, hide_usage):
    parser, reader = ResponseParser(), UsageReader()
    scanner, written = EventScanner(reader, hide_usage), b""
    for packet in packets:
        if not parser.is_ended and (body := parser.feed(packet)):
            written += scanner.feed(body)
    parser.feed_eof()
    for name, value in parser.head.headers if parser.head else ():
        assert not set(b"\r\n") & set(name + value)
    # Extra blank lines belong to no event, so they may be forwarded with either neighbor.
    forwarded = (written + scanner.partial_event).translate(None, b"\r\n")
    return (
        parser.head and (parser.head.status, parser.head.headers),
        parser.error is None,
        forwarded,
        reader.usage,
        scanner.event_count,
        scanner.error,
    )


def check_split_invariance(data):
    provider = atheris.FuzzedDataProvider(data)
    prefix = provider.PickValueInList(list(PREFIXES))
    step, hide_usage = provider.ConsumeIntInRange(1, 16), provider.ConsumeBool()
    raw = prefix + provider.ConsumeBytes(provider.remaining_bytes())
    packets = [raw[start : start + step] for start in range(0, len(raw), step)]
    assert relay_packets(packets, hide_usage) == relay_packets([raw], hide_usage)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check_split_invariance)
    atheris.Fuzz()
