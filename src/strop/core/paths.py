"""Paths as people write them."""

import os
from pathlib import Path


def user_path(name: str | Path) -> Path:
    """With `~` expanded. As in a shell, `~draft.csv` stays as it is, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(name))  # noqa: PTH111
