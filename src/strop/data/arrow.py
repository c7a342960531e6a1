"""The rows of Parquet files and of other Arrow tables."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from strop.core.errors import UsageError

BATCH_ROWS = 1024


def parquet_rows(file: BinaryIO, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        yield from arrow_rows(parquet.iter_batches(BATCH_ROWS, use_threads=False))
    except pa.ArrowException as error:
        raise UsageError(f"{name} cannot be read as Parquet: {error} Download or export it again.") from None


def arrow_rows(batches: Iterable[pa.RecordBatch | pa.Table]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row with its number, from 1."""
    return enumerate(chain.from_iterable(map(_rows, batches)), 1)


def _rows(batch: pa.RecordBatch | pa.Table) -> list[dict[str, Any]]:
    names = batch.schema.names
    return [dict(zip(names, values, strict=True)) for values in zip(*map(_values, batch.columns), strict=True)]


def _values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    if pa.types.is_float32(column.type):  # widened directly, 0.1 would become 0.10000000149
        column = column.cast(pa.string()).cast(pa.float64())
    return column.to_pylist()
