"""Conditions on a row's columns, such as a range of solve rates."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from strop.core.errors import UsageError
from strop.data.rows import Row
from strop.data.tasks import InvalidRow, cell

Condition = Callable[[Any], bool]

DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d\d?|\d{4,}))")  # not 1,234, which may be a thousand


def row_filter(filters: Mapping[str, Any]) -> Callable[[Row], bool]:
    """A test that a row meets every condition: a value, a list of values, or a table with `min` or `max`."""
    conditions = [((column,), _condition(column, wanted)) for column, wanted in _flattened(filters)]
    return lambda row: all(condition(cell(row, column)) for column, condition in conditions)


def _flattened(filters: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads a nested column's name, such as `info.level`, as a table in a table."""
    for column, wanted in filters.items():
        if isinstance(wanted, dict) and wanted and not wanted.keys() & {"min", "max"}:
            yield from _flattened(wanted, f"{prefix}{column}.")
        else:
            yield prefix + column, wanted


def _condition(column: str, wanted: Any) -> Condition:
    if isinstance(wanted, dict):
        if wanted and all(key in ("min", "max") and isinstance(bound, int | float) for key, bound in wanted.items()):
            return _between(column, wanted.get("min", -math.inf), wanted.get("max", math.inf))
    else:
        choices = wanted if isinstance(wanted, list) else [wanted]
        if choices and all(isinstance(choice, str | int | float) for choice in choices):
            accepted = {_comparable(column, choice) for choice in choices}
            return lambda value: _comparable(column, value) in accepted
    raise UsageError(
        f"filters.{column} is {wanted!r:.80}. Give a value, a list of values, "
        "or a range like { min = 0.1, max = 0.9 }."
    )


def _between(column: str, low: float, high: float) -> Condition:
    def condition(value: Any) -> bool:
        number = _comparable(column, value)
        if isinstance(number, str):
            raise InvalidRow(f'the column "{column}" is {value!r:.60}, and its filter needs a number.')
        return low <= number <= high

    return condition


def _comparable(column: str, value: Any) -> float | str:
    """The number that a value spells, as 3, "3.0" and MATH's "Level 3" do, or else its text in lower case."""
    text = unicodedata.normalize("NFKC", str(value)).strip().casefold()
    digits = text.removeprefix(column.casefold() + " ")
    try:
        number = float(digits.replace(",", ".") if DECIMAL_COMMA.fullmatch(digits) else digits)
    except ValueError:
        return text
    return number if math.isfinite(number) else text
