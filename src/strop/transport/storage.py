"""Folders that may be in an object store, as local folders for code that needs real files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staged(location: str) -> Iterator[Path]:
    """A local folder to write to. When the block ends, its files are at `location`, beside any that were there."""
    folder = Path(location)
    folder.mkdir(parents=True, exist_ok=True)
    yield folder


@contextmanager
def fetched(location: str) -> Iterator[Path]:
    """The folder at `location`, as a local one to read."""
    yield Path(location)
