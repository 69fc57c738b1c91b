"""A count that is written either as a number or as a percentage of the desired replicas."""

import re
from functools import partial
from typing import Annotated

from pydantic import PlainValidator, WithJsonSchema

_PERCENTAGE = r"^(100|[0-9]{1,2})%$"
_ANY_PERCENTAGE = r"^[0-9]{1,9}%$"
_MAX_INT32 = 2**31 - 1


def _parse_int_or_percent(pattern: str, limit_text: str, value: object) -> int | str:
    if type(value) is int and 0 <= value <= _MAX_INT32:
        return value
    if isinstance(value, str) and re.fullmatch(pattern, value):
        return value
    raise ValueError(f"{value!r} is neither an integer of 0 or more nor a percentage{limit_text}")


def _build_schema(pattern: str) -> WithJsonSchema:
    """Build a schema whose bounds apply to an integer and whose `pattern` applies to a string."""
    bounds = {"minimum": 0, "maximum": _MAX_INT32, "pattern": pattern}
    return WithJsonSchema({"x-kubernetes-int-or-string": True, **bounds})


IntOrPercent = Annotated[
    int | str,
    PlainValidator(partial(_parse_int_or_percent, _PERCENTAGE, " up to 100%")),
    _build_schema(_PERCENTAGE),
]
Surge = Annotated[
    int | str,
    PlainValidator(partial(_parse_int_or_percent, _ANY_PERCENTAGE, "")),
    _build_schema(_ANY_PERCENTAGE),
]
"""Like `IntOrPercent`, but it may exceed 100%."""


def is_zero(value: int | str) -> bool:
    return resolve_int_or_percent(value, 100) == 0


def resolve_int_or_percent(value: int | str, total: int, round_up: bool = False) -> int:
    """Convert `value` to a count, where 100% is `total`."""
    if isinstance(value, int):
        return value
    quotient, remainder = divmod(int(value.removesuffix("%")) * total, 100)
    return quotient + (round_up and remainder > 0)
