"""Constrained decoding: compile grammars with llguidance, and follow each sequence through its grammar."""

import asyncio
import copy
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from strop.chat.grammar import Stage, grammar_for, stage_of
from strop.chat.template import Template
from strop.core.errors import NoGrammars, UsageError
from strop.core.lru import LruCache
from strop.core.masks import Mask, Masks, entry_for, mask_of
from strop.core.sampler import SamplingParams, Structure

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CACHED_GRAMMARS = 64
_LIMITS = LLParserLimits(verbose_errors=False)


class Matcher:
    """One sequence's position in its grammar. Once the grammar is complete, or has failed, only EOS is allowed."""

    def __init__(self, matcher: LLMatcher) -> None:
        self.allowed: Masks = []
        self._matcher = matcher
        self._first_index: dict[Mask, int] = {}

    def next_mask(self) -> Mask:
        """Call this once for each token, before `advance`. It adds the mask to `allowed`."""
        mask = mask_of(self._matcher.compute_bitmask())
        self.allowed.append(entry_for(mask, len(self.allowed), self._first_index))
        return mask

    def advance(self, token: int) -> None:
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)

    @property
    def error(self) -> UsageError | None:
        if not self._matcher.is_error():
            return None
        reason = self._matcher.get_error().partition("\n")[0]
        return UsageError(f"The request's schema cannot be enforced: {reason:.300}. Simplify it.")


class GrammarCompiler:
    """Compiles on a thread of its own, so neither the event loop nor the running sequences wait for it."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", vocabulary_size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocabulary_size, self._eos_ids = tokenizer, vocabulary_size, eos_ids
        self._thread = ThreadPoolExecutor(1, "grammar")
        self._compiled: LruCache[tuple[str, Stage], LLMatcher] = LruCache(CACHED_GRAMMARS)

    async def matcher(self, prompt_ids: Sequence[int], params: SamplingParams) -> Matcher | None:
        if params.structure is None:
            return None
        if params.min_tokens or params.ignore_eos:
            raise NoGrammars("min_tokens and ignore_eos cannot be used with structured output.")
        return await asyncio.wrap_future(self._thread.submit(self._start, prompt_ids, params.structure))

    def _start(self, prompt_ids: Sequence[int], structure: Structure) -> Matcher:
        stage, key = stage_of(self._template, structure, prompt_ids), repr(structure)
        if (compiled := self._compiled.get((key, stage))) is None:
            self._compiled.put((key, stage), compiled := self._compile(structure, stage))
        return Matcher(compiled.deep_copy())

    def _compile(self, structure: Structure, stage: Stage) -> LLMatcher:
        grammar = grammar_for(self._template, structure, stage)
        compiled = LLMatcher(self._vocabulary, grammar, log_level=0, limits=_LIMITS)
        compiled.compute_bitmask()  # some grammars fail only here
        if error := Matcher(compiled).error:
            raise error
        return compiled

    @cached_property
    def _template(self) -> Template:
        return Template(self._tokenizer)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        if not hasattr(self._tokenizer, "backend_tokenizer") or not self._eos_ids:
            raise NoGrammars("Structured output needs a model with a tokenizer.json and an EOS token.")
        backend = copy.copy(self._tokenizer.backend_tokenizer)
        backend.no_padding()
        backend.no_truncation()
        try:
            return LLTokenizer(
                backend.to_str(), max(self._vocabulary_size, len(self._tokenizer)), sorted(self._eos_ids)
            )
        except ValueError as error:
            raise NoGrammars(f"Structured output does not work with this model's tokenizer: {error}") from None
