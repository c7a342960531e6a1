"""Keep groups in flight, no further ahead of the trainer than `max_staleness` allows."""

import asyncio
import statistics
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from strop.core.sampler import derive_seed
from strop.core.trace import Group
from strop.orchestrator.player import Player
from strop.orchestrator.schedule import Draw, Schedule
from strop.orchestrator.settings import RolloutSettings

STRAGGLER_FACTOR = 2  # a group that takes this many times as long as the median is not waited for


@dataclass(frozen=True)
class Flight:
    """A group that was started under the weights of `version`. Its task also returns the seconds that it took."""

    version: int
    start: float
    task: asyncio.Task[tuple[Group, float]]


class Rollouts:
    """With `max_staleness = n`, the groups of n + 1 steps are under way, and a step takes the oldest.

    Taking the first to finish would leave long replies untrained. Only a straggler is overtaken, and if it becomes
    too old to train on, it is dropped and counted.
    """

    def __init__(self, schedule: Schedule, player: Player, settings: RolloutSettings) -> None:
        self._schedule = schedule
        self._player = player
        self._settings = settings
        self._flights: dict[Draw, Flight] = {}  # oldest first
        self._unfinished: deque[Draw] = deque()  # drawn before a resume, and not trained on
        self._landings: asyncio.Queue[Draw] = asyncio.Queue()
        self._landed: set[Draw] = set()
        self._seconds: deque[float] = deque(maxlen=4 * settings.groups_per_step)  # that the latest groups took

    async def take(self, version: int) -> tuple[list[Group], dict[str, float]]:
        """One step's groups and their metrics, for training the weights of `version`, which the sampler has."""
        count, staleness = self._settings.groups_per_step, self._settings.max_staleness
        self._fill(version, count * (staleness + 1))
        while len(self._landed) < count or not self._landings.empty():
            await self._land()
        oldest = await self._oldest(count)
        groups, seconds = zip(*(self._remove(draw).result() for draw in oldest), strict=True)

        stale = [draw for draw, flight in self._flights.items() if flight.version <= version - staleness]
        for draw in stale:
            self._remove(draw).cancel()
        self._fill(version, count * staleness)  # their replacements fly while this step trains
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

    def _fill(self, version: int, count: int) -> None:
        while len(self._flights) < count:
            draw = self._unfinished.popleft() if self._unfinished else self._schedule.draw()
            self._flights[draw] = Flight(version, _now(), asyncio.create_task(self._play(draw)))

    async def _land(self) -> None:
        if (draw := await self._landings.get()) in self._flights:
            _, seconds = self._flights[draw].task.result()  # an error that ends the run does not wait for the rest
            self._seconds.append(seconds)
            self._landed.add(draw)

    async def _oldest(self, count: int) -> list[Draw]:
        """The oldest groups that are not stragglers, once they have landed. That many must have landed already."""
        chosen: list[Draw] = []
        for draw, flight in self._flights.items():
            if len(chosen) == count:
                break
            with suppress(TimeoutError):
                while draw not in self._landed:
                    deadline = flight.start + STRAGGLER_FACTOR * statistics.median(self._seconds)
                    async with asyncio.timeout_at(deadline):
                        await self._land()
                chosen.append(draw)
        return chosen

    async def _play(self, draw: Draw) -> tuple[Group, float]:
        schedule, start = self._schedule, _now()
        try:
            env, task, seed = schedule.envs[draw.env], schedule.task(draw), derive_seed(schedule.seed, *draw)
            group = await self._player.group(draw.env, env, task, self._settings.group_size, seed)
            return group, _now() - start
        finally:
            self._landings.put_nowait(draw)

    def _remove(self, draw: Draw) -> asyncio.Task[tuple[Group, float]]:
        self._landed.discard(draw)
        return self._flights.pop(draw).task


def _now() -> float:
    return asyncio.get_running_loop().time()
