"""Encodes and resolves `status.holders`, from which a new leader finds deselected pods."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from controller.kube.resources import Json
from datastore.adapter import AdapterPodSet
from datastore.index import PodIndex
from datastore.meta import Key
from datastore.server import Endpoint

EngineAddress = tuple[Endpoint, bool]
"""An endpoint, and whether its engine is SGLang."""


def encode_holders(addresses: Iterable[EngineAddress]) -> list[Json]:
    pod_names = defaultdict(list)
    for endpoint, sglang in sorted(addresses):
        pod_names[sglang, endpoint.port, endpoint.tls].append(endpoint.pod.name)
    return [
        {
            "inferenceEngine": "SGLang" if sglang else "vLLM",
            "port": port,
            "protocol": "https" if tls else "http",
            "pods": names,
        }
        for (sglang, port, tls), names in pod_names.items()
    ]


def resolve_holders(
    stored: Iterable[AdapterPodSet], namespace: str, pods: PodIndex
) -> Iterator[EngineAddress]:
    """Yield the address of each stored holder that is still in `pods`."""
    for holders in stored:
        tls, sglang = holders.protocol == "https", holders.inference_engine == "SGLang"
        for name in holders.pods:
            if pod := pods.get(Key(namespace, name)):
                yield (
                    Endpoint(pod.key, pod.uid, pod.ip, holders.port, tls, pod.restart_count),
                    sglang,
                )
