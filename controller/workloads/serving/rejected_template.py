"""Keeps a ModelServing's pods running while the API server rejects its new templates."""

from dataclasses import replace
from typing import Any

from controller.workloads.serving.history import ServingHistory
from controller.workloads.serving.snapshot import ServingSnapshot
from datastore.workloads.serving_role import ServingRole
from datastore.workloads.serving_rollout import RollingUpdateConfiguration

_ALL_UNITS = "100%"


def revert_templates(snapshot: ServingSnapshot) -> ServingSnapshot | None:
    """Return `snapshot` with the roles of the newest stored revision, or None if there is none.

    The partition covers every unit, so a plan recovers and scales, but continues no rollout.
    """
    spec, history = snapshot.spec, snapshot.history
    revision = next(reversed(history.stored), "")
    roles = []
    for name, template in history.get_roles(revision).items():
        fields: dict[str, Any] = dict(template.role) | {"partition": _ALL_UNITS}
        if edited := spec.template.get_role(name):
            fields |= {"replicas": edited.replicas, "network_topology": edited.network_topology}
        roles.append(ServingRole.model_construct(**fields))
    if not roles:
        return None
    strategy = {
        "rolling_update_configuration": RollingUpdateConfiguration(partition=_ALL_UNITS),
        "role_coordination": None,
    }
    reverted = {
        "template": spec.template.model_copy(update={"roles": tuple(roles)}),
        "rollout_strategy": spec.rollout_strategy.model_copy(update=strategy),
    }
    return replace(
        snapshot,
        spec=spec.model_copy(update=reverted),
        history=ServingHistory(snapshot.owner.name, roles, history.stored.values(), revision),
    )
