import pytest

from controller.runtime.expectations import Expectations
from controller.workloads.budget import (
    compute_disruption_budget,
    resolve_max_unavailable,
    resolve_partition,
)
from controller.workloads.history import compute_content_hash


@pytest.mark.parametrize(
    ("value", "desired", "max_unavailable", "partition"),
    [(2, 5, 2, 2), ("50%", 5, 2, 3), ("30%", 5, 1, 2), ("10%", 4, 1, 1), ("7%", 100, 7, 7)],
)
def test_max_unavailable_rounds_down_to_at_least_one_and_partition_up(
    value, desired, max_unavailable, partition
):
    assert (resolve_max_unavailable(value, desired), resolve_partition(value, desired)) == (
        max_unavailable,
        partition,
    )


@pytest.mark.parametrize(
    ("existing", "in_flight", "expected"), [(4, 0, 2), (4, 1, 1), (3, 0, 1), (3, 3, 0), (5, 0, 3)]
)
def test_missing_and_unready_units_consume_budget(existing, in_flight, expected):
    assert (
        compute_disruption_budget(
            existing=existing, desired=4, max_unavailable=2, in_flight=in_flight
        )
        == expected
    )


def test_expectation_is_pending_until_cache_has_latest_write():
    cache = ["9"]
    expectations = Expectations(lambda: cache[0])
    expectations.expect_write("a", "12")
    expectations.expect_write("a", "10")
    assert not expectations.is_pending("b")
    cache[0] = "11"
    assert expectations.is_pending("a")
    cache[0] = "12"
    assert not expectations.is_pending("a")


def test_expectation_expires():
    now = [0]
    expectations = Expectations(lambda: "1", timeout=300, clock=lambda: now[0])
    expectations.expect_write("a", "2")
    now[0] = 299
    assert expectations.is_pending("a")
    now[0] = 300
    assert not expectations.is_pending("a")


def test_content_hash_is_stable_and_ignores_key_order():
    assert (
        compute_content_hash({"b": [2], "a": 1})
        == compute_content_hash({"a": 1, "b": [2]})
        == "0855bfc20e"
    )
