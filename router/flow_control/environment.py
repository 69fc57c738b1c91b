"""Kthena's two queues are set through the environment. Both map onto the router's one."""

import math

from datastore.fields import parse_duration
from router.flow_control.config import QueueConfig, SessionBoost
from router.settings import Settings, parse_boolean

_MAX_WAIT_SECONDS = 86400.0  # Replaces Kthena's "no timeout".


def read_queue_config(settings: Settings) -> QueueConfig:
    """Raise ValueError, naming the variable, if one is invalid."""
    read = settings.read_variable
    fairness = read("ENABLE_FAIRNESS_SCHEDULING", parse_boolean, False)
    boost = read("ENABLE_SESSION_BOOST", parse_boolean, False)
    fields: dict[str, object] = {"enabled": fairness or boost}
    if boost:
        sessions = {
            "header": read("SESSION_BOOST_HEADER", str, "X-Session-ID"),
            "maxSessions": read("SESSION_BOOST_MAX_SESSIONS", _parse_count, 0) or 4096,
        }
        fields |= {
            "session_boost": SessionBoost.model_validate(sessions),
            "max_in_flight_per_pod": read("SESSION_BOOST_INFLIGHT_PER_POD", _parse_count, 0) or 16,
            "max_wait": read("SESSION_BOOST_TIMEOUT", _parse_timeout, 30.0),
        }
    if fairness:
        scale = read("FAIRNESS_PRIORITY_TOKEN_WEIGHT", _parse_weight, 1.0)
        fields |= {
            "input_token_weight": scale * read("FAIRNESS_INPUT_TOKEN_WEIGHT", _parse_weight, 1.0),
            "output_token_weight": scale * read("FAIRNESS_OUTPUT_TOKEN_WEIGHT", _parse_weight, 2.0),
            "request_weight": read("FAIRNESS_PRIORITY_REQUEST_NUM_WEIGHT", _parse_weight, 0.0),
            "max_in_flight_per_server": read("FAIRNESS_MAX_CONCURRENT", _parse_count, 0) or None,
            "max_wait": read("FAIRNESS_QUEUE_TIMEOUT", _parse_timeout, 60.0),
        }
    return QueueConfig().model_copy(update=fields)


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise ValueError(f"{text!r} is not a whole number from 0 to {2**31 - 1}")
    return int(text)


def _parse_weight(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError(f"{text!r} is not a number of 0 or more")
    return float(text)


def _parse_timeout(text: str) -> float:
    seconds = parse_duration(text.removeprefix("-"))
    return seconds if seconds and not text.startswith("-") else _MAX_WAIT_SECONDS
