"""Write files and folders so that they appear whole or not at all, even if the machine stops."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from strop.core.errors import RunError
from strop.transport.storage import Location, StoredPath

PARTIAL = ".partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file, and not only the cause, when a write fails."""
    try:
        yield
    except OSError as error:
        raise RunError(f"{path} could not be written: {error.strerror or error}. Fix that and run again.") from error


def write_text(path: Location, text: str) -> None:
    if isinstance(path, StoredPath):
        path.write_bytes(text.encode())
        return
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        draft = _draft(path)
        draft.write_text(text, encoding="utf-8")
        _sync(draft)
        draft.replace(path)


def append_text(path: Location, text: str) -> None:
    if isinstance(path, StoredPath):  # an object can only be replaced
        write_text(path, (path.read_text() if path.exists() else "") + text)
        return
    with writing(path), path.open("a") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def new_folder(path: Location, seal: str = "") -> Iterator[Location]:
    """A folder to fill, which then takes the place of `path`.

    An object store has no rename, so there it is `path` itself, emptied. It is whole once it has the file `seal`,
    which the caller writes last.
    """
    if isinstance(path, StoredPath):
        remove_folder(path, seal)
        yield path
        return
    draft = _draft(path)
    shutil.rmtree(draft, ignore_errors=True)
    try:
        with writing(path):
            draft.mkdir(parents=True)
            yield draft
            for file in [*draft.rglob("*"), draft]:
                _sync(file)
            remove_folder(path)
            draft.replace(path)
            _sync(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_folder(path: Location, seal: str = "") -> None:
    if isinstance(path, StoredPath):
        path.remove_folder(first=seal)
    elif path.exists():
        shutil.rmtree(path.replace(path.with_name(f".{path.name}.old{PARTIAL}")))


def remove_drafts(folder: Path) -> None:
    """Delete what a killed process left half written."""
    for draft in folder.glob(f".*{PARTIAL}"):
        shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
