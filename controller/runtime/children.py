"""Reads and writes the child objects of one resource, by owner.

Every write goes through this module, so each is recorded in the expectations.
"""

from contextlib import suppress
from typing import Literal, Protocol

from controller.kube.client import KubeClient
from controller.kube.errors import NotFoundError
from controller.kube.informer import Informer
from controller.kube.resources import Json
from controller.runtime.expectations import Expectations
from controller.runtime.owners import Owner


class ChildObject(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def uid(self) -> str: ...
    @property
    def owner(self) -> Owner | None: ...


class ChildClient[C: ChildObject]:
    """Writes raise `ApiError`. A UID precondition keeps each from affecting a recreated object."""

    def __init__(self, client: KubeClient, informer: Informer[C], timeout: float) -> None:
        self.informer = informer
        self.expectations = Expectations(lambda: informer.resource_version, timeout)
        informer.on_reset(self._handle_relist)
        self._client = client
        self._resource = informer.resource
        self._by_owner = informer.add_index(lambda child: [child.owner.uid] if child.owner else [])

    def list_owned_by(self, owner: Owner) -> list[C]:
        return self._by_owner[owner.uid]

    async def create(self, owner: Owner, manifest: Json, *, strict: bool = False) -> Json:
        """Create a child. With `strict`, an unknown field is rejected instead of dropped."""
        path = self._resource.build_path(owner.namespace) + (
            "?fieldValidation=Strict" if strict else ""
        )
        return self._expect_write(owner, await self._client.request("POST", path, manifest))

    async def dry_run_create(self, owner: Owner, manifest: Json) -> None:
        """Validate `manifest` with a strict dry-run create."""
        path = self._resource.build_path(owner.namespace) + "?dryRun=All&fieldValidation=Strict"
        await self._client.request("POST", path, manifest)

    async def patch(
        self,
        owner: Owner,
        child: C,
        patch: Json,
        *,
        style: Literal["merge", "strategic"] = "merge",
        subresource: str = "",
    ) -> Json:
        """Patch `child`. A `resourceVersion` in the patch's metadata is a precondition."""
        body = patch | {"metadata": patch.get("metadata", {}) | {"uid": child.uid}}
        response = await self._client.patch(
            self._resource, owner.namespace, child.name, body, style=style, subresource=subresource
        )
        return self._expect_write(owner, response)

    async def delete(self, owner: Owner, child: C, *, version: str | None = None) -> bool:
        """Delete `child`. Return False if it was already deleted.

        With a resource `version`, raise `ConflictError` if the child has changed since.
        """
        with suppress(NotFoundError):
            response = await self._client.delete(
                self._resource, owner.namespace, child.name, uid=child.uid, resource_version=version
            )
            self._expect_write(owner, response)
            return True
        return False

    def _handle_relist(self) -> None:
        """A write that the list lacks was lost in an etcd restore, and will never appear."""
        self.expectations.forget_before(self.informer.list_started_at)

    def _expect_write(self, owner: Owner, response: Json) -> Json:
        # Deleting anything but a pod may return a Status, which has no resource version.
        self.expectations.expect_write(owner.uid, response["metadata"].get("resourceVersion", ""))
        return response
