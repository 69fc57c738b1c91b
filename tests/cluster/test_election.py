import asyncio

import pytest

from controller.kube.client import KubeClient
from controller.runtime.election import LeaderElector
from datastore.meta import Key
from testkit.background import InspectableMetrics, stop_task
from testkit.cluster import build_rbac_rule
from testkit.tcp_proxy import TcpProxy
from testkit.wait import wait_until


@pytest.fixture
def running_names():
    """The names of the candidates whose runnable is running."""
    return []


@pytest.fixture
def start_candidate(cluster, background, running_names):
    async def start(name, kubeconfig=None, duration=3, **limits):
        async def run_as_leader():
            assert not running_names, f"{name} started while {running_names} was still running"
            running_names.append(name)
            try:
                await asyncio.Future()
            finally:
                running_names.remove(name)

        connection = KubeClient.connect(kubeconfig or cluster.kubeconfig, **limits)
        client, metrics = await background.enter_manager(connection), InspectableMetrics()
        election = LeaderElector(
            client, Key(cluster.namespace, "test"), metrics, lease_duration=duration
        )
        election.task, election.metrics = background.start(election.run(run_as_leader)), metrics
        return election

    return start


async def test_one_of_simultaneous_candidates_leads_and_renews(
    cluster, start_candidate, running_names
):
    candidates = [await start_candidate(name, duration=8, qps=0.001, burst=1) for name in "abc"]

    async def has_renewed_twice():
        return [write["verb"] for write in await cluster.list_writes("leases")].count("update") > 1

    await wait_until(has_renewed_twice)
    [leader] = [candidate for candidate in candidates if candidate.is_leader]
    assert len(running_names) == 1
    assert (await cluster.get("Lease", "test"))["spec"]["holderIdentity"] == leader.identity
    assert sum(candidate.metrics.get_value("leader", lease="test") for candidate in candidates) == 1


async def test_stopped_leader_releases_lease_before_expiry(cluster, start_candidate, running_names):
    first = await start_candidate("a", duration=3600)
    await wait_until(lambda: running_names)
    await start_candidate("b")
    await stop_task(first.task)
    await wait_until(lambda: running_names == ["b"])
    assert (await cluster.get("Lease", "test"))["spec"]["leaseTransitions"] == 1


async def test_partitioned_leader_stops_before_successor_starts_and_can_lead_again(
    cluster, background, start_candidate, running_names
):
    proxy = await background.enter_manager(TcpProxy(cluster.plane.port))
    await start_candidate("a", cluster.write_kubeconfig(proxy=proxy))
    await wait_until(lambda: running_names)
    second = await start_candidate("b")
    proxy.abort_connections()
    await wait_until(lambda: running_names == ["b"])

    proxy.clear_faults()
    await stop_task(second.task)
    await wait_until(lambda: running_names == ["a"])


async def test_leader_stops_when_lease_has_another_holder(cluster, start_candidate, running_names):
    leader = await start_candidate("a")
    await wait_until(lambda: running_names)
    other_holder = {"holderIdentity": "other", "leaseDurationSeconds": 3600}
    await cluster.patch("Lease", "test", {"spec": other_holder})
    await wait_until(lambda: not running_names)
    await stop_task(leader.task)
    assert (await cluster.get("Lease", "test"))["spec"]["holderIdentity"] == "other"


async def test_forbidden_lease_names_remedy_and_is_acquired_once_granted(
    cluster, start_candidate, running_names, caplog
):
    await start_candidate("a", cluster.write_kubeconfig(await cluster.create_token("candidate")))
    await wait_until(lambda: "grant the verbs get, create and update on leases" in caplog.text)
    assert not running_names
    await cluster.grant_rules("candidate", build_rbac_rule("get create update", "leases"))
    await wait_until(lambda: running_names == ["a"])


async def test_crashing_runnable_stops_election_and_releases_lease(cluster, controller_metrics):
    async def crash():
        raise ValueError("boom")

    election = LeaderElector(cluster.client, Key(cluster.namespace, "test"), controller_metrics)
    with pytest.RaisesGroup(pytest.RaisesExc(ValueError, match="boom")):
        await election.run(crash)
    assert (await cluster.get("Lease", "test"))["spec"]["holderIdentity"] == ""
