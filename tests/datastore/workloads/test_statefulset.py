import tracemalloc

import pytest

from datastore.selector import LabelSelector
from datastore.spec import validate
from datastore.workloads.statefulset import ADVANCED_STATEFUL_SET
from testkit.statefulset import (
    HOOK,
    build_claim_template,
    build_in_place_strategy,
    build_stateful_set,
)


def parse_spec(**options):
    resource = ADVANCED_STATEFUL_SET.parse(build_stateful_set(**options))
    assert resource.problems == ()
    return resource.spec


def format_problems(**options):
    return "; ".join(
        map(str, ADVANCED_STATEFUL_SET.find_admission_problems(build_stateful_set(**options)))
    )


def test_omitted_fields_get_their_defaults():
    spec = parse_spec(
        replicas=None,
        podManagementPolicy=None,
        persistentVolumeClaimRetentionPolicy={"whenScaled": "Delete"},
    )
    assert (spec.replicas, spec.is_ordered, spec.update_strategy.type) == (1, True, "RollingUpdate")
    policy = spec.persistent_volume_claim_retention_policy
    assert (policy.when_deleted, policy.when_scaled) == ("Retain", "Delete")
    assert list(spec.find_ignored_fields()) == []


@pytest.mark.parametrize(
    ("start", "reserved", "expected"),
    [
        (0, [1, "3-4"], [0, 2, 5, 6]),
        (0, ["2-6", "0-3", 3, "4-4"], [7, 8, 9, 10]),
        (5, [0, "3-5", 100], [6, 7, 8, 9]),
    ],
)
def test_desired_ordinals_skip_reserved_ordinals(start, reserved, expected):
    assert (
        parse_spec(reserveOrdinals=reserved, ordinals={"start": start}).get_desired_ordinals()
        == expected
    )


def test_large_reserved_range_is_not_expanded():
    parse_spec()
    tracemalloc.start()
    try:
        ordinals = parse_spec(replicas=2, reserveOrdinals=["1-2000000000"]).get_desired_ordinals()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert ordinals == [0, 2_000_000_001]
    assert peak < 1_000_000


@pytest.mark.parametrize("entry", ["3", "5-3", "a-b", "1-2-3", "-1", -1, "", 1.5, True, None, [1]])
def test_malformed_reserved_ordinal_is_rejected(entry):
    assert format_problems(reserveOrdinals=[1, entry]).startswith(
        f"spec.reserveOrdinals[1]: {entry!r}"
    )


WEIGHT = {"weight": 101, "matchSelector": {}}
EXISTS = {"key": "a", "operator": "Exists"}
GRACE_ANNOTATIONS = {"workload.fluid.io/inplace-update-grace": '{"revision": "web-1"}'}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"name": "a" * 53}, "metadata.name: must be a DNS label"),
        ({"selector": {"matchExpressions": [EXISTS]}}, "spec.selector: must match"),
        ({"selector": {"matchExpressions": [EXISTS | {"values": ["b"]}]}}, "values: must be empty"),
        ({"labels": {"workload.fluid.io/specified-delete": "1"}}, "labels: must not contain"),
        (
            {"template": {"metadata": {"annotations": GRACE_ANNOTATIONS}}},
            "annotations: must not contain",
        ),
        ({"template": {"spec": {"containers": []}}}, "spec.template.spec.containers: must have"),
        ({"template": {"spec": {"volumes": [{}]}}}, "spec.template.spec.volumes[0].name: is req"),
        ({"volumeClaimTemplates": [build_claim_template()] * 2}, "[1].metadata.name: repeats"),
        ({"rolling": {"maxUnavailable": "101%"}}, "maxUnavailable: '101%' is neither"),
        ({"rolling": {"pause": True}}, "did you mean 'paused'"),
        (
            {"rolling": {"unorderedUpdate": {"priorityStrategy": {"weightPriority": [WEIGHT]}}}},
            "weightPriority[0].matchSelector: must not be empty",
        ),
    ],
)
def test_invalid_spec_error_names_field(options, expected):
    assert expected in format_problems(**options)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        (
            {"volumeClaimUpdateStrategy": {"type": "OnPodRollingUpdate"}},
            "volumeClaimUpdateStrategy",
        ),
        ({"lifecycle": {"inPlaceUpdate": HOOK}}, "lifecycle.inPlaceUpdate"),
        ({"lifecycle": {"preDelete": {"markPodNotReady": True}}}, "lifecycle.preDelete"),
        ({"template": {"spec": {"hostname": "a"}}}, "template.spec.hostname"),
        ({"template": {"spec": {"subdomain": "a"}}, "serviceName": "b"}, "template.spec.subdomain"),
        ({"podManagementPolicy": None, "scaleStrategy": {"maxUnavailable": 2}}, "scaleStrategy"),
        (
            {"rolling": build_in_place_strategy(grace=5, podUpdatePolicy="ReCreate")},
            "updateStrategy.rollingUpdate.inPlaceUpdateStrategy",
        ),
    ],
)
def test_ignored_field_is_reported(options, field):
    assert [problem.field for problem in parse_spec(**options).find_ignored_fields()] == [field]


def test_selector_matches_and_formats_as_in_kubernetes():
    expressions = [
        {"key": "in", "operator": "In", "values": ["2", "1"]},
        {"key": "out", "operator": "NotIn", "values": ["1"]},
        {"key": "has", "operator": "Exists"},
        {"key": "lacks", "operator": "DoesNotExist"},
    ]
    selector = validate(LabelSelector, {"matchLabels": {"a": "1"}, "matchExpressions": expressions})
    assert str(selector) == "a=1,in in (1,2),out notin (1),has,!lacks"
    labels = {"a": "1", "in": "2", "has": ""}
    assert selector.matches(labels)
    for mismatch in ({"a": "2"}, {"in": "3"}, {"out": "1"}, {"lacks": ""}):
        assert not selector.matches(labels | mismatch)
