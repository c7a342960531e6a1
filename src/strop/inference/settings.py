"""The `[inference]` table."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from strop.core.settings import Settings


class InferenceSettings(Settings):
    backend: Literal["embedded"] = "embedded"
    cache_gib: PositiveFloat = 4.0
    """The most memory that keys and values may take. They grow to this only if they need to."""
    max_sequences: PositiveInt = 256
    """Replies that are decoded together. Others wait their turn."""
    tokens_per_pass: PositiveInt = 1024
    """Tokens in one forward pass. A longer prompt takes several."""
