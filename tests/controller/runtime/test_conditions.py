from controller.runtime.conditions import Condition, Status, format_truncated_list

OLD_TIMESTAMP = "2020-01-01T00:00:00Z"


def build_stored_status(*conditions):
    entries = [
        {"type": type, "status": value, "lastTransitionTime": OLD_TIMESTAMP}
        for type, value in conditions
    ]
    return {"conditions": entries}


def test_transition_time_changes_only_with_status():
    status = Status((Condition("Same", False, "NewReason", "new"), Condition("Flips", True, "Up")))
    same, flipped = status.render(7, build_stored_status(("Same", "False"), ("Flips", "False")))[
        "conditions"
    ]
    assert same == {
        "type": "Same",
        "status": "False",
        "reason": "NewReason",
        "message": "new",
        "observedGeneration": 7,
        "lastTransitionTime": OLD_TIMESTAMP,
    }
    assert flipped["lastTransitionTime"] > OLD_TIMESTAMP


def test_render_is_idempotent():
    status = Status((Condition("Ready", None, "Unsure"),), {"count": 0})
    first = status.render(1, {})
    assert first["conditions"][0]["status"] == "Unknown"
    assert status.render(1, first) == first


def test_foreign_conditions_are_kept_and_missing_transient_ones_removed():
    before = build_stored_status(("Foreign", "True"), ("Rolling", "True"), ("Ready", "True"))
    after = Status((Condition("Ready", True, "Up"),)).render(
        1, before, transient_types={"Rolling", "Ready"}
    )
    assert [entry["type"] for entry in after["conditions"]] == ["Foreign", "Ready"]
    assert after["conditions"][0] == before["conditions"][0]


def test_zero_fields_are_written_and_old_fields_removed():
    status = Status((), {"ready": 0, "absent": None})
    assert status.render(2, {"prefill": {"ready": 1}}) == {"observedGeneration": 2, "ready": 0}


def test_long_message_is_truncated():
    [entry] = Status((Condition("Ready", False, "Bad", "x" * 100_000),)).render(1, {})["conditions"]
    assert len(entry["message"]) == 2048


def test_long_list_is_truncated_with_count():
    assert format_truncated_list(["a", "b", "c"]) == "a, b, c"
    assert format_truncated_list(list("abcdefg")) == "a, b, c and 4 more"
