import pytest

from testkit.gateway import build_gateway, build_gateway_class, build_listener, build_pool
from testkit.processes import reserve_ports
from testkit.router import build_ready_pod


@pytest.fixture
def start_router(routers):
    """Start a router with the Gateway `edge` on `--port`, and an InferencePool per `pools` item."""

    async def start_router(*documents, pools=(), **settings):
        [port] = reserve_ports(1)
        documents = [
            build_gateway_class(),
            build_gateway("edge", build_listener("own", port)),
            *documents,
        ]
        for name, engines in dict(pools).items():
            documents.append(build_pool(name, engines[0].port))
            documents += (
                build_ready_pod(f"{name}-{e.host}", {"app": name}, e.host) for e in engines
            )
        flags = {"enable_gateway_api": True, "enable_gateway_api_inference_extension": True}
        return await routers.start(*documents, port=port, **flags, **settings)

    return start_router
