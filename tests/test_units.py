import pytest

from feedrate.errors import InputError
from feedrate.units import format_bytes, format_seconds, parse_bytes, parse_seconds


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("50ms", 0.05), (" 50 MS ", 0.05), ("2min", 120), ("1.5", 1.5), (3, 3), ("1e-3s", 0.001)],
)
def test_times(text, seconds):
    assert parse_seconds(text, "step") == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("text", "size"), [("50GB", 50 * 10**9), ("2GiB", 2**31), ("1.5 mb", 1_500_000), (4096, 4096)]
)
def test_sizes(text, size):
    assert parse_bytes(text, "max_memory") == size


@pytest.mark.parametrize("bad", ["soon", "-1", "0", "5 parsecs", float("nan"), "1e999", True, None])
def test_a_bad_quantity_names_its_option(bad):
    with pytest.raises(InputError, match="budget must be a time"):
        parse_seconds(bad, "budget")
    with pytest.raises(InputError, match="max_memory must be a size"):
        parse_bytes(bad, "max_memory")


def test_rounding_up_moves_to_the_next_unit():
    assert format_bytes(999_700) == "1 MB"
    assert format_seconds(0.9999) == "1 s"
