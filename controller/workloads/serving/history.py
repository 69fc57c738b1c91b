"""The roles of each ModelServing revision, and the revision that matches the spec.

Revisions are compared by content, never by name: Kthena's names are hashes of Go structs, which
cannot be computed here, and must not make its pods outdated.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from controller.workloads.canonical import canonicalize
from controller.workloads.history import (
    Revision,
    compute_content_hash,
    find_unused_name,
    sort_oldest_first,
)
from controller.workloads.serving import names
from datastore.spec import InvalidSpecError, validate
from datastore.workloads.serving_role import RolePods, ServingRole

_POD_TEMPLATES = ("entryTemplate", "workerTemplate")
_SETTING_FIELDS = set(ServingRole.model_fields) - set(RolePods.model_fields)
_RECORDED_ALIASES = frozenset(field.alias for field in RolePods.model_fields.values())


@dataclass(frozen=True, slots=True)
class RoleTemplate:
    """One role at one revision."""

    revision: str
    role: RolePods
    hash: str


RoleTemplates = Mapping[str, RoleTemplate]


def compute_role_hash(role: RolePods) -> str:
    """Hash the role's pod templates and size, but not its replicas, budgets or topology."""
    fields = set(RolePods.model_fields) - {"replicas"}
    dump = canonicalize(role.model_dump(by_alias=True, include=fields))
    for name in dump.keys() & _POD_TEMPLATES:
        dump[name] = canonicalize(_strip_injected_fields(dump[name]))
    return compute_content_hash(dump)


def _strip_injected_fields(template: Any) -> Any:
    """Remove the fields that every pod gets, which Kthena 1.1 does not record as written."""
    spec = template.get("spec") if isinstance(template, dict) else None
    if not isinstance(spec, dict):
        return template
    spec = {name: value for name, value in spec.items() if name != "schedulerName"}
    with suppress(AttributeError, TypeError):  # An unused worker template is not validated.
        for kind in spec.keys() & {"containers", "initContainers"}:
            spec[kind] = [
                container
                | {
                    "env": [
                        v for v in container["env"] if v.get("name") not in names.INJECTED_ENV_NAMES
                    ]
                }
                if container.get("env")
                else container
                for container in spec[kind]
            ]
    return template | {"spec": spec}


def build_revision_data(roles: Iterable[RolePods]) -> dict[str, Any]:
    fields = set(RolePods.model_fields)
    dumps = (role.model_dump(by_alias=True, include=fields, exclude_none=True) for role in roles)
    return {"data": list(dumps)}


class ServingHistory:
    """The revisions of one ModelServing.

    `status_revision` is the name that the status already has for `roles`, if any. Kthena's role
    rollouts label pods with a revision that they never record. Recording `roles` under that name
    lets a later edit update those pods.
    """

    def __init__(
        self,
        serving: str,
        roles: Sequence[RolePods],
        stored: Iterable[Revision],
        status_revision: str = "",
        is_name_taken: Callable[[str], bool] = lambda name: False,
        collision_count: int = 0,
    ) -> None:
        self.stored = {r.name.removeprefix(f"{serving}-"): r for r in sort_oldest_first(stored)}
        self._recorded = {
            name: revision.decode_with(parse_revision_roles)
            for name, revision in self.stored.items()
        }
        self.collision_count = collision_count
        hashes = [compute_role_hash(role) for role in roles]
        matching_names = [
            name
            for name, recorded in self._recorded.items()
            if {template.hash for template in recorded.values()} == set(hashes)
        ]
        if matching_names:
            self.update_revision = (
                status_revision if status_revision in matching_names else matching_names[-1]
            )
        elif status_revision and status_revision not in self.stored:
            self.update_revision = status_revision
        else:
            self.update_revision, self.collision_count = find_unused_name(
                lambda salt: compute_content_hash([hashes, salt] if salt else hashes),
                lambda name: name in self.stored or is_name_taken(f"{serving}-{name}"),
                collision_count,
            )
        self.update: RoleTemplates = {
            role.name: RoleTemplate(self.update_revision, role, role_hash)
            for role, role_hash in zip(roles, hashes, strict=True)
        }

    def get_roles(self, revision: str) -> RoleTemplates:
        """Return the templates of `revision`. Empty if it is missing or cannot be parsed."""
        return self.update if revision == self.update_revision else self._recorded.get(revision, {})

    def is_outdated(self, template: RoleTemplate) -> bool:
        update = self.update.get(template.role.name)
        return update is None or update.hash != template.hash

    def build_replica_counts(self, revision: str) -> str | None:
        """Return the `ROLE_REPLICAS` annotation for `revision`, or None if it is up to date.

        An old group keeps a role that the spec has removed, and needs its last replica count.
        """
        counts = {role: t.role.replicas for role, t in self._recorded.get(revision, {}).items()}
        latest = counts | {r: t.role.replicas for r, t in self.update.items() if r in counts}
        return None if latest == counts else names.format_counts(latest)


def get_role_settings(revision: Revision) -> dict[str, dict[str, Any]]:
    """Return the `ROLE_SETTINGS` annotation, by role. Empty if it is missing or invalid."""
    text = revision.annotations.get(names.ROLE_SETTINGS, "{}")
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(text, type=dict[str, dict[str, Any]])
    return {}


def build_role_settings(revision: Revision, roles: Iterable[ServingRole]) -> str | None:
    """Return the `ROLE_SETTINGS` annotation that `revision` needs for the spec's `roles`."""
    settings = get_role_settings(revision)
    for role in roles:
        if role.name in revision.decode_with(parse_revision_roles):
            values = role.model_dump(by_alias=True, exclude_defaults=True, include=_SETTING_FIELDS)
            settings[role.name] = values
    settings = {name: values for name, values in settings.items() if values}
    return msgspec.json.encode(settings, order="sorted").decode() if settings else None


def parse_revision_roles(revision: Revision) -> RoleTemplates:
    """Parse the roles of `revision`. Empty if its data is unrecognized."""
    name = revision.name.removeprefix(f"{revision.owner.name}-" if revision.owner else "")
    counts = names.parse_counts(revision.annotations.get(names.ROLE_REPLICAS, ""))
    templates = {}
    for entry in _get_role_entries(revision):
        try:
            role = validate(RolePods, {k: v for k, v in entry.items() if k in _RECORDED_ALIASES})
        except InvalidSpecError:
            return {}
        role = role.model_copy(update={"replicas": counts.get(role.name, role.replicas)})
        templates[role.name] = RoleTemplate(name, role, compute_role_hash(role))
    return templates


def _get_role_entries(revision: Revision) -> list[dict[str, Any]]:
    match revision.data:
        case {"data": list(roles)} if all(isinstance(role, dict) for role in roles):
            return roles
        # Kthena 1.1's `v1` format, a patch for the object. It has no replica counts.
        case {"spec": {"template": {"roles": list(roles)}}} if all(
            isinstance(role, dict) for role in roles
        ):
            return [
                {
                    k: _strip_injected_fields(v) if k in _POD_TEMPLATES else v
                    for k, v in role.items()
                }
                for role in roles
            ]
    return []
