"""One namespace of a real API server, with the verbs that tests and benchmarks need.

Objects are plain dicts, and kinds are given by name: `await cluster.get("ModelRoute", "chat")`. An
error response raises the product's `ApiError`.
"""

import asyncio
import json
import secrets
import subprocess
from contextlib import asynccontextmanager, suppress

import yaml

from controller.kube.client import KubeClient
from controller.kube.errors import NotFoundError
from controller.kube.resources import ApiResource
from datastore.crd import build_crd
from datastore.kinds import KINDS
from testkit.control_plane import INFERLANE_USER, TEST_USER
from testkit.tools import require_program

_DISCOVERY = {"Accept": "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"}
_RBAC = "rbac.authorization.k8s.io"


def build_rbac_rule(verbs, *resources):
    """Build an RBAC rule for any API group: `build_rbac_rule("get list", "pods", "secrets")`."""
    return {"apiGroups": ["*"], "resources": list(resources), "verbs": verbs.split()}


def get_condition(document, type):
    """Return the object's condition of `type`, or an empty dict."""
    conditions = ((document or {}).get("status") or {}).get("conditions") or ()
    return next((entry for entry in conditions if entry["type"] == type), {})


class Cluster:
    def __init__(self, plane, client, namespace):
        self.plane = plane
        self.client = client
        """The test's own client, without a rate limit. Its writes are not audited."""
        self.namespace = namespace
        self.kubeconfig = self.write_kubeconfig(plane.tokens[INFERLANE_USER])
        """For the code under test: it has every permission, and its writes are audited."""
        self._tester_kubeconfig = self.write_kubeconfig(plane.tokens[TEST_USER])
        self._audit_offset = plane.audit_log.stat().st_size if plane.audit_log.exists() else 0
        self._resources = {}

    @classmethod
    @asynccontextmanager
    async def open(cls, plane, *, crds=True):
        """Create a namespace on `plane`, and install the product's CRDs unless `crds` is false."""
        kubeconfig = plane.write_kubeconfig({"token": plane.tokens[TEST_USER]})
        async with KubeClient.connect(kubeconfig, qps=0, timeout=120) as client:
            cluster = cls(plane, client, f"test-{secrets.token_hex(4)}")
            metadata = {"name": cluster.namespace}
            await cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
            if crds:
                missing = [kind for kind in KINDS if kind.name not in cluster._resources]
                await cluster.install_crds(*map(build_crd, missing))
            yield cluster

    async def apply(self, *documents):
        """Server-side apply dicts or YAML text, and return the last object as stored."""
        stored = None
        for source in documents:
            for document in yaml.safe_load_all(source) if isinstance(source, str) else [source]:
                if document:
                    stored = await self._apply(document)
        return stored

    async def create(self, document):
        resource = await self.get_resource(document["kind"])
        namespace = document["metadata"].get("namespace", self.namespace)
        return await self.client.create(resource, namespace, document)

    async def get(self, kind, name):
        """Return the object, or None if it does not exist."""
        with suppress(NotFoundError):
            return await self.client.get(await self.get_resource(kind), self.namespace, name)

    async def list(self, kind, labels=""):
        return await self.client.list(await self.get_resource(kind), self.namespace, labels=labels)

    async def patch(self, kind, name, body, **options):
        """Send a merge patch, unless `style=` is given. For a status, pass `subresource=`."""
        resource = await self.get_resource(kind)
        return await self.client.patch(resource, self.namespace, name, body, **options)

    async def delete(self, kind, name, **options):
        return await self.client.delete(
            await self.get_resource(kind), self.namespace, name, **options
        )

    async def wait_for(self, kind, name, predicate, timeout=30):
        """Return the object once `predicate(object)` is true. A missing object is None."""
        deadline = asyncio.get_running_loop().time() + timeout
        while not predicate(document := await self.get(kind, name)):
            if asyncio.get_running_loop().time() > deadline:
                state = json.dumps(document and document.get("status"), indent=1)
                raise AssertionError(f"{kind} {name} timed out after {timeout}s. Status: {state}")
            await asyncio.sleep(0.06)
        return document

    async def wait_for_condition(self, kind, name, type, status="True", reason=None, timeout=30):
        """Return the object once it has this condition for its current generation."""

        def has_condition(document):
            current = get_condition(document, type)
            return (
                current.get("status") == status
                and reason in (None, current["reason"])
                and current.get("observedGeneration") == document["metadata"].get("generation")
            )

        return await self.wait_for(kind, name, has_condition, timeout)

    async def run_kubectl(self, *arguments, input=None, check=True):
        """Run kubectl in this namespace. Returns a `CompletedProcess` with text output."""
        command = [
            require_program("kubectl"),
            f"--kubeconfig={self._tester_kubeconfig}",
            *map(str, arguments),
        ]
        command.insert(1, f"--cache-dir={self.plane.directory / 'kubectl-cache'}")
        result = await asyncio.to_thread(
            subprocess.run, command, input=input or "", capture_output=True, text=True
        )
        assert not (check and result.returncode), f"kubectl failed: {result.stderr}"
        return result

    async def install_crds(self, *definitions):
        """Apply CRDs and wait until they are served."""
        await self.apply(*definitions)
        async with asyncio.timeout(60):
            for definition in definitions:
                while definition["spec"]["names"]["kind"] not in self._resources:
                    await asyncio.sleep(0.05)
                    await self._discover()

    async def remove_crd(self, kind):
        name = str(await self.get_resource(kind))
        await self.delete("CustomResourceDefinition", name)
        await self.wait_for("CustomResourceDefinition", name, lambda definition: definition is None)
        async with asyncio.timeout(60):
            while kind in self._resources:
                await asyncio.sleep(0.05)
                await self._discover()

    async def create_token(self, account, *rules):
        """Return a token of the service account `account`, and create the account if needed.

        If `rules` are given, they replace its permissions in this namespace.
        """
        await self.apply(
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": account}}
        )
        if rules:
            await self.grant_rules(account, *rules)
        path = (await self.get_resource("ServiceAccount")).build_path(
            self.namespace, account, "token"
        )
        return (await self.client.request("POST", path, {"spec": {}}))["status"]["token"]

    async def grant_rules(self, account, *rules):
        """Replace the permissions of the service account `account` in this namespace."""
        head = {"apiVersion": f"{_RBAC}/v1", "metadata": {"name": f"granted-to-{account}"}}
        await self.apply(
            {**head, "kind": "Role", "rules": list(rules)},
            {
                **head,
                "kind": "RoleBinding",
                "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": head["metadata"]["name"]},
                "subjects": [{"kind": "ServiceAccount", "name": account}],
            },
        )

    def write_kubeconfig(self, token=None, *, proxy=None):
        """Write a kubeconfig for `token` (default: admin), optionally through a `TcpProxy`."""
        return self.plane.write_kubeconfig(
            {"token": token or self.plane.tokens[INFERLANE_USER]},
            url=proxy and f"https://127.0.0.1:{proxy.port}",
            namespace=self.namespace,
        )

    async def list_writes(self, *resources):
        """Return the audit events of the writes that the code under test attempted here.

        `resources` are such as "pods" or "modelroutes/status"; the default is all except Leases. An
        event has `verb`, `objectRef`, `user`, `requestObject` and `responseStatus`.

        The API server logs a request's arrival before its effect is visible, but its completion
        after. So this waits for every received request to complete, and lists them in order of
        arrival.
        """

        def is_selected(target):
            name = "/".join(filter(None, (target.get("resource"), target.get("subresource"))))
            selected = name in resources if resources else name != "leases"
            return selected and target.get("namespace") == self.namespace

        def read_events(stage):
            with self.plane.audit_log.open("rb") as log:
                log.seek(self._audit_offset)
                events = [json.loads(line) for line in log if line.endswith(b"\n")]
            return {
                event["auditID"]: event
                for event in events
                if (event["stage"] == "RequestReceived") == (stage == "arrived")
                and is_selected(event.get("objectRef", {}))
            }

        arrived = read_events("arrived")
        async with asyncio.timeout(60):
            while arrived.keys() - (ended := read_events("ended")).keys():
                await asyncio.sleep(0.01)
        return [ended[request] for request in arrived]

    async def clear(self):
        """Delete the product's objects and the pods, which a cluster-wide watch would list."""
        for kind in (*(kind.name for kind in KINDS), "Pod"):
            path = (await self.get_resource(kind)).build_path(self.namespace)
            await self.client.request("DELETE", path, {"gracePeriodSeconds": 0})
        for adapter in await self.list("ModelAdapter"):  # No controller removes the finalizers.
            with suppress(NotFoundError):
                name = adapter["metadata"]["name"]
                await self.patch("ModelAdapter", name, {"metadata": {"finalizers": None}})

    async def get_resource(self, kind):
        if kind not in self._resources:
            await self._discover()
        return self._resources[kind]

    async def _apply(self, document):
        resource, metadata = await self.get_resource(document["kind"]), document["metadata"]
        path = resource.build_path(metadata.get("namespace", self.namespace), metadata["name"])
        return await self.client.request(
            "PATCH",
            f"{path}?fieldManager=test&force=true&fieldValidation=Strict",
            document,
            {"Content-Type": "application/apply-patch+yaml"},
        )

    async def _discover(self):
        resources = {}
        for root in ("/apis", "/api"):  # The core group is last, so its Event kind wins.
            for group in (await self.client.request("GET", root, None, _DISCOVERY))["items"]:
                for version in reversed(group["versions"]):
                    api_version = f"{group['metadata'].get('name', '')}/{version['version']}"
                    for entry in version.get("resources", ()):
                        kind, namespaced = (
                            entry["responseKind"]["kind"],
                            entry["scope"] != "Cluster",
                        )
                        resources[kind] = ApiResource(
                            api_version.lstrip("/"), kind, entry["resource"], namespaced
                        )
        self._resources = resources
