"""Write files and folders atomically, so that a crash never leaves one half written."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from strop.core.errors import FolderError, UsageError
from strop.storage.paths import Location, StoredPath, sizes

PARTIAL = ".partial"
_OUR_DRAFT = re.compile(
    r"\.((run|origin|results|wandb)\.json|config\.toml|(metrics|train|eval)(-\d+)?\.jsonl|model|traces|step-\d+"
    r"|[0-9a-f]{32}\.(png|jpeg|webp|gif))(\.old)?\.partial"
)


@contextmanager
def writing(path: Location | str) -> Iterator[None]:
    """Turn a failed write into a `FolderError` that names the file and the cause."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or str(error).rpartition("I/O error: ")[2]
        raise FolderError(f"{path} could not be written: {cause}. Fix that and run again.") from error


def write_text(path: Location, text: str) -> None:
    """Write a file atomically. A file that already holds this text is left untouched."""
    with suppress(OSError):
        if path.read_bytes() == text.encode():
            return
    write_bytes(path, text.encode())


def write_bytes(path: Location, data: bytes) -> None:
    """Write a file atomically."""
    if isinstance(path, StoredPath):
        path.write_bytes(data)
        return
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        draft = _draft(path)
        draft.write_bytes(data)
        _sync(draft)
        draft.replace(path)


def append_text(path: Location, text: str) -> None:
    if isinstance(path, StoredPath):  # an object can only be replaced
        path.write_bytes((path.read_bytes() if path.exists() else b"") + text.encode())
        return
    with writing(path), path.open("a") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def draft_folder(path: Location) -> Iterator[Location]:
    """A temporary folder beside `path`, to fill and then pass to `move_files`. It is deleted afterwards."""
    if isinstance(path, StoredPath):
        stored = replace(path, url=f"{path.url.rpartition('/')[0]}/.{path.name}{PARTIAL}")
        stored.remove_folder()
        yield stored
        stored.remove_folder()
        return
    draft = _draft(path)
    shutil.rmtree(draft, ignore_errors=True)
    try:
        with writing(path):
            draft.mkdir(parents=True)
            yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def move_files(draft: Location, path: Location, names: Sequence[str]) -> None:
    """Move these files from `draft` into `path`, in order. A new local folder appears in one atomic rename."""
    if isinstance(draft, StoredPath) and isinstance(path, StoredPath):
        found = sizes(draft)
        for name in names:
            (draft / name).move(path / name, found[name])
        return
    assert isinstance(draft, Path) and isinstance(path, Path)
    for file in [*draft.rglob("*"), draft]:
        _sync(file)
    if path.exists():
        for name in names:
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(path / name)
        _sync(path)
    else:
        draft.replace(path)
        _sync(path.parent)


def remove_files(folder: Location, names: Sequence[str]) -> None:
    """Delete these files in order, and the folder too if it holds nothing else."""
    if isinstance(folder, Path) and not folder.is_symlink() and {each.name for each in folder.iterdir()} == set(names):
        shutil.rmtree(folder.replace(folder.with_name(f".{folder.name}.old{PARTIAL}")))
        return
    for name in names:
        (folder / name).unlink()


def remove_drafts(folder: Path) -> None:
    """Delete what a killed process left half written."""
    for draft in folder.glob(f".*{PARTIAL}"):
        if _OUR_DRAFT.fullmatch(draft.name):
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_lines(path: Location) -> Iterator[dict[str, Any]]:
    """The objects in a JSON Lines file that strop wrote. A last line that was cut short is left out."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.endswith(b"\n"):
                    yield json.loads(line)
            except ValueError:
                raise UsageError(f"{path}, line {number} is not JSON. Repair or delete that line.") from None
