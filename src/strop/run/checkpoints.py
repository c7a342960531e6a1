"""The `checkpoints/` folder."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from strop.core.errors import RunError, UsageError
from strop.run.files import new_folder, remove_folder, write_text
from strop.transport.storage import Location, StoredPath, sizes

CHECKPOINT_FORMAT = 1
STATE = "state.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Location
    step: int
    rollouts: Mapping[str, Any]


@dataclass(frozen=True)
class Checkpoints:
    """Each is a folder `step-N` with the trainer's files and `state.json`, which lists their sizes."""

    root: Location

    def newest(self) -> Checkpoint | None:
        """The newest that is whole. Having only damaged ones is an error, not a reason to start again."""
        folders = [folder for folder in self._folders() if _finished(folder)]
        for folder in reversed(folders):
            try:
                return _read(folder)
            except (OSError, ValueError, KeyError) as error:
                logging.getLogger("strop").warning(
                    "The checkpoint %s is damaged, and is passed over: %s", folder, error
                )
        if folders:
            raise RunError(f"Every checkpoint in {self.root} is damaged. Move that folder away to start again.")
        return None

    @contextmanager
    def saving(self, step: int, rollouts: Mapping[str, Any], keep: int) -> Iterator[Location]:
        """A folder for the trainer's files. Older checkpoints go only once this one is complete."""
        final = self.root / f"step-{step:06d}"
        with new_folder(final, STATE) as folder:
            yield folder
            state = {"format": CHECKPOINT_FORMAT, "step": step, "rollouts": rollouts, "files": sizes(folder)}
            write_text(folder / STATE, json.dumps(state))
        so_far = [folder for folder in self._folders() if int(folder.name[5:]) <= step]
        kept = [folder for folder in so_far if _finished(folder)][-keep:]
        for old in so_far:
            if old not in kept:
                remove_folder(old, STATE)

    def _folders(self) -> list[Location]:
        numbered: list[Location] = [folder for folder in self.root.glob("step-*") if folder.name[5:].isdecimal()]
        return sorted(numbered, key=lambda folder: int(folder.name[5:]))


def _finished(folder: Location) -> bool:
    """A local folder gets its name only when it is whole. In an object store, a save that was cut short has one too."""
    return not isinstance(folder, StoredPath) or (folder / STATE).exists()


def _read(folder: Location) -> Checkpoint:
    state = json.loads((folder / STATE).read_text())
    if state["format"] > CHECKPOINT_FORMAT:
        raise UsageError(f"{folder} has format {state['format']}, from a newer strop. Upgrade strop to resume it.")
    found = sizes(folder)
    for name, size in state["files"].items():
        if name not in found:
            raise ValueError(f"{name} is missing")
        if found[name] != size:
            raise ValueError(f"{name} has {found[name]:,} bytes, not {size:,}")
    return Checkpoint(folder, state["step"], state["rollouts"])
