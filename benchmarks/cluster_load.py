"""Fills a real API server with routes, servers and Ready pods, for benchmarks that need many.

The pods have the fields of a real engine pod (arguments, environment, probes, volumes, a full
status), so that parsing them costs what it does in production. Their addresses are on loopback.
"""

import asyncio
from ipaddress import IPv4Address
from typing import Any

from testkit.cluster import Cluster
from testkit.manifests import build_model_route, build_model_server, build_pod, build_pod_status

COMMON_POD_LABELS = {"fleet": "engines"}
_WRITER_COUNT = 16
_FIRST_ADDRESS = IPv4Address("127.1.0.1")
_IMAGE = "vllm/vllm-openai:v0.11.0"
_START_TIME = "2026-01-01T00:00:00Z"


async def populate_cluster(cluster: Cluster, models: range, pods_per_model: int, port: int) -> None:
    """For each number in `models`, create a route and a server `model-N`, and its pods."""
    numbers = iter(models)

    async def create_objects() -> None:
        for number in numbers:
            name = f"model-{number}"
            await cluster.create(build_model_server(name, port=port))
            await cluster.create(build_model_route(name))
            for replica in range(pods_per_model):
                address = str(_FIRST_ADDRESS + number * pods_per_model + replica)
                await cluster.create(build_engine_pod(f"{name}-{replica}", name))
                status = build_engine_status(address)
                await cluster.patch("Pod", f"{name}-{replica}", status, subresource="status")

    await asyncio.gather(*(create_objects() for _ in range(_WRITER_COUNT)))


def build_engine_pod(name: str, app: str) -> dict[str, Any]:
    probe = {"httpGet": {"path": "/health", "port": 8000}}
    container = {
        "name": "engine",
        "image": _IMAGE,
        "args": ["--model", f"/models/{app}", "--port", "8000", "--enable-prefix-caching"],
        "env": [{"name": f"SETTING_{n}", "value": f"value-of-setting-{n}"} for n in range(8)],
        "ports": [{"containerPort": 8000}],
        "resources": {"limits": {"cpu": "8", "memory": "64Gi", "nvidia.com/gpu": "1"}},
        "readinessProbe": probe,
        "livenessProbe": probe,
        "volumeMounts": [{"name": "models", "mountPath": "/models"}],
    }
    labels = {"app": app, "app.kubernetes.io/component": "engine", "pod-name": name}
    labels |= COMMON_POD_LABELS
    spec = {"containers": [container], "volumes": [{"name": "models", "emptyDir": {}}]}
    return build_pod(name, labels) | {"spec": spec}


def build_engine_status(address: str, ready: bool = True) -> dict[str, Any]:
    container = {
        "name": "engine",
        "image": _IMAGE,
        "imageID": f"{_IMAGE}@sha256:{'0' * 64}",
        "containerID": f"containerd://{'0' * 64}",
        "ready": ready,
        "restartCount": 0,
        "state": {"running": {"startedAt": _START_TIME}},
    }
    status = build_pod_status(address, ready)["status"]
    status["conditions"] += [
        {"type": condition_type, "status": "True", "lastTransitionTime": _START_TIME}
        for condition_type in ("PodScheduled", "Initialized", "ContainersReady")
    ]
    return {"status": {**status, "startTime": _START_TIME, "containerStatuses": [container]}}
