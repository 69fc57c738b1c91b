"""With `--restore-model-name`, responses carry the model name that the client sent."""

import json
import re

import pytest

from testkit.engine import Reset
from testkit.manifests import build_model_route, with_annotations
from testkit.router import build_backend_manifests
from testkit.wire import build_sized_response, build_write_script, run_scripted_engine
from tests.router.simulator.engine_client import BODIES

MODEL_NAME = 'my "chat" \\1 é'


def find_model_names(response):
    return {
        json.loads(name) for name in re.findall(rb'"model": ?("(?:[^"\\]|\\.)*")', response.body)
    }


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
async def test_every_api_returns_route_model_name(routers, engines, path, stream):
    *backend, _ = build_backend_manifests("demo", await engines.start(model="real"), model="real")
    router = await routers.start(
        *backend, build_model_route("demo", modelName=MODEL_NAME), restore_model_name=True
    )
    assert find_model_names(
        await router.post(path, {"model": MODEL_NAME, "stream": stream} | BODIES[path])
    ) == {MODEL_NAME}


async def test_name_is_restored_for_stored_response_continued_stream_and_adapter(routers, engines):
    engine = await engines.start(model="real", flavor="sglang", adapters=("sql",))
    *backend, _ = build_backend_manifests("demo", engine, model="real", inferenceEngine="SGLang")
    route = with_annotations(
        build_model_route("demo", loraAdapters=["sql"]), continue_streams="true"
    )
    router = await routers.start(*backend, route, restore_model_name=True)
    created = await router.post("/v1/responses", {"model": "demo", "input": "hi"})
    assert find_model_names(await router.get(f"/v1/responses/{created.json['id']}")) == {"demo"}
    for events in (2, 5):  # In the text, and after it.
        engine.inject_fault(Reset(events), times=1)
        assert find_model_names(await router.send_chat("sql", stream=True, max_tokens=4)) == {"sql"}


@pytest.mark.parametrize("size", [10, 3 << 20])
@pytest.mark.parametrize("order", [("model", "data"), ("data", "model")], ids="-".join)
async def test_only_top_level_model_changes_in_response_of_any_size(routers, size, order):
    fields = {"model": "real", "data": [{"model": "real", "text": "x" * size}, {"model": "real"}]}
    document = {name: fields[name] for name in order} | {"usage": {"total_tokens": 1}}
    async with run_scripted_engine(
        build_write_script(build_sized_response(json.dumps(document).encode()))
    ) as engine:
        router = await routers.start(
            *build_backend_manifests("demo", engine), restore_model_name=True
        )
        assert (await router.send_chat()).json == document | {"model": "demo"}
