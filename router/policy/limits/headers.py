"""Rate limit errors and response headers, in the format that OpenAI's SDKs read."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from router.policy.limits.buckets import Balance, Quota
from router.protocol.errors import RouterError


class _Bucket(NamedTuple):
    limit: int
    level: float
    seconds: int

    def get_seconds_until(self, amount: int) -> float:
        """Return the time until the level reaches `amount`. It is negative if already above."""
        return (amount - self.level) / self.limit * self.seconds if self.limit else -math.inf


class LimitExceededError(RouterError):
    def __init__(self, limit: str, message: str, retry_after: float) -> None:
        super().__init__(
            429, "rate_limit_exceeded", message, error_type="rate_limit", retry_after=retry_after
        )
        self.limit = limit
        """`input_tokens`, `output_tokens`, `requests` or `in_flight`."""


def build_limit_headers(balances: Iterable[tuple[Quota, Balance]]) -> bytes:
    """Report the token bucket with the smallest remaining share, since OpenAI has only one."""
    headers, tightest, min_share = b"", None, math.inf
    for quota, balance in balances:
        if quota.input and (share := balance.input / quota.input) < min_share:
            tightest, min_share = (quota.input, balance.input, quota.seconds), share
        if quota.output and (share := balance.output / quota.output) < min_share:
            tightest, min_share = (quota.output, balance.output, quota.seconds), share
        if quota.requests:
            headers = _format_bucket_headers(
                "requests", quota.requests, balance.requests, quota.seconds
            )
    return headers + _format_bucket_headers("tokens", *tightest) if tightest else headers


def build_rejection(
    owner_name: str, quota: Quota, balance: Balance, tokens: int
) -> tuple[LimitExceededError, bytes]:
    """Return the error and its headers, for the limit that blocks the request longest."""
    inputs = _Bucket(quota.input, balance.input, quota.seconds)
    outputs = _Bucket(quota.output, balance.output, quota.seconds)
    requests = _Bucket(quota.requests, balance.requests, quota.seconds)
    exceeds_bucket_size = 0 < quota.input < tokens
    input_delay = math.inf if exceeds_bucket_size else inputs.get_seconds_until(tokens)
    retry_after, name, bucket = max(
        (input_delay, "input_tokens", inputs),
        (outputs.get_seconds_until(1), "output_tokens", outputs),
        (requests.get_seconds_until(1), "requests", requests),
    )
    if 0 < quota.in_flight <= balance.in_flight and retry_after < 1:
        # The time until a slot is free is unknown.
        message = f"{owner_name} has reached its limit of {quota.in_flight} requests in flight"
        error = LimitExceededError("in_flight", f"{message}: try again when one has ended", 1)
        return error, build_limit_headers([(quota, balance)])

    # The headers must describe the token bucket that rejected the request.
    omitted_limits = {"input_tokens": {"output": 0}, "output_tokens": {"input": 0}}.get(name, {})
    headers = build_limit_headers([(quota._replace(**omitted_limits), balance)])
    if exceeds_bucket_size:
        retry_after = quota.seconds
        advice = f"this request alone has about {tokens}, so it must be made shorter"
        headers += b"x-should-retry: false\r\n"
    else:
        advice = f"try again in {format_duration(retry_after)}"
        headers += b"retry-after-ms: %d\r\n" % max(1, math.ceil(retry_after * 1000))
    limit_text = f"{bucket.limit} {name.replace('_', ' ')} per {format_duration(quota.seconds)}"
    message = f"rate limit of {limit_text} reached for {owner_name}: {advice}"
    return LimitExceededError(name, message, retry_after), headers


def _format_bucket_headers(unit: str, limit: int, level: float, seconds: int) -> bytes:
    until_full = max(0.0, (limit - level) / limit * seconds)
    return (
        f"x-ratelimit-limit-{unit}: {limit}\r\n"
        f"x-ratelimit-remaining-{unit}: {max(0, int(level))}\r\n"
        f"x-ratelimit-reset-{unit}: {format_duration(until_full)}\r\n"
    ).encode()


def format_duration(seconds: float) -> str:
    """Format `seconds` in Go's notation, rounded up: 17ms, 6s, 1m0s, 2h3m4s."""
    if 0 < seconds <= 0.999:
        return f"{math.ceil(seconds * 1000)}ms"
    minutes, seconds = divmod(math.ceil(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes}m{seconds}s"
    return f"{minutes}m{seconds}s" if minutes else f"{seconds}s"
