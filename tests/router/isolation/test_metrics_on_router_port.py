"""`--expose-metrics-on-router-port` has no authentication, and every client can reach it."""

from testkit.router import build_backend_manifests
from testkit.tenants import build_auth_config, get_auth_headers


async def test_router_port_serves_no_series_that_names_a_tenant(routers, engines, tmp_path):
    router = await routers.start(
        *build_backend_manifests("demo", await engines.start()),
        config=build_auth_config(tmp_path, acme={}),
        expose_metrics_on_router_port=True,
    )
    await router.send_chat(headers=get_auth_headers("acme"))

    page = (await router.get("/metrics")).body

    assert b"kthena_router_requests_total{" in page
    assert b"acme" not in page
    assert await router.get_metric("inferlane_tenant_tokens_total", tenant="acme")
