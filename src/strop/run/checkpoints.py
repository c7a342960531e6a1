"""The `checkpoints/` folder."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strop.core.errors import RunError, UsageError
from strop.run.files import new_folder, remove_folder

CHECKPOINT_FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    rollouts: Mapping[str, Any]


@dataclass(frozen=True)
class Checkpoints:
    """Each is a folder `step-N` with the trainer's files and `state.json`, which lists their sizes."""

    root: Path

    def newest(self) -> Checkpoint | None:
        """The newest that is whole. Having only damaged ones is an error, not a reason to start again."""
        folders = self._folders()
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
    def saving(self, step: int, rollouts: Mapping[str, Any], keep: int) -> Iterator[Path]:
        """A folder for the trainer's files. Older checkpoints go only once this one is complete."""
        final = self.root / f"step-{step:06d}"
        with new_folder(final) as folder:
            yield folder
            sizes = {str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()}
            state = {"format": CHECKPOINT_FORMAT, "step": step, "rollouts": rollouts, "files": sizes}
            (folder / "state.json").write_text(json.dumps(state))
        folders = self._folders()
        for old in folders[: folders.index(final) + 1][:-keep]:
            remove_folder(old)

    def _folders(self) -> list[Path]:
        numbered = [folder for folder in self.root.glob("step-*") if folder.name[5:].isdecimal()]
        return sorted(numbered, key=lambda folder: int(folder.name[5:]))


def _read(folder: Path) -> Checkpoint:
    state = json.loads((folder / "state.json").read_text())
    if state["format"] > CHECKPOINT_FORMAT:
        raise UsageError(f"{folder} has format {state['format']}, from a newer strop. Upgrade strop to resume it.")
    for name, size in state["files"].items():
        if (found := (folder / name).stat().st_size) != size:
            raise ValueError(f"{name} has {found:,} bytes, not {size:,}")
    return Checkpoint(folder, state["step"], state["rollouts"])
