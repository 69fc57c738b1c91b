"""The agent workload of the CPU benchmark has the shape that its title states."""

import json
from statistics import fmean

import pytest

from benchmarks.agent_turns import AgentTurns


@pytest.mark.parametrize(("message_count", "size"), [(200, 400_000), (1000, 2_000_000)])
def test_turns_have_stated_size_and_extend_the_previous_history(message_count, size):
    turns = AgentTurns(message_count)
    bodies = list(turns.iter_session())
    histories = [json.loads(body)["messages"] for body in bodies]

    assert fmean(map(len, bodies)) == pytest.approx(size, rel=0.05)
    assert fmean(map(len, histories)) == pytest.approx(message_count, abs=1)
    assert histories[1][:-2] == histories[0]
    assert next(turns.iter_session()) != bodies[0]
