"""`--secret-namespaces` on a real API server, for a router that has only Roles on Secrets."""

from contextlib import AsyncExitStack

import pytest

from controller.routing.secret_access import SecretAccess
from router.cli.options import parse_namespaces
from testkit.cluster import Cluster, build_rbac_rule, get_condition
from testkit.manifests import build_provider, build_provider_secret

KIND = "ExternalModelProvider"
RBAC = "rbac.authorization.k8s.io"
SETTING = "--secret-namespaces (chart value router.secretNamespaces)"


async def bind_role(cluster, kind, account_namespace, *rules):
    """Grant `rules` to the service account `router` with a Role or a ClusterRole."""
    name = f"secret-test-{account_namespace}"
    head = {"apiVersion": f"{RBAC}/v1", "metadata": {"name": name}}
    subject = {"kind": "ServiceAccount", "name": "router", "namespace": account_namespace}
    binding = {"roleRef": {"apiGroup": RBAC, "kind": kind, "name": name}, "subjects": [subject]}
    await cluster.apply(
        head | {"kind": kind, "rules": list(rules)}, head | {"kind": f"{kind}Binding"} | binding
    )


async def test_secrets_are_read_only_in_listed_namespaces_and_other_providers_name_the_flag(
    cluster, routers
):
    async with AsyncExitStack() as stack:
        forbidden, unlisted = [
            await stack.enter_async_context(Cluster.open(cluster.plane)) for _ in range(2)
        ]
        stack.push_async_callback(forbidden.clear)
        stack.push_async_callback(unlisted.clear)
        own_namespace, read_secrets = cluster.namespace, build_rbac_rule("list watch", "secrets")
        kinds = "pods", "modelroutes", "modelservers", "modeladapters", "externalmodelproviders"
        write_status = build_rbac_rule("patch", "externalmodelproviders/status")
        await bind_role(
            cluster,
            "ClusterRole",
            own_namespace,
            build_rbac_rule("get list watch", *kinds),
            write_status,
        )
        await bind_role(unlisted, "Role", own_namespace, read_secrets)
        token = await cluster.create_token(
            "router", read_secrets, build_rbac_rule("get create update", "leases")
        )
        for tenant in cluster, forbidden, unlisted:
            await tenant.apply(
                build_provider_secret("key", "sk-one"), build_provider("hosted", secret="key")
            )

        router = await routers.spawn(
            "serve",
            f"--kubeconfig={cluster.write_kubeconfig(token)}",
            f"--secret-namespaces={own_namespace},{forbidden.namespace}",
            environment={"POD_NAMESPACE": own_namespace},
        )

        assert (await router.get("/readyz")).status == 200
        await cluster.wait_for_condition(KIND, "hosted", "Ready")
        assert (
            await router.get_metric(
                "inferlane_watch_objects", resource=f"secrets in {own_namespace}"
            )
            == 1
        )
        status = " ".join((await router.run_command("status")).output.split())
        for tenant, cause in (
            (forbidden, "RBAC forbids"),
            (unlisted, f"add {unlisted.namespace} to"),
        ):
            stored = await tenant.wait_for_condition(KIND, "hosted", "Ready", "False")
            message = get_condition(stored, "Ready")["message"]
            assert cause in message
            assert SETTING in message
            assert message in status
            await router.wait_for_log(f"{KIND} {tenant.namespace}/hosted: Secret .* is not read")

        await bind_role(forbidden, "Role", own_namespace, read_secrets)
        await forbidden.wait_for_condition(KIND, "hosted", "Ready")
        await forbidden.delete("Secret", "key")
        await forbidden.wait_for(
            KIND,
            "hosted",
            lambda stored: "does not exist" in get_condition(stored, "Ready")["message"],
        )


@pytest.mark.parametrize(
    ("flag", "watched_namespace", "expected"),
    [
        ("*", None, [None]),
        ("a,*", "b", ["b"]),
        ("", None, []),
        ("", "a", []),
        ("a, b,a", None, ["a", "b"]),
        ("a,b", "b", ["b"]),
        ("a,b", "c", []),
    ],
)
def test_secrets_are_watched_in_namespaces_that_are_listed_and_watched(
    flag, watched_namespace, expected
):
    access = SecretAccess()
    access.namespaces = parse_namespaces(flag)

    assert access.list_watch_scopes(watched_namespace) == expected
