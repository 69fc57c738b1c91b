"""Normalizes pod templates, so that they can be compared semantically.

Other controllers record templates as Go serializes them: `resources: {}` is added, `readOnly:
false` is omitted and `cpu: 0.5` becomes `500m`. In a textual comparison, all of their pods would be
outdated.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from datastore.quantity import format_quantity, parse_quantity

# Maps with user-defined keys, in which an empty value is significant.
_VERBATIM_MAPS = frozenset(
    {"labels", "annotations", "nodeSelector", "matchLabels", "volumeAttributes", "options"}
)
_QUANTITY_MAPS = frozenset({"limits", "requests", "overhead"})
_QUANTITY_FIELDS = frozenset({"sizeLimit", "divisor"})
# For these fields, an empty value differs from a missing one: an empty selector matches everything,
# and a missing one nothing.
_KEPT_IF_EMPTY = frozenset({"labelSelector", "namespaceSelector", "storageClassName"})
# Values that are equivalent to an unset field. In other fields, such as `runAsUser`, 0 and false
# are significant.
_DEFAULT_VALUES: Mapping[str, object] = {
    **dict.fromkeys(
        ("hostIPC", "hostNetwork", "hostPID", "readOnly", "stdin", "stdinOnce", "tty"), False
    ),
    **dict.fromkeys(("failureThreshold", "hostPort", "initialDelaySeconds", "periodSeconds"), 0),
    **dict.fromkeys(("successThreshold", "timeoutSeconds"), 0),
    "divisor": "0",
    "protocol": "TCP",
}


def canonicalize(fields: Mapping[str, Any]) -> dict[str, Any]:
    result = {}
    for name, original in fields.items():
        value = _canonicalize_value(name, original)
        is_empty = value in ("", [], {}) and name not in _KEPT_IF_EMPTY
        if value is not None and not is_empty and value != _DEFAULT_VALUES.get(name):
            result[name] = value
    return result


def _canonicalize_value(name: str, value: object) -> object:
    if isinstance(value, list):
        return [_canonicalize_value("", item) for item in value]
    if not isinstance(value, dict):
        return _canonicalize_quantity(value) if name in _QUANTITY_FIELDS else value
    if name in _QUANTITY_MAPS:
        return {resource: _canonicalize_quantity(amount) for resource, amount in value.items()}
    return value if name in _VERBATIM_MAPS else canonicalize(value)


def _canonicalize_quantity(value: object) -> object:
    with suppress(ValueError):
        return format_quantity(parse_quantity(value))
    return value
