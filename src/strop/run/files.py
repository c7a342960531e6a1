"""Write files and folders so that they appear whole or not at all, even if the machine stops."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from strop.core.errors import RunError

PARTIAL = ".partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file, and not only the cause, when a write fails."""
    try:
        yield
    except OSError as error:
        raise RunError(f"{path} could not be written: {error.strerror or error}. Fix that and run again.") from error


def write_text(path: Path, text: str) -> None:
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        draft = _draft(path)
        draft.write_text(text, encoding="utf-8")
        _sync(draft)
        draft.replace(path)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which then takes the place of `path`."""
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


def remove_folder(path: Path) -> None:
    if path.exists():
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
