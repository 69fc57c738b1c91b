"""Watches Volcano's PodGroup CRD, which may be installed, upgraded or removed at any time."""

import asyncio
from typing import Any

from controller.kube.informer import Informer
from controller.kube.resources import ApiResource, Json
from controller.runtime.children import ChildClient
from controller.runtime.controller import Controller
from controller.runtime.manager import Manager
from controller.workloads.serving import names
from controller.workloads.serving.pod_groups import POD_GROUPS
from controller.workloads.serving.snapshot import ServingChild, VolcanoSupport
from datastore.meta import Key

_CRDS = ApiResource(
    "apiextensions.k8s.io/v1",
    "CustomResourceDefinition",
    "customresourcedefinitions",
    namespaced=False,
)
_CRD = Key("", str(POD_GROUPS))


class VolcanoWatch:
    """Registers PodGroups as children of the controller while their CRD is served."""

    def __init__(self, manager: Manager, controller: Controller[Any]) -> None:
        self._manager = manager
        self._controller = controller
        self._changed = asyncio.Event()
        self._crd = Informer(
            manager.client,
            _CRDS,
            _parse_support,
            manager.metrics,
            fields=f"metadata.name={_CRD.name}",
        )
        self._crd.on_change(lambda *_: self._changed.set())
        self._crd.on_reset(controller.enqueue_all)
        self.pod_groups: ChildClient[ServingChild] | None = None

    @property
    def support(self) -> VolcanoSupport:
        return self._crd.get(_CRD) or VolcanoSupport.ABSENT

    @property
    def synced(self) -> bool:
        """Whether the cache is complete. Until then, a PodGroup missing from it may still exist."""
        if self.support is VolcanoSupport.ABSENT:
            return self._crd.synced.is_set()
        return self.pod_groups is not None and self.pod_groups.informer.synced.is_set()

    @property
    def problem(self) -> str | None:
        return self._crd.problem or (self.pod_groups.informer.problem if self.pod_groups else None)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._crd.run())
            while True:
                await self._changed.wait()
                self._changed.clear()
                if self.support is not VolcanoSupport.ABSENT:
                    pod_groups = self.pod_groups = self._create_children()
                    self._controller.owns(pod_groups)
                    watch = group.create_task(pod_groups.informer.run())
                    await self._changed.wait()
                    watch.cancel()
                    self._controller.remove_owned(pod_groups)
                    self.pod_groups = None
                self._controller.enqueue_all()

    def _create_children(self) -> ChildClient[ServingChild]:
        manager, options = self._manager, self._manager.options
        informer = Informer(
            manager.client,
            POD_GROUPS,
            ServingChild.parse,
            manager.metrics,
            namespace=options.namespace,
            labels=names.NAME,
        )
        informer.on_reset(self._controller.enqueue_all)
        return ChildClient(manager.client, informer, options.expectation_timeout)


def _parse_support(crd: Json) -> VolcanoSupport | None:
    conditions = (crd.get("status") or {}).get("conditions") or ()
    established = any(c["type"] == "Established" and c["status"] == "True" for c in conditions)
    if not established or crd["metadata"].get("deletionTimestamp"):
        return None
    for version in crd["spec"]["versions"]:
        if version["served"] and POD_GROUPS.api_version.endswith(f"/{version['name']}"):
            spec = version["schema"]["openAPIV3Schema"].get("properties", {}).get("spec", {})
            declared = "subGroupPolicy" in spec.get("properties", {})
            return VolcanoSupport.SUBGROUPS if declared else VolcanoSupport.GANGS
    return None
