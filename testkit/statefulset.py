"""AdvancedStatefulSet manifest builders and waiters."""

from copy import deepcopy

from datastore.workloads.statefulset import ADVANCED_STATEFUL_SET
from testkit.cluster import get_condition
from testkit.fake_cluster import apply_patch
from testkit.manifests import build_manifest

KIND = ADVANCED_STATEFUL_SET.name
HOOK = {"labelsHandler": {"example.com/held": "true"}}


def build_spec_patch(image=None, env=None, labels=None, rolling=None, **spec):
    """Build a merge patch for a spec, with short names for deeply nested fields."""
    spec["template"] = deepcopy(spec.get("template", {}))
    if image:
        variables = {"env": [{"name": "MODE", "value": env}]} if env else {}
        containers = [{"name": "engine", "image": image, **variables}]
        spec["template"].setdefault("spec", {}).setdefault("containers", containers)
    if labels:
        spec["template"].setdefault("metadata", {})["labels"] = labels
    if rolling:
        spec["updateStrategy"] = {"rollingUpdate": rolling}
    return spec


def build_stateful_set(name="web", image="engine:1", **options):
    """Four pods under Parallel with no drain, plus `options` (see `build_spec_patch`)."""
    spec = {
        "replicas": 4,
        "drainSeconds": 0,
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": {"app": name}},
        "template": {"metadata": {"labels": {"app": name}}},
    }
    return build_manifest(
        ADVANCED_STATEFUL_SET, name, deepcopy(apply_patch(spec, build_spec_patch(image, **options)))
    )


def build_in_place_strategy(grace=0, **rolling):
    strategy = {"inPlaceUpdateStrategy": {"gracePeriodSeconds": grace}} if grace else {}
    return {"podUpdatePolicy": "InPlaceIfPossible", **strategy, **rolling}


def build_claim_template(name="weights"):
    resources = {"requests": {"storage": "1Gi"}}
    spec = {"accessModes": ["ReadWriteOnce"], "resources": resources}
    return {"metadata": {"name": name}, "spec": spec}


async def edit_stateful_set(cluster, name="web", **options):
    return await cluster.patch(KIND, name, {"spec": build_spec_patch(**options)})


async def wait_until_rolled_out(cluster, name="web"):
    """Wait until the set has exactly its pods, all updated and available. Returns its status."""

    def is_rolled_out(document):
        status, replicas = document.get("status", {}), document["spec"]["replicas"]
        return (
            get_condition(document, "Available").get("observedGeneration")
            == document["metadata"]["generation"]
            and status.get("updatedAvailableReplicas") == status["replicas"] == replicas
        )

    return (await cluster.wait_for(KIND, name, is_rolled_out))["status"]


async def list_names(cluster, kind):
    return [document["metadata"]["name"] for document in await cluster.list(kind)]
