"""One optimizer step from one batch."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from strop.algorithms.surrogates import Loss, Tokens
from strop.core.batch import Batch, Sample
from strop.core.sampler import Weights
from strop.model.device import compute
from strop.model.files import copy_tokenizer, export
from strop.model.model import Model
from strop.model.shards import from_each_rank, place, whole
from strop.trainer.errors import reading, writing
from strop.trainer.logprobs import target_logprobs
from strop.trainer.optimizer import Optimizer
from strop.trainer.packing import Pack, pack
from strop.trainer.publisher import Publisher
from strop.trainer.settings import TrainerSettings
from strop.trainer.stages import uninterrupted
from strop.trainer.state import read_state, write_state
from strop.transport.storage import fetched, staged

SUMS = ("loss", "mismatch", "trained", "computed")

log = logging.getLogger("strop")


class Trainer:
    """A `Learner` and its `Stages`, for a whole model or for one rank's shard of it.

    `version` counts the steps taken, and `schedule` gives a step's learning rate. With a `publisher`, the sampler
    gets its weights as a folder.
    """

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer,
        loss: Loss,
        schedule: Callable[[int], float],
        settings: TrainerSettings,
        publisher: Publisher | None = None,
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.version = 0
        self._loss = loss
        self._schedule = schedule
        self._settings = settings
        self._publisher = publisher
        self._sums: Counter[str] = Counter()
        self._master = next(iter(optimizer.masters.values()))  # any one knows the ranks
        self._rank, self._ranks = place(self._master)
        if settings.recompute:
            for block in model.blocks():
                block.forward = partial(_recomputed, block.forward)

    async def step(self, batch: Batch) -> dict[str, float]:
        await self.backward(batch)
        return await self.apply()

    async def backward(self, batch: Batch) -> None:
        self._sums = Counter()
        await compute(self.optimizer.clear)
        packs = await compute(partial(self._packs, batch))
        counts = await compute(partial(from_each_rank, [len(packs)], self._master))
        for micro_batch in packs:
            self._sums.update(await compute(partial(self._backward, micro_batch, batch)))
        for _ in range(int(max(counts)[0]) - len(packs)):
            await compute(self._keep_company)

    async def apply(self) -> dict[str, float]:
        return await uninterrupted(compute(self._apply))

    async def weights(self) -> Weights:
        if self._publisher:
            return Weights(self.version, folder=await self._publisher.publish(self, self.version))
        return Weights(self.version, dict(self.model.named_parameters()))

    async def start(self, checkpoint: str | None, version: int) -> None:
        if checkpoint:
            await compute(partial(self._restore, checkpoint))
        self.version = version

    async def save(self, folder: str) -> None:
        await uninterrupted(compute(partial(self._save, folder)))

    async def export(self, folder: str, *, for_sampler: bool = False) -> None:
        await uninterrupted(compute(partial(self._export, folder, for_sampler)))

    def _packs(self, batch: Batch) -> list[Pack]:
        if not self.model.shares_prefixes:
            return [alone for sample in batch.samples for alone in pack([sample], 0)]
        longest = max((len(sample.token_ids) for sample in batch.samples), default=0)
        return pack(batch.samples, self._settings.microbatch_tokens(self.model.device.type, longest))

    def _backward(self, micro_batch: Pack, batch: Batch) -> dict[str, float]:
        """Add this micro-batch's share of the step's gradient, and return its share of the metrics."""

        def column(name: str) -> Tensor:
            values = np.concatenate([getattr(sample, name) for sample in micro_batch.samples])
            return torch.as_tensor(values, device=self.model.device)

        logprobs = target_logprobs(self.model, micro_batch, batch.temperature)
        tokens = Tokens(logprobs, column("logprobs"), column("advantages"))
        loss = (self._loss(tokens) * column("weights")).sum() / batch.normaliser
        (loss * self._ranks).backward()  # FSDP takes the mean of the ranks' gradients, and we want their sum
        log_ratio = tokens.log_ratio.detach()
        return {
            "loss": loss.item(),
            "mismatch": (log_ratio.expm1() - log_ratio).sum().item(),
            "trained": len(logprobs),
            "computed": len(micro_batch.tokens),
        }

    def _keep_company(self) -> None:
        """A pass that adds no gradient. Ranks gather each block together, so all must make as many passes."""
        zero = np.zeros(1, dtype=np.float32)
        (nothing,) = pack([Sample(np.zeros(2, dtype=np.int32), np.ones(1, dtype=np.intp), zero, zero, zero)], 1)
        (target_logprobs(self.model, nothing, 1.0).sum() * 0).backward()

    def _apply(self) -> dict[str, float]:
        parts = from_each_rank([self._sums[name] for name in SUMS], self._master)
        loss, mismatch, trained, computed = map(sum, zip(*parts, strict=True))
        lr = self._schedule(self.version + 1)
        grad_norm = self.optimizer.step(lr) if math.isfinite(loss) else math.nan
        self.version += 1
        if not math.isfinite(grad_norm):
            log.warning("Step %d had a loss or gradient that is not finite, and changed no weight.", self.version)
        return {
            "loss": float(loss),
            "grad_norm": grad_norm,
            "lr": lr,
            "mismatch_kl": mismatch / max(trained, 1),
            "tokens/trained": int(trained),
            "tokens/computed": int(computed),
        }

    def _restore(self, checkpoint: str) -> None:
        with reading(checkpoint), fetched(checkpoint) as folder:
            self.optimizer.restore(read_state(folder))

    def _save(self, folder: str) -> None:
        with writing(folder), staged(folder) as local:
            write_state(local, self.optimizer.state())

    def _export(self, folder: str, for_sampler: bool) -> None:
        dtype = self.optimizer.dtype if for_sampler else torch.float32
        tensors = ((name, whole(master.detach().to(dtype))) for name, master in self.optimizer.masters.items())
        try:
            if self._rank == 0:
                with writing(folder), staged(folder) as local:
                    export(local, self.model, tensors)
                    if for_sampler:
                        copy_tokenizer(local, self.model)
        finally:
            for _ in tensors:  # every rank gathers every tensor, even after a write has failed
                pass


def _recomputed(forward: Callable[..., Tensor], *arguments: object, **options: object) -> Tensor:
    if not torch.is_grad_enabled():  # the sampler may share this model
        return forward(*arguments, **options)
    return checkpoint(partial(forward, **options), *arguments, use_reentrant=False)
