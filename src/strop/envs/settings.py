"""One `[[env]]` table."""

from typing import Any

from pydantic import ConfigDict, Field

from strop.core.settings import Settings


class EnvSettings(Settings):
    """Keys other than these are the environment's own options."""

    model_config = ConfigDict(extra="allow")

    name: str
    """A built-in environment, an entry point in the group `strop.envs`, or `my_env.py:load`."""
    weight: float = Field(1.0, ge=0)
    """Its share of the training groups. With 0 it is only evaluated."""
    label: str | None = None
    """What metrics and traces call it, if not its name."""

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})
