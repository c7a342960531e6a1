"""Read rows from a file or a Hugging Face data set, detecting the file's format and compression."""

import difflib
import gzip
import io
import logging
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from itertools import islice, starmap
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

from strop.core.errors import UsageError, nearest
from strop.core.paths import user_path
from strop.core.task import normalize_name
from strop.data.columns import IMAGE_COLUMNS, PROMPT_COLUMNS, USUAL_COLUMNS, NumberedRows, normalize_names
from strop.data.encoding import as_text
from strop.data.formats import csv_rows, document_values, json_rows, line_values, sheet_names, workbook_rows

log = logging.getLogger("strop")

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)
FILE_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", ".gz", ".txt")
HUB_ID = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\w[\w./-]*))?")

MAX_LINE_CHARACTERS = 1 << 27
# A line, JSON document or workbook is held in memory whole. Its size limit is the larger of these two.
MAX_UNPACKED_BYTES = 1 << 26
MAX_COMPRESSION_RATIO = 100


@dataclass(frozen=True, slots=True)
class Row:
    """A row's values by column name, and its location (`where`), such as "train.csv, row 12".

    Column names are normalized: "Solve Rate" is `solve_rate`. The `str` of a JSON number is its text in the file.
    """

    values: dict[str, Any]
    where: str
    reported: set[str] = field(default_factory=set, compare=False, repr=False)  # shared by the rows of one file
    answer_style: str = "label"  # one of `choices.ANSWER_STYLES`
    names: tuple[str, ...] = field(default=(), compare=False, repr=False)  # the columns' names before normalizing
    path: Path | None = field(default=None, compare=False, repr=False)  # of the file or the folder, if it is local

    def report(self, kind: str, message: str, level: int = logging.WARNING) -> None:
        """Log a message about this row, at most once per `kind` and file."""
        if kind not in self.reported:
            self.reported.add(kind)
            log.log(level, "%s: %s", self.where, message)


def read_rows(
    path: str, *, config: str | None = None, split: str | None = None, columns: Collection[str] = ()
) -> Iterator[Row]:
    """Read JSON Lines, JSON, CSV, TSV, Parquet, a workbook, or a data set's folder or hub id. No rows is an error.

    `config` and `split` select a part of a data set; `split` also selects a workbook's sheet. `columns` adds to the
    column names by which a header is recognised below title rows.
    """
    local = user_path(path)
    if is_data_set(path):
        from strop.data.arrow import hub_rows  # pyarrow is slow to import

        hub_id = None if local.exists() else HUB_ID.fullmatch(path)
        source, revision = hub_id.groups() if hub_id else (str(local), None)
        split, numbered = hub_rows(source, revision, config, split)
        name = " ".join(filter(None, [Path(source).name, config, split]))
    else:
        expected = {normalize_name(column) for column in (*USUAL_COLUMNS, *columns)}
        name, numbered = local.name, _file_rows(local, expected, split)
    yield from _as_rows(numbered, name, path, local.absolute() if local.exists() else None)


def rows_in_memory(source: Any, split: str | None) -> Iterator[Row]:
    """Read a `datasets.Dataset`, one split of a `DatasetDict`, a pandas `DataFrame` or a list of dicts."""
    if isinstance(source, Mapping):
        split = split or (next(iter(source)) if len(source) == 1 else "train")
        if split not in source:
            raise UsageError(f'The data set has no split "{split}". {nearest(split, map(str, source))}')
        source = source[split]
    if hasattr(source, "with_format"):  # plain Python values, whatever format the caller has set
        source = source.with_format(None)  # a copy
        for name, feature in (source.info.features or {}).items():
            if normalize_name(name) in (*IMAGE_COLUMNS, *PROMPT_COLUMNS):
                _keep_encoded(feature)
    records = source.to_dict("records") if hasattr(source, "iterrows") else source

    def checked(number: int, record: Any) -> tuple[int, dict[str, Any]]:
        if not isinstance(record, Mapping):
            raise UsageError(f'Row {number} is {record!r:.60}. Each row must be a dict, like {{"prompt": "..."}}.')
        return number, {str(name): _without_arrays(value) for name, value in record.items()}

    if not isinstance(records, Iterable):
        raise UsageError(f"Tasks are read from a path, a hub id, a data set or a list of dicts, not {source!r:.60}.")
    return _as_rows(starmap(checked, enumerate(records, 1)), "data set", "The data set")


def _keep_encoded(feature: Any) -> None:
    """Make `datasets` give each image's file or path. Decoded images take many times the memory."""
    if type(feature).__name__ == "Image":
        feature.decode = False
    elif hasattr(feature, "feature"):
        _keep_encoded(feature.feature)
    elif isinstance(feature, dict):
        for inner in feature.values():
            _keep_encoded(inner)


def _without_arrays(value: Any) -> Any:
    """pandas holds a list in a cell as a NumPy array."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _without_arrays(item) for key, item in value.items()}
    return list(map(_without_arrays, value)) if isinstance(value, list) else value


def _as_rows(numbered: NumberedRows, name: str, path: str, local: Path | None = None) -> Iterator[Row]:
    reported: set[str] = set()
    number = None
    for number, values in numbered:
        names = tuple(values)
        if (plain := normalize_names(names)) != names:
            values = dict(zip(plain, values.values(), strict=True))
        yield Row(values, f"{name}, row {number}", reported, names=names, path=local)
    if number is None:
        raise UsageError(f"{path} has no rows: it is empty, or holds only a header.")


def is_data_set(path: str) -> bool:
    """Whether the path is a hub id or a folder, which have splits, and not one file."""
    if not path.strip():
        raise UsageError("The path is empty. Give a file, a folder or a hub id.")
    local = user_path(path)
    if local.exists():
        return local.is_dir()
    hub_id = HUB_ID.fullmatch(path)
    return hub_id is not None and not any(text.lower().endswith(FILE_SUFFIXES) for text in (path, hub_id["name"]))


def has_split(path: str, split: str) -> bool:
    """Whether `split` chooses a part of this source: it is a data set, or a workbook with a sheet of that name."""
    local = user_path(path)
    return is_data_set(path) or (local.suffix.lower() in WORKBOOK_SUFFIXES and split in sheet_names(local))


def _file_rows(path: Path, expected: Set[str], sheet: str | None) -> NumberedRows:
    try:
        with path.open("rb") as opened:
            file: BinaryIO = opened if opened.seekable() else io.BytesIO(opened.read())  # a pipe
            max_bytes = max(MAX_UNPACKED_BYTES, MAX_COMPRESSION_RATIO * file.seek(0, io.SEEK_END))
            if _starts_with(file, b"\x1f\x8b"):
                file = cast(BinaryIO, gzip.GzipFile(fileobj=file))
            yield from _rows_by_format(file, path.name, expected, sheet, max_bytes)
    except FileNotFoundError:
        neighbours = [str(other) for other in path.parent.glob("*") if other.suffix.lower() in FILE_SUFFIXES]
        close = difflib.get_close_matches(str(path), neighbours, n=1, cutoff=0.8)
        hint = f'Did you mean "{close[0]}"?' if close else f"It was looked for at {path.absolute()}."
        raise UsageError(f"The file {path} does not exist. {hint}") from None
    except UnicodeError as error:
        raise UsageError(f"{path} has a damaged encoding ({error}). Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _rows_by_format(file: BinaryIO, name: str, expected: Set[str], sheet: str | None, max_bytes: int) -> NumberedRows:
    plain = name.lower().removesuffix(".gz")
    if _starts_with(file, b"version https://git-lfs"):
        raise UsageError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if _starts_with(file, b"PK\x03\x04") or _starts_with(file, b"\xd0\xcf\x11\xe0"):
        yield from workbook_rows(file, name, expected, sheet, max_bytes)
        return
    if _starts_with(file, b"PAR1") or plain.endswith(".parquet"):
        from strop.data.arrow import parquet_rows  # pyarrow is slow to import

        yield from parquet_rows(file, name)
        return
    with as_text(file, name, max_bytes) as text:
        start = text.read(4096).lstrip()
        text.seek(0)
        lines = _lines(text, name, max_bytes if plain.endswith(".json") else min(max_bytes, MAX_LINE_CHARACTERS))
        if plain.endswith(TABLE_SUFFIXES) or not (plain.endswith(JSON_SUFFIXES) or start.startswith(("{", "["))):
            yield from csv_rows(lines, name, expected)
        elif start.startswith("[") or start.partition("\n")[0].rstrip().endswith(("{", "[")):
            yield from json_rows(document_values(_read_all(text, name, max_bytes), name), name, expected)
        else:
            yield from json_rows(line_values(lines, name), name, expected)


def _lines(text: TextIO, name: str, limit: int) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
        if len(line) > limit:
            raise UsageError(f"{name}, line {number} is over {limit:,} characters. Give each row a line of its own.")
        yield line


def _read_all(text: TextIO, name: str, limit: int) -> str:
    blocks = list(islice(iter(lambda: text.read(1 << 20), ""), (limit >> 20) + 1))
    if sum(map(len, blocks)) > limit:
        raise UsageError(f"{name} unpacks to over {limit:,} characters. Unpack it first, or save it as JSON Lines.")
    return "".join(blocks)


def _starts_with(file: BinaryIO, magic: bytes) -> bool:
    file.seek(0)
    found = file.read(len(magic))
    file.seek(0)
    return found == magic
