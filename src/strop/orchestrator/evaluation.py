"""Play the tasks that are never trained on."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace

from strop.core.sampler import derive_seed
from strop.core.trace import Group
from strop.envs.env import Env
from strop.orchestrator.player import Player
from strop.orchestrator.settings import EvalSettings

GROUPS_IN_FLIGHT = 256  # a rollout's clock runs while it waits for the sampler, so not all start at once


class Evaluation:
    """Every evaluation uses the same tasks and seeds, so two of them differ only by the weights."""

    def __init__(self, envs: Mapping[str, Env], player: Player, settings: EvalSettings, seed: int) -> None:
        if settings.temperature is not None:
            player = replace(player, params=replace(player.params, temperature=settings.temperature))
        self._envs = envs
        self._player = player
        self._settings = settings
        self._seed = seed
        self._room = asyncio.Semaphore(GROUPS_IN_FLIGHT)
        self.tasks = [
            (name, index) for name, env in envs.items() for index in range(settings.count(len(env.eval_tasks)))
        ]

    def due(self, step: int, steps: int) -> bool:
        every = self._settings.every
        return bool(every and self.tasks) and (step % every == 0 or step == steps)

    async def run(self) -> list[Group]:
        return await asyncio.gather(*(self.group(name, index) for name, index in self.tasks))

    async def group(self, name: str, index: int) -> Group:
        env, seed = self._envs[name], derive_seed(self._seed, "eval", name, index)
        async with self._room:
            return await self._player.group(name, env, env.eval_tasks[index], self._settings.samples, seed)
