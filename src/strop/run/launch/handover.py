"""The user's settings, on their way from a launcher to its orchestrator, its environment workers or its Slurm job.

They may hold secrets, so they travel in the environment. The launcher's own ports and folders, the wiring,
travel on the command line, and stay out of the run's `config.toml`.
"""

import json
import os
import sys
from typing import Any

from strop.core.errors import UsageError
from strop.run.launch.settings import LaunchedWorkers
from strop.run.settings import Config

VARIABLE = "STROP_HANDOVER"
LIMIT_BYTES = 120_000  # Linux refuses a variable of 128 KiB

Wiring = dict[str, dict[str, Any]]


def wired(config: Config, wiring: Wiring) -> Config:
    """`config`, with the values in `wiring` put into its tables."""
    if "env_worker_addresses" in wiring.get("launch", ()):
        config = config.model_copy(update={"launch": LaunchedWorkers(**config.launch.model_dump(exclude_unset=True))})
    tables = {name: getattr(config, name).model_copy(update=values) for name, values in wiring.items()}
    return config.model_copy(update=tables)


def obstacle(config: Config) -> str | None:
    """What keeps the orchestrator in this process, if anything does."""
    for index, env in enumerate(config.env):
        if env.name.startswith(("python:", "__main__:")):
            return f"env.{index} exists only in this Python process"
        for key, value in env.options.items():
            if not _survives_json(value):
                return f"env.{index}.{key} is not plain data"
    return f"the settings take over {LIMIT_BYTES:,} bytes" if len(_packed(config)) > LIMIT_BYTES else None


def hand_over(config: Config, taker: str = "The orchestrator") -> dict[str, str]:
    """What to add to the environment of the process that takes the settings."""
    if reason := obstacle(config):
        raise UsageError(f"{taker} cannot run in another process, because {reason}. Move that into a file.")
    return {VARIABLE: _packed(config)}


def take_over() -> dict[str, Any] | None:
    """The settings that a launcher handed to this process. Processes that it starts will not see them."""
    if VARIABLE not in os.environ:
        return None
    handed = json.loads(os.environ.pop(VARIABLE))
    sys.path += [folder for folder in handed["path"] if folder not in sys.path]  # for environments named by module
    return handed["settings"]


def _packed(config: Config) -> str:
    return json.dumps({"settings": config.model_dump(exclude_unset=True), "path": list(map(str, sys.path))})


def _survives_json(value: Any) -> bool:
    try:
        return bool(json.loads(json.dumps(value)) == value)
    except (TypeError, ValueError):
        return False
