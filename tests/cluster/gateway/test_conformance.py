"""The Gateway API on a real API server, served with the chart's own arguments and permissions.

Installing the CRDs and starting a router take seconds, so one router serves all cases at once. Each
has a namespace, ports and engines of its own, and is reported as a subtest.
"""

import asyncio
import signal
from contextlib import AsyncExitStack
from functools import partial

from testkit.chart import render_chart
from testkit.gateway import (
    GATEWAY_CLASS_NAME,
    build_http_route,
    build_route_rule,
    load_upstream_crds,
)
from testkit.manifests import build_model_route, build_model_server, start_pod
from testkit.wait import wait_until
from tests.cluster.gateway import gateway_cases, pool_cases, route_cases
from tests.cluster.gateway.case_harness import CaseHarness, get_unused_port, summarize_conditions

_STATUS_RESOURCES = (
    "gatewayclasses/status",
    "gateways/status",
    "httproutes/status",
    "inferencepools/status",
)


async def test_conformance(cluster, helm, routers, engines, subtests):
    api = {"enabled": True, "inferenceExtension": True}
    exposed = {"httpRoute": {"enabled": True, "parentRefs": [{"name": "theirs"}]}}
    values = {"router": {"gatewayApi": api, "secretNamespaces": ["*"], **exposed}}
    objects = render_chart(helm, values, f"--namespace={cluster.namespace}")
    await cluster.apply(*(document for (kind, _), document in objects.items() if "Role" in kind))
    [container] = objects["Deployment", "inferlane-router"]["spec"]["template"]["spec"][
        "containers"
    ]
    arguments = [argument for argument in container["args"] if not argument.startswith("--config")]
    kubeconfig = cluster.write_kubeconfig(await cluster.create_token("inferlane-router"))
    local_flags = f"--port={get_unused_port()}", "--metrics-port=0", "--kube-api-qps=1000"
    flags = *arguments, *local_flags, "--extra-paths=/v1/*", f"--kubeconfig={kubeconfig}"
    spawn = partial(routers.spawn, *flags, environment={"POD_NAMESPACE": cluster.namespace})
    engine, crds = await engines.start(), load_upstream_crds()
    await start_pod(cluster, "demo", {"app": "demo"})
    await cluster.apply(build_model_server("demo", port=engine.port), build_model_route("demo"))
    router = await spawn()

    # It is ready and serves without the CRDs, and needs no restart once they are there.
    assert "gateways.gateway.networking.k8s.io: its CRD is not installed" in router.stderr
    assert (await router.send_chat()).status == 200
    await cluster.install_crds(*crds)
    default = await cluster.wait_for_condition("Gateway", "default", "Programmed")
    assert default["spec"]["gatewayClassName"] == GATEWAY_CLASS_NAME
    address = {"type": "Hostname", "value": f"inferlane-router.{cluster.namespace}.svc"}
    assert default["status"]["addresses"] == [address]
    await cluster.apply(objects["HTTPRoute", "inferlane-router"])

    async def has_all_watches():
        return "Cannot watch" not in (await router.run_command("status")).output

    await wait_until(has_all_watches)

    cases = [
        case
        for module in (gateway_cases, route_cases, pool_cases)
        for name, case in vars(module).items()
        if name.startswith("case_")
    ]
    async with AsyncExitStack() as stack:
        harnesses = [
            await stack.enter_async_context(CaseHarness.open(cluster, router)) for _ in cases
        ]
        running = (case(harness) for case, harness in zip(cases, harnesses, strict=True))
        errors = await asyncio.gather(*running, return_exceptions=True)
        for case, error in zip(cases, errors, strict=True):
            with subtests.test(case.__name__):
                if error:
                    raise error

        # A second replica that takes over finds nothing to write, not even a transition time.
        marker_case = await stack.enter_async_context(CaseHarness.open(cluster, router))
        await marker_case.serve_routes(build_http_route("marker", build_route_rule("a")))
        assert "Traceback" not in router.stderr
        assert "grant the verb" not in router.stderr
        assert "drops part or all of the status" not in router.stderr
        await router.stop(signal.SIGINT)
        written = [
            len(await harness.cluster.list_writes(*_STATUS_RESOURCES)) for harness in harnesses
        ]
        await spawn()
        await marker_case.apply(build_http_route("marker", build_route_rule("missing")))
        await marker_case.wait_for_route("marker", ResolvedRefs="BackendNotFound")
        assert [
            len(await harness.cluster.list_writes(*_STATUS_RESOURCES)) for harness in harnesses
        ] == written
    assert summarize_conditions(
        (await cluster.get("GatewayClass", GATEWAY_CLASS_NAME))["status"]
    ) == {"Accepted": True}
    assert "status" not in await cluster.get("HTTPRoute", "inferlane-router")
