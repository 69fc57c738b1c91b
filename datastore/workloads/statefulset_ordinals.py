"""The desired ordinals of an AdvancedStatefulSet. Reserved ranges are never expanded."""

import re
from collections.abc import Iterable
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

from datastore.spec import CelRule

_RANGE = r"^ *([0-9]{1,10}) *- *([0-9]{1,10}) *$"
_MAX_ORDINAL = 2**31 - 1


def _parse_reserved_ordinals(entry: object) -> range:
    if type(entry) is int:
        if not 0 <= entry <= _MAX_ORDINAL:
            raise ValueError(f"{entry} is not an ordinal from 0 to {_MAX_ORDINAL}")
        return range(entry, entry + 1)
    bounds = re.fullmatch(_RANGE, entry) if isinstance(entry, str) else None
    if bounds is None:
        raise ValueError(f'{entry!r} is neither an unquoted integer nor a range such as "3-5"')
    first, last = map(int, bounds.groups())
    if first > last:
        raise ValueError(f"{entry!r} ends before it starts")
    return range(first, last + 1)


def _format_reserved_ordinals(span: range) -> int | str:
    return span.start if len(span) == 1 else f"{span.start}-{span.stop - 1}"


ReservedOrdinals = Annotated[
    range,
    PlainValidator(_parse_reserved_ordinals),
    PlainSerializer(_format_reserved_ordinals),
    WithJsonSchema(
        {
            "x-kubernetes-int-or-string": True,
            "minimum": 0,
            "maximum": _MAX_ORDINAL,
            "pattern": _RANGE,
        }
    ),
]

# Before 1.34 the API server estimates the CEL cost of an int-or-string at 3 MB, whatever its
# maxLength, and rejects a CRD whose rule would read more than 31 of them. To allow longer lists,
# the rule checks only the first 30 entries. The webhook and the controller check the rest.
ASCENDING_RANGES_RULE = CelRule(
    f"!has(self.reserveOrdinals) || {list(range(30))}.all(i, i >= size(self.reserveOrdinals)"
    " || type(self.reserveOrdinals[i]) == int"
    r" || [self.reserveOrdinals[i].findAll('\\d+')]"
    ".all(ends, size(ends) != 2 || int(ends[0]) <= int(ends[1])))",
    "has a range that ends before it starts",
    ".reserveOrdinals",
)


def get_desired_ordinals(count: int, start: int, reserved: Iterable[range]) -> list[int]:
    """Return the first `count` integers from `start` that are not in `reserved`."""
    ordinals: list[int] = []
    for span in sorted(reserved, key=lambda span: span.start):
        ordinals += range(start, span.start)[: count - len(ordinals)]
        start = max(start, span.stop)
    return [*ordinals, *range(start, start + count - len(ordinals))]
