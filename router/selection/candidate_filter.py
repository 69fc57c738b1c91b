"""Selects the engines of a backend that are candidates for an attempt."""

from collections.abc import Sequence

from router.context import Attempt, RequestContext
from router.engines.backend import Backend, ServerBackend
from router.engines.engine import Engine
from router.protocol.errors import RouterError


class AdapterDrainingError(RouterError):
    """No pod can serve the adapter while it is being replaced or unloaded."""

    def __init__(self, context: RequestContext) -> None:
        message = f"the adapter is being replaced or unloaded on the pods of {context.target}"
        super().__init__(503, "adapter_not_loaded", message, error_type="pod_discovery")


def get_candidates(context: RequestContext) -> Sequence[Engine]:
    """Return the eligible engines of `context.backend`, preferring those without a failure."""
    backend, request, pinned = context.backend, context.request, context.pinned_engine
    assert backend is not None
    if pinned in backend.members and (pinned.is_ready or _may_become_ready(backend, pinned)):
        if not pinned.is_ready or (pinned.metrics.latest.is_asleep and request.api.runs_model):
            state = "asleep" if pinned.is_ready else "not ready"
            message = f"the pod that holds the previous response is {state}"
            raise RouterError(503, "no_ready_pods", message, error_type="pod_discovery")
        return (pinned,)
    # A request that generates nothing has no decode, and a follow-up's history is on one pod.
    is_paired = (
        bool(backend.groups)
        and request.api.generates_tokens
        and not request.references_stored_response
    )
    if not is_paired or (backend.transfers_kv and request.has_multiple_sequences):
        return _filter_unattempted(
            context, _filter_for_adapter(context, backend.available_engines, False)
        )
    prefills, failed = (
        _filter_for_adapter(context, backend.prefill_engines, True),
        _get_failed_engines(context),
    )
    if not failed:
        return prefills
    unattempted = [
        e for e in prefills if e not in failed and not failed.issuperset(_get_decoders(backend, e))
    ]
    return unattempted or _filter_unattempted(context, prefills)


def get_decode_candidates(context: RequestContext, prefill: Attempt) -> Sequence[Engine]:
    backend, group = prefill.backend, prefill.binding.group
    decoders: Sequence[Engine]
    if group is not None and group in backend.groups:
        decoders = backend.groups[group].decode
    else:  # A draining prefill pod can still transfer its KV cache.
        members = backend.members.items()
        decoders = [e for e, b in members if e.is_awake and (b.role, b.group) == ("decode", group)]
    decoders = backend.get_decoders(prefill.binding, decoders)
    return _filter_unattempted(
        context,
        _filter_by_adapter_version(backend, decoders, prefill.model, prefill.adapter_version),
    )


def has_unattempted_engine(context: RequestContext) -> bool:
    """Whether the backend has a healthy engine, for each role, that has not failed the request."""
    backend, failed = context.backend, _get_failed_engines(context)
    if backend is None or _is_pinned(context):
        return False
    roles = filter(None, (backend.available_engines, backend.prefill_engines))
    return bool(backend.available_engines) and all(
        _has_healthy_engine(context, role, failed) for role in roles
    )


def has_alternative_engine(context: RequestContext) -> bool:
    """Whether a healthy engine could replace one that has an open attempt of the request."""
    backend, busy = context.backend, {a.engine for a in context.attempts if not a.outcome}
    if backend is None or _is_pinned(context):
        return False
    roles = {backend.members[engine].role for engine in busy if engine in backend.members}
    alternatives = backend.prefill_engines if "prefill" in roles else ()
    alternatives += backend.available_engines if roles != {"prefill"} else ()
    return _has_healthy_engine(context, alternatives, busy)


def _may_become_ready(backend: Backend, engine: Engine) -> bool:
    pod = (
        backend.server.pods.get(engine.endpoint.pod) if isinstance(backend, ServerBackend) else None
    )
    return pod is not None and not pod.terminating


def _get_decoders(backend: Backend, prefill: Engine) -> Sequence[Engine]:
    binding = backend.members[prefill]
    return backend.get_decoders(binding, backend.groups[binding.group or ""].decode)


def _filter_for_adapter(
    context: RequestContext, engines: Sequence[Engine], is_prefill_role: bool
) -> Sequence[Engine]:
    """Keep the engines with the response's adapter version. Raise if there are none."""
    backend, target = context.backend, context.target
    assert backend is not None
    assert target is not None
    model = target.get_upstream_model(context.request, backend.model)
    if not engines or not (
        context.retry.interruption_reason or backend.is_replacing_adapter(model)
    ):
        return engines
    committed = next((attempt for attempt in context.attempts if attempt.is_committed), None)
    version = committed.adapter_version if committed else None
    engines = _filter_by_adapter_version(backend, engines, model, version)
    if is_prefill_role:
        pairable = [
            e
            for e in engines
            if _filter_by_adapter_version(
                backend, _get_decoders(backend, e), model, e.inventory.get_adapter_version(model)
            )
        ]
        engines = engines if len(pairable) == len(engines) else pairable
    if not engines:
        raise AdapterDrainingError(context)
    return engines


def _filter_by_adapter_version(
    backend: Backend, engines: Sequence[Engine], adapter: str, version: str | None
) -> Sequence[Engine]:
    """Exclude the engines that are draining the adapter, or are known to have another version."""
    draining = backend.get_draining_pods(adapter)
    if version is None and not draining:
        return engines
    kept = [
        engine
        for engine in engines
        if engine.endpoint.pod not in draining
        and (version is None or engine.inventory.get_adapter_version(adapter) in (None, version))
    ]
    return engines if len(kept) == len(engines) else kept  # The scheduler caches by identity.


def _is_pinned(context: RequestContext) -> bool:
    backend, pinned = context.backend, context.pinned_engine
    return backend is not None and pinned in backend.members and pinned.is_ready


def _has_healthy_engine(
    context: RequestContext, engines: Sequence[Engine], excluded: set[Engine]
) -> bool:
    model = context.upstream_model
    return any(
        not (e in excluded or e.is_ejected or model in e.inventory.missing_models) for e in engines
    )


def _get_failed_engines(context: RequestContext) -> set[Engine]:
    return {a.engine for a in context.attempts if a.failure}


def _filter_unattempted(context: RequestContext, engines: Sequence[Engine]) -> Sequence[Engine]:
    """Prefer the engines that have failed neither this request nor their own last attempt.

    An engine that fails immediately has no load, so a retry would otherwise favour it.
    """
    if not (failed := context.attempts and _get_failed_engines(context)):
        return engines
    unattempted = [engine for engine in engines if engine not in failed]
    not_failed = [engine for engine in unattempted if not engine.activity.last_attempt_failed]
    return not_failed or unattempted or engines
