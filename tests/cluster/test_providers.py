"""Providers and their Secrets on a real API server."""

import asyncio
import json
import logging
from contextlib import asynccontextmanager

import pytest
from prometheus_client import CollectorRegistry

from controller.kube.client import KubeClient
from controller.kube.errors import ApiError
from controller.metrics import ControllerMetrics
from controller.routing.cluster import ClusterSource
from controller.routing.table import RoutingTable
from datastore.meta import Key
from datastore.store import Store
from testkit.cluster import build_rbac_rule, get_condition
from testkit.manifests import build_model_route, build_provider, build_provider_secret

KIND = "ExternalModelProvider"


@asynccontextmanager
async def run_cluster_source(cluster, kubeconfig=None):
    store, metrics = Store(), ControllerMetrics(CollectorRegistry())
    async with KubeClient.connect(kubeconfig or cluster.kubeconfig) as client:
        table = RoutingTable(store, metrics)
        source = ClusterSource(client, table, metrics, namespace=cluster.namespace)
        task = asyncio.create_task(source.run())
        try:
            await asyncio.wait_for(source.synced.wait(), 30)
            yield store
        finally:
            task.cancel()
            await asyncio.wait([task])


async def test_status_and_routing_follow_secret_without_exposing_it(cluster, caplog):
    caplog.set_level(logging.DEBUG)
    rules = [{"targetModels": [{"externalModelProviderName": "hosted"}]}]
    await cluster.apply(
        build_provider("hosted", secret="key"), build_model_route("chat", rules=rules)
    )
    steps = [
        (build_provider_secret("key", " sk-one\n"), "CredentialResolved", "sk-one"),
        (build_provider_secret("key", "sk-one", key="other"), "CredentialKeyNotFound", None),
        (build_provider_secret("key", "sk-one\r\nx: y"), "CredentialInvalid", None),
        (build_provider_secret("key", ""), "CredentialKeyNotFound", None),
        (build_provider_secret("key", "sk-two"), "CredentialResolved", "sk-two"),
        (build_provider_secret("key", "sk-two", labelled=False), "CredentialNotFound", None),
    ]
    async with run_cluster_source(cluster) as store:
        await cluster.wait_for_condition(KIND, "hosted", "Ready", "False", "CredentialNotFound")
        for secret, reason, credential in steps:
            await cluster.apply(secret)
            status = str(credential is not None)
            stored = await cluster.wait_for_condition(
                KIND, "hosted", "CredentialsResolved", status, reason
            )

            assert get_condition(stored, "Ready")["reason"] == ("Ready" if credential else reason)
            assert store.providers[Key(cluster.namespace, "hosted")].credential == credential
            await cluster.wait_for_condition("ModelRoute", "chat", "Ready", status)
            output = json.dumps(stored) + caplog.text + repr(store.providers)
            assert "sk-one" not in output
            assert "sk-two" not in output


async def test_invalid_or_deleted_provider_is_removed_from_store(cluster):
    async with run_cluster_source(cluster) as store:
        await cluster.apply(build_provider("open"))
        await cluster.wait_for_condition(
            KIND, "open", "CredentialsResolved", "True", "CredentialNotRequired"
        )
        assert store.providers

        await cluster.apply(
            build_provider("open", headers={"Cookie": "a=b"}), build_provider("other")
        )
        stored = await cluster.wait_for_condition(
            KIND, "open", "Ready", "False", "ConfigurationInvalid"
        )
        assert "spec.headers.Cookie" in get_condition(stored, "Ready")["message"]

        await cluster.delete(KIND, "other")
        await cluster.apply(build_provider("last"))
        await cluster.wait_for_condition(KIND, "last", "Ready")
        assert [key.name for key in store.providers] == ["last"]


async def test_router_without_secret_or_provider_access_becomes_ready(cluster):
    token = await cluster.create_token(
        "narrow",
        build_rbac_rule("get list watch", "pods", "modelroutes", "modelservers"),
        build_rbac_rule("get create update", "leases"),
    )
    await cluster.apply(build_model_route("chat"), build_provider("hosted"))

    async with run_cluster_source(cluster, cluster.write_kubeconfig(token)) as store:
        assert store.list_model_names() == ["chat"]
        assert not store.providers


async def test_api_server_rejects_plain_http_provider(cluster):
    with pytest.raises(ApiError, match="use a ModelServer"):
        await cluster.create(build_provider("inside", url="http://llm.team.svc:8000"))
