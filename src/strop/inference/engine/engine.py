"""The engine's request loop: continuous batching, streaming, and weight updates between forward passes."""

import asyncio
from collections import abc
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import cached_property, partial

import torch
from transformers import PreTrainedTokenizerBase

from strop.core.errors import PromptTooLong, RunError, StropError, UsageError, describe
from strop.core.sampler import Completion, SamplingParams, Weights
from strop.inference.engine.cache import CacheSizes
from strop.inference.engine.cpu_decoder import has_cpu_decoder
from strop.inference.engine.drafts import Drafter
from strop.inference.engine.hybrid_scheduler import HybridScheduler
from strop.inference.engine.matcher import GrammarCompiler
from strop.inference.engine.model_runner import BatchedModelRunner, UnsharedModelRunner
from strop.inference.engine.scheduler import ScheduledBatch, Scheduler
from strop.inference.engine.sequence import Sampled, Sequence
from strop.inference.settings import InferenceSettings
from strop.model.activations import ActivationCache
from strop.model.device import compute, compute_now
from strop.model.loading import check_embedded
from strop.model.lora import InferenceAdapter
from strop.model.model import Model
from strop.model.quantization import quantized_weights

# The token capacity for a model that cannot share prefixes, since its own cache has an unknown size per token.
UNSHARED_TOKENS = 2**16
STATES_PER_SEQUENCE = 8  # the most recurrent states, including snapshots, for each of `max_sequences`
MIN_STATES = 3  # the state of zeros, and one sequence's before and after a pass


class Engine:
    """A `Sampler`. Sequences join and leave between forward passes, and a shared prefix is computed once."""

    def __init__(
        self,
        model: Model,
        tokenizer: PreTrainedTokenizerBase,
        settings: InferenceSettings,
        activations: ActivationCache | None = None,
    ) -> None:
        """While `activations` is open, the engine keeps its matmuls' outputs there, for a trainer of this model."""
        self.model, self.activations = model, activations
        self.version = 0
        self.computed_tokens = 0
        capacity, self._state_rows = _cache_capacity(model, settings)
        self.context_tokens = min(model.context_tokens, capacity)
        limits = capacity, settings.max_sequences, settings.tokens_per_pass
        self.scheduler = HybridScheduler(*limits, self._state_rows) if self._state_rows else Scheduler(*limits)
        self._runner = self._new_runner()
        self._tokens_per_pass = settings.tokens_per_pass
        self._adapter = InferenceAdapter(model)
        self._eos_ids = model.eos_token_ids | ({tokenizer.eos_token_id} - {None})
        self._grammars = GrammarCompiler(tokenizer, model.vocabulary_size, self._eos_ids)
        self._detokenize = lambda token_ids: str(tokenizer.decode(token_ids))
        self._loop: asyncio.Task[None] | None = None
        self._step_lock = asyncio.Lock()  # weights may change only between forward passes
        self._unpaused = asyncio.Event()
        self._unpaused.set()

    async def sample(self, prompt_ids: abc.Sequence[int], params: SamplingParams) -> Completion:
        async with aclosing(self._generate(prompt_ids, params, streamed=False)) as updates:
            return await anext(completion async for completion in updates if completion.finish_reason)

    def stream(self, prompt_ids: abc.Sequence[int], params: SamplingParams) -> AsyncGenerator[Completion, None]:
        """Yield the completion whenever it has grown. Closing or cancelling the generator frees its cache slots."""
        return self._generate(prompt_ids, params, streamed=True)

    async def _generate(
        self, prompt_ids: abc.Sequence[int], params: SamplingParams, *, streamed: bool
    ) -> AsyncGenerator[Completion, None]:
        seq = Sequence(prompt_ids, params, self._max_new_tokens(prompt_ids), self._eos_ids)
        self.model.check_images(prompt_ids, params.images)
        if self.model.vision and self.model.vision.bidirectional:
            seq.indivisible = {place for span in params.images for place in range(span.start + 1, span.end)}
        seq.streamed, seq.matcher = streamed, await self._grammars.matcher(prompt_ids, params)
        self.scheduler.waiting.append(seq)
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._run())
        try:
            finished = False
            while not finished:
                await seq.changed.wait()
                seq.changed.clear()
                if seq.error:
                    raise seq.error
                finished = seq.aborted or seq.completion.finish_reason is not None
                yield seq.completion
        finally:
            if not seq.completion.finish_reason:
                self.scheduler.remove(seq)

    async def update(self, weights: Weights) -> None:
        """Load new weights and reset the KV cache. Running sequences are prefilled again, and continue."""
        async with self._step_lock:
            await compute(partial(self._load_weights, weights))
            self.version = weights.version
            self._reset_cache()

    def free_cache(self) -> None:
        """Free the KV cache before a training step, unless a sequence is in flight. CUDA graphs stay."""
        if not len(self.scheduler):
            if self._step_lock.locked():  # a pass for cancelled sequences may still be writing to the cache
                compute_now(lambda: None)
            if self.activations:
                self.activations.close(self.scheduler.tree.find)
            self._reset_cache()

    async def pause(self) -> None:
        """Finish the current forward pass, and start no other until `resume`."""
        async with self._step_lock:
            self._unpaused.clear()

    def resume(self) -> None:
        self._unpaused.set()

    def abort(self) -> None:
        """End every stream now, without a finish reason."""
        for seq in [*self.scheduler.running, *self.scheduler.waiting]:
            seq.aborted = True
            seq.changed.set()
            self.scheduler.remove(seq)

    def statistics(self) -> dict[str, int]:
        tree = self.scheduler.tree
        return {
            "running": len(self.scheduler.running),
            "slots": tree.capacity,
            "slots_used": tree.capacity - tree.free,
            "computed_tokens": self.computed_tokens,
        }

    def _max_new_tokens(self, prompt_ids: abc.Sequence[int]) -> int:
        if len(prompt_ids) >= self.context_tokens:
            by_cache = self.context_tokens < self.model.context_tokens
            raise PromptTooLong(
                f"This model's maximum context length is {self.context_tokens} tokens, and the prompt has "
                f"{len(prompt_ids)}. Shorten the prompt{', or raise inference.cache_gib' if by_cache else ''}."
            )
        check_embedded(self.model, max(prompt_ids, default=0))
        if not len(prompt_ids) or min(prompt_ids) < 0 or max(prompt_ids) >= self.model.vocabulary_size:
            raise UsageError(f"A prompt needs at least one token, each from 0 to {self.model.vocabulary_size - 1}.")
        return self.context_tokens - len(prompt_ids)

    async def _run(self) -> None:
        while await self._collect_arrivals():
            await self._unpaused.wait()
            async with self._step_lock:
                try:
                    await self._step()
                except Exception as error:  # every waiting stream must get the error
                    self._fail_running(error)

    async def _collect_arrivals(self) -> int:
        """Yield to the event loop until no new requests arrive, so that batches do not depend on timing.

        Returns the number of waiting and running sequences.
        """
        for _ in range(16):
            count = len(self.scheduler)
            await asyncio.sleep(0)
            await asyncio.sleep(0)
            if count == len(self.scheduler):
                break
        return len(self.scheduler)

    async def _step(self) -> None:
        if not self._unpaused.is_set():  # `pause` got the lock first
            return
        batch = self.scheduler.schedule()
        if not batch.tokens:
            return
        # Rejected drafts take slots. Whether a step's activations fit would then depend on when its requests arrived.
        if self._drafter:
            self._drafter.extend(batch, 0 if self.activations and self.activations.is_open else self._tokens_per_pass)
        sampled = await compute(partial(self._forward, batch))
        self.computed_tokens += len(batch.tokens)
        ready = list(zip(batch.ready, batch.ready_indices, strict=True))
        while True:
            for (seq, index), token in zip(ready, sampled, strict=True):
                self._append(seq, token)
                if self._drafter:
                    self._drafter.observe(seq, index)
            if not (ready := self._accepted(batch, ready)):
                return
            sampled = await compute(partial(self._sample_after_drafts, ready))

    def _append(self, seq: Sequence, token: Sampled) -> None:
        seq.append(token, self.version, self._detokenize)
        if seq.completion.finish_reason:
            if self.model.mixture and seq.params.routing_start is not None and seq in self.scheduler.running:
                assert isinstance(self._runner, BatchedModelRunner)
                seq.completion.routing = self._runner.routing(seq)
            self.scheduler.remove(seq)
        if seq.streamed or seq.completion.finish_reason or seq.error:
            seq.changed.set()

    def _accepted(self, batch: ScheduledBatch, ready: list[tuple[Sequence, int]]) -> list[tuple[Sequence, int]]:
        """The running sequences that have just drawn a draft token, each with that token's index in the batch."""
        if not batch.drafts:
            return []
        drafts = ((seq, batch.drafts.get((index, seq.tokens[-1]))) for seq, index in ready)
        return [(seq, index) for seq, index in drafts if index is not None and seq in self.scheduler.running]

    @cached_property
    def _drafter(self) -> Drafter | None:
        """The CPU decoder's results do not depend on the batch, so there drafts change no bit of any reply."""
        return Drafter(self.scheduler.tree) if has_cpu_decoder(self.model) else None

    @torch.inference_mode()
    def _sample_after_drafts(self, ready: list[tuple[Sequence, int]]) -> list[Sampled]:
        assert isinstance(self._runner, BatchedModelRunner)
        return self._runner.sample_after_drafts([seq for seq, _ in ready], [index for _, index in ready])

    @torch.inference_mode()
    def _forward(self, batch: ScheduledBatch) -> list[Sampled]:
        return self._runner.sample(batch)

    @torch.no_grad()
    def _load_weights(self, weights: Weights) -> None:
        if weights.lora_scale is not None:
            self._adapter.apply(weights.tensors, weights.lora_scale)
            return
        if quantized_weights(self.model):
            raise UsageError("This sampler's model is quantised (lora.quantize), so it takes only adapters.")
        self._adapter.remove()
        for name, parameter in self.model.named_parameters():
            if parameter.data_ptr() != (tensor := weights.tensors[name]).data_ptr():  # the trainer may share our model
                parameter.copy_(tensor)

    def _fail_running(self, cause: Exception) -> None:
        error = cause if isinstance(cause, StropError) else RunError(f"The sampler failed with {describe(cause)}.")
        for seq in list(self.scheduler.running):
            seq.error = error
            seq.changed.set()
            self.scheduler.remove(seq)
        self._reset_cache()  # the failed pass left slots half written

    def _reset_cache(self) -> None:
        self.scheduler.reset_cache()
        self._runner.reset()
        vars(self).pop("_drafter", None)

    def _new_runner(self) -> BatchedModelRunner | UnsharedModelRunner:
        if self.model.shares_prefixes:
            return BatchedModelRunner(self.model, self.scheduler.tree.capacity, self._state_rows, self.activations)
        return UnsharedModelRunner(self.model)


def _cache_capacity(model: Model, settings: InferenceSettings) -> tuple[int, int]:
    """How many tokens the cache holds, and how many recurrent states. States take at most half of it."""
    tokens, states = UNSHARED_TOKENS, 0
    if model.shares_prefixes:
        sizes, total = CacheSizes(model), settings.cache_bytes
        if sizes.state:
            states = max(MIN_STATES, min(int(total / 2 / sizes.state), STATES_PER_SEQUENCE * settings.max_sequences))
        tokens = int((total - states * sizes.state) / max(sizes.token, 1))
    if tokens < 2:
        raise UsageError(f"inference.cache_gib = {settings.cache_bytes / 2**30:g} cannot hold a prompt and a reply.")
    return min(tokens, settings.max_sequences * model.context_tokens), states
