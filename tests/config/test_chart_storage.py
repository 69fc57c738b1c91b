"""The volume and the memory of the chart's Valkey, and the upgrade that adds the volume."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from testkit.chart import CHART, RELEASED_CHART_0_2, render_chart
from testkit.limits import build_rate_limit, get_remaining_input, send_completion
from testkit.manifests import build_model_route, build_pod_status
from testkit.router import build_backend_manifests
from testkit.tools import require_program
from testkit.valkey import Valkey
from testkit.wait import wait_until

NAME = "inferlane-valkey"
PASSWORD = "secret"


def get_pod_spec(deployment):
    return deployment["spec"]["template"]["spec"]


def create_valkey(directory, pod_spec):
    [container] = pod_spec["containers"]
    return Valkey(directory, password=PASSWORD, arguments=container["args"])


def run_init_container(pod_spec, source, directory, *, on_sleep=":", **variables):
    """Run the script as the kubelet would, with the shell command `on_sleep` in place of sleep."""
    [container] = pod_spec["initContainers"]
    environment = {entry["name"]: entry.get("value", PASSWORD) for entry in container["env"]}
    environment |= {"SOURCE_HOST": source.host, "SOURCE_PORT": str(source.port), **variables}
    environment["PATH"] = f"{Path(require_program('valkey-server')).parent}:{os.environ['PATH']}"
    script = f"sleep() {{ {on_sleep}; }}\n{container['args'][0].replace('$$', '$')}"
    command = [*container["command"], script]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


@pytest.fixture
async def start_router(routers, engines):
    documents = (
        *build_backend_manifests("demo", await engines.start()),
        build_model_route("demo", **build_rate_limit(100)),
    )
    return lambda valkey: routers.start(*documents, environment=valkey.env, shared_limit_timeout=30)


@pytest.mark.parametrize(
    ("max_memory", "memory_limit", "accepted"),
    [
        ("192mb", "256Mi", True),
        ("193mb", "256Mi", False),
        ("1gb", "1.5Gi", True),
        ("1gb", "1400M", False),
        ("128mb", 268435456, True),
        ("128mb", 134217728, False),
        ("8gb", None, True),
    ],
)
def test_max_memory_must_fit_pod_memory_limit(helm, max_memory, memory_limit, accepted):
    valkey = {"maxMemory": max_memory, "resources": {"limits": {"memory": memory_limit}}}

    result = helm("template", CHART, "--kube-version=1.34.0", values={"valkey": valkey})

    assert (result.returncode == 0) == accepted, result.stderr
    assert ("75% of valkey.resources.limits.memory" in result.stderr) != accepted


@pytest.mark.parametrize(
    ("valkey", "volume", "size"),
    [
        ({}, {"persistentVolumeClaim": {"claimName": NAME}}, "1Gi"),
        ({"maxMemory": "1gb", "resources": {"limits": {"memory": "2Gi"}}}, None, "4Gi"),
        ({"persistence": {"size": "20Gi"}}, None, "20Gi"),
        (
            {"persistence": {"existingClaim": "mine"}},
            {"persistentVolumeClaim": {"claimName": "mine"}},
            None,
        ),
        ({"persistence": {"enabled": False}}, {"emptyDir": {}}, None),
    ],
)
def test_data_directory_is_on_the_configured_volume(helm, valkey, volume, size):
    objects = render_chart(helm, {"valkey": valkey})
    pod_spec = get_pod_spec(objects["Deployment", NAME])
    [container] = pod_spec["containers"]

    assert container["volumeMounts"] == [{"name": "data", "mountPath": container["workingDir"]}]
    own_claim = {"persistentVolumeClaim": {"claimName": NAME}}
    assert pod_spec["volumes"] == [{"name": "data"} | (volume or own_claim)]
    assert pod_spec["securityContext"]["fsGroup"] == 999
    claim = objects.get(("PersistentVolumeClaim", NAME))
    assert (claim and claim["spec"]["resources"]["requests"]["storage"]) == size


async def test_quota_usage_survives_full_valkey_and_sigkill(
    helm, routers, engines, start_router, tmp_path
):
    pod_spec = get_pod_spec(
        render_chart(helm, {"valkey": {"maxMemory": "2mb"}})["Deployment", NAME]
    )
    manifests, engine = tmp_path / "manifests.json", await engines.start()
    manifests.write_text(
        json.dumps(
            [
                *build_backend_manifests("demo", engine)[:2],
                build_model_route("demo", **build_rate_limit(100)),
            ]
        )
    )
    with create_valkey(tmp_path, pod_spec) as valkey, valkey.create_client() as client:
        router = await routers.spawn("serve", f"--manifests={manifests}", environment=valkey.env)
        assert (await send_completion(router, inputs=60)).status == 200
        client.setrange("filler", 4 << 20, "x")
        assert (await send_completion(router, inputs=30)).status == 200

        await router.stop()
        valkey.restart()

        assert await get_remaining_input(await start_router(valkey)) == 10


async def test_upgrade_from_0_2_keeps_old_valkey_until_data_is_copied(
    cluster, helm, background, start_router, tmp_path
):
    flags = "inferlane", f"--namespace={cluster.namespace}"
    background.callback(helm, "uninstall", *flags, kubeconfig=cluster.kubeconfig)
    background.enter_context(cluster.plane.run_controller_manager("deployment", "replicaset"))

    def run_helm(command, *arguments):
        result = helm(command, *flags, *arguments, kubeconfig=cluster.kubeconfig)
        assert result.returncode == 0, result.stderr
        return result.stdout

    async def wait_for_pods(count):
        async def list_pods():
            pods = await cluster.list("Pod")
            return len(pods) == count and sorted(pods, key=lambda pod: "volumes" in pod["spec"])

        return await wait_until(list_pods)

    async def mark_ready(pod):
        await cluster.patch(
            "Pod", pod["metadata"]["name"], build_pod_status(), subresource="status"
        )

    async def wait_for_status(**expected):
        await cluster.wait_for(
            "Deployment", NAME, lambda deployment: expected.items() <= deployment["status"].items()
        )

    run_helm("install", RELEASED_CHART_0_2, "--set=router.replicas=0")
    [old_pod] = await wait_for_pods(1)
    await mark_ready(old_pod)
    await wait_for_status(availableReplicas=1)
    old = background.enter_context(create_valkey(tmp_path, old_pod["spec"]))
    with old.create_client() as client:
        client.config_set("repl-diskless-sync-delay", 0)
        stored = {
            "input": 10,
            "input_limit": 100,
            "seconds": 30 * 86400,
            "updated": client.time()[0],
        }
        client.hset("inferlane:ratelimit:default/demo", mapping=stored)
        client.mset({f"inferlane:response:{index}": "[]" for index in range(5)})

    # This cluster has no default StorageClass, so the new pod waits until the second upgrade.
    assert "valkey.persistence.storageClass=NAME" in run_helm("upgrade", CHART, "--reuse-values")
    await wait_for_status(replicas=2, updatedReplicas=1)
    run_helm("upgrade", CHART, "--reuse-values", "--set=valkey.persistence.storageClass=fast")
    assert (await cluster.get("PersistentVolumeClaim", NAME))["spec"]["storageClassName"] == "fast"
    still_running, new_pod = await wait_for_pods(2)
    assert still_running["metadata"]["uid"] == old_pod["metadata"]["uid"]
    assert (await cluster.get("Deployment", NAME))["spec"]["strategy"]["type"] == "RollingUpdate"
    policy = (await cluster.get("NetworkPolicy", NAME))["spec"]
    valkey_pods = [{"podSelector": policy["podSelector"]}]
    assert policy["egress"][0]["to"] == policy["ingress"][1]["from"] == valkey_pods
    source_host = new_pod["spec"]["initContainers"][0]["env"][0]["value"]
    assert source_host == (await cluster.get("Service", NAME))["spec"]["clusterIP"]

    new = create_valkey(tmp_path, new_pod["spec"])
    copied = run_init_container(new_pod["spec"], old, new.directory, MAX_RESPONSE_RECORDS="3")
    assert copied.returncode == 0, copied.stderr
    background.enter_context(new)
    await mark_ready(new_pod)
    await wait_for_pods(1)
    old.stop()
    new.restart()
    assert await get_remaining_input(await start_router(new)) == 10
    with new.create_client() as client:
        assert len(client.keys("inferlane:response:*")) == 3

    # Until the next upgrade a restart would surge too, and its pod must not share the volume.
    assert (
        run_init_container(new_pod["spec"], new, new.directory, on_sleep="exit 7").returncode == 7
    )
    assert run_init_container(new_pod["spec"], old, new.directory).returncode == 0
    without_source = run_init_container(new_pod["spec"], old, tmp_path)
    assert (without_source.returncode, "Nothing was copied" in without_source.stdout) == (0, True)

    await wait_for_status(replicas=1, updatedReplicas=1)
    run_helm("upgrade", CHART, "--reset-then-reuse-values", "--set=valkey.maxMemory=64mb")
    deployment = await cluster.get("Deployment", NAME)
    assert deployment["spec"]["strategy"] == {"type": "Recreate"}
    assert "initContainers" not in get_pod_spec(deployment)
    run_helm("uninstall")
    claim = await cluster.get("PersistentVolumeClaim", NAME)
    assert "deletionTimestamp" not in claim["metadata"]
