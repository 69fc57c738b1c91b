"""`inferlane controller` as a process: leadership, health, and its flags."""

import asyncio
import signal

import pytest
from click.testing import CliRunner

from router.cli.group import main
from testkit.cluster import build_rbac_rule
from testkit.servings import build_model_serving, get_pod_uids, wait_until_unavailable
from testkit.wait import wait_until


async def test_only_leader_reconciles_and_standby_takes_over(cluster, spawn_controller):
    leader = await spawn_controller()
    await leader.wait_for_log("Leading")
    standby = await spawn_controller()
    await cluster.apply(build_model_serving())
    await wait_until_unavailable(cluster, "PodsNotReady")
    await leader.wait_for_log(f"ModelServing {cluster.namespace}/llm: .*Created pod llm-0-decode")
    for replica, expected in ((leader, 1), (standby, 0)):
        assert await replica.get_metric("inferlane_leader") == expected
        assert (await replica.get("/healthz")).status == 200
        assert (await replica.get("/readyz")).status == 200
    assert await standby.get_metric("inferlane_watch_lists_total") == 0

    assert await leader.stop(signal.SIGTERM) == 0
    assert "Traceback" not in leader.stderr
    await cluster.apply(build_model_serving(replicas=2))
    await wait_until_unavailable(cluster, "PodsNotReady")
    assert len(await get_pod_uids(cluster)) == 2


async def test_commands_without_rbac_are_unready_and_name_missing_permissions(
    cluster, spawn_controller, routers
):
    kubeconfig = f"--kubeconfig={cluster.write_kubeconfig(await cluster.create_token('powerless'))}"
    controller, router = await asyncio.gather(
        spawn_controller(kubeconfig),
        routers.spawn("serve", kubeconfig, f"--namespace={cluster.namespace}", ready=False),
    )

    async def wait_for_unready_message(process, expected_message):
        async def has_message():
            response = await process.get("/readyz")
            return response.status == 503 and expected_message in response.json["message"]

        await wait_until(has_message)

    await wait_for_unready_message(router, "pods: grant the verbs list and watch")
    await wait_for_unready_message(controller, "grant the verbs get, create and update on leases")
    await cluster.grant_rules("powerless", build_rbac_rule("get create update", "leases"))
    await wait_for_unready_message(controller, "pods: grant the verbs list and watch")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--workers=0"], "--workers"),
        (["--namespace=a,b"], "not the name of one namespace"),
        (["--backoff-base=5"], "not a duration"),
        (["--backoff-base=2s", "--backoff-max=1s"], "at most --backoff-max"),
        (["--expectation-timeout=0"], "above 0"),
        (["--eviction-tracker-ttl=0"], "above 0"),
        ([f"--webhook-tls-cert-file={__file__}"], "specify both"),
        ([], "no such file"),
    ],
)
def test_invalid_flag_prints_cause_without_traceback(flags, cause, tmp_path):
    result = CliRunner().invoke(main, ["controller", f"--kubeconfig={tmp_path / 'none'}", *flags])
    assert isinstance(result.exception, SystemExit)
    assert result.exit_code != 0
    assert cause in result.output.splitlines()[-1]
