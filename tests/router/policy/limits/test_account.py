"""A replica's share of a limit during an outage."""

import pytest

from router.policy.limits.account import Account
from router.policy.limits.buckets import Quota


def count_admitted(account, tokens, replica_count):
    count = 0
    while account.evaluate_request(tokens, replica_count).granted:
        account.add_unsynced_usage((tokens, 0, 1), replica_count)
        account.in_flight += 1
        count += 1
    return count


@pytest.mark.parametrize(
    ("quota", "tokens", "expected"),
    [
        (Quota(600, 0, 60), 10, 20),
        (Quota(600, 0, 60), 500, 1),  # Larger than the share, but the bucket is full.
        (Quota(600, 0, 60), 601, 0),
        (Quota(0, 0, 60, requests=7), 10, 2),
        (Quota(0, 0, 60, requests=1), 10, 1),
        (Quota(0, 0, 60, in_flight=7), 10, 2),
        (Quota(0, 0, 60, in_flight=1), 10, 1),
    ],
)
def test_each_of_three_replicas_admits_a_third(quota, tokens, expected):
    assert count_admitted(Account("key", quota, lambda: 0), tokens, 3) == expected


def test_share_refills_proportionally_and_refilled_usage_is_not_charged():
    now = 0
    account = Account("key", Quota(600, 0, 60), lambda: now)
    assert count_admitted(account, 10, 2) == 30
    now += 30
    assert count_admitted(account, 10, 2) == 15
    now += 45

    assert account.pop_unsynced_usage() == (75, 0, 0)
