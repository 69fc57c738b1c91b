"""Validation of the objects in a manifest file.

In a cluster the API server validates an object's name, labels and structure. For files this module
does, before the spec validation that cluster objects also get.
"""

from base64 import b64decode
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from difflib import get_close_matches
from typing import Annotated, Any
from unicodedata import normalize

from pydantic import AfterValidator, ConfigDict, Field

from datastore.documents import Document
from datastore.endpoints import parse_annotated_endpoints
from datastore.fields import Int64, Labels, Opaque, validate_dns_name
from datastore.gateway.gateway import GATEWAY
from datastore.kind import Kind
from datastore.meta import Key
from datastore.server import ENDPOINTS_ANNOTATION, MODEL_SERVER
from datastore.spec import InvalidSpecError, Problem, Spec, validate


def _normalize_timestamp(text: str) -> str:
    try:
        if (timestamp := datetime.fromisoformat(text)).tzinfo:
            return timestamp.astimezone(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")
    except ValueError, OverflowError:
        pass
    raise ValueError(f"{text!r} is not a time such as 2026-01-31T12:00:00Z")


def _validate_base64(text: str) -> str:
    try:
        b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise ValueError("must be base64; plain text goes under stringData") from None
    return text


class _Metadata(Spec):
    name: Annotated[str, AfterValidator(validate_dns_name)]
    namespace: Annotated[str, AfterValidator(lambda name: validate_dns_name(name or "default"))] = (
        "default"
    )
    uid: str = ""
    generation: Int64 = 0
    creation_timestamp: Annotated[str, AfterValidator(_normalize_timestamp)] = (
        "9999-12-31T23:59:59Z"
    )
    """The default sorts as the newest, as if the object were applied now."""
    deletion_timestamp: str = ""
    labels: Labels = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)
    # Not used, but kubectl prints them.
    deletion_grace_period_seconds: object = None
    finalizers: object = None
    generate_name: object = None
    managed_fields: object = None
    owner_references: object = None
    resource_version: object = None
    self_link: object = None


class _ObjectSchema(Spec):
    api_version: str
    kind: str
    metadata: _Metadata


class _CustomObjectSchema(_ObjectSchema):
    spec: Opaque
    status: object = None


class _PartialBuiltin(Spec):
    """Describes only the fields that are read from a built-in kind."""

    model_config = ConfigDict(extra="ignore")


class _PodCondition(_PartialBuiltin):
    type: str
    status: str


class _ContainerStatus(_PartialBuiltin):
    restart_count: Int64 = 0


class _PodStatus(_PartialBuiltin):
    phase: str = ""
    pod_ip: str = Field(default="", alias="podIP", pattern=r"^[-.:\w]*$")
    conditions: tuple[_PodCondition, ...] = ()
    container_statuses: tuple[_ContainerStatus, ...] = ()


class _PodSchema(_ObjectSchema):
    spec: object = None
    status: _PodStatus | None = None


class _SecretSchema(_ObjectSchema):
    data: dict[str, Annotated[str, AfterValidator(_validate_base64)]] = Field(
        default_factory=dict, repr=False
    )
    string_data: dict[str, str] = Field(default_factory=dict, repr=False)
    immutable: object = None
    type: object = None


class _NamespaceSchema(_ObjectSchema):
    spec: object = None
    status: object = None


_BUILT_IN_SCHEMAS: Mapping[str, type[_ObjectSchema]] = {
    "Pod": _PodSchema,
    "Secret": _SecretSchema,
    "Namespace": _NamespaceSchema,
}


@dataclass(frozen=True, slots=True)
class Manifest:
    """An object of a supported kind, with valid metadata."""

    kind: str
    key: Key
    body: Mapping[str, Any]


def read_manifest(document: Document, custom_kinds: Mapping[str, Kind[Any]]) -> Manifest | None:
    """Validate `document`. Return None for an unsupported kind. Raises `InvalidSpecError`."""
    body = document.data
    if not isinstance(body, dict):
        raise InvalidSpecError([Problem((), "not a manifest: expected apiVersion, kind, metadata")])
    if not _is_supported_kind(body, custom_kinds):
        return None
    name = body["kind"]
    problems: list[Problem] = []
    try:
        metadata = validate(_BUILT_IN_SCHEMAS.get(name, _CustomObjectSchema), body).metadata
    except InvalidSpecError as error:
        # Continue with a placeholder name, so that one run reports every problem.
        problems += error.problems
        metadata = _Metadata(name="x")
    body = body | {"metadata": metadata.model_dump(by_alias=True, exclude_none=True)}
    if name in custom_kinds and isinstance(body.get("spec"), dict):
        problems += custom_kinds[name].find_admission_problems(body)
        problems += _find_octal_numbers(document.children["spec"])
    if name == MODEL_SERVER.name and not problems:
        problems += _find_endpoint_problems(body)
    if problems:
        raise InvalidSpecError(problems)
    namespaced = custom_kinds[name].namespaced if name in custom_kinds else name != "Namespace"
    return Manifest(name, Key(metadata.namespace if namespaced else "", metadata.name), body)


def _find_octal_numbers(spec: Document) -> Iterator[Problem]:
    """Report integers that kubectl parses as octal, except file modes, where that is intended."""
    for path, value in spec.walk(("spec",)):
        decimal = value.get_decimal_value()
        if decimal is not None and path[-1] not in ("mode", "defaultMode"):
            cause = f"the leading zero makes {value.source} octal, so kubectl reads {value.data}"
            yield Problem(path, f"{cause}; write {decimal} or {value.data}")


def _is_supported_kind(body: Mapping[str, object], custom_kinds: Mapping[str, Kind[Any]]) -> bool:
    """Return whether the kind is supported. Raise for a probable typo, to avoid skipping it."""
    name, api_version = body.get("kind"), body.get("apiVersion")
    if not isinstance(name, str):
        if "apiVersion" in body or "metadata" in body:
            raise InvalidSpecError([Problem(("kind",), "is required")])
        return False
    if name in _BUILT_IN_SCHEMAS:
        # Namespaces are read only for Gateways.
        return api_version in ("v1", None) and (name != "Namespace" or GATEWAY.name in custom_kinds)
    if kind := custom_kinds.get(name):
        group, _, version = str(api_version).rpartition("/")
        if group == kind.group and version in (kind.version, *kind.upstream_versions):
            return True
        # Other projects also define Gateway and InferencePool, in groups with similar names.
        is_similar = (
            _find_closest_match(str(api_version), [kind.api_version], 0.6)
            and not kind.upstream_versions
        )
        if api_version is None or group == kind.group or is_similar:
            raise InvalidSpecError([Problem(("apiVersion",), f"must be {kind.api_version}")])
        return False
    group_kinds = [kind for kind in custom_kinds.values() if kind.api_version == api_version]
    names = ["Pod", "Secret"] if api_version == "v1" else [kind.name for kind in group_kinds]
    # The higher cutoff keeps TCPRoute from counting as a typo of HTTPRoute.
    if suggestion := _find_closest_match(
        name, names, 0.88 if any(kind.upstream_versions for kind in group_kinds) else 0.8
    ):
        raise InvalidSpecError([Problem(("kind",), f"unknown kind; did you mean {suggestion!r}?")])
    return False


def _find_closest_match(word: str, candidates: Iterable[str], cutoff: float) -> str | None:
    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    matches = get_close_matches(normalize("NFKC", word).lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def _find_endpoint_problems(body: Mapping[str, Any]) -> Iterator[Problem]:
    try:
        parse_annotated_endpoints(MODEL_SERVER.parse(body))
    except ValueError as error:
        yield Problem(("metadata", "annotations", ENDPOINTS_ANNOTATION), str(error))
