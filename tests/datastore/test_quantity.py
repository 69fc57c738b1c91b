import pytest

from datastore.quantity import format_quantity, parse_quantity


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (2, "2"),
        (0.5, "500m"),
        ("1500m", "1500m"),
        ("0.0001", "100u"),
        ("3n", "3n"),
        ("1.5Gi", "1536Mi"),
        ("1024Mi", "1Gi"),
        ("1Ki", "1024"),
        ("2G", "2000000000"),
        ("1e3", "1000"),
        ("1E", str(10**18)),
        ("0", "0"),
    ],
)
def test_quantity_formats_canonically(value, expected):
    assert format_quantity(parse_quantity(value)) == expected
    assert parse_quantity(expected) == parse_quantity(value)


@pytest.mark.parametrize("value", ["", "1GB", "1 Gi", "Gi", "1e999999", True, None, [1]])
def test_invalid_quantity_is_rejected(value):
    with pytest.raises(ValueError, match="not a quantity"):
        parse_quantity(value)
