"""The trainer of a whole model, or of one rank's shard of it."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from statistics import median_low
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from torch import Tensor

from strop.core.batch import Batch, Logprobs, Output, Sample
from strop.core.concurrency import uninterrupted
from strop.core.errors import FolderError, RunError
from strop.core.sampler import Weights
from strop.model.activations import ActivationCache
from strop.model.checkpoint import read_state, upgraded, write_state
from strop.model.device import OutOfMemory, compute, return_freed_memory
from strop.model.export import export_model
from strop.model.loading import check_embedded
from strop.model.model import Model
from strop.model.recompute import recomputed
from strop.model.shards import all_gather_values, all_sum, is_sharded, rank_and_size, reshard
from strop.storage.files import writing
from strop.storage.paths import fetched, staged
from strop.trainer.gradient import CHUNK_LOGITS, Gradient, Measured
from strop.trainer.optimizer import Optimizer
from strop.trainer.packing import PADDING, Pack, input_keys, pack, pack_padded
from strop.trainer.prefixes import PrefixCache, prefix_overhead
from strop.trainer.reference import FrozenModel, RemoteFrozenModel
from strop.trainer.retry import PassSizes, free_failed_pass
from strop.trainer.settings import TrainerSettings
from strop.weight_sync.broadcast import BroadcastSender
from strop.weight_sync.files import FileSender
from strop.weight_sync.method import Sender

SENDERS: dict[str, type[Sender]] = {"files": FileSender, "broadcast": BroadcastSender}
MISMATCH_TOKENS = 128  # the trained tokens that get a second forward pass, if the sampler's activations are reused

log = logging.getLogger("strop")


class Trainer:
    """A `Learner`. `frozen` may hold a "reference" and a "teacher" model.

    With `returns_memory`, it returns freed memory to the OS before and after each step, which takes a little time.
    """

    def __init__(
        self,
        gradient: Gradient,
        optimizer: Optimizer,
        settings: TrainerSettings,
        frozen: Mapping[str, FrozenModel] | None = None,
        returns_memory: bool = False,
    ) -> None:
        self.model = gradient.model
        self.optimizer = optimizer
        self._gradient = gradient
        self._settings = settings
        self._frozen = frozen or {}
        self._return_memory = return_freed_memory if returns_memory else lambda: None
        # Any of the base model's weights will do for finding the rank and the world size.
        self._master = next(self.model.parameters())
        self._senders = {name: kind(self.model, optimizer.masters, optimizer.dtype) for name, kind in SENDERS.items()}
        self._prefix_overhead = cache(partial(prefix_overhead, self.model))
        self._loss: float | None = None  # summed since the last update, or None before the first backward pass
        self._accumulated: list[Batch] = []  # the batches since the last update
        if settings.recompute:
            _checkpoint_blocks(self.model)

    def reuse(self, activations: ActivationCache | None) -> None:
        """Until each step's first update, use the activations of a sampler that shares this model."""
        self._gradient = replace(self._gradient, activations=activations)

    async def start(self, checkpoint: str | None) -> None:
        self._close_senders()
        for model in self._frozen.values():  # fail now if a teacher is unreachable, before any rollouts are sampled
            await model([], 1.0)
        if checkpoint:
            await compute(partial(self._restore, checkpoint))
        self._loss, self._accumulated = None, []
        self._return_memory()

    async def forward_backward(self, batch: Batch, *, backward: bool = True) -> Output:
        loss, batches, clear = self._loss, [batch], backward and self._loss is None
        while True:
            if clear:
                await compute(self._return_memory)
                await compute(self.optimizer.clear)
            try:
                for current in batches:
                    output = await self._run(current, backward)
                break
            except OutOfMemory:  # leave this block before going on, since the traceback holds the activations
                if backward:
                    # Part of a gradient cannot be taken out of the accumulators, so all of it is computed again.
                    # Until that is done, a NaN loss keeps `optim_step` from applying what is there.
                    self._loss = None if loss is None else math.nan
                    batches, clear = [*self._accumulated, batch], True
            await compute(partial(free_failed_pass, self.model))
            await compute(partial(self._shrink, current.samples, backward))
        if backward:
            self._loss = (loss or 0.0) + output.sums["loss"]
            self._accumulated.append(batch)
        return output

    async def optim_step(self, lr: float) -> float:
        loss, self._loss, self._accumulated = self._loss, None, []
        if self._gradient.activations:
            self._gradient.activations.clear()
        if loss is None or not math.isfinite(loss):
            return 0.0 if loss is None else math.nan
        return await uninterrupted(compute(partial(self._step, lr)))

    async def save(self, folder: str) -> None:
        await uninterrupted(compute(partial(self._save, folder)))

    async def export(self, folder: str) -> None:
        await compute(return_freed_memory)
        weights, compact = self.optimizer.weights(), self.optimizer.is_compact
        await uninterrupted(compute(partial(export_model, folder, self.model, weights, compact=compact)))

    async def send_weights(self, method: str, action: str, **arguments: Any) -> Any:
        return await compute(partial(getattr(self._senders[method], action), **arguments))

    def weights(self, version: int) -> Weights:
        """The trainable tensors, not copied, for an engine in this process."""
        tensors = {name: each for name, each in self.model.named_parameters() if each.requires_grad}
        lora = self.model.lora
        return Weights(version, tensors, lora_scale=lora.scale if lora else None)

    async def close(self) -> None:
        self._close_senders()
        for model in self._frozen.values():
            if isinstance(model, RemoteFrozenModel):
                await model.close()

    def _step(self, lr: float) -> float:
        norm = self.optimizer.step(lr)
        self._return_memory()
        return norm

    async def _run(self, batch: Batch, backward: bool) -> Output:
        packs = await compute(partial(self._packs, batch.samples))
        if self._gradient.activations and batch.samples:
            self._gradient.activations.discard(_mismatch_sequence(batch.samples))
        others, prefixes = await self._other_logprobs(packs, batch), PrefixCache(self.model)

        def run(pack: Pack, known: Mapping[str, Tensor]) -> Measured:
            with torch.set_grad_enabled(backward):
                return self._gradient.add(pack, known, batch, rank_and_size(self._master)[1], prefixes)

        sums = Counter(dict.fromkeys(("loss", "tokens/trained", "tokens/computed"), 0))
        logprobs: dict[Sample, Logprobs] = defaultdict(dict)
        loads = []
        for each, known in zip(packs, others, strict=True):
            policy, part, expert_loads = await compute(partial(run, each, known))
            sums.update(part)
            loads.append(expert_loads)
            for name, values in {**known, "policy": policy}.items():
                for sample, own in zip(each.samples, each.by_sample(values.cpu().numpy()), strict=True):
                    logprobs[sample][name] = own
        await compute(prefixes.close)
        if not backward:
            await compute(partial(reshard, self.model))
        totals = await compute(partial(all_sum, sums, self._master))
        if loads and loads[0].size:
            totals |= await compute(partial(self._expert_imbalance, np.sum(loads, axis=0)))
        return Output([logprobs[sample] for sample in batch.samples], totals)

    def _expert_imbalance(self, loads: NDArray[np.int64]) -> dict[str, float]:
        """The busiest expert's tokens divided by the mean, summed over the layers."""
        totals = np.sum(all_gather_values(loads.ravel().tolist(), self._master), axis=0).reshape(loads.shape)
        return {
            "expert_imbalance": float((totals.max(1) / totals.mean(1)).sum()),
            "expert_imbalance/weight": len(loads),
        }

    def _packs(self, samples: Sequence[Sample]) -> list[Pack]:
        """The micro-batches."""
        check_embedded(self.model, max((int(sample.token_ids.max()) for sample in samples), default=0))
        for sample in samples:
            self.model.check_images(sample.token_ids, sample.images)
        packs = self._pack(samples, *self._microbatch_tokens(samples))
        # The ranks all-gather each block together, so all of them must make the same number of passes.
        (most,) = max(all_gather_values([len(packs)], self._master))
        return packs + [PADDING] * (int(most) - len(packs))

    def _pack(self, samples: Sequence[Sample], max_tokens: int, usual_tokens: int) -> list[Pack]:
        if not self.model.shares_prefixes:
            return pack_padded(samples, usual_tokens)
        # Ranks must take their forward and backward passes in the same order, which a cached prefix would upset.
        if is_sharded(self._master):
            return pack(samples, max_tokens, usual_tokens)
        return pack(samples, max_tokens, usual_tokens, partial(self._prefix_overhead, bool(self._settings.recompute)))

    def _microbatch_tokens(self, samples: Sequence[Sample]) -> tuple[int, int]:
        longest = max((len(sample.token_ids) for sample in samples), default=0)
        return self._settings.microbatch_tokens(self.model.device.type, longest, bool(self.model.lora))

    def _shrink(self, samples: Sequence[Sample], backward: bool) -> None:
        """Use less memory from now on, because these samples did not fit. Raise if nothing is left to try."""
        limits, recompute = self._microbatch_tokens(samples), bool(self._settings.recompute)
        # A cached prefix takes more memory than its tokens say, so such a micro-batch counts as full.
        largest = max(
            (limits[0] if each.prefixes else len(each.tokens) for each in self._pack(samples, *limits)), default=0
        )
        indivisible = max((len(each.tokens) for each in self._pack(samples, 1, 1)), default=0)
        # Activation checkpointing saves nothing without a backward pass.
        failed = PassSizes(largest, self._gradient.chunk_logits or CHUNK_LOGITS, recompute or not backward)
        if is_sharded(self._master):  # the other ranks are waiting in a collective operation
            options = [f"trainer.tokens_per_microbatch = {max(largest // 2, indivisible)}"] * (largest > indivisible)
            options += ["trainer.recompute = true"] * (not failed.recompute) + ["more trainer.processes"]
            raise RunError(
                f"The trainer ran out of memory with micro-batches of up to {largest:,} tokens, and a sharded trainer "
                f"cannot retry a step. Run again to resume, with {', or '.join(options)}."
            )
        if (sizes := failed.smaller(indivisible)) is None:
            raise RunError(
                f"The trainer ran out of memory even with the smallest micro-batches, of up to {indivisible:,} tokens"
                f"{', and activation checkpointing' if backward else ''}. Use shorter sequences, set lora.rank, lower "
                "inference.cache_gib, or raise trainer.processes."
            )
        changes: dict[str, Any] = {}
        if sizes.tokens < failed.tokens:
            changes["tokens_per_microbatch"] = sizes.tokens
        if sizes.recompute and not failed.recompute:
            changes["recompute"] = True
            _checkpoint_blocks(self.model)
        self._settings = self._settings.model_copy(update=changes)
        self._gradient = replace(self._gradient, chunk_logits=sizes.chunk_logits)
        log.warning(
            "The trainer ran out of memory. It tries again, and goes on, with %s. The gradient does not change.",
            ", ".join(f"trainer.{key} = {value}".lower() for key, value in changes.items()) or "smaller logit chunks",
        )

    async def _other_logprobs(self, packs: Sequence[Pack], batch: Batch) -> list[dict[str, Tensor]]:
        """The log-probabilities of the reference model, the teacher and the old policy, for each micro-batch.

        They come from `Sample.earlier` if an earlier pass stored them. Otherwise the frozen models are run.
        """
        kept = any(sample.earlier for sample in batch.samples)
        if self._frozen:  # a rank without samples must take the same path as the others
            kept = bool(max(await compute(partial(all_gather_values, [kept], self._master)))[0])
        if kept:
            return [{name: torch.from_numpy(values) for name, values in each.earlier().items()} for each in packs]
        chunk_logits = self._gradient.chunk_logits
        found = {name: await model(packs, batch.temperature, chunk_logits) for name, model in self._frozen.items()}
        return [{name: found[name][index] for name in found} for index in range(len(packs))]

    def _close_senders(self) -> None:
        for sender in self._senders.values():
            sender.close()

    def _restore(self, checkpoint: str) -> None:
        try:
            with fetched(checkpoint) as folder:
                self.optimizer.restore(upgraded(read_state(folder), self.model))
        except (OSError, SafetensorError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise FolderError(f"The checkpoint {checkpoint} cannot be read: {cause}.") from error

    def _save(self, folder: str) -> None:
        with writing(folder), staged(folder) as local:
            write_state(local, self.optimizer.state())


def _mismatch_sequence(samples: Sequence[Sample]) -> NDArray[np.integer]:
    """The cache keys of a sequence that the trainer computes itself, because reused activations show no mismatch.

    It is the shortest that has as many trained tokens as a typical reply, or `MISMATCH_TOKENS` of them.
    """
    count = min(median_low(len(sample.trained) for sample in samples), MISMATCH_TOKENS)
    return min((input_keys(each)[: each.trained[count - 1]] for each in samples if len(each.trained) >= count), key=len)


def _checkpoint_blocks(model: Model) -> None:
    for block in model.blocks():
        if getattr(block.forward, "func", None) is not recomputed:  # several trainers may share the model
            block.forward = partial(recomputed, block.forward)
