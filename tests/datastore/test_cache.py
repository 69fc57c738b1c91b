from datastore.cache import Cache
from datastore.meta import Key

A, B = Key("ns", "a"), Key("ns", "b")


def test_handlers_are_not_notified_of_equal_values():
    cache, changes = Cache(), []
    cache.on_change(lambda *change: changes.append(change))
    for value in (None, "one", "one", "two", None):
        cache.put(A, value)
    assert changes == [(A, None, "one"), (A, "one", "two"), (A, "two", None)]


def test_index_includes_existing_objects_and_drops_old_terms():
    cache = Cache()
    cache.put(A, "xxy")
    by_letter = cache.add_index(list)
    cache.put(B, "yz")
    assert by_letter["y"] == ["xxy", "yz"]

    cache.put(A, "z")
    cache.put(B, None)
    assert [by_letter[letter] for letter in "xyz"] == [[], [], ["z"]]


def test_new_handler_is_called_for_existing_objects():
    cache, changes = Cache(), []
    cache.put(A, "one")
    cache.on_change(lambda *change: changes.append(change))
    assert changes == [(A, None, "one")]
