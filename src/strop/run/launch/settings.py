"""The `[launch]` table."""

from typing import Literal

from pydantic import Field, PositiveFloat

from strop.core.settings import Settings


class LaunchSettings(Settings):
    mode: Literal["inline", "processes"] = "inline"
    """With "inline" the roles share this process where they can. With "processes" each has its own."""
    inference_servers: int = Field(1, ge=1, le=1024)
    """How many are started, unless `inference.urls` names running ones."""
    startup_seconds: PositiveFloat = 1800.0
    """How long a role waits for another to come up."""
    freeze_seconds: float = Field(60.0, ge=1)
    """How long a role may stay silent before the run ends and names it."""
    weights_dir: str | None = None
    """Where the trainer puts new weights for samplers in other processes: a folder or URL that both can reach.
    By default shared memory when strop starts them on one machine, and else `weights/` under `output_dir`."""
