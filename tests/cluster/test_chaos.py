"""One round of the chaos benchmark, and a check that its validator detects corrupt responses."""

import re

import aiohttp
import pytest

from datastore.crd import build_crd
from datastore.kinds import KINDS
from testkit.chaos.report import MEMORY_ROW_TITLE
from testkit.chaos.responses import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from testkit.chaos.schedule import ChaosRunner
from testkit.chaos.traffic import RequestShape, TrafficGenerator
from testkit.router import BufferedResponse

ERROR = b'data: {"error": {"message": "the engine died"}}\n\n'


async def test_no_covered_request_is_lost_to_any_fault(bare_cluster, engines, routers, tmp_path):
    await bare_cluster.install_crds(*map(build_crd, KINDS))

    result = await ChaosRunner(bare_cluster, engines, routers, tmp_path).run(requests=0)

    assert result.stats.examples == {}
    # Halfway through one round, a replica has not warmed up yet.
    assert [
        row for row in result.build_rows() if not row.met and row.title != MEMORY_ROW_TITLE
    ] == []


@pytest.mark.parametrize(
    "shape",
    [
        RequestShape(CHAT, True, 24, "usage"),
        RequestShape(COMPLETIONS, True, 24, "usage"),
        RequestShape(RESPONSES, True, 24),
        RequestShape(MESSAGES, True, 32),
    ],
    ids=lambda shape: shape.path,
)
async def test_validator_rejects_every_corrupted_stream(engines, shape):
    engine, traffic = await engines.start(), TrafficGenerator([])
    await traffic.record_references(engine.url)
    async with aiohttp.request(
        "POST", engine.url + shape.path, json=shape.build_body(5)
    ) as response:
        body = await response.read()
    events = re.findall(rb".+?\n\n", body, re.DOTALL)

    def is_valid(*events):
        before = traffic.stats.failures.total()
        traffic.check_response(shape, BufferedResponse(200, {}, b"".join(events)))
        return traffic.stats.failures.total() == before

    assert is_valid(body)
    assert not is_valid(*events[:10], *events[11:])
    assert not is_valid(*events[:11], *events[10:])
    assert not is_valid(*events[:-1])
    assert not is_valid(re.sub(rb'(completion|output)_tokens":', rb"\g<0>1", body))
    assert not is_valid(*events[:10], *events[11:15], ERROR)
    assert is_valid(*events[:10], ERROR) != shape.covered
    if shape.path != MESSAGES:  # It sends its id only once.
        assert not is_valid(body.replace(b'"id":"', b'"id":"other', 1))
