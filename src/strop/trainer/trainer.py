"""One optimizer step from one batch."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from strop.algorithms.surrogates import Loss, Tokens
from strop.core.batch import Batch
from strop.core.sampler import Weights
from strop.model.device import compute, compute_now
from strop.model.files import export
from strop.model.model import Model
from strop.trainer.logprobs import target_logprobs
from strop.trainer.optimizer import Optimizer
from strop.trainer.packing import Pack, pack
from strop.trainer.settings import TrainerSettings
from strop.transport.storage import fetched, staged

log = logging.getLogger("strop")


class Trainer:
    """`version` counts the steps taken, and `schedule` gives a step's learning rate."""

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer,
        loss: Loss,
        schedule: Callable[[int], float],
        settings: TrainerSettings,
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.version = 0
        self._loss = loss
        self._schedule = schedule
        self._settings = settings
        if settings.recompute:
            for block in model.blocks():
                block.forward = partial(_recomputed, block.forward)

    async def step(self, batch: Batch) -> dict[str, float]:
        sums: Counter[str] = Counter()
        await compute(self.optimizer.clear)
        for micro_batch in self._packs(batch):
            sums.update(await compute(partial(self._backward, micro_batch, batch)))
        lr = self._schedule(self.version + 1)
        grad_norm = compute_now(partial(self.optimizer.step, lr)) if math.isfinite(sums["loss"]) else math.nan
        self.version += 1
        if not math.isfinite(grad_norm):
            log.warning("Step %d had a loss or gradient that is not finite, and changed no weight.", self.version)
        return {
            "loss": float(sums["loss"]),
            "grad_norm": grad_norm,
            "lr": lr,
            "mismatch_kl": sums["mismatch"] / max(sums["trained"], 1),
            "tokens/trained": sums["trained"],
            "tokens/computed": sums["computed"],
        }

    async def weights(self) -> Weights:
        return Weights(self.version, dict(self.model.named_parameters()))

    async def start(self, checkpoint: str | None, version: int) -> None:
        if checkpoint:
            with fetched(checkpoint) as folder:
                self.optimizer.restore(load_file(folder / "trainer.safetensors"))
        self.version = version

    async def save(self, folder: str) -> None:
        with staged(folder) as local:
            save_file(self.optimizer.state(), local / "trainer.safetensors")

    async def export(self, folder: str) -> None:
        with staged(folder) as local:
            export(local, self.model, self.optimizer.masters)

    def _packs(self, batch: Batch) -> list[Pack]:
        if not self.model.shares_prefixes:
            return [alone for sample in batch.samples for alone in pack([sample], 0)]
        longest = max((len(sample.token_ids) for sample in batch.samples), default=0)
        default = max(768 if self.model.device.type == "cpu" else 4096, longest * 3 // 2)
        return pack(batch.samples, self._settings.tokens_per_microbatch or default)

    def _backward(self, micro_batch: Pack, batch: Batch) -> dict[str, float]:
        """Add this micro-batch's share of the step's gradient, and return its share of the metrics."""

        def column(name: str) -> Tensor:
            values = np.concatenate([getattr(sample, name) for sample in micro_batch.samples])
            return torch.as_tensor(values, device=self.model.device)

        logprobs = target_logprobs(self.model, micro_batch, batch.temperature)
        tokens = Tokens(logprobs, column("logprobs"), column("advantages"))
        loss = (self._loss(tokens) * column("weights")).sum() / batch.normaliser
        loss.backward()
        log_ratio = tokens.log_ratio.detach()
        return {
            "loss": loss.item(),
            "mismatch": (log_ratio.expm1() - log_ratio).sum().item(),
            "trained": len(logprobs),
            "computed": len(micro_batch.tokens),
        }


def _recomputed(forward: Callable[..., Tensor], *arguments: object, **options: object) -> Tensor:
    if not torch.is_grad_enabled():  # the sampler may share this model
        return forward(*arguments, **options)
    return checkpoint(partial(forward, **options), *arguments, use_reentrant=False)
