"""Keep groups in flight, no further ahead of the trainer than `max_staleness` allows."""

import asyncio
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from strop.core.sampler import derive_seed
from strop.core.trace import Group
from strop.orchestrator.player import Player
from strop.orchestrator.schedule import Draw, Schedule
from strop.orchestrator.settings import RolloutSettings


@dataclass(frozen=True)
class Flight:
    """A group that was started under the weights of `version`. Its task also returns the seconds that it took."""

    version: int
    task: asyncio.Task[tuple[Group, float]]


class Rollouts:
    """With `max_staleness = n`, the groups of n + 1 steps are under way, and a step takes the first to finish.

    A group that others overtake until it is too old to train on is dropped, and counted.
    """

    def __init__(self, schedule: Schedule, player: Player, settings: RolloutSettings) -> None:
        self._schedule = schedule
        self._player = player
        self._settings = settings
        self._flights: dict[Draw, Flight] = {}  # oldest first
        self._unfinished: deque[Draw] = deque()  # drawn before a resume, and not trained on
        self._landings: asyncio.Queue[Draw] = asyncio.Queue()
        self._landed: set[Draw] = set()

    async def take(self, version: int) -> tuple[list[Group], dict[str, float]]:
        """One step's groups and their metrics, for training the weights of `version`, which the sampler has."""
        count, staleness = self._settings.groups_per_step, self._settings.max_staleness
        stale = [draw for draw, flight in self._flights.items() if flight.version < version - staleness]
        for draw in stale:
            self._remove(draw).cancel()
        while len(self._flights) < count * (staleness + 1):
            draw = self._unfinished.popleft() if self._unfinished else self._schedule.draw()
            self._flights[draw] = Flight(version, asyncio.create_task(self._play(draw)))
        while len(self._landed) < count or not self._landings.empty():
            if (draw := await self._landings.get()) in self._flights:
                self._flights[draw].task.result()  # an error that ends the run does so without waiting for the rest
                self._landed.add(draw)
        oldest = [draw for draw in self._flights if draw in self._landed][:count]
        groups, seconds = zip(*(self._remove(draw).result() for draw in oldest), strict=True)
        return list(groups), {"time/sampling": max(seconds), "staleness/dropped": len(stale)}

    async def close(self) -> None:
        tasks = [flight.task for flight in self._flights.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def state(self) -> dict[str, Any]:
        return {"drawn": dict(self._schedule.drawn), "unfinished": [*self._flights, *self._unfinished]}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._schedule.drawn.update(state["drawn"])
        self._unfinished.extend(Draw(*draw) for draw in state["unfinished"])

    async def _play(self, draw: Draw) -> tuple[Group, float]:
        schedule, start = self._schedule, time.perf_counter()
        try:
            env, task, seed = schedule.envs[draw.env], schedule.task(draw), derive_seed(schedule.seed, *draw)
            group = await self._player.group(draw.env, env, task, self._settings.group_size, seed)
            return group, time.perf_counter() - start
        finally:
            self._landings.put_nowait(draw)

    def _remove(self, draw: Draw) -> asyncio.Task[tuple[Group, float]]:
        self._landed.discard(draw)
        return self._flights.pop(draw).task
