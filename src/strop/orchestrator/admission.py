"""Hold groups back until the sampler has room, so that a rollout's timeout does not run while it waits for its turn."""

import asyncio
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from strop.core.sampler import Completion, Sampler, SamplingParams, Weights


class Admission:
    """Starts groups in their order of arrival, whenever fewer than `capacity` of the sampler's slots are taken.

    A slot is taken by a request in flight, or reserved for the first request of a rollout that has started. A rollout
    that is running a tool or a reward holds none, so slow environments still keep the sampler busy.
    """

    def __init__(self, capacity: float = math.inf) -> None:
        self._free = capacity
        self._first_in_queue = asyncio.Lock()
        self._released = asyncio.Event()

    @asynccontextmanager
    async def group(self, sampler: Sampler, size: int) -> AsyncIterator[Sampler]:
        """Wait until a group of `size` rollouts may start, and yield the sampler that they must use."""
        async with self._first_in_queue:
            while self._free <= 0:
                self._released.clear()
                await self._released.wait()
            self.take(size)
        admitted = _AdmittedSampler(sampler, self, size)
        try:
            yield admitted
        finally:
            self.release(admitted.reserved)
            admitted.reserved = 0

    def take(self, slots: int) -> None:
        self._free -= slots

    def release(self, slots: int) -> None:
        self._free += slots
        self._released.set()


class _AdmittedSampler:
    """One group's `Sampler`, whose first requests use the slots that were `reserved` for it."""

    def __init__(self, sampler: Sampler, admission: Admission, reserved: int) -> None:
        self._sampler, self._admission, self.reserved = sampler, admission, reserved

    @property
    def context_tokens(self) -> int:
        return self._sampler.context_tokens

    async def sample(self, prompt_ids: Sequence[int], params: SamplingParams) -> Completion:
        if self.reserved:
            self.reserved -= 1
        else:
            self._admission.take(1)
        try:
            return await self._sampler.sample(prompt_ids, params)
        finally:
            self._admission.release(1)

    async def update(self, weights: Weights) -> None:
        await self._sampler.update(weights)
