"""The rows of JSON Lines and of JSON, without holding the file in memory."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, TextIO

from strop.core.errors import UsageError
from strop.data.columns import JSON

MAX_ROW_CHARACTERS = 1 << 26
LIST_KEYS = ("data", "rows", "records", "items", "examples", "problems", "questions")
GAP = re.compile(r"[\s,]*")


def json_rows(text: TextIO, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with its number, which in JSON Lines is that of its line."""
    start = text.read(4096).lstrip()
    text.seek(0)
    spans_lines = start.startswith("[") or start.partition("\n")[0].rstrip().endswith(("{", "["))
    values = enumerate(_values(text, name), 1) if spans_lines else _lines(text, name)
    for number, value in _unwrapped(values):
        if not isinstance(value, dict):
            raise UsageError(
                f'{name}, row {number} is {value!r:.60}. Each row must be an object, like {{"question": "..."}}.'
            )
        yield number, value


def _unwrapped(values: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """The values, or the list inside a file that is one object like {"data": [...]}."""
    first = list(islice(values, 2))
    if len(first) == 1 and isinstance(document := first[0][1], dict):
        for key in LIST_KEYS:
            if isinstance(rows := document.get(key), list) and all(isinstance(row, dict) for row in rows):
                return enumerate(rows, 1)
    return chain(first, values)


def _lines(text: TextIO, name: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(text, 1):
        # Files that were joined end to end have a byte-order mark in the middle.
        if line := line.strip().lstrip("\ufeff").removesuffix(","):
            try:
                yield number, JSON.decode(line)
            except (ValueError, RecursionError) as error:
                raise _not_json(f"{name}, row {number}", error) from None


def _values(text: TextIO, name: str) -> Iterator[Any]:
    """The items of an array, or objects that follow each other, read a block at a time."""
    buffer, position = "", 0
    number, in_array = 1, False
    while True:
        position = GAP.match(buffer, position).end()  # type: ignore[union-attr]  # it matches the empty string
        if buffer.startswith("]" if in_array else "[", position):
            in_array, position = not in_array, position + 1
            continue
        try:
            value, position = JSON.raw_decode(buffer, position)
        except (ValueError, RecursionError) as error:
            # The value may only be cut off by the end of the block.
            rest = buffer[position:]
            if len(rest) < MAX_ROW_CHARACTERS and (more := text.read(max(1 << 20, len(rest)))):
                buffer, position = rest + more, 0
                continue
            if len(rest) >= MAX_ROW_CHARACTERS and _ran_out(error):
                raise UsageError(
                    f"{name}, row {number} is over {MAX_ROW_CHARACTERS:,} characters. Save the file as JSON Lines."
                ) from None
            if rest:
                raise _not_json(f"{name}, row {number}", error) from None
            if in_array:
                raise UsageError(f'{name} ends without its closing "]". Was it cut short?') from None
            return
        yield value
        number += 1


def _ran_out(error: Exception) -> bool:
    """Whether decoding failed for want of more text, and not at a mistake."""
    return isinstance(error, json.JSONDecodeError) and ("Unterminated" in error.msg or len(error.doc) - error.pos < 16)


def _not_json(where: str, error: Exception) -> UsageError:
    if not isinstance(error, json.JSONDecodeError):
        return UsageError(f"{where} is nested too deeply, or has a number of thousands of digits. Simplify it.")
    found = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    if found.startswith("```"):
        remedy = "Remove the Markdown code fence."
    elif found.startswith(("//", "/*", "#")):
        remedy = "Remove the comment."
    elif "escape" in error.msg:
        remedy = "Write each backslash twice, as in \\\\sqrt."
    else:
        remedy = "Correct or remove the row."
    place = f"`{found}`" if found else "its end"
    return UsageError(f"{where} is not valid JSON at {place} ({error.msg.removesuffix(' at')}). {remedy}")
