"""Diagnoses a backend and its pods, from Kubernetes' state and from `diagnose_engine`.

A wrong port, protocol or model name leaves every condition True and fails every request.
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

from datastore.pod import Pod
from datastore.server import EndpointBinding, PDRole, build_binding, format_server_name
from datastore.time_slicing import iter_time_sliced
from router.engines.backend import Backend, ServerBackend
from router.engines.diagnosis import compute_peer_medians, diagnose_engine
from router.engines.engine import Engine
from router.engines.fleet import Fleet
from router.protocol.causes import format_names
from router.protocol.engines import SGLANG

TERMINATING = "Terminating"
_MAX_PEERS_COMPARED = 500


class PodDiagnosis(NamedTuple):
    pod: Pod
    binding: EndpointBinding
    engine: Engine | None
    """None until the pod has been ready."""
    reason: str
    """Empty if the pod has no problem."""
    detail: str
    can_serve: bool


async def diagnose_pods(
    backend: ServerBackend, fleet: Fleet, get_stall_seconds: Callable[[Engine], float]
) -> list[PodDiagnosis]:
    """Diagnose each pod that the server selects or lists, ready or not, in order of name."""
    server, peers = backend.server, defaultdict[PDRole | None, list[Engine]](list)
    for peer, binding in backend.members.items():
        if peer.is_ready and len(peers[binding.role]) < _MAX_PEERS_COMPARED:
            peers[binding.role].append(peer)
    medians = {role: compute_peer_medians(group, fleet.clock()) for role, group in peers.items()}
    diagnoses = []
    async for name in iter_time_sliced(sorted(server.pods)):
        if (pod := server.pods.get(name)) is None:
            continue
        binding = server.bindings.get(name) or build_binding(server.spec, pod)
        engine = backend.by_pod.get(name) or fleet.get_engine(binding.endpoint)
        if pod.terminating:
            result = TERMINATING, pod.unready_reason, False
        elif pod.phase != "Running":
            result = pod.phase or "Pending", pod.unready_reason, False
        elif engine is None or not engine.is_ready:
            result = "NotReady", pod.unready_reason, False
        else:
            now, stall_seconds = fleet.clock(), get_stall_seconds(engine)
            diagnosis = diagnose_engine(engine, now, medians.get(binding.role), stall_seconds)
            result = diagnosis or ("", "", True)
        diagnoses.append(PodDiagnosis(pod, binding, engine, *result))
    return diagnoses


def diagnose_backend(backend: Backend, now: float) -> str | None:
    """Return a message if all of the backend's engines, or all of one role, cannot serve."""
    key = backend.key
    name = f"ExternalModelProvider {key}" if backend.is_external else format_server_name(key)
    if backend.available_engines and all(
        engine.polls.connection_error for engine in backend.available_engines
    ):
        engine = backend.available_engines[0]
        return (
            f"No pod of {name} is reachable: {engine.endpoint.pod.name} "
            f"at {engine.connection_pool.authority}: {engine.polls.connection_error}."
        )
    for engines in filter(None, (backend.available_engines, backend.prefill_engines)):
        diagnoses = (diagnose_engine(engine, now) for engine in engines)
        if (first := next(diagnoses)) and all(
            diagnosis and not diagnosis.can_serve for diagnosis in chain([first], diagnoses)
        ):
            pod = "" if backend.is_external else f"{engines[0].endpoint.pod.name}: "
            return f"{name} is failing: {pod}{first.detail}."
    return None


def diagnose_model(backend: ServerBackend, model: str) -> str | None:
    """Return a message if vLLM pods list models, but not `model`. SGLang accepts any name."""
    inventories = [engine.inventory for engine in backend.available_engines]
    if backend.server.spec.inference_engine != "vLLM" or any(
        inventory.has_model(model) for inventory in inventories
    ):
        return None
    if names := {name for i in inventories if i.models for name in i.models.names}:
        server = format_server_name(backend.key)
        return f"No pod of {server} lists the model {model!r}, only {format_names(names)}."
    return None


def diagnose_adapter(backend: ServerBackend, adapter: str) -> str | None:
    """Return a message if all pods, or all of one role, list their models without `adapter`."""
    # A route may use SGLang's `<base>:<name>` syntax.
    names = {adapter, adapter.partition(":")[2]} if backend.profile is SGLANG else {adapter}
    for role, engines in (
        ("decode pod" if backend.groups else "pod", backend.available_engines),
        ("prefill pod", backend.prefill_engines),
    ):
        if engines and all(
            e.inventory.models and names.isdisjoint(e.inventory.models.names) for e in engines
        ):
            return (
                f"No {role} of ModelServer {backend.key} lists the adapter {adapter!r}, so its"
                " requests fail unless an engine loads it on demand."
            )
    return None


def describe_missing_models(backend: ServerBackend) -> list[str]:
    return [
        f"Pod {engine.name} of {format_server_name(backend.key)}:"
        f" HTTP 404 for {format_names(engine.inventory.missing_models)}."
        for engine in backend.available_engines
        if engine.inventory.missing_models
    ]
