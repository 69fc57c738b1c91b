"""In-place image updates: what may change in a running pod, and how to detect completion.

The kubelet does not acknowledge a new image. So each container's status is recorded on the pod
before the update, and later statuses are compared with it.
"""

from collections.abc import Collection, Mapping

import msgspec

from controller.kube.resources import Json
from controller.workloads.canonical import canonicalize
from controller.workloads.pods import WorkloadContainer, WorkloadPod


class LastContainerStatus(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """A container's status just before its image changed."""

    image_id: str = msgspec.field(name="imageID", default="")
    container_id: str = msgspec.field(name="containerID", default="")
    skipped_images: tuple[str, ...] = ()
    """Earlier target images. The kubelet may still be pulling one, and will start it briefly."""
    image: str = ""
    """The spec's image when that container started, if known."""


def get_images(pod_spec: Json) -> dict[str, str]:
    """Return the images by container name. Init containers are part of the immutable spec."""
    return {container["name"]: container.get("image") or "" for container in pod_spec["containers"]}


def get_immutable_spec(pod_spec: Json) -> Json:
    """Return the canonical `pod_spec` without images: the part that a running pod cannot change."""
    containers = [container | {"image": None} for container in pod_spec["containers"]]
    return canonicalize(pod_spec | {"containers": containers})


def build_images_patch(images: Mapping[str, str]) -> Json:
    """Return a strategic merge patch that sets `images`. Empty if there are none."""
    containers = [{"name": name, "image": image} for name, image in images.items()]
    return {"spec": {"containers": containers}} if containers else {}


def find_pending_containers(
    pod: WorkloadPod, last_statuses: Mapping[str, LastContainerStatus]
) -> dict[str, LastContainerStatus]:
    """Return the entries of `last_statuses` whose containers do not run their new image yet."""
    return {
        container.name: last_statuses[container.name]
        for container in pod.containers
        if container.name in last_statuses
        and not _runs_new_image(container, last_statuses[container.name])
    }


def record_container_statuses(
    pod: WorkloadPod, pending: Mapping[str, LastContainerStatus], changed_names: Collection[str]
) -> dict[str, LastContainerStatus]:
    """Return the statuses to store with an image change to the containers in `changed_names`.

    `pending` are the unfinished containers of the previous update.
    """
    return dict(pending) | {
        container.name: _build_last_status(container, pending.get(container.name))
        for container in pod.containers
        if container.name in changed_names
    }


def _build_last_status(
    container: WorkloadContainer, pending: LastContainerStatus | None
) -> LastContainerStatus:
    if pending is None and container.image_id:
        return LastContainerStatus(
            container.image_id, container.container_id, image=container.image
        )
    previous = pending or LastContainerStatus()
    skipped = (*previous.skipped_images[-4:], _normalize_image_name(container.image))
    image = previous.image if previous.container_id == container.container_id else ""
    return LastContainerStatus(container.image_id, container.container_id, skipped, image)


def _runs_new_image(container: WorkloadContainer, last_status: LastContainerStatus) -> bool:
    if container.stopped or not container.reported_image:
        return False
    reported = _normalize_image_name(container.reported_image)
    if reported == _normalize_image_name(container.image):
        return True
    if (container.image, container.container_id) == (last_status.image, last_status.container_id):
        return True  # The edit was reverted before the kubelet saw it, so nothing restarts.
    if reported in last_status.skipped_images:
        return False
    # A runtime may report an image under any of its tags. If both tags have one digest, only a new
    # container ID indicates the update.
    restarted = last_status.container_id not in ("", container.container_id)
    return restarted or container.image_id not in ("", last_status.image_id)


def _normalize_image_name(image: str) -> str:
    """Map equivalent names, such as `nginx` and `docker.io/library/nginx:latest`, to one form."""
    image = image.removeprefix("docker.io/").removeprefix("library/")
    return image if ":" in image.rpartition("/")[2] else f"{image}:latest"
