"""Browsers on the allowed origins can call the router."""

import pytest
from click.testing import CliRunner

from router.cli import main
from testkit.router import CHAT, build_backend_manifests
from testkit.wire import build_sized_response, build_write_script, run_scripted_engine

APP_ORIGIN = "https://app.example"
ALLOW_ORIGIN = "Access-Control-Allow-Origin"


def send_preflight(router, origin):
    headers = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-a, x-b",
    }
    return router.request("OPTIONS", CHAT, headers={"Origin": origin} | headers)


@pytest.mark.parametrize(("allowed", "expected"), [(APP_ORIGIN, APP_ORIGIN), ("*", "*")])
async def test_preflight_is_handled_before_authentication(routers, tmp_path, allowed, expected):
    (tmp_path / "keys.yaml").write_text("keys: []")
    config = {"auth": {"apiKeysFile": str(tmp_path / "keys.yaml")}}
    router = await routers.start(config=config, cors_allow_origin=(allowed,))
    response = await send_preflight(router, APP_ORIGIN)
    assert (response.status, response.headers[ALLOW_ORIGIN]) == (204, expected)
    assert response.headers["Access-Control-Allow-Headers"] == "x-a, x-b"
    rejected = await router.send_chat(headers={"Origin": APP_ORIGIN})
    assert (rejected.status, rejected.headers[ALLOW_ORIGIN]) == (401, expected)


@pytest.mark.parametrize(("origins", "status"), [((), 405), ((APP_ORIGIN,), 403)])
async def test_unlisted_origin_is_not_allowed(routers, origins, status):
    response = await send_preflight(
        await routers.start(cors_allow_origin=origins), f"{APP_ORIGIN}.other"
    )
    assert (response.status, ALLOW_ORIGIN in response.headers) == (status, False)


@pytest.mark.parametrize(
    ("origin", "expected"), [(APP_ORIGIN, [APP_ORIGIN]), ("https://other.example", [])]
)
async def test_router_origins_replace_engine_cors_header(routers, origin, expected):
    headers = b"Content-Type: application/json\r\nAccess-Control-Allow-Origin: *\r\n"
    async with run_scripted_engine(
        build_write_script(build_sized_response(b"{}", headers))
    ) as engine:
        router = await routers.start(
            *build_backend_manifests("demo", engine), cors_allow_origin=(APP_ORIGIN,)
        )
        response = await router.send_chat(headers={"Origin": origin})
    assert (response.headers.getall(ALLOW_ORIGIN, []), response.headers["Vary"]) == (
        expected,
        "Origin",
    )


async def test_origin_flag_is_normalized(routers):
    router = await routers.spawn("demo", "--cors-allow-origin=HTTPS://App.example:443/")
    assert (await send_preflight(router, APP_ORIGIN)).headers[ALLOW_ORIGIN] == APP_ORIGIN


@pytest.mark.parametrize(
    "origin", ["app.example", f"{APP_ORIGIN}/chat", "https://*.example", f"{APP_ORIGIN},b"]
)
def test_invalid_origin_flag_is_rejected(origin):
    result = CliRunner().invoke(main, ["demo", f"--cors-allow-origin={origin}"])
    assert (result.exit_code, "is not an origin such as" in result.output) == (2, True)
