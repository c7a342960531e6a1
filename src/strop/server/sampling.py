"""The fields of a request that say how to sample."""

from typing import Annotated

from pydantic import Field

from strop.chat.reading import Reading
from strop.core.sampler import SamplingParams, derive_seed
from strop.server.body import Body, TokenIds

MAX_CHOICES = 256

TopCount = Annotated[int, Field(ge=0, le=20)]
StopString = Annotated[str, Field(max_length=1024)]


class Sampling(Body):
    """The model's generation config is never applied: without these, the distribution is the model's own."""

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int = Field(16, ge=1)
    """A reply also ends where the context does."""
    min_tokens: int = Field(0, ge=0)
    temperature: float = Field(1.0, ge=0, le=1e6)
    """0 is greedy."""
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    """0 and -1 are off."""
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=1e-3, le=1e3)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Field(max_length=64)] = ""
    stop_token_ids: TokenIds = Field([], max_length=64)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: TopCount | None = None
    """How many of the likeliest tokens to give beside each sampled one. 0 gives the sampled token only."""

    @property
    def top_count(self) -> int | None:
        """None if no log-probabilities are wanted."""
        return self.logprobs

    @property
    def reply_tokens(self) -> int:
        return self.max_tokens

    @property
    def reading(self) -> Reading:
        stop = tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))
        return Reading(stop, self.include_stop_str_in_output, not self.skip_special_tokens)

    def params(self, index: int) -> SamplingParams:
        """For the reply with this index among the `n`."""
        return SamplingParams(
            max_tokens=self.reply_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=max(self.top_k, 0),
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=derive_seed(self.seed, index) if index and self.seed is not None else self.seed,
            stop=self.reading.stop,
            stop_token_ids=tuple(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            min_tokens=self.min_tokens,
            top_logprobs=self.top_count or 0,
        )
