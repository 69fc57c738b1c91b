"""The containers of one pod and the status that a kubelet would report, without I/O."""

from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import sha256


def is_bad_image(image):
    return "bad" in image


@dataclass
class _ContainerState:
    image: str = ""  # The image that was last started.
    start_count: int = 0
    running: bool = False
    pulling_image: str = ""


class PodSandbox:
    """As in a real kubelet, an image change stops the container, and a pull always completes."""

    def __init__(self, pod, ip="127.0.0.1", is_bad=is_bad_image):
        self.ip = ip
        self.healthy = True  # The readiness probe passes.
        self.failed = False
        self._uid = pod["metadata"]["uid"]
        self._bad = is_bad
        self._containers = {spec["name"]: _ContainerState() for spec in pod["spec"]["containers"]}

    @property
    def running(self):
        return not self.failed and all(container.running for container in self._containers.values())

    def has_current_images(self, pod):
        return all(
            self._containers[c["name"]].image == c["image"] for c in pod["spec"]["containers"]
        )

    def pull_images(self, pod):
        """Stop outdated containers and pull their images. Return whether any pull started."""
        pull_started = False
        for spec in pod["spec"]["containers"]:
            container = self._containers[spec["name"]]
            done = container.running and container.image == spec["image"]
            busy = container.pulling_image and not self._bad(container.pulling_image)
            if not (done or busy or container.pulling_image == spec["image"]):
                container.running, container.pulling_image, pull_started = (
                    False,
                    spec["image"],
                    True,
                )
        return pull_started

    def start(self):
        for container in self._containers.values():
            if container.pulling_image and not self._bad(container.pulling_image):
                container.image, container.pulling_image = container.pulling_image, ""
                container.start_count += 1
                container.running = True

    def crash(self):
        for container in self._containers.values():
            container.running = False

    def build_status(self, pod, now):
        """Build the pod's full status. Conditions that other writers own are preserved."""
        timestamp = datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        stored = pod.get("status", {})
        conditions = {entry["type"]: entry for entry in stored.get("conditions", ())}
        containers_ready = self.running and self.healthy
        gates = (gate["conditionType"] for gate in pod["spec"].get("readinessGates", ()))
        gates_open = all(conditions.get(gate, {}).get("status") == "True" for gate in gates)
        owned_conditions = {
            "ContainersReady": containers_ready,
            "Ready": containers_ready and gates_open,
        }
        for name, is_true in owned_conditions.items():
            if conditions.get(name, {}).get("status") != str(is_true):
                conditions[name] = {
                    "type": name,
                    "status": str(is_true),
                    "lastProbeTime": None,
                    "lastTransitionTime": timestamp,
                }
        started = all(container.start_count for container in self._containers.values())
        return stored | {
            "phase": "Failed" if self.failed else "Running" if started else "Pending",
            "podIP": self.ip,
            "podIPs": [{"ip": self.ip}],
            "conditions": list(conditions.values()),
            "containerStatuses": [
                self._build_container_status(spec) for spec in pod["spec"]["containers"]
            ],
        }

    def _build_container_status(self, spec):
        name, container = spec["name"], self._containers[spec["name"]]
        if self.failed:
            state = {"terminated": {"exitCode": 1, "startedAt": None, "finishedAt": None}}
        elif container.running:
            state = {"running": {"startedAt": None}}
        elif container.pulling_image and self._bad(container.pulling_image):
            message = f'Back-off pulling image "{container.pulling_image}"'
            state = {"waiting": {"reason": "ImagePullBackOff", "message": message}}
        else:
            state = {"waiting": {"reason": "ContainerCreating"}}
        status_entry = {
            "name": name,
            "image": container.image or spec["image"],
            "imageID": container.image and f"sha256:{sha256(container.image.encode()).hexdigest()}",
            "ready": "running" in state and self.healthy,
            "restartCount": max(0, container.start_count - 1),
            "state": state,
            "lastState": {},
        }
        if container.start_count:
            status_entry["containerID"] = f"test://{self._uid}-{name}-{container.start_count}"
        return status_entry
