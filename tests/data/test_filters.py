import pytest

from strop.core.errors import UsageError
from strop.data.filters import row_filter
from strop.data.rows import Row
from strop.data.tasks import InvalidRow


def kept(filters, values, column="level"):
    wanted = row_filter(filters)
    return [value for value in values if wanted(Row({column: value}, "a.csv, row 2"))]


def test_a_range_includes_its_ends_however_numbers_are_spelt():
    values = [0, "0.1", "5e-1", "0,75", 0.9, "1"]
    assert kept({"Solve Rate": {"min": 0.1, "max": 0.9}}, values, "solve_rate") == ["0.1", "5e-1", "0,75", 0.9]


def test_values_match_as_numbers_or_as_text_in_any_case():
    assert kept({"level": [3, 4]}, [3, "4.0", "Level 3", "Level ?", 5]) == [3, "4.0", "Level 3"]
    assert kept({"level": "hard"}, ["Hard", "easy"]) == ["Hard"]


def test_a_nested_column_is_reached_with_or_without_quotes():
    values = [{"level": 1}, '{"level": 2}']
    assert (
        kept({"info.level": 2}, values, "info") == kept({"info": {"level": {"min": 2}}}, values, "info") == values[1:]
    )


@pytest.mark.parametrize("value", ["n/a", "inf", "1,234", ""])
def test_a_range_needs_a_number(value):
    with pytest.raises(InvalidRow, match='the column "level" is'):
        kept({"level": {"min": 1}}, [value])


def test_an_unknown_column_is_met_with_the_nearest():
    with pytest.raises(InvalidRow, match='Did you mean "level"'):
        kept({"levl": 1}, [1])


@pytest.mark.parametrize("wanted", [{"min": "low"}, {"min": 1, "mx": 2}, {}, [], [[1]]])
def test_a_malformed_filter_is_refused(wanted):
    with pytest.raises(UsageError, match=r"filters\.level is"):
        row_filter({"level": wanted})
