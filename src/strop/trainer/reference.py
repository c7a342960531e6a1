"""The frozen reference and teacher models, whose log-probabilities a loss may use."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from strop.core.batch import Sample
from strop.core.images import ImageSpan
from strop.model import lora
from strop.model.device import compute
from strop.model.model import Model
from strop.model.shards import reshard
from strop.trainer.gradient import token_logprobs
from strop.trainer.packing import Pack, unshared
from strop.trainer.prefixes import PrefixCache


class FrozenModel(Protocol):
    async def __call__(
        self, packs: Sequence[Pack], temperature: float, chunk_logits: int | None = None
    ) -> list[Tensor]:
        """The log-probabilities of each micro-batch's targets."""


@dataclass(frozen=True)
class LocalFrozenModel:
    """A model in the trainer's process. With LoRA, the reference model is the policy with its adapter disabled."""

    model: Model

    async def __call__(
        self, packs: Sequence[Pack], temperature: float, chunk_logits: int | None = None
    ) -> list[Tensor]:
        cache = PrefixCache(self.model)
        return [await compute(partial(self._logprobs, pack, temperature, chunk_logits, cache)) for pack in packs]

    @torch.no_grad()
    def _logprobs(self, pack: Pack, temperature: float, chunk_logits: int | None, cache: PrefixCache) -> Tensor:
        for sample in pack.samples:
            self.model.check_images(sample.token_ids, sample.images)
        pack = pack if self.model.shares_prefixes else unshared(pack)
        with lora.disabled(self.model) if self.model.lora else nullcontext():
            hidden = cache.forward(pack).hidden
            found = token_logprobs(self.model, pack, temperature, hidden=hidden, chunk_logits=chunk_logits)
        reshard(self.model)
        return found["logprobs"]


@dataclass
class RemoteFrozenModel:
    """A model on a server, connected at the first call. `logprobs` scores every token after the first."""

    connect: Callable[[], Awaitable[None]] | None
    logprobs: Callable[[list[int], Sequence[ImageSpan]], Awaitable[Sequence[float]]]
    close: Callable[[], Awaitable[None]]

    async def __call__(
        self, packs: Sequence[Pack], temperature: float, chunk_logits: int | None = None
    ) -> list[Tensor]:
        if self.connect:
            await self.connect()
            self.connect = None
        tasks = [[asyncio.create_task(self._sample(sample)) for sample in pack.samples] for pack in packs]
        try:
            return [torch.cat(await asyncio.gather(*row)) for row in tasks]
        finally:
            for row in tasks:
                for task in row:
                    task.cancel()

    async def _sample(self, sample: Sample) -> Tensor:
        end = sample.trained[-1] + 1
        found = await self.logprobs(
            sample.token_ids[:end].tolist(), [span for span in sample.images if span.end <= end]
        )
        return torch.from_numpy(np.array(found, dtype=np.float32)[sample.trained - 1])
