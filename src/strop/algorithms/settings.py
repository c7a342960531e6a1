"""The `[objective]` table: three independent choices, and presets that name combinations of them."""

from typing import Any, Literal

from pydantic import Field, model_validator

from strop.core.settings import Settings

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {"advantage": "standardised", "surrogate": "clipped", "normaliser": "sequences"},
    "dapo": {"advantage": "standardised", "surrogate": "clipped", "normaliser": "tokens", "clip_high": 0.28},
    "dr_grpo": {"advantage": "centred", "surrogate": "clipped", "normaliser": "max_tokens"},
}


class ObjectiveSettings(Settings):
    preset: Literal["grpo", "dapo", "dr_grpo"] = "dapo"
    """Gives each key below that is not set."""
    advantage: Literal["centred", "standardised"] = "standardised"
    surrogate: Literal["clipped", "weighted"] = "clipped"
    normaliser: Literal["tokens", "sequences", "max_tokens"] = "tokens"
    clip_low: float = Field(0.2, ge=0, le=1)
    clip_high: float = Field(0.2, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _fill_from_preset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {**PRESETS.get(str(values.get("preset", cls.model_fields["preset"].default)), {}), **values}
