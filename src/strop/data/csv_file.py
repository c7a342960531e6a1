"""The rows of CSV and TSV files, as spreadsheets and people write them. Every value stays text."""

import csv
import logging
import re
from collections.abc import Collection, Iterator
from itertools import islice, zip_longest
from typing import TextIO

from strop.core.errors import UsageError
from strop.data.columns import USUAL_COLUMNS, plain_name

log = logging.getLogger("strop")

SEPARATORS = ",\t;|"
HEADER_SEARCH_LINES = 50
MAX_CELL_CHARACTERS = 1 << 26
DECIMAL_COMMA = re.compile(r"\s*[-+]?\d+,\d+\s*")


def csv_rows(text: TextIO, name: str, columns: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row below the header, with the number that a spreadsheet shows for it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    separator, titles = _layout(list(islice(text, HEADER_SEARCH_LINES)), name, columns)
    text.seek(0)
    records = _records(islice(text, titles, None), separator, name, first=titles + 1)
    header = _header(next(records, (0, []))[1], name)
    watch_commas = separator == ";"
    for number, cells in records:
        if any(map(str.strip, cells[len(header) :])):
            raise UsageError(
                f"{name}, row {number} has {len(cells)} cells, but the header has {len(header)}. "
                f"Put double quotes around any value that holds {separator!r}."
            )
        if watch_commas and (cell := next(filter(DECIMAL_COMMA.fullmatch, cells), None)):
            watch_commas = False
            log.warning(
                f'{name}, row {number}: "{cell}" may have a decimal comma. '
                "Answers are taken as written, so write them with a decimal point."
            )
        yield number, dict(zip_longest(header, cells[: len(header)], fillvalue=""))


def _layout(lines: list[str], name: str, columns: Collection[str]) -> tuple[str, int]:
    """The separator, and the number of lines above the header.

    The header is the first line with the most names that we expect. Without any, it is the first with several cells.
    """
    expected = {plain_name(column) for column in (*USUAL_COLUMNS, *columns)}

    def likelihood(layout: tuple[str, int]) -> tuple[int, bool, int, int]:
        separator, index = layout
        cells = next(csv.reader([lines[index]], delimiter=separator, skipinitialspace=True), [])
        names = {plain_name(cell) for cell in cells if 0 < len(cell.strip()) < 200}
        return len(names & expected), len(names) > 1, -index, len(names)

    separators = "\t" + SEPARATORS if ".tsv" in name.lower() else SEPARATORS
    layouts = [(separator, index) for index in range(len(lines)) for separator in separators]
    return max(layouts, key=likelihood, default=(",", 0))


def _records(lines: Iterator[str], separator: str, name: str, first: int) -> Iterator[tuple[int, list[str]]]:
    number = first - 1
    try:
        # Without `strict`, one stray quote silently swallows the rows after it.
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        for number, cells in enumerate(reader, first):
            if any(map(str.strip, cells)) and [cell.strip() for cell in cells] != ["```"]:
                yield number, cells
    except csv.Error as error:
        raise UsageError(
            f"{name}, row {number + 1} has a stray or unclosed double quote ({error}). "
            "Put quotes around the whole value, and write each quote inside it twice."
        ) from None


def _header(cells: list[str], name: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    for column in filter(None, names):
        if names.count(column) > 1:
            raise UsageError(f'{name} has two columns named "{column}". Rename or remove one.')
    return [column or f"column_{index}" for index, column in enumerate(names, 1)]
