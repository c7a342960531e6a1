"""The state of one request."""

import asyncio
import random
from collections import abc
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from strop.core.sampler import Completion, SamplingParams, VersionSpan, cache_keys
from strop.inference.engine.matcher import Matcher

Detokenize = Callable[[list[int]], str]


class Sampled(NamedTuple):
    """One token. `kept` holds the tokens that it was drawn from, if those were asked for."""

    token: int
    logprob: float
    top_logprobs: dict[int, float]
    kept: abc.Sequence[int] | None


class Sequence:
    """`tokens` is the prompt and the completion so far. The first `cached` of them have a KV cache slot in `slots`.

    `keys` are their `cache_keys`.
    """

    def __init__(self, prompt_ids: Iterable[int], params: SamplingParams, limit: int, eos_ids: frozenset[int]) -> None:
        self.params = params
        self.tokens = list(prompt_ids)
        self.keys: list[int] = cache_keys(self.tokens, params.images).tolist() if params.images else self.tokens
        self.prompt_hash = hash(tuple(self.keys))
        self.max_tokens = min(params.max_tokens, limit)
        self.stop_ids = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else eos_ids)
        self.slots = np.empty(len(self.tokens) + self.max_tokens, dtype=np.int64)
        self.cached = 0
        self.indivisible: abc.Container[int] = ()  # positions that must be in the same pass as the one before them
        self.random = random.Random(params.seed)
        self.completion = Completion()
        self.matcher: Matcher | None = None
        self.error: Exception | None = None
        self.aborted = False
        self.streamed = False  # whether each token sets `changed`, or only the last
        self.changed = asyncio.Event()
        self._text = ""

    def text(self) -> str:
        """`tokens` with one character for each, which `str.rfind` searches much faster than Python could."""
        self._text += "".join(map(chr, self.tokens[len(self._text) :]))
        return self._text

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed for `prompt_logprobs`."""
        if self.params.prompt_logprobs is None or self.completion.token_ids:
            return range(0)
        return range(len(self.completion.prompt_logprobs), len(self.tokens) - 1)

    def append(self, sampled: Sampled, version: int, detokenize: Detokenize) -> None:
        """Add a sampled token, and check the stop conditions."""
        completion, token = self.completion, sampled.token
        self.tokens.append(token)
        if self.keys is not self.tokens:
            self.keys.append(token)
        completion.token_ids.append(token)
        completion.logprobs.append(sampled.logprob)
        if self.params.top_logprobs:
            completion.top_logprobs.append(sampled.top_logprobs)
        if sampled.kept is not None:
            completion.kept.append(sampled.kept)
        length = len(completion.token_ids)
        if self.matcher:
            completion.allowed.append(self.matcher.allowed[length - 1])
            self.error = self.matcher.error
        start = (
            completion.versions.pop().start
            if completion.versions and completion.versions[-1].version == version
            else length - 1
        )
        completion.versions.append(VersionSpan(version, start, length))
        if token in self.stop_ids or (length > self.params.min_tokens and self._hits_stop_string(detokenize)):
            completion.finish_reason = "stop"
        elif length == self.max_tokens:
            completion.finish_reason = "length"

    def _hits_stop_string(self, detokenize: Detokenize) -> bool:
        """Whether the newest token completes a stop string. Tokens are at least a byte, which bounds the search."""
        if not self.params.stop:
            return False
        tail = self.completion.token_ids[-1 - max(len(stop.encode()) for stop in self.params.stop) :]
        now, before = detokenize(tail), detokenize(tail[:-1])
        return any(now.count(stop) > before.count(stop) for stop in self.params.stop)
