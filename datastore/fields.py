"""Field types shared by several specs, validated as in Kubernetes."""

import re
from contextlib import suppress
from ipaddress import ip_address
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, Strict, WithJsonSchema

# Strict, because the API server rejects "8000" or true for an integer, and file mode must match.
Int32 = Annotated[
    int, Strict(), Field(ge=-(2**31), le=2**31 - 1, json_schema_extra={"format": "int32"})
]
Int64 = Annotated[
    int, Strict(), Field(ge=-(2**63), le=2**63 - 1, json_schema_extra={"format": "int64"})
]
Port = Annotated[Int32, Field(ge=1, le=65535)]
Bool = Annotated[bool, Strict()]

Opaque = Annotated[
    dict[str, Any], WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})
]
"""An object that is passed through without validation, such as a pod's spec."""

_SECONDS_PER_UNIT = {
    "ns": 1e-9,
    "us": 1e-6,
    "µs": 1e-6,
    "μs": 1e-6,
    "ms": 1e-3,
    "s": 1,
    "m": 60,
    "h": 3600,
}
_DURATION_TERM = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_SECONDS_PER_UNIT)})"
_DURATION = rf"^\+?(0|({_DURATION_TERM})+)$"


def parse_duration(text: object) -> float:
    """Parse a Go duration, such as `100ms` or `1h30m`, into seconds."""
    if not isinstance(text, str) or not re.fullmatch(_DURATION, text):
        raise ValueError(f"{text!r} is not a duration such as 500ms, 30s or 1h30m")
    terms = re.findall(_DURATION_TERM, text)
    return sum((float(number) * _SECONDS_PER_UNIT[unit] for number, unit in terms), 0.0)


def format_duration(seconds: float) -> str:
    number, unit = (seconds * 1000, "ms") if 0 < seconds < 1 else (seconds, "s")
    return f"{number:.9f}".rstrip("0").removesuffix(".") + unit


Duration = Annotated[
    float,
    BeforeValidator(parse_duration),
    PlainSerializer(format_duration),
    WithJsonSchema({"type": "string", "pattern": _DURATION}),
]
"""A number of seconds, serialized as a Go duration."""

_LABEL_NAME = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_SUBDOMAIN = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"
_LABEL_NAME_RULE = "at most 63 letters, digits, '-', '_' or '.', with a letter or digit at each end"


def validate_dns_name(name: str) -> str:
    if len(name) > 253 or not re.fullmatch(_SUBDOMAIN, name):
        raise ValueError(
            f"{name!r} is not a name: use lower-case letters, digits, '-' and '.', "
            "with a letter or digit at each end"
        )
    return name


def _validate_host(text: str) -> str:
    with suppress(ValueError):
        return str(ip_address(text))
    if not re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?", text, re.ASCII):
        raise ValueError("must be an IP address or a DNS name, with no scheme, port or brackets")
    return text


def _validate_label_key(key: str) -> str:
    prefix, slash, name = key.rpartition("/")
    if slash and not (len(prefix) <= 253 and re.fullmatch(_SUBDOMAIN, prefix)):
        raise ValueError(f"{key!r} is not a label key: its prefix must be a DNS subdomain")
    if not re.fullmatch(_LABEL_NAME, name):
        raise ValueError(f"{key!r} is not a label key: {_LABEL_NAME_RULE}")
    return key


def _validate_label_value(value: str) -> str:
    if value and not re.fullmatch(_LABEL_NAME, value):
        raise ValueError(f"{value!r} is not a label value: {_LABEL_NAME_RULE}")
    return value


DnsName = Annotated[
    str,
    Field(max_length=253, json_schema_extra={"pattern": f"^{_SUBDOMAIN}$"}),
    AfterValidator(validate_dns_name),
]
Host = Annotated[str, Field(min_length=1, max_length=253), AfterValidator(_validate_host)]
LabelKey = Annotated[str, AfterValidator(_validate_label_key)]
LabelValue = Annotated[str, AfterValidator(_validate_label_value)]
Labels = dict[LabelKey, LabelValue]


def validate_host_port(address: str) -> str:
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise ValueError("must be host:port")
    return address
