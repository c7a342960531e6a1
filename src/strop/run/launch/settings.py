"""The `[launch]` table."""

from typing import Literal

from pydantic import PositiveFloat

from strop.core.settings import Settings


class LaunchSettings(Settings):
    mode: Literal["inline"] = "inline"
    startup_seconds: PositiveFloat = 1800.0
    """How long a role waits for another to come up."""
    freeze_seconds: PositiveFloat = 60.0
    """How long a role may stay silent before the run ends and names it."""
    weights_dir: str | None = None
    """Where the trainer puts new weights for samplers in other processes: a folder or URL that both can reach.
    By default shared memory when strop starts them on one machine, and else `weights/` under `output_dir`."""
