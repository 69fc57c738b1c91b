from router.protocol.headers import DROPPED_FROM_RESPONSES, encode_forwarded_headers


def test_headers_listed_in_any_connection_header_are_dropped():
    connection_headers = [(b"Connection", b"keep-alive, X-%d" % index) for index in range(3000)]
    headers = [(b"x-0", b"a"), *connection_headers, (b"X-2999", b"b"), (b"X-Kept", b"c")]
    assert encode_forwarded_headers(headers, DROPPED_FROM_RESPONSES) == b"X-Kept: c\r\n"
