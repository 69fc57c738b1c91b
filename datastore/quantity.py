"""Kubernetes resource quantities, such as `500m` or `80Gi`, as exact numbers."""

import re
from decimal import Decimal

_BINARY_UNITS: dict[str, int] = {
    f"{prefix}i": 1024**power for power, prefix in enumerate("KMGTPE", start=1)
}
_DECIMAL_EXPONENTS = {"n": -9, "u": -6, "m": -3, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_QUANTITY = re.compile(
    r"(?P<number>[+-]?(?:[0-9]{1,40}\.?[0-9]{0,40}|\.[0-9]{1,40}))"
    r"(?:(?P<binary>[KMGTPE]i)|[eE](?P<exponent>[+-]?[0-9]{1,2})|(?P<decimal>[numkMGTPE]))?"
)


def parse_quantity(value: object) -> Decimal:
    match = _QUANTITY.fullmatch(str(value).strip())
    if match is None:
        raise ValueError(f"{value!r} is not a quantity such as 2, 500m or 80Gi")
    exponent = int(match["exponent"] or _DECIMAL_EXPONENTS.get(match["decimal"], 0))
    return Decimal(match["number"]).scaleb(exponent) * _BINARY_UNITS.get(match["binary"], 1)


def format_quantity(amount: Decimal) -> str:
    """Format `amount` canonically, so that equal quantities are equal strings."""
    for suffix, unit in reversed(_BINARY_UNITS.items()):
        if (
            amount >= unit >= _BINARY_UNITS["Mi"]
            and int(amount) == amount
            and int(amount) % unit == 0
        ):
            return f"{int(amount) // unit}{suffix}"
    for suffix, exponent in (("", 0), ("m", 3), ("u", 6)):
        if (scaled := amount.scaleb(exponent)) == int(scaled):
            return f"{int(scaled)}{suffix}"
    return f"{int(amount.scaleb(9))}n"
