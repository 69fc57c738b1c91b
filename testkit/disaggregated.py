"""Prefill/decode deployments for tests: simulated engines, and the manifests that group them."""

import random
from dataclasses import dataclass, field

from testkit import manifests
from testkit.router import build_ready_pod

PD_GROUP = {
    "groupKey": "group",
    "prefillLabels": {"role": "prefill"},
    "decodeLabels": {"role": "decode"},
}
# By flow: the ModelServer's spec fields, and the engines' transfer options. Engines that share a KV
# store have no transfer protocol.
FLOWS = {
    "default": ({}, None),
    "http": ({"kvConnector": {"type": "http"}}, None),
    "lmcache": ({"kvConnector": {"type": "lmcache"}}, None),
    "nixl": ({"kvConnector": {"type": "nixl"}}, {"connector": "nixl"}),
    "mooncake-ascend": ({"kvConnector": {"type": "mooncake"}}, {"connector": "nixl"}),
    "mooncake": ({"kvConnector": {"type": "mooncake"}}, {"connector": "mooncake"}),
    "sglang": ({"inferenceEngine": "SGLang"}, {"flavor": "sglang"}),
}


@dataclass
class DisaggregatedDeployment:
    prefills: list = field(default_factory=list)
    decodes: list = field(default_factory=list)
    pods: dict = field(default_factory=dict)  # by engine
    router: object = None

    @property
    def prefill(self):
        return self.prefills[0]

    @property
    def decode(self):
        return self.decodes[0]

    @property
    def open_requests(self):
        return sum(engine.open_request_count for engine in self.pods)


async def deploy_disaggregated(
    engines, routers, flow, groups=("pd",), spec=None, settings=None, **options
):
    """Serve the model `demo`. A group has one letter per pod: `p` for prefill, `d` for decode."""
    server_spec, protocol = FLOWS[flow]
    deployment, port = DisaggregatedDeployment(), 0
    # Bootstrap ports are fixed, so concurrent tests need distinct addresses.
    subnet = f"127.{random.SystemRandom().randrange(1, 255)}.{random.SystemRandom().randrange(255)}"
    for group, letters in enumerate(groups):
        for letter in letters:
            number = len(deployment.pods) + 1
            role = "prefill" if letter == "p" else "decode"
            name = f"{role}-{number}"
            role_options = {"role": role, **protocol} if protocol else {}
            engine = await engines.start(
                f"{subnet}.{number}", port, name=name, **role_options | options
            )
            port = engine.port
            labels = {"app": "demo", "role": role, "group": f"g{group}"}
            deployment.pods[engine] = build_ready_pod(name, labels, engine.host)
            (deployment.prefills if letter == "p" else deployment.decodes).append(engine)
    selector = {"matchLabels": {"app": "demo"}, "pdGroup": PD_GROUP}
    server = manifests.build_model_server(
        "demo", port=port, workloadSelector=selector, **server_spec | (spec or {})
    )
    deployment.router = await routers.start(
        *deployment.pods.values(), server, manifests.build_model_route("demo"), **settings or {}
    )
    return deployment
