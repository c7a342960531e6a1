"""A reward function with its weight, and the scoring of a trace."""

import inspect
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import SupportsFloat

from strop.core.errors import RewardError, UsageError, describe
from strop.core.trace import Trace

RewardFunction = Callable[[Trace], SupportsFloat | Awaitable[SupportsFloat]]


@dataclass(frozen=True)
class Reward:
    """A function of the trace, plain or async. With a weight of 0 it is logged and not trained on."""

    fn: RewardFunction
    weight: float = 1.0
    name: str = field(default="", kw_only=True)

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise UsageError(f"A reward is a function of the trace, not {self.fn!r:.80}.")
        if not self.name:
            named = getattr(self.fn, "func", self.fn)  # a partial has no name of its own
            object.__setattr__(self, "name", getattr(named, "__name__", type(named).__name__).strip("<>"))
        if not isinstance(self.weight, int | float) or not math.isfinite(self.weight):
            raise UsageError(f'The weight of the reward "{self.name}" is {self.weight!r}. Give a finite number.')

    async def value(self, trace: Trace) -> float:
        """The unweighted reward, or a `RewardError`."""
        try:
            value = self.fn(trace)
            if inspect.isawaitable(value):
                value = await value
        except Exception as error:
            raise RewardError(f'The reward "{self.name}" raised {describe(error)}.') from error
        if not isinstance(value, SupportsFloat) or not math.isfinite(value):
            raise RewardError(f'The reward "{self.name}" returned {value!r:.80}. It must return a finite number.')
        return float(value)


async def score(trace: Trace, rewards: Sequence[Reward]) -> None:
    """Fill in the trace's rewards. If one fails, raise a `RewardError` and leave the trace without any."""
    trace.reward, trace.rewards = None, {}
    values = {}
    for reward in rewards:
        start = time.perf_counter()
        values[reward.name] = await reward.value(trace)
        trace.reward_seconds[reward.name] = time.perf_counter() - start
    trace.rewards = values
    trace.reward = sum(reward.weight * values[reward.name] for reward in rewards)
