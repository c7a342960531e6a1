"""The rows of a user's file, or of a hub data set."""

import difflib
import gzip
import io
import re
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

from strop.core.errors import UsageError
from strop.core.paths import user_path
from strop.data.columns import plain_names
from strop.data.csv_file import csv_rows
from strop.data.encoding import as_text
from strop.data.json_file import json_rows

Numbered = Iterator[tuple[int, dict[str, Any]]]

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv")
FILE_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, ".parquet", ".gz", ".txt", ".xlsx", ".xls")
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True, slots=True)
class Row:
    """A row's values by column, and its place, such as "train.csv, row 12".

    Columns have plain names: "Solve Rate" is `solve_rate`. The `str` of a JSON number is the text in the file.
    """

    values: dict[str, Any]
    where: str


def read_rows(
    path: str, *, config: str | None = None, split: str | None = None, columns: Collection[str] = ()
) -> Iterator[Row]:
    """The rows of JSON Lines, JSON, CSV, TSV or Parquet, or of a data set's folder or hub id. None is an error.

    `config` and `split` choose a part of a data set. `columns` are names, other than the usual ones, by which to
    recognise a header below a title.
    """
    local = user_path(path)
    if is_data_set(path):
        from strop.data.hub import hub_rows  # the import takes a second

        split, numbered = hub_rows(str(local), config, split)
        name = " ".join(filter(None, [local.name, config, split]))
    else:
        name, numbered = local.name, _file_rows(local, columns)
    number = None
    for number, values in numbered:
        names = tuple(values)
        if (plain := plain_names(names)) != names:
            values = dict(zip(plain, values.values(), strict=True))
        yield Row(values, f"{name}, row {number}")
    if number is None:
        raise UsageError(f"{path} has no rows: it is empty, or holds only a header.")


def is_data_set(path: str) -> bool:
    """Whether the path is a hub id or a folder, which have splits, and not one file."""
    if not path.strip():
        raise UsageError("The path is empty. Give a file, a folder or a hub id.")
    local = user_path(path)
    if local.exists():
        return local.is_dir()
    return bool(HUB_ID.fullmatch(path)) and local.suffix.lower() not in FILE_SUFFIXES


def _file_rows(path: Path, columns: Collection[str]) -> Numbered:
    try:
        with path.open("rb") as opened:
            file: BinaryIO = opened if opened.seekable() else io.BytesIO(opened.read())  # a pipe
            if _starts_with(file, b"\x1f\x8b"):
                file = cast(BinaryIO, gzip.GzipFile(fileobj=file))
            yield from _rows_by_format(file, path.name, columns)
    except FileNotFoundError:
        neighbours = [str(other) for other in path.parent.glob("*") if other.suffix.lower() in FILE_SUFFIXES]
        close = difflib.get_close_matches(str(path), neighbours, n=1, cutoff=0.8)
        hint = f'Did you mean "{close[0]}"?' if close else f"It was looked for at {path.absolute()}."
        raise UsageError(f"The file {path} does not exist. {hint}") from None
    except UnicodeError as error:
        raise UsageError(f"{path} has a damaged encoding ({error}). Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _rows_by_format(file: BinaryIO, name: str, columns: Collection[str]) -> Numbered:
    plain = name.lower().removesuffix(".gz")
    if _starts_with(file, b"version https://git-lfs"):
        raise UsageError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if _starts_with(file, b"PK\x03\x04") or _starts_with(file, b"\xd0\xcf\x11\xe0"):
        raise UsageError(f"{name} is a workbook or a zip archive. Save the sheet as CSV, or unpack the archive.")
    if _starts_with(file, b"PAR1") or plain.endswith(".parquet"):
        from strop.data.arrow import parquet_rows  # pyarrow is large, and text needs none of it

        yield from parquet_rows(file, name)
        return
    with as_text(file, name) as text:
        looks_like_json = text.read(4096).lstrip().startswith(("{", "["))
        text.seek(0)
        if plain.endswith(JSON_SUFFIXES) or (looks_like_json and not plain.endswith(CSV_SUFFIXES)):
            yield from json_rows(text, name)
        else:
            yield from csv_rows(text, name, columns)


def _starts_with(file: BinaryIO, magic: bytes) -> bool:
    found = file.read(len(magic))
    file.seek(0)
    return found == magic
