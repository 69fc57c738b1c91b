"""Every kind that has a CRD. `crds`, `check` and the webhook all work from this list."""

from typing import Any

from datastore.adapter import MODEL_ADAPTER
from datastore.kind import Kind
from datastore.provider import EXTERNAL_MODEL_PROVIDER
from datastore.route import MODEL_ROUTE
from datastore.server import MODEL_SERVER
from datastore.workloads.serving import MODEL_SERVING
from datastore.workloads.statefulset import ADVANCED_STATEFUL_SET

KINDS: tuple[Kind[Any], ...] = (
    MODEL_ROUTE,
    MODEL_SERVER,
    EXTERNAL_MODEL_PROVIDER,
    MODEL_SERVING,
    ADVANCED_STATEFUL_SET,
    MODEL_ADAPTER,
)
