"""A custom kind unique to one test, which can therefore install, change and remove its CRD."""

import secrets

from controller.kube.resources import ApiResource

_ANY_OBJECT = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


class WidgetKind:
    def __init__(self):
        suffix = secrets.token_hex(4)
        self.kind = f"Widget{suffix}"
        self.resource = ApiResource("example.com/v1", self.kind, f"widgets{suffix}")

    def build_crd(self, status=_ANY_OBJECT):
        schema = {"type": "object", "properties": {"spec": _ANY_OBJECT, "status": status}}
        version = {
            "name": "v1",
            "served": True,
            "storage": True,
            "subresources": {"status": {}},
            "schema": {"openAPIV3Schema": schema},
        }
        return {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": str(self.resource)},
            "spec": {
                "group": self.resource.group,
                "names": {"kind": self.kind, "plural": self.resource.plural},
                "scope": "Namespaced",
                "versions": [version],
            },
        }

    def build_object(self, name):
        return {"apiVersion": "example.com/v1", "kind": self.kind, "metadata": {"name": name}}
