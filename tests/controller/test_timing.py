import asyncio
import time

from controller.timing import Backoff, TokenBucketRateLimiter


def test_backoff_doubles_up_to_limit():
    backoff = Backoff(base=1, limit=10)
    for failure_count, max_delay in [(1, 1), (2, 2), (3, 4), (4, 8), (5, 10), (100_000, 10)]:
        assert max_delay / 2 <= backoff.get_delay(failure_count) <= max_delay


def test_backoff_is_jittered():
    assert len({Backoff(base=1, limit=10).get_delay(3) for _ in range(20)}) > 1


async def test_rate_limiter_admits_burst_and_blocks_next_caller():
    limiter = TokenBucketRateLimiter(qps=0.001, burst=3)
    callers = [asyncio.create_task(limiter.acquire()) for _ in range(4)]
    await asyncio.gather(*callers[:3])
    assert not callers[3].done()
    callers[3].cancel()


async def test_rate_limiter_admits_callers_in_fifo_order():
    started_at, limiter, order = time.monotonic(), TokenBucketRateLimiter(qps=50, burst=1), []

    async def acquire_and_record(number):
        await limiter.acquire()
        order.append(number)

    await asyncio.gather(*map(acquire_and_record, range(6)))
    assert order == list(range(6))
    assert time.monotonic() - started_at >= 0.09
