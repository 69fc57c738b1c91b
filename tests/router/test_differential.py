"""Responses through the router equal those of the engine behind it."""

import json

import pytest

from testkit.manifests import with_annotations
from testkit.router import build_backend_manifests
from tests.router.differential import CASES, compare_responses

pytestmark = pytest.mark.compiled_only


@pytest.mark.parametrize(
    ("flavor", "continue_streams", "restore_model_name"),
    [
        ("vllm", False, False),
        ("sglang", False, False),
        ("vllm", True, True),
        ("sglang", True, False),
    ],
)
async def test_simulated_engine_responses_are_unchanged_by_router(
    routers, engines, flavor, continue_streams, restore_model_name
):
    engine = await engines.start(flavor=flavor, prefix_caching=False, max_model_len=4096)
    engine_type = "SGLang" if flavor == "sglang" else "vLLM"
    *documents, route = build_backend_manifests("demo", engine, inferenceEngine=engine_type)
    route = with_annotations(route, continue_streams=str(continue_streams))
    router = await routers.start(*documents, route, restore_model_name=restore_model_name)
    mismatches, statuses = await compare_responses(router, engine.url, "demo")
    assert mismatches == {}
    assert (list(statuses.values()).count(200) > 70, len(engine.requests)) == (True, 2 * len(CASES))


@pytest.mark.timeout(600)  # The first run has to download the engine.
async def test_real_engine_responses_are_unchanged_by_router(routers, real_engine):
    router = await routers.spawn("serve", "--backend", real_engine)
    model = (await router.get("/v1/models")).json["data"][0]["id"]
    mismatches, statuses = await compare_responses(router, real_engine, model)
    assert not mismatches, json.dumps(mismatches)
    assert list(statuses.values()).count(200) > 55, statuses
