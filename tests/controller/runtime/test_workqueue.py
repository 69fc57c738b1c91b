import asyncio
import time

from controller.kube.errors import ApiError
from controller.runtime.workqueue import RetryError, WorkQueue
from controller.timing import Backoff
from testkit.background import stop_task
from testkit.wait import wait_until


class FakeReconciler:
    """Records each call, blocks until `gate` is set, and returns or raises the next outcome."""

    def __init__(self, *outcomes):
        self.keys, self.times, self.outcomes = [], [], list(outcomes)
        self.gate = asyncio.Event()
        self.gate.set()

    async def __call__(self, key):
        self.keys.append(key)
        self.times.append(time.monotonic())
        await self.gate.wait()
        outcome = self.outcomes.pop(0) if self.outcomes else None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


class RecordingBackoff:
    def __init__(self):
        self.failure_counts = []

    def get_delay(self, failure_count):
        self.failure_counts.append(failure_count)
        return 0


async def test_duplicate_adds_cause_one_reconcile(background, controller_metrics):
    queue = WorkQueue("test", reconciler := FakeReconciler(), controller_metrics)
    for key in "abaab":
        queue.add(key)
    assert controller_metrics.get_value("workqueue_depth", queue="test") == 2

    background.start(queue.run())
    await queue.wait_until_idle()
    assert reconciler.keys == ["a", "b"]
    assert controller_metrics.get_value("workqueue_depth", queue="test") == 0


async def test_key_added_during_reconcile_is_requeued_and_never_concurrent(
    background, controller_metrics
):
    queue = WorkQueue("test", reconciler := FakeReconciler(), controller_metrics, workers=3)
    reconciler.gate.clear()
    background.start(queue.run())
    queue.add("a")
    await wait_until(lambda: reconciler.keys)
    queue.add("a")
    queue.add("b")
    await wait_until(lambda: "b" in reconciler.keys)
    assert reconciler.keys == ["a", "b"]

    reconciler.gate.set()
    await queue.wait_until_idle()
    assert reconciler.keys == ["a", "b", "a"]


async def test_backoff_grows_with_failures_and_resets_on_success(
    background, controller_metrics, caplog
):
    reconciler = FakeReconciler(ValueError("boom"), ValueError(), ValueError(), 0, ValueError())
    queue = WorkQueue(
        "test", reconciler, controller_metrics, backoff=(backoff := RecordingBackoff())
    )
    background.start(queue.run())
    queue.add("a")
    await wait_until(lambda: len(reconciler.keys) == 6)
    assert backoff.failure_counts == [1, 2, 3, 1]
    assert controller_metrics.get_value("workqueue_retries_total", queue="test") == 4
    assert "ValueError: boom" in caplog.text


async def test_failing_key_does_not_block_other_keys(background, controller_metrics):
    reconciler = FakeReconciler(ValueError())
    queue = WorkQueue("test", reconciler, controller_metrics, backoff=Backoff(3600, 3600))
    background.start(queue.run())
    queue.add("bad")
    queue.add("good")
    await queue.wait_until_idle()
    assert reconciler.keys == ["bad", "good"]


async def test_retry_after_overrides_shorter_backoff(background, controller_metrics):
    reconciler = FakeReconciler(ApiError(429, "slow down", retry_after=0.2))
    queue = WorkQueue("test", reconciler, controller_metrics, backoff=RecordingBackoff())
    background.start(queue.run())
    queue.add("a")
    await wait_until(lambda: len(reconciler.keys) == 2)
    assert reconciler.times[1] - reconciler.times[0] >= 0.19


async def test_earliest_of_several_delays_wins(background, controller_metrics):
    queue = WorkQueue("test", reconciler := FakeReconciler(), controller_metrics)
    background.start(queue.run())
    for delay in (3600, 0.01, 3600):
        queue.add_after("a", delay)
    await wait_until(lambda: reconciler.keys == ["a"])


async def test_cancelled_reconcile_is_repeated_on_next_run(background, controller_metrics):
    queue = WorkQueue("test", reconciler := FakeReconciler(), controller_metrics)
    reconciler.gate.clear()
    first = background.start(queue.run())
    queue.add("a")
    await wait_until(lambda: reconciler.keys)
    await stop_task(first)

    reconciler.gate.set()
    background.start(queue.run())
    await queue.wait_until_idle()
    assert reconciler.keys == ["a", "a"]


async def test_retry_max_delay_caps_the_backoff(background, controller_metrics):
    reconciler = FakeReconciler(RetryError(max_delay=0.01))
    queue = WorkQueue("test", reconciler, controller_metrics, backoff=Backoff(3600, 3600))
    background.start(queue.run())
    queue.add("a")
    await wait_until(lambda: reconciler.keys == ["a", "a"])
