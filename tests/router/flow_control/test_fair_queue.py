from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from router.flow_control.fair_queue import FairQueue


def enqueue_items(queue, tenant, count, *, rank=0, start=0, is_boosted=False, cost=1):
    for number in range(start, start + count):
        queue.add(f"{tenant}{number}", rank, tenant, size=1, cost=cost, is_boosted=is_boosted)


def dequeue_items(queue, count):
    predicted, dequeued = list(queue.iter_in_dispatch_order(count)), []
    for _ in range(count):
        dequeued += queue.iter_in_dispatch_order(1)
        queue.dequeue(dequeued[-1])
    assert dequeued == predicted
    return dequeued


def test_lower_sort_key_overtakes_only_within_a_tenant():
    queue = FairQueue()
    for name, key in (("a0", 5), ("b0", 9), ("a1", 1), ("a2", 2)):
        queue.add(name, 0, name[0], size=1, cost=1, sort_key=key)

    assert dequeue_items(queue, 4) == ["a1", "b0", "a2", "a0"]


def test_one_tenant_is_served_in_order_of_arrival():
    queue = FairQueue()
    enqueue_items(queue, "a", 3)

    assert dequeue_items(queue, 3) == ["a0", "a1", "a2"]
    assert not queue


def test_new_tenant_goes_next_regardless_of_the_backlog():
    queue = FairQueue()
    enqueue_items(queue, "flood", 100)
    dequeue_items(queue, 10)
    enqueue_items(queue, "light", 1)

    assert dequeue_items(queue, 1) == ["light0"]


def test_idle_tenant_accumulates_no_credit():
    queue = FairQueue()
    enqueue_items(queue, "a", 100)
    enqueue_items(queue, "b", 1)
    dequeue_items(queue, 50)
    enqueue_items(queue, "b", 10, start=1)

    assert Counter(name[0] for name in dequeue_items(queue, 10)) == {"a": 5, "b": 5}


def test_charge_persists_while_a_tenant_has_no_queued_request():
    queue = FairQueue()
    enqueue_items(queue, "a", 100)
    enqueue_items(queue, "b", 1, cost=10)
    dequeue_items(queue, 2)
    for other_tenant in range(500):
        queue.get_flow(0, str(other_tenant))
    enqueue_items(queue, "b", 1, start=1)

    assert dequeue_items(queue, 10).index("b1") == 9


def test_charge_after_dispatch_delays_a_tenant():
    queue = FairQueue()
    enqueue_items(queue, "a", 10)
    enqueue_items(queue, "b", 10)

    queue.charge(0, "a", 3)
    assert dequeue_items(queue, 3) == ["b0", "b1", "b2"]
    assert dequeue_items(queue, 2) == ["a0", "b3"]


def test_lower_rank_goes_first_regardless_of_usage():
    queue = FairQueue()
    enqueue_items(queue, "low", 1, rank=1)
    enqueue_items(queue, "high", 2, rank=0, cost=1000)

    assert dequeue_items(queue, 3) == ["high0", "high1", "low0"]


def test_boost_overtakes_only_within_a_tenant():
    queue = FairQueue()
    enqueue_items(queue, "a", 2)
    enqueue_items(queue, "b", 2)
    enqueue_items(queue, "b", 2, start=2, is_boosted=True)

    assert dequeue_items(queue, 6) == ["a0", "b2", "a1", "b3", "b0", "b1"]


def test_removed_item_is_never_dequeued():
    queue = FairQueue()
    enqueue_items(queue, "a", 1)
    enqueue_items(queue, "b", 2)
    queue.remove("a0")
    queue.remove("b0")

    assert [(flow.tenant, flow.total_size) for flow in queue.iter_active_flows()] == [("b", 1)]
    assert dequeue_items(queue, 1) == ["b1"]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.dictionaries(st.sampled_from("abcde"), st.integers(1, 500), min_size=2))
def test_backlogged_tenants_never_differ_by_more_than_the_largest_request(costs):
    queue, usage = FairQueue(), dict.fromkeys(costs, 0)
    for tenant in costs:
        enqueue_items(queue, tenant, 200, cost=costs[tenant])

    for name in dequeue_items(queue, 200):
        usage[name[0]] += costs[name[0]]
        assert max(usage.values()) - min(usage.values()) <= max(costs.values())
