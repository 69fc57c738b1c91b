"""Handles AdmissionReviews: custom resources, validated as by `inferlane check`, and evictions."""

from functools import partial
from typing import Any

import msgspec
import orjson
from aiohttp import web
from prometheus_client import CollectorRegistry, Counter

from controller.kube.resources import Json
from controller.webhook.eviction import EvictionValidator
from datastore.kind import Kind
from datastore.kinds import KINDS
from datastore.meta import Key
from datastore.spec import Problem

# A review contains the old and the new object, each of up to 3 MiB.
_MAX_REVIEW_BYTES = 8 << 20


class _GroupKind(msgspec.Struct):
    kind: str
    group: str = ""


class _AdmissionRequest(msgspec.Struct, rename="camel"):
    uid: str
    kind: _GroupKind
    name: str = ""
    namespace: str = ""
    dry_run: bool = False
    object: Json | None = None
    old_object: Json | None = None


class _AdmissionReview(msgspec.Struct):
    request: _AdmissionRequest


def create_admission_app(
    registry: CollectorRegistry, evictions: EvictionValidator | None = None
) -> web.Application:
    kinds = {(kind.group, kind.name): kind for kind in KINDS}
    reviews = Counter(
        "inferlane_admission_reviews_total",
        "Objects and evictions that the webhook has validated, by result: allowed or refused.",
        ["kind", "result"],
        registry=registry,
    )

    async def validate_resource(http_request: web.Request) -> web.Response:
        request, rejection = await _read_request(http_request), None
        if kind := kinds.get((request.kind.group, request.kind.kind)):
            problems = _validate_object(kind, request)
            reviews.labels(kind.name, "refused" if problems else "allowed").inc()
            rejection = _build_rejection(kind, request.name, problems) if problems else None
        return _build_response(request, rejection)

    async def validate_eviction(
        validator: EvictionValidator, http_request: web.Request
    ) -> web.Response:
        request = await _read_request(http_request)
        # `kubectl drain --dry-run=server` sets dryRun in the Eviction itself.
        options = (request.object or {}).get("deleteOptions")
        dry_run = request.dry_run or bool(isinstance(options, dict) and options.get("dryRun"))
        cause = await validator.validate_eviction(
            Key(request.namespace, request.name), dry_run=dry_run
        )
        reviews.labels("Eviction", "refused" if cause else "allowed").inc()
        # On a 429, as from a PodDisruptionBudget, a drain retries.
        rejection = {"code": 429, "reason": "TooManyRequests", "message": cause}
        return _build_response(request, rejection if cause else None)

    app = web.Application(client_max_size=_MAX_REVIEW_BYTES)
    app.router.add_post("/validate", validate_resource)
    if evictions:
        app.router.add_post("/validate-eviction", partial(validate_eviction, evictions))
    return app


async def _read_request(http_request: web.Request) -> _AdmissionRequest:
    try:
        return msgspec.json.decode(await http_request.read(), type=_AdmissionReview).request
    except msgspec.DecodeError as error:
        raise web.HTTPBadRequest(text=f"not an AdmissionReview: {error}") from None


def _build_response(request: _AdmissionRequest, rejection: Json | None) -> web.Response:
    response = {"uid": request.uid, "allowed": not rejection} | (
        {"status": rejection} if rejection else {}
    )
    review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
    return web.Response(body=orjson.dumps(review), content_type="application/json")


def _validate_object(kind: Kind[Any], request: _AdmissionRequest) -> tuple[Problem, ...]:
    new, old = request.object, request.old_object
    # A stored invalid object must still allow the removal of its finalizers.
    if new is None or (old is not None and old.get("spec") == new.get("spec")):
        return ()
    metadata = new.get("metadata")
    if not isinstance(metadata, dict) or not isinstance(metadata.get("name"), str):
        return (Problem(("metadata", "name"), "is required"),)
    return kind.find_admission_problems(new)


def _build_rejection(kind: Kind[Any], name: str, problems: tuple[Problem, ...]) -> Json:
    """Build a `Status` in the API server's format, so that kubectl prints one line per field."""
    causes = [
        {"reason": "FieldValueInvalid", "field": problem.field, "message": problem.cause}
        for problem in problems
    ]
    return {
        "code": 422,
        "reason": "Invalid",
        "message": "; ".join(map(str, problems)),
        "details": {"group": kind.group, "kind": kind.name, "name": name, "causes": causes},
    }
