from router.context import Failure, FailureKind, Outcome, RequestContext
from router.protocol.apis import CHAT
from router.protocol.causes import Cause, Reason
from router.protocol.request import Request
from router.telemetry.traffic import STEP_COUNT, STEP_SECONDS, RecentTraffic


def test_steps_count_each_event_when_it_happens_and_stay_bounded():
    now = 0.0
    traffic = RecentTraffic(lambda: now)
    context = RequestContext(Request("POST", CHAT.label, CHAT, {}), "id", b"", 1.0)
    for _ in range(1000):
        traffic.record_request_start(context)
        traffic.record_first_token(context, 1.25)
    now = 2.0 * STEP_SECONDS
    for kind in (FailureKind.RESET, FailureKind.CANCELLED):
        context.outcome = Outcome(Failure(kind, Cause(Reason.CONNECTION_RESET)))
        traffic.record_request_end(context)
    now = 3.0 * STEP_SECONDS

    busy, *_ = steps = traffic.list_completed_steps()
    assert [(step.request_count, step.error_count) for step in steps] == [(1000, 0), (0, 0), (0, 1)]
    assert (traffic.in_flight, traffic.last_error) == (998, "connection reset")
    assert set(busy.ttft_samples) == {0.25}
    assert len(busy.ttft_samples) < 1000
    now = 10_000.0
    assert [step.request_count for step in traffic.list_completed_steps()] == [0] * STEP_COUNT
    assert traffic.list_recent_steps(30.0) == []
