"""The interface to whatever generates tokens: the embedded engine, or remote servers."""

import base64
import hashlib
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from strop.core.images import ImageSpan
from strop.core.masks import Masks

FinishReason = Literal["stop", "length"]
Routing = NDArray[np.int16]
"""The experts that a mixture chose: [tokens, layers, experts per token]. -1 stands for a choice that is not known."""


@dataclass(frozen=True, slots=True)
class Structure:
    """Structured output: what a chat reply must be like. The sampler enforces it with a grammar.

    An answer must fit `schema`. The reply must call one of the tools in `must_call`, if there are any. `tools` maps
    names to schemas, which are enforced exactly for the `strict` tools, and as far as possible for the others.
    The prompt's last `prefix_length` tokens are the start of the reply.
    """

    schema: dict[str, Any] | None = None
    tools: dict[str, dict[str, Any]] = field(default_factory=dict)
    must_call: tuple[str, ...] = ()
    strict: tuple[str, ...] = ()
    one_call: bool = False
    prefix_length: int = 0


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How to sample one reply. A temperature of 0 is greedy; the defaults leave the distribution as it is."""

    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    min_tokens: int = 0
    top_logprobs: int = 0
    prompt_logprobs: int | None = None
    """Also return the prompt's log-probabilities, with this many top alternatives. Embedded engine only."""
    return_kept: bool = False
    """Also return the tokens that top-p, top-k and min-p kept for each draw, so that the trainer can do the same."""
    routing_start: int | None = None
    """Also return a mixture's routing from this position of the prompt on, so that the trainer can replay it."""
    structure: Structure | None = None
    images: tuple[ImageSpan, ...] = ()
    """The images in the prompt, in order."""


class Ranked(NamedTuple):
    """A token's log-probability at temperature 1, and its rank, which is 1 for the likeliest."""

    logprob: float
    rank: int


class VersionSpan(NamedTuple):
    """Tokens `start` to `end` (exclusive) of a reply came from the weights after `version` steps."""

    version: int
    start: int
    end: int


@dataclass(slots=True)
class Completion:
    """A sampled reply. The token that stopped it, such as end-of-turn, is its last.

    Log-probabilities are those of the distribution that was sampled from. Greedy decoding has no such
    distribution, and reports those at temperature 1. `finish_reason` is None while the reply still grows.
    """

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[VersionSpan] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    prompt_logprobs: list[dict[int, Ranked]] = field(default_factory=list)  # from the prompt's second token on
    kept: list[Sequence[int]] = field(default_factory=list)
    routing: Any = field(default=None, compare=False)
    """If asked for, a `Routing` that ends just before the last token, which the model never reads."""
    allowed: Masks = field(default_factory=list)
    """With a `structure`, what its grammar allowed for each token."""


def routing_to_text(routing: Routing | None) -> str | None:
    """As vLLM sends it: NumPy's file format, in base64."""
    if routing is None:
        return None
    np.save(file := io.BytesIO(), routing)
    return base64.b64encode(file.getvalue()).decode()


def routing_from_text(text: str | None) -> Routing | None:
    return np.lib.format.read_array(io.BytesIO(base64.b64decode(text))).astype(np.int16) if text else None


@dataclass(frozen=True)
class Weights:
    """A model's parameters after `version` steps: as `tensors` in this process, in a `folder`, or to be broadcast.

    With a `lora_scale`, the tensors are those of an adapter.
    """

    version: int
    tensors: Mapping[str, Any] = field(default_factory=dict)
    folder: str | None = None
    lora_scale: float | None = None


class Sampler(Protocol):
    @property
    def context_tokens(self) -> int:
        """The most tokens that a prompt and its reply may hold together."""

    async def sample(self, prompt_ids: Sequence[int], params: SamplingParams) -> Completion:
        """Sample a reply, cut short where the context ends. Raises `PromptTooLong` if no token fits."""

    async def update(self, weights: Weights) -> None:
        """Use these weights for every token from now on, and reset the KV cache."""


def cache_keys(token_ids: Sequence[int] | NDArray[np.integer], images: Sequence[ImageSpan]) -> NDArray[np.int64]:
    """What a prefix tree must match on. All images have the same placeholders, so theirs are mixed with the digest."""
    keys = np.array(token_ids, dtype=np.int64)
    for span in images:
        keys[span.start : span.end] ^= ~(int(span.image.digest[:16], 16) >> 1)  # negative, unlike any token
    return keys


def derive_seed(*parts: int | str | None) -> int:
    """An independent 63-bit seed for each distinct list of parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
