"""ModelServing manifest builders and waiters, and a minimal version of Volcano's PodGroup CRD."""

from controller.kube.errors import ApiError
from controller.kube.resources import PODS
from datastore.workloads.serving import MODEL_SERVING
from testkit.cluster import get_condition
from testkit.manifests import build_manifest
from testkit.wait import wait_until

LABEL = "modelserving.volcano.sh/"


def build_pod_template(image="engine:1", **container):
    return {"spec": {"containers": [{"name": "engine", "image": image, **container}]}}


def build_role(name="decode", replicas=1, workers=0, image="engine:1", **fields):
    templates = {"entryTemplate": build_pod_template(image)}
    if workers:
        templates["workerTemplate"] = build_pod_template(image)
    return {"name": name, "replicas": replicas, "workerReplicas": workers, **templates, **fields}


def build_model_serving(
    *roles, name="llm", by_role=False, rolling=None, strategy=None, template=None, **spec
):
    """`rolling` is the group budget. `strategy` and `template` extend those parts of the spec."""
    spec["template"] = {
        "roles": list(roles) or [build_role()],
        "drainSeconds": 0,
        **(template or {}),
    }
    if by_role:
        spec["rolloutStrategy"] = {"type": "RoleRollingUpdate"}
    if rolling:
        spec.setdefault("rolloutStrategy", {})["rollingUpdateConfiguration"] = rolling
    if strategy:
        spec.setdefault("rolloutStrategy", {}).update(strategy)
    return build_manifest(MODEL_SERVING, name, spec)


def build_pod_group_crd(subgroups=True):
    def build_object_schema(**properties):
        return {"type": "object", "properties": properties}

    def build_map_schema(values):
        return {"type": "object", "additionalProperties": values}

    text, number = {"type": "string"}, {"type": "integer", "minimum": 0}
    topology = build_object_schema(
        mode={**text, "enum": ["hard", "soft"], "default": "hard"},
        highestTierAllowed=number,
        highestTierName=text,
    )
    subgroup = build_object_schema(
        name=text,
        labelSelector=build_object_schema(matchLabels=build_map_schema(text)),
        matchLabelKeys={"type": "array", "items": text},
        subGroupSize={"type": "integer", "minimum": 1, "default": 1},
        minSubGroups={**number, "default": 0},
        networkTopology=topology,
    )
    spec = build_object_schema(
        minMember=number,
        minResources=build_map_schema({"x-kubernetes-int-or-string": True}),
        queue={**text, "default": "default"},
        priorityClassName=text,
        networkTopology=topology,
        **({"subGroupPolicy": {"type": "array", "items": subgroup}} if subgroups else {}),
    )
    schema = {
        "openAPIV3Schema": build_object_schema(spec=spec, status=build_object_schema(phase=text))
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "podgroups.scheduling.volcano.sh"},
        "spec": {
            "group": "scheduling.volcano.sh",
            "scope": "Namespaced",
            "names": {"kind": "PodGroup", "plural": "podgroups"},
            "versions": [{"name": "v1beta1", "served": True, "storage": True, "schema": schema}],
        },
    }


async def wait_until_available(cluster, name="llm"):
    return await cluster.wait_for_condition("ModelServing", name, "Available")


async def wait_until_unavailable(cluster, reason, name="llm"):
    """Wait until Available is False with `reason`, and return its message."""
    document = await cluster.wait_for_condition("ModelServing", name, "Available", "False", reason)
    return get_condition(document, "Available")["message"]


async def get_pod_uids(cluster):
    return {pod["metadata"]["name"]: pod["metadata"]["uid"] for pod in await cluster.list("Pod")}


async def evict_pod(cluster, pod, query="", **eviction):
    """Return "" if the API server allows the eviction, and otherwise its message."""
    body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}, **eviction}
    try:
        await cluster.client.request(
            "POST", PODS.build_path(cluster.namespace, pod, "eviction") + query, body
        )
    except ApiError as error:
        if error.status != 429:
            raise
        return error.message
    return ""


async def wait_for_event(cluster, reason):
    """Wait for an Event with `reason`, and return the first."""

    async def find_event():
        return next((e for e in await cluster.list("Event") if e["reason"] == reason), None)

    return await wait_until(find_event)
