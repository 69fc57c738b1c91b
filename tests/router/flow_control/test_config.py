import pytest

from datastore.spec import InvalidSpecError, validate
from router.flow_control.config import QueueConfig
from router.flow_control.environment import read_queue_config
from router.settings import Settings

FAIRNESS = {"ENABLE_FAIRNESS_SCHEDULING": "true"}
BOOST = {"ENABLE_SESSION_BOOST": "true"}


def read_config(environment):
    return read_queue_config(Settings(environment=environment))


def test_settings_of_a_disabled_queue_are_not_read():
    environ = {"ENABLE_FAIRNESS_SCHEDULING": "false", "FAIRNESS_MAX_CONCURRENT": "many"}

    assert read_config(environ).model_dump() == QueueConfig().model_dump()


def test_fairness_settings_map_onto_the_queue():
    config = read_config(
        FAIRNESS
        | {
            "FAIRNESS_INPUT_TOKEN_WEIGHT": "0.5",
            "FAIRNESS_OUTPUT_TOKEN_WEIGHT": "3",
            "FAIRNESS_PRIORITY_TOKEN_WEIGHT": "2",
            "FAIRNESS_PRIORITY_REQUEST_NUM_WEIGHT": "7",
            "FAIRNESS_MAX_CONCURRENT": "12",
            "FAIRNESS_QUEUE_TIMEOUT": "1m30s",
        }
    )

    assert (config.enabled, config.max_in_flight_per_server, config.max_wait) == (True, 12, 90)
    assert config.compute_cost(100, 10) == 2 * (0.5 * 100 + 3 * 10) + 7


def test_session_boost_has_kthenas_defaults():
    config = read_config(BOOST)

    assert (config.enabled, config.max_in_flight_per_pod, config.max_wait) == (True, 16, 30)
    assert (config.session_boost.header, config.session_boost.max_sessions) == (
        "X-Session-ID",
        4096,
    )


@pytest.mark.parametrize("timeout", ["0", "0s", "-1s"])
def test_non_positive_timeout_means_one_day(timeout):
    assert read_config(BOOST | {"SESSION_BOOST_TIMEOUT": timeout}).max_wait == 86400


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ENABLE_SESSION_BOOST", "maybe"),
        ("FAIRNESS_MAX_CONCURRENT", "-1"),
        ("FAIRNESS_INPUT_TOKEN_WEIGHT", "nan"),
        ("FAIRNESS_QUEUE_TIMEOUT", "60"),
    ],
)
def test_error_names_the_invalid_variable(name, value):
    with pytest.raises(ValueError, match=f"^{name}: "):
        read_config(FAIRNESS | {name: value})


def test_the_file_overrides_only_the_fields_that_it_sets():
    base = read_config(FAIRNESS | {"FAIRNESS_MAX_CONCURRENT": "12"})

    config = validate(QueueConfig, {"maxWait": "5s"}).apply_to(base)

    assert (config.enabled, config.max_in_flight_per_server, config.max_wait) == (True, 12, 5)


@pytest.mark.parametrize("section", [{"maxWait": "0s"}, {"maxRequests": 0}, {"requestWeight": -1}])
def test_limit_that_would_reject_every_request_is_invalid(section):
    with pytest.raises(InvalidSpecError, match=next(iter(section))):
        validate(QueueConfig, section)
