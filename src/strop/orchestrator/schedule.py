"""Which task comes next."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strop.core.sampler import derive_seed
from strop.core.task import Task
from strop.envs.env import Env


class Draw(NamedTuple):
    """An environment's task number `position`, counting on through its epochs."""

    env: str
    position: int


class Schedule:
    """Environments take turns in proportion to their weights, and each goes through its tasks in shuffled epochs.

    Its whole state is `drawn`, the count for each environment, so a resumed run cannot skip or repeat a task.
    """

    def __init__(self, envs: Mapping[str, Env], weights: Mapping[str, float], seed: int) -> None:
        self.envs = envs
        self.seed = seed
        self._weights = {name: weight for name, weight in weights.items() if weight > 0}
        self.drawn = dict.fromkeys(self._weights, 0)

    def draw(self) -> Draw:
        name = min(self._weights, key=lambda name: (self.drawn[name] + 0.5) / self._weights[name])
        self.drawn[name] += 1
        return Draw(name, self.drawn[name] - 1)

    def task(self, draw: Draw) -> Task:
        tasks = self.envs[draw.env].tasks
        epoch, index = divmod(draw.position, len(tasks))
        return tasks[epoch_order(self.seed, draw.env, epoch, len(tasks))[index]]


@lru_cache(maxsize=32)
def epoch_order(seed: int, env: str, epoch: int, count: int) -> NDArray[np.intp]:
    # NumPy keeps the stream of a bit generator the same in every release, which it does not promise of a shuffle.
    return np.random.PCG64(derive_seed(seed, env, epoch)).random_raw(count).argsort(kind="stable")
