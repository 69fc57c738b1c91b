"""A short generation request that no client influences, so its failure is the engine's fault."""

import asyncio

import orjson

from router.engines.engine import Engine
from router.net.client.response import ResourceExhaustedError, UpstreamError
from router.protocol.causes import Cause, Reason
from router.protocol.events import parse_error, split_events

_HEADERS = b"Content-Type: application/json\r\nX-Request-Id: inferlane-canary\r\n"
_FIELDS = {
    "messages": [{"role": "user", "content": "Count from 1 to 100."}],
    "max_tokens": 16,
    "stream": True,
}
_MAX_RESPONSE_SIZE = 1 << 18


async def run_canary(engine: Engine, model: str, timeout: float) -> Cause | None:
    """Return the cause of the failure, or None. A 4xx or an overload is not a failure."""
    body, progress = orjson.dumps(_FIELDS | {"model": model}), engine.activity.progress
    headers = _HEADERS + engine.credential
    try:
        async with asyncio.timeout(timeout):
            with await engine.connection_pool.send_request(
                "POST", "/v1/chat/completions", headers, [body]
            ) as response:
                status, events = response.head.status, await response.read_body(_MAX_RESPONSE_SIZE)
    except TimeoutError:
        is_stalled = engine.activity.progress == progress
        return Cause(Reason.RESPONSE_TIMEOUT, timeout) if is_stalled else None
    except ResourceExhaustedError:
        return None
    except UpstreamError as error:
        return error.cause
    errors = (parse_error(data) for _, data in split_events(events))
    status = next((error.status for error in errors if error), status)
    is_failure = status >= 500 and status not in (501, 503, 529)
    return Cause(Reason.HTTP_STATUS, status) if is_failure else None
