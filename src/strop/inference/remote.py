"""The sampler over running servers, ours or vLLM's."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence

from strop.core.sampler import Completion, SamplingParams, Weights
from strop.inference.replica import Replica
from strop.inference.router import Router


class RemoteSampler:
    """A `Sampler`. Its replicas are connected, and share the load."""

    def __init__(self, replicas: Sequence[Replica], group_size: int) -> None:
        self.context_tokens = min(replica.context_tokens for replica in replicas)
        self._replicas = replicas
        self._router = Router(len(replicas), group_size)

    async def sample(self, prompt_ids: Sequence[int], params: SamplingParams) -> Completion:
        with self._router.route(prompt_ids) as index:
            return await self._replicas[index].sample(prompt_ids, params, self.context_tokens)

    async def update(self, weights: Weights) -> None:
        await together(replica.update(weights) for replica in self._replicas)


async def together(calls: Iterable[Awaitable[None]]) -> None:
    """Run the calls at once. The first error cancels the others, and is raised when they have cleaned up."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
    finally:
        for task in tasks:
            task.cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
    for result in results:
        if isinstance(result, Exception):
            raise result
