"""The metadata in the response to `GET /v1/models`."""

from testkit.manifests import build_model_route
from testkit.router import build_backend_manifests
from testkit.wait import wait_until


async def test_model_list_has_engine_metadata_and_minimum_context_length(routers, engines):
    long = await engines.start(model="org/real", max_model_len=8192, adapters=("sql",))
    short = await engines.start(model="org/real", max_model_len=2048)
    router = await routers.start(
        *build_backend_manifests("long", long, model="org/real"),
        *build_backend_manifests("short", short, model="org/real")[:-1],
        build_model_route("both", "long", "short", loraAdapters=["sql"]),
        build_model_route("dangling"),
    )
    await wait_until(lambda: all(engine.inventory.models for engine in router.app.fleet.engines))
    entries = (await router.get("/v1/models")).json["data"]
    assert {m["id"]: (m["max_model_len"], m["root"], m["parent"]) for m in entries} == {
        "long": (8192, "org/real", None),
        "both": (2048, "org/real", None),
        "sql": (None, "sql", "both"),
        "dangling": (None, "dangling", None),
    }
    assert (await router.get("/v1/models/both")).json in entries
