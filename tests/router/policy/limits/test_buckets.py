import json
import random
from importlib.resources import files
from itertools import product

import pytest

from router.policy.limits.buckets import Buckets, Quota
from router.policy.limits.headers import format_duration
from testkit.valkey import Valkey

PER_MINUTE = Quota(input=600, output=60, seconds=60)
APPLY_ONE_COMMAND = """
local command, now = cjson.decode(ARGV[1]), tonumber(ARGV[2])
local granted, levels = apply_command(KEYS[1], command, now, 'replica:a', 15)
redis.call('PERSIST', KEYS[1])
return cjson.encode({ granted, unpack(levels) })
"""


def test_bucket_refills_linearly_up_to_its_limit():
    buckets = Buckets.create_full(PER_MINUTE, now=0)

    assert buckets.acquire(PER_MINUTE, 600, now=0).granted
    assert not buckets.acquire(PER_MINUTE, 100, now=9).granted
    assert buckets.acquire(PER_MINUTE, 100, now=10.01).granted
    assert buckets.acquire(PER_MINUTE, 0, now=1000).input == 600


def test_negative_output_level_blocks_until_refilled():
    buckets = Buckets.create_full(PER_MINUTE, now=0)
    buckets.charge(0, 180, 0, now=0)

    assert buckets.acquire(PER_MINUTE, 1, now=120)[:3] == (False, 600, 0)
    assert buckets.acquire(PER_MINUTE, 1, now=122).granted


def test_refund_is_capped_at_limit():
    buckets = Buckets.create_full(PER_MINUTE, now=0)
    buckets.acquire(PER_MINUTE, 100, now=0)
    buckets.charge(-100, 0, 0, now=5)

    assert buckets.input == 600


@pytest.mark.parametrize(("limit", "expected_level"), [(600, 100), (1000, 500), (550, 50), (50, 0)])
def test_limit_edit_preserves_usage(limit, expected_level):
    buckets = Buckets.create_full(PER_MINUTE, now=0)
    buckets.acquire(PER_MINUTE, 500, now=0)

    assert buckets.acquire(PER_MINUTE._replace(input=limit), 0, now=0).input == expected_level


@pytest.mark.parametrize("other_limit", [50, 550, 6000])
def test_alternating_limits_conserve_tokens(other_limit):
    buckets = Buckets.create_full(PER_MINUTE, now=0)
    buckets.acquire(PER_MINUTE, 500, now=0)

    for _ in range(3):
        buckets.acquire(PER_MINUTE._replace(input=other_limit), 0, now=0)
        assert buckets.acquire(PER_MINUTE, 0, now=0).input == 100


def test_refilled_bucket_gets_full_limit_increase():
    buckets, lower = Buckets.create_full(PER_MINUTE, now=0), PER_MINUTE._replace(input=50)
    buckets.acquire(PER_MINUTE, 600, now=0)
    buckets.acquire(lower, 0, now=0)

    assert buckets.acquire(PER_MINUTE, 0, now=60).input == 600


def test_lua_script_matches_local_buckets(tmp_path):
    rng = random.Random(7)
    sizes = product((0, 500, 2**32 - 1), (0, 300), (1, 3600), (0, 4), (0, 3))
    quotas = [Quota(*fields) for fields in sizes if any(fields[:2])]
    quota, local, outcomes, now = quotas[0], None, set(), 0
    with Valkey(tmp_path) as valkey, valkey.create_client() as client:
        source = files("router.policy.limits").joinpath("buckets.lua").read_text()
        script = client.register_script(source + APPLY_ONE_COMMAND)
        for _ in range(600):
            is_acquire = local is None or rng.random() < 0.6
            if is_acquire and rng.random() < 0.1:
                quota = rng.choice(quotas)
            amounts = [*rng.choices(range(-50, 200), k=2), rng.choice((0, -1))]
            amounts = [rng.randint(0, 200), 0, 1] if is_acquire else amounts
            now, in_flight = now + rng.randint(0, 2) / 64, rng.randint(0, 3)
            command = ["take" if is_acquire else "charge", *quota, *amounts, in_flight]
            granted, *levels = json.loads(script(["k"], [json.dumps(command), now]))
            local = local or Buckets.create_full(quota, now)
            if is_acquire:
                assert local.acquire(quota, amounts[0], now, in_flight).granted == granted
                outcomes.add(granted)
            else:
                local.charge(*amounts, now)
            local_levels = [local.input, local.output, local.requests]
            assert local_levels == pytest.approx(levels, abs=0.01)

    assert outcomes == {False, True}


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0, "0s"), (0.0161, "17ms"), (0.9995, "1s"), (59.2, "1m0s"), (7384, "2h3m4s")],
)
def test_duration_uses_openai_format(seconds, text):
    assert format_duration(seconds) == text
