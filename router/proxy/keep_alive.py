"""Sends an SSE comment on each idle stream, so that no load balancer in front closes it.

One loop checks all streams, which is cheaper than a timer per request.
"""

import asyncio
from dataclasses import dataclass

from router.context import HeaderState, RequestContext
from router.net.server.response_writer import ResponseWriter

_HEADERS = b"Content-Type: text/event-stream; charset=utf-8\r\nCache-Control: no-cache\r\n"
_COMMENT = b": keep-alive\n\n"
_TICKS_PER_INTERVAL = 10


@dataclass(slots=True)
class StreamState:
    context: RequestContext
    event_count: int = 0
    idle_ticks: int = 0


class KeepAlive:
    def __init__(self, interval: float) -> None:
        self._interval = interval
        self.streams: dict[ResponseWriter, StreamState] = {}

    async def run(self) -> None:
        while self._interval:
            await asyncio.sleep(max(self._interval / _TICKS_PER_INTERVAL, 0.005))
            self._check_streams()

    def _check_streams(self) -> None:
        """Separate from `run`, whose locals would retain the last request while it sleeps."""
        for writer, stream in self.streams.items():
            event_count = writer.scanner.event_count if writer.scanner else 0
            stream.idle_ticks = stream.idle_ticks + 1 if event_count == stream.event_count else 1
            stream.event_count = event_count
            context = stream.context
            is_due = (
                stream.idle_ticks >= _TICKS_PER_INTERVAL and not writer.connection.writing_paused
            )
            if is_due and context.header_state is not HeaderState.WITHHELD:
                stream.idle_ticks = 0
                # Another API may respond to `stream` with audio, which cannot contain a comment.
                if writer.is_event_stream_open or (
                    not writer.status and context.request.api.generates_tokens
                ):
                    context.set_header_state(HeaderState.SENT)
                    writer.send_events(_HEADERS + context.response_headers, _COMMENT)
