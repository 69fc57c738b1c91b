"""Finds the fields of a workload that have no effect, or that Kubernetes does not define.

Pod and claim templates are checked against the client library's models, which may be older than the
cluster. The results are therefore only warnings of `inferlane check`. The models are imported
lazily, because that is slow.
"""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from datastore.spec import FieldPath, Problem
from datastore.workloads.serving import MODEL_SERVING
from datastore.workloads.statefulset import ADVANCED_STATEFUL_SET


def find_ignored_fields(kind: str, body: Mapping[str, Any]) -> Iterator[Problem]:
    for workload in (MODEL_SERVING, ADVANCED_STATEFUL_SET):
        if kind == workload.name and (spec := workload.parse(body).spec):
            for path, cause in spec.find_ignored_fields():
                yield Problem(("spec", *path), f"has no effect: {cause}")


def find_unknown_template_fields(kind: str, body: Mapping[str, Any]) -> Iterator[Problem]:
    """Yield the unknown fields in the pod and claim templates of `body`, which must be valid."""
    if kind == MODEL_SERVING.name:
        for index, role in enumerate(body["spec"]["template"]["roles"]):
            for name in ("entryTemplate", "workerTemplate"):
                path: FieldPath = ("spec", "template", "roles", index, name, "spec")
                yield from _find_unknown_fields(
                    (role.get(name) or {}).get("spec"), "V1PodSpec", path
                )
    elif kind == ADVANCED_STATEFUL_SET.name:
        spec = body["spec"]
        yield from _find_unknown_fields(
            spec["template"]["spec"], "V1PodSpec", ("spec", "template", "spec")
        )
        for index, claim in enumerate(spec.get("volumeClaimTemplates") or ()):
            path = ("spec", "volumeClaimTemplates", index, "spec")
            yield from _find_unknown_fields(claim["spec"], "V1PersistentVolumeClaimSpec", path)


def _find_unknown_fields(value: object, type_name: str, path: FieldPath) -> Iterator[Problem]:
    from kubernetes_asyncio.client import models

    if isinstance(value, list) and type_name.startswith("list["):
        for index, item in enumerate(value):
            yield from _find_unknown_fields(item, type_name[len("list[") : -1], (*path, index))
    elif isinstance(value, dict) and (model := getattr(models, type_name, None)):
        field_types = {
            name: model.openapi_types[field] for field, name in model.attribute_map.items()
        }
        for name, child in value.items():
            if name in field_types:
                yield from _find_unknown_fields(child, field_types[name], (*path, name))
            else:
                suggestions = get_close_matches(name, field_types, n=1)
                hint = f"; did you mean {suggestions[0]!r}?" if suggestions else ""
                yield Problem((*path, name), f"unknown field{hint}")
