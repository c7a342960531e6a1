"""Which task comes next."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strop.core.sampler import derive_seed
from strop.core.task import Task
from strop.core.trace import Group
from strop.envs.env import Env
from strop.orchestrator.curriculum import Curriculum, Draw
from strop.orchestrator.settings import RolloutSettings

REST_STEPS = 2  # before a task is repeated, so that one step after another does not train on the same tasks


class Schedule:
    """Environments take turns in proportion to their weights, and each goes through its tasks in shuffled epochs.

    Its place in the epochs is one count for each environment, so a resumed run cannot skip or repeat a task.
    A curriculum passes over some tasks and slips in repeats of others, in the environment's own turns.
    """

    def __init__(
        self, envs: Mapping[str, Env], weights: Mapping[str, float], seed: int, settings: RolloutSettings
    ) -> None:
        self.envs = envs
        self.seed = seed
        self._settings = settings
        self._weights = {name: weight for name, weight in weights.items() if weight > 0}
        self._drawn = dict.fromkeys(self._weights, 0)
        self._turns = dict.fromkeys(self._weights, 0)  # the same, but for a curriculum. Their sum tells the time
        self._curricula = {name: Curriculum() for name in self._weights}

    def draw(self) -> Draw:
        name = min(self._weights, key=lambda name: (self._turns[name] + 0.5) / self._weights[name])
        draw = self._curricula[name].repeat(sum(self._turns.values())) or self._next_in_epoch(name)
        self._turns[name] += 1
        return draw

    def observe(self, draw: Draw, group: Group) -> None:
        if self._settings.curriculum and (spread := group.spread) is not None:
            due = sum(self._turns.values()) + REST_STEPS * self._settings.groups_per_step
            self._curricula[draw.env].observe(draw, self._place(draw)[0], spread, due)

    def task(self, draw: Draw) -> Task:
        return self.envs[draw.env].tasks[self._place(draw)[0]]

    def state(self) -> dict[str, Any]:
        if not self._settings.curriculum:
            return {"drawn": dict(self._drawn)}
        curricula = {name: curriculum.state() for name, curriculum in self._curricula.items()}
        return {"drawn": dict(self._drawn), "turns": dict(self._turns), "curricula": curricula}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._drawn.update(state["drawn"])
        self._turns.update(state.get("turns", state["drawn"]))
        for name, saved in state.get("curricula", {}).items():
            self._curricula[name].restore(saved)

    def _next_in_epoch(self, name: str) -> Draw:
        while True:
            draw = Draw(name, self._drawn[name])
            self._drawn[name] += 1
            if not self._curricula[name].sits_out(*self._place(draw)):
                return draw

    def _place(self, draw: Draw) -> tuple[int, int]:
        """The index of a draw's task, and its epoch."""
        count = len(self.envs[draw.env].tasks)
        epoch, place = divmod(draw.position, count)
        return int(epoch_order(self.seed, draw.env, epoch, count)[place]), epoch


@lru_cache(maxsize=32)
def epoch_order(seed: int, env: str, epoch: int, count: int) -> NDArray[np.intp]:
    # NumPy keeps the stream of a bit generator the same in every release, which it does not promise of a shuffle.
    return np.random.PCG64(derive_seed(seed, env, epoch)).random_raw(count).argsort(kind="stable")
