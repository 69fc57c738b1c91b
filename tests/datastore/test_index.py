"""The label indexes return the same results as a full scan."""

from hypothesis import given, settings
from hypothesis import strategies as st

from datastore.index import PodIndex, SelectorIndex
from datastore.meta import Key
from datastore.pod import Pod

KEY = st.builds(Key, st.sampled_from("xy"), st.sampled_from("abc"))
LABELS = st.dictionaries(st.sampled_from("pqr"), st.sampled_from("01"))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(KEY, st.none() | LABELS)), LABELS)
def test_indexes_match_full_scan_after_any_edits(edits, query):
    pods, selectors, labels_by_key = PodIndex(), SelectorIndex(), {}
    for key, labels in edits:
        if labels is None:
            pods.put(key, None)
            selectors.remove(key)
            labels_by_key.pop(key, None)
        else:
            pods.put(key, Pod(key, "uid", labels))
            selectors.put(key, labels)
            labels_by_key[key] = labels
    in_namespace = {
        key: labels.items() for key, labels in labels_by_key.items() if key.namespace == "x"
    }
    expected_pods = sorted(
        key for key, labels in in_namespace.items() if query and query.items() <= labels
    )
    assert [pod.key for pod in pods.list_matching("x", query)] == expected_pods
    expected_owners = {
        key for key, labels in in_namespace.items() if labels and labels <= query.items()
    }
    assert selectors.find_matching_owners("x", query) == expected_owners
