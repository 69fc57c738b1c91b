"""The fields of one attempt in the access log and in a trace."""

from router.context import Attempt


def describe_attempt(attempt: Attempt) -> dict[str, str | int]:
    outcome = attempt.outcome
    assert outcome is not None
    fields: dict[str, str | int] = {"backend": attempt.target.labels[2]}
    if not attempt.target.is_external:
        fields["pod"] = attempt.engine.endpoint.pod.name
    fields["duration_ms"] = int(max(outcome.ended_at - attempt.started_at, 0) * 1000)
    fields["result"] = str(outcome.failure.cause) if outcome.failure else "answered"
    return fields
